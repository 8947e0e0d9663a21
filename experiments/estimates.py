"""Estimates with 95% intervals, as three columns of a result: NAME, NAME_low and NAME_high."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95


def rate(name: str, successes: ArrayLike) -> dict[str, float]:
    """The share of independent trials that succeeded, with its Clopper-Pearson interval."""
    flags = np.asarray(successes, dtype=bool)
    test = stats.binomtest(int(flags.sum()), flags.size)
    return _columns(name, test.statistic, *test.proportion_ci(CONFIDENCE))


def mean(name: str, values: ArrayLike) -> dict[str, float]:
    """The mean of two or more independent values, with Student's interval."""
    sample = np.asarray(values, dtype=np.float64)
    error = sample.std(ddof=1) / np.sqrt(sample.size)
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, sample.size - 1) * error
    return _columns(name, sample.mean(), sample.mean() - margin, sample.mean() + margin)


def _columns(name: str, value: float, low: float, high: float) -> dict[str, float]:
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}
