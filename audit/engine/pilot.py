"""A few first runs on the user's own data, which show how the target has to be called."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Sample, joined
from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.engine.drawing import BatchError, Stopwatch, Subject, hushed
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import failure

_CALLS = 10
_TRIES = 4
_BATCH = 8
# Short batches of a few possible values often agree by chance, but not this many times running.
_STALE_BATCHES = 3
# From this cap on, the pilot is the same as without a cap.
_AMPLE_RUNS = 100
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
    subject: Subject, data: Any, seed: int, size: int, wrapped: Callable[..., Any] | None = None
) -> tuple[Any, int]:
    """One call's result and the number of tries. Failing at every try is the user's to fix."""
    rng = reseed(subject.target, np.random.SeedSequence((seed, _PILOT)))
    call = replace(subject, target=wrapped or subject.target).caller(data, rng)
    for tries in range(1, _TRIES + 1):
        try:
            with Watchdog(lambda _: "your own data") as watchdog, hushed():
                watchdog.calling(0)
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


def run_pilot(subject: Subject, data: Any, seed: int, cap: int | None) -> Pilot:
    """Try the target on `data`, in a number of runs that suits the `cap` on all runs."""
    flight = _Flight(subject, data, seed)
    ample = cap is None or cap >= _AMPLE_RUNS
    size = (_BATCH if ample else 2) if subject.takes_size else 1
    first = flight.call(0, min(size, 2))
    if isinstance(first, Iterator):
        flight.subject = subject = replace(subject, keep=_listed)
        first = list(first)
    before = flight.sample([first])
    seen = [flight.sample([flight.call(attempt, size)]) for attempt in (1, 1)]
    if not before.same_as(flight.sample([first])):
        flight.subject = subject = replace(subject, keep=copy.deepcopy)
    if subject.takes_size:
        singly, drifting = True, frozenset[Feature]()
        for attempt in range(_STALE_BATCHES if ample else 1):
            seen.append(flight.sample([flight.call(2 + attempt, size)]))
            if not (singly := _stale(*seen[-2:])):
                break
    else:
        outputs = [flight.call(2 + attempt, 1) for attempt in range(_CALLS * ample)]
        seen.append(flight.sample(outputs))
        singly, drifting = False, _rising(seen[-1])
    repeatable = seen[0].without(drifting).same_as(seen[1].without(drifting))
    everything = joined([before, *seen])
    noisy = frozenset(() if singly else _varying(everything))
    return Pilot(
        subject, flight.runs, flight.pace, seen[0].size, repeatable, singly, drifting, noisy
    )


class _Flight:
    def __init__(self, subject: Subject, data: Any, seed: int) -> None:
        self.subject, self._data, self._seed = subject, data, seed
        self.runs, self.pace = 0, np.inf

    def call(self, attempt: int, size: int) -> Any:
        timed = Stopwatch(self.subject.target)
        result, tries = rehearse(self.subject, self._data, self._seed * 64 + attempt, size, timed)
        self.runs += size + tries - 1
        self.pace = min(self.pace, timed.seconds[-1] / size)
        return self.subject.keep(result) if self.subject.keep else result

    def sample(self, results: list[Any]) -> Sample:
        batched = self.subject.takes_size
        return self.subject.sample(results[0] if batched else results, batched=batched)


def _listed(output: Any) -> Any:
    return list(output) if isinstance(output, Iterator) else output


def _stale(batch: Sample, other: Sample) -> bool:
    """Whether each call repeats the same batch, or fills its batch with one output."""
    return batch.same_as(other) != (batch.is_constant and other.is_constant)


def _varying(sample: Sample) -> list[Feature]:
    return [feature for feature, column in sample.columns.items() if len(np.unique(column)) > 1]


def _rising(sample: Sample) -> frozenset[Feature]:
    return frozenset(f for f, column in sample.columns.items() if (np.diff(column) > 0).all())
