"""Reads a column of any type as numbers, however a generator chose to write it."""

import unicodedata
import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

Floats = NDArray[np.float64]

UNKNOWN = -1.0
"""The code of a category that the real table does not have."""

DAY = 86_400
EXCEL_EPOCH = -25_569
"""The day from which Excel counts, in days since 1970."""

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")


class ColumnType(StrEnum):
    NUMBER = "number"
    DATE = "date"
    CATEGORY = "category"


@dataclass(frozen=True, eq=False)
class ColumnReader:
    """How to read one column: as a number, as seconds since 1970, or as a category's code."""

    name: Hashable
    kind: ColumnType
    codes: dict[Hashable, int] = field(default_factory=dict)
    """Each category, the commonest first, under its own spelling and its plain one."""
    date_format: str | None = None
    """Set where dates are written as text."""

    @property
    def ordered(self) -> bool:
        return self.kind is not ColumnType.CATEGORY

    def read(self, series: pd.Series) -> Floats:
        """NaN stands for a missing value, and for what is no finite number or date."""
        if self.kind is ColumnType.CATEGORY:
            places, values = factorized(series)
            return np.array([*map(self._code, values), np.nan])[places]
        numbers = (
            _seconds(series, self.date_format)
            if self.kind is ColumnType.DATE
            else numbers_of(series)
        )
        return np.where(np.isfinite(numbers), numbers + 0.0, np.nan)

    def _code(self, value: Hashable) -> float:
        code = self.codes.get(value)
        return self.codes.get(plain(value), UNKNOWN) if code is None else code


def describe(name: Hashable, series: pd.Series) -> ColumnReader:
    """The reading that suits these real values."""
    inferred = pd.api.types.infer_dtype(series, skipna=True)
    if series.dtype.kind in "iufm" or inferred in _NUMBERS:
        return ColumnReader(name, ColumnType.NUMBER)
    if series.dtype.kind == "M" or inferred in ("date", "datetime"):
        return ColumnReader(name, ColumnType.DATE)
    places, values = factorized(series)
    if inferred == "string" and (date_format := _date_format(values)):
        return ColumnReader(name, ColumnType.DATE, date_format=date_format)
    counts = np.bincount(places[places >= 0], minlength=len(values))
    codes = {values[at]: code for code, at in enumerate(np.argsort(-counts, kind="stable"))}
    spelt = {plain(value): code for value, code in reversed(codes.items())}
    return ColumnReader(name, ColumnType.CATEGORY, spelt | codes)


def factorized(series: pd.Series) -> tuple[NDArray[np.intp], list[Any]]:
    """The distinct values, and each row's place among them, or -1 where it is missing."""
    try:
        places, values = series.array.factorize()
    except (TypeError, NotImplementedError):
        places, values = series.map(repr, na_action="ignore").array.factorize()
    return places, values.tolist()


def plain(value: Hashable) -> Hashable:
    """One spelling for True, 1, 1.0, "1" and "yes", or for "Male" and "MALE ".

    Generators turn these into one another, and a copy must not hide behind that.
    """
    if not isinstance(value, str):
        return value
    text = folded(value)
    with suppress(ValueError):
        return float(text)
    return _TRUTH.get(text, text)


def folded(text: str) -> str:
    """Text without regard to case, width, the encoding of accents, spacing or a final stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def numbers_of(series: pd.Series) -> Floats:
    """NaN stands for what is no number. A duration counts in seconds."""
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    if series.dtype.kind in "biuf":
        if isinstance(series.dtype, np.dtype):  # `na_value` costs more than all the rest.
            return np.asarray(series.to_numpy(), dtype=np.float64)
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))
    places, values = factorized(series)
    return np.array([*map(_number, values), np.nan])[places]


def _number(value: Any) -> float:
    try:
        return float(value.mid if isinstance(value, pd.Interval) else plain(value))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _seconds(series: pd.Series, date_format: str | None) -> Floats:
    if series.dtype.kind in "biuf":
        numbers = numbers_of(series)
        # As seconds, such numbers would all lie in the first days of 1970.
        is_serial = (numbers > 0) & (numbers < 2 * DAY)
        return np.where(is_serial, (numbers + EXCEL_EPOCH) * DAY, numbers)
    if series.dtype.kind == "M":
        return since_epoch(pd.to_datetime(series, utc=True))
    places, values = factorized(series)
    texts = pd.Series([*map(str, values), None], dtype=object)
    seconds = parsed_seconds(texts, date_format or "ISO8601")
    if date_format and np.isnan(seconds[:-1]).any():
        seconds = np.where(np.isnan(seconds), parsed_seconds(texts, "ISO8601"), seconds)
    return seconds[places]


def parsed_seconds(texts: pd.Series, date_format: str) -> Floats:
    """Since 1970, and NaN where a text does not have this format."""
    return since_epoch(pd.to_datetime(texts, format=date_format, errors="coerce", utc=True))


def since_epoch(dates: pd.Series) -> Floats:
    """Dates that have a time zone, as seconds since 1970."""
    return numbers_of(dates - _EPOCH)


def _date_format(texts: list[str]) -> str | None:
    """The one format that reads every text as a date, if there is one."""
    for day_first in (False, True) if texts else ():
        with warnings.catch_warnings(action="ignore"):
            found = guess_datetime_format(str(texts[0]), dayfirst=day_first)
        has_month = found and any(month in found for month in ("%m", "%b", "%B"))
        if has_month and not np.isnan(parsed_seconds(pd.Series(texts, dtype=object), found)).any():
            return str(found)
    return None
