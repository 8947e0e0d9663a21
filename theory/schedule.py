"""The phases of a DP-SGD run: checking them, and merging many into few in a known direction."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.checks import Floats
from dpaudit.theory.errors import ParameterError

_TOLERANCE = 1e-3


class Phase(NamedTuple):
    """A stretch of training with one noise multiplier and one sample rate."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def checked_phases(phases: Iterable[tuple[float, float, int]]) -> list[Phase]:
    """The distinct phases that touch the data. Their order does not affect privacy."""
    totals: Counter[tuple[float, float]] = Counter()
    for phase in phases:
        try:
            sigma, rate, steps = phase
        except (TypeError, ValueError):
            raise ParameterError(
                f"A phase must be (noise_multiplier, sample_rate, steps), not {phase!r}."
            ) from None
        key = checks.number("noise_multiplier", sigma), checks.probability("sample_rate", rate)
        totals[key] += checks.count("steps", steps)
    return [Phase(*key, steps) for key, steps in totals.items() if steps and key[1]]


def merge_phases(phases: list[Phase], *, riskier: bool) -> list[Phase]:
    """Few phases that are at least as risky as the given ones, or at most as risky.

    Risk rises with the sample rate and falls with the noise, so each group takes its extreme
    values. The group in which that changes most is split, until the change is small.
    """
    if len(phases) <= 8:
        return phases
    table = np.array(phases, dtype=np.float64)
    most = min(max(25_000 / math.sqrt(table[:, 2].sum()), 32), 256)
    allowed = _TOLERANCE * float(_weight(table[:, 0], table[:, 1]) @ table[:, 2])
    groups = [(-_uncertainty(table), 0, table)]
    while len(groups) < most and -sum(group[0] for group in groups) > allowed:
        *_, widest = heapq.heappop(groups)
        for half in _halves(widest):
            heapq.heappush(groups, (-_uncertainty(half), id(half), half))
    sigma, rate = (np.min, np.max) if riskier else (np.max, np.min)
    return sorted(
        Phase(float(sigma(rows[:, 0])), float(rate(rows[:, 1])), int(rows[:, 2].sum()))
        for *_, rows in groups
    )


def _weight(sigma: Floats, rate: Floats) -> Floats:
    """One step's Rényi divergence of order 2: log(1 + q²·(e^(1/σ²) − 1))."""
    precision = sigma**-2.0
    log_growth = 2 * np.log(rate) + precision + np.log(-np.expm1(-precision))
    return np.asarray(np.logaddexp(0.0, log_growth))


def _uncertainty(rows: Floats) -> float:
    """About how much merging these phases changes their total weight."""
    low, high = rows.min(axis=0), rows.max(axis=0)
    return float(_weight(low[0], high[1]) - _weight(high[0], low[1])) * float(rows[:, 2].sum()) / 2


def _halves(rows: Floats) -> tuple[Floats, Floats]:
    """The phases split by whichever of the noise and the sample rate varies their weight more."""
    low, high = rows.min(axis=0), rows.max(axis=0)
    column = 0 if _weight(high[0], high[1]) < _weight(low[0], low[1]) else 1
    middle = math.sqrt(low[column] * high[column])
    lower = rows[:, column] <= min(middle, np.nextafter(high[column], 0))
    lower |= rows[:, column] == low[column]
    return rows[lower], rows[~lower]
