"""The noise that a claim needs, and the ε that a run's steps really spend."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from dpaudit import theory

Phase = tuple[float, float, int]


def phases_of(noise_multipliers: Iterable[float], rates: Iterable[float]) -> list[Phase]:
    """One value of each per step."""
    counts = Counter(zip(noise_multipliers, rates, strict=True))
    return [(sigma, min(rate, 1.0), n) for (sigma, rate), n in counts.items() if rate > 0]


def merged(phases: Iterable[Phase]) -> list[Phase]:
    """One phase for each setting."""
    counts: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in phases:
        counts[sigma, rate] += steps
    return [(sigma, rate, steps) for (sigma, rate), steps in counts.items()]


def certain_epsilon(phases: list[Phase], delta: float) -> float:
    return theory.dpsgd_epsilon_lower(phases, delta) if phases else 0.0


def least_scale(phases: list[Phase], epsilon: float, delta: float) -> float:
    """The least factor on all noise multipliers with which the phases meet the claim."""
    if not phases:
        return 0.0
    if min(sigma for sigma, _, _ in phases) == 0 or epsilon == 0:
        return math.inf
    if len(phases) == 1:
        ((sigma, rate, steps),) = phases
        least = theory.calibrate_dpsgd(rate, steps, epsilon=epsilon, delta=delta)
        return least.noise_multiplier / sigma

    def scaled(factor: float) -> theory.Curve:
        return theory.dpsgd_schedule([(sigma * factor, rate, n) for sigma, rate, n in phases])

    # The answer lies between those for the noisiest and the least noisy phase held throughout.
    rates = [rate for _, rate, _ in phases]
    steps, sigmas = sum(n for _, _, n in phases), [sigma for sigma, _, _ in phases]
    low = least_scale([(max(sigmas), min(rates), steps)], epsilon, delta)
    high = least_scale([(min(sigmas), max(rates), steps)], epsilon, delta)
    if low == 0 or high < 1.005 * low:
        return low
    return theory.calibrate(scaled, low / 1.01, high * 1.01, epsilon=epsilon, delta=delta).parameter


def spread_over_steps(
    indices: Sequence[int], probed: Sequence[int], mus: Sequence[float]
) -> list[float]:
    """μ at every step: between two probes, the smaller of theirs."""
    values = np.array(mus)
    after = np.searchsorted(probed, indices, side="left").clip(max=len(probed) - 1)
    before = (np.searchsorted(probed, indices, side="right") - 1).clip(min=0)
    return list(np.minimum(values[before], values[after]).tolist())
