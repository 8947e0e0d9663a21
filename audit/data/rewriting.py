"""Writes a neighbouring table as the user's own file would hold it.

A row of the user's is written as it stands in the file, with the cells that the audit does not
read. A made-up row is a copy of one of those, with some cells changed. How a row is written follows
from its values, so two files differ in just the rows in which their tables do.
"""

import bz2
import csv
import datetime
import gzip
import hashlib
import io
import json
import lzma
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, lru_cache, partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import Table
from dpaudit.audit.data.tables.sheet import loose, tidy
from dpaudit.audit.data.tables.unpacking import file_content
from dpaudit.audit.data.text import decoded

_PACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": partial(gzip.compress, compresslevel=1, mtime=0),
    rb"BZh[1-9]1AY&SY": partial(bz2.compress, compresslevel=1),
    rb"\xfd7zXZ\x00": partial(lzma.compress, preset=0),
}
_ENCODINGS = ("utf-8", "cp1252", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_NUMBER = re.compile(r"([^\d.,-]*)-?([\d.,]*\d)(?:[eE][-+]?\d+)?(\D*)")
# The two tables of a pair are run in turn.
_KEPT_CONTENTS = 4
_SAMPLED = 200

Cells = list[Any]
Examples = list[tuple[Any, Any]]
"""Some values of a column, each with its cell."""


class PrivateFile:
    """The file that `table` was read from."""

    def __init__(self, table: Table) -> None:
        if not table.path.is_file():
            raise InputError(f"{table.path} is no plain file, so no script could read it twice.")
        self.path = table.path.absolute()
        self._format = _format_of(table)
        self.frame = table.frame.copy()
        self._columns = {name: self._format.find(name) for name in self.frame}
        self._sample = [self._format.cells(row) for row in range(min(len(self.frame), _SAMPLED))]
        for name, column in table.frame.items():
            self.frame[name] = self._format.typed(self._columns[name], column, self._examples(name))
        self.frame.attrs["fewest_rows"] = self._format.fewest_rows
        hashes = _hashes(self.frame)
        self._order = np.argsort(hashes, kind="stable")
        self._sorted = hashes[self._order]
        with self.path.open("rb") as stream:
            start = stream.read(10)
        self._pack = next((f for mark, f in _PACKERS.items() if re.match(mark, start)), bytes)
        self._first_rows: dict[str, dict[Any, int]] = {}
        self._spellings: dict[str, dict[tuple[type, Any], Any]] = {}
        self._known_rows: dict[int, Cells] = {}
        self._contents: dict[bytes, bytes] = {}

    def content(self, table: pd.DataFrame) -> bytes:
        """The file with the rows of `table`, which has the columns of `frame`."""
        key = hashlib.sha256(pickle.dumps(table)).digest()
        if (content := self._contents.pop(key, None)) is None:
            try:
                content = self._pack(self._format.content(self._rows(table)))
            except Exception as error:  # It must not pass for a failure of the script.
                raise InputError(
                    f"A neighbour of {self.path} cannot be written in that file's format "
                    f"({type(error).__name__}: {error}). Give --bounds, or choose --column."
                ) from error
        self._contents = dict([*list(self._contents.items())[1 - _KEPT_CONTENTS :], (key, content)])
        return content

    def _rows(self, table: pd.DataFrame) -> list[int | Cells]:
        """The k-th row with some values is the file's k-th such row, as far as it has them."""
        hashes = _hashes(table)
        first, end = (self._sorted.searchsorted(hashes, side) for side in ("left", "right"))
        places = first + pd.Series(hashes).groupby(hashes).cumcount().to_numpy()
        rows: list[int | Cells] = self._order[np.minimum(places, len(self._order) - 1)].tolist()
        made_up = np.flatnonzero(places >= end)
        if not len(made_up):
            return rows
        columns = [[cell] * len(made_up) for cell in self._sample[0]]
        for name, at in self._columns.items():
            columns[at] = self._cells(name, table[name].take(made_up))
        for at in self._identifiers:
            columns[at] = [
                self._format.renamed(self._sample[0][at], 10**9 + n) for n in made_up.tolist()
            ]
        for position, *cells in zip(made_up.tolist(), *columns, strict=True):
            rows[position] = cells
        return rows

    def _cells(self, name: str, column: pd.Series) -> Cells:
        """A value that the file has is written as it is there."""
        codes, values = pd.factorize(column, use_na_sentinel=False)
        known, at = self._spellings.setdefault(name, {}), self._columns[name]
        distinct = [None if pd.isna(value) else value for value in values.tolist()]
        examples = self._examples(name)
        for value in distinct:
            if (type(value), value) not in known:
                row = self._first_row(name).get(value)
                cell = self._format.spelled(value, examples) if row is None else self._row(row)[at]
                known[type(value), value] = cell
        cells = [known[type(value), value] for value in distinct]
        return [cells[code] for code in codes.tolist()]

    def _row(self, row: int) -> Cells:
        if row not in self._known_rows:
            self._known_rows[row] = self._format.cells(row)
        return self._known_rows[row]

    @cached_property
    def _identifiers(self) -> list[int]:
        """An index or an identifier that the audit does not read must not be repeated."""
        unread = set(range(len(self._sample[0]))) - set(self._columns.values())
        return [
            at
            for at in unread
            if len({repr(row[at]) for row in self._sample}) == len(self._sample) > 2
        ]

    def _first_row(self, name: str) -> dict[Any, int]:
        if name not in self._first_rows:
            firsts = self.frame[name].reset_index(drop=True).drop_duplicates()
            self._first_rows[name] = {None if pd.isna(v) else v: at for at, v in firsts.items()}
        return self._first_rows[name]

    def _examples(self, name: str) -> Examples:
        values = self.frame[name].iloc[:_SAMPLED].tolist()
        cells = (row[self._columns[name]] for row in self._sample)
        return [(v, cell) for v, cell in zip(values, cells, strict=True) if not pd.isna(v)]


def _hashes(table: pd.DataFrame) -> Any:
    """One for each row, whatever types hold its values."""
    total = np.zeros(len(table), np.uint64)
    for _, column in table.items():
        if column.dtype.kind in "iuf":
            values = column.to_numpy(float, na_value=np.nan)
        else:
            values = column.astype(object).where(column.notna(), "").to_numpy()
        total = total * np.uint64(1_000_003) + pd.util.hash_array(values, categorize=False)
    return total


class _Format(ABC):
    """The rows of one file, as lists of cells in the form that it stores."""

    fewest_rows = 2
    """With fewer, the file would no longer show the types or the shape of its table."""
    names: Sequence[Any]

    def find(self, name: str) -> int:
        for spelling in (tidy, loose):
            if spelling(name) in (known := [spelling(one) for one in self.names]):
                return known.index(spelling(name))
        if numbered := re.fullmatch(r"(column )?(\d+)", name):
            return int(numbered[2]) - bool(numbered[1])
        if len(self.names) == 1:
            return 0
        raise InputError(f"The column {name!r} cannot be written back. Leave it out with --column.")

    @abstractmethod
    def cells(self, row: int) -> Cells: ...

    @abstractmethod
    def content(self, rows: list[int | Cells]) -> bytes:
        """The file with these rows: its own by number, and new ones."""

    def typed(self, at: int, column: pd.Series, examples: Examples) -> pd.Series:
        """One gap makes floats of whole numbers, but a script may still read them with `int`."""
        gapped = column.dtype.kind == "f" and column.hasnans and bool(examples)
        plain = all(re.fullmatch(r'[\s"]*-?\d{1,15}[\s"]*', str(cell)) for _, cell in examples)
        return column.astype("Int64") if gapped and plain and not (column % 1 > 0).any() else column

    def spelled(self, value: Any, examples: Examples) -> Any:
        """The cell for a value that the column does not have."""
        cell = examples[0][1] if examples else None
        if isinstance(value, str) and isinstance(cell, datetime.date):
            with suppress(ValueError):
                return type(cell).fromisoformat(value)
        if isinstance(value, int | float) and isinstance(cell, str):
            return _number_like(value, examples)
        return value

    def renamed(self, cell: Any, number: int) -> Any:
        if isinstance(cell, str):
            return (
                cell
                if re.search(r"\d[-/.,:]\d", cell)
                else re.sub(r"\w+", str(number), cell, count=1)
            )
        return number if type(cell) is int else cell

    def _listed(self, rows: list[int | Cells]) -> list[Cells]:
        return [self.cells(row) if isinstance(row, int) else row for row in rows]


class _NumberStyle(NamedTuple):
    """How a column writes its numbers."""

    before: str
    width: int
    group: str
    decimal: str
    after: str


def _number_like(value: float, examples: Examples) -> str:
    """With the column's decimal mark, separator of thousands, currency and leading zeros."""
    if not np.isfinite(value) or (style := _style_of(tuple(examples))) is None:
        return str(value)
    digits = np.format_float_positional(value, trim="0" if style.decimal else "-")
    whole, point, fraction = digits.partition(".")
    whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", style.group, whole.zfill(style.width))
    return f"{style.before}{whole}{point and (style.decimal or '.')}{fraction}{style.after}"


@lru_cache(maxsize=1)  # A column's new values come one after another.
def _style_of(examples: tuple[tuple[Any, Any], ...]) -> _NumberStyle | None:
    found = [(known, m) for known, cell in examples if (m := _NUMBER.fullmatch(str(cell)))]
    if not found:
        return None
    decimal = group = ""
    for known, match in found:
        whole, mark, _ = match[2].rpartition(max(".,", key=match[2].rfind))
        if mark and float(re.sub(r"\D", "", match[2])) == abs(known) != 0:
            group = mark
        elif mark:
            decimal, group = mark, group or next((c for c in whole if c in ".,"), "")
    widths = {len(match[2]) for _, match in found}
    padded = len(widths) == 1 and not (decimal or group) and any(m[2][0] == "0" for _, m in found)
    first = found[0][1]
    return _NumberStyle(first[1], widths.pop() if padded else 0, group, decimal, first[3])


class _Text(NamedTuple):
    """How a file holds text."""

    mark: bytes
    encoding: str

    def encoded(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding, "replace")


def _format_of(table: Table) -> _Format:
    content = file_content(table.path)
    if content.startswith(b"PAR1") and b"\0" in content:
        return _Parquet(content)
    if content.startswith(b"PK\x03\x04"):
        is_workbook = any(
            n.startswith("xl/") for n in zipfile.ZipFile(io.BytesIO(content)).namelist()
        )
        return _Workbook(content, table) if is_workbook else _Arrays(content, len(table.frame))
    if content.startswith(b"\x93NUMPY"):
        return _Arrays(content, len(table.frame))
    text = decoded(content) or ""
    starts = ((content.find(text.encode(name, "replace")), name) for name in _ENCODINGS)
    form = next(_Text(content[:at], name) for at, name in starts if at in (0, 2, 3, 4))
    named_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in table.path.suffixes}
    if named_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _Json(text, form)
    return _Delimited(text, form, table)


