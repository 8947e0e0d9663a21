"""The profile of a composition, from the privacy losses of its parts.

The lattice is chosen from the problem. Where the bulk of the loss is too narrow for one lattice to
resolve it and also reach the tail, finer lattices cover shorter ranges. Each gives valid bounds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpaudit.theory.checks import Floats
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.lattice import ROUNDING, LatticeSum, any_of, connect_dots, ladder
from dpaudit.theory.losses import Loss
from dpaudit.theory.polygon import symmetric_hull
from dpaudit.theory.profile import Profile
from dpaudit.theory.tails import Window, mass_bounds

# The probability that is written off as total loss of privacy.
TAIL = 1e-30
MOST_STEPS = 10**9
KNOT_DENSITY = 512
_LOW_TAIL = 1e-12
_MOST_LATTICES = 6

Losses = Sequence[tuple[Loss, int]]


class Part(NamedTuple):
    """A mechanism that runs ``copies`` times, by its loss for each order of the neighbours."""

    remove: Loss
    add: Loss
    copies: int


def compose_parts(parts: Sequence[Part], tail: float = TAIL) -> Profile:
    """The symmetric hull of running all the parts, for the worse order of the neighbours."""
    if (steps := sum(part.copies for part in parts)) > MOST_STEPS:
        raise ParameterError(
            f"Cannot compose {steps:,} steps: beyond {MOST_STEPS:,}, rounding errors grow too "
            "large to bound."
        )
    profile = _profile([(part.remove, part.copies) for part in parts], tail)
    if any(part.add is not part.remove for part in parts):
        profile = profile.worst(_profile([(part.add, part.copies) for part in parts], tail))
    return symmetric_hull(profile)


def _profile(losses: Losses, tail: float) -> Profile:
    """The hull of the composition for one order of the neighbours."""
    plan = LatticePlan(losses, tail)
    bounds = _basic_bound(losses)
    cap, spacing = math.inf, math.inf
    for _ in range(_MOST_LATTICES):
        finer = plan.spacing(cap)
        if finer > spacing / 2:
            break
        spacing = finer
        total = plan.lattice_sum(spacing, cap, KNOT_DENSITY)
        bounds.append(_lattice_bounds(total, spacing, _depth(total, tail)))
        if spacing <= 1.5 * plan.ideal_spacing:
            break
        cap = plan.blurred_range(spacing)
    return Profile.join(bounds).hull()


def _basic_bound(losses: Losses) -> list[Profile]:
    """The sum of the largest losses, which is the only bound that can reach δ = 0."""
    epsilon = math.fsum(loss.ceiling[0] * copies for loss, copies in losses)
    delta = any_of([(loss.ceiling[1], copies) for loss, copies in losses])
    return [Profile.of(epsilon, delta)] if math.isfinite(epsilon) else []


def _depth(total: LatticeSum, tail: float) -> float:
    """The tail worth resolving. None far below the mass at infinity would show."""
    return max(tail, 1e-7 * total.infinite)


class LatticePlan:
    """Chooses lattices for a composition from a rough first look at its losses.

    Nothing here bears on safety: any lattice gives valid bounds.
    """

    def __init__(self, losses: Losses, tail: float) -> None:
        self._losses, self._tail = losses, tail
        self._steps = sum(copies for _, copies in losses)
        self.supports = [loss.support(tail / self._steps) for loss, _ in losses]
        extent = max(max(-low, high, 1e-100) for low, high in self.supports)
        self._rough_spacing = extent * 2.0**-48
        self._rough = self.lattice_sum(self._rough_spacing, math.inf, 16)
        self._spread, self._travel = self._bulk()
        # Rounding adds about spacing²/6 to each step's variance, which matters more as risk grows.
        share = min(0.08 / math.sqrt(self._steps * min(max(self._spread, 1), 4)), 0.004)
        self.ideal_spacing = max(
            min(share * self._spread, max(0.05, extent / 1000)), self._rough_spacing
        )

    def _bulk(self) -> tuple[float, float]:
        """The root of the summed squares of the losses of a typical run, and their summed size."""
        squares = sizes = 0.0
        for term in self._rough.terms:
            masses, losses = np.exp(term.log_masses), np.abs(term.indices) * self._rough_spacing
            order = np.argsort(-losses)
            rare = np.searchsorted(np.cumsum(masses[order]), 0.1 / self._steps)
            typical = np.minimum(losses, losses[order[min(int(rare), len(order) - 1)]])
            squares += term.copies * float(masses @ typical**2)
            sizes += term.copies * float(masses @ typical)
        return math.sqrt(squares), sizes

    def spacing(self, cap: float) -> float:
        """The spacing to use when single losses above ``cap`` count as infinite."""
        rough = self._rough if cap == math.inf else self.lattice_sum(self._rough_spacing, cap, 16)
        width = rough.top(_depth(rough, self._tail)).point - rough.bottom(_LOW_TAIL)
        points = min(max(1500 * math.sqrt(self._steps), 2**16), 2**21)
        return max(self.ideal_spacing, width * self._rough_spacing / points)

    def decisive_loss(self, threshold: float) -> float:
        """A single loss so large that the other steps all but never pull the sum below this."""
        return 1.01 * threshold - min(self._rough.bottom(1e-6), 0) * self._rough_spacing

    def blurred_range(self, spacing: float) -> float:
        """The ε below which a lattice of this spacing is too coarse."""
        variance = min(self._steps * spacing**2 / 4, spacing * self._travel) + spacing**2
        return 100 * math.sqrt(variance) + 6 * self._spread

    def lattice_sum(self, spacing: float, cap: float, density: int) -> LatticeSum:
        """The composition on a lattice."""
        terms = []
        for (loss, copies), (low, high) in zip(self._losses, self.supports, strict=True):
            first, last = math.floor(min(low, cap) / spacing), math.ceil(min(high, cap) / spacing)
            terms.append(connect_dots(loss, ladder(first, last + 1, density), spacing, copies))
        return LatticeSum(terms)


def _lattice_bounds(total: LatticeSum, spacing: float, tail: float) -> Profile:
    """δ(ε) = P(L = ∞) + E[(1 − e^(ε − L))₊], from an upper bound on the mass at each point."""
    if total.infinite > 1 - _LOW_TAIL:
        return Profile.of(0.0, 1.0)
    top, bottom = total.top(tail), total.bottom(_LOW_TAIL)
    low = min(bottom, top.point) - 1
    start, high = max(low, 0), max(top.point, 1)
    masses = mass_bounds(total, Window(low, high, start), tail)
    masses *= 1 + 1e-11 + 16 * ROUNDING * total.steps
    deltas = hockey_stick(masses, spacing) + total.infinite + tail
    chosen = ladder(0, len(masses) - 1, 2 * KNOT_DENSITY if start == 0 else 8 * KNOT_DENSITY)
    chosen = chosen[chosen < len(masses)]
    bounds = Profile.of((start + chosen) * spacing, deltas[chosen])
    if start == 0:
        return bounds
    advantage = masses @ -np.expm1(-spacing * np.arange(start, high + 1))
    return Profile.join([Profile.of(0.0, advantage + total.infinite + tail + _LOW_TAIL), bounds])


def hockey_stick(masses: Floats, spacing: float) -> Floats:
    """E[(1 − e^(ε − L))₊] at each point ε of a lattice, adding only positive terms."""
    discounted = masses[:0:-1].copy()
    if spacing * len(masses) < 500:
        growth = np.exp(spacing * np.arange(len(discounted)))
        discounted = np.cumsum(discounted * growth) / growth
    else:
        shift = 1
        while shift < len(discounted) and shift * spacing < 700:
            discounted[shift:] += math.exp(-shift * spacing) * discounted[:-shift]
            shift *= 2
    return np.append(np.cumsum(discounted)[::-1] * -math.expm1(-spacing), 0.0)
