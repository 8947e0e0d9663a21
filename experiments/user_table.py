"""The user's table, in the forms that studies need.

A study measures methods, so it treats whatever it reads from the table to set them up (ranges,
categories, scales) as public. Its output is no private release.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit import InputError
from dpaudit.audit.core import provenance
from dpaudit.audit.data.tables import Table, read_table

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]

FEWEST_ROWS = 100
_MOST_CLASSES = 50
_MOST_INDICATORS = 20


@dataclass(frozen=True)
class UserTable:
    """The table, and the parts that its columns play. `columns` are those that play no other."""

    source: Table
    columns: list[str]
    label: str | None
    group: str | None
    secret: str | None
    bounds: tuple[float, float] | None

    @classmethod
    def read(
        cls,
        path: Path,
        *,
        columns: Sequence[str] = (),
        label: str | None = None,
        group: str | None = None,
        secret: str | None = None,
        bounds: tuple[float, float] | None = None,
    ) -> Self:
        named = [name for name in (label, group, secret) if name is not None]
        source = read_table(path, [*columns, *named] if columns else None)
        for warning in source.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        if len(source.frame) < FEWEST_ROWS:
            raise InputError(
                f"{path} has {len(source.frame)} rows. A study needs at least {FEWEST_ROWS}."
            )
        label, group, secret = (
            None if name is None else source.column(name) for name in (label, group, secret)
        )
        if not (rest := [name for name in source.frame if name not in (label, secret)]):
            raise InputError(f"{label or secret!r} is the only column. Give some to learn it from.")
        return cls(source, rest, label, group, secret, bounds)

    @property
    def frame(self) -> pd.DataFrame:
        return self.source.frame

    def describe(self) -> dict[str, Any]:
        """For the manifest."""
        return {
            "file": self.source.path.name,
            "sha256": provenance.data_hash(self.frame),
            "rows": len(self.frame),
            "columns": self.columns,
            "label": self.label,
            "group": self.group,
            "secret": self.secret,
        }

    def classes(self, name: str | None) -> Codes:
        """A column that is to be guessed, as 0, 1, 2 and so on."""
        assert name is not None
        codes, values = pd.factorize(self.frame[name])
        if (missing := np.flatnonzero(codes < 0)).size:
            raise InputError(
                f"{self.source.place(name, int(missing[0]))}: the value is missing. "
                "Fill in or remove such rows."
            )
        if not 2 <= len(values) <= _MOST_CLASSES:
            raise InputError(
                f"{name!r} has {len(values):,} distinct values. Choose a column with 2 to "
                f"{_MOST_CLASSES}."
            )
        return np.asarray(codes, dtype=np.intp)

    def features(self) -> Floats:
        """Standardised numbers, and a 0/1 feature for each category. Gaps become the mean."""
        blocks = []
        for name in self.columns:
            if _is_numeric(column := self.frame[name]):
                numbers = _finite(column)
                blocks.append(((numbers - numbers.mean()) / numbers.std()).fillna(0))
            else:
                blocks.append(pd.get_dummies(categories(column, _MOST_INDICATORS)))
        return np.column_stack(blocks).astype(np.float64)


def categories(column: pd.Series, most: int) -> pd.Series:
    """Text with at most `most` values, and one more for gaps.

    Numbers with more values are cut at quantiles. Of other values, the rarest are merged.
    """
    known = column.notna()
    if column.nunique() <= most:
        names = column.astype(str)
    elif _is_numeric(column):
        numbers = _finite(column)
        edges = np.unique(numbers.quantile(np.arange(1, most) / most))
        ranges = [f"up to {edge:g}" for edge in edges] + [f"above {edges[-1]:g}"]
        known = numbers.notna()
        names = pd.Series(np.array(ranges)[np.searchsorted(edges, numbers)], index=column.index)
    else:
        names = column.astype(str)
        common = names[known].value_counts().index[: most - 1]
        names = names.where(names.isin(common), "(other values)")
    return names.where(known, "(missing)")


def _is_numeric(column: pd.Series) -> bool:
    return bool(column.dtype.kind in "biuf")


def _finite(column: pd.Series) -> pd.Series:
    numbers = column.astype(np.float64)
    return numbers.where(np.isfinite(numbers))
