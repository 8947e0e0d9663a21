"""The ε and δ that a script claims for one fit."""

import math
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from dpaudit.audit.training.observe.accountants import epsilon_of
from dpaudit.audit.training.observe.log import Log, Reading, Target
from dpaudit.audit.training.verdict.fits import Fit

_DECIMAL = re.compile(r"\d+\.\d+")


class Source(Enum):
    """Where a claim comes from."""

    USER = auto()
    ACCOUNTANT = auto()
    EARLY_READING = auto()
    """The script took ε from its accountant, and then trained on."""
    TARGET = auto()
    """The script calibrated its noise for this ε, and never asked again."""


@dataclass(frozen=True)
class Promise:
    """`history` is the accountant's, as (noise multiplier, sample rate, steps)."""

    epsilon: float
    source: Source
    history: list[tuple[float, float, int]] = field(default_factory=list)
    mechanism: str = ""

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
    return Promise(
        max(value, _printed_total(fit, log, delta)), Source.ACCOUNTANT, history, mechanism
    )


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
    return any(f"{value:.{len(number.partition('.')[2])}f}" == number for number in numbers)