def _header(above: Sequence[Sequence[Any]], names: Sequence[str]) -> tuple[int, Sequence[Any]]:
    """Among the rows above the records, the one that has most of the names, and how many."""
    sought = set(map(loose, names))
    counted = ((len(sought & set(map(loose, row))), row) for row in reversed(above))
    return max(counted, key=lambda one: one[0], default=(0, ()))


class _Delimited(_Format):
    """A cell is its text in the file, with any quotes."""

    def __init__(self, text: str, form: _Text, table: Table) -> None:
        self._form = form
        self._delimiter = max(",;\t| \x1f", key=partial(self._fit, text, table))
        lines = list(_records(text, self._delimiter))
        numbers = _row_numbers(table, lines, self._delimiter)
        self._before, self._after = "".join(lines[: numbers[0]]), "".join(lines[numbers[-1] + 1 :])
        self._lines = np.array([lines[number].rstrip("\r\n") for number in numbers], object)
        ending = re.search(r"\r\n|\r|\n", lines[numbers[0]][len(self._lines[0]) :] or text)
        self._newline = ending[0] if ending else "\n"
        self._last = lines[numbers[-1]][len(self._lines[-1]) :]
        self.names = self._names(lines[: numbers[0]], table, self._delimiter)[1]
        self._width = max(len(self.names), len(_split(self._lines[0], self._delimiter)))

    def _names(self, above: list[str], table: Table, delimiter: str) -> tuple[int, list[str]]:
        rows = [list(map(_unquoted, _split(row.removeprefix("# "), delimiter))) for row in above]
        found, names = _header(rows, list(table.frame))
        return found, list(names) if found else []

    def _fit(self, text: str, table: Table, delimiter: str) -> tuple[int, bool, int]:
        with suppress(csv.Error, ValueError):
            lines = zip(range(table.row_number(0)), _records(text, delimiter), strict=False)
            *above, first = (line for _, line in lines)
            found, names = self._names(above, table, delimiter)
            width = len(_split(first, delimiter))
            wanted = len(names) or table.frame.shape[1]
            return found, width == wanted, width if delimiter != " " else 0
        return -1, False, 0

    def find(self, name: str) -> int:
        # R gives the column of row names no heading.
        shift = self._width - len(self.names) if self.names else 0
        return shift + super().find(name) if self._width > 1 else 0

    def cells(self, row: int) -> Cells:
        cells = _split(self._lines[row], self._delimiter)
        return cells + [""] * (self._width - len(cells))

    def content(self, rows: list[int | Cells]) -> bytes:
        lines = (self._lines[r] if isinstance(r, int) else self._delimiter.join(r) for r in rows)
        body = self._newline.join(line or '""' for line in lines) + self._last * bool(rows)
        return self._form.encoded(self._before + body + self._after)

    def spelled(self, value: Any, examples: Examples) -> str:
        if value is None:
            return ""
        cell = examples[0][1] if examples else ""
        if isinstance(value, bool):
            text = str(value)
            text = text.upper() if cell.isupper() else text.lower() if cell.islower() else text
        elif isinstance(value, int | float):
            text = _number_like(value, [(known, one.strip('"')) for known, one in examples])
        else:
            text = " " * cell.startswith(" ") + str(value)
        always = examples and all(one.startswith('"') for _, one in examples)
        if always or any(mark in text for mark in (self._delimiter, '"', "\n", "\r")):
            return '"' + text.replace('"', '""') + '"'
        return text


