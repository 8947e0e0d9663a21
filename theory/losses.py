"""The privacy loss of one mechanism: L = log(P(x)/Q(x)) for an output x drawn from P."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from dpaudit.theory.checks import Floats
from dpaudit.theory.polygon import PolygonCurve


class Cells(NamedTuple):
    """A loss cut at n knots.

    ``masses`` holds the probability up to the first knot, and then that above each knot and up to
    the next. ``excesses`` holds E[1 − e^(knot − L)] over each of those last n cells.
    """

    masses: Floats
    excesses: Floats


class Loss(Protocol):
    """A privacy loss distribution for one order of the neighbours."""

    @property
    def ceiling(self) -> tuple[float, float]:
        """The largest finite loss, which may be unbounded, and the mass of an infinite one."""

    def support(self, tail: float) -> tuple[float, float]:
        """A range that leaves out at most about ``tail`` of the finite losses on each side."""

    def cells(self, knots: Floats) -> Cells:
        """The distribution cut at increasing knots."""


@dataclass(frozen=True, eq=False)
class AtomicLoss:
    """A loss that takes finitely many values, given in increasing order, or is infinite."""

    losses: Floats
    masses: Floats
    infinite: float

    @classmethod
    def of(cls, curve: PolygonCurve) -> "AtomicLoss":
        """The loss of a curve: a side of slope e^ε is a loss of ε, and its rise the mass."""
        steep, infinite = curve.profile.epsilons[1:], float(curve.profile.deltas[-1])
        rises = np.maximum(-np.diff(np.append(curve.corners.tprs, infinite)), 0.0)
        mirrored = rises * np.exp(-steep)
        level = max(1 - infinite - rises.sum() - mirrored.sum(), 0.0)
        losses = np.concatenate([-steep[::-1], [0.0], steep])
        return cls(losses, np.concatenate([mirrored[::-1], [level], rises]), infinite)

    @property
    def ceiling(self) -> tuple[float, float]:
        return float(self.losses[self.masses > 0].max(initial=0.0)), self.infinite

    def support(self, tail: float) -> tuple[float, float]:
        inside = (np.cumsum(self.masses) > tail) & (np.cumsum(self.masses[::-1])[::-1] > tail)
        losses = self.losses[inside]
        return float(losses.min(initial=0.0)), float(losses.max(initial=0.0))

    def cells(self, knots: Floats) -> Cells:
        cell = np.searchsorted(knots, self.losses)
        gaps = np.minimum(knots[np.maximum(cell - 1, 0)] - self.losses, 0.0)
        masses = np.bincount(cell, self.masses, len(knots) + 1).astype(np.float64)
        excesses = np.bincount(cell, -self.masses * np.expm1(gaps), len(knots) + 1)
        masses[-1] += self.infinite
        excesses[-1] += self.infinite
        return Cells(masses, excesses[1:].astype(np.float64))


@dataclass(frozen=True)
class LaplaceLoss:
    """The Laplace mechanism: mass ½ at ε, e^−ε/2 at −ε, and density e^((L − ε)/2)/4 between."""

    epsilon: float

    @property
    def ceiling(self) -> tuple[float, float]:
        return self.epsilon, 0.0

    def support(self, tail: float) -> tuple[float, float]:
        return max(-self.epsilon, self.epsilon + 2 * math.log(tail)), self.epsilon

    def cells(self, knots: Floats) -> Cells:
        # Under both neighbours, a stretch of that density weighs what an atom at its middle does.
        top = self.epsilon
        edges = np.concatenate([[-top], knots[np.abs(knots) < top], [top]])
        stretches = np.exp((edges[1:] - top) / 2) * -np.expm1(-np.diff(edges) / 2)
        losses = np.concatenate([[-top], (edges[:-1] + edges[1:]) / 2, [top]])
        masses = np.concatenate([[math.exp(-top)], stretches, [1.0]]) / 2
        return AtomicLoss(losses, masses, 0.0).cells(knots)


@dataclass(frozen=True)
class SampledGaussianLoss:
    """One step of DP-SGD: P = (1 − q)·N(0, σ²) + q·N(1, σ²) against Q = N(0, σ²).

    The loss at output x is log(1 − q + q·e^((x − ½)/σ²)), which rises with x.
    """

    sigma: float
    rate: float
    ceiling = (math.inf, 0.0)

    def loss(self, output: float) -> float:
        """The loss at an output."""
        exponent = (output - 0.5) / self.sigma**2
        if abs(exponent) < 1:
            return math.log1p(self.rate * math.expm1(exponent))
        absent = math.log1p(-self.rate) if self.rate < 1 else -math.inf
        return float(np.logaddexp(absent, math.log(self.rate) + exponent))

    def outputs(self, losses: Floats) -> Floats:
        """The output at which each loss arises; −∞ for a loss that is below them all."""
        with np.errstate(divide="ignore"):
            log_gaps = np.log(np.maximum(self._gaps(np.minimum(losses, 700.0)), 0.0))
        log_gaps = np.where(losses < 700, log_gaps, losses)
        return self.sigma**2 * (log_gaps - math.log(self.rate)) + 0.5

    def support(self, tail: float) -> tuple[float, float]:
        reach = -self.sigma * float(special.ndtri(tail))
        sampled_reach = -self.sigma * float(special.ndtri(min(tail / self.rate, 0.1)))
        lowest = 1 - reach if self.rate == 1 else -reach
        return self.loss(lowest), self.loss(max(reach, 1 + sampled_reach))

    def cells(self, knots: Floats) -> Cells:
        edges = np.concatenate([[-math.inf], self.outputs(knots), [math.inf]])
        absent, sampled = self.normal_masses(edges)
        # The excess is P − e^knot·Q, with the parts that cancel taken out beforehand.
        offset = self._gaps(np.minimum(knots, 30.0)) * absent[1:]
        if knots[-1] > 30:
            far = knots > 30
            log_absent = log_normal_masses(edges[1:][np.append(far, True)] / self.sigma)
            log_gaps = knots[far] + np.log1p((self.rate - 1) * np.exp(-knots[far]))
            offset[far] = np.exp(log_gaps + log_absent)
        masses = (1 - self.rate) * absent + self.rate * sampled
        return Cells(masses, self.rate * sampled[1:] - offset)

    def normal_masses(self, edges: Floats) -> tuple[Floats, Floats]:
        """The chance of an output between each two edges, without the record and with it."""
        return _normal_masses(edges / self.sigma), _normal_masses((edges - 1) / self.sigma)

    def _gaps(self, losses: Floats) -> Floats:
        """e^loss − (1 − q)."""
        near_zero = np.expm1(losses) + self.rate
        return np.where(losses > -1, near_zero, np.exp(losses) - (1 - self.rate))


@dataclass(frozen=True)
class SwappedGaussianLoss:
    """The same step with P and Q swapped, for a sample rate below 1."""

    step: SampledGaussianLoss

    @property
    def ceiling(self) -> tuple[float, float]:
        return -math.log1p(-self.step.rate), 0.0

    def support(self, tail: float) -> tuple[float, float]:
        reach = -self.step.sigma * float(special.ndtri(tail))
        return -self.step.loss(reach), -self.step.loss(-reach)

    def cells(self, knots: Floats) -> Cells:
        edges = np.concatenate([[-math.inf], self.step.outputs(-knots[::-1]), [math.inf]])
        absent, sampled = (masses[::-1] for masses in self.step.normal_masses(edges))
        # No mass lies above a knot so large that its exponential overflows.
        knots = np.minimum(knots, 700.0)
        shift = self.step.rate * (sampled[1:] - absent[1:])
        return Cells(absent, -np.expm1(knots) * absent[1:] - np.exp(knots) * shift)


def _normal_masses(edges: Floats) -> Floats:
    """The standard normal's mass between each two edges, from the nearer tail."""
    tails = special.ndtr(-np.abs(edges))
    straddles = (edges[:-1] < 0) & (edges[1:] > 0)
    return np.asarray(np.where(straddles, 1 - tails[:-1] - tails[1:], np.abs(np.diff(tails))))


def log_normal_masses(edges: Floats) -> Floats:
    """The log of the standard normal's mass between each two edges, however far out they are."""
    tails = special.log_ndtr(-np.abs(edges))
    larger, smaller = np.maximum(tails[:-1], tails[1:]), np.minimum(tails[:-1], tails[1:])
    with np.errstate(divide="ignore", invalid="ignore"):
        far = larger + np.log(-np.expm1(smaller - larger))
        one_sided = np.sign(edges[:-1]) == np.sign(edges[1:])
        is_far = one_sided & np.isfinite(larger) & (larger < -500)
        return np.where(is_far, far, np.log(_normal_masses(edges)))
