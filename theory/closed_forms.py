"""The curves of the Gaussian and Laplace mechanisms, in closed form."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.theory import checks
from dpaudit.theory.checks import Floats
from dpaudit.theory.curve import Curve
from dpaudit.theory.polygon import approximate_dp

# A normal tail beyond this many standard deviations is below the least double.
_NORMAL_RANGE = 40.0


def gdp(mu: float) -> Curve:
    """μ-Gaussian DP: N(0, 1) against N(μ, 1), where μ = sensitivity / standard deviation."""
    mu = checks.number("mu", mu, high=1e100)
    return GaussianCurve(mu) if mu else approximate_dp(0.0)


def laplace(epsilon: float) -> Curve:
    """The Laplace mechanism on one number, where ε = sensitivity / scale.

    It allows less than ``approximate_dp(epsilon)``, which covers every ε-DP mechanism.
    """
    return LaplaceCurve(checks.number("epsilon", epsilon))


@dataclass(frozen=True)
class GaussianCurve(Curve):
    """TPR = Φ(Φ⁻¹(FPR) + μ), and δ(ε) = Φ(a) − e^ε·Φ(a − μ) with a = μ/2 − ε/μ."""

    mu: float

    def _tpr(self, fpr: Floats) -> Floats:
        tpr: Floats = np.maximum(special.ndtr(special.ndtri(fpr) + self.mu), fpr)
        return tpr

    def _fnr(self, fpr: Floats) -> Floats:
        fnr: Floats = np.minimum(special.ndtr(-special.ndtri(fpr) - self.mu), 1 - fpr)
        return fnr

    def _threshold(self, epsilon: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.maximum(self.mu / 2 - epsilon / self.mu, -_NORMAL_RANGE)

    def _delta(self, epsilon: Floats) -> Floats:
        # Both terms share the factor exp(-a²/2). Taking it out leaves nothing that overflows.
        a = self._threshold(epsilon)
        start, step = -np.minimum(a, 1.0) / math.sqrt(2), self.mu / math.sqrt(2)
        if step > 1e-5:
            fall = special.erfcx(start) - special.erfcx(start + step)
        else:
            middle = start + step / 2
            fall = 2 * step * (1 / math.sqrt(math.pi) - middle * special.erfcx(middle))
        return np.where(a < 1, np.exp(-a * a / 2) * fall / 2, 1 - self._overlap(epsilon))

    def _overlap(self, epsilon: Floats) -> Floats:
        a = self._threshold(epsilon)
        scaled = np.exp(-a * a / 2) * special.erfcx((self.mu - a) / math.sqrt(2)) / 2
        overlap: Floats = np.minimum(special.ndtr(-a) + scaled, 1.0)
        return overlap

    def _epsilon(self, delta: Floats) -> Floats:
        low = np.zeros_like(delta)
        high = np.full_like(delta, self.mu * (self.mu / 2 + _NORMAL_RANGE))
        for _ in range(60):
            middle = (low + high) / 2
            holds = self._delta(middle) <= delta
            low, high = np.where(holds, low, middle), np.where(holds, middle, high)
        return np.select([delta == 0, delta >= self.advantage()], [math.inf, 0.0], high)

    def _group(self, k: int) -> Curve:
        return gdp(k * self.mu)


@dataclass(frozen=True)
class LaplaceCurve(Curve):
    """Laplace(0, 1) against Laplace(shift, 1), for which δ(ε) = 1 − e^((ε − shift)/2)."""

    shift: float

    def _margin(self, fpr: Floats) -> Floats:
        """How far the shifted centre lies above the threshold that has this FPR."""
        with np.errstate(divide="ignore"):
            return self.shift + np.where(fpr < 0.5, np.log(2 * fpr), -np.log(2 * (1 - fpr)))

    def _tpr(self, fpr: Floats) -> Floats:
        return np.maximum(_laplace_cdf(self._margin(fpr)), fpr)

    def _fnr(self, fpr: Floats) -> Floats:
        return np.minimum(_laplace_cdf(-self._margin(fpr)), 1 - fpr)

    def _delta(self, epsilon: Floats) -> Floats:
        return np.abs(np.expm1(np.minimum(epsilon - self.shift, 0.0) / 2))

    def _overlap(self, epsilon: Floats) -> Floats:
        return np.asarray(np.exp(np.minimum(epsilon - self.shift, 0.0) / 2))

    def _epsilon(self, delta: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.asarray(np.maximum(self.shift + 2 * np.log1p(-delta), 0.0))

    def _group(self, k: int) -> Curve:
        return laplace(k * self.shift)


def _laplace_cdf(x: Floats) -> Floats:
    tail = np.exp(-np.abs(x)) / 2
    return np.where(x < 0, tail, 1 - tail)
