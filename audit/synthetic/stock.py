"""The values from which neighbours are built: the user's own, and a few that are made up."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.columns import DAY, Column, ColumnType, Floats, describe, plain
from dpaudit.audit.synthetic.domain import Allowed, typed

Record = tuple[int, ...]
"""For each column, a place on its shelf."""

# Far enough to leave any range read from the data, and nowhere near overflow.
_SPANS_ABOVE, _SPANS_BELOW = 1000, 3
# A generator may keep a count for every whole number up to the largest.
_LARGEST_STEP = 1e7
_HUGE = 1e12
_MOST_DAYS = 7_300
_NEW_CATEGORY = "unseen category"
# With names and a number, and with no word that a public vocabulary has.
_NEW_TEXT = "Zorvath Quillembry vexomorphed 7305918264 brindlewicks uppon Xanthippol."
_WORDS_OF_TEXT = 3


class MadeUp(StrEnum):
    """A value that the user's table does not hold. Each value words it."""

    HIGH = "above every real value"
    HUGE = "a trillion"
    LOW = "below every real value"
    NEW = "a category that no real row has"
    MISSING = "missing"


@dataclass(frozen=True, eq=False)
class Shelf:
    """One column's values in their own type. Real ones stand at their row numbers."""

    column: Column
    values: pd.Series
    numbers: Floats
    made_up: dict[MadeUp, int]
    typical: tuple[int, int, int]
    """Three real values as unlike as may be: common categories, or low, high and middle numbers."""
    declared: bool
    """Whether the made-up values come from a declared domain."""


@dataclass(frozen=True, eq=False)
class Stock:
    """A shelf for each column."""

    shelves: tuple[Shelf, ...]
    rows: int
    built: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """What each recipe came to, since building it costs more than a quick fit."""

    @classmethod
    def of(
        cls, table: pd.DataFrame, domain: Mapping[Hashable, Allowed], missing_values: bool
    ) -> "Stock":
        shelves = (_shelf(n, series, domain.get(n), missing_values) for n, series in table.items())
        return cls(tuple(shelves), len(table))

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(shelf.column.name for shelf in self.shelves)

    def typical(self, which: int) -> Record:
        return tuple(shelf.typical[which] for shelf in self.shelves)

    def row(self, number: int) -> Record:
        return (number,) * len(self.shelves)

    def made_up(self, like: Record, *kinds: MadeUp) -> Record | None:
        """`like` with a value of these kinds wherever a column has one. None if none has."""
        record = tuple(
            next((shelf.made_up[kind] for kind in kinds if kind in shelf.made_up), place)
            for shelf, place in zip(self.shelves, like, strict=True)
        )
        return None if record == like else record

    def undeclared(self, record: Record) -> list[int]:
        """The columns in which the record holds a value that no generator could know of."""
        return [
            at
            for at, (shelf, place) in enumerate(zip(self.shelves, record, strict=True))
            if place >= self.rows
            and not shelf.declared
            and place != shelf.made_up.get(MadeUp.MISSING)
        ]

    def unguessable(self, record: Record) -> list[int]:
        """The columns in which it holds made-up words, which come out by no coincidence."""
        values = ((at, self.shelves[at].values.iloc[record[at]]) for at in self.undeclared(record))
        return [at for at, v in values if isinstance(v, str) and v in (_NEW_CATEGORY, _NEW_TEXT)]

    def table(self, records: np.ndarray) -> pd.DataFrame:
        """The records, one to a row, with the user's types and a plain index."""
        columns = [
            shelf.values.take(places).reset_index(drop=True)
            for shelf, places in zip(self.shelves, records.T, strict=True)
        ]
        return pd.DataFrame(dict(zip(self.names, columns, strict=True)))

    def numbers(self, records: np.ndarray) -> Floats:
        return np.array([s.numbers[p] for s, p in zip(self.shelves, records.T, strict=True)])

    def describe(self, record: Record) -> dict[str, dict[str, int] | str]:
        """Each value as the number of the row that has it, or in words."""
        return {
            str(shelf.column.name): {"row": place}
            if place < self.rows
            else next(kind for kind, at in shelf.made_up.items() if at == place)
            for shelf, place in zip(self.shelves, record, strict=True)
        }


