"""Records that silence a step: with one in the batch, it is skipped or draws no noise."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.noise import Noise
from dpaudit.attacks.gradients.step import (
    Batch,
    Channel,
    Step,
    StepFailedError,
    StepSkippedError,
    Update,
    norm,
)

_MOST_SUSPECTS, _SURE = 4, 1e-7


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
        self, step: Step, base: Batch, noise: Mapping[Channel, Noise], seeds: Iterator[int]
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
