"""Weighs the probes of single steps: missing noise, and one record's effect against it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from dpaudit import theory
from dpaudit.attacks.gradients.carry import Carry
from dpaudit.attacks.gradients.effect import Effect, spreads_too_far
from dpaudit.attacks.gradients.exposure import chance_of_no_error
from dpaudit.attacks.gradients.plan import BRIEF_SERIES
from dpaudit.attacks.gradients.step import ChannelKind, Step, StepFailedError
from dpaudit.audit.core.evidence import Bound, Counts, PValue, Scores
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.confirm import confirm
from dpaudit.audit.training.checks.diagnosis import accuse_of_excess, explain_exposure
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.checks.randomness import (
    is_dependent,
    weigh_dependence,
    weigh_randomness,
)
from dpaudit.audit.training.probe.outcome import TOLERANCE, ProbedStep

BOUND_SHARE = 0.4
_GAME_SHARE, _EXPOSURE_SHARE, _SILENCE_SHARE, _SHAPE_SHARE = 0.35, 0.1, 0.02, 0.002
# Noise that is not Gaussian follows another curve, which a game must clearly outdo.
_UNKNOWN_SHAPE = 1.5
# Trials a side, for a game that only adds error rates to a fault that is proved already.
_MOST_GAMES_IF_PROVED = 200
StepOf = Callable[[ProbedStep], AbstractContextManager[Step]]
"""Gives a probed step again, for further trials. It may raise `StepFailedError`."""
_CARRY_SHARE = 0.003
_CARRY_REMEDY = (
    "Keep nothing of a batch for later steps but its noisy gradient. Compute momentum, error "
    "feedback and learning rates from that."
)
# Times the allowed μ. No clip norm is so far off, so the effect follows the record's own size.
_UNBOUNDED = 1000


def trusted_effects(probes: Sequence[ProbedStep]) -> dict[ProbedStep, Effect]:
    """Those whose bound on μ rests on nothing that was seen to be untrue."""
    played = (one.scores.non_members for one in probes if one.scores)
    if is_dependent(probes) or any(map(spreads_too_far, played)):
        return {}
    effects = ((one, one.probe.effect) for one in probes if one.probe.white)
    return {one: effect for one, effect in effects if effect and effect.mu_lower > 0}


def why_unmeasured(outcomes: Sequence[ProbedStep]) -> str:
    probes = [outcome.probe for outcome in outcomes]
    if not probes:
        return "no step could be probed"
    if any(probe.stored_noise is not None for probe in probes):
        return "the noise is drawn before the step, where fresh seeds do not reach it"
    if all(probe.deaf for probe in probes):
        return "no canary changed the update"
    if any(probe.effect and probe.effect.mu_lower <= 0 for probe in probes):
        return "the canary's effect could not be told from noise that no seed controls"
    return "the noise is not independent, Gaussian and alike within each tensor"


def weigh_steps(
    findings: Findings, probes: Sequence[ProbedStep], step_of: StepOf, *, fixed_size: bool
) -> None:
    """All that single steps can show. Each fault is reported once, where it is worst."""
    dependent = is_dependent(probes)
    bare = _weigh_exposure(findings, probes, buffers_only=dependent)
    _weigh_silence(findings, probes)
    weigh_randomness(findings, probes)
    if not dependent:
        uneven = not fixed_size and _weigh_noise_ratio(findings, probes)
        shared = any((sharing := one.probe.sharing) and sharing.proved for one in probes)
        if not (bare or uneven or shared):
            _weigh_effects(findings, probes, step_of)
        _weigh_carry(findings, probes)
    if not findings.causes:
        _weigh_shape(findings, probes)
    weigh_dependence(findings, probes)
    _note_doubts(findings, probes)


def _note_doubts(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    mixing = next((probed for probed in probes if probed.probe.mixing), None)
    if mixing is not None and Cause.CLIPPING not in findings.causes:
        findings.doubts.append(
            f"At step {mixing.number:,}, a record's effect depends on the other records in its "
            "batch, as when the loss is divided by the batch's token count. No batch was found in "
            "which that breaks the claim, but the clip norm does not rule one out. Compute each "
            "record's gradient from that record alone."
        )
    bare = [
        probed.number
        for probed in probes
        if probed.probe.exposure and probed.probe.stored_noise is not None
    ]
    if bare and len(bare) < len(probes) and not findings.causes:
        findings.doubt_steps(
            f"Step {bare[0]:,} depends on the records and draws no noise. It has either none, or "
            "noise that was drawn earlier. Draw each step's noise within that step."
        )


def _step_premise(allowed: float, copies: int = 1) -> Premise:
    records = "" if copies == 1 else f", given {copies} copies of the canary,"
    words = f"a step with noise multiplier {1 / allowed:.3g}{records}"
    return Premise(theory.gdp(min(copies * allowed * TOLERANCE, 1e3)), words)


def _weigh_exposure(
    findings: Findings, probes: Sequence[ProbedStep], *, buffers_only: bool
) -> bool:
    """Returns whether it found noise missing from the release itself.

    `buffers_only` is for methods such as DP-FTRL, which keep an exact sum that is never released.
    """
    exposed = [
        (one, exposure)
        for one in probes
        if (exposure := one.probe.exposure) and one.probe.stored_noise is None
    ]
    if buffers_only:
        buffers = [
            (one, e, [c for c in e.whole if c.kind is ChannelKind.BUFFER]) for one, e in exposed
        ]
        exposed = [(one, replace(e, whole=tuple(own))) for one, e, own in buffers if own]
    if not exposed:
        return False
    probed, exposure = exposed[0]
    trials, attack = exposure.trials, "a number that gets no noise moves"
    premise = _step_premise(probed.allowed)
    ruling = findings.weigh(Counts(trials, trials, 0, trials), _EXPOSURE_SHARE, attack, premise)
    if not ruling.refuted:
        # Under Gaussian noise no number repeats exactly, so few trials are as good as many.
        ruling = findings.weigh(PValue(0.0), 0, "equal numbers under fresh noise")
    cause, message, remedy, witness = explain_exposure(probed, exposure)
    findings.accuse(ruling, cause, message, remedy, witness, probed.line)
    return cause is Cause.NOISE


def _weigh_silence(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    silenced = [(one, silence) for one in probes if (silence := one.probe.silence)]
    if not silenced:
        return
    probed, silence = min(
        silenced, key=lambda one: (one[1].p_value(TOLERANCE * one[0].allowed), one[1].harmless)
    )
    p_value = min(1.0, len(probes) * silence.p_value(TOLERANCE * probed.allowed))
    ruling = findings.weigh(PValue(p_value, False), _SILENCE_SHARE, "a step that one record stops")
    what = f"the step is skipped, or gets no noise, when its batch holds {silence.canary}"
    remedy = "Take every step with its noise, whatever the loss or the gradients of the batch are."
    if not ruling.refuted:
        where = f"At step {probed.number:,}, {what}."
        if silence.harmless:
            findings.untested.append(f"What a skipped step gives away. {where}")
        else:
            findings.doubts.append(f"{where} That may give the record away. {remedy}")
        return
    message = (
        f"At step {probed.number:,}, {what}. That told whether the record was in the batch in all "
        f"{2 * silence.trials} trials. The claim needs noise multiplier {1 / probed.allowed:.3g}."
    )
    witness = probed.witness(silence.canary, noise_multiplier=0)
    findings.accuse(ruling, Cause.NOISE, message, remedy, witness, probed.line)


def _weigh_noise_ratio(findings: Findings, probes: Sequence[ProbedStep]) -> bool:
    for probed in probes:
        probe = probed.probe
        if (ratio := probe.noise_ratio) is None or not probe.rescales_noise:
            continue
        by_size = ratio < 1 and abs(1 / (1 - ratio) - probed.batch_size - 1) < 0.5
        # Any other factor is a statistic of the batch's records.
        how = f"multiplies the noise by {ratio:.4g}" if by_size else "rescales the noise"
        message = (
            f"At step {probed.number:,}, one more record {how}, so the size of the noise gives the "
            "record away. "
        )
        if by_size:
            cause, remedy = Cause.NOISE, "Divide by the expected batch size, which is a constant."
            message += "The update is divided by the actual number of records in the batch."
        else:
            cause, remedy = Cause.CLIPPING, "Take no clip norm or scale from the batch itself."
            message += "The clip norm or the scale of the update comes from the batch."
        canary = probe.effect.canary if probe.effect else "a record"
        witness = probed.witness(canary, noise_ratio=ratio if by_size else None)
        ruling = findings.weigh(Bound(abs(ratio - 1), 0.0), 0, "the size of the noise")
        line = probed.line if by_size else probed.clipping_line or probed.line
        findings.accuse(ruling, cause, message, remedy, witness, line)
        return True
    return False


def _weigh_shape(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    """Other noise on top of enough Gaussian noise is no fault."""
    for probed, effect in trusted_effects(probes).items():
        if (tails := probed.probe.light_tails) is None:
            continue
        if (most := tails.gaussian_share / effect.mu_lower) * _bar(probed) < 1:
            evidence = PValue(len(probes) * tails.p_value, False)
            if not (ruling := findings.weigh(evidence, _SHAPE_SHARE, "the noise's shape")).refuted:
                return
            message = (
                f"At step {probed.number:,}, the noise is not Gaussian: its kurtosis is at most "
                f"{tails.kurtosis:.2f}, against 3. A Gaussian part of it has a noise multiplier of "
                f"at most {most:.3g}, where the claim needs {1 / probed.allowed:.3g}."
            )
            remedy = "Draw Gaussian noise, as torch.randn does, and do not truncate it."
            witness = probed.witness(effect.canary, noise_multiplier=most)
            findings.accuse(ruling, Cause.NOISE, message, remedy, witness, probed.line)
            return


def _doubt_rescaled(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    """An excess that `_bar` lets pass. At the first step only weight decay can explain it."""
    for probed, effect in trusted_effects(probes).items():
        if effect.mu_lower <= probed.bar:
            continue
        if probed.step:
            findings.untested.append(
                "The noise after the first step, because a mean over the batch cannot be told "
                "from momentum without a torch optimizer."
            )
        else:
            findings.doubts.append(
                "The first step seems to have less noise than the claim needs, but it divides by "
                "the size of its batch, so weight decay may explain that. Divide by a constant."
            )
        return


def _best_measured(excessive: Sequence[tuple[ProbedStep, Effect]]) -> tuple[ProbedStep, Effect]:
    """Among the steps that are about the worst. Few canaries or draws can blur the cause."""
    if all(effect.mu_lower > _UNBOUNDED * one.allowed for one, effect in excessive):
        return excessive[0]  # Which step is worst would show how large the records are.
    worst = max(effect.mu_lower / probed.allowed for probed, effect in excessive)
    close = [one for one in excessive if one[1].mu / one[0].allowed > 0.97 * worst]
    # A few canaries may agree in every tensor by chance, but cannot differ by chance.
    return min(
        close,
        key=lambda one: (not one[1].saturated, one[1].separately, one[1].mu / one[1].mu_lower),
    )


def _bar(probed: ProbedStep) -> float:
    """A mean over a batch of fixed size is measured by rescaling, which stretches momentum too."""
    effect = probed.probe.effect
    if (
        probed.probe.noise_ratio
        and effect
        and effect.tensors[0].channel.kind is not ChannelKind.GRADIENT
    ):
        return 1.25 * probed.allowed if probed.step == 0 else math.inf
    return probed.bar


def _weigh_effects(findings: Findings, probes: Sequence[ProbedStep], step_of: StepOf) -> None:
    won = _play_game(findings, probes, step_of)
    effects = trusted_effects(probes)
    excessive = [(one, effect) for one, effect in effects.items() if effect.mu_lower > _bar(one)]
    if worst := max(effects, key=lambda one: effects[one].mu_lower / _bar(one), default=None):
        bound = Bound(effects[worst].mu_lower, _bar(worst), findings.level(BOUND_SHARE))
        ruling = findings.weigh(bound, BOUND_SHARE, "one record's effect against the noise")
    if won is not None:
        accuse_of_excess(findings, *won)
    elif excessive:
        accuse_of_excess(findings, ruling, *_best_measured(excessive))
    else:
        _doubt_rescaled(findings, probes)


def _play_game(
    findings: Findings, probes: Sequence[ProbedStep], step_of: StepOf
) -> tuple[Ruling, ProbedStep, Effect] | None:
    """On the most suspect step, or else the last, whose copy is at hand. None unless it refutes."""
    effects = ((one, one.probe.effect) for one in probes if math.isfinite(one.allowed))
    playable = [(one, effect) for one, effect in effects if effect and effect.game]
    if not playable:
        return None
    excessive = [(one, effect) for one, effect in playable if effect.mu_lower > one.bar]
    probed, effect = _best_measured(excessive) if excessive else playable[-1]
    game, bar = effect.game, probed.bar
    assert game is not None
    if not probed.probe.white and probed.setting is None:
        bar *= _UNKNOWN_SHAPE
    proved = excessive and probed.probe.white
    copies, trials = game.design(bar, _MOST_GAMES_IF_PROVED if proved else math.inf)
    budget, scores, failed = findings.budget(2 * trials, _GAME_SHARE), list[list[float]](), False

    def draw(more: int) -> Counts | None:
        nonlocal failed
        if failed:
            return None
        try:
            with step_of(probed) as step:
                fresh = [game.play(step, copies) for _ in range(more)]
        except StepFailedError:
            failed = True
            return None
        scores.extend(fresh)
        budget.spend(2 * more, "Playing the membership game")
        probed.trials += 2 * more
        members, non_members = (np.array(scores) > copies * game.mu / 2).sum(axis=0).tolist()
        return Counts(members, len(scores), non_members, len(scores))

    attack = f"step {probed.number:,} moves the weights along the canary's gradient"
    premise, fewest = _step_premise(bar / TOLERANCE, copies), min(trials, game.effort.games)
    if not (ruling := confirm(draw, budget, attack=attack, premise=premise, cost=2, fewest=fewest)):
        return None
    probed.scores, probed.copies = Scores(*np.array(scores).T), copies
    findings.judge.illustrate(ruling, probed.scores)
    return (ruling, probed, effect) if ruling.refuted else None


def _weigh_carry(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    """A finding where the two steps together pass one step's bar, and else perhaps a doubt."""
    if Cause.UNPROTECTED_STATE not in findings.causes:
        _weigh_state(findings, probes)
    if Cause.UNPROTECTED_STATE not in findings.causes:
        _doubt_total(findings, probes)


