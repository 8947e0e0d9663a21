"""Runs the attacks on one step of training, each where the ones before leave room for it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from dpaudit.attacks.gradients.carry import Carry, CarrySearch, StepMemory
from dpaudit.attacks.gradients.channels import STEADY, Channels
from dpaudit.attacks.gradients.crowds import Crowd, CrowdSearch
from dpaudit.attacks.gradients.dependence import Dependence, DependenceSearch, Loop
from dpaudit.attacks.gradients.effect import Effect, EffectSearch
from dpaudit.attacks.gradients.exposure import Exposure, Silence
from dpaudit.attacks.gradients.noise import LightTails, find_light_tails, noise_ratio
from dpaudit.attacks.gradients.plan import ProbePlan
from dpaudit.attacks.gradients.sharing import Sharing, SharingSearch, find_sharing
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    Step,
    StepChannel,
    StepFailedError,
    Update,
)
from dpaudit.attacks.gradients.trials import StepTrials

# Coarser arithmetic than this gets no crowds, in which its errors add up.
_SINGLE_PRECISION = 1e-6
# Of the chance that a bound on μ is too high, the part that is kept for a bound in a crowd.
_CROWD_SHARE = 0.02
# Tails that are light by so many standard errors get so many times the draws.
_SEEMS_LIGHT, _DRAWS_FOR_TAILS = 1.5, 5


@dataclass
class Probe:
    """What the attacks on one step found."""

    noisy: tuple[StepChannel, ...]
    """What varies with the seed."""
    deaf: bool = False
    """Whether no canary changed anything."""
    white: bool = True
    effect: Effect | None = None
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

    @property
    def noised(self) -> bool:
        return bool(self.noisy)

    @property
    def rescales_noise(self) -> bool:
        """Whether one more record does so by more than rounding could."""
        return self.noise_ratio is not None and abs(self.noise_ratio - 1) >= 1e-3


def probe_step(
    step: Step,
    plan: ProbePlan,
    excused: Callable[[Batch], bool | None],
    memory: StepMemory | None = None,
    loop: Loop | None = None,
) -> Probe:
    """Raises `StepFailedError` if the step does not run on the user's own rows.

    `excused` says whether silence on a batch proves nothing, as when it follows an overflow, or
    None if it cannot tell. `memory` and `loop` test what the step leaves to later ones.
    """
    trials = StepTrials(step, replace(plan, bar=plan.bar * (1 + plan.rounding)))
    probe = _probe_noise(trials, memory, loop)
    probe.exposure = trials.exposure()
    if not probe.noised:
        probe.stored_noise = trials.stored_noise()
    elif not (probe.deaf or probe.exposure):
        probe.exposure = trials.exposure_in_small_batch()
    probe.silence = trials.silences.confirm(excused, trials.proofs)
    return probe


def _probe_noise(trials: StepTrials, memory: StepMemory | None, loop: Loop | None) -> Probe:
    present = trials.telling_updates()
    probe = Probe(tuple(trials.noisy), deaf=present is None)
    if present is None or not probe.noised:
        return probe
    ratio = probe.noise_ratio = _noise_ratio(trials, present)
    first, second = (
        one.minus(other, trials.noise, ratio or 1.0)
        for one, other in zip(present, trials.without, strict=True)
    )
    del present
    # Rescaling would also stretch the momentum and decay in a weight's change.
    rescaled = ratio is not None and any(c.kind is ChannelKind.GRADIENT for c in trials.noise)
    views = {
        c: n for c, n in trials.noise.items() if c.kind is ChannelKind.GRADIENT or not rescaled
    }
    channels = Channels(views, first, second)
    white, noisy = channels.released(), channels.released(white=False)
    steady = channels.wobble(noisy) < STEADY
    candidates = channels.with_copies() if steady else []
    probe.sharing = find_sharing(trials.noise, [c for c in noisy if c in candidates], first)
    del first, second
    probe.white = trials.size(white) >= 0.3 * trials.size(noisy) > 0
    if released := white if probe.white else noisy:
        level, wobble = trials.plan.level * (1 - _CROWD_SHARE), channels.wobble(released)
        with suppress(StepFailedError):
            _probe_effect(
                probe, trials, EffectSearch(trials, released, wobble, ratio, level), memory
            )
    if (effect := probe.effect) is None or probe.crowd is not None:
        return probe
    effort = trials.effort
    if effort.thorough and candidates and probe.sharing is None and ratio is None:
        # It must tell clearly more than the tensors that were measured, which copies cannot.
        with suppress(StepFailedError):
            bar = max(trials.plan.bar, 1.1 * effect.mu)
            sharing = SharingSearch(trials, effect.canary, candidates)
            probe.sharing = sharing.beyond(bar, effort.confirming_draws)
    # That search takes a tensor's coordinates for separate draws, and would find chance.
    one_draw = probe.sharing and probe.sharing.proved and len(probe.sharing.names) == 1
    if loop and not one_draw and (steps := min(effort.series, trials.plan.steps_left)) > 1:
        with suppress(StepFailedError):
            search = DependenceSearch(trials, loop, effect, seeded=steady)
            probe.dependence = search.run(steps, 2 * effort.most_draws, thorough=effort.thorough)
    return probe


def _noise_ratio(trials: StepTrials, present: list[Update]) -> float | None:
    for kind in (ChannelKind.GRADIENT, ChannelKind.WEIGHT, ChannelKind.VARIABLE):
        if channels := [channel for channel in trials.noisy if channel.kind is kind]:
            gaps = (one.minus(other, channels) for one, other in (trials.without, present))
            return None if trials.size(channels) < 4 else noise_ratio(*gaps)
    return None


def _probe_effect(
    probe: Probe, trials: StepTrials, found: EffectSearch, memory: StepMemory | None
) -> None:
    if (effect := found.measure()) is None:
        return
    probe.effect = effect
    # A faint effect is never exact, for rounding, though the seeds cancel the noise.
    cancels = found.copies == 1 and found.gap < 0.01 and probe.noise_ratio is None
    # An excess that is not proved yet may be larger in a crowd, or together with the next step.
    if cancels and trials.effort.crowds and effect.mu_lower <= trials.plan.bar:
        _probe_crowds(probe, trials, found, effect)
        if probe.crowd is not None:
            return
        if memory is not None:
            canaries = dict.fromkeys([effect.canary, *trials.canaries[:2]])
            probe.carry = CarrySearch(trials, memory, found.units).worst(canaries)
    # A step that bends its noise afterwards, as by taking signs, never has an exact effect.
    if effect.exact and found.copies == 1:
        noise = {channel: trials.noise[channel] for channel in found.units.scales}
        if trials.effort.thorough and find_light_tails(noise.values(), _SEEMS_LIGHT):
            draws = min(_DRAWS_FOR_TAILS * trials.draws, trials.effort.confirming_draws)
            noise = trials.fresh_noise(noise, max(draws, trials.draws))
        probe.light_tails = find_light_tails(noise.values())


def _probe_crowds(probe: Probe, trials: StepTrials, found: EffectSearch, effect: Effect) -> None:
    """Where a crowd shows more than the bar, the step is measured afresh in that crowd."""
    plan = trials.plan
    if plan.fixed_size or trials.adaptive or plan.rounding > _SINGLE_PRECISION:
        return
    search = CrowdSearch(trials, found)
    probe.mixing = effect.additive is False or search.mixes_records()
    if not probe.mixing or (worst := search.worst()) is None:
        return
    crowd, canary = worst
    effort = replace(trials.effort, crowds=(), climbs=0, thorough=False)
    plan = replace(plan, effort=effort, level=_CROWD_SHARE * plan.level, seed=plan.seed + 1)
    plan = replace(plan, favourites=(canary,), unusual=())
    with suppress(StepFailedError):
        again = _probe_noise(StepTrials(trials.step, plan, crowd.batch), None, None)
        own = again.effect if again.white and again.noise_ratio is None else None
        if own and own.exact and own.mu_lower > crowd.margin * plan.bar:
            game = own.game and replace(own.game, additive=False)
            probe.effect, probe.crowd = replace(own, additive=False, game=game), crowd
