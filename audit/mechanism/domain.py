"""The user's data as columns, what each may hold, and how tables are built in the same form."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import InputError

Bounds = tuple[float, float] | Mapping[str, tuple[float, float]]
_FEWEST_IDENTIFIERS = 20
_TEXTS_SAMPLED = 200
# Dates in nanoseconds end in 2262.
_YEARS = 160
_TEXT_FORMS = (
    (r"\d{4}([-/.])\d\d?[-/.]\d\d?(.*)", "{year}{0}01{0}01{1}"),
    (r"\d\d?([-/.])\d\d?[-/.]\d{4}(.*)", "01{0}01{0}{year}{1}"),
    (r"-?\d+(?:\.\d+)?", "{number}"),
)


class Sort(Enum):
    """What values a column may take."""

    NUMBER = "number"
    DATE = "date"
    TEXT = "text"
    CLOSED = "closed"
    """Booleans, declared categories and other objects: only the values that it already has."""


@dataclass(frozen=True, eq=False)
class Column:
    """One column of the starting table."""

    label: Any
    values: Any
    """A NumPy or pandas array."""
    sort: Sort
    bounds: tuple[float, float] | None = None
    identifies: bool = False
    """Whether each row has a value of its own, which made-up rows then need too."""
    gaps: tuple[Any, ...] = ()
    """Each kind of missing or infinite value that the user's table has here."""

    @property
    def is_whole(self) -> bool:
        return bool(self.values.dtype.kind in "iu")

    def allowed(self, value: float) -> float:
        """The nearest number that the column's type and bounds allow."""
        low, high = self.bounds or (-math.inf, math.inf)
        if not self.is_whole:
            # With no bounds, far short of overflow, even when squared.
            limit = self.largest ** (1.0 if self.bounds else 0.4)
            return float(np.clip(value, max(low, -limit), min(high, limit)))
        low, high = max(low, np.iinfo(self._dtype).min, -(2**53)), min(high, self.largest, 2**53)
        return min(max(round(value), math.ceil(low)), math.floor(high))

    @property
    def largest(self) -> float:
        """The greatest number of the column's type."""
        return np.iinfo(self._dtype).max if self.is_whole else float(np.finfo(self._dtype).max)

    @property
    def _dtype(self) -> Any:
        return np.dtype(getattr(self.values.dtype, "numpy_dtype", self.values.dtype))

    def like_its_texts(self, number: int = 0) -> str | None:
        """A far-out date or number, if all texts are such, since code is right to parse them."""
        texts = [str(text) for text in self.values[:_TEXTS_SAMPLED]]
        for pattern, form in _TEXT_FORMS:
            if all(found := [re.fullmatch(pattern, text) for text in texts]):
                assert found[0] is not None
                parts = (re.sub(r"\d", "0", part) for part in found[0].groups())
                return form.format(*parts, year=2100 + number, number=999_999 - number)
        return None

    def fresh(self, count: int) -> list[Any]:
        """Identifiers that no row has."""
        if self.values.dtype.kind in "mM":
            return [self.values.max() + np.timedelta64(day + 1, "D") for day in range(count)]
        if self.sort is Sort.NUMBER:
            start = 10 ** len(str(int(abs(self.values.max()))))
            if start + count <= self.allowed(1e300):
                return list(range(start, start + count))
            unused = np.setdiff1d(np.arange(len(self.values) + count), _floats(self.values))
            return list(unused[:count].tolist())
        return [f"made-up {number}" for number in range(count)]

    def varied(self, count: int, *, new: bool) -> list[Any]:
        """As many different values as the column allows: `new` ones, or those that it has."""
        if not new or self.sort is Sort.CLOSED:
            return list(self.values.take(np.resize(self.first_rows()[0], count)))
        if self.sort is Sort.NUMBER:
            numbers = np.linspace(*self.bounds, count) if self.bounds else self.fresh(count)
            return [self.allowed(number) for number in numbers]
        if self.sort is Sort.TEXT and self.like_its_texts():
            return [self.like_its_texts(number % _YEARS) for number in range(count)]
        return self.fresh(count)

    def first_rows(self) -> tuple[Any, Any]:
        """The first row with each value, and how many rows have that value."""
        codes = pd.factorize(pd.Series(self.values, copy=False).astype(str))[0]
        return np.unique(codes, return_index=True, return_counts=True)[1:]


