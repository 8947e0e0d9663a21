"""Rulings on independent runs: Clopper-Pearson bounds against the curve."""

import math

import numpy as np

from dpaudit.audit.core.evidence import Counts, Scores
from dpaudit.audit.core.judge.power import SmallestFault, shortfall, smallest_fault
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.report import Basis, Measurement
from dpaudit.theory.checks import Floats
from dpaudit.theory.intervals import (
    epsilon_from_rates,
    group_epsilon,
    mu_from_rates,
    rate_lower,
    rate_upper,
)
from dpaudit.theory.thresholds import RocBounds, roc_bounds

# Rounding in the curve must not tip a tie against the target.
_ROUNDING = 1e-12


def rule_on_counts(counts: Counts, standard: Standard, level: float, attack: str) -> Ruling:
    """One frozen attack: half of `level` bounds its TPR, and half its FPR."""
    half = level / 2
    tpr = rate_lower([counts.true_positives, counts.members], counts.members, half)
    fpr = rate_upper([counts.false_positives, 0], counts.non_members, half)
    measurement = measure(attack, counts, standard, half, half)
    return _ruling(standard, measurement, (tpr[:1], fpr[:1]), (tpr[1:], fpr[1:]))


def rule_on_scores(scores: Scores, standard: Standard, level: float, attack: str) -> Ruling:
    """Many thresholds, which share `level`. The one that shows most is reported."""
    members, non_members = len(scores.members), len(scores.non_members)
    roc = roc_bounds(scores.members, scores.non_members, level)
    perfect = roc_bounds(np.broadcast_to(1.0, members), np.broadcast_to(0.0, non_members), level)
    best = _most_telling(roc, standard, members, non_members)
    # The threshold is one trial's score, which can be a private value. The FPR gives its rank.
    measurement = measure(
        f"{attack} above a threshold",
        Counts(int(roc.true_positives[best]), members, int(roc.false_positives[best]), non_members),
        standard,
        roc.tpr_level[best],
        roc.fpr_level[best],
        bounds=(float(roc.tpr_lower[best]), float(roc.fpr_upper[best])),
    )
    return _ruling(
        standard,
        measurement,
        (roc.tpr_lower, roc.fpr_upper),
        (perfect.tpr_lower, perfect.fpr_upper),
    )


def smallest_fault_of(evidence: Counts | Scores, standard: Standard, level: float) -> SmallestFault:
    """The smallest faults that as many trials would show."""
    if isinstance(evidence, Counts):
        members, non_members, levels = evidence.members, evidence.non_members, (level / 2,) * 2
    else:
        # Each threshold has only a part of the level, so take the least that any has.
        members, non_members = len(evidence.members), len(evidence.non_members)
        roc = roc_bounds(np.broadcast_to(1.0, members), np.broadcast_to(0.0, non_members), level)
        levels = (float(roc.tpr_level.min()), float(roc.fpr_level.min()))

    def refutes(counts: Counts) -> bool:
        tpr = rate_lower([counts.true_positives], members, levels[0])
        fpr = rate_upper([counts.false_positives], non_members, levels[1])
        return bool(_beats(standard, tpr, fpr).any())

    return smallest_fault(members, non_members, refutes)


def measure(
    attack: str,
    counts: Counts,
    standard: Standard,
    tpr_level: float,
    fpr_level: float,
    bounds: tuple[float, float] | None = None,
) -> Measurement:
    """Rates with intervals. `bounds` are the TPR's lower and FPR's upper end, if known."""
    positives = counts.true_positives, counts.members, tpr_level
    negatives = counts.false_positives, counts.non_members, fpr_level
    tpr_lower, fpr_upper = bounds or (float(rate_lower(*positives)), float(rate_upper(*negatives)))
    return Measurement(
        attack=attack,
        tpr=counts.true_positives / counts.members,
        tpr_interval=(tpr_lower, float(rate_upper(*positives))),
        fpr=counts.false_positives / counts.non_members,
        fpr_interval=(float(rate_lower(*negatives)), fpr_upper),
        members=int(counts.members),
        non_members=int(counts.non_members),
        allowed_tpr=None if standard.curve is None else standard.curve.tpr(fpr_upper),
        allowed_by=standard.description,
    )


def _beats(standard: Standard, tpr: Floats, fpr: Floats) -> np.ndarray:
    if standard.curve is None:
        return np.zeros(len(tpr), dtype=bool)
    return np.asarray(tpr > standard.curve.tpr(fpr) * (1 + _ROUNDING))


def _most_telling(roc: RocBounds, standard: Standard, members: int, non_members: int) -> int:
    """A refuting threshold if there is one; then the largest bound on ε, or the widest gap."""
    gap = roc.true_positives / members - roc.false_positives / non_members
    epsilon = epsilon_from_rates(roc.tpr_lower, roc.fpr_upper, standard.delta)
    return int(np.lexsort((gap, epsilon, _beats(standard, roc.tpr_lower, roc.fpr_upper)))[-1])


def _best(tpr: Floats, fpr: Floats) -> tuple[float, float]:
    best = int(np.argmax(epsilon_from_rates(tpr, fpr, 0.0) + tpr - fpr))
    return float(tpr[best]), float(fpr[best])


def _ruling(
    standard: Standard,
    measurement: Measurement,
    seen: tuple[Floats, Floats],
    perfect: tuple[Floats, Floats],
) -> Ruling:
    on_premise, group = standard.basis is Basis.PREMISE, standard.group

    def epsilon(rates: tuple[Floats, Floats]) -> float | None:
        if on_premise:
            return None
        if group > 1:
            return group_epsilon(*_best(*rates), standard.delta, group)
        return float(epsilon_from_rates(*rates, standard.delta).max())

    # A group shows the average step between its tables, and so clears no single one.
    lacking = (
        math.inf if group > 1 else 1.0 if on_premise else shortfall(standard, *_best(*perfect))
    )
    return Ruling(
        refuted=bool(_beats(standard, *seen).any()),
        could_refute=bool(_beats(standard, *perfect).any()),
        basis=standard.basis,
        measurement=measurement,
        epsilon_lower=epsilon(seen),
        epsilon_ceiling=epsilon(perfect),
        shortfall=lacking,
        mu_lower=None if standard.mu is None else float(mu_from_rates(*seen).max()) / group,
    )
