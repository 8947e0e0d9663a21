"""Names the cause when one record moves a step by more than its noise allows."""

import math
from dataclasses import replace
from typing import Any

from dpaudit.attacks.gradients.effect import ChannelEffect, Effect, gradient_share
from dpaudit.attacks.gradients.exposure import Exposure
from dpaudit.attacks.gradients.step import ChannelKind
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.probe.outcome import TOLERANCE, ProbedStep
from dpaudit.audit.training.watch.log import OptimizerSetting

# A few canaries may not show a clip norm, but an effect so near the claim's is one.
_AT_THE_CLIP_NORM = 0.15
_NOISE_REMEDY = (
    "Add noise of standard deviation noise_multiplier × clip norm to every coordinate of the sum "
    "of clipped gradients, with the clip norm now in use, and divide only afterwards."
)
_CLIPPING_REMEDY = (
    "Clip each record's whole gradient, over all tensors together, to the clip norm. Let no "
    "record affect another's gradient, and clip a record's augmented copies as one."
)
_MIXING_REMEDY = (
    "Compute each record's gradient from that record alone. Divide its loss by no count, sum or "
    "statistic of the batch, and clip each record on its own."
)
COLUMN_LOSS = (
    "Ghost clipping is given a loss of shape [B, 1]. Opacus multiplies it by the B clip factors, "
    "which broadcasts to [B, B], so every record is scaled by their sum and none is clipped."
)
COLUMN_LOSS_REMEDY = (
    "Give the criterion outputs and labels of shape [B], as with model(x).squeeze(1), so that the "
    "loss has shape [B]."
)
_WRITING_REMEDY = "Let the batch reach the weights only through the clipped and noisy gradient."


def is_public(probed: ProbedStep, effect: Effect) -> bool:
    """Whether μ is set by a clip norm. Otherwise it tells the size of a real record's gradient."""
    ratio = max(effect.mu / probed.allowed, 1e-30)
    return effect.saturated or abs(math.log(ratio)) < _AT_THE_CLIP_NORM


def published(probed: ProbedStep, effect: Effect) -> Effect:
    """The effect as a report may give it: where it is not public, to within a factor of 2."""
    if is_public(probed, effect):
        return effect
    unit = probed.allowed if math.isfinite(probed.allowed) else 1.0
    mu, lower = (
        unit * 2.0 ** math.floor(math.log2(max(one / unit, 1e-30)))
        for one in (effect.mu, effect.mu_lower)
    )
    return replace(effect, mu=mu * math.sqrt(2), mu_lower=lower)


def accuse_of_excess(
    findings: Findings, ruling: Ruling, probed: ProbedStep, effect: Effect
) -> None:
    """By Opacus's own clip norm where there is one, and otherwise by how canaries behave."""
    shown = published(probed, effect)
    size = f"{1 / shown.mu:.3g}" if shown is effect else f"below {1 / shown.mu_lower:.3g}"
    multipliers = (
        f"The noise is {size} times one record's effect, where the claim needs "
        f"{1 / probed.allowed:.3g}."
    )
    cause, message, remedy = _cause(probed, effect)
    witness = probed.witness(
        effect.canary,
        noise_multiplier=1 / shown.mu,
        tensors=[tensor.channel.name for tensor in _by_weight(effect)[:5]],
    )
    message = f"At step {probed.number:,}, {message} {multipliers}"
    line = probed.line
    if cause is Cause.CLIPPING and probed.column_loss:
        message, remedy, line = f"{COLUMN_LOSS} {message}", COLUMN_LOSS_REMEDY, probed.column_loss
    elif cause is Cause.CLIPPING and effect.additive is not False:
        line = probed.clipping_line or line
    findings.accuse(ruling, cause, message, remedy, witness, line)


def _cause(probed: ProbedStep, effect: Effect) -> tuple[Cause, str, str]:
    if effect.mu_lower * gradient_share(effect) <= TOLERANCE * probed.allowed and any(
        tensor.channel.kind is ChannelKind.CLIP_NORM for tensor in effect.tensors
    ):
        return (
            Cause.NOISE,
            "the gradient and the adaptive clip norm together reveal more than was accounted.",
            "Raise the noise on the count of unclipped records, or account for it in full.",
        )
    gradients = [t for t in effect.tensors if t.channel.kind is ChannelKind.GRADIENT]
    if written := _written_outside(probed, gradients, effect):
        words = (
            f"{effect.canary} also changes {listing(written)} outside the optimizer's step, with "
            "no clipping or noise."
        )
        return Cause.UNPROTECTED_STATE, words, _WRITING_REMEDY
    if quiet := _quiet_tensors(gradients, effect, probed.allowed):
        names = listing([tensor.channel.name for tensor in quiet])
        share = max(t.noise for t in quiet) / max(t.noise for t in gradients)
        words = f"the noise on {names} is only {share:.0%} of that on the other tensors."
        return Cause.NOISE, words, _NOISE_REMEDY
    if probed.setting is not None and gradients and effect.additive is not False:
        return _by_setting(probed.setting, gradients, effect)
    if effect.additive is False:
        words = f"the effect of {effect.canary} depends on the other records in its batch"
        if crowd := probed.probe.crowd:
            words += f", and goes furthest among {crowd}"
        return Cause.CLIPPING, f"{words}.", _MIXING_REMEDY
    largest = max(tensor.shift / tensor.noise for tensor in effect.tensors)
    if effect.separately and largest < 1.1 * probed.allowed:
        return Cause.CLIPPING, "each tensor or layer is clipped on its own.", _CLIPPING_REMEDY
    if effect.saturated or not effect.exact:
        return Cause.NOISE, "the noise is too small for the clip norm.", _NOISE_REMEDY
    words = (
        f"no single clip norm bounds the records: {effect.canary} goes furthest{_mostly(effect)}."
    )
    return Cause.CLIPPING, words, _CLIPPING_REMEDY


