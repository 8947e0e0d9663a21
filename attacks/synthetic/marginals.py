"""Reads the noisy counts behind a synthetic table, and scores them by their likelihood ratio.

The real table holds two kinds of record, a target and a usual one. Sampling rows loses the total
of each noisy marginal, but keeps the ratio of these two records' cells.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, compress

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from dpaudit.attacks.outputs.events import Event, binning_for
from dpaudit.attacks.outputs.features import Feature, Kind, Sample, Sides
from dpaudit.attacks.synthetic.columns import ColumnReader, Floats

# The engine reads 1,024 numbers of an output. Pairs are looked for among the first columns.
_MOST_COLUMNS, _MOST_PAIRED = 200, 16
# The correlation of two columns in a probe is near 1 if the generator keeps it, and else near 0.
_KEPT = 0.25
# One of two marginals with equal noise shows 0.71 of what both do.
_NEARLY_ALL = 0.9
# Keeps a share that never varies from making the covariance singular.
_RIDGE = 1e-9


def _read(table: pd.DataFrame, columns: Sequence[ColumnReader]) -> Floats:
    given, absent = dict(table.items()), np.full(len(table), np.nan)
    return np.array([one.read(given[one.name]) if one.name in given else absent for one in columns])


def _numbers(sample: Sample, count: int) -> Floats:
    """A row for each number of the outputs, and a column for each fit that gave a table."""
    values = sample.matrix([Feature((at,), Kind.NUMBER) for at in range(count)])
    return np.asarray(values[:, ~np.isnan(values[0])])


@dataclass(frozen=True)
class TargetCells:
    """Where one column's synthetic values fall, as (low, high), for each of the two records."""

    target: tuple[float, float]
    usual: tuple[float, float]
    distance: float
    """From the middle of the usual record's cell to that of the target's, at the least."""


@dataclass(frozen=True)
class Layout:
    """What a generator keeps of two records. Columns go by their place."""

    cells: dict[int, TargetCells]
    """Of the columns in which it tells them apart."""
    pairs: tuple[tuple[int, int], ...]
    """Those whose relation it keeps."""
    rows: float


@dataclass(frozen=True, eq=False)
class MarginalProbe:
    """Call it on what a generator makes of a table that is mostly copies of one record."""

    columns: tuple[ColumnReader, ...]

    @cached_property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(column.name for column in self.columns)

    def __call__(self, table: pd.DataFrame) -> Floats:
        """The number of rows, each column's fullest cell, and how the cells go together."""
        if not len(table):
            return np.array([np.nan])
        columns = self.columns[:_MOST_COLUMNS]
        values = _read(table, columns)
        with np.errstate(all="ignore"):
            ends = np.array([_fullest(*one) for one in zip(values, columns, strict=True)])
            inside = ((ends[:, :1] <= values) & (values <= ends[:, 1:]))[:_MOST_PAIRED]
            related = np.nan_to_num(np.corrcoef(inside))
        return np.concatenate([[len(table)], ends.ravel(), np.ravel(related)])

    def layout(self, sides: Sides) -> Layout:
        """From a few outputs on mostly the target, and on mostly the usual record."""
        count = min(len(self.columns), _MOST_COLUMNS)
        paired = min(count, _MOST_PAIRED)
        seen = [_numbers(side, 1 + 2 * count + paired**2) for side in sides]
        if not all(side.size for side in seen):
            return Layout({}, (), 0.0)
        ends = [side[1 : 1 + 2 * count].reshape(count, 2, -1) for side in seen]
        cells = {at: found for at in range(count) if (found := _cells(ends[0][at], ends[1][at]))}
        means = np.hstack(seen).mean(axis=1)
        related = means[-(paired**2) :].reshape(paired, paired)
        pairs = combinations((at for at in cells if at < paired), 2)
        return Layout(cells, tuple(pair for pair in pairs if related[pair] > _KEPT), means[0])


