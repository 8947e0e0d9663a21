"""Learns to tell apart the outputs of two neighbours."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dpaudit.attacks.outputs.events import (
    Binning,
    Choice,
    Event,
    Merit,
    Tally,
    best_event,
    binning_for,
)
from dpaudit.attacks.outputs.features import (
    Feature,
    Floats,
    Kind,
    Sample,
    Sides,
    features_of,
    joined_sides,
    resolution,
)
from dpaudit.attacks.outputs.view_fitting import fit_views, increment_views
from dpaudit.attacks.outputs.views import Single, View

_MOST_COLUMNS = 8
_KEPT_BINNINGS, _KEPT_RUNS = 4, 20_000
# A number that at most this share of the outputs has, but enough of them to cut into bins.
_SPARSE_SHARE, _SPARSE_VALUES, _MOST_SPARSE = 0.1, 100, 16
_STORED_VALUES = 1 << 20
_RANKING_VALUES = 1 << 19
_FEWEST_TO_FIT = 8
# The spreads of a few runs seldom differ by more.
_CHANCE_LOG_RATIO = 3.0
_FREEZING_CAUTION = 1.5
# A value is no accident of a thin tail if it repeats so often, with so many outputs either side.
_FEWEST_REPEATS, _FEWEST_AROUND = 4, 20


@dataclass(frozen=True)
class Contrast:
    """How two samples differ in each feature, in units of that feature's noise."""

    features: list[Feature]
    shift: Floats
    spread: Floats
    presence: Floats
    overhang: Floats
    """The share of one side's values that lie beyond all of the other's."""
    varies: Floats
    rescaling: Floats
    """The log of the ratio of the spreads, beyond what chance gives. `spread` stops at 2."""

    @property
    def strength(self) -> Floats:
        return np.asarray(np.hypot.reduce([self.shift, self.spread, self.presence, self.rescaling]))


