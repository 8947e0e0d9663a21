"""What an audit's trials could have shown, and how many more it would take to clear a claim."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge.ruling import Standard
from dpaudit.theory.checks import Floats
from dpaudit.theory.intervals import epsilon_from_rates

MARGIN = 0.5
"""How far above the claimed ε the ceiling must lie. Only a perfect attack reaches the ceiling."""

# Factors on the trials, about 5% apart, up to more than any audit can run.
_FACTORS = np.geomspace(1, 1e18, 850)
# A fault's size is found to about 1 part in 10⁵ of the range.
_HALVINGS = 17


@dataclass(frozen=True)
class SmallestFault:
    """The smallest faults that the best attack on them would have shown about half of the time."""

    epsilon: float | None
    """The true ε of randomized response, which is the plainest mechanism with that ε."""
    delta: float | None
    """The share of runs in which the record shows outright. None where the design cannot see it."""


def shortfall(standard: Standard, tpr: float, fpr: float) -> float:
    """By what factor the trials must grow to clear, given a perfect attack's bounds on them."""
    if standard.curve is None or not 0 < tpr < 1 or not 0 < fpr < 1:
        return math.inf
    # Without errors, a Clopper-Pearson bound is the level to the power of 1 / trials.
    misses, alarms = -np.expm1(math.log(tpr) / _FACTORS), -np.expm1(math.log1p(-fpr) / _FACTORS)
    enough = _beats_by_margin(standard, misses, alarms)
    return float(_FACTORS[enough.argmax()]) if enough.any() else math.inf


def shortfall_of_ceiling(ceiling: float, epsilon: float) -> float:
    """The same for guesses, whose rate of errors at the ceiling falls as 1 / guesses."""
    now, needed = np.logaddexp(0, [-ceiling, -min(epsilon + MARGIN, 700)])
    return max(1.0, float(now / needed))


def smallest_fault(
    members: int, non_members: int, refutes: Callable[[Counts], bool]
) -> SmallestFault:
    """Tries the counts that each fault leads one to expect."""

    def at_epsilon(epsilon: float) -> bool:
        error = 1 / (1 + math.exp(epsilon))
        caught = members - round(error * members)
        return refutes(Counts(caught, members, round(error * non_members), non_members))

    def at_log_caught(log: float) -> bool:
        return refutes(Counts(min(int(math.exp(log)), members), members, 0, non_members))

    log = least(at_log_caught, math.log(members + 1))
    return SmallestFault(
        least(at_epsilon, math.log(2 * max(members, non_members)) + 1),
        None if log is None else min(int(math.exp(log)), members) / members,
    )


def least(holds: Callable[[float], bool], high: float) -> float | None:
    """The least value from 0 to `high` at which `holds` turns true, if it does."""
    if not holds(high):
        return None
    low = 0.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _beats_by_margin(standard: Standard, misses: Floats, alarms: Floats) -> np.ndarray:
    if standard.epsilon is not None:
        ceiling = epsilon_from_rates(1 - misses, alarms, standard.delta)
        return np.asarray(ceiling >= standard.epsilon + MARGIN)
    # A whole curve has no one ε, so it must be beaten with e^MARGIN times the errors.
    assert standard.curve is not None
    growth = math.exp(MARGIN)
    return np.asarray(1 - misses * growth > standard.curve.tpr(np.minimum(alarms * growth, 1)))
