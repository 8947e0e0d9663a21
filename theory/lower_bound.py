"""A lower bound on the true ε of DP-SGD, from an explicit attack.

The attack rounds each step's loss to a lattice, adds them up, and flags the record when the sum
passes a threshold. Any attack shows ε ≥ log((TPR − δ)/FPR), so rounding can only weaken the bound.
"""

import math
from collections.abc import Iterable

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.accounting import KNOT_DENSITY, TAIL, LatticePlan
from dpaudit.theory.checks import Floats
from dpaudit.theory.closed_forms import GaussianCurve
from dpaudit.theory.lattice import ROUNDING, LatticeSum, Term, ladder
from dpaudit.theory.losses import SampledGaussianLoss, log_normal_masses
from dpaudit.theory.schedule import Phase, checked_phases, merge_phases
from dpaudit.theory.sgd import LEAST_NOISE, LEAST_RATE, MOST_NOISE, exposure, schedule_curve

# The mass that a window may leave out on each side, as a share of δ.
_OUTSIDE = 1e-5
_CLOSE_ENOUGH = 0.998
_MOST_POINTS = 2**22


def dpsgd_epsilon_lower(phases: Iterable[tuple[float, float, int]], delta: float) -> float:
    """A number that the true ε at ``delta`` is certain to reach, for phases as in Opacus.

    ``dpsgd_schedule(phases).epsilon(delta)`` is the matching upper bound.
    """
    checked, delta = checked_phases(phases), checks.below_one("delta", delta)
    if exposure([phase for phase in checked if phase.noise_multiplier == 0]) > delta:
        return math.inf
    if delta == 0:
        return math.inf if checked else 0.0
    # Dropping a step, or adding noise to one, can only lower ε.
    kept = [
        Phase(max(sigma, LEAST_NOISE), rate, steps)
        for sigma, rate, steps in checked
        if 0 < sigma <= MOST_NOISE and rate >= LEAST_RATE
    ]
    if any(phase.sample_rate < 1 for phase in kept):
        kept, delta = merge_phases(kept, riskier=False), max(delta, 1e6 * TAIL)
    curve = schedule_curve(kept, max(1e-6 * delta, TAIL))
    upper = curve.epsilon(delta)
    if upper == 0 or isinstance(curve, GaussianCurve):
        return max(upper * (1 - 1e-9) - 1e-12, 0.0)
    return _attack_bound(kept, delta, upper)


def _attack_bound(phases: list[Phase], delta: float, upper: float) -> float:
    """The best bound from thresholds near ``upper``, which is where the best one lies."""
    steps = [(SampledGaussianLoss(sigma, rate), count) for sigma, rate, count in phases]
    plan = LatticePlan(steps, 1e-5 * delta)
    # One step whose loss passes this decides the test alone, so larger ones share its label.
    cap = plan.decisive_loss(upper)
    spacing = plan.spacing(cap)
    members: list[Term] = []
    others: list[Term] = []
    for (step, count), (low, high) in zip(steps, plan.supports, strict=True):
        first, last = math.floor(min(low, cap) / spacing), math.ceil(min(high, cap) / spacing)
        labels = ladder(first, last, KNOT_DENSITY)
        present, absent = _log_masses(step, (labels[:-1] + labels[1:]) / 2 * spacing)
        for terms, log_masses in ((members, present), (others, absent)):
            possible = np.isfinite(log_masses)
            terms.append(Term(labels[possible], log_masses[possible], count))
    with_record, without = LatticeSum(members), LatticeSum(others)
    # No tilt suits every δ. Each gives a valid bound.
    best = 0.0
    for tilt in (0.0, with_record.top(delta**0.4).tilt):
        best = max(best, _best_threshold(with_record, without, delta, tilt, spacing))
        if best > _CLOSE_ENOUGH * upper:
            break
    return min(best, upper)


def _log_masses(step: SampledGaussianLoss, cuts: Floats) -> tuple[Floats, Floats]:
    """The log chance of a loss between each two cuts, with the record and without it."""
    edges = np.concatenate([[-math.inf], step.outputs(cuts), [math.inf]])
    absent = log_normal_masses(edges / step.sigma)
    sampled = log_normal_masses((edges - 1) / step.sigma)
    if step.rate == 1:
        return sampled, absent
    return np.logaddexp(sampled + math.log(step.rate), absent + math.log1p(-step.rate)), absent


def _best_threshold(
    members: LatticeSum, others: LatticeSum, delta: float, tilt: float, spacing: float
) -> float:
    """The largest log((TPR − δ)/FPR) over the tests "the sum is at least k"."""
    shifted, _ = members.tilted(tilt)
    low, high = shifted.bottom(_OUTSIDE * delta), shifted.top(_OUTSIDE * delta).point
    if not 0 <= high - low < _MOST_POINTS:
        return 0.0
    slack = 1e-10 + 16 * ROUNDING * members.steps

    caught = members.convolve(low, high, tilt, low)
    scales = np.exp(np.minimum(caught.log_scales, 600.0))
    tprs = np.cumsum((np.maximum(caught.masses - caught.noise, 0.0) * scales)[::-1])[::-1]
    # Mass from beyond either end of the window may have wrapped round to where it counts most.
    tprs = (tprs - 2 * _OUTSIDE * delta * scales) * (1 - slack)

    # Weighting by e^loss turns the one distribution into about the other, so one window suits both.
    flagged = others.convolve(low, high, tilt + spacing, low)
    beyond = flagged.log_scales[-1] + others.tilted(tilt + spacing)[0].log_tail(high)
    log_fprs = np.logaddexp.accumulate(np.append(flagged.log_upper(), beyond)[::-1])[:0:-1]

    useful = tprs > delta
    bounds = np.log(tprs[useful] - delta) - log_fprs[useful]
    return float(bounds.max(initial=0.0)) * (1 - slack) - slack
