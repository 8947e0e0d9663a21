"""Keeps the user's values out of a report, where the target's output repeats them."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.features import Mask
from dpaudit.audit.mechanism.domain import Column, Domain, Sort
from dpaudit.audit.mechanism.recipes import Edit, Given, Recipe

_SHORTEST_FRAGMENT = 3
_DAY = 86_400
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
_DIGITS = re.compile(r"[-+]?[\d#]+(?:\.\d+)?")


@dataclass(frozen=True)
class RowMask:
    """Names a value of the user's data by its row. Any other value needs no mask."""

    domains: tuple[Domain, ...]

    def __call__(self, value: Any) -> str | None:
        if isinstance(value, tuple):
            return next(filter(None, map(self, value)), None)
        if isinstance(value, Real) and float(f"{float(value):.1g}") == value:
            return None  # So round that it is nobody's own.
        for domain, whose in zip(self.domains, ("", " of the neighbour"), strict=False):
            for name, column in domain.columns.items():
                if (found := _rows_with(value, column)).any():
                    return f"the {name} in row {np.argmax(found)}{whose}"
        return None


def shift_mask(mask: RowMask, recipe: Recipe) -> Mask:
    """For how far a pair moves the output, which can repeat only a record that differs."""
    if isinstance(recipe, Given):
        return mask
    records = (*recipe.first, *recipe.second) if isinstance(recipe, Edit) else ()
    real = [
        (name, column, record.like)
        for record in records
        for name, column in mask.domains[0].columns.items()
        if column.sort is Sort.NUMBER and name not in record.values
    ]

    def hidden(value: Any) -> str | None:
        found = (f"the {n} in row {row}" for n, c, row in real if _rows_with(value, c)[row])
        return mask(value) and next(found, None)

    return hidden


def _rows_with(value: Any, column: Column) -> Any:
    series = pd.Series(column.values, copy=False)
    if column.sort is Sort.NUMBER:
        numbers = series.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.isin(_rounded(np.abs(numbers)), _rounded(np.abs(_numbers_in(value))))
    codes, texts = pd.factorize(series.astype(str))
    found = [_repeats(value, text) for text in texts] | _same_day(value, texts)
    return np.isin(codes, np.flatnonzero(found))


def _same_day(value: Any, texts: pd.Index) -> Any:
    """The attack reads a date as seconds since 1970, in whichever time zone it has."""
    found = np.zeros(len(texts), dtype=bool)
    if not isinstance(value, Real) or abs(float(value)) < _DAY:
        return found
    dates = texts.where(texts.str.match(_DATE))
    for dayfirst in (False, True):
        read = pd.to_datetime(dates, errors="coerce", format="mixed", dayfirst=dayfirst, utc=True)
        seconds = (read - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds().to_numpy()
        found |= np.abs(seconds - float(value)) < _DAY
    return found


def _rounded(numbers: Any) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(numbers, dtype=np.float32)


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, Real):
        return [float(value)]
    found = re.findall(r"\d+(?:\.\d+)?", f"{value} {str(value).replace(',', '')}")
    return [float(text) for text in found if len(text) > _SHORTEST_FRAGMENT or text == value]


def _repeats(value: Any, text: str) -> bool:
    if isinstance(value, Real):
        digits = f"{abs(float(value)):.12g}"
        return digits == text or (len(digits) > _SHORTEST_FRAGMENT and digits in text)
    shown, real = (_DIGITS.sub("#", str(part)).casefold() for part in (value, text))
    if shown.strip("# ") == "":
        return str(value) == text or (len(str(value)) > _SHORTEST_FRAGMENT and str(value) in text)
    shorter, longer = sorted((shown, real), key=len)
    if len(shorter) < _SHORTEST_FRAGMENT or shorter not in longer:
        return shown == real
    return re.search(rf"(?<![^\W_]){re.escape(shorter)}(?![^\W_])", longer) is not None
