"""Rulings on rates that were computed from a trace, and not counted."""

import math
from collections.abc import Callable

import numpy as np

from dpaudit.audit.core.evidence import RateLimits, Rates
from dpaudit.audit.core.judge.power import SmallestFault
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.report import Basis, Measurement
from dpaudit.theory import Curve
from dpaudit.theory.checks import Floats
from dpaudit.theory.intervals import mu_from_rates

EPSILON_TOLERANCE = 0.01
"""Of ε. Code that spends exactly its claim has constants that were rounded by about this much."""

# A threshold that is rounded to one decimal moves δ by this much.
_DELTA_TOLERANCE = 0.05
_LARGEST_EPSILON = 60.0
_DIGITS = 5
# A uniform draw has 53 bits, so a trace is sure of no rarer event.
_LEAST_DELTA = 1e-14


def tolerated(curve: Curve, fpr: Floats) -> Floats:
    """The TPR that a computed attack must pass: the curve's, with a little more ε and δ."""
    allowed, delta = curve.tpr(fpr), curve.tpr(0.0)
    with np.errstate(all="ignore"):
        epsilon = np.nan_to_num(np.log((allowed - delta) / fpr)).clip(0, _LARGEST_EPSILON)
    wider = np.minimum(fpr * np.exp(EPSILON_TOLERANCE * epsilon), 1.0)
    return np.asarray(curve.tpr(wider) * (1 + 1e-9) + _DELTA_TOLERANCE * delta)


def rule_on_rates(rates: Rates, standard: Standard, attack: str) -> Ruling:
    assert standard.curve is not None
    tpr, fpr = _rounded(rates.tpr, math.floor), min(_rounded(rates.fpr, math.ceil), 1.0)
    allowed = standard.curve.tpr(fpr)
    measurement = Measurement(
        attack, tpr, (tpr, tpr), fpr, (fpr, fpr), 0, 0, allowed, standard.description, True
    )
    refuted = bool(tpr > tolerated(standard.curve, np.array([fpr]))[0])
    mu = None if standard.mu is None else float(mu_from_rates(min(tpr, 1 - 1e-16), fpr))
    if standard.basis is Basis.PREMISE:
        return Ruling(refuted, False, standard.basis, measurement, mu_lower=mu)
    lower, ceiling = (
        math.log(max((caught - standard.delta) / flagged, 1.0))
        for caught, flagged in ((tpr, fpr), (1.0, rates.least_fpr))
    )
    return Ruling(refuted, False, standard.basis, measurement, lower, ceiling, mu_lower=mu)


def rule_on_limits(limits: RateLimits, standard: Standard) -> Ruling:
    """Limits refute nothing. Those within the claim clear it, however rare its errors are."""
    assert standard.curve is not None
    within = not (limits.tpr > tolerated(standard.curve, limits.fpr)).any()
    ceiling = max(-math.log(_LEAST_DELTA), (standard.epsilon or 0.0) + 1) if within else None
    return Ruling(False, within, standard.basis, epsilon_ceiling=ceiling)


def smallest_computed_fault(standard: Standard) -> SmallestFault:
    """Twice the tolerance, since the fit takes about as much again."""
    assert standard.curve is not None
    epsilon = standard.epsilon or standard.curve.epsilon(standard.delta or 1e-6)
    return SmallestFault(
        epsilon * (1 + 2 * EPSILON_TOLERANCE),
        max(standard.delta * (1 + 2 * _DELTA_TOLERANCE), _LEAST_DELTA),
    )


def _rounded(rate: float, towards: Callable[[float], int]) -> float:
    unit = 10.0 ** (math.floor(math.log10(rate)) - _DIGITS + 1) if rate else 1.0
    return float(f"{towards(round(rate / unit, 6)) * unit:.{_DIGITS}g}")
