"""Where a record shows without noise: in numbers that get none, or in a step that it silences."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.noise import ChannelNoise
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    Step,
    StepChannel,
    StepFailedError,
    StepSkippedError,
    Update,
    norm,
)

_MOST_WATCHED = 4096
_MOST_SUSPECTS, _SURE = 4, 1e-7


@dataclass(frozen=True)
class Exposure:
    """Tensors that told the canary's presence in every one of `trials` fresh pairs of steps."""

    whole: tuple[StepChannel, ...]
    """No coordinate of these gets noise."""
    partial: tuple[StepChannel, ...]
    canary: Canary
    trials: int


class ExposureSearch:
    """Collects the canary that moves most of the coordinates that were constant over seeds."""

    def __init__(self, noise: Mapping[StepChannel, ChannelNoise]) -> None:
        self._noise = noise
        self._noisy = {channel for channel, one in noise.items() if one.deviation > 0}
        self._canary: Canary | None = None
        self._places: dict[StepChannel, Array] = {}

    def consider(self, canary: Canary, update: Update) -> None:
        places = {}
        for channel in filter(self._counts, update):
            if (noise := self._noise.get(channel)) is None:
                moved = (update[channel] != 0) & self._trained(channel, update)
            elif noise.constant.any():
                moved = noise.constant & (update[channel] != noise.mean)
            else:
                continue
            if moved.any():
                places[channel] = np.flatnonzero(moved)[:_MOST_WATCHED]
        if self._rank(places) > self._rank(self._places):
            self._canary, self._places = canary, places

    def confirm(
        self, step: Step, base: Batch, seeds: Iterator[int], trials: int
    ) -> Exposure | None:
        """Fresh seeds tell a leak from coordinates that were constant by rounding or by chance."""
        places, canary = self._places, self._canary
        if canary is None:
            return None
        for _ in range(trials):
            without, present = step(base, next(seeds)), step(base.plus(canary), next(seeds))
            places = {
                channel: where
                for channel, where in places.items()
                if self._moved(channel, where, without) == 0
                and self._moved(channel, where, present) >= 0.5
            }
            if not places:
                return None
        whole = tuple(channel for channel in places if channel not in self._noisy)
        partial = tuple(channel for channel in places if channel in self._noisy)
        return Exposure(whole, partial, canary, trials)

    def _rank(self, places: Mapping[StepChannel, Array]) -> tuple[int, int]:
        return len(places.keys() - self._noisy), sum(map(len, places.values()))

    def _moved(self, channel: StepChannel, where: Array, update: Update) -> float:
        """The share of those coordinates that differ from their constant values."""
        usual = self._noise[channel].mean.ravel()[where] if channel in self._noise else 0
        values = update[channel].ravel()[where] if channel in update else 0
        return float(np.mean(values != usual))

    def _counts(self, channel: StepChannel) -> bool:
        gradient, weight = (
            StepChannel(kind, channel.name) for kind in (ChannelKind.GRADIENT, ChannelKind.WEIGHT)
        )
        if channel.kind is ChannelKind.GRADIENT:
            # Noise may still be added to the weights, after the optimizer has had the gradient.
            bare = weight in self._noise and bool(self._noise[weight].constant.any())
            return channel in self._noisy and bare
        if channel.kind is ChannelKind.WEIGHT:
            return gradient not in self._noisy
        if channel.kind is ChannelKind.VARIABLE:
            container = channel.name.rpartition("[")[0]
            beside = {other.name.rpartition("[")[0] for other in self._noisy}
            return channel in self._noisy or (bool(container) and container in beside)
        return channel not in self._noisy

    @staticmethod
    def _trained(channel: StepChannel, update: Update) -> bool:
        """False for a snapshot of the model, which is copied now and then but never trained."""
        with_gradient = {other.name for other in update if other.kind is ChannelKind.GRADIENT}
        return (
            channel.kind is not ChannelKind.WEIGHT
            or not with_gradient
            or channel.name in with_gradient
        )


