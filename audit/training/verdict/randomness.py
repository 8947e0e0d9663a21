"""Weighs noise that repeats or correlates, across steps or across tensors."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from dpaudit.attacks.gradients.noise import Echo
from dpaudit.attacks.gradients.step import Array, cosine
from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.probe.orders import Outcome
from dpaudit.audit.training.verdict.charges import Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed

_ECHO_SHARE, _SURE = 0.002, 1e-6
# Noise that is correlated on purpose takes earlier noise back, or at most smooths it.
_REPEATED = 0.8
_FRESH_NOISE = "Draw new noise for every coordinate at every step, and seed at most once."


def is_dependent(outcomes: Iterable[Outcome]) -> bool:
    """Whether noise links the steps in a way that may be meant, so that this is not DP-SGD."""
    return any(_link(outcome) for outcome in outcomes)


def _link(outcome: Outcome) -> str | None:
    number, dependence = outcome.step + 1, outcome.probe.dependence
    if dependence is not None and dependence.lag is not None:
        steps = "step" if dependence.lag == 1 else "steps"
        return f"From step {number:,} on, a step's noise is back {dependence.lag} {steps} later"
    echo = _trusted_echo(outcome)
    if echo is not None and echo.p_value < _SURE and echo.correlation < _REPEATED:
        return f"The noise of step {number:,} is correlated with that of step {echo.step + 1:,}"
    return None


def weigh_dependence(docket: Docket, probes: Sequence[Probed]) -> None:
    """Every bound on ε here takes the steps' noise to be independent."""
    outcomes = [probed.outcome for probed in probes]
    if link := next(filter(None, map(_link, outcomes)), None):
        docket.untested.append("The size of the noise, clipping, and the ε that the steps spend.")
        docket.cannot_clear(
            f"{link}, which momentum or other work on the noisy gradient does not explain. That "
            "is meant in DP-FTRL, and a fault in DP-SGD. The audit cannot work out ε for such "
            "noise. If the claim is DP-SGD's, add new noise alone at every step."
        )
    elif len(outcomes) > 1 and not any(outcome.probe.dependence for outcome in outcomes):
        if any(outcome.probe.effect for outcome in outcomes) and not docket.causes:
            docket.give_up(
                "Whether the steps' noise is independent, because the loop did not run several "
                "probing batches in a row."
            )
    elif longest := max((d.steps for o in outcomes if (d := o.probe.dependence)), default=0):
        docket.untested.append(f"Noise that comes back more than {longest - 1:,} steps later.")


def weigh_randomness(docket: Docket, probes: Sequence[Probed]) -> None:
    dependent = is_dependent(probed.outcome for probed in probes)
    found = _same_noise_twice(probes) or (None if dependent else _shared_noise(docket, probes))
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
        stored = alike(one.probe.stored_noise, other.probe.stored_noise, 1e-4)
        if stored or alike(one.own_noise, other.own_noise, 1e-8):
            message = (
                f"Steps {first.number:,} and {second.number:,} add the very same noise, so the "
                "difference of their updates has none."
            )
            return message, [first.number, second.number]
    return None


def alike(one: Array | None, other: Array | None, gap: float) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    varied = len(set(abs(one).round(12).tolist())) >= 5
    return varied and cosine(one, other) > 1 - gap


def _shared_noise(docket: Docket, probes: Sequence[Probed]) -> tuple[str, list[int]] | None:
    found = [(probed, one) for probed in probes if (one := probed.outcome.probe.sharing)]
    if not found:
        return None
    probed, sharing = max(found, key=lambda one: one[1].proved)
    verb = "has" if len(sharing.names) > 1 else "repeats, with"
    what = (
        f"At step {probed.number:,}, the noise on {listing(list(sharing.names))} {verb} "
        f"correlation {sharing.correlation:.2f} where the claim needs 0."
    )
    if not sharing.proved:
        docket.cannot_clear(f"{what} That seems to break the claim. {_FRESH_NOISE}")
        return None
    return f"{what} Subtracting one part of the update from another removes it.", [probed.number]


def _trusted_echo(outcome: Outcome) -> Echo | None:
    echo, probe = outcome.echo, outcome.probe
    plain = probe.white and probe.effect is not None and probe.effect.exact
    return echo if echo is not None and plain and abs(echo.correlation) > 0.15 else None


def _echo(probes: Sequence[Probed]) -> tuple[float, tuple[str, list[int]] | None]:
    """Opacus accounts for independent noise. Elsewhere only noise that repeats is surely wrong."""
    echoes = [
        (echo.p_value, probed.number, echo)
        for probed in probes
        if (echo := _trusted_echo(probed.outcome)) is not None
        and (probed.setting is not None or echo.correlation >= _REPEATED)
    ]
    if not echoes:
        return 1.0, None
    p_value, number, echo = min(echoes, key=lambda one: one[:2])
    message = (
        f"The noise of step {number:,} has correlation {echo.correlation:.2f} with the update of "
        f"step {echo.step + 1:,}, where the claim needs 0."
    )
    return min(1.0, p_value * len(probes)), (message, [echo.step + 1, number])
