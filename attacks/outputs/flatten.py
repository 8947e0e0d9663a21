"""Turns whatever a target returns into a `Sample`.

A whole batch is taken apart at once, level by level, since a Python call for each value would cost
more than a fast target does. What is read from one output never depends on the others.
"""

import datetime
import decimal
import enum
import numbers
import types
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.outputs.features import (
    KEY_ORDER,
    MOST_FEATURES,
    Feature,
    Key,
    Kind,
    Path,
    Sample,
    Special,
    Unread,
)
from dpaudit.attacks.outputs.objects import (
    CONVERSIONS,
    MACHINERY,
    attributes,
    has_private,
    key_order,
    plain_key,
    seconds,
    wording_and_numbers,
)

Rows = NDArray[np.intp]
Group = tuple[Any, Sequence[Any], Rows]
"""What some values have in common, those values, and the runs that gave them."""

_DEEPEST = 12
_MOST_ITEMS = 1024
_MOST_LABELS = 512


def flatten(
    outputs: Any, wanted: Collection[Feature] | None = None, *, reads_key_order: bool = True
) -> Sample:
    """The features of a sequence of outputs: those `wanted`, or else the most common ones."""
    reader = _Reader(reads_key_order)
    rows = np.arange(len(outputs))
    if type(outputs) is np.ndarray and _is_numeric(outputs):
        reader.block((), outputs, rows)
    else:
        reader.read((), list(outputs), rows)
    return reader.sample(len(rows), wanted)


