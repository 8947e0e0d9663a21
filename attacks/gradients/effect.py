"""How far one record moves a step's update, in units of the step's noise: the step's μ."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.canaries import Canary, unusual_canaries, variations
from dpaudit.attacks.gradients.channels import STEADY
from dpaudit.attacks.gradients.noise import (
    NoiseUnits,
    Scale,
    draws_for_margin,
    noise_scales,
    scale_along,
)
from dpaudit.attacks.gradients.plan import ProbeEffort
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    Step,
    StepChannel,
    StepFailedError,
    Update,
    dot,
    norm,
)
from dpaudit.attacks.gradients.trials import StepTrials

# Error rates near one in six tell two Gaussian curves apart with the fewest trials.
_BEST_SEPARATION = 2.0
_MOST_COPIES = 32
# Trials a side, times the squared gap in μ, at which Clopper-Pearson bounds mostly show the gap.
_TRIALS_FOR_UNIT_GAP = 130
# Further draws aim to bound the noise within a third of its seeming shortfall, but no closer than
# the 1% that is no finding.
_SHARE_OF_GAP, _FINEST_MARGIN = 1 / 3, 0.01
# Where nothing looks wrong. Small tensors alone leave the first bound looser than this.
_USUAL_MARGIN = 0.025
# The parts of those draws after which it is asked whether the rest could still show a shortfall.
_STOPS = (1 / 4, 1 / 2, 1)


@dataclass(frozen=True)
class StepGame:
    """The membership game. An update's score is how far it goes along the canary's gradient."""

    batch: Batch
    """With the canary."""
    direction: Mapping[StepChannel, Array]
    origin: float
    """The mean score without the canary."""
    mu: float
    additive: bool
    """Whether copies of the canary may join the batch, and add up their effects."""
    effort: ProbeEffort
    seeds: Iterator[int]

    def design(self, bar: float, most: float) -> tuple[int, int]:
        """Copies of the canary and trials a side: enough to tell μ from `bar`, if `most` are."""
        between = math.sqrt(max(self.mu, bar, 1e-9) * max(bar, 1e-9))
        copies = min(math.ceil(_BEST_SEPARATION / between), _MOST_COPIES) if self.additive else 1
        usual, gap = self.effort.games, min(copies * (self.mu - bar), 1.5)
        needed = math.ceil(_TRIALS_FOR_UNIT_GAP / gap**2) if gap > 0 else usual
        return copies, max(usual, needed) if needed <= min(most, self.effort.most_games) else usual

    def play(self, step: Step, copies: int) -> list[float]:
        """The scores of one fresh trial with the canary, and of one without."""
        sides = replace(self.batch, copies=copies), self.batch.without_canary()
        return [step(side, next(self.seeds)).along(self.direction) - self.origin for side in sides]


def spreads_too_far(scores: Array) -> bool:
    """Whether scores without the canary vary more than white noise of the measured size would."""
    return float(scores.std()) > 1.05 + 4 / math.sqrt(2 * len(scores))


@dataclass(frozen=True)
class ChannelEffect:
    """What was measured in one channel, in the channel's own units."""

    channel: StepChannel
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
    tensors: tuple[ChannelEffect, ...]
    exact: bool
    """Whether equal seeds cancelled the noise. If not, many copies had to outweigh it."""
    saturated: bool
    """Whether unlike canaries reached the same size, as they do under one clip norm."""
    separately: bool
    """Whether they reached the same size in every single tensor."""
    additive: bool | None
    """Whether its effect was the same in another batch. None if that was not tried."""
    game: StepGame | None
    """None where the step is too slow for one."""


