"""The three stages in a row, how right their posterior is, and how far to trust it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from dpaudit.attacks.queries.reconstruction.decoding import decode
from dpaudit.attacks.queries.reconstruction.propagation import propagate
from dpaudit.attacks.queries.reconstruction.refinement import refine
from dpaudit.attacks.queries.reconstruction.system import Floats, Indices, Release

STAGES = ("propagate", "decode", "refine")
_LEAST_PROBABILITY = 1e-300


def reconstruct(release: Release, prior: ArrayLike, stages: Collection[str] = STAGES) -> Floats:
    """The probability of each value of each row, as a matrix of rows by values.

    Args:
        release: The answers.
        prior: What the attacker believes without them, in the same form. A 0 rules a value out.
        stages: Any of `propagate`, `decode` and `refine`. They run in that order.
    """
    stages = {stages} if isinstance(stages, str) else set(stages)
    if unknown := stages - set(STAGES):
        raise ValueError(f"There is no stage {min(unknown)!r}. Choose from: {', '.join(STAGES)}.")
    prior = release.checked_prior(prior)
    if "propagate" in stages:
        prior = release.checked_prior(prior * propagate(release, prior > 0))
    decoded = decode(release, prior) if "decode" in stages else None
    if "refine" in stages:
        return refine(release, prior, decoded)
    return prior if decoded is None else decoded


def accuracy(posterior: ArrayLike, truth: ArrayLike) -> Floats:
    """Each row's chance that the best guess is right, where ties fall at random.

    Args:
        posterior: A matrix of rows by values.
        truth: For each row, the column of its true value.
    """
    belief, columns = np.asarray(posterior, dtype=np.float64), np.asarray(truth)
    if belief.shape[:-1] != columns.shape or not np.isin(columns, range(belief.shape[-1])).all():
        raise ValueError(
            f"truth must name one column for each row of the posterior, whose shape is "
            f"{belief.shape}."
        )
    best = belief >= belief.max(axis=1, keepdims=True) - 1e-9
    return np.asarray(best[np.arange(len(best)), columns.astype(np.intp)] / best.sum(axis=1))


@dataclass(frozen=True)
class Tempering:
    """Evidence is raised to the power `trust`, and is worthless for a share `doubt` of the rows.

    The stages take each answer's noise to be independent. A service that answers from one noisy
    copy of the data lets them recover that copy for certain, which is not the data.
    """

    trust: float
    doubt: float

    @classmethod
    def fit(cls, posterior: Floats, truth: Indices) -> Self:
        """By maximum likelihood, from a posterior under a uniform prior."""
        uniform = np.full(posterior.shape, 1 / posterior.shape[1])

        def loss(parameters: Floats) -> float:
            calibrated = cls(*np.exp(parameters)).apply(posterior, uniform)
            return -float(np.log(calibrated[np.arange(len(truth)), truth]).sum())

        least_doubt = -np.log(len(truth) + 1)
        fits = [
            optimize.minimize(loss, start, bounds=[(-12, 0), (least_doubt, 0)])
            for start in ([0, least_doubt / 2], [-4, least_doubt])
        ]
        return cls(*np.exp(min(fits, key=lambda fit: fit.fun).x).tolist())

    def apply(self, posterior: Floats, prior: Floats) -> Floats:
        evidence = np.log(np.maximum(posterior, _LEAST_PROBABILITY))
        evidence -= np.log(np.where(prior > 0, prior, 1.0))
        tempered = special.softmax(self.trust * evidence, axis=1)
        weights = prior * ((1 - self.doubt) * tempered + self.doubt / prior.shape[1])
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))
