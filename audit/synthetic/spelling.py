"""Gives the real, held-out and synthetic tables one spelling, since any other would hide copies."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.coding import row_keys
from dpaudit.attacks.synthetic.columns import factorized, numbers_of, plain
from dpaudit.audit.synthetic.dates import as_dates, holds_dates

# A generator that read the real table with pandas or R writes each of these back in its own way.
_MISSING = ("", "na", "n/a", "nan", "nat", "null", "none", "<na>", "#n/a", "?")
_JOINT = re.compile(r"(?<=[^\W_])[-_ ]+(?=[^\W_])")
_NUMBERED = re.compile(r"\D*(\d{1,15})")
# Fewer numbers may well be consecutive by chance.
_FEWEST_COUNTED = 10
# One stray cell must not turn a column of numbers into categories.
_MOSTLY = 0.9


def respelt(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """The real, held-out and synthetic table, which have the same columns."""
    columns: dict[Hashable, list[pd.Series]] = {}
    dated = []
    for name in tables[0].columns:
        sides = [table[name] for table in tables]
        if any(map(holds_dates, sides[:2])) or (holds_dates(sides[2]) and _are_numbers(sides[0])):
            dated.append(name)
        elif any(side.dtype.kind == "m" for side in sides):
            columns[name] = [_durations(side) for side in sides]
        elif all(map(_are_numbers, sides[:2])):
            columns[name] = [_rounded(numbers_of(side)) for side in sides]
        else:
            columns[name] = [_categories(side) for side in sides]
    rest = [_keys([sides[at] for sides in columns.values()], len(t)) for at, t in enumerate(tables)]
    for name in dated:
        columns[name] = as_dates([table[name] for table in tables], rest)
    return [pd.DataFrame({name: columns[name][at] for name in tables[0]}) for at in range(3)]


def counts_rows(series: pd.Series) -> bool:
    """Whether the column numbers the rows, as an index does, or P001, P002 and so on."""
    if len(series) < _FEWEST_COUNTED or series.dtype.kind in "bmM" or series.hasnans:
        return False
    if series.dtype.kind in "iuf":
        numbers = numbers_of(series)
    elif _NUMBERED.fullmatch(str(series.iloc[0])):
        matches = map(_NUMBERED.fullmatch, map(str, series))
        numbers = np.array([float(match[1]) if match else np.nan for match in matches])
    else:
        return False
    return bool(np.isfinite(numbers).all() and (np.diff(np.sort(numbers)) == 1).all())


def _are_numbers(series: pd.Series) -> bool:
    if series.dtype.kind in "iuf" or pd.api.types.infer_dtype(series) in ("decimal", "empty"):
        return True
    if isinstance(series.dtype, pd.CategoricalDtype):
        return False
    # Text of a few numbers is a flag or a code.
    values = pd.Series(factorized(series)[1][:1000], dtype=object)
    return len(values) > 1 / (1 - _MOSTLY) and bool(
        np.isfinite(numbers_of(values)).mean() >= _MOSTLY
    )


def _rounded(numbers: np.ndarray) -> pd.Series:
    """Files keep from 7 to 17 digits of a fraction. Whole numbers may be identifiers."""
    with np.errstate(over="ignore"):
        return pd.Series(np.where(numbers == numbers.round(), numbers, numbers.astype(np.float32)))


def _durations(series: pd.Series) -> pd.Series:
    is_text = series.dtype.kind not in "biufm"
    return _rounded(numbers_of(pd.to_timedelta(series, errors="coerce") if is_text else series))


def _categories(series: pd.Series) -> pd.Series:
    places, values = factorized(series)
    return pd.Series(np.array([*map(_category, values), None], dtype=object)[places], dtype=object)


def _category(value: Hashable) -> str | None:
    text = str(value)
    if text.strip().casefold() in _MISSING:
        return None
    spelt = plain(text)
    if isinstance(spelt, str):
        return _JOINT.sub(" ", spelt)
    # A float would merge long identifiers.
    return text.strip().lstrip("0") or "0" if text.strip().isdigit() else f"{spelt:.15g}"


def _keys(columns: list[pd.Series], rows: int) -> np.ndarray:
    if not columns:
        return np.zeros(rows, dtype=np.uint64)
    return row_keys(np.array([pd.util.hash_pandas_object(one, index=False) for one in columns]))
