"""The ε and δ that a script claims for one fit."""

import math
import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from dpaudit.audit.training.observe.accountants import epsilon_of
from dpaudit.audit.training.observe.log import Log, Reading, Target
from dpaudit.audit.training.verdict.charges import TOLERANCE
from dpaudit.audit.training.verdict.fits import Fit

_DECIMAL = re.compile(r"\d+\.\d+")
# Not Adam's eps=1e-08, nor a count of steps.
_STATED = re.compile(r"(?i)(?:\beps(?:ilon)?|ε)\s*(?:[=:≈]|is|of)?\s*(\d+\.\d+)(?![\de])")


class Source(Enum):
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
class Promise:
    """`history` is the accountant's, as (noise multiplier, sample rate, steps)."""

    epsilon: float
    source: Source
    history: list[tuple[float, float, int]] = field(default_factory=list)
    mechanism: str = ""
    doubt: str | None = None
    """Why the script may be claiming less than this."""

    @property
    def recorded(self) -> int:
        return sum(steps for _, _, steps in self.history)


def script_delta(log: Log) -> float | None:
    """The δ that the script last gave Opacus."""
    given: list[Reading | Target] = [*log.targets, *log.readings]
    return given[-1].delta if given else None


def promise_for(
    fit: Fit, fits: list[Fit], log: Log, delta: float, epsilon: float | None
) -> Promise | None:
    """`epsilon` is the user's. Without it, the claim is whatever the script would tell a reader."""
    accountant = _accountant_of(fit, fits, log)
    history = [] if accountant is None else list(accountant.history)
    if epsilon is not None:
        return Promise(epsilon, Source.USER, history)
    target = _target_of(fit, log, delta)
    if accountant is None:
        return Promise(target.epsilon, Source.TARGET) if target else None
    mechanism = accountant.mechanism()
    readings = [reading for reading in log.readings if reading.accountant is accountant]
    early = None if log.stopped_early else _early_reading(readings, history, log)
    if early and (value := _reported(accountant, early.history, delta, log)) is not None:
        return Promise(value, Source.EARLY_READING, early.history, mechanism)
    if (value := _reported(accountant, history, delta, log)) is None or not math.isfinite(value):
        return None
    if target is not None and not readings and value > 1.01 * target.epsilon:
        return Promise(target.epsilon, Source.TARGET, history, mechanism)
    value = max(value, _printed_total(fit, log, delta))
    if log.stopped_early or any(reading.history == history for reading in readings):
        return Promise(value, Source.ACCOUNTANT, history, mechanism)
    return _without_a_reading(
        Promise(value, Source.ACCOUNTANT, history, mechanism), fits, log, delta
    )


def _without_a_reading(own: Promise, fits: list[Fit], log: Log, delta: float) -> Promise:
    """The script never asks what its steps spent, so any ε that it gives comes from elsewhere."""
    counting = {id(accountant) for fit in fits for accountant in fit.accountants}
    others = [r for r in log.readings if id(r.accountant) not in counting and r.epsilon > 0]
    printed = [reading for reading in others if _printed(reading.epsilon, log)]
    if printed and sum(fit.declares_noise for fit in fits) == 1:
        most = max(printed, key=lambda reading: reading.epsilon)
        value = _reported(most.accountant, most.history, delta, log)
        if value is not None and value < own.epsilon:
            return Promise(
                value, Source.OTHER_ACCOUNTANT, most.history, most.accountant.mechanism()
            )
    # A progress message is no claim.
    progress = [r.epsilon for r in log.readings if id(r.accountant) in counting]
    figures = [
        float(number) + 0.5 / 10 ** len(number.partition(".")[2])
        for number in _STATED.findall(log.closing_output)
        if not any(_is_written(value, number) for value in progress)
    ]
    figures = figures or [reading.epsilon for reading in others if reading.delta == delta]
    if not figures or TOLERANCE * max(figures) >= own.epsilon:
        return own
    doubt = (
        f"The accountant of the steps holds ε = {own.epsilon:.3g}. The script never reads that, "
        "and gives a lower ε of its own. Say which is the claim with --epsilon."
    )
    return replace(own, doubt=doubt)


def _reported(accountant: Any, history: list[Any], delta: float, log: Log) -> float | None:
    """The ε that the script read for this history, or else the one that it would have read."""
    for reading in reversed(log.readings):
        if reading.accountant is accountant and (reading.history, reading.delta) == (
            history,
            delta,
        ):
            return reading.epsilon
    return epsilon_of(accountant, history, delta)


def _accountant_of(fit: Fit, fits: list[Fit], log: Log) -> Any:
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


def _target_of(fit: Fit, log: Log, delta: float) -> Target | None:
    first = next((step for step in fit.steps if step.noise_multiplier), fit.steps[0])
    earlier = [t for t in log.targets if t.steps <= first.index and t.delta == delta]
    if first.noise_multiplier is None:
        return earlier[-1] if len({target.epsilon for target in earlier}) == 1 else None
    return next((t for t in earlier[::-1] if t.noise_multiplier == first.noise_multiplier), None)


def _early_reading(readings: list[Reading], history: list[Any], log: Log) -> Reading | None:
    """The last reading, if more steps followed and it was no mere progress message."""
    if not readings or readings[-1].history == history:
        return None
    last = readings[-1]
    final = bool(last.history) and not last.in_loop
    return last if final or (last.epsilon > 0 and _printed(last.epsilon, log)) else None


def _printed_total(fit: Fit, log: Log, delta: float) -> float:
    """A script may add up several accountants' figures, which is valid."""
    if len(fit.accountants) < 2:
        return 0.0
    total = sum(_reported(one, one.history, delta, log) or 0.0 for one in fit.accountants)
    return total if _printed(total, log) else 0.0


def _printed(value: float, log: Log) -> bool:
    """Whether this figure appears after the last step, on a line that speaks of ε."""
    lines = [line for line in log.closing_output.splitlines() if re.search("(?i)eps|ε|dp", line)]
    numbers = _DECIMAL.findall(" ".join(lines))
    return any(_is_written(value, number) for number in numbers)


def _is_written(value: float, number: str) -> bool:
    return f"{value:.{len(number.partition('.')[2])}f}" == number