@dataclass(frozen=True, eq=False)
class Domain:
    """The table from which neighbours are made. Its rows keep the user's numbering, from 0."""

    columns: dict[str, Column]
    form: str
    """`vector`, `matrix`, `series` or `frame`: what the target receives."""
    unit: str | None = None
    fewest_rows: int = 0
    """No table of a pair has fewer. A frame gives it among its `attrs`."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def assemble(self, arrays: Sequence[Any]) -> Any:
        """A table in the user's form. Its index is plain, so that it tells nothing."""
        labels = [column.label for column in self.columns.values()]
        if self.form == "vector":
            return np.asarray(arrays[0])
        if self.form == "matrix":
            return np.stack(arrays, axis=1)
        if self.form == "frame" and not any(array.dtype == object for array in arrays):
            return pd.DataFrame(dict(zip(labels, arrays, strict=True)))
        # Left to itself, pandas would infer a type for each column of objects.
        series = [pd.Series(array, dtype=array.dtype, copy=False) for array in arrays]
        if self.form == "series":
            return series[0].rename(labels[0])
        return pd.DataFrame(dict(zip(labels, series, strict=True)))

    def table(self) -> Any:
        """All rows."""
        return self.assemble([column.values for column in self.columns.values()])

    @property
    def attacked(self) -> dict[str, Column]:
        """The columns in which made-up records may differ."""
        return {name: column for name, column in self.columns.items() if name != self.unit}


def read_domain(data: Any, unit: str | None = None, bounds: Bounds | None = None) -> Domain:
    """`data` as it is, with the type of each column."""
    form, arrays = _arrays(data)
    if not arrays or not len(arrays[0][1]):
        raise InputError("The data has no rows. Give at least one, as an example of a record.")
    columns = {str(label): Column(label, values, _sort(values)) for label, values in arrays}
    if len(columns) < len(arrays):
        raise InputError("Two columns of the data have the same name. Rename one.")
    if unit is not None and (form != "frame" or unit not in columns):
        raise InputError(
            f"The unit {unit!r} is not a column of the data. Give a table with a column that "
            f"identifies each person. It has: {', '.join(columns)}."
        )
    for name, span in _bounds_by_column(columns, unit, bounds).items():
        columns[name] = column = replace(columns[name], bounds=span)
        if not span[0] <= column.allowed(span[0]) <= span[1]:
            raise InputError(
                f"No number from {span[0]:g} to {span[1]:g} fits {name!r}, whose type is "
                f"{column.values.dtype}. Change the bounds, or choose columns with --column."
            )
    return Domain(columns, form, unit, getattr(data, "attrs", {}).get("fewest_rows", 0))


def starting_table(domain: Domain) -> Domain:
    """The data with its gaps filled, so that one NaN hides no other fault. Columns note them."""
    columns = {}
    for name, column in domain.columns.items():
        values = column.values.copy()
        if name == domain.unit:
            values = _with_room_for_people(values)
        gaps = np.asarray(pd.isna(values))
        if column.sort is Sort.NUMBER:
            gaps = ~np.isfinite(_floats(values))
        if gaps.all():
            if name == domain.unit or len(domain.columns) == 1:
                raise InputError(f"Every value of {name!r} is missing. Give at least one example.")
            columns[name] = replace(column, sort=Sort.CLOSED, bounds=None)
            continue
        kinds = tuple({repr(gap): gap for gap in values[gaps]}.values())
        values[gaps] = values[np.argmin(gaps)]
        column = replace(column, values=values, sort=_sort(values), gaps=kinds)
        identifies = len(domain.columns) > 1 and _identifies(column)
        columns[name] = replace(column, identifies=identifies)
    return replace(domain, columns=columns)


