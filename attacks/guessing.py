"""Turns the scores of one run's canaries into guesses about their coins."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def members_in_extremes(
    members: NDArray[np.float64],
    non_members: NDArray[np.float64],
    sizes: Iterable[tuple[int, int]],
    rng: np.random.Generator,
) -> list[tuple[int, int]]:
    """For each `(highest, lowest)`, how many of those highest and lowest scores are members.

    Ties fall at random: the order of the rows may give the coins away, and must not count.
    """
    scores = np.concatenate([members, non_members])
    shuffled = rng.permutation(len(scores))
    is_member = shuffled[np.argsort(scores[shuffled], kind="stable")] < len(members)
    below = np.append(0, np.cumsum(is_member))
    return [
        (int(below[-1] - below[len(scores) - highest]), int(below[lowest]))
        for highest, lowest in sizes
    ]
