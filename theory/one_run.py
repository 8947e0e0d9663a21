"""Tests of a guarantee from guesses about many canaries in a single run.

They assume that each canary was included by its own fair coin, and that the number of guesses was
fixed without seeing the coins. Each test rejects only counts that the guarantee makes as unlikely
as `level`. Both look at the same count, so they can be used together at no cost.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from dpaudit.theory.checks import Floats
from dpaudit.theory.thresholds import geometric_ranks

# The recursion settles within a few √guesses steps. Stopping early only fails to reject.
_MOST_STEPS = 20_000
_EPSILON_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Guesses:
    """`correct` of `guesses` about `canaries` coins, to be tested at `level`."""

    canaries: int
    guesses: int
    correct: int
    level: float


def p_value(outcome: Guesses, epsilon: float, delta: float) -> float:
    """A bound on the chance of so many correct guesses under (ε, δ)-DP.

    From Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).
    """
    r, v = outcome.guesses, outcome.correct
    if v == 0:
        return 1.0
    # Counting misses keeps precision where the chance of one is tiny.
    miss = special.expit(-epsilon)
    tail = float(special.bdtr(r - v, r, miss))
    if delta == 0:
        return tail
    # The maximum over every window, bounded from above on a geometric grid of their widths.
    widths = np.union1d(np.arange(1, min(v, 200) + 1), geometric_ranks(v, 1.01))
    mass = special.bdtr(r - v + widths, r, miss) - tail
    narrowest = np.append(0, widths[:-1]) + 1
    return min(1.0, tail + 2 * outcome.canaries * delta * float(np.max(mass / narrowest)))


def rejects_curve(outcome: Guesses, least_fpr: Callable[[float], float]) -> bool:
    """Whether the guesses refute the curve that needs `least_fpr(tpr)` to reach `tpr`.

    From Mahloujifar, Melis and Chaudhuri, "Auditing f-Differential Privacy in One Run" (2024).
    """
    m, r, v = outcome.canaries, outcome.guesses, outcome.correct
    right, wrong = outcome.level * v / m, outcome.level * (r - v) / m
    for i in range(v - 1, max(v - 1 - _MOST_STEPS, -1), -1):
        needed = least_fpr(right)
        if needed <= wrong:
            return False
        right, wrong = min(1.0, right + (needed - wrong) * i / (r - i)), needed
        if right + wrong > r / m:
            return True
    return False


def least_fpr_of_profile(epsilons: Floats, deltas: Floats) -> Callable[[float], float]:
    """The least FPR at a TPR, for a mechanism that is (ε, δ)-DP at each of these pairs."""
    growth = np.exp(epsilons)
    return lambda tpr: max(
        0.0, float(np.max((tpr - deltas) / growth)), float(np.max(1 - deltas - growth * (1 - tpr)))
    )


def rejects_epsilon(outcome: Guesses, epsilon: float, delta: float) -> bool:
    """Whether either test refutes (ε, δ)-DP."""
    if p_value(outcome, epsilon, delta) <= outcome.level:
        return True
    growth = math.exp(min(epsilon, 700))
    return rejects_curve(
        outcome, lambda tpr: max(0.0, (tpr - delta) / growth, 1 - delta - growth * (1 - tpr))
    )


def epsilon_lower(outcomes: Iterable[Guesses], delta: float) -> tuple[float, Guesses]:
    """The largest ε that any of the outcomes refutes, and that outcome."""
    return _largest_rejected(outcomes, partial(rejects_epsilon, delta=delta))


def rejects_mu(outcome: Guesses, mu: float) -> bool:
    """Whether the guesses refute μ-Gaussian DP."""
    return rejects_curve(outcome, lambda tpr: float(special.ndtr(special.ndtri(tpr) - mu)))


def mu_lower(outcomes: Iterable[Guesses]) -> float:
    """The largest μ of Gaussian DP that any of the outcomes refutes."""
    return _largest_rejected(outcomes, rejects_mu)[0]


def _largest_rejected(
    outcomes: Iterable[Guesses], rejects: Callable[[Guesses, float], bool]
) -> tuple[float, Guesses]:
    ranked = sorted(outcomes, key=_cautious_log_odds, reverse=True)
    best, strongest = 0.0, ranked[0]
    for outcome in ranked:
        if not rejects(outcome, best):
            continue
        high = math.log(outcome.guesses / outcome.level) + 1
        while high - best > _EPSILON_TOLERANCE:
            middle = (best + high) / 2
            if rejects(outcome, middle):
                best, strongest = middle, outcome
            else:
                high = middle
    return best, strongest


def _cautious_log_odds(outcome: Guesses) -> float:
    """A rough guess at the bound. Trying the best outcome first spares the others' bisections."""
    right, wrong = outcome.correct + 0.5, outcome.guesses - outcome.correct + 0.5
    return math.log(right / wrong) - 3 * math.sqrt(1 / right + 1 / wrong)
