"""The three stages in a row."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.attacks.queries.reconstruction.decoding import decode
from dpaudit.attacks.queries.reconstruction.propagation import propagate
from dpaudit.attacks.queries.reconstruction.refinement import refine
from dpaudit.attacks.queries.reconstruction.release import Floats, Release

STAGES = ("propagate", "decode", "refine")


def reconstruct(release: Release, prior: ArrayLike, stages: Collection[str] = STAGES) -> Floats:
    """The probability of each value of each row, as a matrix of rows by values.

    Args:
        release: The answers.
        prior: What the attacker believes without them, in the same form. A 0 rules a value out.
        stages: Any of `propagate`, `decode` and `refine`. They run in that order.
    """
    stages = {stages} if isinstance(stages, str) else set(stages)
    if unknown := stages - set(STAGES):
        raise ValueError(f"There is no stage {min(unknown)!r}. Choose from: {', '.join(STAGES)}.")
    prior = release.checked_prior(prior)
    if "propagate" in stages:
        prior = release.checked_prior(prior * propagate(release, prior > 0))
    decoded = decode(release, prior) if "decode" in stages else None
    if "refine" in stages:
        return refine(release, prior, decoded)
    return prior if decoded is None else decoded


def accuracy(posterior: ArrayLike, truth: ArrayLike) -> Floats:
    """Each row's chance that the best guess is right, where ties fall at random.

    Args:
        posterior: A matrix of rows by values.
        truth: For each row, the column of its true value.
    """
    belief, columns = np.asarray(posterior, dtype=np.float64), np.asarray(truth)
    if belief.shape[:-1] != columns.shape or not np.isin(columns, range(belief.shape[-1])).all():
        raise ValueError(
            f"truth must name one column for each row of the posterior, whose shape is "
            f"{belief.shape}."
        )
    best = belief >= belief.max(axis=1, keepdims=True) - 1e-9
    return np.asarray(best[np.arange(len(best)), columns.astype(np.intp)] / best.sum(axis=1))
