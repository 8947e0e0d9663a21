"""Weighs what one step leaves to the next."""

from collections.abc import Sequence

from dpaudit.attacks.gradient_carry import Carry
from dpaudit.attacks.gradient_silence import chance_of_no_error
from dpaudit.audit.evidence import PValue
from dpaudit.audit.report import Cause
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed

_SHARE = 0.003
_REMEDY = (
    "Keep nothing of a batch for later steps but its noisy gradient. Compute momentum, error "
    "feedback and learning rates from that."
)


def weigh_carry(docket: Docket, probes: Sequence[Probed]) -> None:
    """A finding where the two steps together pass one step's bar, and else a warning."""
    carried = [(probed, carry) for probed in probes if (carry := probed.outcome.probe.carry)]
    if not carried or Cause.UNPROTECTED_STATE in docket.causes:
        return
    probed, carry = max(carried, key=lambda one: (_is_excessive(*one), one[1].mu_lower))
    what = (
        f"At step {probed.number:,}, one record changes {listing(carry.names or ['some state'])}, "
        "which gets no noise and enters the next step."
    )
    chance = len(probes) * chance_of_no_error(TOLERANCE * probed.allowed, carry.trials)
    p_value = min(chance, 1.0) if _is_excessive(probed, carry) else 1.0
    ruling = docket.weigh(PValue(p_value, False), _SHARE, "state that is kept between steps")
    if not ruling.refuted:
        docket.warnings.append(f"{what} That was not shown to break the claim, but it may.")
        return
    witness = probed.witness(carry.canary, tensors=carry.names)
    if carry.noise_ratio:
        witness["noise_ratio"] = carry.noise_ratio
        effect = f"It multiplies that step's noise by {carry.noise_ratio:.4g}, which gives it away."
    else:
        witness["noise_multiplier"] = 1 / carry.mu_lower
        effect = (
            f"The noise is at most {1 / carry.mu_lower:.3g} times its effect on both steps, where "
            f"the claim needs {1 / probed.allowed:.3g}."
        )
    docket.charge(ruling, Charge(Cause.UNPROTECTED_STATE, f"{what} {effect}", _REMEDY, witness))


def _is_excessive(probed: Probed, carry: Carry) -> bool:
    rescaled = carry.noise_ratio is not None and abs(carry.noise_ratio - 1) >= 1e-3
    bar = (TOLERANCE + probed.outcome.rounding) * probed.allowed
    return rescaled or (probed.outcome.probe.white and carry.mu_lower > bar)
