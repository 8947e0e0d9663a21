"""State that one step leaves to the next, which a record moves and no noise touches.

Most such state is harmless, like the last loss. It leaks only if the next update depends on it, as
with error feedback. So it is planted before a step that does not hold the record.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.noise import NoiseUnits, noise_ratio
from dpaudit.attacks.gradients.step import Batch, StepFailedError, Update
from dpaudit.attacks.gradients.trials import StepTrials

# In standard deviations of the noise. Less is rounding.
_FAINT = 0.01
_MOST_NAMES_TRIED = 24


class KeptValue(NamedTuple):
    """A value that a step changed. Equal values have equal digests."""

    name: str
    digest: Hashable
    value: Any


KeptValues = Mapping[Hashable, KeptValue]


class StepMemory(Protocol):
    """Access to what a step keeps."""

    def kept(self, batch: Batch, seed: int, /) -> KeptValues: ...

    def inheriting(self, kept: KeptValues, batch: Batch, seed: int, /) -> Update:
        """The step from its usual state, but for these values."""


@dataclass(frozen=True)
class Carry:
    """The canary's trace in `names` reached the next step. It showed in `trials` fresh pairs."""

    canary: Canary
    names: tuple[str, ...]
    trials: int
    mu_lower: float
    """A lower bound on its effect in both steps together, or 0 if that was not steady."""
    noise_ratio: float | None
    """The factor by which it multiplies the next step's noise, if it does."""


class CarrySearch:
    """For a step whose noise cancels under one seed."""

    def __init__(self, trials: StepTrials, memory: StepMemory, units: NoiseUnits) -> None:
        self._step, self._memory, self._units = trials.step, memory, units
        self._base, self._pair, self._without = trials.base, trials.pair, trials.without
        self._seeds, self._trials = trials.seeds, trials.proofs

    def worst(self, canaries: Iterable[Canary]) -> Carry | None:
        """The canary that carries most, confirmed under fresh seeds."""
        found: list[tuple[Carry, KeptValues, KeptValues]] = []
        with suppress(StepFailedError):
            usual = [self._memory.kept(self._base, seed) for seed in self._pair]
            for canary in canaries:
                with suppress(StepFailedError):
                    absent, present = self._traces(canary, usual)
                    carry = self._measure(canary, absent, present) if present else None
                    if carry and self._survives(usual, absent, present):
                        found.append((carry, absent, present))
        if not found:
            return None
        carry, absent, present = max(found, key=lambda f: (bool(f[0].noise_ratio), f[0].mu_lower))
        sides = (self._base, absent), (self._base.plus(carry.canary), present)
        with suppress(StepFailedError):
            if all(
                _agree(self._memory.kept(batch, next(self._seeds)), expected, present)
                for _ in range(self._trials)
                for batch, expected in sides
            ):
                return carry
        return None

    def _traces(self, canary: Canary, usual: list[KeptValues]) -> tuple[KeptValues, KeptValues]:
        """The values that follow the canary and not the seed: without it, and with it."""
        left = [self._memory.kept(self._base.plus(canary), seed) for seed in self._pair]
        places = [
            place
            for place in left[0]
            if _agree(usual[0], usual[1], [place])
            and _agree(left[0], left[1], [place])
            and not _agree(usual[0], left[0], [place])
        ]
        absent = {place: usual[0][place] for place in places if place in usual[0]}
        return absent, {place: left[0][place] for place in places}

    def _measure(self, canary: Canary, absent: KeptValues, present: KeptValues) -> Carry | None:
        before, after = [self._next(absent, 0)], [self._next(present, 0)]
        if self._units.length(change := self._minus(after[0], before[0])) < _FAINT:
            return None
        before.append(self._next(absent, 1))
        after.append(self._next(present, 1))
        noise = self._minus(*before)
        ratio, mu = noise_ratio(noise, self._minus(*after)), 0.0
        same_noise = not self._units.differ(noise, self._minus(*self._without), 1e-3)
        if same_noise and not self._units.differ(change, self._minus(after[1], before[1]), 0.01):
            own = self._step(self._base.plus(canary), self._pair[0])
            mu = math.hypot(*map(self._units.least, (self._minus(own, self._without[0]), change)))
        return Carry(canary, self._culprits(absent, present, before[0]), self._trials, mu, ratio)

    def _survives(self, usual: list[KeptValues], absent: KeptValues, present: KeptValues) -> bool:
        """Whether it also shows once counters and flags have moved on, which may clear it."""
        rest = {
            place: one
            for place, one in usual[0].items()
            if place not in present and _agree(usual[0], usual[1], [place])
        }
        updates = (self._next({**rest, **side}, 0) for side in (absent, present))
        return self._units.length(self._minus(*updates)) >= _FAINT

    def _culprits(self, absent: KeptValues, present: KeptValues, usual: Update) -> tuple[str, ...]:
        """The names that move the next step by themselves."""
        names = []
        for name in list(dict.fromkeys(one.name for one in present.values()))[:_MOST_NAMES_TRIED]:
            own = {place: one for place, one in present.items() if one.name == name}
            with suppress(StepFailedError):
                change = self._minus(self._next({**absent, **own}, 0), usual)
                names += [name] * (self._units.length(change) >= _FAINT)
        return tuple(names)

    def _next(self, kept: KeptValues, side: int) -> Update:
        return self._memory.inheriting(kept, self._base, self._pair[side])

    def _minus(self, first: Update, second: Update) -> Update:
        return first.minus(second, self._units.scales)


def _agree(first: KeptValues, second: KeptValues, places: Iterable[Hashable]) -> bool:
    def digests(kept: KeptValues) -> list[Hashable]:
        return [kept[place].digest if place in kept else None for place in places]

    return digests(first) == digests(second)
