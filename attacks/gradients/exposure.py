"""Numbers that a record moves and no noise touches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.noise import Noise
from dpaudit.attacks.gradients.step import Array, Batch, Channel, Kind, Step, Update

_MOST_WATCHED = 4096


@dataclass(frozen=True)
class Exposure:
    """Tensors that told the canary's presence in every one of `trials` fresh pairs of steps."""

    whole: tuple[Channel, ...]
    """No coordinate of these gets noise."""
    partial: tuple[Channel, ...]
    canary: Canary
    trials: int


class ExposureSearch:
    """Collects the canary that moves most of the coordinates that were constant over seeds."""

    def __init__(self, noise: Mapping[Channel, Noise]) -> None:
        self._noise = noise
        self._noisy = {channel for channel, one in noise.items() if one.deviation > 0}
        self._canary: Canary | None = None
        self._places: dict[Channel, Array] = {}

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
        places = self._places
        for _ in range(trials):
            if self._canary is None or not places:
                return None
            without, present = step(base, next(seeds)), step(base.plus(self._canary), next(seeds))
            places = {
                channel: where
                for channel, where in places.items()
                if self._moved(channel, where, without) == 0
                and self._moved(channel, where, present) >= 0.5
            }
        if self._canary is None or not places:
            return None
        whole = tuple(channel for channel in places if channel not in self._noisy)
        partial = tuple(channel for channel in places if channel in self._noisy)
        return Exposure(whole, partial, self._canary, trials)

    def _rank(self, places: Mapping[Channel, Array]) -> tuple[int, int]:
        return len(places.keys() - self._noisy), sum(map(len, places.values()))

    def _moved(self, channel: Channel, where: Array, update: Update) -> float:
        """The share of those coordinates that differ from their constant values."""
        usual = self._noise[channel].mean.ravel()[where] if channel in self._noise else 0
        values = update[channel].ravel()[where] if channel in update else 0
        return float(np.mean(values != usual))

    def _counts(self, channel: Channel) -> bool:
        gradient, weight = (Channel(kind, channel.name) for kind in (Kind.GRADIENT, Kind.WEIGHT))
        if channel.kind is Kind.GRADIENT:
            # Noise may still be added to the weights, after the optimizer has had the gradient.
            bare = weight in self._noise and bool(self._noise[weight].constant.any())
            return channel in self._noisy and bare
        if channel.kind is Kind.WEIGHT:
            return gradient not in self._noisy
        if channel.kind is Kind.VARIABLE:
            container = channel.name.rpartition("[")[0]
            beside = {other.name.rpartition("[")[0] for other in self._noisy}
            return channel in self._noisy or (bool(container) and container in beside)
        return channel not in self._noisy

    @staticmethod
    def _trained(channel: Channel, update: Update) -> bool:
        """False for a snapshot of the model, which is copied now and then but never trained."""
        with_gradient = {other.name for other in update if other.kind is Kind.GRADIENT}
        return channel.kind is not Kind.WEIGHT or not with_gradient or channel.name in with_gradient
