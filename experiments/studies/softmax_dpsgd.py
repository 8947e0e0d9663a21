"""Softmax regression by DP-SGD, with switches for common bugs. Every attack meets this one step."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]

BUGS = (
    "noise 10% low",
    "half the noise",
    "four times the steps",
    "no clipping",
    "noise over batch size",
)


@dataclass(frozen=True, eq=False)
class Model:
    weights: Floats

    def predict_proba(self, x: Floats) -> Floats:
        return np.asarray(special.softmax(x @ self.weights, axis=1))

    def accuracy(self, x: Floats, y: Labels) -> float:
        return float(np.mean((x @ self.weights).argmax(axis=1) == y))


@dataclass(frozen=True)
class SoftmaxDpsgd:
    """The clip norm is 1. `batch_size` is a public constant, whatever table is given."""

    classes: int
    noise_multiplier: float
    sample_rate: float
    steps: int
    batch_size: float
    learning_rate: float = 1.0
    clips: bool = True

    def with_bug(self, bug: str) -> Self:
        """The same training with one of `BUGS`, or with "none"."""
        noise = self.noise_multiplier
        return {
            "none": self,
            "noise 10% low": replace(self, noise_multiplier=0.9 * noise),
            "half the noise": replace(self, noise_multiplier=noise / 2),
            "four times the steps": replace(self, steps=4 * self.steps),
            "no clipping": replace(self, clips=False),
            # Noise meant for the mean gradient, added to the sum and so divided twice.
            "noise over batch size": replace(self, noise_multiplier=noise / self.batch_size),
        }[bug]

    def step(
        self, weights: Floats, batch: tuple[Floats, Labels], rng: np.random.Generator
    ) -> Floats:
        """The weights after one batch."""
        x, y = batch
        # With a column for each record, NumPy sums over the few classes far faster.
        errors = weights.T @ x.T
        errors = np.exp(errors - errors.max(axis=0))
        errors /= errors.sum(axis=0)
        errors[y, np.arange(len(y))] -= 1
        if self.clips:
            # A record's gradient is the outer product of its features and its errors.
            norms = np.sqrt(np.einsum("ij,ij->i", x, x) * np.einsum("ij,ij->j", errors, errors))
            errors /= np.maximum(norms, 1)
        noisy_sum = (errors @ x).T + rng.normal(0, self.noise_multiplier, weights.shape)
        return np.asarray(weights - self.learning_rate * noisy_sum / self.batch_size)

    def train(self, x: Floats, y: Labels, rng: np.random.Generator) -> Model:
        """All steps, on Poisson batches."""
        weights = np.zeros((x.shape[1], self.classes))
        # A blank row has no gradient, and most rows around canaries are blank.
        rows, lit = len(y), np.flatnonzero(x.any(axis=1))
        batch = x, y = x[lit], y[lit]
        for _ in range(self.steps):
            if self.sample_rate < 1:
                drawn = rng.random(rows)[lit] < self.sample_rate
                batch = x[drawn], y[drawn]
            weights = self.step(weights, batch, rng)
        return Model(weights)
