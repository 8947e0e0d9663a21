"""Summarises a synthetic table for an attacker who knows every row but one, the target.

After Stadler, Oprisanu and Troncoso, "Synthetic Data – Anonymisation Groundhog Day" (2022). Numbers
are measured from the target, in units of the two neighbours' span. A report may hold none of them,
since beside a generator's public range they give both away.
"""

import math
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.columns import UNKNOWN, ColumnReader, Floats, describe, factorized
from dpaudit.attacks.synthetic.text import letters

Flags = NDArray[np.bool_]
Table = dict[Hashable, pd.Series]

# A window around a number, since the generator's bins are unknown.
_WIDE = 0.1
_ROUNDING = 1e-7
_MARGIN = 0.25
_MOST_OF_A_ROW = 0.8
_MOST_RELATED, _MOST_FOREIGN = 16, 24


class Of(StrEnum):
    """What a statistic measures. Each value words it."""

    ROWS = "the number of rows"
    HEADER = "a checksum of the column names"
    LIKE = "the share of rows like the target in {}"
    NEAR = "the share of rows near the target in {}"
    EQUAL = "the share of rows equal to the target in {}"
    PILED = "the share of rows equal to most other records in {}"
    USUAL = "the share of rows like most other records in {}"
    OUTSIDE = "the share of {} beyond the other records' range"
    MISSING = "the share of {} that is missing"
    DISTINCT = "the number of distinct values of {}"
    MEAN = "the mean of {}"
    MEDIAN = "the median of {}"
    SPREAD = "the spread of {}"
    LEAST = "the least of {}"
    GREATEST = "the greatest of {}"
    CLOSEST = "the gap from the target to the closest value of {}"
    BOTH = "the share of rows like the target in both {} and {}"
    CORRELATION = "the correlation of {} and {}"
    COPIES = "the share of near copies of the target"
    NEAREST = "the distance from the target to the nearest row"
    WORDING = "the share of the target's own wording in {} that comes out anywhere"
    UNMATCHED = "the number of values of {} that are like no real one"
    CHECKSUM = "a checksum of the values of {} that are like no real one"
    FOREIGN = "statistic {1} of new column {0}"


class Statistic(NamedTuple):
    """One number that is read off a synthetic table."""

    of: Of
    columns: tuple[int, ...] = ()

    def describe(self, names: Sequence[Hashable]) -> str:
        if self.of is Of.FOREIGN:
            return self.of.format(*self.columns)
        return self.of.format(*(repr(names[at]) for at in self.columns))


