"""The values from which neighbours are built: the user's own, and a few that are made up.

Made-up values stay within a declared domain. Without one, a record may hold any finite value.
"""

import datetime
import decimal
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.columns import (
    DAY,
    UNKNOWN,
    ColumnReader,
    ColumnType,
    Floats,
    describe,
    plain,
)
from dpaudit.attacks.texts import NEW_WORD_LENGTH, repeated
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.synthetic.frames import listing

Record = tuple[int, ...]
"""For each column, the place of its value."""

# Far enough to leave any range read from the data, and nowhere near overflow.
_SPANS_ABOVE, _SPANS_BELOW = 1000, 3
# A generator may keep a count for every whole number up to the largest.
_LARGEST_STEP = 1e7
_HUGE = 1e12
_MOST_DAYS = 7_300
_NEW_CATEGORY = "unseen category"
# With a name and a number, and with no word that a public vocabulary has.
_NEW_TEXT = repeated(("Zorvath", "vexomorphed", "7305918264", "brindlewicks"), NEW_WORD_LENGTH)
_WORDS_OF_TEXT = 3
OBSERVED = "observed"
Declaration = Mapping[Hashable, Any] | str | None

_FORMS = 'Give a list of its values, or {"min": LOW, "max": HIGH} for numbers and dates.'


class MadeUp(StrEnum):
    """A value that the user's table does not hold. Each value words it."""

    HIGH = "above every real value"
    HUGE = "a trillion"
    LOW = "below every real value"
    NEW = "a category that no real row has"
    MISSING = "missing"


@dataclass(frozen=True, eq=False)
class ColumnValues:
    """One column's values in their own type. Real ones stand at their row numbers."""

    column: ColumnReader
    series: pd.Series
    numbers: Floats
    made_up: dict[MadeUp, int]
    typical: tuple[int, int, int]
    """Three real values as unlike as may be: common categories, or low, high and middle numbers."""
    declared: bool
    """Whether the made-up values come from a declared domain."""


@dataclass(frozen=True, eq=False)
class Values:
    """What records can be made of."""

    by_column: tuple[ColumnValues, ...]
    rows: int
    built: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """What each recipe came to, since building it costs more than a quick fit."""

    @property
    def columns(self) -> tuple[ColumnReader, ...]:
        return tuple(one.column for one in self.by_column)

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(column.name for column in self.columns)

    def typical(self, which: int) -> Record:
        return tuple(one.typical[which] for one in self.by_column)

    def row(self, number: int) -> Record:
        return (number,) * len(self.by_column)

    def made_up(self, like: Record, *kinds: MadeUp) -> Record | None:
        """`like` with a value of these kinds wherever a column has one. None if none has."""
        record = tuple(
            next((one.made_up[kind] for kind in kinds if kind in one.made_up), place)
            for one, place in zip(self.by_column, like, strict=True)
        )
        return None if record == like else record

    def undeclared(self, record: Record) -> list[int]:
        """The columns in which the record holds a value that no generator could know of."""
        return [
            at
            for at, (one, place) in enumerate(zip(self.by_column, record, strict=True))
            if place >= self.rows and not one.declared and place != one.made_up.get(MadeUp.MISSING)
        ]

    def unguessable(self, record: Record) -> list[int]:
        """The columns in which it holds made-up words, which come out by no coincidence."""
        values = (
            (at, self.by_column[at].series.iloc[record[at]]) for at in self.undeclared(record)
        )
        return [at for at, v in values if isinstance(v, str) and v in (_NEW_CATEGORY, _NEW_TEXT)]

    def table(self, records: np.ndarray) -> pd.DataFrame:
        """The records, one to a row, with the user's types and a plain index."""
        columns = [
            one.series.take(places).reset_index(drop=True)
            for one, places in zip(self.by_column, records.T, strict=True)
        ]
        return pd.DataFrame(dict(zip(self.names, columns, strict=True)))

    def numbers(self, records: np.ndarray) -> Floats:
        return np.array([s.numbers[p] for s, p in zip(self.by_column, records.T, strict=True)])

    def describe(self, record: Record) -> dict[str, dict[str, int] | str]:
        """Each value as the number of the row that has it, or in words."""
        return {
            str(one.column.name): {"row": place}
            if place < self.rows
            else next(kind for kind, at in one.made_up.items() if at == place)
            for one, place in zip(self.by_column, record, strict=True)
        }


@dataclass(frozen=True, eq=False)
class _Allowed:
    """What one column may hold: just these values, or anything between the two."""

    values: pd.Series
    is_range: bool = False


def values_of(table: pd.DataFrame, declared: Declaration, missing_values: bool) -> Values:
    """With `missing_values`, these are tried even in the columns that have none."""
    domain = _declarations(declared, table)
    columns = (_column_values(n, one, domain.get(n), missing_values) for n, one in table.items())
    return Values(tuple(columns), len(table))


def _column_values(
    name: Hashable, real: pd.Series, allowed: _Allowed | None, missing: bool
) -> ColumnValues:
    column = describe(name, real)
    seen = column.read(real)
    if allowed is None and isinstance(real.dtype, pd.CategoricalDtype):
        allowed = _Allowed(pd.Series(real.cat.categories, dtype=real.dtype))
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
    return ColumnValues(
        column, values, column.read(values), places, _typical(column, seen), bool(allowed)
    )


