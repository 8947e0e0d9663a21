"""Finds the free text and the identifiers of the three tables, and attacks their content."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.coding import FEW_VALUES
from dpaudit.attacks.synthetic.columns import Floats, factorized
from dpaudit.attacks.synthetic.fragments import fragments
from dpaudit.attacks.synthetic.text import text_scores
from dpaudit.audit.synthetic.comparison import Comparison
from dpaudit.audit.synthetic.dates import holds_dates
from dpaudit.audit.synthetic.spelling import counts_rows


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
