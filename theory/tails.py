"""Upper bounds on the masses of a sum that stay accurate far into its tail.

An FFT's rounding error swamps small masses. Tilting cures that for a light tail. A heavy tail, as
DP-SGD has at small sample rates, is reached by one rare step, which is then convolved on its own.
Every bound is valid, so the least of them is taken at each point.
"""

import math
from typing import NamedTuple

import numpy as np

from dpaudit.theory.checks import Floats
from dpaudit.theory.lattice import Convolution, LatticeSum, Term

# Rounding may make up this share of any tail above _DEEPEST before more work is done.
_NOISE_SHARE = 2e-3
_DEEPEST = 1e-13
_MOST_SPLITS = 5
_MOST_SPLIT_TERMS = 4


class Window(NamedTuple):
    """An FFT spans ``low`` to ``high``, and the masses from ``start`` on are wanted."""

    low: int
    high: int
    start: int


class _Bound(NamedTuple):
    """A bound on each mass, and how much of it allows for rounding."""

    masses: Floats
    noise: Floats

    @classmethod
    def of(cls, result: Convolution, weight: int = 1) -> "_Bound":
        scales = weight * np.exp(np.clip(result.log_scales, -600.0, 600.0))
        return cls((np.maximum(result.masses, 0.0) + result.noise) * scales, result.noise * scales)

    def least(self, other: "_Bound") -> "_Bound":
        return _Bound(np.minimum(self.masses, other.masses), np.minimum(self.noise, other.noise))


def mass_bounds(total: LatticeSum, window: Window, tail: float) -> Floats:
    """At least the mass of the sum at each wanted point, and close where tails exceed ``tail``."""
    if total.steps == 1:
        (term,) = total.terms
        inside = (term.indices >= window.start) & (term.indices <= window.high)
        points, masses = term.indices[inside] - window.start, np.exp(term.log_masses[inside])
        return np.bincount(points, masses, window.high - window.start + 1).astype(np.float64)
    bound = _convolved(total, window, 0.0)
    if tail < 1e-14 * total.steps:
        # A stronger tilt would push mass out of the window, and it would wrap round.
        tilt = min(0.6 * total.top(tail).tilt, total.top(tail**0.4).tilt)
        bound = bound.least(_convolved(total, window, tilt))
    rarity = 1.0
    for _ in range(_MOST_SPLITS if len(total.terms) <= _MOST_SPLIT_TERMS else 0):
        blurred = _blurred_tail(bound, max(_DEEPEST, 1e5 * tail, total.infinite))
        if not 0 < blurred < rarity / 10:
            break
        rarity = blurred
        bound = bound.least(_split(total, window, min(3 * rarity, 1e-3)))
    return bound.masses


def _convolved(total: LatticeSum, window: Window, tilt: float, weight: int = 1) -> _Bound:
    return _Bound.of(total.convolve(window.low, window.high, tilt, window.start), weight)


def _blurred_tail(bound: _Bound, deepest: float) -> float:
    """The largest tail above ``deepest`` of which rounding is a noticeable share, or 0."""
    tails, noise = (np.cumsum(column[::-1]) for column in bound)
    return float(tails[(noise > _NOISE_SHARE * tails) & (tails > deepest)].max(initial=0.0))


def _split(total: LatticeSum, window: Window, rarity: float) -> _Bound:
    """Runs with no rare step, plus for each step the runs in which that one is rare.

    That counts a run with two rare steps twice, which is safe, and seldom matters.
    """
    common, parts = [], []
    for index, term in enumerate(total.terms):
        beyond = np.cumsum(np.exp(term.log_masses[::-1]))[::-1]
        cut = max(int(np.count_nonzero(beyond > rarity / total.steps)), 1)
        common.append(Term(term.indices[:cut], term.log_masses[:cut], term.copies))
        if cut < len(beyond):
            rare = Term(term.indices[cut:], term.log_masses[cut:], 1)
            rest = [t._replace(copies=t.copies - (i == index)) for i, t in enumerate(total.terms)]
            runs = LatticeSum([rare, *(t for t in rest if t.copies)])
            parts.append(_convolved(runs, window, 0.0, term.copies))
    ordinary = LatticeSum(common)
    largest = max(max(int(term.indices[-1]) for term in common), 1)
    tilt = min(math.log(0.1 / rarity) / largest, ordinary.top(rarity**2).tilt)
    parts.append(_convolved(ordinary, window, tilt))
    return _Bound(*np.sum(parts, axis=0))
