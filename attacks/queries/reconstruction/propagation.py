"""Stage 1: rules out values, from the noise's tails, whole numbers and totals."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from dpaudit.attacks.queries.reconstruction.system import Flags, Floats, Indices, Release

_MOST_ROUNDS = 200
_ROUNDING = 1e-6
# The chance that any answer's noise reaches further than is allowed for.
_RISK = 1e-6


class ImpossibleAnswerError(ValueError):
    """No values of the rows fit this answer together with the others.

    Attributes:
        answer: Its number, counted from 0.
    """

    def __init__(self, answer: int) -> None:
        super().__init__(f"Answer {answer} (counted from 0) cannot hold together with the others.")
        self.answer = answer


def propagate(release: Release, allowed: ArrayLike) -> Flags:
    """The values that each row may still hold, given those in `allowed` (rows by values).

    A true value is ruled out with probability at most 10⁻⁶. Ranges are kept for cells of rows
    and not for single rows, so that "5 in all, 5 of them here" empties the other cells.
    """
    allowed = release.checked_prior(allowed) > 0
    first, cell = release.cells()
    matrix, least, most = _constraints(release, first, np.bincount(cell))
    gather = sparse.csr_array((np.ones(len(cell)), (cell, np.arange(len(cell)))))
    whole = bool(np.all(release.features == np.round(release.features)))
    low = np.full((len(first), release.width), -np.inf)
    high = -low
    for _ in range(_MOST_ROUNDS):
        before = allowed, low, high
        row_low = np.where(allowed[:, :, None], release.features, np.inf).min(axis=1)
        row_high = np.where(allowed[:, :, None], release.features, -np.inf).max(axis=1)
        floor, ceiling = gather @ row_low, gather @ row_high
        low, high = _tighten(matrix, least, most, np.maximum(low, floor), np.minimum(high, ceiling))
        if whole:
            low, high = np.ceil(low - _ROUNDING), np.floor(high + _ROUNDING)
        top = row_low + (high - floor)[cell] + _ROUNDING
        bottom = row_high - (ceiling - low)[cell] - _ROUNDING
        fits = (release.features <= top[:, None]) & (release.features >= bottom[:, None])
        allowed = allowed & fits.all(axis=2)
        stuck = ~allowed.any(axis=1) | (low > high + _ROUNDING)[cell].any(axis=1)
        if stuck.any():
            raise ImpossibleAnswerError(_tightest(release, int(np.argmax(stuck))))
        if all(map(np.allclose, before, (allowed, low, high))):
            break
    return allowed


def _noise_reach(release: Release) -> Floats:
    """How far each answer may be from the truth."""
    each = _RISK / max(len(release.answers), 1)
    tail = -special.ndtri(each / 2) if release.gaussian else -math.log(each) / math.sqrt(2)
    return np.asarray(release.noise_sd * tail)


def _constraints(release: Release, first: Indices, sizes: Indices) -> tuple[Any, Floats, Floats]:
    """The answers as ranges for sums of cells. Where values are counted, each cell adds up too."""
    matrix, reach = release.matrix_of(first), _noise_reach(release)
    # Publishers round, and raise negative counts to 0.
    reach = np.where(release.noise_sd > 0, reach + 0.5, 0.0)
    least, most = release.answers - reach, release.answers + reach
    outside = (
        least > matrix @ np.repeat(sizes, release.width) * release.features.max() + _ROUNDING
    ) | (most < -_ROUNDING)
    if outside.any():
        raise ImpossibleAnswerError(int(np.argmax(outside)))
    if release.width > 1:
        totals = sparse.kron(sparse.eye_array(len(first)), np.ones((1, release.width)))
        matrix = sparse.vstack([matrix, totals])
        least, most = np.append(least, sizes), np.append(most, sizes)
    return sparse.csc_array(matrix), least, most


def _tighten(
    matrix: Any, least: Floats, most: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """Each answer confines a cell to its own range less the range of its other cells."""
    room_up, room_down = most - matrix @ low.ravel(), matrix @ high.ravel() - least
    used = np.flatnonzero(np.diff(matrix.indptr))
    rise, fall = np.full(low.size, np.inf), np.full(low.size, np.inf)
    if used.size:
        rise[used] = np.minimum.reduceat(room_up[matrix.indices], matrix.indptr[used])
        fall[used] = np.minimum.reduceat(room_down[matrix.indices], matrix.indptr[used])
    return (
        np.maximum(low, high - fall.reshape(low.shape)),
        np.minimum(high, low + rise.reshape(low.shape)),
    )


def _tightest(release: Release, row: int) -> int:
    """The least noisy answer about this row, and the narrowest of those."""
    touching = np.flatnonzero(release.matrix_of(np.array([row])).sum(axis=1))
    sizes = np.diff(release.matrix.indptr)[touching]
    return int(touching[np.lexsort((sizes, release.noise_sd[touching]))[0]])