def _fullest(values: Floats, column: ColumnReader) -> tuple[float, float]:
    """The commonest category, or the bin over which most numbers are spread evenly."""
    values = values[~np.isnan(values)]
    if not len(values):
        return math.nan, math.nan
    if column.ordered:
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
        return middle - (high - low), middle + (high - low)
    codes, counts = np.unique(values, return_counts=True)
    return (codes[counts.argmax()],) * 2


def _cells(target: Floats, usual: Floats) -> TargetCells | None:
    """From the ends that each fit gave. None unless all fits tell the records apart."""
    gaps = np.subtract.outer(target.mean(axis=0), usual.mean(axis=0))
    if not ((gaps > 0).all() or (gaps < 0).all()):
        return None
    first, second = ((float(ends.min()), float(ends.max())) for ends in (target, usual))
    return TargetCells(first, second, float(np.abs(gaps).min()))


@dataclass(frozen=True, eq=False)
class Marginals:
    """Call it on a synthetic table, for the target's share in each marginal that is kept.

    The first number is that of the rows, and the last ones are the means of the numeric columns.
    """

    columns: tuple[ColumnReader, ...]
    layout: Layout

    @cached_property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def kept(self) -> list[tuple[int, ...]]:
        """Single columns, related pairs, and each larger set that such pairs connect."""
        linked = np.zeros((_MOST_PAIRED, _MOST_PAIRED))
        for pair in self.layout.pairs:
            linked[pair] = 1
        count, labels = connected_components(linked, directed=False)
        sets = (tuple(np.flatnonzero(labels == label).tolist()) for label in range(count))
        singles = ((at,) for at in self.layout.cells)
        return [*singles, *self.layout.pairs, *(one for one in sets if len(one) > 2)]

    @cached_property
    def places(self) -> list[tuple[int, ...]]:
        """The columns behind each number."""
        return [(), *self.kept, *((at,) for at in compress(self.layout.cells, self._spread))]

    @cached_property
    def kinds(self) -> list[int]:
        """Alike for numbers that a generator is likely to treat alike."""
        means = len(self.places) - len(self.kept) - 1
        return [0, *(min(len(one), 3) for one in self.kept), *[4] * means]

    @cached_property
    def _ends(self) -> Floats:
        """By record, end and column."""
        ends = [(cells.target, cells.usual) for cells in self.layout.cells.values()]
        return np.array(ends).transpose(1, 2, 0)[..., None]

    @cached_property
    def _spread(self) -> list[bool]:
        """Which columns hold numbers that are no mere codes."""
        cells = self.layout.cells.items()
        return [self.columns[at].ordered and one.target[0] < one.target[1] for at, one in cells]

    @cached_property
    def _members(self) -> Floats:
        return np.array([[at in one for at in self.layout.cells] for one in self.kept], np.float64)

    @cached_property
    def _widest(self) -> list[int]:
        """Which numbers are the shares in the marginals with the most columns."""
        most = max(map(len, self.kept))
        return [at for at, one in enumerate(self.kept, 1) if len(one) == most]

    def share_without_target(self, sample: Sample) -> float:
        """How often the target's cell is empty in these outputs, in the widest marginals."""
        shares = _numbers(sample, 1 + len(self.kept))[self._widest]
        return float(np.mean(shares == 0)) if shares.size else 0.0

    def main_one(self, score: "LogRatio", sides: Sides) -> tuple[int, ...]:
        """The columns of the widest marginal, if it shows nearly all that the score does."""
        score = LogRatio(score.weights)  # Clipping would shrink its spread, and flatter it.
        widest = self._widest[0]
        member, other = (
            np.array([score(side), side.column(score.features[widest])]) for side in sides
        )
        with np.errstate(all="ignore"):
            gaps = np.abs(np.nanmean(member, axis=1) - np.nanmean(other, axis=1))
            whole, own = gaps / np.hypot(np.nanstd(member, axis=1), np.nanstd(other, axis=1))
        return self.places[widest] if own >= _NEARLY_ALL * whole else ()

    def __call__(self, table: pd.DataFrame) -> Floats:
        columns = [self.columns[at] for at in self.layout.cells]
        values, ends = _read(table, columns), self._ends
        outside = ~((ends[:, 0] <= values) & (values <= ends[:, 1]))
        target, usual = (self._members @ outside == 0).sum(axis=2)
        top, bottom = ends[:, :, self._spread].mean(axis=1)
        # A generator that keeps a noisy mean has no bins, and shows the target in that mean.
        scaled = np.clip((values[self._spread] - bottom) / (top - bottom), -1, 2)
        means = np.nansum(scaled, axis=1) / max(len(table), 1)
        return np.concatenate([[len(table)], target / np.maximum(target + usual, 1), means])


