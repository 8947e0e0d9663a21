"""Whether the noise of one step reaches later ones, as in DP-FTRL, or in a loop that takes it back.

Momentum also carries noise into later updates, but it carries a record's gradient in just the same
way, since it sees only their sum. So the two responses are compared. Between steps the weights are
set back, and later gradients then owe nothing to earlier noise.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.effect import Effect
from dpaudit.attacks.gradients.noise import ChannelNoise
from dpaudit.attacks.gradients.plan import BRIEF_SERIES
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    StepChannel,
    cosine,
    dot,
    norm,
    sign_score,
)
from dpaudit.attacks.gradients.trials import StepTrials

# Taking back this share of a step's noise moves μ by about the 1% that is no finding.
_FAINT = 0.02
# In deviations of the noise. A smaller change may come of rounding.
_ROUNDING = 0.005
# Rules that adapt to the noisy gradient, as Adam does, are only this close to linear.
_NONLINEAR = 0.15
# A noisy clip norm or learning rate also changes later updates, but by far less than this.
_LOUD = 0.25
# Chance passes either about once in 10^7 comparisons, of which a probe makes up to some thousands.
_SURE_SCORE, _SURE_CHANCE = 5.5, 1e-7
# With so many products, `_SURE_SCORE` finds a correlation of 0.1.
_PRODUCTS = 3000
_MOST_CHANNELS, _MOST_COORDINATES = 48, 512
_LONGEST_FREE, _LONGEST_CARRY = 16, 8


@dataclass(frozen=True)
class StepSeries:
    """Consecutive steps. Where a seed is None, the generators run on from the step before."""

    steps: tuple[tuple[Batch, int | None], ...]
    coordinates: Mapping[StepChannel, Array]
    """What to read of each update."""
    rewound: frozenset[StepChannel]
    """What is set back after each step."""

    def read(self, update: Mapping[StepChannel, Array]) -> Array:
        return np.concatenate(
            [
                update[channel].ravel()[where] if channel in update else np.zeros(len(where))
                for channel, where in self.coordinates.items()
            ],
            dtype=np.float64,
        )


class Loop(Protocol):
    """Runs a series from the usual state. Each row is what one step changed."""

    def __call__(self, series: StepSeries, /) -> Array: ...


@dataclass(frozen=True)
class Dependence:
    """What a step leaves in the updates of the `steps` − 1 that follow it."""

    steps: int
    lag: int | None = None
    """After so many steps its noise is back in a way that its gradient is not."""
    carried: float = 0.0
    """The sum of a record's effects on later updates, as a share of that on its own."""
    gradient_returns: bool = False
    """Whether the record's gradient itself is back in a later update, without the noise."""


class _Response(NamedTuple):
    """A change of one update that comes back, as `share` of it, in the update `lag` steps later."""

    lag: int
    share: float
    error: float = 0.0


