"""Tables as arrays on one scale, so that rows of mixed types can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.columns import UNKNOWN, ColumnReader, Floats, describe

Cells = NDArray[np.intp]
Positions = NDArray[np.float32]

MOST_CELLS = 64
"""Of one column. The last two hold what is missing, and the categories too rare for their own."""
MISSING_CELL, OTHER_CELL = MOST_CELLS - 1, MOST_CELLS - 2
MISSING_POSITION = -4.0
FEW_VALUES = 20

_BINS = 10
_KNOTS = 257


@dataclass(frozen=True, eq=False)
class Coded:
    """One table. Each array has a row for each column."""

    values: Floats
    """As `ColumnReader.read` gives them."""
    positions: Positions
    """Numbers lie from 0 to 1. Different categories, and a missing value, lie over 1 apart."""
    cells: Cells
    """Categories and bins, below `MOST_CELLS`."""

    def __len__(self) -> int:
        return int(self.values.shape[1])

    def take(self, rows: NDArray[np.intp] | slice) -> "Coded":
        return Coded(self.values[:, rows], self.positions[:, rows], self.cells[:, rows])

    def only(self, columns: list[int]) -> "Coded":
        return Coded(self.values[columns], self.positions[columns], self.cells[columns])


@dataclass(frozen=True, eq=False)
class Coding:
    """A scale for each column. Fit it on members and controls together, so it favours neither."""

    columns: tuple[ColumnReader, ...]
    knots: tuple[tuple[Floats, Floats], ...]
    edges: tuple[Floats, ...]
    discrete: tuple[bool, ...]
    """Whether the column holds categories or just a few numbers."""

    @classmethod
    def fit(cls, population: pd.DataFrame) -> "Coding":
        columns = tuple(describe(name, series) for name, series in population.items())
        seen = [np.sort(column.read(population[column.name])) for column in columns]
        seen = [values[~np.isnan(values)] for values in seen]
        few = [len(np.unique(values)) <= FEW_VALUES for values in seen]
        return cls(
            columns,
            tuple(map(_knots, seen)),
            tuple(map(_edges, seen, few)),
            tuple(is_few or not c.ordered for c, is_few in zip(columns, few, strict=True)),
        )

    def only(self, columns: list[int]) -> "Coding":
        parts = self.columns, self.knots, self.edges, self.discrete
        return Coding(*(tuple(part[at] for at in columns) for part in parts))  # type: ignore[arg-type]

    def __call__(self, table: pd.DataFrame) -> Coded:
        values = np.array([column.read(table[column.name]) for column in self.columns])
        positions, cells = np.empty(values.shape, np.float32), np.empty(values.shape, np.intp)
        for at, column in enumerate(self.columns):
            missing, row = np.isnan(values[at]), np.nan_to_num(values[at])
            if column.ordered:
                positions[at] = np.interp(row, *self.knots[at])
                cells[at] = np.searchsorted(self.edges[at], row)
            else:
                positions[at] = 2 * row
                cells[at] = np.where(row == UNKNOWN, OTHER_CELL, np.minimum(row, OTHER_CELL))
            positions[at, missing], cells[at, missing] = MISSING_POSITION, MISSING_CELL
        return Coded(values, positions, cells)


def joined(tables: Sequence[Coded]) -> Coded:
    """The tables, one below another."""
    return Coded(
        np.hstack([table.values for table in tables]),
        np.hstack([table.positions for table in tables]),
        np.hstack([table.cells for table in tables]),
    )


def row_keys(values: NDArray[np.generic]) -> NDArray[np.uint64]:
    """A 64-bit hash of each record, equal for equal records."""
    keys = np.zeros(values.shape[1], dtype=np.uint64)
    for column in values:
        keys = pd.util.hash_array(keys ^ pd.util.hash_array(column))
    return keys


def occurrences(keys: NDArray[np.uint64], among: NDArray[np.uint64]) -> NDArray[np.intp]:
    """How often each key occurs among the others."""
    places, _ = pd.factorize(np.concatenate([keys, among]))
    return np.asarray(np.bincount(places[len(keys) :], minlength=len(places))[places[: len(keys)]])


def _knots(ordered: Floats) -> tuple[Floats, Floats]:
    """Half rank and half distance: rank alone hides outliers, and distance alone all the rest."""
    if not len(ordered) or ordered[0] == ordered[-1]:
        centre = ordered[0] if len(ordered) else 0.0
        return centre + np.array([-1.0, 1.0]) * max(abs(centre), 1), np.array([0.0, 1.0])
    values = np.unique(ordered[np.linspace(0, len(ordered) - 1, _KNOTS).astype(np.intp)])
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    halves = [(scale - scale[0]) / (scale[-1] - scale[0]) / 2 for scale in (ranks, values)]
    return values, halves[0] + halves[1]


def _edges(ordered: Floats, few: bool) -> Floats:
    """Cuts midway between real values, so that rounding moves no value into another bin."""
    distinct = np.unique(ordered)
    middles = distinct[:-1] / 2 + distinct[1:] / 2
    if few:
        return middles
    quantiles = ordered[np.arange(1, _BINS) * len(ordered) // _BINS]
    return np.unique(middles[np.minimum(np.searchsorted(middles, quantiles), len(middles) - 1)])
