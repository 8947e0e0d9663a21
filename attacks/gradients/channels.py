"""Which tensors carry a step's release, each counted once.

Momentum, Adam's state and averaged copies repeat the noisy gradient. Counting them beside it would
overstate what one record reveals; leaving a channel out can only understate it.
"""

import math
from collections.abc import Iterable, Mapping

from dpaudit.attacks.gradients.noise import ChannelNoise, correlation_between
from dpaudit.attacks.gradients.step import ChannelKind, StepChannel, Update, cosine, norm

# In deviations of the noise. Rounding alone can set a smaller effect apart from its gradient's.
_ROUNDING = 1e-3
STEADY = 0.02
"""A canary's effect is steady if two seeds give it to within this share."""


class Channels:
    """`first` and `second` are one canary's effect under two seeds."""

    def __init__(
        self, noise: Mapping[StepChannel, ChannelNoise], first: Update, second: Update
    ) -> None:
        self._noise, self._first = noise, first
        self._noisy = [channel for channel, one in noise.items() if one.deviation > 0]
        self._signal, self._gap = {}, {}
        for channel in self._noisy:
            deviation = noise[channel].deviation
            self._signal[channel] = norm(first[channel] + second[channel]) / 2 / deviation
            # On a coarse grid, two seeds may give the very same effect by chance.
            gap = norm(first[channel] - second[channel]) / deviation
            self._gap[channel] = max(gap, noise[channel].grain)

    def wobble(self, channels: Iterable[StepChannel]) -> float:
        """How far the effect differs between the seeds, as a share of its size."""
        channels = [channel for channel in channels if channel.kind is not ChannelKind.CLIP_NORM]
        gap = math.hypot(*(self._gap[channel] for channel in channels))
        return gap / max(math.hypot(*(self._signal[channel] for channel in channels)), 1e-300)

    def released(self, *, white: bool = True) -> list[StepChannel]:
        """The channels to measure. With `white`, only those whose noise is white and Gaussian."""
        usable = [channel for channel in self._noisy if self._noise[channel].white or not white]
        trained = self._trained(usable)
        clip_norms = [
            c for c in usable if c.kind is ChannelKind.CLIP_NORM and self._noise[c].dof >= 30
        ]
        return self._without_copies(trained) + (clip_norms if trained else [])

    def with_copies(self) -> list[StepChannel]:
        """All that may be released. A variable that no record moves may just hold the noise."""
        trained = (ChannelKind.GRADIENT, ChannelKind.WEIGHT)
        return [c for c in self._trained(self._noisy) if c.kind in trained or self._signal[c] > 0]

    def _trained(self, usable: list[StepChannel]) -> list[StepChannel]:
        trained = self._one_view_each(usable)
        state = [c for c in usable if c.kind in (ChannelKind.OPTIMIZER, ChannelKind.VARIABLE)]
        # An adaptive rule bends the weights' noise, while its running mean keeps that as it was.
        if not trained or (self._steady(state) and not self._steady(trained)):
            trained = state
        if steady := self._steady(trained):
            trained = [c for c in trained if self.wobble([c]) < 10 * STEADY] or steady
        return trained

    def _steady(self, channels: list[StepChannel]) -> list[StepChannel]:
        return [c for c in channels if self._signal[c] > 0 and self.wobble([c]) < STEADY]

    def _one_view_each(self, usable: list[StepChannel]) -> list[StepChannel]:
        """A parameter's gradient, unless noise or data also reach its weights by another way."""
        chosen = {c.name: c for c in usable if c.kind is ChannelKind.GRADIENT}
        for weight in (channel for channel in usable if channel.kind is ChannelKind.WEIGHT):
            gradient = chosen.setdefault(weight.name, weight)
            faint = max(self._signal[gradient], self._signal[weight]) < _ROUNDING
            if gradient == weight or faint or not self._steady([weight]):
                continue
            same_size = self._noise[gradient].mean.size == self._noise[weight].mean.size
            if same_size and not 0.85 < self._signal[gradient] / self._signal[weight] < 1.15:
                chosen[weight.name] = weight
        return list(chosen.values())

    def _without_copies(self, channels: list[StepChannel]) -> list[StepChannel]:
        kept = [channel for channel in channels if channel.kind is ChannelKind.GRADIENT]
        others = [channel for channel in channels if channel.kind is not ChannelKind.GRADIENT]
        for channel in sorted(others, key=lambda one: self.wobble([one]) > STEADY / 10):
            if not any(self._repeats(channel, earlier) for earlier in kept):
                kept.append(channel)
        return kept

    def _repeats(self, channel: StepChannel, earlier: StepChannel) -> bool:
        one, other = self._noise[channel], self._noise[earlier]
        if one.mean.shape != other.mean.shape:
            return False
        correlation, _ = correlation_between(one, other)
        if abs(correlation) < 0.5:
            return False
        if self.wobble([channel]) > STEADY or self._signal[channel] == 0:
            return True
        return cosine(self._first[channel], self._first[earlier]) * correlation > 0.45
