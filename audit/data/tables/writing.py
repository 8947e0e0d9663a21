"""Writes a table so that a spreadsheet shows its text as text."""

from pathlib import Path
from typing import Any

import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.storage import write_atomically

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Save as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufmM":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_as_text))
    safe.columns = list(map(_as_text, frame.columns))
    # With this line ending, a cell that holds either of its characters is quoted.
    text = safe.to_csv(index=False, lineterminator="\r\n")
    try:
        # Excel takes a file without the mark for Windows-1252.
        write_atomically(
            Path(path), text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")
        )
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another place."
        ) from error


def _as_text(value: Any) -> Any:
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
