"""Weighs what one step leaves to the next."""

import math
from collections.abc import Sequence

from dpaudit.attacks.gradients.carry import Carry
from dpaudit.attacks.gradients.dependence import BRIEF_SERIES
from dpaudit.attacks.gradients.silence import chance_of_no_error
from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed

_SHARE = 0.003
_REMEDY = (
    "Keep nothing of a batch for later steps but its noisy gradient. Compute momentum, error "
    "feedback and learning rates from that."
)


def weigh_carry(docket: Docket, probes: Sequence[Probed]) -> None:
    """A finding where the two steps together pass one step's bar, and else perhaps a doubt."""
    if Cause.UNPROTECTED_STATE not in docket.causes:
        _weigh_state(docket, probes)
    if Cause.UNPROTECTED_STATE not in docket.causes:
        _doubt_total(docket, probes)


def _doubt_total(docket: Docket, probes: Sequence[Probed]) -> None:
    """Effects that add up to no more than one step's could be had by mixing DP-SGD's updates."""
    for probed in probes:
        probe = probed.outcome.probe
        later, carry = probe.dependence, probe.carry
        if probe.effect is None or not (carry or (later and later.gradient_returns)):
            continue
        total = probe.effect.mu * (1 + later.carried) if later and later.carried else math.inf
        if _steps_seen(probed) < min(BRIEF_SERIES, max(map(_steps_seen, probes))):
            continue  # The run ends before the effect does.
        if total > (TOLERANCE + probed.outcome.rounding) * probed.allowed:
            names = carry.names if carry else ()
            docket.cannot_clear(
                f"{_what(probed, names)} All of that record's effects together may be more than "
                f"the noise allows. {_REMEDY}"
            )
            return


def _steps_seen(probed: Probed) -> int:
    later = probed.outcome.probe.dependence
    return 1 if later is None else later.steps


def _what(probed: Probed, names: Sequence[str]) -> str:
    return (
        f"At step {probed.number:,}, one record changes {listing(names or ['some state'])}, "
        "which gets no noise and enters the next step."
    )


def _weigh_state(docket: Docket, probes: Sequence[Probed]) -> None:
    carried = [(probed, carry) for probed in probes if (carry := probed.outcome.probe.carry)]
    if not carried:
        return
    probed, carry = max(carried, key=lambda one: (_is_excessive(*one), one[1].mu_lower))
    what = _what(probed, carry.names)
    chance = len(probes) * chance_of_no_error(TOLERANCE * probed.allowed, carry.trials)
    p_value = min(chance, 1.0) if _is_excessive(probed, carry) else 1.0
    ruling = docket.weigh(PValue(p_value, False), _SHARE, "state that is kept between steps")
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
    docket.charge(ruling, Charge(Cause.UNPROTECTED_STATE, f"{what} {effect}", _REMEDY, witness))


def _is_excessive(probed: Probed, carry: Carry) -> bool:
    rescaled = carry.noise_ratio is not None and abs(carry.noise_ratio - 1) >= 1e-3
    bar = (TOLERANCE + probed.outcome.rounding) * probed.allowed
    return rescaled or (probed.outcome.probe.white and carry.mu_lower > bar)
