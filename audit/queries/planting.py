"""The values that the audit gives a service. All are made up, so that a report may show them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.queries.averaging import Floats
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.queries.column import Column


@dataclass(frozen=True)
class Planting:
    """Each of the `rows` holds `low` or `high`. If `unbounded`, any finite value is allowed."""

    rows: int
    low: float
    high: float
    unbounded: bool = False

    @property
    def background(self) -> Floats:
        """Two distinct values keep it cheap to learn what the service makes of each."""
        coins = np.random.default_rng(0).permutation(self.rows) % 2
        return np.where(coins, self.high, self.low)

    def others(self) -> Iterator["Planting"]:
        """Further choices, for a service that takes only some range of numbers."""
        for sign in (1, -1) if self.unbounded else ():
            for power in (*range(10), -1, -2, -3):
                for digit in range(1, 10):
                    low, high = sorted(sign * n * 10.0**power for n in (digit, digit + 1))
                    yield Planting(self.rows, low, high, unbounded=True)


def planting(column: Column, bounds: tuple[float, float] | None = None) -> Planting:
    """The first choice for a column of this kind."""
    rows = len(column.codes)
    if bounds is None:
        high = 1.0 if column.numeric else float(column.levels[-1])
        return Planting(rows, 0.0, high, column.numeric)
    if not column.numeric:
        raise InputError("This column arrives as whole numbers from 0, so leave out --bounds.")
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"The bounds must be finite, the lower one first, but are {bounds}.")
    return Planting(rows, float(bounds[0]), float(bounds[1]))