def _with_room_for_people(values: Any) -> Any:
    if isinstance(values, pd.Categorical):
        values = values_of(pd.Series(np.asarray(values))).copy()
    if values.dtype.kind == "b" or (values.dtype.kind in "iu" and values.dtype.itemsize < 4):
        return values.astype(np.int64 if isinstance(values, np.ndarray) else "Int64")
    return values


def outside_bounds(column: Column) -> Any:
    """Which rows lie outside the column's bounds."""
    low, high = column.bounds or (-math.inf, math.inf)
    if column.bounds and column.values.dtype == np.float32:
        # A bound may round outwards in the column's type.
        low, high = (float(np.float32(column.allowed(end))) for end in column.bounds)
    return (_floats(column.values) < low) | (_floats(column.values) > high)


def _floats(values: Any) -> Any:
    return pd.Series(values, copy=False).to_numpy(dtype=np.float64, na_value=np.nan)


def _arrays(data: Any) -> tuple[str, list[tuple[Any, Any]]]:
    if isinstance(data, pd.DataFrame):
        return "frame", [(label, values_of(column)) for label, column in data.items()]
    if isinstance(data, pd.Series):
        return "series", [("value" if data.name is None else data.name, values_of(data))]
    try:
        array = np.asarray(data)
    except ValueError:
        array = np.asarray(None)
    if array.ndim not in (1, 2):
        raise InputError(
            f"The data is a {type(data).__name__} that does not hold one record to a row. "
            "Give an array, a list or a DataFrame."
        )
    if array.dtype.kind in "iu" and not isinstance(data, np.ndarray):
        array = array.astype(np.float64)
    if array.dtype.kind == "U":
        array = array.astype(np.promote_types(array.dtype, "U16"))
    if array.ndim == 1:
        return "vector", [("value", array)]
    return "matrix", [(f"column {number}", column) for number, column in enumerate(array.T)]


def values_of(column: Any) -> Any:
    """A Series as a NumPy array, or as a pandas one where NumPy lacks its type."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _sort(values: Any) -> Sort:
    if isinstance(values, pd.Categorical):
        return Sort.CLOSED
    if values.dtype.kind in "iuf":
        return Sort.NUMBER
    if values.dtype.kind == "M":
        return Sort.DATE
    return Sort.TEXT if pd.api.types.infer_dtype(values, skipna=True) == "string" else Sort.CLOSED


def _identifies(column: Column) -> bool:
    series = pd.Series(column.values, copy=False)
    if column.bounds or len(series) < _FEWEST_IDENTIFIERS or not series.is_unique:
        return False
    if column.sort is Sort.TEXT:
        return column.like_its_texts() is None
    serial = column.is_whole and column.values.dtype.itemsize >= 4 and not 1 < series[0] < 1000
    return bool(serial and series.is_monotonic_increasing)


def _bounds_by_column(
    columns: dict[str, Column], unit: str | None, bounds: Bounds | None
) -> dict[str, tuple[float, float]]:
    if bounds is None:
        return {}
    numeric = [name for name, c in columns.items() if c.sort is Sort.NUMBER and name != unit]
    given = dict(bounds) if isinstance(bounds, Mapping) else dict.fromkeys(numeric, bounds)
    if not given or not set(numeric).issuperset(given):
        raise InputError(
            f"Bounds apply to numeric columns, and the data has: {', '.join(numeric) or 'none'}. "
            "Choose one with --column, or leave out --bounds."
        )
    for span in given.values():
        numbers = isinstance(span, Sequence | np.ndarray) and len(span) == 2
        if not numbers or not all(isinstance(end, Real) and math.isfinite(end) for end in span):
            raise InputError(f"Bounds must be two finite numbers, LO and HI, but are {span!r}.")
        if span[0] >= span[1]:
            raise InputError(f"The lower bound {span[0]:g} must be below the upper, {span[1]:g}.")
    return {name: (float(low), float(high)) for name, (low, high) in given.items()}
