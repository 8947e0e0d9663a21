"""Turns a model's outputs into the signal that membership attacks read: higher for a better fit."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Probabilities that were rounded for a file may miss 0, 1 or their sum by this much.
_SLACK = 1e-4
LEAST_LIMIT = math.log(100)


def are_probabilities(outputs: Floats) -> bool:
    """Whether these are shares of a whole: values in [0, 1], or votes with one total."""
    known = outputs[~np.isnan(outputs).any(axis=1)]
    if known.size == 0 or known.min() < -_SLACK:
        return False
    totals = known.sum(axis=1)
    if known.max() <= 1 + _SLACK:
        return known.shape[1] == 1 or bool(totals.min() > 0)
    return known.shape[1] > 1 and bool(np.allclose(totals, totals[0], rtol=1e-3))


def log_weights(outputs: Floats, *, probabilities: bool) -> Floats:
    """Log-probabilities up to a constant per row. One column stands for the second of two classes.

    Logits and log-probabilities are of that form already.
    """
    if not probabilities:
        return np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs, outputs])
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.maximum(outputs, 0)))


def class_margin(weights: Floats, columns: NDArray[np.intp]) -> Floats:
    """ln(p / (1 - p)) of one class per row.

    It is the class's logit minus the logsumexp of the others, which stays exact where p rounds to
    1 (Carlini et al., "Membership Inference Attacks From First Principles").
    """
    rows = np.arange(len(weights))
    others = weights.copy()
    others[rows, columns] = -np.inf
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(weights[rows, columns] - special.logsumexp(others, axis=1))


def residual_margin(residuals: Floats, scale: float) -> Floats:
    """The same for regression, with scale / (scale + |residual|) in the place of p."""
    return np.asarray(-np.log(np.abs(residuals) / scale + 1e-4))


def finite_limit(margins: NDArray[np.floating]) -> float:
    """Where to clip margins, so that a probability of 0 or 1 lies one step beyond the others.

    A forest of 50 trees counts in steps of 0.02, so its 0 is read as 0.01. A constant such as
    1e-30 would let those few values swamp every mean and variance.
    """
    sample = margins.ravel()[:: max(1, margins.size // 10**6)]
    sizes = np.abs(sample[np.isfinite(sample)])
    if sizes.size == 0:
        return LEAST_LIMIT
    return max(float(np.quantile(sizes, 0.999)) + math.log(2), LEAST_LIMIT)


def make_finite(margins: NDArray[np.floating]) -> None:
    """Clip a matrix of margins in place, if any of them is infinite."""
    if any(np.isinf(row).any() for row in margins):
        limit = finite_limit(margins)
        np.clip(margins, -limit, limit, out=margins)
