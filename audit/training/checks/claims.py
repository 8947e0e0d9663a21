"""The ε and δ that a script claims for one fit.

The claim is always a figure that an accountant gave. Printed numbers can only put it in doubt.
"""

import math
import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from dpaudit.audit.training.checks.fits import ModelFit
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.watch.accountants import epsilon_of
from dpaudit.audit.training.watch.hooks import Line
from dpaudit.audit.training.watch.log import CalibratedTarget, EpsilonReading, RunLog

_DECIMAL = re.compile(r"\d+\.\d+")
# Not Adam's eps=1e-08, nor a count of steps.
_STATED = re.compile(r"(?i)(?:\beps(?:ilon)?|ε)\s*(?:[=:≈]|is|of)?\s*(\d+\.\d+)(?![\de])")


class ClaimSource(Enum):
    """Where a claim comes from."""

    USER = auto()
    ACCOUNTANT = auto()
    EARLY_READING = auto()
    """The script took ε from its accountant, and then trained on."""
    OTHER_ACCOUNTANT = auto()
    """The script ends by printing the ε of an accountant that recorded none of its steps."""
    TARGET = auto()
    """The script calibrated its noise for this ε, and never asked again."""


@dataclass(frozen=True)
class ScriptClaim:
    """`history` is the accountant's, as (noise multiplier, sample rate, steps)."""

    epsilon: float
    source: ClaimSource
    history: list[tuple[float, float, int]] = field(default_factory=list)
    mechanism: str = ""
    doubt: str | None = None
    """Why the script may be claiming something else."""
    line: Line | None = None
    """Where the script read it."""

    @property
    def recorded(self) -> int:
        return sum(steps for _, _, steps in self.history)


def script_delta(log: RunLog) -> float | None:
    """The δ that the script last gave Opacus."""
    given: list[EpsilonReading | CalibratedTarget] = [*log.targets, *log.readings]
    return given[-1].delta if given else None


def claim_for(
    fit: ModelFit, fits: list[ModelFit], log: RunLog, delta: float, epsilon: float | None
) -> ScriptClaim | None:
    """`epsilon` is the user's. Without it, the claim is whatever the script would tell a reader."""
    accountant = _accountant_of(fit, fits, log)
    history = [] if accountant is None else list(accountant.history)
    if epsilon is not None:
        return ScriptClaim(epsilon, ClaimSource.USER, history)
    target = _target_of(fit, log, delta)
    if accountant is None:
        return ScriptClaim(target.epsilon, ClaimSource.TARGET) if target else None
    readings = [reading for reading in log.readings if reading.accountant is accountant]
    unread = not log.stopped_early and all(reading.history != history for reading in readings)
    final = unread and readings and _is_final(readings[-1], log)
    if final and (early := _claim_of(readings[-1], ClaimSource.EARLY_READING, delta)):
        return early
    if (value := _reported(accountant, delta, log)) is None or not math.isfinite(value):
        return None
    own = ScriptClaim(value, ClaimSource.ACCOUNTANT, history, accountant.mechanism())
    if target is not None and not readings and value > TOLERANCE * target.epsilon:
        return replace(own, epsilon=target.epsilon, source=ClaimSource.TARGET)
    if len(fit.accountants) > 1 and (summed := _perhaps_summed(own, fit, log, delta)):
        return summed
    return _without_a_reading(own, fits, log, delta) if unread else own


def _is_final(reading: EpsilonReading, log: RunLog) -> bool:
    """Whether it is no mere progress message, though steps followed it."""
    printed = reading.epsilon > 0 and reading.printed_after == len(log.steps)
    return printed or (bool(reading.history) and not reading.in_loop)


def _claim_of(reading: EpsilonReading, source: ClaimSource, delta: float) -> ScriptClaim | None:
    epsilon: float | None = reading.epsilon
    if reading.delta != delta:
        epsilon = epsilon_of(reading.accountant, reading.history, delta)
    if epsilon is None:
        return None
    mechanism = reading.accountant.mechanism()
    return ScriptClaim(epsilon, source, reading.history, mechanism, line=reading.line)


def _without_a_reading(
    own: ScriptClaim, fits: list[ModelFit], log: RunLog, delta: float
) -> ScriptClaim:
    """The script never asks what its steps spent, so any ε that it gives comes from elsewhere."""
    counting = {id(accountant) for fit in fits for accountant in fit.accountants}
    others = [r for r in log.readings if id(r.accountant) not in counting and r.epsilon > 0]
    printed = [reading for reading in others if reading.printed_after == len(log.steps)]
    if printed and sum(fit.declares_noise for fit in fits) == 1:
        most = max(printed, key=lambda reading: reading.epsilon)
        other = _claim_of(most, ClaimSource.OTHER_ACCOUNTANT, delta)
        if other is not None and other.epsilon < own.epsilon:
            return other
    figures = [
        float(number) + 0.5 / 10 ** len(number.partition(".")[2])
        for number in _STATED.findall(log.closing_output)
    ]
    figures = figures or [reading.epsilon for reading in others if reading.delta == delta]
    if not figures or TOLERANCE * max(figures) >= own.epsilon:
        return own
    doubt = (
        f"The accountant of the steps holds ε = {own.epsilon:.3g}. The script never reads that, "
        "and gives a lower ε of its own. Say which is the claim with --epsilon."
    )
    return replace(own, doubt=doubt)


def _perhaps_summed(
    own: ScriptClaim, fit: ModelFit, log: RunLog, delta: float
) -> ScriptClaim | None:
    """A script may add up several accountants' figures, which is valid."""
    total = sum(_reported(one, delta, log) or 0.0 for one in fit.accountants)
    numbers = _DECIMAL.findall(log.closing_output)
    if not any(f"{total:.{len(number.partition('.')[2])}f}" == number for number in numbers):
        return None
    doubt = (
        f"The steps are split over {len(fit.accountants)} accountants, and the script seems to "
        f"print the sum of their figures, ε = {total:.3g}. If so, give that with --epsilon."
    )
    return replace(own, epsilon=total, doubt=doubt)


def _reported(accountant: Any, delta: float, log: RunLog) -> float | None:
    """The ε that the script read for its whole history, or else the one that it would have read."""
    for one in reversed(log.readings):
        if (
            one.accountant is accountant
            and one.history == accountant.history
            and one.delta == delta
        ):
            return one.epsilon
    return epsilon_of(accountant, accountant.history, delta)


def _accountant_of(fit: ModelFit, fits: list[ModelFit], log: RunLog) -> Any:
    """The one that recorded its steps; else one that the script read, or made, for nothing else."""
    if fit.accountants:
        return fit.accountants[-1]
    taken = {id(accountant) for other in fits for accountant in other.accountants}
    later = [other.steps[0].index for other in fits if other.steps[0].index > fit.steps[-1].index]
    end = min(later, default=len(log.steps))
    read = [
        r.accountant for r in log.readings if fit.steps[0].index <= r.steps <= end and r.history
    ]
    made = [one for steps, one in log.accountants if steps <= end and fit.declares_noise]
    return next((one for one in reversed(made + read) if id(one) not in taken), None)


def _target_of(fit: ModelFit, log: RunLog, delta: float) -> CalibratedTarget | None:
    first = next((step for step in fit.steps if step.noise_multiplier), fit.steps[0])
    earlier = [t for t in log.targets if t.steps <= first.index and t.delta == delta]
    if first.noise_multiplier is None:
        return earlier[-1] if len({target.epsilon for target in earlier}) == 1 else None
    return next((t for t in earlier[::-1] if t.noise_multiplier == first.noise_multiplier), None)
