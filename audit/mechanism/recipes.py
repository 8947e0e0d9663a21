"""Pairs of neighbours as recipes, which name the user's rows by number, from 0, and hold none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dpaudit.audit.mechanism.domain import Column, Domain, Sort

_SHOWN_VALUES = 4


class Row(NamedTuple):
    """Stands for the value that this row of the user's data has."""

    number: int


class Derived(NamedTuple):
    """Stands, in a report, for a made-up value that is worked out from the user's data."""

    name: str


@dataclass(frozen=True)
class Own:
    """Stands for a different value in each copy of a record."""

    new: bool
    """Whether they are made up, or else those of the user's column."""


@dataclass(frozen=True)
class Record:
    """Copies of the user's row `like`, with some values changed. None is a missing value."""

    like: int
    values: Mapping[str, Any] = field(default_factory=dict)
    copies: int = 1

    def times(self, copies: int) -> "Record":
        return replace(self, copies=copies)

    def describe(self, domain: Domain) -> str:
        changes = [f"{name} {_words(value)}" for name, value in self.values.items()]
        if len(changes) > _SHOWN_VALUES:
            changes[_SHOWN_VALUES - 1 :] = [f"{len(changes) - _SHOWN_VALUES + 1} more changes"]
        count = "a record" if self.copies == 1 else f"{self.copies:,} records"
        if list(self.values) == list(domain.columns) == ["value"]:
            value = self.values["value"]
            return f"{count} {'' if isinstance(value, Row | Derived) else 'of '}{_words(value)}"
        whole = len(self.values) >= len(domain.attacked)
        row = "your last row" if 0 < self.like == len(domain) - 1 else f"row {self.like}"
        origin = "" if whole else f" like {row}"
        return f"{count}{origin}{' with ' if changes else ''}{', '.join(changes)}"

    def to_dict(self) -> dict[str, Any]:
        values = {name: _encoded(value) for name, value in self.values.items()}
        return {"like_row": self.like, "values": values, "copies": self.copies}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        values = {name: _decoded(value) for name, value in data["values"].items()}
        return cls(int(data["like_row"]), values, int(data["copies"]))


def _words(value: Any) -> str:
    if isinstance(value, Row):
        return f"as in row {value.number}"
    if isinstance(value, Own):
        return f"{'new and ' * value.new}different in each"
    if isinstance(value, Derived):
        return value.name
    if value is None:
        return "null"
    return repr(value) if isinstance(value, str | bool) else f"{value:,.10g}"


def _encoded(value: Any) -> Any:
    if isinstance(value, Row):
        return {"row": value.number}
    if isinstance(value, Own):
        return {"own": "new" if value.new else "seen"}
    if isinstance(value, Derived):
        return {"derived": value.name}
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if "own" in value:
        return Own(value["own"] == "new")
    if "derived" in value:
        return Derived(value["derived"])
    return Row(int(value["row"])) if "row" in value else float(value["float"])


