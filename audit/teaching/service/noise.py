"""The reference service's noise: on each answer, and on the data itself."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.audit.teaching.service.query import Floats


class LaplaceNoise:
    """Draws that are each exactly Laplace, and tied in a row by an autoregressive Gaussian."""

    def __init__(self, correlation: float, rng: np.random.Generator) -> None:
        self._correlation, self._rng = correlation, rng
        self._latent = rng.standard_normal()

    def draw(self, scale: float, count: int) -> Floats:
        if not self._correlation:
            return self._rng.laplace(scale=scale, size=count)
        return np.array([scale * self._next() for _ in range(count)])

    def _next(self) -> float:
        fresh = math.sqrt(1 - self._correlation**2) * self._rng.standard_normal()
        self._latent = self._correlation * self._latent + fresh
        size = -math.log(2) - float(special.log_ndtr(-abs(self._latent)))
        return math.copysign(size, self._latent)


def randomized_response(
    codes: NDArray[np.intp], values: int, epsilon: float, rng: np.random.Generator
) -> tuple[NDArray[np.intp], float]:
    """An ε-DP copy, and the chance that a row was kept and not drawn anew from all `values`."""
    kept = -math.expm1(-epsilon) / (1 + (values - 1) * math.exp(-epsilon))
    return np.where(
        rng.random(len(codes)) < kept, codes, rng.integers(values, size=len(codes))
    ), kept
