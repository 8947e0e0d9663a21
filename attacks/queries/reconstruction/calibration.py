"""Makes a posterior as sure as it proved to be where the truth was known.

The engine takes each answer's noise to be independent. A service that answers from one noisy copy
of the data lets it recover that copy for certain, which is not the data.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize, special

from dpaudit.attacks.queries.reconstruction.release import Floats, Indices

_LEAST_PROBABILITY = 1e-300


@dataclass(frozen=True)
class Calibration:
    """Evidence is raised to the power `trust`, and is worthless for a share `doubt` of the rows."""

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
