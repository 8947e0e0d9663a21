"""Fits outputs that are sums of several draws, and the combinations that undo such sums."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.distributions import Distribution
from dpaudit.audit.trace.laws import Affine
from dpaudit.audit.trace.lines import bases, grids
from dpaudit.audit.trace.outputs import rounding
from dpaudit.audit.trace.samples import TableRuns
from dpaudit.theory.checks import Floats

SPARE_RUNS = 24
"""Beyond one for each draw. They are the check, since a wrong sum would not fit them."""

# Of the levels: usual ones, and those at which noise that is nearly always 0 shows.
_WIDTHS = (2.0, 7.0, 22.0, 50.0)
_FEWEST_SPARE = 10
_RANK = 1e-4


class Sum(NamedTuple):
    """An output within `error` of offset + weights × draws, from `bottom` to `top`."""

    weights: Floats
    offset: float
    error: float
    bottom: float
    top: float
    clamped: bool


class Sums:
    """The outputs on one table that are such sums."""

    def __init__(self, runs: TableRuns, columns: Sequence[int], more: int) -> None:
        for number in range(more):
            width = _WIDTHS[number % len(_WIDTHS)]
            runs.run(runs.target.rng.uniform(-width, width, runs.size))
        self.runs = runs
        self.fitted: dict[int, Sum] = {}
        self.bases: list[Distribution] = []
        options = [bases(one) or (known.LAPLACE,) for one in runs.distributions]
        self._draws = np.flatnonzero((runs.kinds >= 0) & ~runs.unstable)
        levels, outputs = runs.levels_of(self._draws), runs.outputs()[:, columns]
        for turn in range(max(map(len, options), default=1)):
            chosen = [options[kind][turn % len(options[kind])] for kind in runs.kinds[self._draws]]
            values = np.array([b.value(own) for b, own in zip(chosen, levels.T, strict=True)]).T
            # Farther out, a uniform has too few bits to be what the basis says.
            near = (np.abs(levels) < 23) | (turn == 0)
            values, usable = values.reshape(len(levels), -1), near.all(axis=1)
            found = _regressed(values[usable], outputs[usable], turn > 0)
            fitted = {
                column: one
                for column, one, output in zip(columns, found, outputs.T, strict=True)
                if one and _foretells(one, values[~usable], output[~usable], near[~usable])
            }
            if len(fitted) > len(self.fitted):
                self.fitted, self.bases = fitted, chosen

    def law(self, one: Sum) -> Affine | None:
        """None unless the sum has a distribution that is known."""
        used = np.flatnonzero(one.weights)
        weights, kinds = one.weights[used], {self.bases[draw] for draw in used}
        merged = (
            _merged(kinds.pop() if kinds else known.LAPLACE, weights) if len(kinds) < 2 else None
        )
        if merged is None:
            return None
        low, high = one.offset - one.error, one.offset + one.error
        return Affine(
            *merged, low, high, 0.0, one.bottom, one.top, tuple(self._draws[used].tolist())
        )

    def combined(self, columns: list[int], factors: Floats) -> Sum:
        """The sum of these unclamped outputs, each times its factor."""
        parts = [self.fitted[column] for column in columns]
        matrix = np.array([part.weights for part in parts])
        weights = factors @ matrix
        slight = np.abs(weights) < _RANK * (np.abs(factors) @ np.abs(matrix))
        error = np.abs(factors) @ [part.error for part in parts] + np.abs(weights[slight]).sum() * 4
        offset = float(factors @ [part.offset for part in parts])
        return Sum(np.where(slight, 0.0, weights), offset, float(error), -np.inf, np.inf, False)


def _regressed(values: Floats, outputs: Floats, from_uniform: bool) -> Iterator[Sum | None]:
    tolerances = grids(outputs) + 8 * rounding(outputs)
    for column, tolerance in zip(outputs.T, tolerances, strict=True):
        yield None if np.isnan(column).any() else _sum(values, column, tolerance, from_uniform)


def _sum(values: Floats, output: Floats, tolerance: float, from_uniform: bool) -> Sum | None:
    bottom, top = output.min(), output.max()
    spread = values.std(axis=0)
    slack = (1e-5 if from_uniform else 1e-9) * (top - bottom)
    for inside in (np.ones(len(output), dtype=bool), (bottom < output) & (output < top)):
        used = spread > 0
        if inside.sum() < used.sum() + _FEWEST_SPARE:
            return None
        for _ in range(2):  # The second fit leaves out the draws that do nothing.
            design = np.column_stack([values[:, used], np.ones(len(output))])
            solution = np.linalg.lstsq(design[inside], output[inside], rcond=None)[0]
            misfit = np.abs(np.clip(design @ solution, bottom, top) - output).max()
            weights = np.zeros(len(used))
            weights[used] = solution[:-1]
            # Whole noise on whole numbers is exact, though it looks rounded.
            error = slack if misfit <= slack else tolerance + slack
            used = np.abs(weights) * spread > error / 2
        if misfit <= slack or (misfit <= 0.8 * tolerance + slack and top - bottom > 10 * tolerance):
            return Sum(weights, float(solution[-1]), error, bottom, top, not inside.all())
    return None


def _foretells(one: Sum, values: Floats, output: Floats, near: Any) -> bool:
    """In the runs that were left out of its fit for a draw that it does not use."""
    runs = near[:, one.weights != 0].all(axis=1)
    both = np.array([values[runs] @ one.weights + one.offset, output[runs]])
    foretold, seen = both.clip(one.bottom, one.top) if one.clamped else both
    return bool((np.abs(foretold - seen) <= 2 * one.error).all())


def _merged(distribution: Distribution, weights: Floats) -> tuple[Distribution, float] | None:
    if len(weights) < 2:
        return distribution, float(weights.sum())
    if distribution is known.GAUSSIAN:
        return distribution, float(np.linalg.norm(weights))
    if len(weights) > 2 or abs(weights.sum()) > _RANK * abs(weights[0]):
        return None
    scale = float(np.abs(weights).mean())
    if distribution is known.GUMBEL:
        return known.LOGISTIC, scale
    both = known.two_sided(known.EXPONENTIAL if distribution is known.LOG_UNIFORM else distribution)
    return (both, scale) if both else None


def combinations(first: Sums, second: Sums) -> Iterator[tuple[list[int], Floats]]:
    """Sums of outputs that may show more than any one: without noise, or with one draw's alone."""
    columns = [
        column
        for column, one in first.fitted.items()
        if column in second.fitted and not (one.clamped or second.fitted[column].clamped)
        if one.weights.any()
    ]
    if len(columns) < 2:
        return
    matrix: Any = np.array([first.fitted[column].weights for column in columns])
    move = np.array([second.fitted[c].offset - first.fitted[c].offset for c in columns])
    if np.count_nonzero(matrix, axis=0).max() < 2:
        return
    move[np.abs(move) <= [2 * first.fitted[column].error for column in columns]] = 0
    sizes = np.linalg.norm(matrix, axis=1)
    matrix, move = matrix[:, matrix.any(axis=0)] / sizes[:, None], move / sizes
    inverse = np.linalg.pinv(matrix, rcond=_RANK)
    unexplained = move - matrix @ (inverse @ move)
    if np.linalg.norm(unexplained) > 1e3 * _RANK * np.linalg.norm(move):
        yield columns, unexplained / sizes
    yield columns, inverse.T @ (inverse @ move) / sizes
    if np.allclose(inverse @ matrix, np.eye(matrix.shape[1]), atol=10 * _RANK):
        yield from ((columns, row / sizes) for row in inverse)
