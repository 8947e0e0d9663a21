"""The curve that a finite set of (ε, δ) bounds implies."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.checks import Floats
from dpaudit.theory.curve import Curve
from dpaudit.theory.neighbours import describe
from dpaudit.theory.profile import Profile

_MOST_GROUP_BOUNDS = 20_000


def approximate_dp(epsilon: float, delta: float = 0.0) -> Curve:
    """The worst case over all (ε, δ)-DP mechanisms."""
    bound = checks.number("epsilon", epsilon), checks.below_one("delta", delta)
    return ApproximateCurve(symmetric_hull(Profile.of(*bound)), bound)


def no_privacy() -> Curve:
    """The curve of a release that may expose every record."""
    return PolygonCurve(Profile.of(0.0, 1.0))


def symmetric_hull(bounds: Profile) -> Profile:
    """The hull of bounds that hold for both orders of the neighbours.

    Each such bound also caps the advantage, at (e^ε − 1 + 2δ)/(e^ε + 1).
    """
    bounds = Profile.join([bounds, Profile.of(0.0, 1.0)])
    shrink = np.exp(-bounds.epsilons)
    advantages = Profile(
        np.zeros_like(shrink),
        np.minimum((2 * bounds.deltas * shrink - np.expm1(-bounds.epsilons)) / (1 + shrink), 1.0),
        2 * bounds.overlaps * shrink / (1 + shrink),
    )
    best = int(np.argmin(advantages.log_odds()))
    steeper = bounds[bounds.epsilons >= bounds.epsilons[best]]
    return Profile.join([advantages[best : best + 1], steeper]).hull()


class Corners(NamedTuple):
    """Where each bound meets the next, from the middle of the curve towards FPR 0."""

    log_fprs: Floats
    tprs: Floats
    fnrs: Floats


class _Sides(NamedTuple):
    """The polygon from FPR 0 to 1. Side i ends at ``ends[i]``."""

    ends: Floats
    intercepts: Floats
    overlaps: Floats
    root_slopes: Floats


@dataclass(frozen=True, eq=False, repr=False)
class PolygonCurve(Curve):
    """TPR is the least of the lines δ + e^ε·FPR and of their mirror images.

    Every line is a valid bound, so rounding in the choice of a line cannot understate risk.
    """

    profile: Profile

    def __repr__(self) -> str:
        scope = f", for {describe(self.neighbours)} neighbours" if self.neighbours else ""
        return f"<Curve with advantage {self.advantage():.4g}{scope}>"

    @cached_property
    def corners(self) -> Corners:
        """The corners of the steep half. The other half is its mirror image."""
        profile = self.profile
        gaps = np.diff(profile.epsilons)
        rises = profile.drops() / -np.expm1(-gaps)
        tprs = np.minimum(profile.deltas[1:] + rises, 1.0)
        fnrs = np.maximum(profile.overlaps[:-1] - rises * np.exp(-gaps), 0.0)
        log_fprs = np.minimum(profile.log_fprs(), math.log(0.5))
        falling, rising = np.minimum.accumulate, np.maximum.accumulate
        return Corners(falling(log_fprs), falling(tprs), rising(fnrs))

    @cached_property
    def _sides(self) -> _Sides:
        ends = np.concatenate([np.exp(self.corners.log_fprs[::-1]), self.corners.fnrs])
        lines = Profile.join([self.profile[::-1], _mirrored(self.profile[1:])])
        # The slope is kept as its square root, since e^ε overflows before e^ε·FPR does.
        root_slopes = np.exp(np.minimum(lines.epsilons / 2, 400.0))
        return _Sides(np.maximum.accumulate(ends), lines.deltas, lines.overlaps, root_slopes)

    def _tpr(self, fpr: Floats) -> Floats:
        side = self._sides.ends.searchsorted(fpr)
        root = self._sides.root_slopes[side]
        tpr = self._sides.intercepts[side] + fpr * root * root
        return np.minimum(np.maximum(tpr, fpr), 1.0)

    def _fnr(self, fpr: Floats) -> Floats:
        side = self._sides.ends.searchsorted(fpr)
        root = self._sides.root_slopes[side]
        fnr = self._sides.overlaps[side] - fpr * root * root
        return np.maximum(np.minimum(fnr, 1 - fpr), 0.0)

    def _delta(self, epsilon: Floats) -> Floats:
        return self.profile.at(epsilon).deltas

    def _overlap(self, epsilon: Floats) -> Floats:
        return self.profile.at(epsilon).overlaps

    def _epsilon(self, delta: Floats) -> Floats:
        epsilons, deltas = self.profile.epsilons, np.minimum.accumulate(self.profile.deltas)
        first = np.searchsorted(-deltas, -delta)
        result = np.where(first == 0, 0.0, math.inf)
        inside = (first > 0) & (first < len(deltas))
        right, wanted = first[inside], delta[inside]
        share = (wanted - deltas[right]) / (deltas[right - 1] - deltas[right])
        with np.errstate(divide="ignore"):
            back = np.log1p(share * np.expm1(epsilons[right - 1] - epsilons[right]))
        # Where δ falls steeply, the nearest double may lie on the wrong side of the answer.
        found = np.nextafter(np.maximum(epsilons[right] + back, epsilons[right - 1]), math.inf)
        result[inside] = np.minimum(found, epsilons[right])
        return result

    def _group(self, k: int) -> Curve:
        result = self
        for bit in f"{k:b}"[1:]:
            result = _chain(result, result)
            if bit == "1":
                result = _chain(result, self)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class ApproximateCurve(PolygonCurve):
    """The curve of one (ε, δ) ``bound``."""

    bound: tuple[float, float]


def _mirrored(bounds: Profile) -> Profile:
    """The same bounds with the neighbours swapped, as lines of slope e^−ε."""
    shrink = np.exp(-bounds.epsilons)
    intercepts = bounds.deltas * shrink - np.expm1(-bounds.epsilons)
    return Profile(-bounds.epsilons, intercepts, bounds.overlaps * shrink)


def _chain(inner: PolygonCurve, outer: PolygonCurve) -> PolygonCurve:
    """The curve whose TPR is ``outer.tpr(inner.tpr(fpr))``, for two powers of one curve.

    Its sides pair each side of ``inner`` with the sides of ``outer`` that its TPRs reach.
    """
    with np.errstate(divide="ignore", over="ignore"):
        reached = (np.log(inner.corners.tprs) - np.log(inner.corners.fnrs))[::-1]
        log_fprs, tprs, fnrs = outer.corners
        steep = log_fprs - np.log1p(-np.exp(log_fprs))
        ends = np.maximum.accumulate(np.concatenate([steep[::-1], np.log(fnrs) - np.log(tprs)]))
        starts = np.concatenate([[-math.inf], np.union1d(reached, ends)])
        first = inner.profile[::-1][np.searchsorted(reached, starts, side="right")]
        lines = Profile.join([outer.profile[::-1], _mirrored(outer.profile[1:])])
        second = lines[np.searchsorted(ends, starts, side="right")]
        carried = np.exp(second.epsilons + np.log(first.deltas))
    deltas = np.minimum(second.deltas + carried, 1.0)
    overlaps = np.where(deltas < 0.5, 1 - deltas, second.overlaps - carried * (1 + 1e-13))
    bounds = Profile(first.epsilons + second.epsilons, deltas, np.maximum(overlaps, 0.0))
    stride = len(starts) // _MOST_GROUP_BOUNDS + 1
    return PolygonCurve(symmetric_hull(bounds[bounds.epsilons >= 0][::stride]))
