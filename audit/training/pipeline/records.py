"""The private file as a table of records, which can be written back with other values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.rewriting import PrivateFile
from dpaudit.audit.data.tables import read_table

_FEWEST = 8


@dataclass(frozen=True, eq=False)
class PrivateRecords:
    """A unit is what the claim protects: one row, or all rows of one person."""

    path: Path
    frame: pd.DataFrame
    content: Callable[[pd.DataFrame], Any]
    """What the file holds when it has these rows."""
    unit: str | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path, unit: str | None) -> Self:
        table = read_table(path, blanks_expected=True)
        file, column = PrivateFile(table), unit and table.column(unit)
        frame = file.frame.reset_index(drop=True)
        records = cls(file.path, frame, file.content, column, table.warnings)
        if column and frame[column].isna().any():
            raise InputError(f"Some rows of {path} have no {column!r}. Give each row its person.")
        if len(records.units) < _FEWEST:
            raise InputError(f"{path} has too few records to audit. Give at least {_FEWEST}.")
        return records

    @cached_property
    def units(self) -> Any:
        """The rows of each, in the order of their first rows."""
        if self.unit is None:
            return np.arange(len(self.frame))[:, None]
        return list(self.frame.groupby(self.unit, sort=False).indices.values())

    def rows_of(self, units: Any) -> Any:
        return np.concatenate([self.units[unit] for unit in units])

    def holds(self, word: str) -> bool:
        """Whether a record's text has this in it, so that a report may not."""
        texts = self.frame.select_dtypes(exclude=["number", "bool"]).astype(str)
        return any(column.str.contains(word, regex=False).any() for _, column in texts.items())
