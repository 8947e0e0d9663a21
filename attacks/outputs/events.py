"""Events: the sets of outputs on which an attack answers "member"."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.outputs.features import (
    Floats,
    Kind,
    Sample,
    Sides,
    Special,
    listing,
    resolution,
    shortened,
)
from dpaudit.attacks.outputs.views import Single, View, described

Tally = NDArray[np.int64]
Merit = Callable[[Floats, Floats], Floats]
"""How good an attack with this TPR and FPR would be. Higher is better."""
Hides = Callable[[Any], object]
"""Whether a text or a flag must stay out of a report."""

_MOST_ATOMS = 40
_MOST_ENDS = 24
_ATOM_REPEATS = 3
# Standard errors in both rates that chance gives to none of the events of a search.
_BEYOND_CHANCE = 3.6
# Runs taken to differ, so that a few that agree do not pass for a perfect pairing.
_UNPAIRED = 4


@dataclass(frozen=True, eq=False)
class Binning:
    """A view cut into bins. One more bin, the last, holds the outputs with nothing to read."""

    view: View
    cuts: Floats
    atoms: Floats
    """Values that occur again and again. Each has a bin to itself."""
    step: float
    labels: dict[float, str | Special]

    @property
    def kind(self) -> Kind | None:
        """That of the feature, where the view is a single one."""
        return self.view.feature.kind if isinstance(self.view, Single) else None

    def tally(self, sample: Sample) -> Tally:
        """How many outputs fall in each bin."""
        values = self.view(sample)
        tally = self.tally_sorted(np.sort(values[~np.isnan(values)]))
        tally[-1] = len(values) - tally.sum()
        return tally

    def tally_sorted(self, values: Floats) -> Tally:
        ends = np.searchsorted(values, np.append(self.cuts, np.inf), side="right")
        return np.diff(ends, prepend=0, append=len(values))

    @property
    def spans(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        return _spans(len(self.cuts) + 1, self.kind is Kind.LABEL)

    def pairing(self, first: Floats, second: Floats) -> Floats:
        """For each span: by what factor pairing these runs shrinks the error of its ratio.

        Only the runs in which one side falls in the span, and the other does not, add to it.
        """
        edges, (start, stop, _) = np.append(self.cuts, np.inf), self.spans
        size = len(edges) + 2
        cells = (np.searchsorted(edges, first) + 1) * size + np.searchsorted(edges, second) + 1
        below = np.bincount(cells, minlength=size**2).reshape(size, size).cumsum(0).cumsum(1)
        both = below[stop, stop] - below[start, stop] - below[stop, start] + below[start, start]
        hits = np.array([below[stop, -1] - below[start, -1], below[-1, stop] - below[-1, start]])
        apart, variance = hits.sum(axis=0) - 2 * both, (hits * (1 - hits / len(first))).sum(axis=0)
        return np.asarray(np.sqrt(np.minimum((apart + _UNPAIRED) / (variance + _UNPAIRED), 1)))

    def atom_in(self, index: int) -> float | None:
        """The one value that this bin holds, if it is such a bin."""
        if not 0 < index < len(self.cuts):
            return None
        low, high = self.cuts[index - 1 : index + 1]
        inside = self.atoms[(self.atoms > low) & (self.atoms <= high)]
        return float(inside[0]) if len(inside) and high - low < 3 * self.step else None


def binning_for(view: View, ordered: list[Floats], labels: dict[float, str | Special]) -> Binning:
    """Cuts that are fine in the tails of each side's sorted values, and around exact values.

    No cut is rounded, so all move with the values. The counts then say nothing of where those lie.
    """
    sides = [values[: np.searchsorted(values, np.inf)] for values in ordered]
    sides = [values for values in sides if len(values)]
    is_label = isinstance(view, Single) and view.feature.kind is Kind.LABEL
    step = 0.25 if is_label else resolution(*sides)
    atoms = np.unique(np.concatenate([[], *(_atoms(values, step) for values in sides)]))
    atoms = atoms[np.diff(atoms, prepend=-np.inf) > 2 * step]
    cuts = [atoms - step, atoms + step]
    if not is_label:
        plain = np.concatenate([_between(atoms), *_apart(sides), *map(_quantiles, sides)])
        plain = plain[np.isfinite(plain)] + step
        cuts.append(plain[np.abs(plain[:, None] - atoms).min(axis=1, initial=np.inf) > 2 * step])
    known = {code: labels[code] for code in atoms.tolist() if is_label and code in labels}
    return Binning(view, np.unique(np.concatenate(cuts)), atoms, step, known)


def _between(ordered: Floats) -> Floats:
    """The middle of each gap. Halving first cannot overflow."""
    return ordered[1:] / 2 + ordered[:-1] / 2


def _apart(sides: list[Floats]) -> list[Floats]:
    """A cut between the sides, if they do not overlap."""
    if len(sides) < 2:
        return []
    low, high = sorted(sides, key=lambda values: values[0])
    return [_between(np.array([low[-1], high[0]]))] if low[-1] < high[0] else []


def _atoms(ordered: Floats, step: float) -> Floats:
    # Values that are merely close are common in a large sample, so an atom must stand out.
    lag = min(_ATOM_REPEATS - 1, len(ordered) - 1)
    repeated = ordered[lag:][ordered[lag:] - ordered[: len(ordered) - lag] <= step / 1000]
    starts = np.flatnonzero(np.diff(repeated, prepend=-np.inf) > step)
    counts = np.diff(starts, append=len(repeated))
    return repeated[starts[np.argsort(-counts, kind="stable")[:_MOST_ATOMS]]]


def _quantiles(ordered: Floats) -> Floats:
    count = len(ordered)
    tail = (1.5 ** np.arange(math.log(max(count / 16, 1), 1.5) + 1)).astype(np.intp) - 1
    ranks = np.concatenate([tail, np.arange(1, 20) * count // 20, count - 1 - tail])
    return np.asarray(ordered[ranks])


@dataclass(frozen=True, eq=False)
class Event:
    """Bins `start` to `stop` of a binning, or all the others."""

    binning: Binning
    start: int
    stop: int
    inside: bool
    likelier: int
    """The side, 0 or 1, that is taken for the member."""

    def hits(self, tally: Tally) -> int:
        within = int(tally[self.start : self.stop].sum())
        return within if self.inside else int(tally.sum()) - within

    def ranked_bins(self, sides: Sides) -> NDArray[np.intp]:
        """Its own bins and then the others, each by how much these outputs favour the member."""
        tallies = [self.binning.tally(side) + 1 for side in sides]
        bins = np.arange(len(tallies[0]))
        own = ((self.start <= bins) & (bins < self.stop)) == self.inside
        return np.lexsort((tallies[1 - self.likelier] / tallies[self.likelier], ~own))

    @property
    def is_absence(self) -> bool:
        """Whether it asks only if there is something to read."""
        return self.start == len(self.binning.cuts) + 1

    @property
    def atom(self) -> float | None:
        """The exact value that it asks for, if any."""
        return self.binning.atom_in(self.start) if self.stop == self.start + 1 else None

    def in_full(self) -> str:
        """Such as "output above 412". A threshold is private, so this is for no report."""
        view = self.binning.view
        names = listing(dict.fromkeys(feature.describe() for feature in view.features), 3)
        return self.condition_on(described(view, names), lambda _: False, in_full=True)

    def condition_on(self, name: str, hides: Hides, *, in_full: bool = False) -> str:
        """Such as "output above a threshold", for a view that goes by `name`."""
        verb = "is" if self.inside else "is not"
        if self.is_absence and self.binning.kind is Kind.LABEL:
            return f"{name} {verb} an ordinary value"
        if self.is_absence:
            return f"{name} is {'absent' if self.inside else 'present'}"
        if self.atom is not None:
            value = self._exactly(self.atom, hides, in_full)
            return f"{name} {verb} {value or 'one particular value'}"
        ends = {"above": self.start - 1, "below": self.stop - 1}
        ends = {relation: at for relation, at in ends.items() if 0 <= at < len(self.binning.cuts)}
        if not ends:
            return f"{name} is {'present' if self.inside else 'absent'}"
        if in_full:
            span = " and ".join(self._end(at, relation) for relation, at in ends.items())
        else:
            span = "between two thresholds" if len(ends) == 2 else f"{next(iter(ends))} a threshold"
        return f"{name} {span}" if self.inside else f"anything but {name} {span}"

    def _exactly(self, value: float, hides: Hides, in_full: bool) -> str | None:
        if self.binning.kind is Kind.FLAG:
            return None if hides(bool(value)) else str(bool(value))
        if self.binning.kind is not Kind.LABEL:
            return f"exactly {value:.7g}" if in_full else None
        label = self.binning.labels.get(value)
        if isinstance(label, Special):
            return label.words if label.failed or not hides(label.words) else None
        return None if label is None or hides(label) else shortened(label)

    def _end(self, index: int, relation: str) -> str:
        cut, atoms = float(self.binning.cuts[index]), self.binning.atoms
        for atom in atoms[np.abs(atoms - cut) < 1.5 * self.binning.step].tolist():
            if (cut < atom) == (relation == "above"):
                relation = "at least" if cut < atom else "at most"
            return f"{relation} {atom:.7g}"
        return f"{relation} {round(cut - self.binning.step, 12) + 0.0:.7g}"


@dataclass(frozen=True)
class Choice:
    """An event, its rates so far, and the merit that can be expected of it on fresh runs."""

    event: Event
    merit: float
    tpr: float
    fpr: float


def best_event(
    binning: Binning,
    tallies: Tally,
    merit: Merit,
    caution: float,
    *,
    margin: float = 0.0,
    rare: float = 0.0,
    pairing: Floats | float = 1.0,
) -> Choice:
    """The event whose merit is highest with both rates `caution` standard errors less favourable.

    Args:
        tallies: A row for each side.
        margin: Further standard errors, which the verdict on fresh runs will take off.
        rare: Events with fewer hits must be beyond chance. There are many, and chance outweighs
            a small ε in each.
        pairing: From `Binning.pairing`, where both sides drew the same noise.
    """
    start, stop, wariness = binning.spans
    below = np.concatenate([np.zeros((2, 1)), np.cumsum(tallies, axis=1)], axis=1)
    runs = np.maximum(below[:, -1:], 1)
    within = below[:, stop] - below[:, start]
    hits = np.concatenate([within, below[:, -1:] - within], axis=1)
    rarity = rare**2 / (rare**2 + np.maximum(hits.max(axis=0), 1) ** 2)
    errors = (caution + max(_BEYOND_CHANCE - caution, 0) * rarity) * np.tile(wariness * pairing, 2)
    errors = np.minimum(errors + margin * np.tile(wariness, 2), np.sqrt(runs) / 2)
    lower, upper = wilson(hits, runs, errors)
    rates = hits / runs
    merits = np.where(rates > rates[::-1], merit(lower, upper[::-1]), -np.inf)
    # Of events that hold the same outputs, one whose ends are clear of them holds up best.
    gaps = np.diff(binning.cuts, prepend=-np.inf, append=np.inf)
    room = np.minimum(gaps[:-1], gaps[1:]) / binning.step
    tight = np.concatenate([[0], 1 / np.log(3 + np.minimum(room, 1e30)), [0, 0]])
    merits -= 1e-9 * np.tile((tight[start] + tight[stop]) * (stop - start > 1), 2)
    side, at = map(int, np.unravel_index(np.argmax(merits), merits.shape))
    span = at % len(start)
    event = Event(binning, int(start[span]), int(stop[span]), at < len(start), side)
    return Choice(
        event, float(merits[side, at]), float(rates[side, at]), float(rates[1 - side, at])
    )


@cache
def _spans(bins: int, unordered: bool) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    """The runs of bins worth trying, simplest first. The more of a sort, the more doubt in each."""
    spans: list[tuple[int, int, float]] = [(bins, bins + 1, 1.001 if unordered else 0.999)]
    if not unordered:
        spans += [(cut, bins, 1.0) for cut in range(1, bins)]
        spans += [(0, cut, 1.0) for cut in range(1, bins)]
        ends = range(1, bins, max(1, bins // _MOST_ENDS))
        spans += [(low, high, 1.25) for low in ends for high in ends if high > low + 1]
    spans += [(index, index + 1, 0.998 if unordered else 1.2) for index in range(1, bins - 1)]
    start, stop, wariness = zip(*spans, strict=True)
    return np.array(start), np.array(stop), np.array(wariness)


def wilson(hits: Floats, runs: Any, errors: Any) -> tuple[Floats, Floats]:
    """Wilson's score interval: near enough to choose by, and far quicker than Clopper-Pearson."""
    square = errors**2
    centre = hits + square / 2
    margin = errors * np.sqrt(hits * (runs - hits) / runs + square / 4)
    return np.maximum(centre - margin, 0) / (runs + square), (centre + margin) / (runs + square)
