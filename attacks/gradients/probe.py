"""Every experiment on one step of training, from its noise to the membership game."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, takewhile

import numpy as np

from dpaudit.attacks.gradients.canaries import (
    Canary,
    opening_canaries,
    unusual_canaries,
    variations,
)
from dpaudit.attacks.gradients.carry import Carry, CarrySearch, Memory
from dpaudit.attacks.gradients.channels import STEADY, Channels
from dpaudit.attacks.gradients.crowds import Crowd, CrowdSearch
from dpaudit.attacks.gradients.dependence import Dependence, DependenceSearch, Loop
from dpaudit.attacks.gradients.effect import Contrast, Effect, Ruler, Tensor, plateau
from dpaudit.attacks.gradients.exposure import Exposure, ExposureSearch
from dpaudit.attacks.gradients.game import Game, design_game, play
from dpaudit.attacks.gradients.noise import (
    LightTails,
    Noise,
    Scale,
    draws_for_margin,
    find_light_tails,
    noise_ratio,
    noise_scales,
    scale_along,
)
from dpaudit.attacks.gradients.plan import Plan
from dpaudit.attacks.gradients.sharing import Sharing, SharingSearch, find_sharing
from dpaudit.attacks.gradients.silence import Silence, SilenceSearch, trials_to_show
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    Channel,
    Kind,
    Step,
    StepFailedError,
    Update,
    norm,
)

_FAINT, _CLEAR = 1e-5, 0.02
_SINGLE_PRECISION, _CROWD_SHARE = 1e-6, 0.02
# Further draws aim to bound the noise within a third of its seeming shortfall, but no closer than
# the 1% that is no finding.
_SHARE_OF_GAP, _FINEST_MARGIN = 1 / 3, 0.01
# Where nothing looks wrong. Small tensors alone leave the first bound looser than this.
_USUAL_MARGIN = 0.025


@dataclass(frozen=True)
class Probe:
    """What the experiments on one step found."""

    noised: bool
    """Whether anything that the step changes varies with the seed."""
    deaf: bool = False
    """Whether no canary changed anything."""
    white: bool = True
    effect: Effect | None = None
    game: Game | None = None
    exposure: Exposure | None = None
    sharing: Sharing | None = None
    noise_ratio: float | None = None
    """The factor by which one more record multiplies the noise, if it does."""
    stored_noise: Array | None = None
    """A sample of a large term that depends on neither the records nor the seed."""
    silence: Silence | None = None
    mixing: bool = False
    """Whether the canary's effect was seen to depend on the other records in its batch."""
    crowd: Crowd | None = None
    """The batch in which `effect` was measured, where that is not a random one."""
    carry: Carry | None = None
    light_tails: LightTails | None = None
    dependence: Dependence | None = None
    """None where no series of steps was run."""


def probe_step(
    step: Step,
    plan: Plan,
    excused: Callable[[Batch], bool | None],
    memory: Memory | None = None,
    loop: Loop | None = None,
) -> Probe:
    """Raises `StepFailedError` if the step does not run on the user's own rows.

    `excused` says whether silence on a batch proves nothing, as when it follows an overflow, or
    None if it cannot tell. `memory` and `loop` test what the step leaves to later ones.
    """
    plan = replace(plan, bar=plan.bar * (1 + plan.rounding))
    prober = _Prober(step, plan, memory=memory, loop=loop)
    probe = prober.run()
    trials = trials_to_show(plan.bar, 4 * plan.effort.proofs)
    return replace(probe, silence=prober.silences.confirm(excused, trials))


