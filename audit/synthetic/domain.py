"""The values that a claim covers. Without a declaration, a record may hold any finite value."""

import datetime
import decimal
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.columns import UNKNOWN, Column, ColumnType, describe, plain
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.synthetic.frames import listing

OBSERVED = "observed"
Declaration = Mapping[Hashable, Any] | str | None

_FORMS = 'Give a list of its values, or {"min": LOW, "max": HIGH} for numbers and dates.'


@dataclass(frozen=True, eq=False)
class Allowed:
    """What one column may hold: just these values, or anything between the two."""

    values: pd.Series
    is_range: bool = False


def read_domain(declared: Declaration, table: pd.DataFrame) -> dict[Hashable, Allowed]:
    """The declaration in each column's own type, refused if the table lies outside it."""
    if declared is None:
        return {}
    if isinstance(declared, str) and declared == OBSERVED:
        return {name: Allowed(series.dropna().iloc[:1]) for name, series in table.items()}
    if not isinstance(declared, Mapping):
        raise InputError(f"The domain must be {OBSERVED!r} or map each column to its values.")
    if unknown := [name for name in declared if name not in table.columns]:
        raise InputError(
            f"The domain names {listing(unknown)}, but the table has {listing(table)}. "
            "Check the spelling."
        )
    return {name: _allowed(name, table[name], values) for name, values in declared.items()}


def typed(values: Iterable[Any], like: pd.Series, column: Column) -> pd.Series:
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


def _date(moment: pd.Timestamp, example: Any, column: Column) -> Any:
    zone = "UTC" if "%z" in (column.date_format or "") else getattr(example, "tzinfo", None)
    moment = moment.tz_localize("UTC") if moment.tzinfo is None else moment
    moment = moment.tz_convert(zone)
    if column.date_format:
        return moment.strftime(column.date_format)
    if isinstance(example, pd.Timestamp):
        return moment.as_unit(example.unit)
    return moment.to_pydatetime() if isinstance(example, datetime.datetime) else moment.date()


def _allowed(name: Hashable, series: pd.Series, declared: Any) -> Allowed:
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
        allowed = Allowed(typed(values, series, column), is_range)
        outside = _outside(column, series, allowed)
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise InputError(f"The domain of {name!r} does not suit it: {error}. {_FORMS}") from error
    if outside.any():
        raise InputError(
            f"{name!r} lies outside its declared domain in {outside.sum():,} rows, the first being "
            f"row {outside.argmax()}. Widen the domain, or clean the table."
        )
    return allowed


def _outside(column: Column, series: pd.Series, allowed: Allowed) -> np.ndarray:
    real, declared = column.read(series), column.read(allowed.values)
    if allowed.is_range:
        if not np.isfinite(declared).all():
            raise ValueError("a range needs two finite ends")
        return np.asarray((real < declared[0]) | (real > declared[1]))
    known = declared if column.ordered else declared[declared != UNKNOWN]
    return np.asarray(~np.isnan(real) & ~np.isin(real, known))