class _Reader:
    def __init__(self, reads_key_order: bool) -> None:
        self.reads_key_order = reads_key_order
        self.parts: dict[Feature, list[tuple[Rows, Any]]] = defaultdict(list)
        self.labels: dict[float, str | Special] = {}
        self.values = 0
        self.within: set[int] = set()
        self.unread: set[Unread] = set()

    def sample(self, runs: int, wanted: Collection[Feature] | None) -> Sample:
        features = [f for f in self.parts if wanted is None or f in wanted]
        if wanted is None and len(features) > MOST_FEATURES:
            features.sort(key=lambda f: -sum(len(rows) for rows, _ in self.parts[f]))
            del features[MOST_FEATURES:]
        columns = {feature: self._column(feature, runs) for feature in features}
        size = max(1.0, self.values / max(runs, 1))
        return Sample(runs, columns, self.labels, size, frozenset(self.unread))

    def _column(self, feature: Feature, runs: int) -> NDArray[np.float64]:
        parts = self.parts[feature]
        if feature.kind is Kind.TALLY:
            counts = np.bincount(np.concatenate([rows for rows, _ in parts]), minlength=runs)
            return np.where(counts > 0, counts, np.nan)
        if len(parts[0][0]) == runs and np.ndim(parts[0][1]):
            return np.array(parts[0][1], dtype=np.float64)
        column = np.full(runs, np.nan)
        for rows, values in parts:
            column[rows] = values
        return column

    def put(self, path: Path, kind: Kind, rows: Rows, values: Any) -> None:
        self.parts[Feature(path, kind)].append((rows, values))
        self.values += len(rows)

    def read(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        if len(path) <= _DEEPEST:
            for kind, group, where in _grouped(type, values, rows):
                self._reader_of(kind)(path, group, where)

    def _reader_of(self, kind: type) -> Callable[[Path, Sequence[Any], Rows], None]:
        for kinds, reader in (
            ((Special, types.NoneType, enum.Enum, type(np.ma.masked)), self.specials),
            ((bool, np.bool_), self.flags),
            ((datetime.date, np.datetime64, datetime.timedelta, np.timedelta64), self.times),
            ((numbers.Real, decimal.Decimal), self.numbers),
            ((str, bytes), self.texts),
            (np.ndarray, self.arrays),
            (Mapping, self.mappings),
            (Set, self.sets),
            (Sequence, self.sequences),
            (MACHINERY, self.nothing),
        ):
            if issubclass(kind, kinds):
                return reader
        return self.objects

    def nothing(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        """Generators, functions and the like are no part of a release."""

    def label(self, path: Path, label: str | Special, rows: Rows) -> None:
        code = float(zlib.crc32(repr(label).encode(errors="replace")))
        if len(self.labels) < _MOST_LABELS or len(rows) > 1:
            self.labels[code] = label
        self.put(path, Kind.LABEL, rows, code)

    def specials(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        for _, group, where in _grouped(repr, values, rows):
            first = group[0]
            if not isinstance(first, Special):
                first = Special(str(first), failed=not isinstance(first, enum.Enum))
            self.label(path, first, where)

    def flags(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        self.put(path, Kind.FLAG, rows, values)

    def times(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        self.numbers(path, [seconds(value) for value in values], rows)

    def numbers(self, path: Path, values: Any, rows: Rows) -> None:
        try:
            array = np.asarray(values, dtype=np.float64)
        except OverflowError:
            array = np.array([max(-1e308, min(value, 1e308)) for value in values], dtype=np.float64)
        finite = np.isfinite(array)
        if not finite.all():
            for words, found in (
                ("NaN", np.isnan(array)),
                ("infinity", array == np.inf),
                ("minus infinity", array == -np.inf),
            ):
                if found.any():
                    self.label(path, Special(words), rows[found])
            array = np.where(finite, array, np.nan)
        self.put(path, Kind.NUMBER, rows, array)

    def texts(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        """The wording is a label, and each number in it is a number."""
        parsed = {value: wording_and_numbers(value) for value in set(values)}
        wordings, found = zip(*(parsed[value] for value in values), strict=True)
        whole = next((i for i in reversed(range(len(path))) if isinstance(path[i], int)), None)
        for wording, group, where in _grouped(str, wordings, rows):
            self.label(path, group[0], where)
            if whole is not None:
                anywhere = (*path[:whole], "[:]", *path[whole + 1 :], Key(wording))
                self.put(anywhere, Kind.TALLY, where, 1)
        for length, group, where in _grouped(len, found, rows):
            if length:
                self.block((*path, ".numbers"), np.array(group), where)

    def arrays(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        if type(values[0]) is not np.ndarray or not all(map(_is_numeric, values)):
            self.read(path, [value.tolist() for value in values], rows)
            return
        for _, group, where in _grouped(lambda a: (a.shape, a.dtype.kind), values, rows):
            self.block(path, np.array(group), where)

    def block(self, path: Path, block: NDArray[Any], rows: Rows) -> None:
        """Numeric outputs of one shape, along the first axis."""
        leaf = self.flags if block.dtype.kind == "b" else self.numbers
        if block.ndim == 1:
            leaf(path, block, rows)  # type: ignore[arg-type]
            return
        self.put(path, Kind.LENGTH, rows, block.shape[1])
        flat = block.reshape(len(rows), -1)
        if flat.shape[1] > _MOST_ITEMS:
            self.values += flat[:, _MOST_ITEMS:].size
            self.unread.add(Unread.LATE_ITEMS)
        items = np.ascontiguousarray(flat[:, :_MOST_ITEMS].T)
        for index, item in zip(np.ndindex(block.shape[1:]), items, strict=False):
            leaf((*path, *index), item, rows)
        if flat.shape[1] > 2:
            whole = items if flat.shape[1] <= _MOST_ITEMS else flat.T
            for kind, summary in (
                (Kind.TOTAL, _total(whole)),
                (Kind.LEAST, whole.min(axis=0)),
                (Kind.GREATEST, whole.max(axis=0)),
            ):
                self.put(path, kind, rows, np.where(np.isfinite(summary), summary, np.nan))

    def sequences(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        if hasattr(values[0], "_asdict"):
            self._fields(path, [value._asdict() for value in values], rows)
            return
        for length, group, where in _grouped(len, values, rows):
            self.put(path, Kind.LENGTH, where, length)
            if length > _MOST_ITEMS:
                self.unread.add(Unread.LATE_ITEMS)
            if length > 2:
                group, where = self._without_numeric_lists(path, group, where)
            for index, items in zip(range(_MOST_ITEMS), zip(*group, strict=True), strict=False):
                self.read((*path, index), items, where)

    def _without_numeric_lists(
        self, path: Path, lists: Sequence[Any], rows: Rows
    ) -> tuple[Sequence[Any], Rows]:
        """Read the lists that hold only numbers as arrays, and return the others."""
        plain = {float, int, np.float64, np.int64}
        others: tuple[Sequence[Any], Rows] = (), rows[:0]
        for numeric, group, where in _grouped(
            lambda v: plain.issuperset(map(type, v)), lists, rows
        ):
            if numeric:
                self.block(path, np.array(group, dtype=np.float64), where)
            else:
                others = group, where
        return others

    def mappings(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        for keys, _, where in self._keyed(path, values, rows):
            if self.reads_key_order:
                self.label((*path, KEY_ORDER), Special(key_order(keys), failed=False), where)
            elif len(keys) > 1:
                self.unread.add(Unread.ORDER)

    def _keyed(self, path: Path, values: Sequence[Any], rows: Rows) -> list[Group]:
        self.put(path, Kind.LENGTH, rows, list(map(len, values)))
        return self._entries(path, values, rows, _key)

    def sets(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        # A set of strings has another order in each process.
        self._keyed(path, [dict.fromkeys(sorted(value, key=repr), True) for value in values], rows)

    def _fields(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        self._entries(path, values, rows, ".{}".format)

    def _entries(
        self, path: Path, values: Sequence[Any], rows: Rows, step: Callable[[Any], Key | str]
    ) -> list[Group]:
        """Read each entry, and return the mappings grouped by their keys."""
        layouts = _grouped(tuple, values, rows)
        if len(layouts) == 1:
            columns = zip(*[value.values() for value in values], strict=True)
            for key, items in zip(values[0], columns, strict=True):
                self.read((*path, step(key)), items, rows)
            return layouts
        entries: dict[Any, tuple[list[Any], list[int]]] = defaultdict(lambda: ([], []))
        for row, value in zip(rows.tolist(), values, strict=True):
            for key, item in value.items():
                found, where = entries[key]
                found.append(item)
                where.append(row)
        for key, (found, where) in entries.items():
            self.read((*path, step(key)), found, np.array(where))
        return layouts

    def objects(self, path: Path, values: Sequence[Any], rows: Rows) -> None:
        first = values[0]
        for applies, convert in CONVERSIONS:
            if applies(first):
                self.read(path, [convert(value) for value in values], rows)
                return
        self.label(path, Special(f"a {type(first).__name__}", failed=False), rows)
        if has_private(first):
            self.unread.add(Unread.PRIVATE)
        # An object may point back to one that holds it.
        for seen, group, where in _grouped(lambda value: id(value) in self.within, values, rows):
            if not seen:
                entered = set(map(id, group))
                self.within |= entered
                self._fields(path, [attributes(value) for value in group], where)
                self.within -= entered


def _grouped(key: Callable[[Any], Hashable], values: Sequence[Any], rows: Rows) -> list[Group]:
    keys = list(map(key, values))
    if keys and keys.count(keys[0]) == len(keys):
        return [(keys[0], values, rows)]
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, found in enumerate(keys):
        places[found].append(place)
    return [(found, [values[i] for i in at], rows[at]) for found, at in places.items()]


def _total(items: NDArray[Any]) -> NDArray[np.float64]:
    """The sum of each column, in single precision where its terms are, so that it is seen to be."""
    total = items.sum(axis=0, dtype=np.float64)
    with np.errstate(over="ignore"):
        single = (items[:8].astype(np.float32) == items[:8]).all(axis=0)
        return np.asarray(np.where(single, total.astype(np.float32), total))


def _is_numeric(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf"


def _key(key: Any) -> Key:
    return Key(plain_key(key))