def _typical(column: ColumnReader, seen: Floats) -> tuple[int, int, int]:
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


def _declared(column: ColumnReader, seen: Floats, allowed: _Allowed) -> dict[MadeUp, pd.Series]:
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


def _invented(column: ColumnReader, real: pd.Series, seen: Floats) -> dict[MadeUp, pd.Series]:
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
            value = _typed([_moved(column, real, end, step)], real, column)
            if (column.read(value)[0] - end) * step > 0:
                found[kind] = value
    if real.dtype.kind in "iuf" and real.dtype.itemsize >= 8 and np.nanmax(seen) < _HUGE:
        found[MadeUp.HUGE] = _typed([_HUGE], real, column)
    return found


def _moved(column: ColumnReader, real: pd.Series, end: float, step: float) -> Any:
    if column.kind is ColumnType.DATE:
        days = np.sign(step) * min(np.ceil(abs(step) / DAY), _MOST_DAYS)
        return pd.Timestamp(round(end + days * DAY), unit="s")
    return pd.Timedelta(seconds=round(end + step)) if real.dtype.kind == "m" else float(end + step)


def _declarations(declared: Declaration, table: pd.DataFrame) -> dict[Hashable, _Allowed]:
    """The declaration in each column's own type, refused if the table lies outside it."""
    if declared is None:
        return {}
    if isinstance(declared, str) and declared == OBSERVED:
        return {name: _Allowed(series.dropna().iloc[:1]) for name, series in table.items()}
    if not isinstance(declared, Mapping):
        raise InputError(f"The domain must be {OBSERVED!r} or map each column to its values.")
    if unknown := [name for name in declared if name not in table.columns]:
        raise InputError(
            f"The domain names {listing(unknown)}, but the table has {listing(table)}. "
            "Check the spelling."
        )
    return {name: _allowed(name, table[name], values) for name, values in declared.items()}


def _typed(values: Iterable[Any], like: pd.Series, column: ColumnReader) -> pd.Series:
    """Values written as the real column writes its own."""
    example = next(iter(like.dropna().iloc[:1].tolist()), None)
    if column.kind is ColumnType.DATE:
        values = [_date(pd.Timestamp(value), example, column) for value in values]
    elif isinstance(example, decimal.Decimal):
        values = [decimal.Decimal(str(value)) for value in values]
    elif like.dtype.kind in "iu":
        limits = np.iinfo(getattr(like.dtype, "numpy_dtype", like.dtype))
        values = [min(max(round(value), limits.min), limits.max) for value in values]
    elif isinstance(like.dtype, pd.CategoricalDtype):
        values = [value for value in values if value in like.cat.categories]
    return pd.Series(list(values), dtype=like.dtype)


def _date(moment: pd.Timestamp, example: Any, column: ColumnReader) -> Any:
    zone = "UTC" if "%z" in (column.date_format or "") else getattr(example, "tzinfo", None)
    moment = moment.tz_localize("UTC") if moment.tzinfo is None else moment
    moment = moment.tz_convert(zone)
    if column.date_format:
        return moment.strftime(column.date_format)
    if isinstance(example, pd.Timestamp):
        return moment.as_unit(example.unit)
    return moment.to_pydatetime() if isinstance(example, datetime.datetime) else moment.date()


def _allowed(name: Hashable, series: pd.Series, declared: Any) -> _Allowed:
    column = describe(name, series)
    parts = declared.values() if isinstance(declared, Mapping) else declared
    if isinstance(parts, Collection) and any(isinstance(part, list | dict) for part in parts):
        raise InputError(f"The domain of {name!r} is nested. {_FORMS}")
    if isinstance(declared, Mapping) and set(declared) == {"min", "max"}:
        declared = declared["min"], declared["max"]
        if not column.ordered:
            raise InputError(
                f"The domain gives {name!r} a range, but it holds categories. {_FORMS}"
            )
    if isinstance(declared, str | Mapping) or not isinstance(declared, Iterable):
        raise InputError(f"The domain of {name!r} is {declared!r}. {_FORMS}")
    is_range = column.ordered and isinstance(declared, tuple) and len(declared) == 2
    values = [value for value in declared if value is not None]
    try:
        if not column.ordered:
            seen = series.dropna().unique().tolist()
            spelt = {plain(value): value for value in seen} | {value: value for value in seen}
            values = [spelt.get(value, spelt.get(plain(value), value)) for value in values]
        elif is_range and series.dtype.kind in "iu":
            values = [np.ceil(values[0]), np.floor(values[1])]
        allowed = _Allowed(_typed(values, series, column), is_range)
        outside = _outside(column, series, allowed)
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise InputError(f"The domain of {name!r} does not suit it: {error}. {_FORMS}") from error
    if outside.any():
        raise InputError(
            f"{name!r} lies outside its declared domain in {outside.sum():,} rows, the first being "
            f"row {outside.argmax()}. Widen the domain, or clean the table."
        )
    return allowed


def _outside(column: ColumnReader, series: pd.Series, allowed: _Allowed) -> np.ndarray:
    real, declared = column.read(series), column.read(allowed.values)
    if allowed.is_range:
        if not np.isfinite(declared).all():
            raise ValueError("a range needs two finite ends")
        return np.asarray((real < declared[0]) | (real > declared[1]))
    known = declared if column.ordered else declared[declared != UNKNOWN]
    return np.asarray(~np.isnan(real) & ~np.isin(real, known))