class EffectSearch:
    """Finds the canary that goes furthest in the `released` channels, and bounds its μ.

    Args:
        wobble: By what share a canary's effect differs between two seeds.
        ratio: The factor by which one more record multiplies the noise, if it does.
        level: The chance that the bound is too high.
    """

    def __init__(
        self,
        trials: StepTrials,
        released: list[StepChannel],
        wobble: float,
        ratio: float | None,
        level: float,
    ) -> None:
        self._trials, self._ratio, self._level = trials, ratio, level / 3
        self.units = NoiseUnits(noise_scales({c: trials.noise[c] for c in released}, self._level))
        self.copies = trials.copies_to_outweigh(released) if wobble > 10 * STEADY else 1
        self._profiles: dict[Canary, Array] = {}
        self._best: tuple[Canary, Update] | None = None
        self.canary, self.change = self._search()
        self._again = self._change(self.canary, 1)
        self.gap = self.units.length(self.change.minus(self._again, released))
        """How far the two seeds set the canary's effect apart, in deviations of the noise."""

    def measure(self) -> Effect | None:
        """None where the canary has no effect."""
        trials, units, change = self._trials, self.units, self.change
        exact = self.gap <= 1e-3 * units.length(change)
        if exact:
            direction = units.direction(change, cautious=False)
            mu = lower = min(change.along(direction), self._again.along(direction))
            least = min(units.least(change), units.least(self._again))
            shifts = {channel: norm(change[channel]) for channel in units.scales}
        else:
            direction = units.direction(self._averaged())
            parts, lower = self._shift_along(direction)
            mu, least = sum(parts.values()), max(lower, 0.0) / units.most_noise(direction)
            shifts = {c: abs(part) / max(norm(direction[c]), 1e-300) for c, part in parts.items()}
        if not (0 < mu < math.inf and math.isfinite(lower)):
            return None
        if scale := self._closer_scale(direction, mu, lower, least):
            least = max(least, lower / scale.upper)
            mu = max(mu / scale.estimate, least)
            direction = {channel: one / scale.estimate for channel, one in direction.items()}
        suspect = exact and mu > trials.plan.bar and self._ratio is None
        additive, game = self._is_additive() if suspect else None, None
        # Rescaled noise differs between the sides of a game, which then follows no Gaussian curve.
        if trials.effort.most_games and self._ratio is None:
            origin = Update({c: trials.noise[c].mean for c in direction}).along(direction)
            adds_up = not trials.plan.fixed_size and additive is not False
            batch = trials.base.plus(self.canary)
            game = StepGame(batch, direction, origin, mu, adds_up, trials.effort, trials.seeds)
        tensors = tuple(
            ChannelEffect(c, shifts[c], scale.estimate) for c, scale in units.scales.items()
        )
        saturated, separately = _plateau(self._profiles)
        return Effect(self.canary, mu, least, tensors, exact, saturated, separately, additive, game)

    def _search(self) -> tuple[Canary, Update]:
        trials, effort = self._trials, self._trials.effort
        spare = trials.canaries[effort.canaries : effort.most_canaries]
        self._attempt(trials.canaries[: effort.canaries])
        self._attempt(spare, until_level=True)
        self._attempt(unusual_canaries(trials.plan.unusual))
        if self._best is None:
            raise StepFailedError("the step ran on no canary")
        if norm(self._profiles[self._best[0]]) > trials.plan.bar and effort.most_games:
            # Naming the cause needs to know whether unlike canaries level off together.
            self._attempt(trials.canaries[:10])
            self._attempt(spare, until_level=True)
        for _ in range(effort.climbs):
            self._attempt(variations(self._best[0], trials.plan.records, trials.rng))
        return self._best

    def _attempt(self, canaries: Iterable[Canary], *, until_level: bool = False) -> None:
        profiles = self._profiles
        for canary in self._trials.fitting(canaries):
            if until_level and profiles and _plateau(profiles)[0]:
                return
            if canary in profiles:
                continue
            with suppress(StepFailedError):
                profiles[canary] = self.units.profile(change := self._change(canary, 0))
                # Among equals the earlier stays, so that rounding does not choose.
                if not self._best or norm(profiles[canary]) > 1.001 * norm(profiles[self._best[0]]):
                    self._best = canary, change

    def _change(self, canary: Canary, side: int) -> Update:
        present = self._trials.present(canary, side, self.copies)
        return self._per_copy(present, self._trials.without[side])

    def _fresh_change(self, base: Batch) -> Update:
        step, seed = self._trials.step, next(self._trials.seeds)
        return self._per_copy(step(base.plus(self.canary, self.copies), seed), step(base, seed))

    def _per_copy(self, present: Update, without: Update) -> Update:
        change = present.minus(without, self.units.scales, self._ratio or 1.0)
        if self.copies == 1:
            return change
        return Update({channel: values / self.copies for channel, values in change.items()})

    def _averaged(self) -> Update:
        total, pairs = Update(), self._trials.effort.pairs
        for _ in range(pairs):
            change = self._fresh_change(self._trials.base)
            total = Update({c: total[c] + values / pairs for c, values in change.items()})
        return total

    def _shift_along(
        self, direction: Mapping[StepChannel, Array]
    ) -> tuple[dict[StepChannel, float], float]:
        """The mean shift per channel on fresh seeds, and Student's lower bound on their sum.

        A clipped record cannot pass its clip norm on average either, however the seeds couple.
        """
        changes = (self._fresh_change(self._trials.base) for _ in range(self._trials.effort.pairs))
        shifts = np.array([[dot(one[c], direction[c]) for c in direction] for one in changes])
        means = dict(zip(direction, shifts.mean(axis=0).tolist(), strict=True))
        return means, lower_mean(shifts.sum(axis=1), self._level)

    def _closer_scale(
        self, direction: dict[StepChannel, Array], mu: float, lower: float, least: float
    ) -> Scale | None:
        """The noise along `direction`, on fresh draws. Known exactly, it would give μ ≥ `lower`."""
        trials, effort, bar = self._trials, self._trials.effort, self._trials.plan.bar
        level = self._level / len(_STOPS)
        if least < bar * (1 + _FINEST_MARGIN) and bar < lower:
            margin = max(_SHARE_OF_GAP * (mu / bar - 1), _FINEST_MARGIN)
            draws = min(draws_for_margin(direction, margin, level), effort.confirming_draws)
        elif effort.precise and least < (1 - 2 * _USUAL_MARGIN) * lower:
            draws = min(draws_for_margin(direction, _USUAL_MARGIN, level), effort.confirming_draws)
            return scale_along(direction, trials.fresh_noise(direction, draws), level)
        else:
            return None
        noise, drawn = trials.fresh_noise(direction, 2), 2
        for total in (max(drawn, math.ceil(part * draws)) for part in _STOPS):
            trials.add_draws(noise, total - drawn)
            scale, drawn = scale_along(direction, noise, level), total
            # The bound lies about five standard errors out, and narrows as the root of the draws.
            margin = scale.upper / scale.estimate - 1
            hoped = mu / scale.estimate * (1 + 2 / 5 * margin)
            if hoped < bar * (1 + margin * math.sqrt(drawn / draws)):
                break
        return scale

    def _is_additive(self) -> bool | None:
        plan = self._trials.plan
        with suppress(StepFailedError):
            other = self._fresh_change(self._trials.random_batch(plan.batch_size))
            return not self.units.differ(self.change, other, 0.02 + 4 * plan.rounding)
        return None


def lower_mean(values: Array, level: float) -> float:
    """Student's bound."""
    error = float(values.std(ddof=1)) / math.sqrt(len(values))
    return float(values.mean()) + float(special.stdtrit(len(values) - 1, level)) * error


def _plateau(profiles: Mapping[Canary, Array]) -> tuple[bool, bool]:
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


def gradient_share(effect: Effect) -> float:
    """μ without any adaptive clip norm, as a share of μ with it."""
    parts = {t.channel: t.shift / t.noise for t in effect.tensors}
    rest = [part for channel, part in parts.items() if channel.kind is not ChannelKind.CLIP_NORM]
    return math.hypot(*rest) / max(math.hypot(*parts.values()), 1e-300)
