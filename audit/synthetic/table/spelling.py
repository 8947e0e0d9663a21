"""Gives the real, held-out and synthetic tables one spelling, since any other would hide copies.

A column of dates may have several readings: day or month first, local time or UTC, one epoch or
another. The one that shows the most copies is taken.
"""

import re
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from dpaudit.attacks.synthetic.coding import row_keys
from dpaudit.attacks.synthetic.columns import (
    DAY,
    EXCEL_EPOCH,
    Floats,
    factorized,
    numbers_of,
    parsed_seconds,
    plain,
    since_epoch,
)

Keys = NDArray[np.uint64]
Pair = tuple[Floats, Floats]

# A generator that read the real table with pandas or R writes each of these back in its own way.
_MISSING = ("", "na", "n/a", "nan", "nat", "null", "none", "<na>", "#n/a", "?")
_JOINT = re.compile(r"(?<=[^\W_])[-_ ]+(?=[^\W_])")
_NUMBERED = re.compile(r"\D*(\d{1,15})")
# Fewer numbers may well be consecutive by chance.
_FEWEST_COUNTED = 10
# One stray cell must not turn a column of numbers into categories.
_MOSTLY = 0.9
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"([a-z]+,? )?(\d{{4}}[-/. ]\d\d?[-/. ]\d\d?|\d\d?[-/. ]\d\d?[-/. ]\d\d(\d\d)?|\d{{4}}-\d\d$"
    rf"|(\d+(st|nd|rd|th)?( of)?[-/. ]*)?{_MONTH}[-/. ]*\d+((st|nd|rd|th)?[-/., ]+\d+)?)"
    r"([t, ]+(at )?\d\d?:\d\d.{0,20})?",
    re.IGNORECASE,
)
_ZONE = re.compile(r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$")
_SHORT_YEAR = re.compile(r"[-/. ]\d\d( \d\d?:.*)?$")
_SAMPLED = 100
# In seconds: the unit, and the origin. Excel's two systems, days as R and as SAS or Stata count
# them, Python's ordinals, and Unix time from seconds to nanoseconds.
_COUNTS = (
    *((DAY, days * DAY) for days in (EXCEL_EPOCH, EXCEL_EPOCH + 1462, 0, -3653, -719_163)),
    *((10.0**-digits, 0) for digits in (0, 3, 6, 9)),
)
# About the years 1700 to 2250, which every version of pandas can hold.
_FURTHEST = 280 * 365 * DAY
# Where the hundred years that a year of two digits may stand for begin.
_CENTURIES = range(1900, 1980, 5)
# Sampling alone seldom makes one distance between deciles three times another.
_CLOSER, _YEAR = 3, 365 * DAY
_RESOLUTIONS = (DAY, 60)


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
        columns[name] = _as_dates([table[name] for table in tables], rest)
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


def holds_dates(series: pd.Series) -> bool:
    """Whether the column is of dates by its type, or mostly by its text."""
    if series.dtype.kind in "biufm":
        return False
    if series.dtype.kind == "M" or pd.api.types.infer_dtype(series) in ("date", "datetime"):
        return True
    texts = [_tidy(value) for value in series.dropna().iloc[:_SAMPLED]]
    # Excel turns only some of a column's dates into numbers.
    worded = [text for text in texts if not text.replace(".", "", 1).isdigit()]
    return sum(_DATE.fullmatch(text) is not None for text in worded) > len(worded) / 2


def _as_dates(columns: Sequence[pd.Series], rest: Sequence[Keys]) -> list[pd.Series]:
    """The real, held-out and synthetic column as dates, no finer than the coarsest of them.

    `rest` has a key of each row's other columns. What is no date in any reading becomes missing.
    """
    real, holdout, synthetic = (list(_readings(column)) for column in columns)

    members, released = _likeliest(product(real, synthetic), rest[0], rest[2])
    _, controls = _likeliest(product([members], holdout), rest[0], rest[1])
    return [
        pd.Series(pd.to_datetime(seconds, unit="s"))
        for seconds in _coarsened((members, controls, released))
    ]


@dataclass(frozen=True)
class _Agreement:
    """Between two columns, each in one of its readings."""

    rows: int
    dates: int
    distance: float

    @classmethod
    def of(cls, pair: Pair, keys: Keys, other_keys: Keys) -> "_Agreement":
        sides, known = _coarsened(pair), [~np.isnan(side) for side in pair]
        if not all(one.any() for one in known):
            return cls(0, 0, np.inf)
        first, second = (pd.util.hash_array(s[k]) for s, k in zip(sides, known, strict=True))
        deciles = [np.nanquantile(side, np.arange(1, 10) / 10) for side in sides]
        return cls(
            len(np.intersect1d(first ^ keys[known[0]], second ^ other_keys[known[1]])),
            len(np.intersect1d(first, second)),
            float(np.abs(deciles[0] - deciles[1]).mean()),
        )

    def beats(self, other: "_Agreement") -> bool:
        """By more than chance: in equal rows, or else in equal dates, or else in their range."""
        for own, others in ((self.rows, other.rows), (self.dates, other.dates)):
            if abs(own - others) > 1 + 3 * min(own, others) ** 0.5:
                return own > others and self.distance < _CLOSER * other.distance + _YEAR
        return _CLOSER * self.distance < other.distance


def _likeliest(pairs: Iterable[Pair], keys: Keys, other_keys: Keys) -> Pair:
    """The first pair of readings, which are the usual ones, unless another agrees better."""
    best, *others = pairs
    to_beat = _Agreement.of(best, keys, other_keys) if others else None
    for pair in others:
        if to_beat and (agreement := _Agreement.of(pair, keys, other_keys)).beats(to_beat):
            best, to_beat = pair, agreement
    return best


def _coarsened(sides: Sequence[Floats]) -> list[Floats]:
    known = [side[~np.isnan(side)] for side in sides]
    whole = (unit for unit in _RESOLUTIONS if any(len(k) and not (k % unit).any() for k in known))
    unit = next(whole, 1)
    return [np.floor(side / unit) * unit + 0.0 for side in sides]


def _readings(series: pd.Series) -> Iterator[Floats]:
    """Those that read the most values, each once, as whole seconds since 1970."""
    found = [np.where(np.abs(one) < _FURTHEST, one.round(), np.nan) for one in _candidates(series)]
    most = max(np.isfinite(one).sum() for one in found)
    distinct = {one.tobytes(): one for one in found if np.isfinite(one).sum() == most}
    yield from distinct.values()


def _candidates(series: pd.Series) -> Iterator[Floats]:
    if series.dtype.kind == "M":
        dates = pd.DatetimeIndex(series)
        for moments in (dates, dates.tz_localize(None)):
            yield since_epoch(pd.Series(pd.to_datetime(moments, utc=True)))
        return
    places, values = factorized(series)
    numbers = numbers_of(pd.Series(values, dtype=object))
    if not np.isnan(numbers).any():
        compact = pd.Series([f"{number:.0f}" for number in numbers], dtype=object)
        found = [parsed_seconds(compact.where(compact.str.len() == 8), "%Y%m%d")]
        found += [numbers * unit + origin for unit, origin in _COUNTS]
    else:
        texts = pd.Series([_tidy(value) for value in values], dtype=object).where(np.isnan(numbers))
        local = texts.str.replace(_ZONE, r"\1", regex=True)
        found = [
            np.where(np.isnan(numbers), seconds, (numbers + EXCEL_EPOCH) * DAY)
            for spelling in ([texts] if local.equals(texts) else [texts, local])
            for seconds in _of_texts(spelling)
        ]
    yield from (np.append(seconds, np.nan)[places] for seconds in found)


def _of_texts(texts: pd.Series) -> Iterator[Floats]:
    iso = parsed_seconds(texts.where(texts.str.match(r"\d{4}\D", na=False)), "ISO8601")
    others = texts.where(np.isnan(iso))
    if (first := others.first_valid_index()) is None:
        yield iso
        return
    with warnings.catch_warnings(action="ignore"):
        formats = [guess_datetime_format(others[first], dayfirst=order) for order in (False, True)]
        strict = [parsed_seconds(others, one) for one in formats if one]
        # One format for all is some fifty times quicker than a guess for each.
        found = [one for one in strict if np.isfinite(one).sum() == others.count()] or [
            since_epoch(
                pd.to_datetime(others, format="mixed", dayfirst=order, errors="coerce", utc=True)
            )
            for order in (False, True)
        ]
    is_short = _SHORT_YEAR.search(others[first]) and not re.search(r"\d{4}", others[first])
    for seconds in found:
        for one in _in_each_century(seconds) if is_short else [seconds]:
            yield np.where(np.isnan(iso), one, iso)


def _in_each_century(seconds: Floats) -> Iterator[Floats]:
    dates = pd.Series(pd.to_datetime(seconds, unit="s", utc=True))
    century = pd.DateOffset(years=100)
    earlier, later = since_epoch(dates - century), since_epoch(dates + century)
    years = dates.dt.year.to_numpy()
    for first in reversed(_CENTURIES):
        yield np.select([years < first, years >= first + 100], [later, earlier], seconds)


def _tidy(value: object) -> str:
    return re.sub("[年月]", "-", " ".join(str(value).split())).replace("日", "")