class _Prober:
    def __init__(
        self,
        step: Step,
        plan: Plan,
        base: Batch | None = None,
        memory: Memory | None = None,
        loop: Loop | None = None,
    ) -> None:
        self._loop = loop
        self._step, self._plan, self._effort, self._memory = step, plan, plan.effort, memory
        self._rng = np.random.Generator(np.random.PCG64(plan.seed))
        self._seeds: Iterator[int] = count(int(self._rng.integers(2**31)))
        self._base = base or self._rows(plan.batch_size)
        self._pair = next(self._seeds), next(self._seeds)
        self._without = [step(self._base, seed) for seed in self._pair]
        if any(channel.kind is Kind.CLIP_NORM for channel in self._without[0]):
            self._base = self._unclipped_batch()
            self._without = [step(self._base, seed) for seed in self._pair]
        draws = self._effort.draws_for(self._without[0])
        self._noise = self._measure_noise(self._base, self._without, draws)
        self._exposures = ExposureSearch(self._noise)
        self.silences = SilenceSearch(step, self._base, self._noise, self._seeds)
        opening = [*plan.favourites, *opening_canaries(plan.records, self._rng)]
        self._canaries = self._fitting(opening)

    def run(self) -> Probe:
        present = self._first_telling_canary()
        if not any(noise.deviation > 0 for noise in self._noise.values()):
            stored = self._stored_noise()
            return Probe(False, present is None, exposure=self._exposure(), stored_noise=stored)
        if present is None:
            return Probe(True, deaf=True, exposure=self._exposure())
        ratio = self._noise_ratio(present)
        first, second = (
            one.minus(other, self._noise, ratio or 1.0)
            for one, other in zip(present, self._without, strict=True)
        )
        del present
        # Rescaling would also stretch the momentum and decay in a weight's change.
        rescaled = ratio is not None and any(c.kind is Kind.GRADIENT for c in self._noise)
        views = {c: n for c, n in self._noise.items() if c.kind is Kind.GRADIENT or not rescaled}
        channels = Channels(views, first, second)
        white = channels.released()
        noisy = channels.released(white=False)
        steady = channels.wobble(noisy) < STEADY
        candidates = channels.with_copies() if steady else []
        sharing = find_sharing(self._noise, [c for c in noisy if c in candidates], first)
        del first, second
        probe = Probe(True, white=self._mostly(white, noisy), sharing=sharing, noise_ratio=ratio)
        if released := white if probe.white else noisy:
            with suppress(StepFailedError):
                probe = self._measure_effect(probe, released, channels.wobble(released))
        if (effect := probe.effect) is not None and probe.crowd is None:
            if self._effort.thorough and candidates and sharing is None and ratio is None:
                probe = replace(probe, sharing=self._hidden_sharing(effect, candidates))
            # That search takes a tensor's coordinates for separate draws, and would find chance.
            if not (probe.sharing and probe.sharing.proved and len(probe.sharing.names) == 1):
                probe = replace(probe, dependence=self._dependence(effect, seeded=steady))
        return replace(probe, exposure=self._exposure() or self._exposure_in_small_batch())

    def _fitting(self, canaries: Iterable[Canary]) -> list[Canary]:
        return list(dict.fromkeys(c.for_tokens() if self._plan.tokens else c for c in canaries))

    def _mostly(self, part: list[Channel], whole: list[Channel]) -> bool:
        sizes = [sum(self._noise[c].mean.size for c in channels) for channels in (part, whole)]
        return sizes[0] >= 0.3 * sizes[1] > 0

    def _rows(self, size: int) -> Batch:
        records = self._plan.records
        return Batch(tuple(self._rng.choice(records, min(size, records), replace=False).tolist()))

    def _unclipped_batch(self) -> Batch:
        """An adaptive clip norm tells most of a clipped canary among records that are not."""

        def growth(batch: Batch) -> float:
            update = self._step(batch, self._pair[0])
            return sum(float(v.sum()) for c, v in update.items() if c.kind is Kind.CLIP_NORM)

        rows = self._base.rows
        return min((Batch((row,) * len(rows)) for row in rows[: self._effort.canaries]), key=growth)

    def _measure_noise(self, base: Batch, done: list[Update], draws: int) -> dict[Channel, Noise]:
        noise = {channel: Noise(values) for channel, values in done[0].items()}
        for draw in range(1, draws):
            update = done[draw] if draw < len(done) else self._step(base, next(self._seeds))
            for channel, one in noise.items():
                one.add(update[channel])
        return noise

    def _present(self, canary: Canary, side: int, copies: int = 1) -> Update:
        """The update with the canary, under the seed of `_without[side]`."""
        if copies > 1:
            return self._step(self._base.plus(canary, copies), self._pair[side])
        update = self.silences.run(canary, self._pair[side], self._without[side])
        self._exposures.consider(canary, update)
        return update

    def _first_telling_canary(self) -> list[Update] | None:
        """Its updates under both seeds. A canary that the model already fits has no gradient."""
        best: tuple[float, Canary, Update] | None = None
        for canary in self._canaries[: self._effort.most_canaries]:
            with suppress(StepFailedError):
                update = self._present(canary, 0)
                if (size := self._size_of_change(update)) > (best[0] if best else _FAINT):
                    best = size, canary, update
                if best is not None and size > _CLEAR:
                    return [update, self._present(canary, 1)]
        with suppress(StepFailedError):
            return None if best is None else [best[2], self._present(best[1], 1)]
        return None

    def _size_of_change(self, update: Update) -> float:
        """In standard deviations of the noise. Without any noise, every change is clear."""
        without = self._without[0]
        weights = {c: one for c, one in self._noise.items() if c.kind is not Kind.CLIP_NORM}
        if noisy := {c: one.deviation for c, one in weights.items() if one.deviation > 0}:
            return max(norm(update[c] - without[c]) / deviation for c, deviation in noisy.items())
        return math.inf if any((update[c] != without[c]).any() for c in update) else 0.0

    def _noise_ratio(self, present: list[Update]) -> float | None:
        for kind in (Kind.GRADIENT, Kind.WEIGHT, Kind.VARIABLE):
            if channels := [c for c, n in self._noise.items() if c.kind is kind and n.deviation]:
                gaps = (one.minus(other, channels) for one, other in (self._without, present))
                few = sum(self._noise[channel].mean.size for channel in channels) < 4
                return None if few else noise_ratio(*gaps)
        return None

    def _measure_effect(self, probe: Probe, released: list[Channel], wobble: float) -> Probe:
        level = self._plan.level * (1 - _CROWD_SHARE) / 3
        ruler = Ruler(noise_scales({channel: self._noise[channel] for channel in released}, level))
        copies = self._copies_to_outweigh(released) if wobble > 10 * STEADY else 1
        contrast = Contrast(self._step, self._base, ruler, copies, probe.noise_ratio or 1.0)
        canary, change, profiles = self._search(contrast, ruler)
        again = contrast.per_copy(self._present(canary, 1, copies), self._without[1])
        exact = not ruler.differ(change, again, 1e-3)
        if exact:
            direction = ruler.direction(change, cautious=False)
            mu = lower = min(change.along(direction), again.along(direction))
            least = min(ruler.least(change), ruler.least(again))
            shifts = {channel: norm(change[channel]) for channel in released}
        else:
            pairs = self._effort.pairs
            direction = ruler.direction(contrast.averaged(canary, self._seeds, pairs))
            parts, lower = contrast.shift_along(direction, canary, self._seeds, level, pairs)
            mu, least = sum(parts.values()), max(lower, 0.0) / ruler.most_noise(direction)
            shifts = {c: abs(part) / max(norm(direction[c]), 1e-300) for c, part in parts.items()}
        if not (0 < mu < math.inf and math.isfinite(lower)):
            return probe
        if margin := self._margin_wanted(mu, lower, least):
            scale = self._measure_again(direction, margin, level)
            mu, least = mu / scale.estimate, max(least, lower / scale.upper)
            mu = max(mu, least)
            direction = {channel: one / scale.estimate for channel, one in direction.items()}
        suspect = mu > self._plan.bar and probe.noise_ratio is None
        additive = self._additive(canary, change, ruler) if exact and suspect else None
        # A faint effect is never exact, for rounding, though the seeds cancel the noise.
        gap = ruler.length(change.minus(again, released))
        # An excess that is not proved yet may be larger in a crowd.
        if copies == 1 and gap < 0.01 and least <= self._plan.bar and probe.noise_ratio is None:
            probe = self._try_crowds(probe, canary, change, ruler, gap, additive)
            if probe.crowd is not None:
                return probe
            probe = replace(probe, carry=self._carry(canary, ruler))
        del change, again
        # A step that bends its noise afterwards, as by taking signs, never has an exact effect.
        if exact and copies == 1:
            probe = replace(probe, light_tails=find_light_tails([self._noise[c] for c in released]))
        effect = Effect(
            canary,
            mu,
            least,
            tuple(Tensor(c, shifts[c], ruler.scales[c].estimate) for c in released),
            exact,
            *plateau(profiles),
            additive,
        )
        return replace(probe, effect=effect, game=self._play(effect, direction))

    def _copies_to_outweigh(self, channels: Iterable[Channel]) -> int:
        size = sum(self._noise[channel].mean.size for channel in channels)
        return min(8 * math.isqrt(size), self._effort.most_copies)

    def _margin_wanted(self, mu: float, lower: float, least: float) -> float | None:
        """How closely to bound the noise anew. With exact noise, `least` would be `lower`."""
        bar = self._plan.bar
        if least < bar * (1 + _FINEST_MARGIN) and bar < lower:
            return max(_SHARE_OF_GAP * (mu / bar - 1), _FINEST_MARGIN)
        loose = least < (1 - 2 * _USUAL_MARGIN) * lower
        return _USUAL_MARGIN if loose and self._effort.thorough else None

    def _measure_again(self, direction: dict[Channel, Array], margin: float, level: float) -> Scale:
        """The noise along `direction`, from fresh draws."""
        draws = min(draws_for_margin(direction, margin, level), self._effort.confirming_draws)
        first = self._step(self._base, next(self._seeds))
        noise = self._measure_noise(self._base, [Update({c: first[c] for c in direction})], draws)
        return scale_along(direction, noise, level)

    def _hidden_sharing(self, effect: Effect, channels: list[Channel]) -> Sharing | None:
        """It must tell clearly more than the tensors that were measured, which copies cannot."""
        with suppress(StepFailedError):
            present = self._base.plus(effect.canary)
            signal = self._step(present, self._pair[0]).minus(self._without[0], channels)
            search = SharingSearch(self._step, present, self._noise, signal, self._seeds)
            bar = max(self._plan.bar, 1.1 * effect.mu)
            return search.beyond(bar, channels, self._effort.confirming_draws)
        return None

    def _dependence(self, effect: Effect, *, seeded: bool) -> Dependence | None:
        steps = min(self._effort.series, self._plan.steps_left)
        if self._loop is None or steps < 2:
            return None
        copies = 1 if seeded else self._copies_to_outweigh(one.channel for one in effect.tensors)
        with suppress(StepFailedError):
            present = self._base.plus(effect.canary, copies)
            search = DependenceSearch(
                self._step, self._loop, present, effect, self._noise, self._seeds, seeded=seeded
            )
            return search.run(steps, 2 * self._effort.most_draws, thorough=self._effort.thorough)
        return None

    def _search(
        self, contrast: Contrast, ruler: Ruler
    ) -> tuple[Canary, Update, dict[Canary, Array]]:
        profiles: dict[Canary, Array] = {}
        best: tuple[float, Canary, Update] | None = None

        def attempt(canaries: Iterable[Canary]) -> None:
            nonlocal best
            for canary in (self._fitting([one])[0] for one in canaries):
                if canary in profiles:
                    continue
                with suppress(StepFailedError):
                    present = self._present(canary, 0, contrast.copies)
                    change = contrast.per_copy(present, self._without[0])
                    profiles[canary] = ruler.profile(change)
                    # Among equals the earlier stays, so that rounding does not choose.
                    if best is None or norm(profiles[canary]) > 1.001 * best[0]:
                        best = norm(profiles[canary]), canary, change

        spare = self._canaries[self._effort.canaries : self._effort.most_canaries]
        attempt(self._canaries[: self._effort.canaries])
        attempt(_until_level(spare, profiles))
        attempt(unusual_canaries(self._plan.unusual))
        if best is None:
            raise StepFailedError("The step ran on no canary.")
        if best[0] > self._plan.bar and self._effort.most_games:
            # Naming the cause needs to know whether unlike canaries level off together.
            attempt(self._canaries[:10])
            attempt(_until_level(spare, profiles))
        for _ in range(self._effort.climbs):
            attempt(variations(best[1], self._plan.records, self._rng))
        return best[1], best[2], profiles

    def _try_crowds(
        self,
        probe: Probe,
        canary: Canary,
        change: Update,
        ruler: Ruler,
        gap: float,
        additive: bool | None,
    ) -> Probe:
        """Where a crowd shows more than the bar, the step is measured afresh in that crowd."""
        plan, sizes = self._plan, self._effort.crowds
        adaptive = any(channel.kind is Kind.CLIP_NORM for channel in self._noise)
        if not sizes or plan.fixed_size or adaptive or plan.rounding > _SINGLE_PRECISION:
            return probe
        rows = list(dict.fromkeys([*self._base.rows[:2], *plan.unusual]))[: len(sizes) + 2]
        search = CrowdSearch(self._step, ruler, self._pair[0], rows, sizes)
        if additive is not False and not search.mixes_records(canary, change, gap):
            return probe
        probe = replace(probe, mixing=True)
        if (worst := search.worst(canary, plan.bar, self._base.rows[2:])) is None:
            return probe
        crowd, canary = worst
        effort, level = replace(self._effort, crowds=(), climbs=0), _CROWD_SHARE * plan.level
        plan = replace(plan, effort=effort, level=level, favourites=(canary,), unusual=())
        with suppress(StepFailedError):
            again = _Prober(self._step, replace(plan, seed=plan.seed + 1), crowd.batch).run()
            effect = again.effect if again.white and again.noise_ratio is None else None
            if effect and effect.exact and effect.mu_lower > crowd.margin * plan.bar:
                effect = replace(effect, additive=False)
                return replace(probe, effect=effect, game=again.game, crowd=crowd)
        return probe

    def _carry(self, strongest: Canary, ruler: Ruler) -> Carry | None:
        if self._memory is None or not self._effort.crowds:
            return None
        search = CarrySearch(self._step, self._memory, ruler, self._base, self._pair, self._without)
        canaries = dict.fromkeys([strongest, *self._canaries[:2]])
        trials = trials_to_show(self._plan.bar, 4 * self._effort.proofs)
        return search.worst(canaries, self._seeds, trials)

    def _additive(self, canary: Canary, change: Update, ruler: Ruler) -> bool | None:
        other = Contrast(self._step, self._rows(self._plan.batch_size), ruler, 1, 1.0)
        try:
            again = other.run(canary, next(self._seeds))
            return not ruler.differ(change, again, 0.02 + 4 * self._plan.rounding)
        except StepFailedError:
            return None

    def _play(self, effect: Effect, direction: dict[Channel, Array]) -> Game | None:
        effort, bar = self._effort, self._plan.bar
        if not effort.most_games or not (effort.games or effect.mu_lower > bar):
            return None
        usual = effort.games or min(40, effort.most_games)
        copies, trials = design_game(effect.mu, bar, usual, effort.most_games)
        if self._plan.fixed_size or effect.additive is False:
            copies = 1
        centre = Update({channel: self._noise[channel].mean for channel in direction})
        batch = self._base.plus(effect.canary, copies)
        try:
            return play(self._step, batch, direction, centre, effect.mu, self._seeds, trials)
        except StepFailedError:
            return None

    def _exposure(self) -> Exposure | None:
        with suppress(StepFailedError):
            return self._exposures.confirm(self._step, self._base, self._seeds, self._effort.proofs)
        return None

    def _exposure_in_small_batch(self) -> Exposure | None:
        """One record leaves many gradients at 0, where faulty code may add no noise."""
        if not self._effort.climbs or self._plan.fixed_size:
            return None
        base = self._rows(1)
        with suppress(StepFailedError):
            done = [self._step(base, next(self._seeds))]
            search = ExposureSearch(self._measure_noise(base, done, 4))
            for canary in self._canaries[:3]:
                search.consider(canary, self._step(base.plus(canary), next(self._seeds)))
            return search.confirm(self._step, base, self._seeds, self._effort.proofs)
        return None

    def _stored_noise(self) -> Array | None:
        """Noise that was drawn before the step is deaf to seeds, but remains without records."""
        kinds = (Kind.GRADIENT, Kind.WEIGHT, Kind.VARIABLE)
        views = ([c for c in self._noise if c.kind is kind] for kind in kinds)
        if not (view := next(filter(None, views), None)):
            return None
        channel = max(view, key=lambda one: self._noise[one].mean.size)
        for row in self._base.rows[:3]:
            with suppress(StepFailedError):
                once, twice = (self._step(Batch((row,) * n), 0)[channel] for n in (1, 2))
                rest = 2 * once - twice
                if 1e-4 * norm(rest) < norm(twice - once) < 0.5 * norm(rest):
                    return np.array(rest.ravel()[:256])
        return None


def _until_level(canaries: list[Canary], profiles: dict[Canary, Array]) -> Iterator[Canary]:
    """As many as it takes for `profiles`, which the caller fills, to show a clip norm."""
    return takewhile(lambda _: not profiles or not plateau(profiles)[0], canaries)
