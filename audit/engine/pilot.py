"""A few first runs on the user's own data, which show how the target has to be called."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Sample, joined
from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.engine.drawing import BatchError, Subject, hushed, watched
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import Target, failure

TRIES = 4
"""A target may fail at random, but not this many times running."""
# Noise rises through the most calls once in six billion times.
_FEWEST_CALLS, _MOST_CALLS = 6, 13
_BATCH = 8
# Short batches of a few possible values often agree by chance, but not this many times running.
_STALE_BATCHES = 3


@dataclass
class Pilot:
    """What the first runs showed."""

    subject: Subject
    runs: int = 0
    size: float = 1.0
    """How many values an output holds."""
    repeatable: bool = False
    """Whether the same seed gives the same output."""
    batched: bool = False
    """Whether the outputs of one call with `size` can be trusted to be fresh."""
    drifting: frozenset[Feature] = field(default_factory=frozenset)
    """Clocks and counters, which rise from each call to the next."""
    noisy: frozenset[Feature] = field(default_factory=frozenset)
    """The features that were seen to vary."""


def try_call(
    subject: Subject, data: Any, seed: int, size: int = 1, through: Target | None = None
) -> tuple[Any, int]:
    """One call's result, and the runs that it took. Failing at every try is the user's to fix.

    Args:
        through: A wrapper of the target, to call in its place.
    """
    rng = reseed(subject.target, np.random.SeedSequence((seed, 0)))
    call = replace(subject, target=through or subject.target).caller(data, rng)
    for failures in range(TRIES):
        try:
            with watched("your own data"):
                return (call(size) if subject.takes_size else call()), size + failures
        except AuditError:
            raise
        except BatchError as error:
            raise TargetError(
                f"The target has a parameter `size`, but with size={size} {error}. Return that "
                "many outputs along the first axis, or give it a value with --arg size=VALUE."
            ) from None
        except (Exception, SystemExit) as error:
            last = error
    raise TargetError(
        f"The target fails on your own data with {failure(last)}\n"
        "Fix that first, or check --data, --column and --arg."
    ) from last


def still_works(data: Any, seed: int, subject: Subject) -> int:
    """The runs that a call on `data` takes. A worker that imports this needs no SciPy."""
    return try_call(subject, data, seed)[1]


def run_pilot(subject: Subject, data: Any, seed: int, *, brief: bool = False) -> Pilot:
    """Try the target on `data`. A `brief` pilot takes three calls, and finds no clocks."""
    pilot = Pilot(subject)
    size = (2 if brief else _BATCH) if subject.takes_size else 1

    def call(number: int, size: int = size) -> Any:
        result, runs = try_call(subject, data, seed * 64 + number, size)
        pilot.runs += runs
        return pilot.subject.kept(result)

    def read(result: Any) -> Sample:
        batched = subject.takes_size
        with hushed():
            return subject.sample(result if batched else [result], batched=batched)

    first = call(0, min(size, 2))
    if isinstance(first, Iterator):
        pilot.subject, first = replace(subject, keep=_listed), list(first)
    seen = [read(first), read(call(1)), read(call(1))]
    if not seen[0].same_as(read(first)):
        pilot.subject = replace(subject, keep=copy.deepcopy)
    for _ in range(subject.takes_size * (1 if brief else _STALE_BATCHES)):
        seen.append(read(call(len(seen))))
        if not _stale(*seen[-2:]):
            pilot.batched = True
            break
    while not (subject.takes_size or brief) and len(seen) < _MOST_CALLS:
        seen.append(read(call(len(seen))))
        pilot.drifting = _rising(joined(seen))
        if len(seen) >= _FEWEST_CALLS and not pilot.drifting:
            break
    outputs = joined(seen)
    for attack in subject.attacks:
        if not len(outputs.present(attack.feature)):
            raise InputError(f"The attack {attack.name} gives NaN on your data. Return a number.")
    pilot.size = seen[1].size
    pilot.repeatable = seen[1].without(pilot.drifting).same_as(seen[2].without(pilot.drifting))
    if pilot.batched or not subject.takes_size:
        pilot.noisy = frozenset(f for f, c in outputs.columns.items() if len(np.unique(c)) > 1)
    return pilot


def _listed(output: Any) -> Any:
    return list(output) if isinstance(output, Iterator) else output


def _stale(batch: Sample, other: Sample) -> bool:
    """Whether each call repeats the same batch, or fills its batch with one output."""
    return batch.same_as(other) != (batch.is_constant and other.is_constant)


def _rising(sample: Sample) -> frozenset[Feature]:
    return frozenset(f for f, column in sample.columns.items() if (np.diff(column) > 0).all())
