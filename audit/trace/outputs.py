"""Reads whatever a target returns as one row of numbers, with a fixed column for each part."""

import datetime
import decimal
import enum
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.outputs.objects import (
    CONVERSIONS,
    MACHINERY,
    attributes,
    plain_key,
    seconds,
    wording_and_numbers,
)
from dpaudit.theory.checks import Floats

Name = tuple[Any, ...]
_DEEPEST = 12
# Far above the rounding error of double and of single precision, and far below any likely move.
_DOUBLE, _SINGLE = 1e-9, 1e-6


class OutputPart(enum.IntEnum):
    """What a column holds. All but numbers are checksums."""

    NUMBER = 0
    LABEL = 1
    LAYOUT = 2
    """The order of a mapping's keys, the shape of an array, or a `Digest`."""
    ERROR = 3
    GAP = 4
    """Where numbers are NaN or infinite."""


@dataclass(frozen=True)
class Digest:
    """Stands for a part of an output of which only equality matters."""

    value: int


class Columns:
    """A part that an output lacks is NaN in its row."""

    def __init__(self) -> None:
        self.names: list[Name] = []
        self._parts: list[OutputPart] = []
        self._places: dict[tuple[Name, OutputPart], int] = {}
        self._blocks: dict[Name, list[int]] = {}
        self._row: dict[int, float] = {}

    @property
    def parts(self) -> Any:
        return np.array(self._parts, dtype=np.int8)

    def read(self, output: Any) -> Floats:
        self._row, self._arrays = {}, list[tuple[list[int], Floats]]()
        self._read((), output, 0)
        row = np.full(len(self.names), np.nan)
        row[list(self._row)] = list(self._row.values())
        for places, values in self._arrays:
            row[places] = values
        return row

    def failure(self, error: BaseException) -> Floats:
        """An exception is an output like any other."""
        place = self._place((), OutputPart.ERROR)
        row = np.full(len(self.names), np.nan)
        row[place] = _checksum(type(error).__name__)
        return row

    def stacked(self, rows: Sequence[Floats]) -> Floats:
        """Rows of any age, with all the columns that there are now."""
        table = np.full((len(rows), len(self.names)), np.nan)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return table

    def _place(self, name: Name, part: OutputPart) -> int:
        place = self._places.setdefault((name, part), len(self.names))
        if place == len(self.names):
            self.names.append(name)
            self._parts.append(part)
        return place

    def _mark(self, name: Name, part: OutputPart, value: Any) -> None:
        self._row[self._place(name, part)] = _checksum(value)

    def _read(self, name: Name, value: Any, depth: int) -> None:
        if isinstance(value, float | int | numbers.Real | decimal.Decimal | np.bool_):
            self._number(name, value)
        elif isinstance(value, str | bytes):
            wording, found = wording_and_numbers(value)
            self._mark(name, OutputPart.LABEL, wording)
            for place, number in enumerate(found):
                self._number((*name, place), number)
        elif isinstance(value, Digest):
            self._mark(name, OutputPart.LAYOUT, value)
        elif value is None or isinstance(value, enum.Enum):
            self._mark(name, OutputPart.LABEL, value)
        elif isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
            self._number(name, seconds(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._array(name, np.ma.filled(value.astype(np.float64), np.nan))
        elif depth < _DEEPEST and not isinstance(value, MACHINERY):
            self._container(name, value, depth + 1)

    def _container(self, name: Name, value: Any, depth: int) -> None:
        if isinstance(value, Mapping):
            self._entries(name, list(map(plain_key, value)), value.values(), depth)
        elif isinstance(value, Set):
            keys = sorted(map(plain_key, value), key=repr)
            self._entries(name, keys, [1] * len(keys), depth)
        elif isinstance(value, pd.DataFrame):
            self._read(name, _keyed_frame(value), depth)
        elif isinstance(value, np.ndarray):
            self._read(name, value.tolist(), depth)
        elif isinstance(value, Sequence):
            self._sequence(name, value, depth)
        else:
            convert = next((convert for fits, convert in CONVERSIONS if fits(value)), attributes)
            self._read(name, convert(value), depth)

    def _sequence(self, name: Name, items: Sequence[Any], depth: int) -> None:
        if items and all(isinstance(item, float | int) and abs(item) < 1e308 for item in items):
            self._array(name, np.array(items, dtype=np.float64))
            return
        # Rows that each have a text of their own go by it, so that a new row moves no other.
        keys: list[Any] = [_texts(item) for item in items]
        unique = all(keys) and len(set(keys)) == len(keys)
        self._entries(name, keys if unique else list(range(len(items))), items, depth)

    def _entries(self, name: Name, keys: list[Any], values: Iterable[Any], depth: int) -> None:
        self._mark(name, OutputPart.LAYOUT, keys)
        for key, value in zip(keys, values, strict=True):
            self._read((*name, key), value, depth)

    def _number(self, name: Name, value: Any) -> None:
        if -1e308 < value < 1e308:
            self._row[self._place(name, OutputPart.NUMBER)] = float(value)
        else:
            self._mark(name, OutputPart.GAP, str(value))

    def _array(self, name: Name, array: Floats) -> None:
        values, places = np.asarray(array).ravel(), self._blocks.setdefault(name, [])
        places += [
            self._place((*name, at), OutputPart.NUMBER) for at in range(len(places), len(values))
        ]
        self._mark(name, OutputPart.LAYOUT, array.shape)
        if not (finite := np.isfinite(values)).all():
            self._mark(
                name, OutputPart.GAP, (np.flatnonzero(~finite).tolist(), values[~finite].tolist())
            )
        self._arrays.append((places[: len(values)], np.where(finite, values, np.nan)))


def _checksum(value: Any) -> float:
    return float(zlib.crc32(repr(value).encode(errors="replace")))


def _texts(item: Any) -> tuple[str, ...]:
    cells = item.values() if isinstance(item, Mapping) else item
    cells = cells if isinstance(item, Mapping | list | tuple) else [item]
    return tuple(wording_and_numbers(cell)[0] for cell in cells if isinstance(cell, str))


def _keyed_frame(frame: Any) -> Any:
    """By its rows' texts if they tell the rows apart, or else by its index."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    texts = [place for place, kind in enumerate(kinds) if kind not in "biuf"]
    if not texts and kinds[:1] == ["i"] and "f" in kinds:
        texts = [0] * frame.iloc[:, 0].is_monotonic_increasing
    keys = list(zip(*(frame.iloc[:, place].tolist() for place in texts), strict=True))
    columns = [(place, label, column) for place, (label, column) in enumerate(frame.items())]
    if texts and len(set(map(repr, keys))) == len(keys):
        numeric: dict[Any, Any] = {
            label: dict(zip(keys, column.tolist(), strict=True))
            for place, label, column in columns
            if place not in texts
        }
        return numeric or dict.fromkeys(keys, 1)
    return {label: column for _, label, column in columns}


def rounding(values: Floats) -> Floats:
    """For each column, the error that floating point may have put into it."""
    with np.errstate(all="ignore"):
        gaps = np.isnan(values)
        single = ((values.astype(np.float32) == values) | gaps).all(axis=0)
        single &= ((values % 2.0**-4 != 0) & ~gaps).any(axis=0)
        size = np.fmax.reduce(np.abs(values), axis=0, initial=0.0)
    return np.asarray(np.where(single, _SINGLE / 4, _DOUBLE / 1e3) * size)


def apart(first: Floats, second: Floats) -> Any:
    """Where two rows differ by more than floating point explains."""
    first, second = np.broadcast_arrays(first, second)
    with np.errstate(all="ignore"):
        single = (first.astype(np.float32) == first) & (second.astype(np.float32) == second)
        single &= (first % 2.0**-4 != 0) | (second % 2.0**-4 != 0)
        size = np.maximum(np.maximum(np.abs(first), np.abs(second)), 1.0)
        far = np.abs(first - second) > np.where(single, _SINGLE, _DOUBLE) * size
    return far | (np.isnan(first) != np.isnan(second))