def contrast(sides: Sides) -> Contrast:
    """A quick comparison by moments."""
    features = features_of(sides)
    runs = slice(max(64, _RANKING_VALUES // max(len(features), 1)))
    values = [side.take(runs).matrix(features) for side in sides]
    with np.errstate(all="ignore"):
        present = [~np.isnan(side) for side in values]
        seen = [side.sum(axis=1) for side in present]
        share = [side.mean(axis=1) for side in present]
        mean = [np.nansum(side, axis=1) / count for side, count in zip(values, seen, strict=True)]
        spread = [
            np.nansum(np.abs(side - centre[:, None]), axis=1) / count
            for side, centre, count in zip(values, mean, seen, strict=True)
        ]
        floors = 1e-8 + 1e-11 * np.abs(mean)
        floor = np.fmax(*floors)
        noise = (spread[0] + spread[1]) / 2 + floor
        weight = np.sqrt(np.minimum(*share)) * (np.minimum(*seen) > 1)
        shift = np.clip(np.nan_to_num((mean[0] - mean[1]) / noise), -100, 100) * weight
        widening = np.nan_to_num((spread[0] - spread[1]) / noise) * weight
        ratio = np.abs(np.log(spread[0] / spread[1]))
        rescaling = np.where((spread > floors).all(axis=0), ratio - _CHANCE_LOG_RATIO, 0)
        rescaling = np.clip(np.nan_to_num(rescaling), 0, 100) * weight
        presence = 2 * (np.arcsin(np.sqrt(share[0])) - np.arcsin(np.sqrt(share[1])))
        whole = [(np.rint(side) == side).sum(axis=1) for side in values]
        # Whole numbers on one side and none on the other cannot be the same noise.
        presence += (
            np.pi * np.trunc(np.nan_to_num(whole[0] / seen[0] - whole[1] / seen[1])) * weight
        )
        low, high = ([f.reduce(side, axis=1) for side in values] for f in (np.fmin, np.fmax))
        overhang = sum(
            ((values[i] > high[1 - i][:, None]) | (values[i] < low[1 - i][:, None])).mean(axis=1)
            for i in (0, 1)
        )
        varies = (np.fmax(*high) - np.fmin(*low) > floor) | (
            (np.minimum(*share) < 1) & (np.maximum(*share) > 0)
        )
    return Contrast(features, shift, widening, presence, np.asarray(overhang), varies, rescaling)


def exact_shifts(paired: Sides) -> dict[Feature, float]:
    """The features that differ by one constant, in runs that drew the same noise on both sides."""
    features = features_of(paired)
    if paired[0].runs != paired[1].runs or paired[0].runs < 2:
        return {}
    first, second = (side.matrix(features) for side in paired)
    with np.errstate(all="ignore"):
        difference = first - second
        steady = np.ptp(difference, axis=1) < 1e-4 * np.ptp(first, axis=1)
    return {f: float(d) for f, d, ok in zip(features, difference[:, 0], steady, strict=True) if ok}


class Distinguisher:
    """What is known of one pair of neighbours.

    It stores outputs and learns from them until it has no more room. From then on its binnings stay
    fixed, and it needs only their tallies.
    """

    def __init__(self) -> None:
        self._paired = True
        self._sparse: list[Feature] = []
        self._pairings: list[Floats | float] = []
        self.shifts: dict[Feature, float] = {}
        self.sides: Sides = Sample(0, {}), Sample(0, {})
        self.frozen = False
        self.binnings: list[Binning] = []
        self.tallies: list[Tally] = []

    def room(self, features: int) -> int:
        """How many more runs a side can store, with outputs of about this many features."""
        most = max(_STORED_VALUES // max(features, 8), 1024)
        return 0 if self.frozen else max(0, most - self.sides[0].runs)

    def learn(self, batches: Iterable[Sides], *, paired: bool = False) -> None:
        """Store these outputs, and fit every view again. `paired` runs drew the same noise."""
        self.sides = joined_sides([*([self.sides] if self.sides[0].runs else []), *batches])
        self._paired &= paired
        self.binnings, self.tallies, self._pairings = [], [], []
        scores = [feature for feature in features_of(self.sides) if feature.kind is Kind.SCORE]
        with np.errstate(all="ignore"):
            features = [feature for feature in self._ranked() if feature not in scores]
            self._sparse = list(filter(self._is_sparse, features))[:_MOST_SPARSE]
            for feature in dict.fromkeys([*features[:_MOST_COLUMNS], *self._sparse, *scores]):
                self._add(Single(feature), self.sides)
            if features and min(side.runs for side in self.sides) >= _FEWEST_TO_FIT:
                # A fitted view is measured on runs that it has not seen.
                fitting, testing = (self._half(start) for start in (0, 1))
                for view in fit_views(fitting, features, self.shifts):
                    self._add(view, testing)
                for view in increment_views(fitting, features_of(fitting)):
                    self._add(view, testing)
        if not self.binnings:
            self._add(Single(Feature((), Kind.NUMBER)), self.sides)

    def freeze(self, merit: Merit, rare: float = 0.0) -> None:
        """Keep only the most promising binnings, and enough outputs for a diagnosis."""
        if self.frozen:
            return
        first, second = (side.take(np.arange(min(side.runs, _KEPT_RUNS))) for side in self.sides)
        self.sides, self.frozen = (first, second), True
        merits = [choice.merit for choice in self._choices(merit, _FREEZING_CAUTION, 0.0, rare)]
        best, sparse = np.argsort(-np.array(merits), kind="stable"), [*map(Single, self._sparse)]
        kept = [
            at
            for at, binning in enumerate(self.binnings)
            if at in best[:_KEPT_BINNINGS] or binning.view in sparse
        ]
        self.binnings = [self.binnings[i] for i in kept]
        self.tallies = [self.tallies[i] for i in kept]
        self._pairings = [self._pairings[i] for i in kept]

    def count(self, tallies: Sequence[Tally]) -> None:
        """Add the tallies of further runs, one for each binning."""
        self.tallies = [old + new for old, new in zip(self.tallies, tallies, strict=True)]

    def best(
        self, merit: Merit, caution: float, *, margin: float = 0.0, rare: float = 0.0
    ) -> Choice:
        """The best event on any binning. A single feature wins a near tie, as it reads better."""
        choices = self._choices(merit, caution, margin, rare)
        best = max(choices, key=lambda choice: choice.merit)
        singles = [choice for choice in choices if choice.event.binning.kind is not None]
        single = max(singles, key=lambda choice: choice.merit, default=best)
        return single if single.merit >= best.merit - 0.01 * abs(best.merit) else best

    def own_value(self) -> Event | None:
        """The commonest exact value that one side has and the other, though all around it, lacks.

        Calls that skip the noise give one. While it is rare, chance events in the tails outbid it.
        """
        found: list[tuple[int, Event]] = []
        for binning, tallies in zip(self.binnings, self.tallies, strict=True):
            for side, (own, other) in enumerate((tallies, tallies[::-1])):
                below = np.cumsum(other[:-1])
                amid = np.minimum(below, below[-1] - below) >= _FEWEST_AROUND
                bins = np.flatnonzero(amid & (own[:-1] >= _FEWEST_REPEATS) & (other[:-1] == 0))
                exact = (at for at in bins.tolist() if binning.atom_in(at) is not None)
                found += [(own[at], Event(binning, at, at + 1, True, side)) for at in exact]
        return max(found, key=lambda one: one[0])[1] if found else None

    def _choices(self, merit: Merit, caution: float, margin: float, rare: float) -> list[Choice]:
        caution += 0.1 * math.log(len(self.binnings))
        choose = partial(best_event, merit=merit, caution=caution, margin=margin, rare=rare)
        known = zip(self.binnings, self.tallies, self._pairings, strict=True)
        with np.errstate(all="ignore"):
            return [choose(binning, tallies, pairing=own) for binning, tallies, own in known]

    def _half(self, start: int) -> Sides:
        return self.sides[0].take(slice(start, None, 2)), self.sides[1].take(slice(start, None, 2))

    def _ranked(self) -> list[Feature]:
        """The features that vary, most telling first."""
        found = contrast(self.sides)
        runs = min(self.sides[0].runs, max(64, _RANKING_VALUES // max(len(found.features), 1)))
        # By chance a few values lie beyond the other side's range, but never many.
        signal = found.strength * math.sqrt(runs / 2) + np.maximum(found.overhang * runs - 5, 0)
        signal += [3.0 * bool(self.shifts.get(feature)) for feature in found.features]
        order = np.argsort(-signal, kind="stable")
        features = [found.features[i] for i in order if found.varies[i]]
        if runs < self.sides[0].runs:
            rare = (f for f, varies in zip(found.features, found.varies, strict=True) if not varies)
            features[1:1] = [feature for feature in rare if self._varies(feature)]
        return features

    def _is_sparse(self, feature: Feature) -> bool:
        """Whether a number is given so seldom that its tails show only in far more runs."""
        most = _SPARSE_SHARE * self.sides[0].runs
        if feature.kind is not Kind.NUMBER or most < _SPARSE_VALUES:
            return False
        return _SPARSE_VALUES <= max(len(side.present(feature)) for side in self.sides) <= most

    def _varies(self, feature: Feature) -> bool:
        values = np.concatenate([side.present(feature) for side in self.sides])
        gaps = len(values) < self.sides[0].runs + self.sides[1].runs
        return len(values) > 0 and bool(gaps or np.ptp(values) > 2 * resolution(values))

    def _add(self, view: View, sides: Sides) -> None:
        read = [view(side) for side in sides]
        ordered = list(map(np.sort, read))
        binning = binning_for(view, ordered, sides[0].labels | sides[1].labels)
        self.binnings.append(binning)
        self.tallies.append(np.array([binning.tally_sorted(values) for values in ordered]))
        self._pairings.append(binning.pairing(*read) if self._paired else 1.0)