@dataclass(frozen=True)
class Silence:
    """In `trials` fresh pairs, the step was silent with the canary and never without it."""

    canary: Canary
    trials: int
    """0 where the silence was excused, or came with an ordinary record too."""
    harmless: bool = False
    """Whether that is known to be why."""

    def p_value(self, mu: float) -> float:
        return min(1.0, _MOST_SUSPECTS * chance_of_no_error(mu, self.trials))


def chance_of_no_error(mu: float, pairs: int) -> float:
    """Under μ-Gaussian DP, no test has TPR × (1 − FPR) above Φ(μ/2)²."""
    return float(float(special.ndtr(mu / 2)) ** (2 * pairs))


def trials_to_show(mu: float, most: int) -> int:
    """Pairs of trials after which a step with this μ can hardly have been lucky."""
    surprise = -2 * float(special.log_ndtr(mu / 2))
    return min(most, math.ceil(-math.log(_SURE) / max(surprise, 1e-9)))


class SilenceSearch:
    """Runs the canaries of a probe, and sets aside those that silence the step."""

    def __init__(
        self,
        step: Step,
        base: Batch,
        noise: Mapping[StepChannel, ChannelNoise],
        seeds: Iterator[int],
    ) -> None:
        self._step, self._base, self._seeds = step, base, seeds
        self._noise = {channel: one for channel, one in noise.items() if one.deviation > 0}
        self._suspects: list[Canary] = []

    def run(self, canary: Canary, seed: int, without: Update) -> Update:
        """`without` is the update on the base batch under the same seed."""
        batch = self._base.plus(canary)
        update = self._try(batch, seed)
        if update is not None and not self._lost_its_noise(update, without):
            return update
        if update is not None and not self._same(update, self._try(batch, next(self._seeds))):
            return update
        if self._noise and canary not in self._suspects:
            self._suspects.append(canary)
        raise StepFailedError("the canary silences the step")

    def confirm(self, excused: Callable[[Batch], bool | None], trials: int) -> Silence | None:
        """Tries the mildest suspects, which lie furthest from overflow, and then the wildest."""
        suspects = sorted(self._suspects, key=lambda canary: abs(canary.amount))
        del suspects[_MOST_SUSPECTS - 1 : -1]
        found: Silence | None = None
        for canary in suspects:
            batch = self._base.plus(canary)
            with suppress(StepFailedError):
                silent = self._try(batch, next(self._seeds))
                if not self._always_tells(batch, silent, min(trials, 4)):
                    continue
                if (excuse := excused(batch)) or self._silent_by_size(silent):
                    found = found or Silence(canary, 0, harmless=True)
                elif excuse is None:
                    found = Silence(canary, 0)
                elif self._always_tells(batch, silent, trials):
                    return Silence(canary, trials)
        return found

    def _always_tells(self, batch: Batch, silent: Update | None, trials: int) -> bool:
        return all(
            self._same(silent, self._try(batch, next(self._seeds)))
            and not self._same(silent, self._try(self._base, next(self._seeds)))
            for _ in range(trials)
        )

    def _silent_by_size(self, silent: Update | None) -> bool:
        """A loop may refuse a size that its sampler never gives, or hardly ever."""
        batches = (Batch((*self._base.rows, row)) for row in self._base.rows[:4])
        return all(self._same(silent, self._try(batch, next(self._seeds))) for batch in batches)

    def _try(self, batch: Batch, seed: int) -> Update | None:
        try:
            return self._step(batch, seed)
        except StepSkippedError:
            return None

    def _lost_its_noise(self, update: Update, without: Update) -> bool:
        """Whether the two lie further apart than the same noise would leave them."""
        if not self._noise:
            return False
        channel, noise = max(self._noise.items(), key=lambda item: item[1].mean.size)
        length = noise.deviation * math.sqrt(noise.mean.size)
        return norm(update[channel] - without[channel]) > length / 2

    def _same(self, one: Update | None, other: Update | None) -> bool:
        if one is None or other is None:
            return one is other
        return all(np.array_equal(one[channel], other[channel]) for channel in self._noise)
