"""The user's secret column as a service receives it, and the made-up values that stand for it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.averaging import Floats, Rows
from dpaudit.audit.core.errors import InputError

_FEWEST_ROWS = 2


@dataclass(frozen=True, eq=False)
class SecretColumn:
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

    def public(self, *, knows_values: bool = False) -> list[str]:
        """What the audit takes to be public. Categories arrive numbered, which shows how many."""
        several = len(self.levels) > 2 and (knows_values or not self.numeric)
        return ["the number of records", *["which values occur"] * several]

    def ends(self, bounds: tuple[float, float] | None) -> Iterator[tuple[float, float]]:
        """Low and high values to plant. The user's own would show in the report.

        A number without bounds has further choices, for a service that takes only some range.
        """
        if bounds is not None:
            if not self.numeric:
                raise InputError(
                    "This column arrives as whole numbers from 0, so leave out --bounds."
                )
            if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
                raise InputError(
                    f"The bounds must be finite, the lower one first, but are {bounds}."
                )
            yield float(bounds[0]), float(bounds[1])
        elif not self.numeric:
            yield 0.0, float(self.levels[-1])
        else:
            yield 0.0, 1.0
            units = [10.0**power for power in (*range(10), -1, -2, -3)]
            positive = [(n * unit, (n + 1) * unit) for unit in units for n in range(1, 10)]
            yield from positive
            yield from ((-high, -low) for low, high in positive)

    def made_up(self, low: float, high: float) -> Floats:
        """As many rows. With two values only, it is cheap to learn what a service makes of each."""
        return np.where(np.random.default_rng(0).permutation(len(self.codes)) % 2, high, low)


def read_column(data: Any, name: str = "The column") -> SecretColumn:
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
        return SecretColumn([0.0, 1.0], np.arange(2.0), series.to_numpy(np.intp), False)
    if len(labels) == 1:
        raise InputError(f"{name} holds one value only, so there is nothing to recover.")
    if numbers and len(labels) > 2:
        return SecretColumn(labels, distinct, codes, True)
    return SecretColumn(labels, np.arange(float(len(labels))), codes, False)