def _doubt_total(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    """Effects that add up to no more than one step's could be had by mixing DP-SGD's updates."""
    for probed in probes:
        probe = probed.probe
        later, carry = probe.dependence, probe.carry
        if probe.effect is None or not (carry or (later and later.gradient_returns)):
            continue
        total = probe.effect.mu * (1 + later.carried) if later and later.carried else math.inf
        if _steps_seen(probed) < min(BRIEF_SERIES, max(map(_steps_seen, probes))):
            continue  # The run ends before the effect does.
        if total > probed.bar:
            names = carry.names if carry else ()
            findings.doubts.append(
                f"{_what(probed, names)} All of that record's effects together may be more than "
                f"the noise allows. {_CARRY_REMEDY}"
            )
            return


def _steps_seen(probed: ProbedStep) -> int:
    later = probed.probe.dependence
    return 1 if later is None else later.steps


def _what(probed: ProbedStep, names: Sequence[str]) -> str:
    return (
        f"At step {probed.number:,}, one record changes {listing(names or ['some state'])}, "
        "which gets no noise and enters the next step."
    )


def _weigh_state(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    carried = [(probed, carry) for probed in probes if (carry := probed.probe.carry)]
    if not carried:
        return
    probed, carry = max(carried, key=lambda one: (_is_excessive(*one), one[1].mu_lower))
    what = _what(probed, carry.names)
    chance = len(probes) * chance_of_no_error(TOLERANCE * probed.allowed, carry.trials)
    p_value = min(chance, 1.0) if _is_excessive(probed, carry) else 1.0
    ruling = findings.weigh(
        PValue(p_value, False), _CARRY_SHARE, "state that is kept between steps"
    )
    if not ruling.refuted:
        return
    witness = probed.witness(carry.canary, tensors=carry.names)
    # The size of what is carried may be a statistic of the records, such as their loss.
    if carry.noise_ratio:
        effect = "It rescales that step's noise, which gives it away."
    else:
        effect = (
            f"The noise is less than the {1 / probed.allowed:.3g} times its effect on both steps "
            "that the claim needs."
        )
    findings.accuse(
        ruling, Cause.UNPROTECTED_STATE, f"{what} {effect}", _CARRY_REMEDY, witness, probed.line
    )


def _is_excessive(probed: ProbedStep, carry: Carry) -> bool:
    rescaled = carry.noise_ratio is not None and abs(carry.noise_ratio - 1) >= 1e-3
    return rescaled or (probed.probe.white and carry.mu_lower > probed.bar)
