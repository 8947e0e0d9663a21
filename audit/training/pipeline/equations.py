"""Solves `noises = weights @ draws`, where each column is one coordinate of one run.

A mix is believed only if it fits more equations than it has weights, to within rounding. A small
model gives few equations, so the forms that have few weights are tried first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
from scipy import sparse

from dpaudit.audit.training.pipeline.recording.log import Rows

# Single precision leaves less than the first. A form with few weights must do far better than a
# free fit, or it would pass for a mix whose small weights it lacks.
_MISFIT, _CLOSE = 2e-4, 1e-5
_SPARE_EQUATIONS = 2
_ORDERS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 128)
# A tree's noise has one draw for each level, and a difference of two has twice as many.
_FEW_DRAWS, _MOST_DRAWS = 40, 6000


@dataclass(frozen=True, eq=False)
class MixEquations:
    """Each noise is made of draws from its place in `starts` up to that in `ends`."""

    noises: Rows
    draws: Rows
    starts: Rows
    ends: Rows

    @property
    def needed(self) -> int:
        """The equations that settle a mix of any form."""
        widest = int((self.ends - self.starts).max())
        return _enough(widest if self._are_apart else len(self.draws))

    def solve(self) -> Any:
        """A sparse matrix of weights, or None."""
        for form in (self._in_turn, self._recurrence, self._few, self._free):
            if (weights := form()) is not None and fits(self.noises, weights @ self.draws):
                return weights
        return None

    @property
    def _most_weights(self) -> int:
        return int(self.noises.shape[1]) - _SPARE_EQUATIONS

    @property
    def _are_apart(self) -> bool:
        """Whether it is cheaper to solve for each noise alone."""
        widths = self.ends - self.starts
        return bool(widths.max() <= _FEW_DRAWS or widths.sum() <= 2 * len(self.draws))

    def _in_turn(self) -> Any:
        """Each is a multiple of the next draw, as rows of noise that was drawn ahead are."""
        if (
            len(draws := self.draws[: len(self.noises)]) < len(self.noises)
            or self._most_weights < 1
        ):
            return None
        gains = (draws * self.noises).sum(axis=1) / (draws**2).sum(axis=1)
        return sparse.diags_array(gains, shape=(len(draws), len(self.draws))).tocsr()

    def _recurrence(self) -> Any:
        """Each is a mix of the last few draws and noises, as a streamed factorisation's is."""
        count = len(self.noises)
        if not count <= len(self.draws) <= _MOST_DRAWS or (self.ends - self.starts).max() < 3:
            return None
        forms = [(k * a, k * b) for k in _ORDERS for a, b in ((0, 1), (1, 0), (1, 1))]
        for form in sorted(forms, key=sum):
            if sum(form) >= min(self._most_weights, count - 1):
                break
            if all(self._step(at, *form) is not None for at in (count - 1, count // 2)):
                weights = self._unrolled(*form)
                if weights is not None:
                    return _without_rounding(weights)
        return None

    def _step(self, at: int, draws: int, noises: int) -> Rows | None:
        """The weights of this draw and so many before it, and then of so many earlier noises."""
        used = slice(2 * (draws + noises) + 16)
        known = self.draws[max(at - draws, 0) : at + 1], self.noises[max(at - noises, 0) : at]
        return _solution(np.vstack([one[:, used] for one in known]), self.noises[at, used], _CLOSE)

    def _unrolled(self, draws: int, noises: int) -> Rows | None:
        weights = np.zeros((len(self.noises), len(self.draws)))
        for at, row in enumerate(weights):
            if (own := self._step(at, draws, noises)) is None:
                return None
            count = min(draws, at) + 1
            row += own[count:] @ weights[max(at - noises, 0) : at]
            row[at + 1 - count : at + 1] += own[:count]
        return weights

    def _few(self) -> Any:
        """Each is a mix of a few draws from anywhere, as a tree's is."""
        return self._row_by_row(map(self._pursued, range(len(self.noises))))

    def _pursued(self, at: int) -> tuple[Rows, Rows] | None:
        """Orthogonal matching pursuit. Half of the equations pay for the choice of draws."""
        used = slice(12 * _FEW_DRAWS)
        draws, noise = self.draws[self.starts[at] : self.ends[at], used], self.noises[at, used]
        lengths, rest, chosen = np.linalg.norm(draws, axis=1), noise, list[int]()
        for _ in range(min(_FEW_DRAWS, len(draws), (self._most_weights + 1) // 2)):
            chosen.append(int(np.argmax(np.abs(draws @ rest) / lengths)))
            weights = np.linalg.lstsq(draws[chosen].T, noise)[0]
            if fits(noise, fitted := weights @ draws[chosen], _CLOSE):
                return self.starts[at] + np.array(chosen), weights
            rest = noise - fitted
        return None

    def _free(self) -> Any:
        if self.needed > self.noises.shape[1] or self.needed > _enough(_MOST_DRAWS):
            return None
        if self._are_apart:
            return self._row_by_row(self._each_freely())
        noises, draws = (one[:, : 2 * self.needed] for one in (self.noises, self.draws))
        return _without_rounding(np.linalg.solve(draws @ draws.T, draws @ noises.T).T)

    def _each_freely(self) -> Iterator[tuple[Rows, Rows] | None]:
        used = slice(2 * self.needed)
        for noise, start, end in zip(self.noises, self.starts, self.ends, strict=True):
            weights = _solution(self.draws[start:end, used], noise[used], _MISFIT)
            yield None if weights is None else (np.arange(start, end), weights)

    def _row_by_row(self, rows: Iterable[tuple[Rows, Rows] | None]) -> Any:
        found = []
        for row in rows:
            if row is None:
                return None
            found.append(row)
        columns, weights = map(np.concatenate, zip(*found, strict=True))
        ends = np.cumsum([0, *(len(own) for own, _ in found)])
        return sparse.csr_array((weights, columns, ends), (len(found), len(self.draws)))


def fits(seen: Rows, fitted: Rows, misfit: float = _MISFIT) -> bool:
    """Whether every row does."""
    lengths = np.linalg.norm(seen, axis=-1)
    return bool(
        ((np.linalg.norm(seen - fitted, axis=-1) <= misfit * lengths) & (lengths > 0)).all()
    )


def _enough(weights: int) -> int:
    """A system that is nearly square magnifies rounding."""
    return ceil(1.05 * weights) + _SPARE_EQUATIONS - 1


def _solution(known: Rows, wanted: Rows, misfit: float) -> Rows | None:
    lengths = np.linalg.norm(known, axis=1)
    weights = np.linalg.lstsq(known.T / lengths, wanted, rcond=1e-6)[0] / lengths
    return weights if fits(wanted, weights @ known, misfit) else None


def _without_rounding(weights: Rows) -> Any:
    largest = np.abs(weights).max(axis=1, keepdims=True)
    return sparse.csr_array(np.where(np.abs(weights) > 1e-6 * largest, weights, 0))
