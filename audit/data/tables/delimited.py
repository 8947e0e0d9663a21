"""CSV and its relatives, with any common separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import limits
from dpaudit.audit.data.tables.sheet import (
    ROWS_SAMPLED,
    Header,
    Row,
    Sheet,
    find_header,
    is_blank,
    sheet_of_rows,
)

# In a tie the earlier one wins, since commas also stand inside numbers.
_DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"
_BYTES_SAMPLED = 2**18
_LARGE = 2**20
_COMMA_NUMBER = re.compile(r"\s*[-+−]?\d[\d.]*(,\d+)*([eE][-+]?\d+)?\s*")


def read_delimited(content: bytes, wanted: Sequence[str]) -> Sheet:
    """The table in UTF-8 text."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    if hint := re.match(rb'"?sep=([\t;|,])"?(?=[\r\n])', content):
        content, delimiter = content[hint.end() :], hint[1].decode()
    else:
        delimiter = _delimiter(content)
    if _has_row_names(content, delimiter):
        content = b'""' + delimiter.encode() + content
    header = find_header(_sample(content, delimiter), wanted)
    if len(content) > _LARGE and delimiter != " ":
        with suppress(pa.ArrowInvalid):  # The careful reader names the row.
            return _read_quickly(content, delimiter, header)
    return sheet_of_rows(header, _rows(content, delimiter, strict=True), delimiter)


def _rows(content: bytes, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """Rows, numbered as a spreadsheet would number them."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    ended = False

    def each_line() -> Iterator[str]:
        nonlocal ended
        for line in lines:
            if delimiter == " ":
                line = line.removeprefix("# ")
            yield "\n" if delimiter == _NO_DELIMITER and line.isspace() else line
        ended = True

    number = 0
    try:
        for cells in csv.reader(each_line(), delimiter=delimiter, skipinitialspace=True):
            number += 1
            if ended and strict:
                raise InputError(f"a quote that opens in row {number} is never closed. Close it.")
            yield number, cells
    except csv.Error as error:
        raise InputError(f"row {number + 1} cannot be read ({error}). Check its quotes.") from None


def _sample(content: bytes, delimiter: str) -> list[Row]:
    rows, size = [], 0
    for row in islice(_rows(content, delimiter), ROWS_SAMPLED):
        rows.append(row)
        size += sum(map(len, row[1])) + len(row[1])
        if size > _BYTES_SAMPLED and len(rows) > 20:
            break
    return rows


def _delimiter(content: bytes) -> str:
    """The separator that splits the largest share of rows into the same number of cells.

    CleverCSV would split a file of semicolons or tabs at the commas of lists in its cells.
    """
    lines = [cells[0] for _, cells in _sample(content, _NO_DELIMITER) if not is_blank(cells)]
    fits = {delimiter: _fit(content, delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    if fits[best] <= 1 / 3:
        spaced = _is_spaced_numbers(lines) or _is_spaced_by_r(content)
        return " " if spaced else _NO_DELIMITER
    headings = list(takewhile(lambda line: not _COMMA_NUMBER.fullmatch(line), lines))
    if best == "," and 0 < len(headings) < len(lines) and "," not in headings[-1]:
        return _NO_DELIMITER  # One named column of numbers with commas in them.
    return best


def _fit(content: bytes, delimiter: str) -> float:
    if delimiter.encode() not in content[: 4 * _BYTES_SAMPLED]:
        return 0
    with suppress(InputError):
        rows = [cells for _, cells in _sample(content, delimiter) if not is_blank(cells)]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        return count / len(rows) if width > 1 else 0
    return 0


def _is_spaced_numbers(lines: Sequence[str]) -> bool:
    rows = [line.removeprefix("# ").split() for line in lines]
    return (
        len(rows) > 1
        and len(set(map(len, rows))) == 1
        and len(rows[0]) > 1
        and all(_COMMA_NUMBER.fullmatch(cell) for cells in rows[1:] for cell in cells)
    )


def _is_spaced_by_r(content: bytes) -> bool:
    quoted_names = re.match(rb'"[^"\n]*"( "[^"\n]*")+\r?\n', content)
    return quoted_names is not None or _has_row_names(content, " ")


def _has_row_names(content: bytes, delimiter: str) -> bool:
    """Whether each record starts with a name that has no heading, as R's write.table has it."""
    header, *records = [cells for _, cells in _sample(content, delimiter) if cells] or [[]]
    if len(records) < 2 or any(len(cells) != len(header) + 1 for cells in records):
        return False
    names = [cells[0] for cells in records]
    quoted = re.match(rb'"[^\n]*\n"', content) and len(set(names)) == len(names)
    counting = names == [str(number + 1) for number in range(len(names))]
    return bool(quoted or counting) and any(cells[-1].strip() for cells in records)


def _read_quickly(content: bytes, delimiter: str, header: Header) -> Sheet:
    """Arrow's reader, for a large file whose quotes and rows are regular."""
    start = _start_of_records(content, delimiter, header)
    quoted = content.find(b'"', start) >= 0
    if quoted and (content.count(b'"', start) % 2 or f'{delimiter} "'.encode() in content):
        raise pa.ArrowInvalid
    if len(header.names) == 1 and re.search(rb"\n[ \t\r]*\n[^\r\n]|\n[ \t]+\r?\n", content):
        raise pa.ArrowInvalid
    names = [str(column) for column in range(len(header.names))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(content)[start:]),
        pyarrow.csv.ReadOptions(column_names=names, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if len(names) > 1:
        table = _without_empty_rows(table)

    def row_number(index: int) -> int:
        rows = islice(_rows(content, delimiter), header.rows_before, None)
        kept = (n for n, cells in rows if not is_blank(cells) or (cells and len(names) == 1))
        return next(islice(kept, index, None))

    return header.above(table.columns, row_number, delimiter)


def _start_of_records(content: bytes, delimiter: str, header: Header) -> int:
    start = 0

    def counted() -> Iterator[str]:
        nonlocal start
        for line in io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""):
            start += len(line.encode())
            yield line

    for _ in islice(csv.reader(counted(), delimiter=delimiter), header.rows_before):
        pass
    return start


def _without_empty_rows(table: pa.Table) -> pa.Table:
    empty = None
    for column in table.columns:
        blank = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))
        empty = blank if empty is None else pc.and_(empty, blank)
        if not pc.any(empty).as_py():
            return table
    return table.filter(pc.invert(empty))
