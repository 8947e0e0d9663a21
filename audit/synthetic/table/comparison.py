"""Real, held-out and synthetic rows on one scale, checked for what would distort the figures."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import chdtrc

from dpaudit.attacks.synthetic.coding import (
    FEW_VALUES,
    MOST_CELLS,
    Coded,
    Coding,
    occurrences,
    row_keys,
)
from dpaudit.attacks.synthetic.columns import UNKNOWN, ColumnReader, Floats, factorized
from dpaudit.attacks.synthetic.text import fragments, text_scores
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.synthetic.frames import checked_holdout, listing
from dpaudit.audit.synthetic.table.spelling import counts_rows, holds_dates, respelt

_SHIFT_LEVEL = 1e-4
_SUSPECT_OVERLAP, _GROSS_OVERLAP = 0.05, 0.5
_OVERLAP = (
    "Many held-out rows are in the real table too, which hides leaks. "
    "Hold out only rows that the generator never saw."
)


@dataclass(frozen=True)
class Comparison:
    """The three tables, in the columns that they share and with their rows in random order."""

    coding: Coding
    real: Coded
    holdout: Coded
    synthetic: Coded
    order: NDArray[np.intp]
    """Where each real row, and then each held-out row, stood in the two tables joined."""
    unmatched: tuple[Hashable, ...]
    """The columns whose synthetic values are not like the real ones."""
    warnings: tuple[str, ...]
    doubts: tuple[str, ...]
    """Why the controls cannot be trusted."""

    @property
    def names(self) -> list[str]:
        return [str(column.name) for column in self.coding.columns]

    @property
    def categorical(self) -> list[int]:
        """The places of the columns of categories, without identifiers and free text."""
        return [
            at
            for at, column in enumerate(self.coding.columns)
            if not column.ordered and len(np.unique(self.real.values[at])) <= len(self.real) / 2
        ]

    def matched(self) -> "Comparison":
        """Without the unmatched columns, in which a copied row would differ from its source."""
        kept = [at for at, one in enumerate(self.coding.columns) if one.name not in self.unmatched]
        if not kept:
            return self
        real, holdout, synthetic = (t.only(kept) for t in (self.real, self.holdout, self.synthetic))
        coding = self.coding.only(kept)
        return replace(self, coding=coding, real=real, holdout=holdout, synthetic=synthetic)


def compare(
    real: pd.DataFrame, holdout: pd.DataFrame, synthetic: pd.DataFrame, rng: np.random.Generator
) -> Comparison:
    """Code the tables. Raises `InputError` where they cannot be compared."""
    shared = [name for name in real.columns if name in synthetic.columns]
    if not shared:
        raise InputError(
            f"The synthetic table has none of the real table's columns, {listing(real)}. "
            "Give its columns the same names."
        )
    counters = [name for name in shared if counts_rows(synthetic[name]) or counts_rows(real[name])]
    names = [name for name in shared if name not in counters] or shared
    holdout = checked_holdout(holdout, names)
    tables = respelt([table[names].reset_index(drop=True) for table in (real, holdout, synthetic)])
    coding = Coding.fit(pd.concat(tables[:2], ignore_index=True))
    coded = [coding(table) for table in tables]
    unmatched = [
        column
        for column, values in zip(coding.columns, coded[2].values, strict=True)
        if _is_unmatched(column, values, synthetic[column.name], tables[0][column.name])
    ]
    warnings = [*_other_columns(real, synthetic), *_shift(coding, coded[0], coded[1])]
    if names != shared:
        warnings.append(f"The figures leave out what only numbers the rows: {listing(counters)}.")
    if unread := [column.name for column in unmatched if not _is_key(column)]:
        warnings.append(
            f"Most synthetic values of {listing(unread)} are not written like the real ones, so "
            "rows are compared in the other columns. Decode them to measure what they reveal."
        )
    orders = [rng.permutation(len(table)) for table in coded]
    members, controls, released = (t.take(order) for t, order in zip(coded, orders, strict=True))
    return Comparison(
        coding,
        members,
        controls,
        released,
        np.concatenate([orders[0], orders[1] + len(members)]),
        tuple(column.name for column in unmatched),
        tuple(warnings),
        tuple(_overlap(members, controls)),
    )


def _other_columns(real: pd.DataFrame, synthetic: pd.DataFrame) -> Iterator[str]:
    if absent := [name for name in real.columns if name not in synthetic.columns]:
        yield f"The synthetic table lacks {listing(absent)}, so rows are compared without that."
    # Such names are neither shown nor counted, since one-hot columns stand for real values.
    if not synthetic.columns.isin(real.columns).all():
        yield (
            "The synthetic columns that the real table lacks were searched for real text and "
            "identifiers only. If they are real columns, give them the real names."
        )


def _is_key(column: ColumnReader) -> bool:
    return not column.ordered and len(set(column.codes.values())) > MOST_CELLS


def _is_unmatched(
    column: ColumnReader, values: Floats, written: pd.Series, real: pd.Series
) -> bool:
    lost = np.isnan(values) if column.ordered else values == UNKNOWN
    given = written.notna().to_numpy()
    if not given.any():
        return bool(real.notna().any())
    # New names and sentences are what a good generator writes, so any match at all is of interest.
    return bool(lost[given].all() if _is_key(column) else lost[given].mean() > 0.5)


def _overlap(real: Coded, holdout: Coded) -> Iterator[str]:
    """Members among the controls make any leak look small."""
    keys = row_keys(real.values)
    shared = np.mean(occurrences(row_keys(holdout.values), keys) > 0)
    excess = shared - np.mean(occurrences(keys, keys) > 1)
    if excess < 2.5 / np.sqrt(min(len(real), len(holdout))) and excess < 0.99:
        return
    if excess > _GROSS_OVERLAP:
        raise InputError(_OVERLAP)
    if excess > _SUSPECT_OVERLAP:
        yield _OVERLAP


def _shift(coding: Coding, real: Coded, holdout: Coded) -> Iterator[str]:
    shifted = []
    for column, *sides in zip(coding.columns, real.cells, holdout.cells, strict=True):
        counts = np.array([np.bincount(cells, minlength=MOST_CELLS) for cells in sides])
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        kept = expected.min(axis=0) >= 5
        statistic = ((counts - expected)[:, kept] ** 2 / expected[:, kept]).sum()
        if kept.any() and chdtrc(kept.sum(), statistic) < _SHIFT_LEVEL / len(coding.columns):
            shifted.append(column.name)
    if shifted:
        yield (
            f"The held-out rows differ from the real ones in {listing(shifted)}. An attack can "
            "exploit that with no leak at all. Split one table at random."
        )


@dataclass(frozen=True)
class FreeText:
    """The text to attack. The real rows are in the order of the `Comparison`."""

    columns: dict[Hashable, pd.Series]
    """The members, and then the controls."""
    released: list[str]
    """Each distinct text of the synthetic table, from whichever column."""

    @classmethod
    def of(
        cls, real: pd.DataFrame, holdout: pd.DataFrame, synthetic: pd.DataFrame, tables: Comparison
    ) -> "FreeText":
        ordered = {column.name for column in tables.matched().coding.columns if column.ordered}
        # Rows are compared in these already, and only the rest can hold what came from elsewhere.
        released = [
            text
            for name, series in synthetic.items()
            if (name not in ordered or _has_words(series)) and not counts_rows(series)
            for text in factorized(_as_text(series))[1]
        ]
        columns = {}
        for name in real.columns.intersection(holdout.columns) if released else ():
            both = pd.concat([_as_text(real[name]), _as_text(holdout[name])], ignore_index=True)
            if not counts_rows(real[name]) and _identifies(both, real[name]):
                columns[name] = both.take(tables.order).reset_index(drop=True)
        return cls(columns, list(dict.fromkeys(released)))

    def scores(self) -> dict[Hashable, dict[str, Floats]]:
        """For each column, each attack's score for each row, unless none of its text came out."""
        released = fragments(self.released if self.columns else [])
        found = {name: text_scores(column, released) for name, column in self.columns.items()}
        return {name: scores for name, scores in found.items() if any(map(np.any, scores.values()))}


def _has_words(series: pd.Series) -> bool:
    return series.dtype.kind not in "biufmM" and not holds_dates(series)


def _as_text(series: pd.Series) -> pd.Series:
    """Text and whole numbers. Fractions, flags and dates are left to the comparison of rows."""
    if series.dtype.kind not in "iuf" and not _has_words(series):
        return pd.Series(np.full(len(series), None))
    places, values = factorized(series)
    if series.dtype.kind == "f":
        values = [int(value) if value.is_integer() else None for value in values]
    texts = [None if value is None else str(value) for value in values]
    return pd.Series(np.array([*texts, None], dtype=object)[places], dtype=object)


def _identifies(texts: pd.Series, real: pd.Series) -> bool:
    """Whether text is more than a few categories, or numbers are mostly of one row alone."""
    counts = texts.value_counts()
    lone = int((counts == 1).sum())
    return lone > 0 or len(counts) > FEW_VALUES if _has_words(real) else lone > len(texts) / 2
