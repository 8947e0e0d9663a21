"""Finding the parameter at which a mechanism just meets a goal for its risk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from scipy import special

from dpaudit.theory import checks
from dpaudit.theory.accounting import TAIL
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.risk_limit import RiskLimit
from dpaudit.theory.schedule import Phase
from dpaudit.theory.sgd import LEAST_NOISE, MOST_NOISE, dpsgd, schedule_curve

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Calibration:
    """A parameter that meets the goal, and its curve.

    ``achieved`` is the curve's value of what the goal limits: the advantage, the TPR or ε.
    """

    parameter: float
    achieved: float
    curve: Curve
    goal: RiskLimit


@dataclass(frozen=True)
class NoiseCalibration(Calibration):
    """A calibration of DP-SGD."""

    sample_rate: float
    steps: int

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation, in units of the clip norm."""
        return self.parameter


def calibrate(
    mechanism: Callable[[float], Curve],
    low: float,
    high: float,
    *,
    advantage: float | None = None,
    fpr: float | None = None,
    tpr: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    integer: bool = False,
) -> Calibration:
    """The riskiest parameter from ``low`` to ``high`` whose curve still meets the goal.

    Risk may rise or fall with the parameter, but must do only one. The goal is an ``advantage``,
    a ``tpr`` at an ``fpr``, or an ``epsilon`` at a ``delta``. With ``integer``, only whole
    numbers are tried, as for a number of steps.
    """
    goal = RiskLimit.of(advantage, fpr, tpr, epsilon, delta)
    low, high = (checks.number("each end of the range", end, -math.inf) for end in (low, high))
    if integer:
        low, high = math.ceil(low), math.floor(high)
    if low > high:
        raise ParameterError(f"The range from {low:g} to {high:g} holds no value to try.")

    @cache
    def curve_at(value: float) -> Curve:
        if not isinstance(curve := mechanism(value), Curve):
            raise ParameterError(
                f"The mechanism must return a curve, such as laplace(1), but at {value:g} it "
                f"returned {curve!r}."
            )
        return curve

    safe, risky = sorted((low, high), key=lambda end: goal.ranking(curve_at(end)))
    if not goal.met_by(curve_at(safe)):
        raise ParameterError(
            f"No parameter from {low:g} to {high:g} meets the goal of {goal}. The best, at "
            f"{safe:g}, is {goal.measure(curve_at(safe)):.4g}. Widen the range or relax the goal."
        )
    if goal.met_by(curve_at(risky)):
        safe = risky
    found = _narrow(lambda value: goal.excess(curve_at(value)), safe, risky, integer=integer)
    return Calibration(found, goal.measure(curve_at(found)), curve_at(found), goal)


def calibrate_dpsgd(
    sample_rate: float,
    steps: int,
    *,
    advantage: float | None = None,
    fpr: float | None = None,
    tpr: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
) -> NoiseCalibration:
    """The least noise multiplier for which ``dpsgd`` meets the goal, rounded up.

    The goal is an ``advantage``, a ``tpr`` at an ``fpr``, or an ``epsilon`` at a ``delta``. The
    answer is 0 where a record is so seldom sampled that the goal holds without noise.
    """
    goal = RiskLimit.of(advantage, fpr, tpr, epsilon, delta)
    rate, steps = checks.probability("sample_rate", sample_rate), checks.count("steps", steps)
    if goal.fpr == 0:
        raise ParameterError(
            "At an FPR of 0 the faintest noise meets any goal, and protects no one. "
            "Give an FPR above 0, such as 0.001."
        )
    full = cache(lambda sigma: dpsgd(sigma, rate, steps))
    sigma = 0.0
    if not goal.met_by(full(sigma)):
        if goal.slack == 0:
            raise ParameterError(
                f"No amount of Gaussian noise meets the goal of {goal}. {goal.remedy}"
            )
        # The search ignores tails that are too rare to bear on the goal. The full curve decides.
        tail = max(1e-6 * goal.slack, TAIL)
        quick = cache(lambda sigma: schedule_curve([Phase(sigma, rate, steps)], tail))
        sigma = _least_noise(quick, goal, _first_guess(goal, rate, steps), 0.02)
        sigma *= 1 + _TOLERANCE / 4
        if not goal.met_by(full(sigma)):
            sigma = _least_noise(full, goal, sigma, _TOLERANCE)
    return NoiseCalibration(sigma, goal.measure(full(sigma)), full(sigma), goal, rate, steps)


def _first_guess(goal: RiskLimit, rate: float, steps: int) -> float:
    """The central limit's answer, from μ² = q²·T·(e^(1/σ²) − 1). It is no guarantee."""
    if goal.fpr is not None:
        mu = special.ndtri(goal.limit) - special.ndtri(goal.fpr)
    elif goal.delta is not None:
        z = max(-special.ndtri(goal.delta) - 0.7, 0.5)
        mu = max(math.sqrt(z * z + 2 * goal.limit) - z, 2.5 * goal.delta)
    else:
        mu = 2 * math.sqrt(2) * special.erfinv(goal.limit)
    ratio = min(max(mu / (rate * math.sqrt(steps)), 1 / MOST_NOISE), 1 / LEAST_NOISE)
    return 1 / math.sqrt(math.log1p(ratio**2))


def _least_noise(
    curve_at: Callable[[float], Curve], goal: RiskLimit, sigma: float, stride: float
) -> float:
    """Steps away from a guess in growing strides until the goal is bracketed, then narrows."""
    met = goal.met_by(curve_at(sigma))
    while True:
        other = sigma / (1 + stride) if met else sigma * (1 + stride)
        if goal.met_by(curve := curve_at(other)) != met:
            safe, risky = (sigma, other) if met else (other, sigma)
            return _narrow(lambda value: goal.excess(curve_at(value)), safe, risky)
        if other > 1000 * MOST_NOISE:
            raise ParameterError(
                f"No noise multiplier can be shown to meet the goal of {goal}: the least within "
                f"numerical reach is {goal.measure(curve):.4g}. Relax the goal."
            )
        sigma, stride = other, min(4 * stride, 9.0)


def _narrow(
    excess: Callable[[float], float], safe: float, risky: float, *, integer: bool = False
) -> float:
    """The safe end of a bracket, narrowed by false position and, where that stalls, by halving."""
    widths = [math.inf] * 3
    for _ in range(300):
        least = 1 if integer else _TOLERANCE * min(abs(safe), abs(risky))
        if (width := abs(risky - safe)) <= least:
            break
        below, above = excess(safe), excess(risky)
        guided = width <= widths[-3] / 2 and math.isfinite(above - below) and above > below
        share = below / (below - above) if guided else 0.5
        widths.append(width)
        trial = _between(safe, risky, share)
        # A trial keeps clear of both ends, so that a good estimate closes the bracket at once.
        margin = 1 if integer else least / 2
        trial = min(max(trial, min(safe, risky) + margin), max(safe, risky) - margin)
        trial = round(trial) if integer else trial
        safe, risky = (trial, risky) if excess(trial) <= 0 else (safe, trial)
    return safe


def _between(start: float, end: float, share: float) -> float:
    """A point so far from ``start`` to ``end``: on a log scale, where both are positive."""
    if min(start, end) > 0:
        return math.exp(math.log(start) + share * (math.log(end) - math.log(start)))
    return start + share * (end - start)