def _shelf(name: Hashable, real: pd.Series, allowed: Allowed | None, missing: bool) -> Shelf:
    column = describe(name, real)
    seen = column.read(real)
    if allowed is None and isinstance(real.dtype, pd.CategoricalDtype):
        allowed = Allowed(pd.Series(real.cat.categories, dtype=real.dtype))
    extra: dict[MadeUp, pd.Series] = {}
    if not np.isnan(seen).all():
        extra = _declared(column, seen, allowed) if allowed else _invented(column, real, seen)
    can_be_missing = not (isinstance(real.dtype, np.dtype) and real.dtype.kind in "biu")
    if real.isna().any():
        extra[MadeUp.MISSING] = real[real.isna()].iloc[:1]
    elif missing and can_be_missing:
        extra[MadeUp.MISSING] = pd.Series([None], dtype=real.dtype)
    values = pd.concat([real, *extra.values()], ignore_index=True).astype(real.dtype)
    column = column if column.ordered else describe(name, values)
    places = {kind: len(real) + number for number, kind in enumerate(extra)}
    return Shelf(column, values, column.read(values), places, _typical(column, seen), bool(allowed))


def _typical(column: Column, seen: Floats) -> tuple[int, int, int]:
    known = np.flatnonzero(~np.isnan(seen))
    if not len(known):
        return 0, 0, 0
    if column.ordered:
        ascending = known[np.argsort(seen[known], kind="stable")]
        low, high, middle = ascending[[len(known) // 20, -1 - len(known) // 20, len(known) // 2]]
        if seen[low] == seen[high]:
            low, high = ascending[[0, -1]]
        return int(low), int(high), int(low if seen[middle] == seen[high] else middle)
    # Codes go by frequency. A category that is not there gives row 0, so it falls back on code 0.
    first, second, third = (int(np.argmax(seen == (c if c in seen else 0))) for c in range(3))
    return first, second, third


def _declared(column: Column, seen: Floats, allowed: Allowed) -> dict[MadeUp, pd.Series]:
    numbers = column.read(allowed.values)
    if column.ordered:
        beyond = {MadeUp.HIGH: numbers > np.nanmax(seen), MadeUp.LOW: numbers < np.nanmin(seen)}
    else:
        beyond = {MadeUp.NEW: ~np.isin(numbers, seen)}
    return {
        kind: allowed.values.iloc[
            [np.argmin(numbers) if kind is MadeUp.LOW else _last(numbers, at)]
        ]
        for kind, at in beyond.items()
        if at.any()
    }


def _last(numbers: Floats, among: np.ndarray) -> int:
    return int(np.argmax(np.where(among, numbers, -np.inf)))


def _invented(column: Column, real: pd.Series, seen: Floats) -> dict[MadeUp, pd.Series]:
    """Nothing for a column of flags, whose two values are its whole domain."""
    if not column.ordered:
        texts = real.dropna().unique().tolist()
        if not all(isinstance(text, str) for text in texts) or set(map(plain, texts)) <= {0, 1}:
            return {}
        longest = max(map(len, texts))
        digits = all(text.isdigit() for text in texts)
        is_text = any(len(text.split()) >= _WORDS_OF_TEXT for text in texts)
        new = "9" * (longest + 1) if digits else _NEW_TEXT if is_text else _NEW_CATEGORY
        new += "!" * longest * (new in texts)
        return {MadeUp.NEW: pd.Series([new], dtype=real.dtype)}
    if np.isin(seen[~np.isnan(seen)], (0, 1)).all():
        return {}
    found = {}
    for kind, end, spans in (
        (MadeUp.HIGH, np.nanmax(seen), _SPANS_ABOVE),
        (MadeUp.LOW, np.nanmin(seen), -_SPANS_BELOW),
    ):
        span = np.nanmax(seen) - np.nanmin(seen) or max(abs(end), 1)
        step = min(spans * span, max(_LARGEST_STEP, 10 * span))
        with suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            value = typed([_moved(column, real, end, step)], real, column)
            if (column.read(value)[0] - end) * step > 0:
                found[kind] = value
    if real.dtype.kind in "iuf" and real.dtype.itemsize >= 8 and np.nanmax(seen) < _HUGE:
        found[MadeUp.HUGE] = typed([_HUGE], real, column)
    return found


def _moved(column: Column, real: pd.Series, end: float, step: float) -> Any:
    if column.kind is ColumnType.DATE:
        days = np.sign(step) * min(np.ceil(abs(step) / DAY), _MOST_DAYS)
        return pd.Timestamp(round(end + days * DAY), unit="s")
    return pd.Timedelta(seconds=round(end + step)) if real.dtype.kind == "m" else float(end + step)
