"""Takes out the index that pandas and R save in front of a table's own columns."""

import re
from dataclasses import replace

import pandas as pd

from dpaudit.audit.data.tables import cells
from dpaudit.audit.data.tables.sheet import Sheet

# What pandas and readr call a column that they found without a name.
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)*|\.\.\.\d+")


def is_unnamed(name: str) -> bool:
    """Whether the file's author gave the column no name."""
    return _UNNAMED.fullmatch(name) is not None


def values_of(column: cells.Texts) -> pd.Series:
    """A column of either kind, without typing its text."""
    return column if isinstance(column, pd.Series) else cells.as_text(column)


def without_index(sheet: Sheet) -> Sheet:
    """The sheet without leading unnamed columns that label its rows, in whatever order."""
    count = next((n for n, name in enumerate(sheet.names) if not is_unnamed(name)), 0)
    if not count:
        return sheet
    index = pd.DataFrame(dict(enumerate(map(values_of, sheet.columns[:count]))))
    index = index.dropna(axis=1, how="all")
    numbers = index.apply(pd.to_numeric, errors="coerce")
    whole = (numbers % 1 == 0).all()
    if index.empty or (numbers.notna().all() & ~whole).any():
        return sheet  # Fractions are measurements.
    # Joined frames count on from 0 again, and a sample with replacement has 63% distinct rows.
    counts_up = whole.all() and (numbers.iloc[:, -1].diff() == 1).mean() > 0.5
    if not counts_up and index.duplicated().mean() >= 0.5:
        return sheet
    warning = "The unnamed first column was taken for row names. If it is data, give it a name."
    return replace(
        sheet,
        names=sheet.names[count:],
        columns=sheet.columns[count:],
        warnings=sheet.warnings if whole.all() else [*sheet.warnings, warning],
    )