def _records(text: str, delimiter: str) -> Iterator[str]:
    """Each row as it stands in the file, which takes several lines where a cell does."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            taken.append(line)
            yield line

    for _ in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
        yield "".join(taken)
        taken.clear()


def _row_numbers(table: Table, lines: list[str], delimiter: str) -> Sequence[int]:
    """From 0. A large table finds each number by reading the file again, so few are asked for."""

    def between(low: int, high: int) -> Sequence[int]:
        first, last = table.row_number(low) - 1, table.row_number(high) - 1
        filled = [at for at in range(first, last + 1) if lines[at].strip(f"{delimiter} \r\n")]
        if len(filled) == high - low + 1:
            return filled
        if high - low < 2:
            return sorted({first, last})
        middle = (low + high) // 2
        return [*between(low, middle), *between(middle + 1, high)]

    return between(0, len(table.frame) - 1)


def _split(line: str, delimiter: str) -> list[str]:
    mark, line = re.escape(delimiter), line.rstrip("\r\n")
    cell = rf'( *(?:"(?:[^"]|"")*")?[^{mark}]*)(?:{mark}|$)'
    return re.findall(cell, line + delimiter)[:-1]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


class _Json(_Format):
    """Records, lines of records, an object of columns, or a layout of pandas' `to_json`."""

    def __init__(self, text: str, form: _Text) -> None:
        self._form = form
        try:
            self._document, self._in_lines = json.loads(text), False
        except ValueError:
            lines = filter(str.strip, text.split("\n"))
            self._document, self._in_lines = list(map(json.loads, lines)), True
        self._layout, records = self._records_of(self._document)
        self._records = np.fromiter(records, object)
        paths = {name: path for one in records for name, path in _leaves(one, "", ())}
        self.names, self._paths = list(paths), list(paths.values())

    def _records_of(self, document: Any) -> tuple[str, list[Any]]:
        if isinstance(document, list):
            return "records", document
        if set(document) - {"index"} == {"columns", "data"}:
            return "split", [
                dict(zip(document["columns"], r, strict=True)) for r in document["data"]
            ]
        if set(document) == {"schema", "data"}:
            return "table", document["data"]
        parts = list(document.values())
        if all(isinstance(part, list) for part in parts):
            return "lists", [dict(zip(document, r, strict=True)) for r in zip(*parts, strict=True)]
        if all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):
            return "columns", [{name: document[name][row] for name in document} for row in parts[0]]
        if all(map(str.isdigit, document)):
            return "index", parts
        self._in_lines = True
        return "records", [document]

    def cells(self, row: int) -> Cells:
        found = {
            path: _at(self._records[row], path) for _, path in _leaves(self._records[row], "", ())
        }
        return [found.get(path) for path in self._paths]

    def content(self, rows: list[int | Cells]) -> bytes:
        records = [self._records[r] if isinstance(r, int) else self._record(r) for r in rows]
        if self._in_lines:
            return self._form.encoded("".join(json.dumps(record) + "\n" for record in records))
        return self._form.encoded(json.dumps(self._laid_out(records)))

    def _record(self, cells: Cells) -> Any:
        whole = [deepcopy(self._records[0])]
        for path, cell in zip(self._paths, cells, strict=True):
            *above, last = 0, *path
            with suppress(LookupError, TypeError):  # The first record has no such part.
                _at(whole, above)[last] = cell
        return whole[0]

    def _laid_out(self, records: list[Any]) -> Any:
        document = self._document
        if self._layout == "split":
            index = {"index": list(range(len(records)))} if "index" in document else {}
            return document | index | {"data": [list(record.values()) for record in records]}
        if self._layout == "lists":
            return {name: [record[name] for record in records] for name in document}
        if self._layout == "columns":
            return {name: dict(enumerate(record[name] for record in records)) for name in document}
        if self._layout == "index":
            return dict(enumerate(records))
        return document | {"data": records} if self._layout == "table" else records


