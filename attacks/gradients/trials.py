"""What the attacks on one step share: a base batch, its noise, and its updates under two seeds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary, opening_canaries
from dpaudit.attacks.gradients.exposure import (
    Exposure,
    ExposureSearch,
    SilenceSearch,
    trials_to_show,
)
from dpaudit.attacks.gradients.noise import ChannelNoise
from dpaudit.attacks.gradients.plan import ProbePlan
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    Step,
    StepChannel,
    StepFailedError,
    Update,
    norm,
)

# In deviations of the noise: a change that may be rounding, and one that surely is not.
_FAINT, _CLEAR = 1e-5, 0.02


class StepTrials:
    """`without` holds the updates on `base` under the seeds of `pair`. `seeds` are fresh ones."""

    def __init__(self, step: Step, plan: ProbePlan, base: Batch | None = None) -> None:
        self.step, self.plan, self.effort = step, plan, plan.effort
        self.rng = np.random.Generator(np.random.PCG64(plan.seed))
        self.seeds: Iterator[int] = count(int(self.rng.integers(2**31)))
        self.base = base or self.random_batch(plan.batch_size)
        self.pair = next(self.seeds), next(self.seeds)
        self.without = [step(self.base, seed) for seed in self.pair]
        self.adaptive = any(channel.kind is ChannelKind.CLIP_NORM for channel in self.without[0])
        if self.adaptive:
            self.base = self._unclipped_batch()
            self.without = [step(self.base, seed) for seed in self.pair]
        self.noise = {channel: ChannelNoise(values) for channel, values in self.without[0].items()}
        for channel, one in self.noise.items():
            one.add(self.without[1][channel])
        self.draws = self.effort.draws_for(self.without[0])
        self.add_draws(self.noise, self.draws - 2)
        self.noisy = {channel: one for channel, one in self.noise.items() if one.deviation > 0}
        self._exposures = ExposureSearch(self.noise)
        self.silences = SilenceSearch(step, self.base, self.noise, self.seeds)
        self.canaries = self.fitting([*plan.favourites, *opening_canaries(plan.records, self.rng)])

    @property
    def proofs(self) -> int:
        """Pairs of trials after which an attack that never errs has not been lucky."""
        return trials_to_show(self.plan.bar, 4 * self.effort.proofs)

    def fresh(self, batch: Batch) -> Update:
        return self.step(batch, next(self.seeds))

    def fresh_noise(
        self, channels: Iterable[StepChannel], draws: int
    ) -> dict[StepChannel, ChannelNoise]:
        first = self.fresh(self.base)
        noise = {channel: ChannelNoise(first[channel]) for channel in channels}
        self.add_draws(noise, draws - 1)
        return noise

    def add_draws(
        self, noise: Mapping[StepChannel, ChannelNoise], draws: int, batch: Batch | None = None
    ) -> None:
        for _ in range(draws):
            update = self.fresh(batch or self.base)
            for channel, one in noise.items():
                one.add(update[channel])

    def size(self, channels: Iterable[StepChannel]) -> int:
        return sum(self.noise[channel].mean.size for channel in channels)

    def copies_to_outweigh(self, channels: Iterable[StepChannel]) -> int:
        """Of a canary, where no seed cancels the noise."""
        return min(8 * math.isqrt(self.size(channels)), self.effort.most_copies)

    def fitting(self, canaries: Iterable[Canary]) -> list[Canary]:
        return list(dict.fromkeys(c.for_tokens() if self.plan.tokens else c for c in canaries))

    def random_batch(self, size: int) -> Batch:
        records = self.plan.records
        return Batch(tuple(self.rng.choice(records, min(size, records), replace=False).tolist()))

    def present(self, canary: Canary, side: int, copies: int = 1) -> Update:
        """The update with the canary, under the seed of `without[side]`."""
        if copies > 1:
            return self.step(self.base.plus(canary, copies), self.pair[side])
        update = self.silences.run(canary, self.pair[side], self.without[side])
        self._exposures.consider(canary, update)
        return update

    def telling_updates(self) -> list[Update] | None:
        """With one canary, under both seeds. One that the model already fits has no gradient."""
        best: tuple[float, Canary, Update] | None = None
        for canary in self.canaries[: self.effort.most_canaries]:
            with suppress(StepFailedError):
                update = self.present(canary, 0)
                if (size := self._size_of_change(update)) > (best[0] if best else _FAINT):
                    best = size, canary, update
                if best is not None and size > _CLEAR:
                    return [update, self.present(canary, 1)]
        with suppress(StepFailedError):
            return None if best is None else [best[2], self.present(best[1], 1)]
        return None

    def exposure(self) -> Exposure | None:
        """Among the canaries that have been run."""
        with suppress(StepFailedError):
            return self._exposures.confirm(self.step, self.base, self.seeds, self.effort.proofs)
        return None

    def exposure_in_small_batch(self) -> Exposure | None:
        """One record leaves many gradients at 0, where faulty code may add no noise."""
        if not self.effort.climbs or self.plan.fixed_size:
            return None
        base = self.random_batch(1)
        with suppress(StepFailedError):
            noise = {channel: ChannelNoise(values) for channel, values in self.fresh(base).items()}
            self.add_draws(noise, 3, base)
            search = ExposureSearch(noise)
            for canary in self.canaries[:3]:
                search.consider(canary, self.fresh(base.plus(canary)))
            return search.confirm(self.step, base, self.seeds, self.effort.proofs)
        return None

    def stored_noise(self) -> Array | None:
        """Noise that was drawn before the step is deaf to seeds, but remains without records."""
        kinds = (ChannelKind.GRADIENT, ChannelKind.WEIGHT, ChannelKind.VARIABLE)
        views = ([c for c in self.noise if c.kind is kind] for kind in kinds)
        if not (view := next(filter(None, views), None)):
            return None
        channel = max(view, key=lambda one: self.noise[one].mean.size)
        for row in self.base.rows[:3]:
            with suppress(StepFailedError):
                once, twice = (self.step(Batch((row,) * n), 0)[channel] for n in (1, 2))
                rest = 2 * once - twice
                if 1e-4 * norm(rest) < norm(twice - once) < 0.5 * norm(rest):
                    return np.array(rest.ravel()[:256])
        return None

    def _unclipped_batch(self) -> Batch:
        """An adaptive clip norm tells most of a clipped canary among records that are not."""

        def growth(batch: Batch) -> float:
            update = self.step(batch, self.pair[0])
            return sum(float(v.sum()) for c, v in update.items() if c.kind is ChannelKind.CLIP_NORM)

        rows = self.base.rows
        return min((Batch((row,) * len(rows)) for row in rows[: self.effort.canaries]), key=growth)

    def _size_of_change(self, update: Update) -> float:
        """In standard deviations of the noise. Without any noise, every change is clear."""
        without = self.without[0]
        if noisy := {
            c: n.deviation for c, n in self.noisy.items() if c.kind is not ChannelKind.CLIP_NORM
        }:
            return max(norm(update[c] - without[c]) / deviation for c, deviation in noisy.items())
        return math.inf if any((update[c] != without[c]).any() for c in update) else 0.0
