"""A table that was read, which can still say where in the file each value stood."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import cells
from dpaudit.audit.data.tables.sheet import loose, tidy

_NAMES_SHOWN = 25
_CHARACTERS_SHOWN = 40


@dataclass(frozen=True, eq=False)
class Table:
    """Typed columns. Missing values are kept as NaN, and `warnings` are fit for a report."""

    frame: pd.DataFrame
    path: Path
    row_number: Callable[[int], int]
    """Where in the file the record with this index stands."""
    warnings: tuple[str, ...] = ()

    def column(self, name: str) -> str:
        """The column that `name` means, whatever its letter case and spaces."""
        names = list(self.frame.columns)
        return str(names[find_column(self.path, names, name)])

    def numbers(self, name: str, *, allow_missing: bool = False) -> NDArray[np.float64]:
        """A column as floats. Flags such as yes and no count as 1 and 0."""
        series = self.frame[name := self.column(name)]
        if series.dtype.kind not in "biuf":
            series = self._from_text(name)
        values = np.array(series.to_numpy(dtype=np.float64, na_value=np.nan))
        if not allow_missing and (missing := np.flatnonzero(np.isnan(values))).size:
            more = f", and so are {missing.size - 1:,} more" if missing.size > 1 else ""
            raise InputError(
                f"{self.place(name, int(missing[0]))}: the value is missing or NaN{more}. "
                "Leaving such rows out could hide a leak, so fill them in or remove them yourself."
            )
        return values

    def flags(self, name: str) -> NDArray[np.bool_]:
        """A column of 1 and 0, TRUE and FALSE, or yes and no."""
        values = self.numbers(name)
        if (other := np.flatnonzero((values != 0) & (values != 1))).size:
            raise InputError(
                f"{self.place(self.column(name), int(other[0]))}: {values[other[0]]:g} is neither "
                "true nor false. Use 1 and 0, TRUE and FALSE, or yes and no."
            )
        return np.asarray(values == 1)

    def place(self, name: str, index: int) -> str:
        """File, row and column of a value, for a message."""
        return f"{self.path}, row {self.row_number(index)}, column {name!r}"

    def _from_text(self, name: str) -> pd.Series:
        series = self.frame[name]
        texts = pa.array(series.astype(str).where(series.notna(), ""), pa.large_string())
        errors = []
        for convert in (cells.as_flags, lambda texts: cells.as_numbers(texts, None)):
            try:
                return convert(texts)
            except cells.CellError as error:
                errors.append(error)
        # The reading that got furthest is the one that was meant.
        meant = max(reversed(errors), key=lambda error: error.index)
        raise InputError(complaint(self.place(name, meant.index), texts, meant))


def complaint(place: str, texts: cells.Texts, error: cells.CellError) -> str:
    """What is wrong with one cell."""
    return f"{place}: {texts[error.index].as_py()[:_CHARACTERS_SHOWN]!r} {error.problem}."


def find_column(path: Path, names: Sequence[str], name: str) -> int:
    """The position of the one column that `name` means."""
    for spelling in (tidy, loose):
        found = [n for n, one in enumerate(names) if spelling(one) == spelling(name)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{path}: columns {found[0] + 1} and {found[1] + 1} could both be {name!r}. "
                "Rename one."
            )
    close = difflib.get_close_matches(name, names, n=1)
    listing = ", ".join(repr(one[:_CHARACTERS_SHOWN]) for one in names[:_NAMES_SHOWN])
    raise InputError(
        f"{path} has no column {name!r}. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Its columns are: {listing}{' and more' if len(names) > _NAMES_SHOWN else ''}."
    )
