"""Bounds on the TPR and FPR of many thresholds at once, for scores from independent runs.

A threshold is the (k+1)-th highest score of the non-members, for k on a ladder that depends on
their number alone. The FPR above that order statistic is at most a Beta(k+1, n-k) variable, so
the Clopper-Pearson bound for k false positives holds. The members' scores are independent of the
threshold, so their count is binomial. The mirror image covers the members' lowest scores.
"""

from dataclasses import dataclass

import numpy as np

from dpaudit.theory.checks import Floats
from dpaudit.theory.intervals import rate_lower, rate_upper

# (ratio between ranks, share of the level). Tied scores need the fine ladder, since the step of
# their ROC curve can lie anywhere between two coarse ranks.
_LADDERS = ((3.0, 0.8), (1.05, 0.1))
# Hard guesses (0 and 1, or -1 and 1) have one useful threshold, and it is known beforehand.
_FIXED_THRESHOLD, _FIXED_SHARE = 0.5, 0.1
# The rarer event has the wider interval, so it gains more from a larger part of the level.
_RARE_SIDE = 0.75


@dataclass(frozen=True, eq=False)
class RocBounds:
    """Points of a ROC curve. Every `tpr_lower` and `fpr_upper` holds at once.

    An attack says "member" for a score above `thresholds`, or at it too where `inclusive`.
    """

    thresholds: Floats
    inclusive: Floats
    true_positives: Floats
    false_positives: Floats
    tpr_lower: Floats
    fpr_upper: Floats
    tpr_level: Floats
    fpr_level: Floats


def roc_bounds(members: Floats, non_members: Floats, level: float) -> RocBounds:
    """Bounds that are all right with probability 1 - `level`. Both arrays are sorted."""
    n1, n0 = len(members), len(non_members)

    ranks, shares = _ladder(n0)
    high = non_members[n0 - 1 - ranks]
    high_fp = n0 - np.searchsorted(non_members, high, side="right")
    high_tp = n1 - np.searchsorted(members, high, side="right")
    top = (high, 0, high_tp, high_fp, high_tp, ranks, shares / 2, 1 - _RARE_SIDE)

    ranks, shares = _ladder(n1)
    low = members[ranks]
    low_fp = n0 - np.searchsorted(non_members, low, side="left")
    low_tp = n1 - np.searchsorted(members, low, side="left")
    bottom = (low, 1, low_tp, low_fp, n1 - ranks, low_fp, shares / 2, _RARE_SIDE)

    tp = n1 - np.searchsorted(members, [_FIXED_THRESHOLD], side="right")
    fp = n0 - np.searchsorted(non_members, [_FIXED_THRESHOLD], side="right")
    fixed = (_FIXED_THRESHOLD, 0, tp, fp, tp, fp, _FIXED_SHARE, 0.5)

    columns = np.hstack([np.stack(np.broadcast_arrays(*part)) for part in (top, bottom, fixed)])
    thresholds, inclusive, tp, fp, assured_tp, assured_fp, share, tpr_part = columns
    tpr_level, fpr_level = level * share * tpr_part, level * share * (1 - tpr_part)
    return RocBounds(
        thresholds=thresholds,
        inclusive=inclusive,
        true_positives=tp,
        false_positives=fp,
        tpr_lower=rate_lower(assured_tp, n1, tpr_level),
        fpr_upper=rate_upper(assured_fp, n0, fpr_level),
        tpr_level=tpr_level,
        fpr_level=fpr_level,
    )


def geometric_ranks(limit: int, ratio: float) -> np.ndarray:
    """Distinct whole numbers from 1 to `limit`, each about `ratio` times the last."""
    count = int(np.ceil(np.log(limit) / np.log(ratio))) + 1
    return np.unique(np.rint(np.geomspace(1, limit, count)).astype(np.int64))


def _ladder(trials: int) -> tuple[np.ndarray, Floats]:
    """Ranks from 0 to half of `trials`, and the share of the level that each one gets."""
    ladders = [(geometric_ranks(trials // 2 + 1, ratio) - 1, share) for ratio, share in _LADDERS]
    ranks, position = np.unique(np.concatenate([r for r, _ in ladders]), return_inverse=True)
    shares = np.concatenate([np.full(len(r), share / len(r)) for r, share in ladders])
    return ranks, np.asarray(np.bincount(position, shares), dtype=np.float64)
