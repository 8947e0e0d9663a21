"""Chooses the reader for a private file, and checks the unit."""

from dataclasses import replace
from pathlib import Path

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.rewriting import PrivateFile
from dpaudit.audit.data.tables import limits, read_table
from dpaudit.audit.data.tables.table import find_column
from dpaudit.audit.training.pipeline.formats import arrays, folders, texts
from dpaudit.audit.training.pipeline.records import PrivateRecords

_FEWEST = 8


def read_records(path: Path, unit: str | None, store: Path) -> PrivateRecords:
    """`store` is a place of the audit's own, where a folder is copied."""
    records = folders.read_folder(path, _read_file, store) if path.is_dir() else _read_file(path)
    if unit is not None:
        names = list(records.frame)
        records = replace(records, unit=names[find_column(path, names, unit)])
        if records.frame[records.unit].isna().any():
            raise InputError(f"Some rows of {path} have no {unit!r}. Give each row its person.")
    if len(records.units) < _FEWEST:
        what = "persons" if unit else "records"
        raise InputError(f"{path} has too few {what} to audit. Give at least {_FEWEST}.")
    return records


def _read_file(path: Path) -> PrivateRecords:
    suffix = path.suffix.lower()
    if path.stat().st_size > limits.BYTES:
        raise InputError(f"{path} has more than {limits.BYTES:,} bytes, which is the limit.")
    if suffix in arrays.SUFFIXES:
        return arrays.read_array_file(path)
    if suffix in texts.SUFFIXES and (records := texts.read_text_file(path)):
        return records
    table = read_table(path, blanks_expected=True)
    file = PrivateFile(table)
    return PrivateRecords(
        path, file.frame.reset_index(drop=True), file.content, None, table.warnings
    )
