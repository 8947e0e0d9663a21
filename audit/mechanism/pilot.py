"""A few first runs on the user's own data, which show how the target has to be called."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit.attacks.features import Feature, Sample, joined
from dpaudit.audit.errors import AuditError, TargetError
from dpaudit.audit.execution import reseed
from dpaudit.audit.mechanism.drawing import BatchError, Stopwatch, Subject, hushed
from dpaudit.audit.targets import failure

_CALLS = 10
_TRIES = 4
_BATCH = 32
_PATIENCE_SECONDS = 0.5
_MEASURABLE_SECONDS = 0.01
_LARGEST_BATCH = 1 << 17
_PILOT = 0


@dataclass(frozen=True)
class Pilot:
    """What the first runs showed."""

    subject: Subject
    runs: int
    seconds_per_run: float
    size: float
    """How many values an output holds."""
    repeatable: bool
    """Whether the same seed gives the same output."""
    singly: bool
    """Whether the outputs of one call with `size` cannot be trusted to be fresh."""
    drifting: frozenset[Feature]
    """Clocks and counters, which rise from each call to the next."""
    noisy: frozenset[Feature]
    """The features that were seen to vary."""


def rehearse(
    subject: Subject, data: Any, seed: int, size: int, stopwatch: Stopwatch | None = None
) -> tuple[Any, int]:
    """One call's result and the number of tries. Failing at every try is the user's to fix."""
    rng = reseed(subject.target, np.random.SeedSequence((seed, _PILOT)))
    call = replace(subject, target=stopwatch or subject.target).caller(data, rng)
    for tries in range(1, _TRIES + 1):
        try:
            with hushed():
                return (call(size) if subject.takes_size else call()), tries
        except AuditError:
            raise
        except BatchError as error:
            raise TargetError(
                f"The target has a parameter `size`, but with size={size} {error}. Return that "
                "many outputs along the first axis, or give it a value with --arg size=VALUE."
            ) from None
        except (Exception, SystemExit) as error:
            if tries == _TRIES:
                raise TargetError(
                    f"The target fails on your own data with {failure(error)}\n"
                    "Fix that first, or check --data, --column and --arg."
                ) from error
    raise AssertionError


def still_works(data: Any, seed: int, subject: Subject) -> int:
    """How many tries a call on `data` takes. A worker that imports this needs no SciPy."""
    return rehearse(subject, data, seed, 1)[1]


def run_pilot(subject: Subject, data: Any, seed: int, cap: int | None, typical: Any) -> Pilot:
    """Try the target on `data`. With a `cap` on runs, nothing here depends on the clock."""
    flight = _Flight(subject, data, seed)
    size = min(_BATCH, max(2, (cap or _BATCH * 100) // 100)) if subject.takes_size else 1
    first = flight.call(0, min(size, 2))
    if isinstance(first, Iterator):
        flight.subject = subject = replace(subject, keep=_listed)
        first = list(first)
    before = flight.sample([first])
    if cap is None and flight.seconds > _PATIENCE_SECONDS:
        size = min(size, 2)
    seen = [flight.sample([flight.call(attempt, size)]) for attempt in (1, 1)]
    if not before.same_as(flight.sample([first])):
        flight.subject = subject = replace(subject, keep=copy.deepcopy)
    if subject.takes_size:
        seen.append(flight.sample([flight.call(2, size)]))
        singly, drifting = _stale(seen[1], seen[2]), frozenset[Feature]()
        while cap is None and not singly and flight.quick and size < _LARGEST_BATCH:
            flight.call(3, size := size * 4)
        if singly:
            flight.call(3, 1)
    else:
        ample = cap >= 20 * _CALLS if cap else flight.seconds * _CALLS < _PATIENCE_SECONDS
        outputs = [flight.call(2 + attempt, 1) for attempt in range(_CALLS * ample)]
        seen.append(flight.sample(outputs))
        singly, drifting = False, _rising(seen[-1])
    if cap is None and typical is not None:
        flight.time_on(typical, 1 if singly else size)
    repeatable = seen[0].without(drifting).same_as(seen[1].without(drifting))
    everything = joined([before, *seen])
    noisy = frozenset(() if singly else _varying(everything))
    return Pilot(
        subject, flight.runs, flight.pace, seen[0].size, repeatable, singly, drifting, noisy
    )


class _Flight:
    def __init__(self, subject: Subject, data: Any, seed: int) -> None:
        self.subject, self._data, self._seed = subject, data, seed
        self.runs, self.seconds, self.pace = 0, 0.0, np.inf
        self._size = 0

    @property
    def quick(self) -> bool:
        return self.seconds < _MEASURABLE_SECONDS

    def call(self, attempt: int, size: int) -> Any:
        timed = Stopwatch(self.subject.target)
        result, tries = rehearse(self.subject, self._data, self._seed * 64 + attempt, size, timed)
        self.runs += size + tries - 1
        self.seconds = timed.seconds[-1]
        self.pace = min(self.pace if size == self._size else np.inf, self.seconds / size)
        self._size = size
        return self.subject.keep(result) if self.subject.keep else result

    def time_on(self, table: Any, size: int) -> None:
        self._data = table
        with suppress(TargetError):
            for attempt in range(3):
                self.call(attempt, size)

    def sample(self, results: list[Any]) -> Sample:
        return self.subject.sample(results[0] if self.subject.takes_size else results)


def _listed(output: Any) -> Any:
    return list(output) if isinstance(output, Iterator) else output


def _stale(batch: Sample, other: Sample) -> bool:
    """Whether each call repeats the same batch, or fills its batch with one output."""
    return batch.same_as(other) != (batch.is_constant and other.is_constant)


def _varying(sample: Sample) -> list[Feature]:
    return [feature for feature, column in sample.columns.items() if len(np.unique(column)) > 1]


def _rising(sample: Sample) -> frozenset[Feature]:
    return frozenset(f for f, column in sample.columns.items() if (np.diff(column) > 0).all())