def _by_setting(
    setting: OptimizerSetting, gradients: list[ChannelEffect], effect: Effect
) -> tuple[Cause, str, str]:
    shift = math.hypot(*(tensor.shift for tensor in gradients)) * setting.divisor
    noise = shift / math.hypot(*(tensor.shift / tensor.noise for tensor in gradients))
    expected = setting.noise_multiplier * setting.clip_norm
    # A gradient that is rescaled afterwards moves both figures, so the further one is to blame.
    if shift / setting.clip_norm > expected / noise:
        how = (
            ", as when each tensor is clipped on its own" if effect.separately else _mostly(effect)
        )
        far = f"by {shift:.3g}, against" if effect.saturated else "further than"
        words = (
            f"{effect.canary} moves the summed gradient {far} the clip norm "
            f"{setting.clip_norm:.3g}{how}."
        )
        return Cause.CLIPPING, words, _CLIPPING_REMEDY
    words = (
        f"the noise has standard deviation {noise:.3g}, against {expected:.3g} for noise "
        f"multiplier {setting.noise_multiplier:.3g} and clip norm {setting.clip_norm:.3g}."
    )
    return Cause.NOISE, words, _NOISE_REMEDY


def _written_outside(
    probed: ProbedStep, gradients: list[ChannelEffect], effect: Effect
) -> list[str]:
    """Weights that are measured in place of their gradients, where those explain the excess."""
    rest = math.hypot(*(tensor.shift / tensor.noise for tensor in gradients))
    if rest > max(1.1 * probed.allowed, effect.mu / 2) or not (gradients or probed.setting):
        return []
    return [t.channel.name for t in _by_weight(effect) if t.channel.kind is ChannelKind.WEIGHT]


def _quiet_tensors(
    gradients: list[ChannelEffect], effect: Effect, allowed: float
) -> list[ChannelEffect]:
    """Those with less noise than the rest, if equal noise would have met the claim."""
    loudest = max((tensor.noise for tensor in gradients), default=0.0)
    quiet = [tensor for tensor in gradients if tensor.noise < 0.9 * loudest]
    evenly = math.hypot(*(tensor.shift for tensor in gradients)) / loudest if quiet else math.inf
    return quiet if evenly < 1.1 * allowed < effect.mu * 1.1 else []


def _by_weight(effect: Effect) -> list[ChannelEffect]:
    return sorted(effect.tensors, key=lambda tensor: -tensor.shift / tensor.noise)


def _mostly(effect: Effect) -> str:
    return f", most of all in {_by_weight(effect)[0].channel.name}"


def explain_exposure(probed: ProbedStep, exposure: Exposure) -> tuple[Cause, str, str, Any]:
    """The cause, the message, the remedy and the witness."""
    # Momentum and aliases are bare because their parameter is, and add nothing to its name.
    whole = [c for c in exposure.whole if c.kind in (ChannelKind.WEIGHT, ChannelKind.BUFFER)] or [
        *exposure.whole
    ]
    names = list(dict.fromkeys(channel.name for channel in whole or exposure.partial))
    witness = probed.witness(exposure.canary, tensors=names[:20], noise_multiplier=0)
    start = f"At step {probed.number:,},"
    needs = f"The claim needs noise multiplier {1 / probed.allowed:.3g}."
    if not probed.probe.noised:
        message = f"{start} the update depends on the records and gets no noise at all. {needs}"
        remedy = "Clip and add noise in every step that reads private records."
        return (Cause.NOISE, message, remedy, witness)
    if not whole:
        message = (
            f"{start} some coordinates of {listing(names)} get no noise, and one record moves "
            f"them. {needs}"
        )
        remedy = "Add noise to every coordinate, including those whose gradient is 0."
        return (Cause.NOISE, message, remedy, witness)
    message = (
        f"{start} one record changes {listing(names)}, to which no noise is added. Whoever sees "
        f"that can tell for certain whether the record was in the batch. {needs}"
    )
    remedy = "Train these with the private optimizer too, or freeze them."
    if whole[0].kind is ChannelKind.BUFFER:
        remedy = "Keep no statistics of private batches."
        remedy += " Replace BatchNorm with GroupNorm." * any("running_" in name for name in names)
    elif whole[0].kind is ChannelKind.SETTING:
        remedy = "Set these from the step's number, public data or the noisy gradient only."
    elif whole[0].kind is ChannelKind.OPTIMIZER:
        remedy = "Add the noise before the gradient reaches the optimizer."
    return (Cause.UNPROTECTED_STATE, message, remedy, witness)
