"""Weighs the probes of single steps: missing noise, and one record's effect against it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dpaudit import theory
from dpaudit.attacks.gradients.effect import Effect
from dpaudit.attacks.gradients.exposure import Exposure
from dpaudit.attacks.gradients.step import Kind
from dpaudit.audit.core.evidence import Counts, PValue, Scores
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.probe.orders import Outcome
from dpaudit.audit.training.verdict.carry import weigh_carry
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed, diagnose
from dpaudit.audit.training.verdict.randomness import (
    is_dependent,
    weigh_dependence,
    weigh_randomness,
)

BOUND_SHARE = 0.4
_GAME_SHARES, _EXPOSURE_SHARE, _SILENCE_SHARE = (0.25, 0.1), 0.1, 0.02
_SHAPE_SHARE = 0.002
# Noise that is not Gaussian follows another curve, which a game must clearly outdo.
_UNKNOWN_SHAPE = 1.5


def trusted_effect(outcome: Outcome, everywhere: Sequence[Outcome]) -> Effect | None:
    """The effect, where its bound on μ rests on nothing that was seen to be untrue."""
    probe = outcome.probe
    if probe.effect is None or not probe.white or probe.effect.mu_lower <= 0:
        return None
    if is_dependent(everywhere):
        return None
    if any(other.probe.game and other.probe.game.noisier_than_measured() for other in everywhere):
        return None
    return probe.effect


def why_unmeasured(outcomes: Sequence[Outcome]) -> str:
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


def weigh_steps(docket: Docket, probes: Sequence[Probed], *, fixed_size: bool) -> None:
    """All that single steps can show. Each fault is reported once, where it is worst."""
    dependent = is_dependent(probed.outcome for probed in probes)
    bare = _weigh_exposure(docket, probes, buffers_only=dependent)
    _weigh_silence(docket, probes)
    weigh_randomness(docket, probes)
    if not dependent:
        uneven = not fixed_size and _weigh_noise_ratio(docket, probes)
        shared = any((sharing := one.outcome.probe.sharing) and sharing.proved for one in probes)
        if not (bare or uneven or shared):
            _weigh_effects(docket, probes)
        weigh_carry(docket, probes)
    if not docket.causes:
        _weigh_shape(docket, probes)
    weigh_dependence(docket, probes)
    _note_doubts(docket, probes)


def _note_doubts(docket: Docket, probes: Sequence[Probed]) -> None:
    mixing = next((probed for probed in probes if probed.outcome.probe.mixing), None)
    if mixing is not None and Cause.CLIPPING not in docket.causes:
        docket.cannot_clear(
            f"At step {mixing.number:,}, a record's effect depends on the other records in its "
            "batch, as when the loss is divided by the batch's token count. No batch was found in "
            "which that breaks the claim, but the clip norm does not rule one out. Compute each "
            "record's gradient from that record alone."
        )
    bare = [
        probed.number
        for probed in probes
        if probed.outcome.probe.exposure and probed.outcome.probe.stored_noise is not None
    ]
    if bare and len(bare) < len(probes) and not docket.causes:
        docket.cannot_clear(
            f"Step {bare[0]:,} depends on the records and draws no noise. It has either none, or "
            "noise that was drawn earlier. Draw each step's noise within that step."
        )


def _step_premise(allowed: float, copies: int = 1) -> Premise:
    records = "" if copies == 1 else f", given {copies} copies of the canary,"
    words = f"a step with noise multiplier {1 / allowed:.3g}{records}"
    return Premise(theory.gdp(min(copies * allowed * TOLERANCE, 1e3)), words)


def _weigh_exposure(docket: Docket, probes: Sequence[Probed], *, buffers_only: bool) -> bool:
    """Returns whether it found noise missing from the release itself.

    `buffers_only` is for methods such as DP-FTRL, which keep an exact sum that is never released.
    """
    exposed = [
        (one, exposure)
        for one in probes
        if (exposure := one.outcome.probe.exposure) and one.outcome.probe.stored_noise is None
    ]
    if buffers_only:
        buffers = [(one, e, [c for c in e.whole if c.kind is Kind.BUFFER]) for one, e in exposed]
        exposed = [(one, replace(e, whole=tuple(own))) for one, e, own in buffers if own]
    if not exposed:
        return False
    probed, exposure = exposed[0]
    trials, attack = exposure.trials, "a number that gets no noise moves"
    premise = _step_premise(probed.allowed)
    ruling = docket.weigh(Counts(trials, trials, 0, trials), _EXPOSURE_SHARE, attack, premise)
    if not ruling.refuted:
        # Under Gaussian noise no number repeats exactly, so few trials are as good as many.
        ruling = docket.weigh_bound(True, 0, "equal numbers under fresh noise")
    charge = _exposure_charge(probed, exposure)
    docket.charge(ruling, charge)
    return charge.cause is Cause.NOISE


def _exposure_charge(probed: Probed, exposure: Exposure) -> Charge:
    # Momentum and aliases are bare because their parameter is, and add nothing to its name.
    whole = [c for c in exposure.whole if c.kind in (Kind.WEIGHT, Kind.BUFFER)] or [*exposure.whole]
    names = list(dict.fromkeys(channel.name for channel in whole or exposure.partial))
    witness = probed.witness(exposure.canary, tensors=names[:20], noise_multiplier=0)
    start = f"At step {probed.number:,},"
    needs = f"The claim needs noise multiplier {1 / probed.allowed:.3g}."
    if not probed.outcome.probe.noised:
        message = f"{start} the update depends on the records and gets no noise at all. {needs}"
        remedy = "Clip and add noise in every step that reads private records."
        return Charge(Cause.NOISE, message, remedy, witness)
    if not whole:
        message = (
            f"{start} some coordinates of {listing(names)} get no noise, and one record moves "
            f"them. {needs}"
        )
        remedy = "Add noise to every coordinate, including those whose gradient is 0."
        return Charge(Cause.NOISE, message, remedy, witness)
    message = (
        f"{start} one record changes {listing(names)}, to which no noise is added. Whoever sees "
        f"that can tell for certain whether the record was in the batch. {needs}"
    )
    remedy = "Train these with the private optimizer too, or freeze them."
    if whole[0].kind is Kind.BUFFER:
        remedy = "Keep no statistics of private batches."
        remedy += " Replace BatchNorm with GroupNorm." * any("running_" in name for name in names)
    elif whole[0].kind is Kind.SETTING:
        remedy = "Set these from the step's number, public data or the noisy gradient only."
    elif whole[0].kind is Kind.OPTIMIZER:
        remedy = "Add the noise before the gradient reaches the optimizer."
    return Charge(Cause.UNPROTECTED_STATE, message, remedy, witness)


def _weigh_silence(docket: Docket, probes: Sequence[Probed]) -> None:
    silenced = [(one, silence) for one in probes if (silence := one.outcome.probe.silence)]
    if not silenced:
        return
    probed, silence = min(
        silenced, key=lambda one: (one[1].p_value(TOLERANCE * one[0].allowed), one[1].harmless)
    )
    p_value = min(1.0, len(probes) * silence.p_value(TOLERANCE * probed.allowed))
    ruling = docket.weigh(PValue(p_value, False), _SILENCE_SHARE, "a step that one record stops")
    what = f"the step is skipped, or gets no noise, when its batch holds {silence.canary}"
    remedy = "Take every step with its noise, whatever the loss or the gradients of the batch are."
    if not ruling.refuted:
        where = f"At step {probed.number:,}, {what}."
        if silence.harmless:
            docket.untested.append(f"What a skipped step gives away. {where}")
        else:
            docket.cannot_clear(f"{where} That may give the record away. {remedy}")
        return
    message = (
        f"At step {probed.number:,}, {what}. That told whether the record was in the batch in all "
        f"{2 * silence.trials} trials. The claim needs noise multiplier {1 / probed.allowed:.3g}."
    )
    witness = probed.witness(silence.canary, noise_multiplier=0)
    docket.charge(ruling, Charge(Cause.NOISE, message, remedy, witness))


def _weigh_noise_ratio(docket: Docket, probes: Sequence[Probed]) -> bool:
    for probed in probes:
        probe = probed.outcome.probe
        if (ratio := probe.noise_ratio) is None or abs(ratio - 1) < 1e-3:
            continue
        by_size = ratio < 1 and abs(1 / (1 - ratio) - probed.outcome.batch_size - 1) < 0.5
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
        ruling = docket.weigh_bound(True, 0, "the size of the noise")
        docket.charge(ruling, Charge(cause, message, remedy, witness))
        return True
    return False


def _weigh_shape(docket: Docket, probes: Sequence[Probed]) -> None:
    """Other noise on top of enough Gaussian noise is no fault."""
    outcomes = [probed.outcome for probed in probes]
    for probed in probes:
        tails, effect = probed.outcome.probe.light_tails, trusted_effect(probed.outcome, outcomes)
        if tails is None or effect is None:
            continue
        if (most := tails.gaussian_share / effect.mu_lower) * _tolerance(
            probed
        ) * probed.allowed < 1:
            evidence = PValue(len(probes) * tails.p_value, False)
            if not (ruling := docket.weigh(evidence, _SHAPE_SHARE, "the noise's shape")).refuted:
                return
            message = (
                f"At step {probed.number:,}, the noise is not Gaussian: its kurtosis is at most "
                f"{tails.kurtosis:.2f}, against 3. A Gaussian part of it has a noise multiplier of "
                f"at most {most:.3g}, where the claim needs {1 / probed.allowed:.3g}."
            )
            remedy = "Draw Gaussian noise, as torch.randn does, and do not truncate it."
            witness = probed.witness(effect.canary, noise_multiplier=most)
            docket.charge(ruling, Charge(Cause.NOISE, message, remedy, witness))
            return


def _weigh_effects(docket: Docket, probes: Sequence[Probed]) -> None:
    outcomes = [probed.outcome for probed in probes]
    excessive = [
        (probed, effect)
        for probed in probes
        if (effect := trusted_effect(probed.outcome, outcomes)) is not None
        and effect.mu_lower > _tolerance(probed) * probed.allowed
    ]
    bound = docket.weigh_bound(
        bool(excessive), BOUND_SHARE, "one record's effect against the noise"
    )
    won = _weigh_games(docket, probes)
    if won is not None and (effect := won[0].outcome.probe.effect) is not None:
        docket.charge(won[1], diagnose(won[0], effect))
    elif excessive:
        docket.charge(bound, diagnose(*_best_measured(excessive)))
    else:
        _doubt_rescaled(docket, probes)


def _doubt_rescaled(docket: Docket, probes: Sequence[Probed]) -> None:
    """An excess that `_tolerance` lets pass. At the first step only weight decay can explain it."""
    outcomes = [probed.outcome for probed in probes]
    for probed in probes:
        effect, bar = trusted_effect(probed.outcome, outcomes), TOLERANCE + probed.outcome.rounding
        if effect is None or effect.mu_lower <= bar * probed.allowed:
            continue
        if probed.outcome.step:
            docket.untested.append(
                "The noise after the first step, because a mean over the batch cannot be told "
                "from momentum without a torch optimizer."
            )
        else:
            docket.cannot_clear(
                "The first step seems to have less noise than the claim needs, but it divides by "
                "the size of its batch, so weight decay may explain that. Divide by a constant."
            )
        return


def _best_measured(excessive: Sequence[tuple[Probed, Effect]]) -> tuple[Probed, Effect]:
    """Among the steps that are about the worst. Few canaries or draws can blur the cause."""
    worst = max(effect.mu_lower / probed.allowed for probed, effect in excessive)
    close = [one for one in excessive if one[1].mu / one[0].allowed > 0.97 * worst]
    # A few canaries may agree in every tensor by chance, but cannot differ by chance.
    return min(
        close,
        key=lambda one: (not one[1].saturated, one[1].separately, one[1].mu / one[1].mu_lower),
    )


def _tolerance(probed: Probed) -> float:
    """A mean over a batch of fixed size is measured by rescaling, which stretches momentum too."""
    probe = probed.outcome.probe
    if (
        probe.noise_ratio
        and probe.effect
        and probe.effect.tensors[0].channel.kind is not Kind.GRADIENT
    ):
        return 1.25 if probed.outcome.step == 0 else math.inf
    return TOLERANCE + probed.outcome.rounding


def _weigh_games(docket: Docket, probes: Sequence[Probed]) -> tuple[Probed, Ruling] | None:
    """The games on the most suspect steps, chosen by what was known before they were played."""

    def suspicion(probed: Probed) -> float:
        effect = probed.outcome.probe.effect
        return effect.mu_lower / probed.allowed if effect else 0.0

    # Rescaled noise differs between the sides of a game, which then follows no Gaussian curve.
    played = [
        one
        for one in probes
        if one.outcome.probe.game
        and math.isfinite(one.allowed)
        and not one.outcome.probe.noise_ratio
    ]
    won = None
    for probed, share in zip(
        sorted(played, key=suspicion, reverse=True), _GAME_SHARES, strict=False
    ):
        probe = probed.outcome.probe
        assert probe.game is not None
        game, allowed = probe.game, probed.allowed * _tolerance(probed) / TOLERANCE
        if not probe.white and probed.setting is None:
            allowed *= _UNKNOWN_SHAPE
        sides = game.members, game.non_members
        hits = [int((scores > game.threshold).sum()) for scores in sides]
        counts = Counts(hits[0], len(sides[0]), hits[1], len(sides[1]))
        attack = f"step {probed.number:,} moves the weights along the canary's gradient"
        ruling = docket.weigh(counts, share, attack, _step_premise(allowed, game.copies))
        docket.illustrate(ruling, Scores(*sides))
        won = won or ((probed, ruling) if ruling.refuted else None)
    return won
