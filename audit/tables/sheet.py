"""What each format's reader returns, and how the header is found among rows of text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dpaudit.audit.errors import InputError
from dpaudit.audit.tables import limits

Row = tuple[int, list[str]]
"""A row's number in the file, from 1, and its cells."""

ROWS_SAMPLED = 1000
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|[-+]?(inf|nan)", re.IGNORECASE)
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
    counts_columns = len(cells) > 1 and cells == list(map(str, range(len(cells))))
    if naming or counts_columns or not all(_is_number(cell) for cell in cells if cell.strip()):
        return Header(_names(cells), number)
    return Header([str(column) for column in range(len(cells))], number - 1, is_given=False)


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
        records.append(cells[:width] + [""] * (width - len(cells)))
    columns = [pa.array([cells[n] for cells in records], pa.large_string()) for n in range(width)]
    sheet = Sheet(header.names, columns, numbers.__getitem__, delimiter, header.is_given)
    if short:
        sheet.warnings.append(
            f"{len(short):,} rows are short of cells, the first at row {short[0]}. "
            "Those cells count as missing."
        )
    if width == 1 and numbers and (gaps := numbers[-1] - numbers[0] + 1 - len(numbers)):
        sheet.warnings.append(f"{gaps:,} empty rows were skipped. They may be missing values.")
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
