"""Descriptive figures of a membership attack. Both arrays of scores are sorted."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def auc(members: Floats, non_members: Floats) -> float:
    """The chance that a member outscores a non-member, a tie counting half."""
    below = np.searchsorted(non_members, members, side="left")
    not_above = np.searchsorted(non_members, members, side="right")
    return float((below.mean() + not_above.mean()) / (2 * len(non_members)))


def auc_spread_by_chance(members: Floats, non_members: Floats) -> float:
    """The standard deviation of the AUC where scores say nothing (Mann-Whitney, with ties)."""
    n1, n0 = len(members), len(non_members)
    _, ties = np.unique(np.concatenate([members, non_members]), return_counts=True)
    n = n1 + n0
    tied = float(np.sum(ties.astype(np.float64) ** 3 - ties)) / (n * (n - 1))
    return math.sqrt(max(n + 1 - tied, 0.0) / (12 * n1 * n0))


def count_above(scores: Floats, threshold: float | Floats) -> NDArray[np.intp]:
    """How many scores are above each threshold."""
    return np.asarray(len(scores) - np.searchsorted(scores, threshold, side="right"))


def threshold_at_fpr(non_members: Floats, fpr: float) -> float:
    """The lowest threshold that at most this share of non-members pass."""
    return float(non_members[-1 - math.floor(fpr * len(non_members))])


def advantage(members: Floats, non_members: Floats) -> float:
    """The largest TPR - FPR over all thresholds. Choosing the best one biases it upward."""
    tpr = count_above(members, non_members) / len(members)
    # Among tied scores only the last has its true FPR, and that one gives the maximum.
    fpr = np.arange(len(non_members) - 1, -1, -1) / len(non_members)
    return float(np.max(tpr - fpr))


def outline(members: Floats, non_members: Floats, points: int = 60) -> tuple[Floats, Floats]:
    """FPR and TPR at thresholds spread evenly on a logarithmic FPR axis."""
    ranks = np.unique(np.geomspace(1, len(non_members), points).astype(np.intp))
    thresholds = np.unique(non_members[-ranks])[::-1]
    return (
        count_above(non_members, thresholds) / len(non_members),
        count_above(members, thresholds) / len(members),
    )
