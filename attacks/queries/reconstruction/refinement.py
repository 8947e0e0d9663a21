"""Stage 3: a posterior for each row, by expectation propagation.

Each row's prior and each answer's noise is replaced in turn by the Gaussian that best matches it
given all the others. The Gaussian system is solved exactly, so nested and repeated queries are
not counted twice. The result is exact for answers about single rows, and approximate otherwise.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse, special
from threadpoolctl import ThreadpoolController

from dpaudit.attacks.queries.reconstruction.system import (
    Floats,
    Indices,
    Release,
    fingerprints,
    independent_blocks,
    owners,
)

_MOST_ROUNDS = 50
_SETTLED = 1e-3
_SPARSE = 0.05
# On smaller systems, BLAS's threads take several times the work that they save.
_LEAST_THREADED = 1000
_STEP = 0.5
# In steps between values. An exact answer is held to this, far from the next whole number.
_LEAST_DEVIATION = 0.05
_LEAST_VARIANCE = 1e-6


@dataclass
class _Gaussians:
    mean: Floats
    variance: Floats

    def move_towards(self, other: "_Gaussians") -> None:
        self.mean = self.mean + _STEP * (other.mean - self.mean)
        self.variance = self.variance + _STEP * (other.variance - self.variance)


def refine(release: Release, prior: ArrayLike, start: ArrayLike | None = None) -> Floats:
    """The probability of each value of each row, given the answers and independent priors.

    `prior` and the result are matrices of rows by values. So is `start`, such as the result of
    `decode`, which is where the search begins.
    """
    prior = release.checked_prior(prior)
    start = None if start is None else release.checked_prior(start)
    posterior = prior.copy()
    free = np.flatnonzero((prior > 0).sum(axis=1) > 1)
    if not free.size:
        return posterior
    release = _without_known_rows(release, prior, free)
    breadth = np.diff(owners(release.matrix, release.width).indptr)
    with np.errstate(divide="ignore"):
        log_prior = np.log(prior[free]) + _direct_evidence(release.select(breadth == 1))
    belief = special.softmax(log_prior, axis=1)
    first = belief if start is None else (belief + start[free]) / 2
    # Each block takes only the rounds that it needs.
    for rows, block in release.select(breadth > 1).blocks():
        system = _System(block)
        with _blas().limit(limits=1 if system.size < _LEAST_THREADED else None):
            belief[rows] = _iterate(block, system, log_prior[rows], first[rows])
    posterior[free] = belief
    return posterior


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _without_known_rows(release: Release, prior: Floats, free: Indices) -> Release:
    known = prior @ release.features
    known[free] = 0
    return replace(
        release,
        matrix=release.matrix_of(free),
        answers=release.answers - release.matrix @ known.ravel(),
        noise_sd=np.maximum(release.noise_sd, _LEAST_DEVIATION),
    )


def _direct_evidence(release: Release) -> Floats:
    """The log-likelihood of each value, from answers that concern one row each."""
    entries = release.matrix.tocoo()
    expected = np.zeros((len(release.answers), len(release.features)))
    np.add.at(expected, entries.row, release.features.T[entries.col % release.width])
    errors = np.abs(release.answers[:, None] - expected) / release.noise_sd[:, None]
    evidence = np.zeros((release.rows, len(release.features)))
    row = release.matrix.indices[release.matrix.indptr[:-1]] // release.width
    np.add.at(evidence, row, -(errors**2) / 2 if release.gaussian else -math.sqrt(2) * errors)
    return evidence


def _iterate(release: Release, system: "_System", log_prior: Floats, belief: Floats) -> Floats:
    features = release.features
    rows = _moments(belief, features)
    noise = _Gaussians(release.answers, release.noise_sd**2)
    widest = 25 * float(np.ptp(features)) ** 2
    calm = 0
    for _ in range(_MOST_ROUNDS):
        precision, pull, predicted = system.cavities(rows, noise)
        shape = len(belief), release.width
        evidence = pull.reshape(shape) @ features.T - precision.reshape(shape) @ features.T**2 / 2
        earlier, belief = belief, special.softmax(log_prior + evidence, axis=1)
        rows.move_towards(_site(_moments(belief, features), precision, pull, widest))
        if not release.gaussian:
            noise = _laplace_sites(release, predicted, noise)
        # One round may land near the start, or turn round, long before the sites have settled.
        calm = calm + 1 if np.sqrt(np.mean((belief - earlier) ** 2)) < _SETTLED else 0
        if calm == 2:
            break
    return belief


def _moments(belief: Floats, features: Floats) -> _Gaussians:
    mean = belief @ features
    return _Gaussians(
        mean.ravel(), np.maximum(belief @ features**2 - mean**2, _LEAST_VARIANCE).ravel()
    )


def _site(
    wanted: _Gaussians, precision: Floats, pull: Floats, widest: float | Floats
) -> _Gaussians:
    """The Gaussian that turns a cavity into one with the wanted moments, or at least that mean."""
    variance = 1 / np.maximum(1 / wanted.variance - precision, 1 / widest)
    return _Gaussians(wanted.mean + variance * (wanted.mean * precision - pull), variance)


def _laplace_sites(release: Release, predicted: _Gaussians, sites: _Gaussians) -> _Gaussians:
    """Gaussians for Laplace noise. They widen for answers far from what the others predict."""
    scale = release.noise_sd / math.sqrt(2)
    # Beyond this the noise is a mere point beside the prediction, and the formulas lose precision.
    spread = np.minimum(np.sqrt(predicted.variance), 50 * scale)
    miss = np.clip(predicted.mean - release.answers, -1e3 * scale, 1e3 * scale)
    # The product of a Gaussian and a Laplace density is two truncated Gaussians.
    signs = np.array([[1.0], [-1.0]])
    centre = signs * miss / spread - spread / scale
    weight = special.softmax(special.log_ndtr(centre) - signs * miss / scale, axis=0)
    hazard = math.sqrt(2 / math.pi) / special.erfcx(-centre / math.sqrt(2))
    means = signs * spread * (centre + hazard)
    mean = (weight * means).sum(axis=0)
    within = spread**2 * np.clip(1 - hazard * (centre + hazard), 1e-12, 1)
    wanted = _Gaussians(mean, (weight * (within + (means - mean) ** 2)).sum(axis=0))
    site = _site(wanted, spread**-2, miss / spread**2, 1e3 * scale**2)
    # Damped in natural parameters, since a site far from its answer is very wide.
    precision = _STEP / site.variance + (1 - _STEP) / sites.variance
    pull = _STEP * (site.mean + release.answers) / site.variance
    pull += (1 - _STEP) * sites.mean / sites.variance
    return _Gaussians(pull / precision, 1 / precision)


class _System:
    """The linear part: variables with equal columns are summed, and blocks are solved apart."""

    def __init__(self, release: Release) -> None:
        keys = fingerprints(release.matrix)
        _, first, self._cell = np.unique(keys, return_index=True, return_inverse=True)
        self._blocks = [
            (answers, cells, _dense_if_full(block))
            for answers, cells, block in independent_blocks(release.matrix[:, first])
        ]
        self.size = max(min(block.shape) for _, _, block in self._blocks)
        """The side of the largest matrix to invert."""

    def cavities(self, rows: _Gaussians, noise: _Gaussians) -> tuple[Floats, Floats, _Gaussians]:
        """What all else says of each variable (precision, and that times the mean) and answer."""
        means, variances = (
            np.bincount(self._cell, part).astype(np.float64) for part in (rows.mean, rows.variance)
        )
        curvature, slope = np.zeros(len(means)), np.zeros(len(means))
        weight, surprise = np.zeros(len(noise.mean)), np.zeros(len(noise.mean))
        for answers, cells, matrix in self._blocks:
            residual = noise.mean[answers] - matrix @ means[cells]
            solve = _through_cells if len(cells) < len(answers) else _through_answers
            curvature[cells], weight[answers], surprise[answers] = solve(
                matrix, variances[cells], noise.variance[answers], residual
            )
            slope[cells] = matrix.T @ surprise[answers]
        curvature, slope = np.maximum(curvature, 0.0)[self._cell], slope[self._cell]
        others = np.maximum(1 - curvature * rows.variance, 1e-12)
        weight = np.maximum(weight, 1e-12 / noise.variance)
        predicted = _Gaussians(
            noise.mean - surprise / weight, np.maximum(1 / weight - noise.variance, _LEAST_VARIANCE)
        )
        return curvature / others, (slope + curvature * rows.mean) / others, predicted


def _through_answers(
    matrix: Any, prior: Floats, noise: Floats, residual: Floats
) -> tuple[Floats, Floats, Floats]:
    """With K the answers' covariance: the diagonals of AᵀK⁻¹A and K⁻¹, and K⁻¹ · residual."""
    inverse, curvature = _invert(matrix.T, prior, noise)
    return curvature, np.diag(inverse), inverse @ residual