class DependenceSearch:
    """`seeded` says whether equal seeds cancel the noise."""

    def __init__(self, trials: StepTrials, loop: Loop, effect: Effect, *, seeded: bool) -> None:
        step, seeds, noisy = trials.step, trials.seeds, trials.noisy
        copies = 1 if seeded else trials.copies_to_outweigh(one.channel for one in effect.tensors)
        present = trials.base.plus(effect.canary, copies)
        self._loop, self._present, self._seeds, self._seeded = loop, present, seeds, seeded
        units = {
            t.channel: t.noise
            for t in effect.tensors
            if t.channel.kind is not ChannelKind.CLIP_NORM
        }
        seed, rows = next(seeds), present.rows
        update = step(present, seed)
        # A step may divide by the size of its batch, so a row unlike the canary takes its place.
        for usual in (*(Batch((*rows, row)) for row in rows[:3]), Batch(rows)):
            change = update.minus(step(usual, seed), noisy)
            if math.hypot(*(norm(change[c]) / units[c] for c in units)) > effect.mu / 4:
                break
        self._usual = usual
        # What follows both the record and the noise is made from the release, as momentum is.
        self._rewound = frozenset(
            channel
            for channel, one in noisy.items()
            if norm(change[channel]) / one.deviation
            > (_ROUNDING if seeded else math.sqrt(2 * one.mean.size) + 4)
        )
        read = [c for c in units if c in self._rewound or c.kind is not ChannelKind.VARIABLE]
        read = [c for c in read if not _bypasses_optimizer(c, change, noisy)] or list(units)
        strongest = sorted(read, key=lambda c: -norm(change[c]) / units[c])[:_MOST_CHANNELS]
        self._coordinates = {channel: _largest(change[channel]) for channel in strongest}
        sizes = [len(where) for where in self._coordinates.values()]
        self._units = np.repeat([units[channel] for channel in strongest], sizes)
        edges = np.cumsum([0, *sizes]).tolist()
        self._parts = [slice(None), *(slice(*pair) for pair in pairwise(edges))]

    def run(self, steps: int, most_steps: int, *, thorough: bool) -> Dependence:
        """Without `thorough`, the record is followed only as far as its noise is."""
        present, seeded = self._present, self._seeded
        seeds = [next(self._seeds) for _ in range(steps)]
        usual = self._updates(seeds if seeded else seeds[:_LONGEST_FREE])

        def change(place: int, length: int, *, of_noise: bool) -> Array:
            """In the updates from `place` on, when that step gets other noise, or the canary."""
            own = seeds[: place + length]
            if of_noise:
                own[place] = next(self._seeds)
            updates = self._updates(own, {} if of_noise else {place: present})
            return np.asarray(updates - usual[: len(own)])[place:]

        signal = usual[:0]
        if thorough or not seeded:
            signal = change(0, _LONGEST_CARRY if seeded else _LONGEST_FREE, of_noise=False)
        echoes = False
        # A tree of sums treats odd and even steps apart.
        for place, length in [(0, steps), (1, BRIEF_SERIES)] if seeded else []:
            if place and steps <= BRIEF_SERIES:
                break
            noise = change(place, length, of_noise=True)
            if not (lags := self._reached(noise, usual[place:])):
                continue
            echoes = True
            known = not place and max(lags) < len(signal)
            other = signal if known else change(place, max(lags) + 1, of_noise=False)
            if lag := self._unexplained(noise, other, lags):
                return Dependence(steps, lag)
        if len(signal) and (steps > BRIEF_SERIES or not seeded):
            length = len(signal) if echoes else min(steps, _LONGEST_FREE)
            for response in self._free_responses(length, most_steps, signal):
                if _differ(response, _share(signal, response.lag)):
                    return Dependence(steps, response.lag)
        if not seeded or echoes or not signal[:1].any():
            return Dependence(steps)
        returns = any(self._aligned(signal, lag) for lag in range(1, len(signal)))
        return Dependence(steps, None, _total([norm(one) for one in signal]), returns)

    def _updates(
        self, seeds: Sequence[int | None], batches: Mapping[int, Batch] | None = None
    ) -> Array:
        steps = tuple(((batches or {}).get(n, self._usual), seed) for n, seed in enumerate(seeds))
        return np.asarray(
            self._loop(StepSeries(steps, self._coordinates, self._rewound)) / self._units
        )

    def _reached(self, noise: Array, usual: Array) -> list[int]:
        """The lags at which other noise in the first step shows."""
        return [
            lag
            for lag in range(1, len(noise))
            if self._aligned(noise, lag) or _gain(noise, lag, usual[lag]) > _LOUD
        ]

    def _aligned(self, change: Array, lag: int) -> list[slice]:
        """The tensors in which the first change is back after `lag` steps."""
        return [
            part
            for part in self._parts
            if abs(_share(change[:, part], lag)) > _FAINT
            and norm(change[lag, part]) > _ROUNDING
            and _chance_of_angle(change[0, part], change[lag, part]) < _SURE_CHANCE
        ]

    def _unexplained(self, noise: Array, signal: Array, lags: list[int]) -> int | None:
        for lag in lags:
            parts = self._aligned(noise, lag)
            if not parts and _gain(noise, lag) > 2 * _gain(signal, lag):
                return lag
            for part in parts:
                moved = norm(signal[0, part]) > _FAINT * norm(signal[0])
                expected = _share(signal[:, part] if moved else signal, lag)
                if _differ(_Response(lag, _share(noise[:, part], lag)), expected):
                    return lag
        return None

    def _free_responses(self, steps: int, most_steps: int, signal: Array) -> Iterator[_Response]:
        """Under one seed for all steps, which shows noise that is drawn again from its own seed.

        It also needs no control of the noise, but it finds only what stands out from chance.
        """
        pairs = math.ceil(_PRODUCTS / ((steps - 1) * len(self._units)))
        runs = [
            self._updates([next(self._seeds), *[None] * (steps - 1)])
            for _ in range(2 * max(1, min(pairs, most_steps // (2 * steps))))
        ]
        noise = np.array(runs[::2]) - np.array(runs[1::2])
        # Under momentum, only the first step's noise is free of earlier noise.
        smoothed = abs(_share(signal, 1)) > 5 * _FAINT
        for lag in range(1, steps):
            starts = 1 if smoothed else steps - lag
            early, late = noise[:, :starts], noise[:, lag : lag + starts]
            if abs(score := sign_score(late, early)) > _SURE_SCORE:
                share = dot(early, late) / dot(early, early)
                yield _Response(lag, share, abs(share / score))


def _bypasses_optimizer(
    channel: StepChannel,
    change: Mapping[StepChannel, Array],
    noise: Mapping[StepChannel, ChannelNoise],
) -> bool:
    """Whether a weight shows more of a record than its gradient does. Momentum misses that part."""
    gradient = StepChannel(ChannelKind.GRADIENT, channel.name)
    if channel.kind is not ChannelKind.WEIGHT or not {channel, gradient} <= noise.keys():
        return False
    own, given = (norm(change[one]) / noise[one].deviation for one in (channel, gradient))
    return own > (1 + _NONLINEAR) * given


def _total(sizes: list[float]) -> float:
    """Of all but the first, as a share of it, if they go on falling as the last two do."""
    *_, before, last = sizes
    tail = 0.0
    if last > _FAINT * sizes[0]:
        tail = last**2 / (before - last) if last < before else math.inf
    return (sum(sizes[1:]) + tail) / sizes[0]


def _largest(values: Array) -> Array:
    flat = -np.abs(values.ravel())
    return np.argpartition(flat, min(_MOST_COORDINATES, flat.size) - 1)[:_MOST_COORDINATES]


def _share(change: Array, lag: int) -> float:
    if lag >= len(change) or not change[0].any():
        return 0.0
    return dot(change[0], change[lag]) / dot(change[0], change[0])


def _gain(change: Array, lag: int, update: Array | None = None) -> float:
    """The later change's size against the first's, less any part that only rescales `update`."""
    later = change[lag]
    if update is not None and update.size > 1 and update.any():
        later = later - update * dot(later, update) / dot(update, update)
    return norm(later) / max(norm(change[0]), 1e-300)


def _chance_of_angle(first: Array, second: Array) -> float:
    """That a random direction lies as close to `first` as `second` does."""
    if first.size < 2:
        return 1.0
    return float(special.betainc((first.size - 1) / 2, 0.5, max(1 - cosine(first, second) ** 2, 0)))


def _differ(noise: _Response, signal: float) -> bool:
    slack = _FAINT + _NONLINEAR * max(abs(noise.share), abs(signal)) + 4 * noise.error
    return abs(noise.share - signal) > slack
