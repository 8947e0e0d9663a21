"""Stage 2: the values that leave the least absolute error, by a sparse linear program.

From Dwork, McSherry and Talwar, "The Price of Privacy and the Limits of LP Decoding" (2007).
The absolute error is the Laplace likelihood, and it shrugs off a few wild answers.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import linprog

from dpaudit.attacks.queries.reconstruction.system import (
    Flags,
    Floats,
    Indices,
    Release,
)

_EXACT = 1e-3


def decode(release: Release, prior: ArrayLike) -> Floats:
    """A weight on each value of each row, all of it on one value where the answers decide.

    Of `prior` (rows by values) it uses the zeros, and the rows that no answer touches. Rows that
    no answer tells apart get equal weights.
    """
    prior = release.checked_prior(prior)
    first, cell = release.cells(also=prior > 0)
    sizes, allowed = np.bincount(cell), prior[first] > 0
    weights = np.full(allowed.shape, np.nan)
    for cells, part in replace(release, matrix=release.matrix_of(first)).blocks():
        weights[cells] = _solve(part, sizes[cells], allowed[cells])
    if release.width == 1:
        weights = _between_neighbours(weights @ release.features[:, 0], release.features, allowed)
    return np.where(np.isnan(weights[cell]), prior, weights[cell])


def _solve(release: Release, sizes: Indices, allowed: Flags) -> Floats:
    """Solves the dual, which has a constraint per cell and value instead of one per answer."""
    cells = len(sizes)
    cell, value = np.nonzero(allowed & _corners(release.features, allowed))
    choices = sparse.kron(sparse.eye_array(cells), release.features, format="csr")
    effects = choices[cell * allowed.shape[1] + value] @ release.matrix.T
    own_cell = sparse.eye_array(cells, format="csr")[cell]
    trust = 1 / np.maximum(release.noise_sd, _EXACT)
    limits = np.append(trust / trust.max(), np.full(cells, np.inf))
    solution = linprog(
        np.append(-release.answers, sizes),
        A_ub=sparse.hstack([effects, -own_cell]),
        b_ub=np.zeros(len(cell)),
        bounds=np.column_stack([-limits, limits]),
        method="highs",
        options={"presolve": False},  # It takes longer than it saves.
    )
    if not solution.success:
        return np.full(allowed.shape, np.nan)
    weights = np.zeros(allowed.shape)
    weights[cell, value] = np.maximum(-solution.ineqlin.marginals, 0.0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _corners(features: Floats, allowed: Flags) -> Flags:
    """In a sum, the least and the greatest value span all the others."""
    if features.shape[1] > 1:
        return allowed
    levels = np.where(allowed, features[:, 0], np.nan)
    ends = np.nanmin(levels, axis=1, keepdims=True), np.nanmax(levels, axis=1, keepdims=True)
    return np.asarray((levels == ends[0]) | (levels == ends[1]))


def _between_neighbours(estimates: Floats, features: Floats, allowed: Flags) -> Floats:
    """Weights with these means, on the nearest allowed value to either side."""
    offset = np.where(allowed, features[:, 0] - estimates[:, None], np.nan)
    below = np.where(offset <= _EXACT, -offset, np.inf)
    above = np.where(offset >= -_EXACT, offset, np.inf)
    nearest = (below == below.min(axis=1, keepdims=True)) & np.isfinite(below)
    nearest |= (above == above.min(axis=1, keepdims=True)) & np.isfinite(above)
    weights = np.where(nearest, 1 / np.maximum(np.abs(offset), 1e-12), 0.0)
    with np.errstate(invalid="ignore"):
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))
