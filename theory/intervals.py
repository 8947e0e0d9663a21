"""Clopper-Pearson bounds on a rate, and the lower bounds on ε and μ that two of them give.

`level` is always the chance that a one-sided bound is wrong. The bounds hold for independent
trials of an attack that was fixed beforehand.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from dpaudit.theory.checks import Floats

# More than any count of trials can show, and finer than any report prints.
_LARGEST_EPSILON, _EPSILON_STEP = 100.0, 1e-6
_QUANTILE_TOLERANCE = 1e-6


def rate_upper(successes: ArrayLike, trials: ArrayLike, level: ArrayLike) -> Floats:
    """The largest rate that leaves probability `level` to so few successes."""
    k, n, level = _as_floats(successes, trials, level)
    bound = _beta_quantile(k + 1, np.maximum(n - k, 1), level, upper=True)
    return np.where(k < n, bound, 1.0)


def rate_lower(successes: ArrayLike, trials: ArrayLike, level: ArrayLike) -> Floats:
    """The smallest rate that leaves probability `level` to so many successes."""
    k, n, level = _as_floats(successes, trials, level)
    bound = _beta_quantile(np.maximum(k, 1), n - k + 1, level, upper=False)
    return np.where(k > 0, bound, 0.0)


def epsilon_from_rates(tpr: ArrayLike, fpr: ArrayLike, delta: float) -> Floats:
    """The least ε at which (ε, δ)-DP allows this TPR at this FPR.

    Both TPR ≤ δ + e^ε·FPR and TNR ≤ δ + e^ε·FNR must hold (Kairouz, Oh and Viswanath, 2015).
    """
    tpr, fpr = _as_floats(tpr, fpr)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.fmax((tpr - delta) / fpr, (1 - fpr - delta) / (1 - tpr))
    return np.asarray(np.log(np.fmax(ratio, 1.0)))


def group_epsilon(tpr: float, fpr: float, delta: float, group: int) -> float:
    """The same for tables that are `group` records apart, rounded down.

    Each record on the way from one table to the other may take a rate up to the curve once more
    (Dong, Roth and Su, "Gaussian Differential Privacy", 2019).
    """
    low, high = 0.0, min(float(epsilon_from_rates(tpr, fpr, delta)), _LARGEST_EPSILON)
    while high - low > _EPSILON_STEP:
        middle, rate = (low + high) / 2, fpr
        growth = math.exp(middle)
        for _ in range(group):
            rate = min(1.0, delta + growth * rate, 1 - (1 - delta - rate) / growth)
        low, high = (middle, high) if rate < tpr else (low, middle)
    return low


def mu_from_rates(tpr: ArrayLike, fpr: ArrayLike) -> Floats:
    """The least μ at which Gaussian DP allows this TPR at this FPR. It says nothing of ε."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.fmax(special.ndtri(tpr) - special.ndtri(fpr), 0.0))


def _as_floats(*values: ArrayLike) -> tuple[Floats, ...]:
    return np.broadcast_arrays(*(np.asarray(value, dtype=np.float64) for value in values))


def _beta_quantile(a: Floats, b: Floats, level: Floats, *, upper: bool) -> Floats:
    """The point with mass `level` above it (or below it), checked against the distribution.

    SciPy's inverse can be off by a factor of two when one shape is huge.
    """
    invert = special.betainccinv if upper else special.betaincinv
    tail = special.betaincc if upper else special.betainc
    quantile = np.array(invert(a, b, level), dtype=np.float64)
    wrong = ~(np.abs(tail(a, b, quantile) - level) <= _QUANTILE_TOLERANCE * level)
    if wrong.any():
        a, b, level = a[wrong], b[wrong], level[wrong]
        # Positive doubles sort as their bit patterns do, so 62 halvings reach the last bit.
        low = np.zeros(a.shape, dtype=np.int64)
        high = np.ones(a.shape).view(np.int64)
        for _ in range(62):
            middle = low + (high - low) // 2
            beyond = (tail(a, b, middle.view(np.float64)) <= level) == upper
            low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
        quantile[wrong] = (high if upper else low).view(np.float64)
    return quantile