@dataclass(frozen=True, eq=False)
class Summary:
    """Call it on a synthetic table. Arrays have a row for each column."""

    columns: tuple[ColumnReader, ...]
    others: Floats
    """The table without the target, as `ColumnReader.read` gives it."""
    target: Floats
    replaces: bool
    """Whether the target takes the place of the last of `others`, its rival."""
    relations: bool
    """Whether to measure pairs of columns too."""
    wording: Mapping[int, tuple[str, ...]]
    """By column, the fragments of the target's text that no other record has."""

    def __call__(self, table: pd.DataFrame) -> dict[Statistic, float]:
        given = dict(table.items())  # Looking each name up would first build pandas' index of them.
        header = zlib.crc32(ascii(sorted(map(str, given))).encode())
        found = {Statistic(Of.ROWS): float(len(table)), Statistic(Of.HEADER): float(header)}
        if len(table):
            with np.errstate(all="ignore"):
                found.update(self._statistics(given, len(table)))
                found.update(_foreign({n: one for n, one in given.items() if n not in self.names}))
        return found

    @cached_property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def true_shares(self) -> Floats:
        """In each column, the share of the table with the target that is like the target."""
        return np.asarray((self._like(self._known).sum(axis=1) + 1) / (self._known.shape[1] + 1))

    @cached_property
    def _known(self) -> Floats:
        """The records that both tables hold."""
        return self.others[:, :-1] if self.replaces else self.others

    @cached_property
    def _ordered(self) -> Flags:
        return np.array([column.ordered for column in self.columns])

    @cached_property
    def _range(self) -> tuple[Floats, Floats]:
        return np.fmin.reduce(self.others, axis=1), np.fmax.reduce(self.others, axis=1)

    @cached_property
    def _span(self) -> Floats:
        span = np.fmax(self._range[1], self.target) - np.fmin(self._range[0], self.target)
        # Categories lie a whole span apart.
        return np.where(self._ordered & (span > 0), span, 1.0)[:, None]

    @cached_property
    def _territory(self) -> tuple[Floats, Floats]:
        """The values that are closer to the target's than to any other."""
        target = self.target[:, None]
        below = np.where(self.others < target, self.others, -np.inf).max(axis=1, keepdims=True)
        above = np.where(self.others > target, self.others, np.inf).min(axis=1, keepdims=True)
        ordered = self._ordered[:, None]
        return (
            np.where(ordered, target / 2 + below / 2, target - 0.5),
            np.where(ordered, target / 2 + above / 2, target + 0.5),
        )

    @cached_property
    def _usual(self) -> Floats:
        """The commonest value of each column, or the middle one where many are as common."""
        usual = []
        for row in self.others:
            values, counts = np.unique(row, return_counts=True)
            commonest = values[counts == counts.max()]
            usual.append(commonest[len(commonest) // 2])
        return np.array(usual)

    @cached_property
    def _landmarks(self) -> Floats:
        """The usual record and the target."""
        return np.array([self._usual, self.target])[:, :, None]

    @cached_property
    def _missing_landmarks(self) -> list[list[int]]:
        return list(np.argwhere(np.isnan(self._landmarks[:, :, 0])).tolist())

    def _all_gaps(self, values: Floats) -> Floats:
        """From each landmark, between 0 and 1. A missing value equals only a missing one."""
        gaps = np.abs(values - self._landmarks)
        gaps /= self._span
        np.fmin(gaps, 1.0, out=gaps)
        for record, at in self._missing_landmarks:
            gaps[record, at] = ~np.isnan(values[at])
        return np.asarray(gaps)

    def _like(self, values: Floats) -> Flags:
        low, high = self._territory
        both_missing = np.isnan(values) & np.isnan(self.target)[:, None]
        return np.asarray((values > low) & (values < high) | both_missing)

    def _statistics(self, table: Table, rows: int) -> Iterator[tuple[Statistic, float]]:
        present = np.array([name in table for name in self.names])
        values = np.full((len(self.columns), rows), np.nan)
        for at in np.flatnonzero(present):
            values[at] = self.columns[at].read(table[self.columns[at].name])
        yield from self._unmatched(table, values, present)
        if not present.any():
            return
        all_gaps, like = self._all_gaps(values), self._like(values)
        ascending = np.sort(values, axis=1)
        for_all = {
            Of.LIKE: _share(like),
            Of.USUAL: _share(all_gaps[0] <= _WIDE),
            Of.MISSING: _share(np.isnan(values)),
            Of.DISTINCT: 1.0 + (np.diff(ascending) > _ROUNDING * self._span).sum(axis=1),
        }
        yield from _by_column(for_all, present)
        if (ordered := present & self._ordered).any():
            yield from _by_column(self._of_numbers(ascending, all_gaps), ordered)
        yield from self._of_rows(all_gaps[1, present])
        if self.relations:
            yield from self._related(values, like, np.flatnonzero(present)[:_MOST_RELATED])

    def _unmatched(
        self, table: Table, values: Floats, present: Flags
    ) -> Iterator[tuple[Statistic, float]]:
        """To every other statistic, all such values are alike."""
        unread = np.where(self._ordered[:, None], np.isnan(values), values == UNKNOWN)
        texts = []
        for at in np.flatnonzero(present & unread.any(axis=1)).tolist():
            places, distinct = factorized(table[self.names[at]][unread[at]])
            if own := list(map(str, distinct)):
                yield Statistic(Of.UNMATCHED, (at,)), float(len(own))
                yield Statistic(Of.CHECKSUM, (at,)), _checksum(own, places)
                texts += own
        for name, series in table.items() if self.wording else ():
            texts += () if name in self.names else map(str, factorized(series)[1])
        released = letters(" ".join(texts)) if self.wording else ""
        for at, fragments in self.wording.items() if released else ():
            found = sum(fragment in released for fragment in fragments)
            yield Statistic(Of.WORDING, (at,)), found / len(fragments)

    def _of_numbers(self, ascending: Floats, all_gaps: Floats) -> dict[Of, Floats]:
        usual, gaps = all_gaps[:2]
        low, high = (end[:, None] for end in self._range)
        margin = _MARGIN * (high - low) + _ROUNDING * self._span
        origin = np.where(np.isnan(self.target), self._usual, self.target)[:, None]
        scaled = (ascending - origin) / self._span
        count = (~np.isnan(scaled)).sum(axis=1)
        mean, rows = np.nansum(scaled, axis=1) / count, np.arange(len(scaled))
        return {
            Of.NEAR: _share(gaps <= _WIDE),
            Of.EQUAL: _share(gaps <= _ROUNDING),
            Of.PILED: _share(usual <= _ROUNDING),
            Of.CLOSEST: gaps.min(axis=1),
            Of.OUTSIDE: _share((ascending < low - margin) | (ascending > high + margin)),
            Of.MEAN: mean,
            Of.SPREAD: np.sqrt(np.nansum((scaled - mean[:, None]) ** 2, axis=1) / count),
            Of.LEAST: scaled[:, 0],
            Of.MEDIAN: scaled[rows, count // 2],
            Of.GREATEST: scaled[rows, count - 1],
        }

    def _of_rows(self, gaps: Floats) -> Iterator[tuple[Statistic, float]]:
        matches = (gaps <= _WIDE).sum(axis=0)
        copies = matches >= math.ceil(_MOST_OF_A_ROW * len(gaps))
        yield Statistic(Of.COPIES), float(copies.sum()) / len(copies)
        yield Statistic(Of.NEAREST), float(gaps.sum(axis=0).min()) / len(gaps)

    def _related(
        self, values: Floats, like: Flags, places: NDArray[np.intp]
    ) -> Iterator[tuple[Statistic, float]]:
        marks = like[places].astype(np.float64)
        both = marks @ marks.T / marks.shape[1]
        scores = np.where(self._ordered[:, None], values / self._span, like)[places]
        scores = np.nan_to_num(scores - np.nanmean(scores, axis=1, keepdims=True))
        products = scores @ scores.T
        spreads = np.sqrt(products.diagonal()) + _ROUNDING
        correlations = products / np.outer(spreads, spreads)
        for first, second in combinations(range(len(places)), 2):
            pair = int(places[first]), int(places[second])
            yield Statistic(Of.BOTH, pair), float(both[first, second])
            yield Statistic(Of.CORRELATION, pair), float(correlations[first, second])


def _share(rows: Flags) -> Floats:
    return np.asarray(rows.sum(axis=1) / rows.shape[1])


def _by_column(found: dict[Of, Floats], kept: Flags) -> Iterator[tuple[Statistic, float]]:
    places = np.flatnonzero(kept).tolist()
    for of, values in found.items():
        for at, value in zip(places, values[kept].tolist(), strict=True):
            if math.isfinite(value):
                yield Statistic(of, (at,)), value


def _foreign(table: Table) -> Iterator[tuple[Statistic, float]]:
    """Columns that the real table lacks. They go by number, since a name may be a real value."""
    for place, name in enumerate(sorted(table, key=str)[:_MOST_FOREIGN]):
        series = table[name]
        if (column := describe(name, series)).ordered:
            values = np.arcsinh(column.read(series))
        else:
            values = pd.util.hash_array(series.astype(str).to_numpy(dtype=object)) / 2.0**64
        if len(values := values[~np.isnan(values)]):
            found = values.mean(), values.min(), values.max(), values.std(), len(np.unique(values))
            for number, value in enumerate(found):
                yield Statistic(Of.FOREIGN, (place, number)), float(value)


def _checksum(texts: list[str], places: NDArray[np.intp]) -> float:
    """From 0 to 1. It moves with the share of each distinct text, whatever code that is in."""
    sums = np.array([zlib.crc32(text.encode(errors="replace")) for text in texts])
    return float(sums[places[places >= 0]].mean() / 2**32)