@dataclass(frozen=True, eq=False)
class LogRatio:
    """The log likelihood ratio of the marginals, up to a constant. Each counts from low to high."""

    weights: Floats
    low: Floats | float = -math.inf
    high: Floats | float = math.inf

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        return tuple(Feature((at,), Kind.NUMBER) for at in range(len(self.weights)))

    def __call__(self, sample: Sample) -> Floats:
        values = np.clip(sample.matrix(self.features).T, self.low, self.high)
        return np.asarray(values @ self.weights)


@dataclass(frozen=True)
class Scoring:
    """The best scores of a game's marginals."""

    gaussian: LogRatio
    laplace: LogRatio
    """Under that noise, a count says no more once it lies beyond both tables' own."""
    separation: float
    """How far apart the sides should be on fresh fits, in standard deviations of the score."""
    error: float
    """The standard error of that."""


def fit_scoring(marginals: Marginals, sides: Sides) -> Scoring | None:
    """Fisher's discriminant, with as many free weights as the fits pay for. None for too few."""
    member, other = (_numbers(side, len(marginals.kinds)) for side in sides)
    if min(member.shape[1], other.shape[1]) < 2:
        return None
    shift = member.mean(axis=1) - other.mean(axis=1)
    covariance = (np.cov(member) + np.cov(other)) / 2
    fits = member.shape[1] + other.shape[1]
    found = []
    for ties in _ties(np.array(marginals.kinds), np.diag(covariance) + shift**2 > 0):
        spread = ties @ covariance @ ties.T + _RIDGE * np.eye(len(ties))
        weights = np.linalg.solve(spread, ties @ shift) @ ties
        found.append((_on_fresh_fits(float(weights @ shift), len(ties), fits), weights))
    separation, weights = max(found, key=lambda one: one[0])
    score = LogRatio(weights)
    low, high = np.sort([np.median(member, axis=1), np.median(other, axis=1)], axis=0)
    error = math.sqrt((4 + separation**2 / 2) / fits)
    return Scoring(score, replace(score, low=low, high=high), separation, error)


def central_event(score: LogRatio, sides: Sides) -> Event:
    """That the outputs are likelier with the target. A few fits place this better than any rank."""
    ordered = [np.sort(score(side)) for side in sides]
    binning, middle = binning_for(score, ordered, {}), np.nanmean(ordered, axis=1).mean()
    cuts = np.union1d(binning.cuts, middle + binning.step)
    start = int(np.searchsorted(cuts, middle + binning.step)) + 1
    return Event(replace(binning, cuts=cuts), start, len(cuts) + 1, inside=True, likelier=0)


def _ties(kinds: np.ndarray, varies: np.ndarray) -> Iterator[Floats]:
    """Which numbers share a weight: all the shares, those of a kind, or none."""
    yield np.array([np.isin(kinds, (1, 2, 3))], np.float64)
    if varies.any():
        yield (np.unique(kinds[varies])[:, None] == kinds).astype(np.float64)
        yield np.eye(len(kinds))[varies]


def _on_fresh_fits(seen: float, weights: int, fits: int) -> float:
    """The separation to expect, from the squared one on the fits that chose so many weights.

    Chance adds to the squared separation that is seen. It also turns all but one of the weights
    away from the best ones, through the means and through the covariance.
    """
    true = seen * max(fits - weights - 3, 0) / max(fits - 2, 1) - 4 * weights / fits
    if true <= 0:
        return 0.0
    return true / math.sqrt((true + 4 * (weights - 1) / fits) * fits / (fits - weights + 1))
