"""Takes out the rows that are no records: repeated headers, units, totals and footnotes."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpaudit.audit.data.tables import cells
from dpaudit.audit.data.tables.sheet import Sheet

_UNIT = re.compile(r"[-+:=]*|\(\D+\)|\[\D+\]")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale):?", re.IGNORECASE)
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)")
_MOST_NOTES = 20


def only_records(sheet: Sheet, mark: str | None) -> Sheet:
    """The sheet without those rows, with a warning for each one that might have been a record."""
    is_text = not any(isinstance(column, pd.Series) for column in sheet.columns)
    if not is_text or not sheet.has_header or len(sheet.columns[0]) < 3:
        return sheet
    sheet = _without_footnotes(sheet)
    dropped, warnings = _repeated_headers(sheet), list(sheet.warnings)
    # The number of a row at the end would give away how many records there are.
    for index, found, what in (
        (0, _starts_with_units(sheet), "The row below the header holds units"),
        (-1, _ends_with_totals(sheet, mark), "The last row holds totals"),
    ):
        if found:
            dropped[index] = True
            warnings.append(f"{what}, and was left out.")
    if not dropped.any():
        return sheet
    kept = np.flatnonzero(~dropped)
    return replace(
        sheet,
        columns=[column.take(pa.array(kept)) for column in sheet.columns],
        row_number=lambda index: sheet.row_number(int(kept[index])),
        warnings=warnings,
    )


def _without_footnotes(sheet: Sheet) -> Sheet:
    """Lines of words in the first column alone, below an empty row, or a database's row count."""
    rows = start = len(sheet.columns[0])
    for index in range(rows - 1, max(1, rows - 1 - _MOST_NOTES), -1):
        first, *others = _row(sheet, index)
        if not others or any(others) or len(first.split()) < 2:
            break
        if _ROW_COUNT.fullmatch(first) or sheet.row_number(index) > sheet.row_number(index - 1) + 1:
            start = index
    if start == rows:
        return sheet
    warning = "The notes below the table were left out."
    columns = [column.slice(0, start) for column in sheet.columns]
    return replace(sheet, columns=columns, warnings=[*sheet.warnings, warning])


def _repeated_headers(sheet: Sheet) -> NDArray[np.bool_]:
    """Files that were joined with `cat` have the header again in their midst."""
    plausible = len(sheet.names) > 1 and not any(name.isdigit() for name in sheet.names)
    repeats = np.full(len(sheet.columns[0]), plausible)
    for name, column in zip(sheet.names, sheet.columns, strict=True):
        if repeats.any():
            repeats &= np.asarray(pc.equal(column, name))
    return repeats


def _starts_with_units(sheet: Sheet) -> bool:
    first, second = _row(sheet, 0), _row(sheet, 1)
    return any(first) and all(map(_UNIT.fullmatch, first)) and not all(map(_UNIT.fullmatch, second))


def _ends_with_totals(sheet: Sheet, mark: str | None) -> bool:
    if not any(map(_TOTAL.fullmatch, _row(sheet, -1))):
        return False
    for column in sheet.columns:
        with suppress(cells.CellError):
            numbers = cells.as_numbers(column, mark)
            if math.isclose(numbers.iloc[:-1].sum(), numbers.iloc[-1], rel_tol=1e-3):
                return True
    return False


def _row(sheet: Sheet, index: int) -> list[str]:
    return [column[index].as_py().strip() for column in sheet.columns]
