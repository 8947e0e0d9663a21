"""Privacy profiles: finite sets of (ε, δ) bounds that hold at once.

δ is a convex function of e^ε. So a chord between two valid bounds is valid, and dropping a bound
can only overstate risk. Every numerical curve rests on those two facts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpaudit.theory.checks import Floats

_VECTOR_ROUNDS = 12
_SLOPE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Profile:
    """Bounds (ε, δ) with ε ≥ 0. ``overlaps`` holds 1 − δ, which keeps a δ near 1 exact."""

    epsilons: Floats
    deltas: Floats
    overlaps: Floats

    @classmethod
    def of(cls, epsilons: ArrayLike, deltas: ArrayLike) -> "Profile":
        """Bounds whose δ is known to absolute precision only."""
        capped = np.minimum(np.array(deltas, dtype=np.float64, ndmin=1), 1.0)
        return cls(np.array(epsilons, dtype=np.float64, ndmin=1), capped, 1 - capped)

    @classmethod
    def join(cls, profiles: Iterable["Profile"]) -> "Profile":
        """All the bounds of several profiles, in the order given."""
        columns = zip(*((p.epsilons, p.deltas, p.overlaps) for p in profiles), strict=True)
        return cls(*(np.concatenate(column) for column in columns))

    def __getitem__(self, selection: slice | NDArray[Any]) -> "Profile":
        return Profile(self.epsilons[selection], self.deltas[selection], self.overlaps[selection])

    def drops(self) -> Floats:
        """How far δ falls from each bound to the next."""
        falls = np.where(self.deltas[1:] < 0.5, -np.diff(self.deltas), np.diff(self.overlaps))
        return np.maximum(falls, 0.0)

    def log_fprs(self) -> Floats:
        """The log of the FPR at which each bound's line, δ + e^ε·FPR, meets the next one's."""
        with np.errstate(divide="ignore"):
            gaps = np.log(-np.expm1(-np.diff(self.epsilons)))
            return np.log(self.drops()) - self.epsilons[1:] - gaps

    def hull(self) -> "Profile":
        """The bounds that no others imply, in order of ε and starting at ε = 0."""
        hull = Profile.join([self, Profile.of(0.0, 1.0)])._falling()
        for _ in range(_VECTOR_ROUNDS):
            log_fprs = hull.log_fprs()
            convex = log_fprs[:-1] >= log_fprs[1:] - _SLOPE_TOLERANCE
            if convex.all():
                return hull
            hull = hull[np.concatenate([[True], convex, [True]])]
        return hull._scan_hull()

    def at(self, epsilons: Floats) -> "Profile":
        """The bounds that a hull implies at other values of ε."""
        left = np.searchsorted(self.epsilons, epsilons, side="right") - 1
        right = np.minimum(left + 1, len(self.epsilons) - 1)
        start, end = self.epsilons[left], self.epsilons[right]
        point = np.minimum(epsilons, end)
        width = np.where(left < right, np.expm1(start - end), -1.0)
        to_left = np.where(left < right, np.expm1(point - end) / width, 1.0)
        to_right = np.exp(point - end) * np.expm1(start - point) / width
        deltas = to_left * self.deltas[left] + to_right * self.deltas[right]
        overlaps = to_left * self.overlaps[left] + to_right * self.overlaps[right]
        return Profile(epsilons, np.minimum(deltas, 1.0), np.minimum(overlaps, 1.0))

    def worst(self, other: "Profile") -> "Profile":
        """The bounds that hold whichever of two hulls is the true one."""
        epsilons = np.union1d(self.epsilons, other.epsilons)
        mine, theirs = self.at(epsilons), other.at(epsilons)
        deltas = np.maximum(mine.deltas, theirs.deltas)
        return Profile(epsilons, deltas, np.minimum(mine.overlaps, theirs.overlaps))

    def log_odds(self) -> Floats:
        """log(δ / (1 − δ)), which orders values of δ at both ends of the range."""
        with np.errstate(divide="ignore"):
            return np.log(self.deltas) - np.log(self.overlaps)

    def _falling(self) -> "Profile":
        """The bounds, in order of ε, that improve on the δ of all before them."""
        log_odds = self.log_odds()
        order = np.lexsort((log_odds, self.epsilons))
        best = np.minimum.accumulate(log_odds[order])
        first = np.diff(self.epsilons[order]) > 0
        return self[order[np.concatenate([[True], first & (best[1:] < best[:-1])])]]

    def _scan_hull(self) -> "Profile":
        """Andrew's monotone chain, for long runs that whole-array rounds peel too slowly."""
        epsilons, deltas, overlaps = (
            column.tolist() for column in (self.epsilons, self.deltas, self.overlaps)
        )

        def log_fpr(i: int, j: int) -> float:
            drop = deltas[i] - deltas[j] if deltas[j] < 0.5 else overlaps[j] - overlaps[i]
            if drop <= 0:
                return -math.inf
            gap = -math.expm1(epsilons[i] - epsilons[j])
            return float(math.log(drop) - math.log(gap) - epsilons[j])

        kept, slopes = [0], [math.inf]
        for index in range(1, len(epsilons)):
            while (slope := log_fpr(kept[-1], index)) > slopes[-1]:
                del kept[-1], slopes[-1]
            kept.append(index)
            slopes.append(slope)
        return self[np.array(kept)]
