"""The user's secret column, as the numbers that a service receives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.averaging import Floats, Rows
from dpaudit.audit.core.errors import InputError

_FEWEST_ROWS = 2


@dataclass(frozen=True, eq=False)
class Column:
    """`labels` are the distinct values in order, `codes` index them, and the service gets `levels`.

    Two values become 0 and 1. Other numbers stay as they are, and other text is numbered from 0.
    """

    labels: list[Any]
    levels: Floats
    codes: Rows
    numeric: bool
    """Whether a row could hold values that no row does."""

    @property
    def values(self) -> Floats:
        return self.levels[self.codes]


def read_column(data: Any, name: str = "The column") -> Column:
    """One value per row, none of them missing."""
    if np.ndim(data) != 1 or len(data) < _FEWEST_ROWS:
        raise InputError(
            f"{name} must hold one value for each of at least {_FEWEST_ROWS} rows, but its shape "
            f"is {np.shape(data)}."
        )
    series = pd.Series(np.asarray(data)).infer_objects()
    numbers = series.dtype.kind in "biuf"
    unusable = ~np.isfinite(series.to_numpy(float)) if numbers else series.isna().to_numpy()
    if unusable.any():
        raise InputError(
            f"{name} has {unusable.sum():,} missing or infinite values, the first in row "
            f"{np.argmax(unusable)} (counted from 0). Fill them in or remove those rows."
        )
    distinct, codes = np.unique(series.to_numpy(float if numbers else str), return_inverse=True)
    labels = distinct.tolist()
    if numbers and set(labels) <= {0, 1}:
        return Column([0.0, 1.0], np.arange(2.0), series.to_numpy(np.intp), False)
    if len(labels) == 1:
        raise InputError(f"{name} holds one value only, so there is nothing to recover.")
    if numbers and len(labels) > 2:
        return Column(labels, distinct, codes, True)
    return Column(labels, np.arange(float(len(labels))), codes, False)
