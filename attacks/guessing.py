"""Turns the scores of one run's canaries into guesses about their coins."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

_SIDES: tuple[Literal["left"], Literal["right"]] = ("left", "right")


def members_in_extremes(
    members: NDArray[np.float64],
    non_members: NDArray[np.float64],
    sizes: Iterable[tuple[int, int]],
    rng: np.random.Generator,
) -> list[tuple[int, int]]:
    """For each `(highest, lowest)`, how many of those highest and lowest scores are members.

    Both arrays are sorted. Ties fall at random: the order of the rows may give the coins away, and
    must not count.
    """
    scores = np.sort(np.concatenate([members, non_members]), kind="stable")

    def members_below(rank: int, known_rank: int = 0, known_members: int = 0) -> int:
        """Members among the `rank` lowest, given their number among the `known_rank` lowest."""
        if rank == len(scores):
            return len(members)
        cut = scores[rank]
        start, end = (int(np.searchsorted(scores, cut, side)) for side in _SIDES)
        before, through = (int(np.searchsorted(members, cut, side)) for side in _SIDES)
        if known_rank > start:
            start, before = known_rank, known_members
        tied_members = through - before
        return before + int(
            rng.hypergeometric(tied_members, end - start - tied_members, rank - start)
        )

    found = []
    for highest, lowest in sizes:
        bottom = members_below(lowest)
        found.append((len(members) - members_below(len(scores) - highest, lowest, bottom), bottom))
    return found
