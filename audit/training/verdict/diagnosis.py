"""Names the cause when one record moves a step by more than its noise allows."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.attacks.gradients.effect import Effect, Tensor, gradient_share
from dpaudit.attacks.gradients.step import Kind
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.observe.log import Setting
from dpaudit.audit.training.probe.orders import Outcome
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, listing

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
_WRITING_REMEDY = "Let the batch reach the weights only through the clipped and noisy gradient."


@dataclass(frozen=True)
class Probed:
    """A probe, and the largest μ that the claim allows at its step."""

    outcome: Outcome
    allowed: float
    setting: Setting | None = None

    @property
    def number(self) -> int:
        """The step, counted from 1."""
        return self.outcome.step + 1

    def witness(self, canary: object, **figures: Any) -> dict[str, Any]:
        rows = "" if self.outcome.row_numbers else " (rows of that step's own batch)"
        batch = self.outcome.probe.crowd or "one batch"
        summary = f"Step {self.number:,}, on {batch} with and without {canary}{rows}."
        return {
            "summary": summary,
            "step": self.number,
            "canary": str(canary),
            "needed_noise_multiplier": 1 / self.allowed,
            **figures,
        }


def is_public(probed: Probed, effect: Effect) -> bool:
    """Whether μ is set by a clip norm. Otherwise it tells the size of a real record's gradient."""
    ratio = max(effect.mu / probed.allowed, 1e-30)
    return effect.saturated or abs(math.log(ratio)) < _AT_THE_CLIP_NORM


def published(probed: Probed, effect: Effect) -> Effect:
    """The effect as a report may give it: where it is not public, to within a factor of 2."""
    if is_public(probed, effect):
        return effect
    unit = probed.allowed if math.isfinite(probed.allowed) else 1.0
    mu, lower = (
        unit * 2.0 ** math.floor(math.log2(max(one / unit, 1e-30)))
        for one in (effect.mu, effect.mu_lower)
    )
    return replace(effect, mu=mu * math.sqrt(2), mu_lower=lower)


def diagnose(probed: Probed, effect: Effect) -> Charge:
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
    return Charge(cause, f"At step {probed.number:,}, {message} {multipliers}", remedy, witness)


def _cause(probed: Probed, effect: Effect) -> tuple[Cause, str, str]:
    if effect.mu_lower * gradient_share(effect) <= TOLERANCE * probed.allowed and any(
        tensor.channel.kind is Kind.CLIP_NORM for tensor in effect.tensors
    ):
        return (
            Cause.NOISE,
            "the gradient and the adaptive clip norm together reveal more than was accounted.",
            "Raise the noise on the count of unclipped records, or account for it in full.",
        )
    gradients = [t for t in effect.tensors if t.channel.kind is Kind.GRADIENT]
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
        if crowd := probed.outcome.probe.crowd:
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
    setting: Setting, gradients: list[Tensor], effect: Effect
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


def _written_outside(probed: Probed, gradients: list[Tensor], effect: Effect) -> list[str]:
    """Weights that are measured in place of their gradients, where those explain the excess."""
    rest = math.hypot(*(tensor.shift / tensor.noise for tensor in gradients))
    if rest > max(1.1 * probed.allowed, effect.mu / 2) or not (gradients or probed.setting):
        return []
    return [t.channel.name for t in _by_weight(effect) if t.channel.kind is Kind.WEIGHT]


def _quiet_tensors(gradients: list[Tensor], effect: Effect, allowed: float) -> list[Tensor]:
    """Those with less noise than the rest, if equal noise would have met the claim."""
    loudest = max((tensor.noise for tensor in gradients), default=0.0)
    quiet = [tensor for tensor in gradients if tensor.noise < 0.9 * loudest]
    evenly = math.hypot(*(tensor.shift for tensor in gradients)) / loudest if quiet else math.inf
    return quiet if evenly < 1.1 * allowed < effect.mu * 1.1 else []


def _by_weight(effect: Effect) -> list[Tensor]:
    return sorted(effect.tensors, key=lambda tensor: -tensor.shift / tensor.noise)


def _mostly(effect: Effect) -> str:
    return f", most of all in {_by_weight(effect)[0].channel.name}"