@dataclass(frozen=True)
class Edit:
    """Two tables that share the user's first `rows` and the `filler`, and then differ.

    What differs comes last, so that every shared row keeps its position.
    """

    rows: int
    first: tuple[Record, ...]
    second: tuple[Record, ...]
    filler: tuple[Record, ...] = ()
    in_front: bool = False
    """Put what differs first. Only for sides of equal length."""

    @property
    def shared(self) -> int:
        return self.rows + sum(record.copies for record in self.filler)

    def tables(self, domain: Domain, /) -> tuple[Any, Any]:
        second = self._table(domain, self.second)
        return self._table(domain, self.first) if self.first else second[: self.shared], second

    def _table(self, domain: Domain, own: tuple[Record, ...]) -> Any:
        records = (*self.filler, *own)
        copies = [record.copies for record in records]
        likes = np.repeat(np.array([record.like for record in records], dtype=np.intp), copies)
        rows = np.concatenate([np.arange(self.rows), likes])
        ends = self.rows + np.cumsum([0, *copies])
        arrays = []
        for name, column in domain.columns.items():
            changes = [
                (slice(start, stop), record.values[name])
                for record, start, stop in zip(records, ends, ends[1:], strict=False)
                if name in record.values
            ]
            taken = rows.copy()
            for span, value in changes:
                if isinstance(value, Row):
                    taken[span] = value.number
            values = self._roomy(name, column).take(taken)
            if (name == domain.unit or column.identifies) and len(likes):
                fresh = column.fresh(len(likes))
                if name == domain.unit:
                    person = self.shared - self.rows
                    fresh[person:] = fresh[person : person + 1] * (len(likes) - person)
                values[self.rows :] = fresh
            for span, value in changes:
                if isinstance(value, Own):
                    values[span] = column.varied(int(span.stop - span.start), new=value.new)
                elif not isinstance(value, Row):
                    values[span] = _value(column, value)
            if self.in_front:
                values = values.take(np.roll(np.arange(len(rows)), len(rows) - self.shared))
            arrays.append(values)
        return domain.assemble(arrays)

    def outline(self, domain: Domain, side: int) -> str:
        """One of the two tables, in words that hold nothing of the user's data."""
        made_up = [r for r in (*self.filler, *(self.first, self.second)[side]) if r.copies]
        parts = [_outline(record, domain) for record in made_up[-_SHOWN_VALUES:]]
        parts = ["rows of your data"] * bool(self.rows) + parts
        return f"a table of {' and '.join(parts)}" if parts else "an empty table"

    def _roomy(self, name: str, column: Column) -> Any:
        """The column in a type that holds both sides' values, so that the type tells nothing."""
        given = [record.values.get(name, 0) for record in (*self.filler, *self.first, *self.second)]
        kind = column.values.dtype.kind
        if column.is_whole and any(isinstance(value, float) for value in given):
            return np.asarray(column.values, dtype=np.float64)
        if isinstance(column.values, np.ndarray) and kind in "bU" and None in given:
            return column.values.astype(object)
        return column.values

    def describe(self, domain: Domain) -> str:
        parts = [record.describe(domain) for record in self.filler if record.copies]
        if self.rows:
            sizes = {1: "your first row", len(domain) - 1: "all your rows but the last"}
            sizes[len(domain)] = "your data"
            parts.insert(0, sizes.get(self.rows, f"your first {self.rows:,} rows"))
        first, second = (_group(side, domain) for side in (self.first, self.second))
        if not parts:
            without = f"a table with only {first}" if self.first else "an empty table"
            return f"{without}, against one with {'only ' * bool(self.first)}{second}"
        if not self.first:
            return f"{' and '.join(parts)}, without and with {second}"
        where = "after" if self.in_front else "followed by"
        return f"{' and '.join(parts)}, {where} either {first} or {second}"

    def to_dict(self) -> dict[str, Any]:
        groups = {n: [r.to_dict() for r in getattr(self, n)] for n in ("filler", "first", "second")}
        return {"kind": "records", "real_rows": self.rows, **groups, "in_front": self.in_front}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        first, second, filler = (
            tuple(map(Record.from_dict, data[name])) for name in ("first", "second", "filler")
        )
        return cls(int(data["real_rows"]), first, second, filler, bool(data["in_front"]))


def _group(records: tuple[Record, ...], domain: Domain) -> str:
    words = " and ".join(record.describe(domain) for record in records[:2])
    words += f" and {len(records) - 2:,} more" if len(records) > 2 else ""
    return f"one person who has {words}" if domain.unit else words


def _outline(record: Record, domain: Domain) -> str:
    odd = [
        f"{words} {name!r}" if domain.form != "vector" else f"{words} value"
        for name, value in record.values.items()
        if (words := _oddity(domain.columns[name], value))
    ]
    count = "a made-up record" if record.copies == 1 else f"{record.copies:,} made-up records"
    return f"{count}{' with ' * bool(odd)}{', '.join(odd[:_SHOWN_VALUES])}"


