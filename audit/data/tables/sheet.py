"""What each format's reader returns, and how the header is found among rows of text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import limits

Row = tuple[int, list[str]]
"""A row's number in the file, from 1, and its cells."""

ROWS_SAMPLED = 1000
_DOUBTFUL = "Row {} was taken for {}. If that is wrong, give the columns names in words."
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|[-+]?(inf|nan)", re.IGNORECASE)
_WHOLE = re.compile(r"\s*-?\d{1,15}\s*")
_YEARS = range(1800, 2200)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


@dataclass
class Sheet:
    """Named columns. Arrow arrays hold text that is yet to be typed; others are typed already."""

    names: list[str]
    columns: list[Any]
    row_number: Callable[[int], int] = (1).__add__
    """Where in the file the record with this index stands."""
    delimiter: str | None = None
    has_header: bool = True
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Header:
    """The names of the columns, and how many of the file's rows come before the records."""

    names: list[str]
    rows_before: int
    is_given: bool = True
    warning: str | None = None

    def above(
        self, columns: list[Any], row_number: Callable[[int], int], delimiter: str | None
    ) -> Sheet:
        """The sheet that has this header."""
        warnings = [self.warning] if self.warning else []
        return Sheet(self.names, columns, row_number, delimiter, self.is_given, warnings)


def tidy(name: object) -> str:
    """A name without stray spaces or invisible marks."""
    return " ".join(unicodedata.normalize("NFC", str(name).translate(_INVISIBLE)).split())


def loose(name: object) -> str:
    """A name as it is compared: without regard to case, or to what joins its words."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold())


def is_blank(cells: Sequence[str]) -> bool:
    """Whether a row holds nothing."""
    return not any(cell.strip() for cell in cells)


def find_header(rows: Sequence[Row], wanted: Sequence[str]) -> Header:
    """The header, below any titles, among a file's first rows."""
    filled = [(number, cells) for number, cells in rows if not is_blank(cells)]
    if not filled:
        raise InputError("it is empty. Give a table with a header and at least one row.")
    limits.check(max(len(cells) for _, cells in filled), limits.COLUMNS, "columns")
    sought = set(map(loose, wanted))
    naming = [row for row in filled[:50] if sought and sought <= set(map(loose, _names(row[1])))]
    position = _first_full_row(filled)
    if naming and filled[position] not in naming:
        position = filled.index(naming[0])
    number, cells = filled[position]
    below = [row for _, row in filled[position + 1 :] if len(row) == len(cells)]
    if naming:
        return Header(_names(cells), number)
    if _numbers_columns(cells, below):
        # pandas calls the columns of a bare array 0, 1, 2, so they have no names of their own.
        doubt = _DOUBTFUL.format(number, "the header") if cells in below else None
        return Header(_names(cells), number, is_given=False, warning=doubt)
    all_numbers = all(_is_number(cell) for cell in cells if cell.strip())
    if not all_numbers and not _is_record(cells, below):
        return Header(_names(cells), number)
    doubt = None if all_numbers else _DOUBTFUL.format(number, "a record")
    return Header([str(column) for column in range(len(cells))], number - 1, False, doubt)


def _numbers_columns(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row of whole numbers labels the columns, after any index with no label."""
    start = next(n for n, cell in enumerate(cells) if cell.strip())
    if not all(map(_WHOLE.fullmatch, cells[start:])):
        return False
    labels = list(map(int, cells[start:]))
    from_zero = labels == list(range(len(labels)))
    if from_zero and len(cells) > 1:
        return True
    if not below or not (from_zero or (len(cells) > 1 and _rises(labels))):
        return False
    if start and all(row[0].strip() for row in below):
        return True
    return not any(_WHOLE.fullmatch(cell) for row in below for cell in row[start:])


def _is_record(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a first row with some text is like the rest. As names, reports would quote it."""
    others = [row for row in below if row != cells]
    numbers, recurring = [], []
    for position, cell in enumerate(cells):
        column = [text for row in others if (text := row[position].strip())]
        if _is_number(cell):
            numbers.append(cell.strip())
        elif cell.strip():
            if sum(map(_is_number, column)) > len(column) / 2 and cell.strip() not in column:
                return False
            recurring.append(cell.strip() in column)
    if not others or not numbers:
        return len(cells) > 1 and sum(recurring) > len(recurring) / 2
    return any(recurring) or not _are_labels(numbers)


def _are_labels(numbers: Sequence[str]) -> bool:
    """Numbers that head columns are years, or codes and levels in order."""
    if all(_WHOLE.fullmatch(cell) and int(cell) in _YEARS for cell in numbers):
        return True
    try:
        values = [float(cell) for cell in numbers]
    except ValueError:
        return False
    return _rises(values) and (len(values) > 2 or values[0] in (-1, 0, 1))


def _rises(values: Sequence[float]) -> bool:
    return all(low < high for low, high in pairwise(values))


def sheet_of_rows(header: Header, rows: Iterable[Row], delimiter: str | None) -> Sheet:
    """The records below the header. Empty rows are left out, and short ones are filled."""
    width = len(header.names)
    numbers, records, short = [], [], []
    for number, cells in rows:
        # In a single column, a quoted empty cell is how programs write a missing value.
        if number <= header.rows_before or (is_blank(cells) and (width > 1 or cells != [""])):
            continue
        if not is_blank(cells[width:]):
            raise InputError(
                f"row {number} has {len(cells)} cells, but there are {width} columns. "
                "Put quotes around text or numbers that hold the separator."
            )
        if len(cells) < width:
            short.append(number)
        numbers.append(number)
        records.append(cells)
    limits.check(width * len(records), limits.CELLS, "cells")
    columns = [
        pa.array([cells[n] if n < len(cells) else "" for cells in records], pa.large_string())
        for n in range(width)
    ]
    sheet = header.above(columns, numbers.__getitem__, delimiter)
    if short:
        sheet.warnings.append(
            f"Some rows are short of cells, the first at row {short[0]}. "
            "Those cells count as missing."
        )
    if width == 1 and numbers and numbers[-1] - numbers[0] >= len(numbers):
        sheet.warnings.append("Empty rows were skipped. They may be missing values.")
    return sheet


def _first_full_row(filled: Sequence[Row]) -> int:
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in filled]
    usual = sorted(counts)[len(counts) // 2]
    for position, (number, cells) in enumerate(filled[:-1]):
        below_number, below = filled[position + 1]
        # pandas and R leave the name of the index empty.
        named = counts[position] + (not cells[0].strip() and counts[position] > 0)
        if named <= usual / 2 or (
            named < usual and counts[position + 1] > named and _is_heading(below)
        ):
            continue
        set_apart = below_number > number + 1 or cells[0].startswith("#")
        if not (set_apart and _heads_numbers(filled[position + 1 :])):
            return position
    return len(filled) - 1 if len(filled) > 1 and counts[0] <= usual / 2 else 0


def _heads_numbers(rows: Sequence[Row]) -> bool:
    """Whether the first row is all text, above records that hold numbers."""
    return _is_heading(rows[0][1]) and not all(_is_heading(cells) for _, cells in rows[1:20])


def _is_heading(cells: Sequence[str]) -> bool:
    return not any(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _names(cells: Sequence[str]) -> list[str]:
    # NumPy writes its header as a comment.
    return [tidy(cells[0].removeprefix("# ")), *map(tidy, cells[1:])]
