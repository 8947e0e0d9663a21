"""Finds records among the rows of an array, also where they were rounded on the way in."""

from collections.abc import Iterator
from itertools import combinations
from math import comb, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree

Matrix = Any
"""A NumPy array, or a sparse one in CSR form."""

# Rows are compared in this many random directions, among which a k-d tree is still quick.
_DIRECTIONS = 8
# Distances are in units of each stored column's largest value. float32 errs by 6e-8 of that.
_EXACT = 1e-6
# A rounded copy lies this near to its record, and 50 times nearer than the next record does.
_NEAR, _OF_THE_GAP = 0.05, 0.02
# With fewer columns that vary, rows often come that near by chance.
_LEAST_ROUNDED_WIDTH = 3
# A label, an id and a constant may be stored beside the features.
_MOST_EXTRA_COLUMNS = 3
_MOST_CHOICES = 64


class RowIndex:
    """The distinct rows of a matrix, ready for look-up."""

    def __init__(self, rows: Matrix) -> None:
        rows, width = _finite(rows), rows.shape[1]
        largest = abs(rows).max(axis=0)
        scale = np.ravel(largest.toarray() if sparse.issparse(largest) else largest)
        directions = np.eye(min(width, _DIRECTIONS))
        if width > _DIRECTIONS:
            normal = np.random.default_rng(0).standard_normal((width, _DIRECTIONS))
            directions = normal / np.sqrt(width)
        self._projection = directions / np.where(scale > 1e-100, scale, 1.0)[:, None]
        self._tree = KDTree(np.unique(self._projected(rows), axis=0))

    def __len__(self) -> int:
        return int(self._tree.n)

    def holds(self, records: Matrix) -> NDArray[np.bool_]:
        """For each record, whether a row equals it or is a rounded copy of it."""
        points = self._projected(_finite(records))
        distance = self._tree.query(points, distance_upper_bound=_NEAR)[0]
        exact: NDArray[np.bool_] = distance <= _EXACT
        varying = np.count_nonzero(np.ptp(points, axis=0))
        if varying < _LEAST_ROUNDED_WIDTH or np.isinf(distance[~exact]).all():
            return exact
        gap = KDTree(np.unique(points, axis=0)).query(points, k=2)[0][:, 1]
        near = exact | (np.isfinite(distance) & (distance <= _OF_THE_GAP * gap))
        # Where most copies are exact, the others are chance.
        return exact if 2 * exact.sum() > near.sum() else near

    def _projected(self, rows: Matrix) -> NDArray[np.float64]:
        return np.asarray(np.clip(rows @ self._projection, -1e100, 1e100))


def layouts(array: Matrix, width: int, *, loosely: bool) -> Iterator[Matrix]:
    """The ways in which an array of two or more axes may hold records of this width.

    `loosely` adds records that follow one another in a single row, or have other columns beside.
    """
    shape = array.shape
    flat = loosely and shape[0] == 1 and shape[-1] % width == 0
    if flat or any(prod(shape[axis:]) == width for axis in range(1, len(shape))):
        yield array.reshape(-1, width)
    if len(shape) > 2:
        return
    if shape[0] == width > 1:
        yield array.T
    if loosely and 0 < (extra := shape[1] - width) <= _MOST_EXTRA_COLUMNS:
        if comb(shape[1], width) <= _MOST_CHOICES:
            yield from (array[:, list(kept)] for kept in combinations(range(shape[1]), width))
        else:
            yield from (array[:, first : first + width] for first in range(extra + 1))


def _finite(rows: Matrix) -> Matrix:
    rows = rows.astype(np.float64)
    values = rows.data if sparse.issparse(rows) else rows
    values[~(np.abs(values) < 1e100)] = 0
    return rows
