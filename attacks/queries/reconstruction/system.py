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
    """Answers about a secret column, each with independent noise.

    Make one with `of_sums` or `of_counts`. Its other members serve the stages, and may change.

    Attributes:
        matrix: Zeros and ones. Column `row * d + f` stands for feature `f` of that row.
        features: The `d` features of each value: the value itself for sums, and one indicator
            per value for counts. An answer is a sum of features.
    """

    matrix: Any
    features: Floats
    answers: Floats
    noise_sd: Floats
    gaussian: bool = False

    @classmethod
    def of_sums(
        cls,
        members: Any,
        values: ArrayLike,
        answers: ArrayLike,
        noise_sd: ArrayLike,
        *,
        gaussian: bool = False,
    ) -> Self:
        """Noisy sums of the secret over sets of rows.

        Args:
            members: A dense or sparse matrix of answers by rows, with 1 where a sum covers a row.
            values: The numbers that a row may hold. Priors and results have a column for each.
            answers: What was released. NaN stands for a refusal.
            noise_sd: The standard deviation of the noise, for all answers or for each; 0 if they
                are exact. Laplace noise of scale b has b√2.
            gaussian: Whether the noise is Gaussian. Otherwise it is Laplace.
        """
        matrix, sums, spread = _checked(members, answers, noise_sd)
        levels = np.asarray(values, dtype=np.float64)
        if levels.ndim != 1 or not np.isfinite(levels).all() or len(np.unique(levels)) < 2:
            raise ValueError(f"values must be at least two finite numbers, but is {values!r}.")
        # The stages' tolerances are in steps between values, counted from the lowest.
        step = float(np.ptp(levels)) / (len(levels) - 1)
        shifted = sums - levels.min() * matrix.sum(axis=1)
        features = ((levels - levels.min()) / step)[:, None]
        return cls(matrix, features, shifted / step, spread / step, gaussian)._answered()

    @classmethod
    def of_counts(
        cls,
        members: Any,
        counted: ArrayLike,
        answers: ArrayLike,
        noise_sd: ArrayLike,
        *,
        gaussian: bool = False,
    ) -> Self:
        """Noisy counts of the rows that hold certain values. The rest is as for `of_sums`.

        Args:
            counted: A matrix of answers by values, True where an answer counts that value.
        """
        matrix, counts, spread = _checked(members, answers, noise_sd)
        counted = np.asarray(counted, dtype=bool)
        if counted.ndim != 2 or len(counted) != len(counts) or counted.shape[1] < 2:
            raise ValueError(
                f"counted needs a row for each of {len(counts):,} answers and a column for each "
                f"value, but has shape {counted.shape}."
            )
        categories = counted.shape[1]
        if categories == 2:
            # A count of the first value is the size of the group less a count of the second.
            telling = counted[:, 0] != counted[:, 1]
            sums = np.where(counted[:, 1], counts, matrix.sum(axis=1) - counts)
            matrix = sparse.csr_array(matrix.multiply(telling[:, None]))
            matrix.eliminate_zeros()
            return cls(
                matrix, np.array([[0.0], [1.0]]), sums * telling, spread, gaussian
            )._answered()
        entries = matrix.tocoo()
        entry, category = np.nonzero(counted[entries.row])
        wide = sparse.csr_array(
            (np.ones(len(entry)), (entries.row[entry], entries.col[entry] * categories + category)),
            shape=(len(counts), matrix.shape[1] * categories),
        )
        return cls(wide, np.eye(categories), counts, spread, gaussian)._answered()

    @property
    def width(self) -> int:
        """The number of features of a row."""
        return int(self.features.shape[1])

    @property
    def rows(self) -> int:
        return int(self.matrix.shape[1]) // self.width

    def select(self, answers: Flags) -> Self:
        """Only these answers."""
        if answers.all():
            return self
        kept = np.flatnonzero(answers)
        return replace(
            self,
            matrix=self.matrix[kept],
            answers=self.answers[kept],
            noise_sd=self.noise_sd[kept],
        )

    def joined(self, other: "Release") -> Self:
        """These answers, then those of `other`, which has the same features."""
        return replace(
            self,
            matrix=sparse.vstack([self.matrix, other.matrix], format="csr"),
            answers=np.append(self.answers, other.answers),
            noise_sd=np.append(self.noise_sd, other.noise_sd),
        )

    def matrix_of(self, rows: Indices) -> Any:
        """The matrix's columns for these rows, which are distinct and in order."""
        return self.matrix if len(rows) == self.rows else self.matrix[:, _columns(rows, self.width)]

    def blocks(self) -> Iterator[tuple[Indices, Self]]:
        """Sets of rows that share no answer, each with the release about those rows alone."""
        for own, rows, matrix in independent_blocks(self.matrix, self.width):
            answers, noise_sd = self.answers[own], self.noise_sd[own]
            yield rows, replace(self, matrix=matrix, answers=answers, noise_sd=noise_sd)

    def cells(self, also: Flags | None = None) -> tuple[Indices, Indices]:
        """Groups of rows that no answer tells apart: the first row of each, and each row's group.

        Rows that differ in `also` (rows by anything) are kept apart too.
        """
        keys = fingerprints(self.matrix).reshape(self.rows, self.width)
        keys = keys if also is None else np.column_stack([keys, also])
        _, first, cell = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return np.sort(first), first.argsort().argsort()[cell.ravel()]

    def checked_prior(self, prior: ArrayLike) -> Floats:
        """Weights of each row's values, scaled to add up to 1."""
        weights, shape = np.asarray(prior, dtype=np.float64), (self.rows, len(self.features))
        if weights.shape != shape:
            raise ValueError(
                f"This release needs a matrix of {shape[0]:,} rows by {shape[1]} values, but was "
                f"given shape {weights.shape}."
            )
        totals = weights.sum(axis=1, keepdims=True)
        if not (np.isfinite(totals).all() and (weights >= 0).all() and totals.all()):
            raise ValueError("Each row needs finite weights of at least 0, and one above 0.")
        return np.asarray(weights / totals)

    def _answered(self) -> Self:
        """A refusal keeps its number, and covers no row."""
        if not (refused := np.isnan(self.answers)).any():
            return self
        matrix = sparse.csr_array(self.matrix.multiply(~refused[:, None]))
        matrix.eliminate_zeros()
        return replace(self, matrix=matrix, answers=np.where(refused, 0.0, self.answers))


