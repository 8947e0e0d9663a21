"""Decides which fits the claim is about, or that the script is not to be judged as DP-SGD."""

from collections.abc import Sequence

from dpaudit.audit.training.observe.log import Log
from dpaudit.audit.training.verdict.inquiry import Inquiry

# A sweep has a few models. Rounds of local training restart from the server's many times.
_MANY_MODELS = 5
_NOT_DP_SGD = (
    "That is not DP-SGD, whose premises are all that this audit tests. Give the training as a "
    "function to `dpaudit model` or `dpaudit mechanism`."
)


def private_fits(inquiries: Sequence[Inquiry]) -> list[Inquiry]:
    """Those that add noise, or say that they do. Random masks and augmentation give way to them."""
    for test in (_is_noisy_descent, lambda inquiry: inquiry.private):
        if found := list(filter(test, inquiries)):
            return found
    return []


def _is_noisy_descent(inquiry: Inquiry) -> bool:
    if inquiry.fit.declares_noise:
        return any(step.noise_multiplier for step in inquiry.fit.steps)
    probes = [outcome.probe for outcome in inquiry.outcomes]
    if any(probe.stored_noise is not None for probe in probes):
        return True
    clipped = any(probe.noised and probe.effect and probe.effect.saturated for probe in probes)
    return clipped or (inquiry.private and not all(step.ordinary for step in inquiry.fit.steps))


def why_not_dp_sgd(log: Log, inquiries: Sequence[Inquiry]) -> str | None:
    """Steps without noise refute the claim only if the noise cannot be anywhere else."""
    outcomes = [outcome for inquiry in inquiries for outcome in inquiry.outcomes]
    bare = [o.probe.exposure and o.probe.stored_noise is None for o in outcomes if not o.probe.deaf]
    if not bare or not all(bare) or any(step.setting for step in log.steps):
        return None
    models = len({inquiry.fit.model for inquiry in inquiries})
    if any(outcome.probe.noised for outcome in outcomes) and models < _MANY_MODELS:
        return None
    tables = {step.population for inquiry in inquiries for step in inquiry.fit.steps}
    if models > 1 and (len(tables) > 1 or log.drew_afterwards):
        return (
            f"The script trains {models:,} models or local copies without noise in their steps, as "
            f"federated averaging and PATE do. Noise may come where they are joined. {_NOT_DP_SGD}"
        )
    probed = {step for inquiry in inquiries if inquiry.outcomes for step in inquiry.fit.steps}
    if all(step.ordinary for step in probed) and not all(step.ordinary for step in log.steps):
        return (
            "Only ordinary training without noise could be probed, which may be pre-training or a "
            "baseline. Feed the private steps from a torch DataLoader."
        )
    if log.stopped_early and all(step.ordinary for step in log.steps):
        return (
            "--max-steps stopped the script during ordinary training without noise, which may be "
            "pre-training or a baseline. Let it run on to its private steps."
        )
    if log.drew_afterwards:
        return (
            "The steps get no noise, but the script draws random numbers after the last one, as "
            f"output perturbation does. {_NOT_DP_SGD}"
        )
    return None
