"""Weighs noise that repeats or correlates, across steps or across tensors."""

from collections.abc import Sequence
from itertools import combinations

from dpaudit.attacks.gradient_step import Array, cosine
from dpaudit.audit.evidence import PValue
from dpaudit.audit.report import Cause
from dpaudit.audit.training.verdict.charges import Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed

_ECHO_SHARE = 0.002
_FRESH_NOISE = "Draw new noise for every coordinate at every step, and seed at most once."


def weigh_randomness(docket: Docket, probes: Sequence[Probed]) -> None:
    found = _same_noise_twice(probes) or _shared_noise(probes)
    p_value = 0.0
    if found is None:
        p_value, found = _echo(probes)
    ruling = docket.weigh(PValue(p_value, False), _ECHO_SHARE, "repeated noise")
    if ruling.refuted and found is not None:
        message, steps = found
        witness = {
            "summary": f"The noise of step {listing(list(map(str, steps)))}.",
            "step": steps[-1],
        } | ({"earlier_step": steps[0]} if len(steps) > 1 else {})
        docket.charge(ruling, Charge(Cause.RANDOMNESS, message, _FRESH_NOISE, witness))


def _same_noise_twice(probes: Sequence[Probed]) -> tuple[str, list[int]] | None:
    for first, second in combinations(probes, 2):
        one, other = first.outcome, second.outcome
        stored = _alike(one.probe.stored_noise, other.probe.stored_noise, 1e-4)
        if stored or _alike(one.own_noise, other.own_noise, 1e-8):
            message = (
                f"Steps {first.number:,} and {second.number:,} add the very same noise, so the "
                "difference of their updates has none."
            )
            return message, [first.number, second.number]
    return None


def _alike(one: Array | None, other: Array | None, gap: float) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    varied = len(set(abs(one).round(12).tolist())) >= 5
    return varied and cosine(one, other) > 1 - gap


def _shared_noise(probes: Sequence[Probed]) -> tuple[str, list[int]] | None:
    for probed in probes:
        if (sharing := probed.outcome.probe.sharing) is not None:
            names = listing(list(sharing.names))
            what = f"the noise on {names}" + (
                " has" if len(sharing.names) > 1 else " repeats, with"
            )
            message = (
                f"At step {probed.number:,}, {what} correlation {sharing.correlation:.2f} where "
                "the claim needs 0. Subtracting one part of the update from another removes it."
            )
            return message, [probed.number]
    return None


def _echo(probes: Sequence[Probed]) -> tuple[float, tuple[str, list[int]] | None]:
    echoes = [
        (echo.p_value, probed.number, echo)
        for probed in probes
        if (echo := probed.outcome.echo) is not None
        and abs(echo.correlation) > 0.15
        and probed.outcome.probe.white
        and (effect := probed.outcome.probe.effect) is not None
        and effect.exact
    ]
    if not echoes:
        return 1.0, None
    p_value, number, echo = min(echoes, key=lambda one: one[:2])
    message = (
        f"The noise of step {number:,} has correlation {echo.correlation:.2f} with the update of "
        f"step {echo.step + 1:,}, where the claim needs 0."
    )
    return min(1.0, p_value * len(probes)), (message, [echo.step + 1, number])
