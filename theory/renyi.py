"""The optimal conversion from Rényi DP and zCDP to a curve.

An attack reduces the output to one bit, which cannot raise a Rényi divergence. So its (FPR, TPR)
lies in the convex region where D_order(Bernoulli(TPR) ‖ Bernoulli(FPR)) is within the bound, and
each tangent to that region is an (ε, δ) guarantee. The bound must hold in both directions.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.theory import checks
from dpaudit.theory.checks import Floats
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.polygon import PolygonCurve, approximate_dp, symmetric_hull
from dpaudit.theory.profile import Profile

# Smaller divergences drown in rounding, so they are raised to this.
_LEAST_DIVERGENCE = 1e-18
LARGEST_DIVERGENCE = 1e12
# A larger order is lowered to this, which is safe: the divergence grows with the order.
_LARGEST_ORDER = 1e10
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False, repr=False)
class RenyiCurve(PolygonCurve):
    """A curve that remembers its Rényi bounds, which compose more tightly than it does."""

    orders: Floats
    divergences: Floats


@dataclass(frozen=True, eq=False, repr=False)
class ConcentratedCurve(PolygonCurve):
    """A curve that remembers its ρ, for the same reason."""

    rho: float


def rdp(orders: ArrayLike, epsilons: ArrayLike) -> Curve:
    """Rényi DP at one order or at many. An infinite ε says nothing about its order."""
    order = np.ravel(checks.within("order", orders, 1.0, math.inf))
    bound = np.ravel(checks.within("epsilon", epsilons, 0.0, math.inf))
    if len(order) != len(bound) or not len(order):
        raise ParameterError(
            f"Give one epsilon for each order, not {len(bound)} for {len(order)} orders."
        )
    if (order == 1).any():
        raise ParameterError("order must be above 1, not 1.0.")
    if (bound == 0).any():
        return approximate_dp(0.0)
    useful = bound <= LARGEST_DIVERGENCE
    if not useful.any():
        raise ParameterError(f"epsilon must be at most {LARGEST_DIVERGENCE:g} at some order.")
    order, bound = order[useful], np.maximum(bound[useful], _LEAST_DIVERGENCE)
    pure = bound[np.isinf(order)]
    excess = np.minimum(order, _LARGEST_ORDER) - 1
    logits = _tpr_logits(bound.min())
    best = np.argmin([_log_ratio(logits, excess[[i]], bound[[i]]) for i in range(len(bound))], 0)
    tangents = _tangents(logits, excess[best], bound[best])
    hull = symmetric_hull(Profile.join([tangents, Profile.of(pure, 0 * pure)]))
    return RenyiCurve(hull, order, bound)


def zcdp(rho: float) -> Curve:
    """ρ-zCDP: Rényi DP of ρ·order at every order. It allows more than ``gdp(sqrt(2ρ))``."""
    rho = checks.number("rho", rho, high=LARGEST_DIVERGENCE)
    if rho == 0:
        return approximate_dp(0.0)
    rho = max(rho, _LEAST_DIVERGENCE)
    logits = _tpr_logits(rho)
    # Any order gives a valid tangent, so a few searches and interpolation are enough.
    excess = np.exp(np.interp(logits, logits[::8], _best_log_excess(logits[::8], rho)))
    return ConcentratedCurve(symmetric_hull(_tangents(logits, excess, rho * (1 + excess))), rho)


def _tpr_logits(divergence: float) -> Floats:
    """The TPRs at which to take tangents, from 1e-300 to past the middle of the curve."""
    top = min(divergence + 3, 690.0)
    return np.asarray(4 * np.sinh(np.arange(math.asinh(-690 / 4), math.asinh(top / 4), 0.003)))


def _best_log_excess(logits: Floats, rho: float) -> Floats:
    """Golden-section search for the log of (order − 1) that bounds each TPR most tightly."""

    def cost(log_excess: Floats) -> Floats:
        excess = np.exp(log_excess)
        return _log_ratio(logits, excess, rho * (1 + excess))

    # The best point so far always lies nearer to ``near`` than to ``far``.
    far = np.full_like(logits, math.log(1e-5 / math.sqrt(max(rho, 1.0))))
    near = np.full_like(logits, math.log(100 / math.sqrt(rho)))
    best = far + _GOLDEN * (near - far)
    least = cost(best)
    for _ in range(20):
        trial = far + near - best
        value = cost(trial)
        better = value < least
        far, near = np.where(better, far, near), np.where(better, best, trial)
        best, least = np.where(better, trial, best), np.minimum(value, least)
    return best


def _log_ratio(logits: Floats, excess: Floats, divergence: Floats) -> Floats:
    """The largest log(TPR/FPR) at each TPR, where ``excess`` is the order less 1.

    ``excess`` times the divergence is convex in that log ratio. Newton's method therefore closes
    in from above, and stopping early is safe.
    """
    log_tpr, log_fnr = -np.logaddexp(0, -logits), -np.logaddexp(0, logits)
    tpr, fnr, odds = np.exp(log_tpr), np.exp(log_fnr), np.exp(logits)
    limit = excess * divergence
    start = limit + np.log(-np.expm1((1 + excess) * log_fnr - limit)) - log_tpr
    ratio: Floats = (start + 1e-13 * (1 - log_tpr)) / excess
    for _ in range(80):
        gain = odds * -np.expm1(-ratio)
        up, down = excess * ratio, -excess * np.log1p(gain)
        small = np.log1p(tpr * np.expm1(np.minimum(up, 700.0)) + fnr * np.expm1(down))
        moment = np.where(up < 700, small, np.logaddexp(log_tpr + up, log_fnr + down))
        slope = np.exp(log_tpr + up - moment)
        slope -= np.exp(log_tpr + down - moment - ratio) / (1 + gain)
        step = np.maximum(moment - limit, 0.0) / (excess * slope)
        if (step <= 1e-7 * np.minimum(ratio, 1.0) + 1e-13 * ratio).all():
            break
        ratio = ratio - step
    return ratio * (1 + 1e-12)


def _tangents(logits: Floats, excess: Floats, divergence: Floats) -> Profile:
    """The tangents of slope 1 or more to the region of each order, at each TPR."""
    ratio = _log_ratio(logits, excess, divergence)
    spread = ratio + np.log1p(np.exp(logits) * -np.expm1(-ratio))
    # With u = TPR/FPR and v = FNR/TNR, the slope is (λ−1)(u^λ − v^λ) / λ(u^(λ−1) − v^(λ−1)).
    # It is written u·(1 − share), which makes the intercept TPR·share.
    share = _intercept_share(spread, excess)
    tpr, fnr = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(logits))
    bounds = Profile(ratio + np.log1p(-share), tpr * share, fnr + tpr * (1 - share))
    return bounds[bounds.epsilons >= 0]


def _intercept_share(spread: Floats, excess: Floats) -> Floats:
    """(1 − m·(1 − e^−s)/(e^(m·s) − 1)) / (1 + m), for ``spread`` s and ``excess`` m."""
    scaled = excess * spread
    exact = 1 - excess * -np.expm1(-spread) / np.expm1(np.minimum(scaled, 700.0))
    series = (spread + scaled) / 2 * (1 - (2 * spread + scaled) / 6)
    return np.where(spread + scaled < 1e-5, series, exact) / (1 + excess)
