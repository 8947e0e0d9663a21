"""How far one record moves a step's update, in units of the step's noise: the step's μ."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.noise import Scale
from dpaudit.attacks.gradients.step import Array, Batch, Channel, Kind, Step, Update, dot, norm

_PAIRS = 10


@dataclass(frozen=True)
class Tensor:
    """What was measured in one channel, in the channel's own units."""

    channel: Channel
    shift: float
    """How far one copy of the canary moves it."""
    noise: float


@dataclass(frozen=True)
class Effect:
    """The effect of the strongest canary found."""

    canary: Canary
    mu: float
    mu_lower: float
    """A lower confidence bound, which holds for white Gaussian noise."""
    tensors: tuple[Tensor, ...]
    exact: bool
    """Whether equal seeds cancelled the noise. If not, many copies had to outweigh it."""
    saturated: bool
    """Whether unlike canaries reached the same size, as they do under one clip norm."""
    separately: bool
    """Whether they reached the same size in every single tensor."""
    additive: bool | None
    """Whether its effect was the same in another batch. None if that was not tried."""


class Ruler:
    """Measures changes of the update against its noise."""

    def __init__(self, scales: Mapping[Channel, Scale]) -> None:
        self.scales = scales

    def profile(self, change: Update) -> Array:
        """The length of `change` in each channel, in standard deviations of the noise."""
        return np.array([norm(change[c]) / scale.estimate for c, scale in self.scales.items()])

    def length(self, change: Update) -> float:
        return norm(self.profile(change))

    def differ(self, first: Update, second: Update, share: float) -> bool:
        return self.length(first.minus(second, self.scales)) > share * self.length(first)

    def direction(self, change: Update, *, cautious: bool = True) -> dict[Channel, Array]:
        """The matched filter for `change`, scaled so that the noise along it has deviation 1.

        With `cautious`, tensors whose noise is known only loosely count for less.
        """
        weights = {c: (s.upper if cautious else s.estimate) ** -2 for c, s in self.scales.items()}
        spread = math.hypot(
            *(norm(change[c]) * weights[c] * scale.estimate for c, scale in self.scales.items())
        )
        return {c: change[c] * (weight / max(spread, 1e-300)) for c, weight in weights.items()}

    def most_noise(self, direction: Mapping[Channel, Array]) -> float:
        """The upper confidence bound on the noise's deviation along `direction`."""
        return math.hypot(*(norm(direction[c]) * scale.upper for c, scale in self.scales.items()))

    def least(self, change: Update) -> float:
        """A lower confidence bound on the length of a change that the seeds do not move."""
        direction = self.direction(change)
        return change.along(direction) / max(self.most_noise(direction), 1e-300)


def plateau(profiles: Mapping[Canary, Array]) -> tuple[bool, bool]:
    """`saturated` and `separately`, from the profile of each canary that was tried."""
    top = max(profiles.values(), key=norm)
    level = {c: one for c, one in profiles.items() if norm(one) > 0.995 * norm(top)}
    saturated = len({canary.row for canary in level}) >= min(3, max(2, len(profiles) // 2))
    saturated = saturated and not _level_off_below(profiles, 0.9 * norm(top))
    # Under one clip norm, a canary that falls short in one tensor makes up for it in another.
    alike = all((one - top).max() < 0.005 * norm(top) for one in level.values())
    return saturated, saturated and alike and int(np.count_nonzero(top)) > 1


def _level_off_below(profiles: Mapping[Canary, Array], ceiling: float) -> bool:
    """Whether many canaries share a lower clip norm, which those at the top then escape."""
    sizes = {canary: size for canary, one in profiles.items() if 0 < (size := norm(one)) < ceiling}
    return any(
        len({canary.row for canary, size in sizes.items() if abs(size / level - 1) < 1e-3}) >= 4
        for level in sizes.values()
    )


class Contrast:
    """A step on a batch with and without copies of a canary, under one seed."""

    def __init__(self, step: Step, base: Batch, ruler: Ruler, copies: int, ratio: float) -> None:
        self._step, self._base, self._ruler = step, base, ruler
        self.copies, self._ratio = copies, ratio

    def per_copy(self, present: Update, without: Update) -> Update:
        change = present.minus(without, self._ruler.scales, self._ratio)
        return (
            change if self.copies == 1 else Update({c: v / self.copies for c, v in change.items()})
        )

    def run(self, canary: Canary, seed: int) -> Update:
        present = self._step(self._base.plus(canary, self.copies), seed)
        return self.per_copy(present, self._step(self._base, seed))

    def averaged(self, canary: Canary, seeds: Iterator[int], pairs: int = _PAIRS) -> Update:
        total = self.run(canary, next(seeds))
        for _ in range(pairs - 1):
            change = self.run(canary, next(seeds))
            total = Update({channel: total[channel] + change[channel] for channel in total})
        return Update({channel: values / pairs for channel, values in total.items()})

    def shift_along(
        self,
        direction: Mapping[Channel, Array],
        canary: Canary,
        seeds: Iterator[int],
        level: float,
        pairs: int = _PAIRS,
    ) -> tuple[dict[Channel, float], float]:
        """The mean shift per channel on fresh seeds, and Student's lower bound on their sum.

        A clipped record cannot pass its clip norm on average either, however the seeds couple.
        """
        changes = (self.run(canary, next(seeds)) for _ in range(pairs))
        shifts = np.array([[dot(one[c], direction[c]) for c in direction] for one in changes])
        totals = shifts.sum(axis=1)
        error = float(totals.std(ddof=1)) / math.sqrt(pairs)
        lower = float(totals.mean()) + float(special.stdtrit(pairs - 1, level)) * error
        return dict(zip(direction, shifts.mean(axis=0).tolist(), strict=True)), lower


def gradient_share(effect: Effect) -> float:
    """μ without any adaptive clip norm, as a share of μ with it."""
    parts = {t.channel: t.shift / t.noise for t in effect.tensors}
    rest = [part for channel, part in parts.items() if channel.kind is not Kind.CLIP_NORM]
    return math.hypot(*rest) / max(math.hypot(*parts.values()), 1e-300)
