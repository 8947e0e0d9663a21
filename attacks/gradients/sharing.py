"""Noise that parts of one update have in common, so that their difference has less of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.effect import lower_mean
from dpaudit.attacks.gradients.noise import (
    SURE_SCORE,
    ChannelNoise,
    adjacent_slices,
    correlation_between,
    upper_deviation,
)
from dpaudit.attacks.gradients.step import Array, StepChannel, Update, cosine, norm
from dpaudit.attacks.gradients.trials import StepTrials

_MOST_COMPARED, _MOST_COORDINATES = 48, 20_000
# Two coordinates have one draw if their ratio holds to this share under all of so many seeds.
_TWIN_GAP, _TWIN_SEEDS = 1e-3, 5
# A smaller part of a record's effect may be rounding.
_FAINT = 0.01
_PROOF, _DOUBT = 1e-8, 1e-3


@dataclass(frozen=True)
class Sharing:
    """Noise that two tensors, or two parts of one, have in common while their signal differs."""

    names: tuple[str, ...]
    correlation: float
    proved: bool = True


def find_sharing(
    noise: Mapping[StepChannel, ChannelNoise], channels: Sequence[StepChannel], signal: Update
) -> Sharing | None:
    """The plain cases. Work done after the noise correlates the signal too, and is not reported."""
    for channel in channels:
        correlation, axis, count = noise[channel].adjacent_correlation()
        if correlation > 0.999 and count >= 8 and signal[channel].ndim:
            even, odd = adjacent_slices(signal[channel], axis)
            if norm(even - odd) > 0.2 * norm(even):
                return Sharing((channel.name,), correlation)
    for first, second, correlation in _correlated(noise, channels):
        length = min(signal[first].size, signal[second].size)
        signals = (signal[channel].ravel()[:length] for channel in (first, second))
        if abs(cosine(*signals) - correlation) > 0.1:
            return Sharing((first.name, second.name), correlation)
    return None


def _correlated(
    noise: Mapping[StepChannel, ChannelNoise], channels: Sequence[StepChannel]
) -> Iterator[tuple[StepChannel, StepChannel, float]]:
    for first, second in combinations(channels[:_MOST_COMPARED], 2):
        correlation, p_value = correlation_between(noise[first], noise[second])
        if abs(correlation) > 0.2 and p_value < 2 * math.exp(-(SURE_SCORE**2) / 2):
            yield first, second, correlation


class _Cancellation(NamedTuple):
    """A direction along which shared noise should cancel, and the μ that is expected there."""

    names: tuple[str, ...]
    correlation: float
    direction: dict[StepChannel, Array]
    mu: float


class SharingSearch:
    """Where gradients are alike, shared noise looks like a copy of one release, as an average is.

    A copy tells nothing more than its source. So the one is subtracted from the other, and the
    canary's effect on what is left is measured against fresh noise.
    """

    def __init__(self, trials: StepTrials, canary: Canary, channels: Sequence[StepChannel]) -> None:
        self._step, self._noise, self._seeds = trials.step, trials.noise, trials.seeds
        self._present, self._absent, self._channels = (
            trials.base.plus(canary),
            trials.base,
            channels,
        )
        self._signal = self._step(self._present, trials.pair[0]).minus(trials.without[0], channels)

    def beyond(self, bar: float, most_draws: int) -> Sharing | None:
        """Sharing that takes the step's μ past `bar`."""
        leads = [*self._twins(self._channels), *self._pairs(self._channels)]
        best = max(leads, key=lambda lead: lead.mu, default=None)
        return self._confirm(best, bar, most_draws) if best and best.mu > bar else None

    def _twins(self, channels: Sequence[StepChannel]) -> Iterator[_Cancellation]:
        """Coordinates that get one and the same draw, wherever they lie and at whatever scale."""

        def flat(update: Update) -> Array:
            whole = (np.broadcast_to(update[c], self._noise[c].mean.shape) for c in channels)
            return np.concatenate([one.ravel()[:_MOST_COORDINATES] for one in whole], dtype=float)

        draws = np.array(
            [flat(self._step(self._absent, next(self._seeds))) for _ in range(_TWIN_SEEDS)]
        )
        draws = draws[1:] - draws[0]
        scales = np.linalg.norm(draws, axis=0) * np.sign(draws[0])
        live = np.flatnonzero(scales)
        order = live[np.argsort(draws[1, live] / scales[live], kind="stable")]
        units = draws[:, order] / scales[order]
        alike = np.linalg.norm(np.diff(units), axis=0) < _TWIN_GAP
        first, second = order[:-1][alike], order[1:][alike]
        signal = flat(self._signal)
        own, other = signal[first] / scales[first], signal[second] / scales[second]
        if norm(rest := other - own) <= _FAINT * norm(own):
            return
        weights = np.zeros(len(signal))
        weights[second] += rest / scales[second]
        weights[first] -= rest / scales[first]
        direction, start = {}, 0
        for channel in channels:
            mean = self._noise[channel].mean
            part = weights[start : (start := start + min(mean.size, _MOST_COORDINATES))]
            if part.any():
                direction[channel] = np.pad(part, (0, mean.size - part.size)).reshape(mean.shape)
        sign = float(np.sign(np.sign(scales[first] * scales[second]).sum() + 0.5))
        yield _Cancellation(tuple(channel.name for channel in direction), sign, direction, math.inf)

    def _pairs(self, channels: Sequence[StepChannel]) -> Iterator[_Cancellation]:
        """The matched filter for two tensors whose noise is partly the same."""
        for first, second, correlation in _correlated(self._noise, channels):
            if self._signal[first].shape != self._signal[second].shape:
                continue
            deviations = [self._noise[channel].deviation for channel in (first, second)]
            own, other = self._signal[first] / deviations[0], self._signal[second] / deviations[1]
            rest, left = other - correlation * own, max(1 - correlation**2, _FAINT**2)
            direction = {
                first: (own - correlation * rest / left) / deviations[0],
                second: rest / left / deviations[1],
            }
            mu = math.hypot(norm(own), norm(rest) / math.sqrt(left))
            yield _Cancellation((first.name, second.name), correlation, direction, mu)

    def _confirm(self, lead: _Cancellation, bar: float, most_draws: int) -> Sharing | None:
        """It assumes nothing of how the coordinates' noise is related."""
        draws = min(16, most_draws)
        while draws < most_draws and lead.mu < 1.2 * bar * upper_deviation(1, draws - 1, _PROOF):
            draws = min(2 * draws, most_draws)
        seeds = [next(self._seeds) for _ in range(draws)]
        absent = np.array([self._step(self._absent, seed).along(lead.direction) for seed in seeds])
        present = [self._step(self._present, seed).along(lead.direction) for seed in seeds[:16]]
        shifts = np.array(present) - absent[: len(present)]

        def passes(level: float) -> bool:
            most_noise = upper_deviation(float(absent.std(ddof=1)), draws - 1, level)
            return lower_mean(shifts, level) > bar * most_noise

        return Sharing(lead.names, lead.correlation, passes(_PROOF)) if passes(_DOUBT) else None
