"""Readers for workbooks, Parquet, NumPy files and JSON."""

import datetime
import io
import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import limits
from dpaudit.audit.data.tables.sheet import (
    ROWS_SAMPLED,
    Row,
    Sheet,
    find_header,
    is_blank,
    loose,
    sheet_of_rows,
    tidy,
)
from dpaudit.audit.data.tables.unpacking import check_archive

# Bytes for each Parquet value in memory, where that is not 8.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


def read_archive(content: bytes, wanted: Sequence[str]) -> Sheet:
    """An xlsx workbook or an npz file, both of which are zip archives."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if any(name.startswith("xl/") for name in archive.namelist()):
            check_archive(archive, limits.WORKBOOK_BYTES)
            return _read_workbook(content, wanted)
    arrays = named_arrays(content)
    if list(arrays) == ["arr_0"]:
        return _sheet_of_array(arrays["arr_0"])
    sought = set(map(loose, wanted))
    if sought and sought <= set(map(loose, arrays)):
        arrays = {name: array for name, array in arrays.items() if loose(name) in sought}
    return _sheet_of_arrays(arrays)


def named_arrays(content: bytes) -> dict[str, np.ndarray]:
    """The arrays of an npz file."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        if not names or not all(name.endswith(".npy") for name in names):
            raise InputError("it is an archive, but neither xlsx nor npz. Give the table itself.")
        check_archive(archive, limits.BYTES)
        return {name.removesuffix(".npy"): _array(archive.read(name)) for name in names}


def read_array(content: bytes) -> Sheet:
    """An npy file: a vector, a matrix, or an array with named fields."""
    return _sheet_of_array(_array(content))


def read_parquet(content: bytes) -> Sheet:
    """A Parquet file. A named index counts as a column."""
    from pyarrow import parquet

    facts = parquet.read_metadata(pa.BufferReader(content))
    limits.check(facts.num_columns, limits.COLUMNS, "columns")
    limits.check(facts.num_rows * facts.num_columns, limits.CELLS, "cells")
    groups = map(facts.row_group, range(facts.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    size = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 8))
        for chunk in chunks
    )
    limits.check(size, limits.BYTES, "bytes once unpacked")
    # Text that repeats is stored once, so its size shows only after reading it in that form.
    # Arrow cannot read the delta encodings so.
    coded = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    coded &= set(facts.schema.names)
    coded -= {chunk.path_in_schema for chunk in chunks if "DELTA" in " ".join(chunk.encodings)}
    table = parquet.ParquetFile(pa.BufferReader(content), read_dictionary=sorted(coded)).read()
    limits.check(sum(map(_decoded_size, table.columns)), limits.BYTES, "bytes once unpacked")
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    return Sheet(list(map(tidy, names)), [_series(table[name]) for name in names])


def read_json(content: bytes) -> Sheet:
    """JSON Lines, a JSON list of records, or a JSON object of columns."""
    numbered = list(_json_records(content))
    if not numbered:
        raise InputError("it is empty. Give at least one record.")
    records = [dict(_flattened(record, "", number, 0)) for number, record in numbered]
    names = list(dict.fromkeys(name for record in records for name in record))
    limits.check(len(names), limits.COLUMNS, "columns")
    limits.check(len(names) * len(records), limits.CELLS, "cells")
    columns = [
        pa.array([_text(one.get(name)) for one in records], pa.large_string()) for name in names
    ]
    numbers = [number for number, _ in numbered]
    return Sheet(names, columns, numbers.__getitem__, has_header=isinstance(numbered[0][1], dict))


def _read_workbook(content: bytes, wanted: Sequence[str]) -> Sheet:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern styles.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        # Sheets go by number, since a title may be a person's name.
        visible = [page for page in book.worksheets if page.sheet_state == "visible"]
        pages = {number: _cells(page) for number, page in enumerate(visible, start=1)}
    pages = {n: rows for n, rows in pages.items() if rows}
    if not pages:
        raise InputError("it is empty. Give a table with a header and at least one row.")
    headers = {n: find_header(rows[:ROWS_SAMPLED], wanted) for n, rows in pages.items()}
    sought = set(map(loose, wanted))
    fitting = [n for n in pages if sought <= set(map(loose, headers[n].names))]
    # A page of notes has a single column, or no rows to speak of.
    tables = [n for n in fitting if len(headers[n].names) > 1 and len(pages[n]) > 2]
    chosen, *others = tables or fitting or list(pages)
    sheet = sheet_of_rows(headers[chosen], pages[chosen], None)
    if others and fitting:
        sheet.warnings.append(f"Sheet {chosen} was read, and not sheet {others[0]}.")
    return sheet


