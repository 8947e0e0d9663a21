"""Opens a file, tells its format from its content, and types the columns that are wanted."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables import cells, formats
from dpaudit.audit.data.tables.delimited import read_delimited
from dpaudit.audit.data.tables.extras import only_records
from dpaudit.audit.data.tables.index import is_unnamed, values_of, without_index
from dpaudit.audit.data.tables.sheet import Sheet, tidy
from dpaudit.audit.data.tables.spelling import near_duplicates
from dpaudit.audit.data.tables.table import Table, complaint, find_column
from dpaudit.audit.data.tables.unpacking import file_content
from dpaudit.audit.data.text import decoded

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "it is an old or password-protected Excel file. Save it as xlsx or CSV.",
    b"\x80\x04\x95": "it is a pickle, and loading one can run code. Save it as Parquet or CSV.",
    b"\x80\x05\x95": "it is a pickle, and loading one can run code. Save it as Parquet or CSV.",
}
_COLUMNS_SAMPLED = 100
_COLUMNS_NAMED = 10


def read_table(
    path: str | Path, columns: Sequence[str] | None = None, *, blanks_expected: bool = False
) -> Table:
    """Read CSV, TSV, Parquet, xlsx, JSON Lines, npy or npz.

    With `columns`, the table has just those, in that order and spelled as they were asked for.
    Missing values get a warning, unless `blanks_expected` says that they have a meaning.
    """
    path, wanted = Path(path).expanduser(), list(dict.fromkeys(columns or ()))
    with _within_memory(path):
        return _typed(path, _read_sheet(path, wanted), wanted, blanks_expected)


def read_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """The arrays of an npz file in their own shapes, within the limits of a table."""
    path = Path(path).expanduser()
    with _within_memory(path), _explained(path):
        return formats.named_arrays(file_content(path))


def _typed(path: Path, sheet: Sheet, wanted: Sequence[str], blanks_expected: bool) -> Table:
    if not sheet.columns or len(sheet.columns[0]) == 0:
        raise InputError(f"{path} has no rows below its header. Give at least one record.")
    texts = [column for column in sheet.columns if not isinstance(column, pd.Series)]
    mark = cells.decimal_mark(texts[:_COLUMNS_SAMPLED], sheet.delimiter)
    sheet = only_records(sheet, mark)
    if not any(is_unnamed(tidy(name)) for name in wanted):
        sheet = without_index(sheet)
    table = Table(pd.DataFrame(), path, sheet.row_number)
    typed, warnings = {}, [f"{path.name}: {warning}" for warning in sheet.warnings]
    for name, column in _chosen(path, sheet, wanted):
        try:
            typed[name] = column if isinstance(column, pd.Series) else cells.typed(column, mark)
        except cells.CellError as error:
            message = complaint(table.place(name, error.index), column, error)
            if wanted or "separator" in error.problem:
                raise InputError(message) from None
            typed[name] = cells.as_text(column)
            print_private(message)
            warnings.append(
                f"{path.name}, row {table.row_number(error.index)}, column {name!r}: the cell "
                f"{error.problem}. The whole column is read as text."
            )
    table = replace(table, frame=pd.DataFrame(typed, copy=True))
    if not blanks_expected:
        warnings += _missing_values(table)
    return replace(table, warnings=(*warnings, *near_duplicates(table)))


def _read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    with _explained(path):
        return _parse(file_content(path), path, wanted)


@contextmanager
def _within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{path} does not fit in the memory that is free. Give the part that you need."
        ) from None


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file in it.")
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ImportError:
        raise  # No fault of the file.
    except Exception as error:  # Each library has its own errors for a damaged file.
        if _is_out_of_memory(error):
            raise MemoryError from error
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        raise InputError(
            f"{path} seems to be damaged ({type(error).__name__}: {error}). Save it again."
        ) from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries wrap the error in their own, and C code has only its words."""
    return error is not None and (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or re.search("out of memory|bad_alloc|launch worker thread", str(error), re.I) is not None
        or _is_out_of_memory(error.__context__)
    )


def _parse(content: bytes, path: Path, wanted: Sequence[str]) -> Sheet:
    for signature, reason in _REFUSED.items():
        if content.startswith(signature):
            raise InputError(reason)
    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or b"\0" in content):
        return formats.read_parquet(content)
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return formats.read_archive(content, wanted)
    if content.startswith(b"\x93NUMPY"):
        return formats.read_array(content)
    if (text := decoded(content)) is None:
        raise InputError(
            "it is neither text in a known encoding nor Parquet, xlsx, npy or npz. "
            "Save it as CSV in UTF-8."
        )
    content = _unfenced(text.encode())
    del text  # A large file would be held twice.
    named_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}
    if named_json or re.match(rb'\s*(\[\s*)?\{\s*"', content):
        return formats.read_json(content)
    return read_delimited(content, wanted)


def _unfenced(content: bytes) -> bytes:
    """Text copied from a Markdown page, without the fence but with its line numbers."""
    if fence := re.match(rb"```\w*", content):
        return content[fence.end() :].rstrip().removesuffix(b"```")
    return content


def _chosen(path: Path, sheet: Sheet, wanted: Sequence[str]) -> Iterator[tuple[str, cells.Texts]]:
    if not sheet.has_header and len(sheet.names) == len(wanted) == 1:
        yield tidy(wanted[0]), sheet.columns[0]
    elif wanted:
        if not sheet.has_header and not set(wanted) <= set(sheet.names):
            raise InputError(
                f"{path} does not name its columns, so {wanted[0]!r} cannot be found. "
                "Add a header, or use an npz file with named arrays."
            )
        yield from (
            (tidy(name), sheet.columns[find_column(path, sheet.names, name)]) for name in wanted
        )
    else:
        yield from _all_columns(path, sheet)


def _all_columns(path: Path, sheet: Sheet) -> Iterator[tuple[str, cells.Texts]]:
    seen = set()
    for number, (name, column) in enumerate(zip(sheet.names, sheet.columns, strict=True), start=1):
        if name in seen:
            raise InputError(f"{path}: column {number} repeats the name {name!r}. Rename one.")
        if not is_unnamed(name):
            seen.add(name)
            yield name, column
        elif not _is_filler(column):
            yield f"column {number}", column


def _is_filler(column: cells.Texts) -> bool:
    """Whether a column with no name is empty, or only numbers the rows."""
    values = values_of(column)
    counted = pd.to_numeric(values, errors="coerce").to_numpy() - np.arange(len(values))
    return bool(values.isna().all() or (counted == 0).all() or (counted == 1).all())


def _missing_values(table: Table) -> Iterator[str]:
    """How many are missing is a statistic of the records, so the warning names only columns."""
    counts = table.frame.isna().sum()
    if (counts := counts[counts > 0]).size:
        shown, more = counts.iloc[:_COLUMNS_NAMED], " and more" * (counts.size > _COLUMNS_NAMED)
        listing = ", ".join(f"{count:,} in {name!r}" for name, count in shown.items())
        print_private(f"{table.path} has missing values: {listing}{more}.")
        yield f"{table.path.name} has missing values in {', '.join(map(repr, shown.index))}{more}."