def _leaves(value: Any, name: str, path: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each value's name, as the reader of tables gives it, and the way to it."""
    if not isinstance(value, dict | list):
        yield name or "0", path
        return
    joint, parts = (".", value.items()) if isinstance(value, dict) else ("_", enumerate(value))
    for key, part in parts:
        yield from _leaves(part, f"{name}{joint}{tidy(key)}" if name else tidy(key), (*path, key))


def _at(value: Any, path: Sequence[Any]) -> Any:
    return reduce(getitem, path, value)


class _Parquet(_Format):
    def __init__(self, content: bytes) -> None:
        from pyarrow import parquet

        self._table = parquet.ParquetFile(pa.BufferReader(content)).read()
        self.names = self._table.column_names
        # A file with no rows has lost its categories.
        self.fewest_rows = int(any(map(pa.types.is_dictionary, self._table.schema.types)))

    def typed(self, at: int, column: pd.Series, examples: Examples) -> pd.Series:
        """Declared categories are part of the file's form, so no record has another."""
        stored = self._table.column(at)
        if pa.types.is_integer(stored.type) and column.hasnans:
            return column.astype("Int64")
        return column.astype("category") if pa.types.is_dictionary(stored.type) else column

    def cells(self, row: int) -> Cells:
        return [column[row].as_py() for column in self._table.columns]

    def content(self, rows: list[int | Cells]) -> bytes:
        from pyarrow import parquet

        table, new = self._table, [row for row in rows if not isinstance(row, int)]
        if new:
            columns = map(_arrow_column, zip(*new, strict=True), table.columns)
            table = pa.concat_tables([table, pa.table(list(columns), schema=table.schema)])
        later = iter(range(len(self._table), len(table)))
        order = [row if isinstance(row, int) else next(later) for row in rows]
        table = table.take(pa.array(order, pa.int64()))
        parquet.write_table(table, stream := io.BytesIO())
        return stream.getvalue()


def _arrow_column(cells: Sequence[Any], like: Any) -> Any:
    """A value that the type cannot hold gives way to the first row's."""

    def held(cell: Any) -> Any:
        kind = like.type.value_type if pa.types.is_dictionary(like.type) else like.type
        for read_as in (kind, None):
            with suppress(pa.ArrowException, OverflowError, TypeError):
                return pa.array([cell], read_as).cast(kind)[0].as_py()
        return like[0].as_py()

    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(cells, like.type)
    return pa.array(list(map(held, cells)), like.type)


class _Arrays(_Format):
    """An npy or npz file. An array of another length than the table's is kept as it is."""

    fewest_rows = 0

    def __init__(self, content: bytes, length: int) -> None:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        self._is_archive = not isinstance(loaded, np.ndarray)
        self._arrays = dict(loaded) if self._is_archive else {"": loaded}
        self._own = [name for name, array in self._arrays.items() if array.shape[:1] == (length,)]
        self.names = [name for name, _ in self._columns(self._arrays)]

    def _columns(self, arrays: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each column's name, and a view through which it can be changed."""
        for own in self._own:
            fields = arrays[own].dtype.names
            for name, part in (
                ((f, arrays[own][f]) for f in fields) if fields else [(own, arrays[own])]
            ):
                for number, index in enumerate(places := list(np.ndindex(part.shape[1:]))):
                    numbered = f"{name}_{number}" if len(places) > 1 else name
                    yield numbered if name not in ("", "arr_0") else str(number), part[:, *index]

    def cells(self, row: int) -> Cells:
        return [column[row] for _, column in self._columns(self._arrays)]

    def content(self, rows: list[int | Cells]) -> bytes:
        order = np.array([row if isinstance(row, int) else 0 for row in rows], int)
        arrays = self._arrays | {name: self._arrays[name][order] for name in self._own}
        new = [at for at, row in enumerate(rows) if not isinstance(row, int)]
        cells = self._listed([rows[at] for at in new])
        for number, (_, column) in enumerate(self._columns(arrays)):
            with suppress(TypeError, ValueError, OverflowError):  # The first row's value stays.
                column[new] = [row[number] for row in cells]
        stream = io.BytesIO()
        if self._is_archive:
            np.savez(stream, **arrays)
        else:
            np.save(stream, arrays[""])
        return stream.getvalue()


class _Workbook(_Format):
    """Other sheets, and the rows above and below the table, are kept. Formulas become values."""

    def __init__(self, content: bytes, table: Table) -> None:
        self._content = content
        numbers = [table.row_number(row) - 1 for row in range(len(table.frame))]
        pages = [p for p in self._book().worksheets if p.sheet_state == "visible"]
        grids = {p.title: [list(row) for row in p.values] for p in pages if p.max_row > numbers[-1]}
        headers = {t: _header(grid[: numbers[0]], list(table.frame)) for t, grid in grids.items()}
        self._title = max(headers, key=lambda title: headers[title][0])
        grid = grids[self._title]
        self.names = headers[self._title][1] if headers[self._title][0] else range(len(grid[0]))
        self._rows = [grid[number] for number in numbers]
        self._start, self._after = numbers[0] + 1, grid[numbers[-1] + 1 :]

    def _book(self) -> Any:
        import openpyxl

        return openpyxl.load_workbook(io.BytesIO(self._content), data_only=True)

    def cells(self, row: int) -> Cells:
        return self._rows[row]

    def content(self, rows: list[int | Cells]) -> bytes:
        book = self._book()
        page = book[self._title]
        page.delete_rows(self._start, page.max_row)
        for number, cells in enumerate([*self._listed(rows), *self._after], self._start):
            for column, value in enumerate(cells, 1):
                if value is not None:
                    page.cell(number, column, value)
        book.save(stream := io.BytesIO())
        return stream.getvalue()
