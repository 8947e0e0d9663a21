"""Learns one row's value from many noisy sums: the queries to ask, and how to combine the answers.

A *reading* is an answer less all that the attacker knows, scaled so that the row's two possible
values give 0 and 1. Readings are arrays of trials by answers, with NaN for a refusal.
"""

from collections.abc import Callable, Mapping
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

_MOST_SIZES = 64


class Wording(StrEnum):
    """Ways to ask about one row again and again. Each defeats a defence that stops the last."""

    REPEAT = "repeating one query"
    REORDER = "listing the same rows in a new order each time"
    REWORD = "hiding the row among new rows each time"
    RESIZE = "with a changing number of further rows"
    DIFFERENCE = "subtracting the same query without the row"
    SWAP = "subtracting the same query with another row in its place"

    @property
    def paired(self) -> bool:
        """Whether a reading takes two queries."""
        return self in (Wording.DIFFERENCE, Wording.SWAP)


def queries(
    wording: Wording, row: int, rows: int, size: int, count: int, rng: np.random.Generator
) -> list[Rows]:
    """`count` queries of about `size` of the `rows` rows."""
    others = np.delete(np.arange(rows), row)
    fixed = np.append(rng.permutation(others)[: size - 1], row)
    if wording is Wording.REPEAT:
        return [fixed] * count
    if wording is Wording.REORDER:
        return [rng.permutation(fixed) for _ in range(count)]
    if wording is Wording.RESIZE:
        widths = np.resize(np.arange(size - 1, rows)[:_MOST_SIZES], count)
        return [np.append(rng.choice(others, width, replace=False), row) for width in widths]
    asked: list[Rows] = []
    while len(asked) < count:
        # Disjoint companions come first, for services that refuse overlapping queries.
        shuffled = rng.permutation(others)
        width = size - 1 if wording is Wording.REWORD else min(size, len(others))
        for start in range(0, len(others) - width + 1, max(width, 1)):
            companions = shuffled[start : start + width]
            kept = companions[:-1] if wording is Wording.SWAP else companions
            asked += (
                [np.append(kept, row), companions] if wording.paired else [np.append(kept, row)]
            )
    return asked[:count]


def _likelihood(readings: Floats, weights: Floats) -> Floats:
    """The log-likelihood ratio under Laplace or geometric noise, up to a constant."""
    return np.asarray((np.clip(readings, 0, 1) * weights).sum(axis=1))


# Each is the best test for some noise: Laplace, Gaussian, heavy, bounded, and one that varies.
STATISTICS: Mapping[str, Callable[[Floats, Floats], Floats]] = {
    "Laplace likelihood": _likelihood,
    "mean": lambda readings, weights: readings @ weights**2 / np.sum(weights**2),
    "median": lambda readings, _: np.median(readings, axis=1),
    "largest answer": lambda readings, _: readings.max(axis=1),
    "smallest answer": lambda readings, _: readings.min(axis=1),
    "distance from the lower value": lambda readings, _: np.abs(readings).mean(axis=1),
    "distance from the higher value": lambda readings, _: np.abs(readings - 1).mean(axis=1),
}
REFUSALS = "number of refusals"


def score(statistic: str, readings: Floats, weights: Floats) -> Floats:
    """One number per trial. A refusal counts as a reading halfway."""
    refused = np.isnan(readings)
    if statistic == REFUSALS:
        return np.asarray(refused.sum(axis=1), dtype=np.float64)
    return STATISTICS[statistic](np.where(refused, 0.5, readings), weights)


def answer_weights(readings: Floats, truth: Flags) -> Floats:
    """The inverse of each answer's noise scale, or all ones where the scales look alike."""
    errors = np.abs(readings - truth[:, None])
    answered = np.maximum((~np.isnan(errors)).sum(axis=0), 1)
    scales = np.nansum(errors, axis=0) / answered
    chance = 1 + 12 / np.sqrt(len(truth))
    if scales.min() <= 0 or scales.max() < chance * scales.min():
        return np.ones(len(scales))
    return np.asarray(scales.min() / scales)


def dependence(readings: Floats, truth: Flags) -> float:
    """The variance of the answers' sum, over that of independent answers.

    Above 1 the answers share noise, which averaging cannot remove. Below 1 their noise cancels.
    """
    centred = within_class(np.clip(np.nan_to_num(readings, nan=0.5), 0, 1), truth)
    apart = float(np.sum(centred**2))
    return float(np.sum(centred.sum(axis=1) ** 2)) / apart if apart else 1.0


def within_class(values: Floats, truth: Flags) -> Floats:
    """Values less the mean of the trials with the same truth."""
    centred = values.copy()
    for side in (truth, ~truth):
        if side.any():
            centred[side] -= values[side].mean(axis=0)
    return centred


def error_by_count(errors: Floats, counts: Rows) -> dict[str, Floats]:
    """The root mean square error of the mean and of the median of each trial's first answers."""
    return {
        name: np.array([np.sqrt(np.mean(combine(errors[:, :k], axis=1) ** 2)) for k in counts])
        for name, combine in (("mean", np.mean), ("median", np.median))
    }


def laplace_median_error(count: int) -> float:
    """The error of the median of `count` Laplace answers, as a share of one answer's.

    By quadrature over the middle order statistics, whose ranks follow Beta distributions.
    """
    if count <= 2:
        return float(count**-0.5)
    half, grid = count // 2, (np.arange(400) + 0.5) / 400
    lower = special.betaincinv(count - half, half + 1, grid)[:, None]
    upper = lower if count % 2 else 1 - (1 - lower) * grid ** (1 / half)
    ends = [np.where(u < 0.5, np.log(2 * u), -np.log(2 - 2 * u)) for u in (lower, upper)]
    return float(np.sqrt(np.mean(((ends[0] + ends[1]) / 2) ** 2) / 2))