def _oddity(column: Column, value: Any) -> str | None:
    if isinstance(value, Row | bool):
        return None
    if value is None or value != value:
        return "a missing"
    if isinstance(value, str | Own):
        return "a far-out" if column.sort is Sort.DATE else "a new"
    if math.isinf(value):
        return "an infinite"
    if value > column.values.max():
        return "a very large"
    if value <= 0:
        return "a negative" if value else "a zero"
    return "a very small" if value < column.values.min() else None


@dataclass(frozen=True)
class Between:
    """The first table of one pair and the second of another. They need not be neighbours."""

    pairs: tuple[Edit, Edit]

    def tables(self, domain: Domain, /) -> tuple[Any, Any]:
        return self.pairs[0].tables(domain)[0], self.pairs[1].tables(domain)[1]

    def outline(self, domain: Domain, side: int) -> str:
        return self.pairs[side].outline(domain, side)


def _value(column: Column, value: Any) -> Any:
    if value is None:
        # Code may handle the table's own mark for a missing value, and no other.
        return next((gap for gap in column.gaps if pd.isna(gap)), None)
    if column.sort is Sort.DATE:
        zone = getattr(column.values.dtype, "tz", None)
        return np.datetime64(value) if zone is None else pd.Timestamp(value, tz=zone)
    return value


class Move(NamedTuple):
    """Answers `start:stop:step`, counted from 0, each change by `amount`."""

    start: int
    stop: int
    step: int
    amount: float

    def describe(self) -> str:
        last = range(self.start, self.stop, self.step)[-1]
        which = f"answers {self.start} to {last}" if last > self.start else f"answer {last}"
        every = f" in steps of {self.step}" if self.step > 1 and last > self.start else ""
        return f"{which}{every} {'up' if self.amount > 0 else 'down'} by {abs(self.amount):g}"


@dataclass(frozen=True)
class Moves:
    """Two vectors of answers, each made by moving the user's, or a constant `level`."""

    first: tuple[Move, ...]
    second: tuple[Move, ...]
    level: float | Derived | None = None

    def tables(self, domain: Domain, /) -> tuple[Any, Any]:
        return self._vector(domain, self.first), self._vector(domain, self.second)

    def outline(self, domain: Domain, side: int) -> str:
        start = "your answers" if self.level is None else "answers that are all equal"
        return start + ", some moved by up to 1" * bool((self.first, self.second)[side])

    def _vector(self, domain: Domain, moves: tuple[Move, ...]) -> Any:
        (column,) = domain.columns.values()
        values = np.array(column.values, dtype=np.float64)
        if self.level is not None:
            values[:] = self.level
        for start, stop, step, amount in moves:
            values[start:stop:step] += amount
        values = np.clip(values, column.allowed(-1e300), column.allowed(1e300))
        return domain.assemble([values.astype(np.asarray(column.values).dtype)])

    def describe(self, domain: Domain) -> str:
        start = "your answers" if self.level is None else f"answers all {_words(self.level)}"
        first, second = (
            " and ".join(m.describe() for m in side) for side in (self.first, self.second)
        )
        return f"{start}{' with ' * bool(first)}{first}, against the same with {second}"

    def to_dict(self) -> dict[str, Any]:
        sides = {n: [move._asdict() for move in getattr(self, n)] for n in ("first", "second")}
        return {"kind": "answers", "level": _encoded(self.level), **sides}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        first, second = (tuple(Move(**move) for move in data[name]) for name in ("first", "second"))
        return cls(first, second, _decoded(data["level"]))


@dataclass(frozen=True, eq=False)
class Given:
    """The pair that the user gave."""

    first: Any
    second: Any
    rows: tuple[tuple[int, ...], tuple[int, ...]]
    """The rows of each that the other lacks."""

    def tables(self, domain: Domain, /) -> tuple[Any, Any]:
        return self.first, self.second

    def outline(self, domain: Domain, side: int) -> str:
        return ("your own data", "the given neighbour")[side]

    def describe(self, domain: Domain) -> str:
        """It names no row, since that of an added record is the number of records."""
        return "your data against the given neighbour"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "given"}


Recipe = Edit | Moves | Given