def _through_cells(
    matrix: Any, prior: Floats, noise: Floats, residual: Floats
) -> tuple[Floats, Floats, Floats]:
    """The same by the Woodbury identity, which is cheaper where answers outnumber cells."""
    covariance, uncertainty = _invert(matrix, 1 / noise, 1 / prior)
    explained = matrix @ (covariance @ (matrix.T @ (residual / noise)))
    return (
        (1 - np.diag(covariance) / prior) / prior,
        (1 - uncertainty / noise) / noise,
        (residual - explained) / noise,
    )


def _invert(matrix: Any, weights: Floats, diagonal: Floats) -> tuple[Floats, Floats]:
    """S = (Aᵀ · weights · A + diagonal)⁻¹, and the diagonal of ASAᵀ."""
    gram = matrix.T @ (matrix * weights[:, None])
    gram = gram.toarray() if sparse.issparse(gram) else gram
    # The nudge keeps repeated exact answers positive definite.
    np.fill_diagonal(gram, (np.diag(gram) + diagonal) * (1 + 1e-12))
    factor = linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)
    inverse = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = inverse + np.tril(inverse, -1).T
    return inverse, np.asarray((matrix * (matrix @ inverse)).sum(axis=1))


def _dense_if_full(matrix: Any) -> Any:
    return matrix.toarray() if matrix.nnz > _SPARSE * math.prod(matrix.shape) else matrix
