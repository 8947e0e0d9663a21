"""Noisy answers about a secret column, as a sparse linear system."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

# Tiny independent systems are solved together, since each call to a solver has a fixed cost.
_SMALLEST_BLOCK = 128


@dataclass(frozen=True, eq=False)
class Release:
    """Each answer is a sum of features of some rows' secret values, plus independent noise.

    Attributes:
        matrix: Zeros and ones. Column `row * d + f` stands for feature `f` of that row.
        features: The `d` features of each value: the value itself for sums, and one indicator
            per value for counts.
        answers: What was released.
        deviations: The standard deviation of each answer's noise, 0 for an exact answer.
        gaussian: Whether the noise is Gaussian. Otherwise it is Laplace.
    """

    matrix: Any
    features: Floats
    answers: Floats
    deviations: Floats
    gaussian: bool = False

    @classmethod
    def of_sums(
        cls,
        members: Any,
        values: ArrayLike,
        answers: ArrayLike,
        deviations: ArrayLike,
        gaussian: bool = False,
    ) -> Self:
        """Sums over the rows marked in `members` (answers by rows), each holding one of `values`.

        The values are rescaled to start at 0 with a mean step of 1, so two values become 0 and 1.
        """
        matrix = sparse.csr_array(members, dtype=np.float64)
        levels = np.asarray(values, dtype=np.float64)
        step = float(np.ptp(levels)) / (len(levels) - 1)
        shifted = np.asarray(answers, dtype=np.float64) - levels.min() * matrix.sum(axis=1)
        spread = np.broadcast_to(deviations, shifted.shape) / step
        features = ((levels - levels.min()) / step)[:, None]
        return cls(matrix, features, shifted / step, spread, gaussian)

    @classmethod
    def of_counts(
        cls,
        members: Any,
        counted: Flags,
        answers: ArrayLike,
        deviations: ArrayLike,
        gaussian: bool = False,
    ) -> Self:
        """Counts of the rows marked in `members` whose value is marked in `counted`."""
        matrix = sparse.csr_array(members, dtype=np.float64)
        counts, categories = np.asarray(answers, dtype=np.float64), counted.shape[1]
        spread = np.broadcast_to(deviations, counts.shape).astype(np.float64)
        if categories == 2:
            # A count of the first value is the size of the group less a count of the second.
            telling = counted[:, 0] != counted[:, 1]
            sums = np.where(counted[:, 1], counts, matrix.sum(axis=1) - counts)
            matrix = sparse.csr_array(matrix.multiply(telling[:, None]))
            matrix.eliminate_zeros()
            return cls(matrix, np.array([[0.0], [1.0]]), sums * telling, spread, gaussian)
        entries = matrix.tocoo()
        entry, category = np.nonzero(counted[entries.row])
        wide = sparse.csr_array(
            (np.ones(len(entry)), (entries.row[entry], entries.col[entry] * categories + category)),
            shape=(len(counts), matrix.shape[1] * categories),
        )
        return cls(wide, np.eye(categories), counts, spread, gaussian)

    @property
    def width(self) -> int:
        """The number of features of a row."""
        return int(self.features.shape[1])

    @property
    def rows(self) -> int:
        return int(self.matrix.shape[1]) // self.width

    def select(self, answers: Indices | Flags) -> Self:
        """Only these answers."""
        kept = np.arange(len(self.answers))[answers]
        return replace(
            self,
            matrix=self.matrix[kept],
            answers=self.answers[kept],
            deviations=self.deviations[kept],
        )

    def joined(self, other: "Release") -> Self:
        """These answers, then those of `other`, which has the same features."""
        return replace(
            self,
            matrix=sparse.vstack([self.matrix, other.matrix], format="csr"),
            answers=np.append(self.answers, other.answers),
            deviations=np.append(self.deviations, other.deviations),
        )

    def columns(self, rows: Indices) -> Indices:
        """The matrix's columns for these rows."""
        return (rows[:, None] * self.width + np.arange(self.width)).ravel()

    def cells(self, also: Flags | None = None) -> tuple[Indices, Indices]:
        """Groups of rows that no answer tells apart: one row of each, and each row's group.

        Rows that differ in `also` (rows by anything) are kept apart too.
        """
        keys = fingerprints(self.matrix).reshape(self.rows, self.width)
        keys = keys if also is None else np.column_stack([keys, also])
        _, first, cell = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return first, cell.ravel()


def membership(groups: Sequence[Indices], rows: int) -> Any:
    """A sparse matrix that marks the rows of each group."""
    starts = np.append(0, np.cumsum([len(group) for group in groups], dtype=np.intp))
    members = np.concatenate([np.empty(0, np.intp), *groups])
    return sparse.csr_array((np.ones(len(members)), members, starts), shape=(len(groups), rows))


def fingerprints(matrix: Any) -> Floats:
    """One number per column: equal for equal columns, and almost surely different otherwise."""
    return np.asarray(matrix.T @ np.random.default_rng(0).random(matrix.shape[0]))


def owners(matrix: Any, width: int) -> Any:
    """Which rows each answer touches, whatever the feature."""
    rows = matrix.shape[1] // width
    return sparse.csr_array(matrix @ sparse.kron(sparse.eye_array(rows), np.ones((width, 1))))


def independent_blocks(matrix: Any) -> Iterator[tuple[Indices, Indices]]:
    """The answers and the columns of systems that share nothing. Empty ones are left out."""
    answers = matrix.shape[0]
    if not matrix.nnz:
        return
    graph = sparse.block_array([[None, matrix], [sparse.csr_array(matrix.shape[::-1]), None]])
    _, component = connected_components(graph, directed=False)
    sizes = np.bincount(component)
    block, filled, blocks = np.full(len(sizes), -1), 0, 0
    for number in np.flatnonzero(sizes > 1):
        block[number], filled = blocks, filled + sizes[number]
        if filled >= _SMALLEST_BLOCK:
            filled, blocks = 0, blocks + 1
    nodes = np.flatnonzero(block[component] >= 0)
    nodes = nodes[np.argsort(block[component[nodes]], kind="stable")]
    for members in np.split(nodes, np.flatnonzero(np.diff(block[component[nodes]])) + 1):
        yield members[members < answers], members[members >= answers] - answers
