"""The private file as a table of records, which can be written back with other values.

What is too rich for a cell, such as an image or a list of tokens, stands in the table as the number
of the record that has it. A number outside that range asks for an outlier.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class PrivateRecords:
    """A unit is what the claim protects: one row, or all rows of one person."""

    path: Path
    frame: pd.DataFrame
    write: Callable[[pd.DataFrame], Any]
    """What the file holds when it has these rows."""
    unit: str | None = None
    warnings: tuple[str, ...] = ()
    texts: frozenset[str] = frozenset()
    """Columns that are known to be free text."""
    fixed: frozenset[str] = frozenset()
    """Columns that only say where a record is kept."""

    def content(self, table: pd.DataFrame | None) -> Any:
        """For the user's own records if there is no table."""
        if table is None and self.path.is_file():
            return self.path.read_bytes()
        return self.write(self.frame if table is None else table)

    @cached_property
    def units(self) -> Any:
        """The rows of each, in the order of their first rows."""
        if self.unit is None:
            return np.arange(len(self.frame))[:, None]
        return list(self.frame.groupby(self.unit, sort=False).indices.values())

    @cached_property
    def largest(self) -> int:
        """The unit with the most rows."""
        return int(np.argmax(list(map(len, self.units))))

    def places_of_the_largest(self) -> set[int]:
        """Among the persons, in the order of the file and in that of their names."""
        groups = self.frame.groupby(self.unit).ngroup()
        return {self.largest, int(groups.iloc[self.units[self.largest][0]])}

    @cached_property
    def first_half(self) -> Any:
        """A mask of the rows of the first half of the units."""
        return np.isin(np.arange(len(self.frame)), self.rows_of(range(len(self.units) // 2)))

    def rows_of(self, units: Any) -> Any:
        return np.concatenate([self.units[unit] for unit in units])

    def holds(self, word: str) -> bool:
        """Whether a record's text has this in it, so that a report may not."""
        return any(column.str.contains(word, regex=False).any() for column in self._text_columns)

    def has_cell(self, text: str) -> bool:
        return any((column == text).any() for column in self._text_columns)

    @cached_property
    def _text_columns(self) -> list[pd.Series]:
        texts = self.frame.select_dtypes(exclude=["number", "bool"]).astype(str)
        return [column.drop_duplicates() for _, column in texts.items()]


def numbered(count: int) -> Any:
    """The column for rich values. Whole numbers would pass for an index."""
    return np.arange(count, dtype=np.float64)


def sources(column: pd.Series, count: int) -> tuple[Any, Any]:
    """The record that each number names, and for an outlier how many times as far out it lies."""
    numbers = column.to_numpy(np.float64)
    outlying = (numbers < 0) | (numbers >= count)
    # Outliers share a few numbers, so their sizes pick their records.
    own = np.where(outlying, np.abs(numbers) // max(count - 1, 1), numbers)
    return own.astype(int) % count, np.where(outlying, numbers / count, 0.0)