def _cells(page: Any) -> list[Row]:
    page.reset_dimensions()  # Some programs record them wrongly.
    # One cell far to the right makes a row wide, so only filled cells are kept until all is seen.
    rows, width = [], 0
    for number, row in enumerate(page.iter_rows(values_only=True), start=1):
        filled = {n: _text(value) for n, value in enumerate(row) if value is not None}
        if not is_blank(list(filled.values())):
            rows.append((number, filled))
            width = max(width, max(filled) + 1)
            limits.check(width * len(rows), limits.WORKBOOK_CELLS, "cells")
    return [(number, [filled.get(n, "") for n in range(width)]) for number, filled in rows]


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)


def _array(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (
        np.lib.format.read_array_header_1_0(stream)
        if is_first_version
        else np.lib.format.read_array_header_2_0(stream)
    )
    if dtype.hasobject:
        raise InputError(
            "it holds Python objects, and loading those can run code. Save arrays of numbers or "
            "of text, or use Parquet."
        )
    limits.check(math.prod(shape) * dtype.itemsize, limits.BYTES, "bytes")
    if math.prod(shape) * max(dtype.itemsize, 1) > len(content) - stream.tell():
        raise EOFError("an array is shorter than its header says")
    array = np.asarray(np.load(io.BytesIO(content), allow_pickle=False))
    return array.astype(dtype.newbyteorder("="), copy=False)


def _sheet_of_array(array: np.ndarray) -> Sheet:
    if array.dtype.names:
        return _sheet_of_arrays({name: array[name] for name in array.dtype.names})
    sheet = _sheet_of_arrays({"": array})
    return Sheet([str(n) for n in range(len(sheet.names))], sheet.columns, has_header=False)


def _sheet_of_arrays(arrays: Mapping[str, np.ndarray]) -> Sheet:
    """A vector is a column. The columns of a matrix `x` are `x_0`, `x_1` and so on."""
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        listing = ", ".join(f"{name or 'it'} has {length:,}" for name, length in lengths.items())
        raise InputError(f"each array needs one entry for each record, but {listing}.")
    limits.check(sum(array[0].size for array in arrays.values()), limits.COLUMNS, "columns")
    columns = {}
    for name, array in arrays.items():
        matrix = array.reshape(len(array), -1)
        if matrix.dtype.kind == "S":
            matrix = np.char.decode(matrix, "utf-8", "replace")
        for number, column in enumerate(matrix.T):
            columns[f"{name}_{number}" if matrix.shape[1] > 1 else name] = pd.Series(column)
    return Sheet(list(map(tidy, columns)), list(columns.values()))


def _decoded_size(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return int(column.nbytes)
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(some, min_count=0).as_py() for some in lengths)


def _series(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    return column.to_pandas(date_as_object=False)


def _json_records(content: bytes) -> Iterator[tuple[int, Any]]:
    lines = [(n, line) for n, line in enumerate(content.splitlines(), start=1) if line.strip()]
    first = lines[0][1].strip() if lines else b""
    is_document = len(lines) == 1 or first[-1:] in (b"[", b"{", b",", b":")
    if not is_document:
        yield from ((number, _parsed(line, number)) for number, line in lines)
        return
    document = _without_index(_parsed(content, 1))
    if isinstance(document, dict) and all(isinstance(part, list) for part in document.values()):
        if len(set(map(len, document.values()))) > 1:
            raise InputError("its lists differ in length. Give each one an entry for each record.")
        document = [
            dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)
        ]
    yield from enumerate(document if isinstance(document, list) else [document], start=1)


def _without_index(document: Any) -> Any:
    """A frame in any layout of pandas' `to_json`, as records or as columns."""
    if not isinstance(document, dict) or not document:
        return document
    if set(document) - {"index"} == {"columns", "data"}:
        names = list(map(str, document["columns"]))
        return [dict(zip(names, row, strict=True)) for row in document["data"]]
    if set(document) == {"schema", "data"}:
        return [{k: v for k, v in row.items() if k != "index"} for row in document["data"]]
    parts = list(document.values())
    if not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return document
    if all(map(str.isdigit, parts[0])):
        return {name: [part[row] for row in parts[0]] for name, part in document.items()}
    if all(map(str.isdigit, document)):
        return parts
    if any(isinstance(value, dict) for value in parts[0].values()):
        return document
    raise InputError(
        "it is an object of objects, whose keys may name the rows or the columns. "
        "Save it as a list of records."
    )


def _parsed(text: bytes, first_line: int) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise InputError(f"a record from row {first_line} has the same key twice. Keep one.")
        return record

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"row {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}). Give one JSON object on each line."
        ) from None
    except RecursionError:
        limits.check(limits.NESTING + 1, limits.NESTING, f"levels of nesting in row {first_line}")
        raise


def _flattened(value: Any, name: str, row: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Nested objects become columns such as `a.b`, and lists columns such as `p_0`."""
    limits.check(depth, limits.NESTING, f"levels of nesting in row {row}")
    if not isinstance(value, dict | list):
        yield name or "0", value
        return
    joint, parts = (".", value.items()) if isinstance(value, dict) else ("_", enumerate(value))
    for key, part in parts:
        yield from _flattened(
            part, f"{name}{joint}{tidy(key)}" if name else tidy(key), row, depth + 1
        )