def _checked(members: Any, answers: ArrayLike, noise_sd: ArrayLike) -> tuple[Any, Floats, Floats]:
    matrix = sparse.csr_array(members, dtype=np.float64)
    given, spread = (np.asarray(part, dtype=np.float64) for part in (answers, noise_sd))
    if not np.all(matrix.data == 1):
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.eliminate_zeros()
    if matrix.ndim != 2 or not np.all(matrix.data == 1):
        raise ValueError("members must be a matrix of answers by rows, with only 0 and 1 in it.")
    if given.shape != matrix.shape[:1] or spread.shape not in ((), given.shape):
        raise ValueError(
            f"members describes {matrix.shape[0]:,} answers, but answers has shape {given.shape} "
            f"and noise_sd {spread.shape}."
        )
    if np.isinf(given).any() or not np.all(np.isfinite(spread) & (spread >= 0)):
        raise ValueError("No answer may be infinite, and noise_sd must be finite and at least 0.")
    return matrix, given, np.broadcast_to(spread, given.shape)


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
    if width == 1:
        return matrix
    rows = matrix.shape[1] // width
    return sparse.csr_array(matrix @ sparse.kron(sparse.eye_array(rows), np.ones((width, 1))))


def independent_blocks(matrix: Any, width: int = 1) -> Iterator[tuple[Indices, Indices, Any]]:
    """Systems that share nothing: their answers, their rows of `width` columns, and their matrix.

    Empty ones are left out.
    """
    if not matrix.nnz:
        return
    answers, touched = matrix.shape[0], owners(matrix, width)
    nodes = sum(touched.shape)
    starts = np.pad(touched.indptr, (0, nodes - answers), mode="edge")
    graph = sparse.csr_array((touched.data, touched.indices + answers, starts), (nodes, nodes))
    _, component = connected_components(graph, directed=False)
    sizes = np.bincount(component)
    block, filled, blocks = np.full(len(sizes), -1), 0, 0
    for number in np.flatnonzero(sizes > 1):
        block[number], filled = blocks, filled + sizes[number]
        if filled >= _SMALLEST_BLOCK:
            filled, blocks = 0, blocks + 1
    order = np.flatnonzero(block[component] >= 0)
    order = order[np.argsort(block[component[order]], kind="stable")]
    place = np.empty(matrix.shape[1], dtype=matrix.indices.dtype)
    for members in np.split(order, np.flatnonzero(np.diff(block[component[order]])) + 1):
        own, rows = members[members < answers], members[members >= answers] - answers
        # Indexing by columns would cost each block the width of the whole matrix.
        columns, part = _columns(rows, width), matrix[own]
        place[columns] = np.arange(len(columns))
        shape = len(own), len(columns)
        yield own, rows, sparse.csr_array((part.data, place[part.indices], part.indptr), shape)


def _columns(rows: Indices, width: int) -> Indices:
    return (rows[:, None] * width + np.arange(width)).ravel()
