"""A few calls of a target on the user's own rows, which show whether fixed seeds decide them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FrameType
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.provenance import data_hash
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.seeding import (
    fingerprint,
    generators,
    preserved_random_state,
    reseed,
)
from dpaudit.audit.runtime.seeds import kept
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.runtime.seeds.restarts import Output, Rows, repeats_its_noise, restart_of
from dpaudit.audit.runtime.seeds.wrappers import AsFresh, WithSecretSeeds
from dpaudit.audit.runtime.targets import Target
from dpaudit.audit.runtime.workers.worker import one_thread

# These draw their noise in native code, where a call that uses it looks like one that does not.
_UNSEEN_SAMPLERS = ("opendp", "pydp", "pacsynth", "rpy2")
# A coarse output, such as a rounded count, may come out the same by chance.
_TRIES = 3
_MOST_SNAPSHOTS = 50


@dataclass(frozen=True)
class Caller:
    """How one kind of audit calls its target."""

    claim: Claim | None
    size: int
    """How many rows the user's table has."""
    output: Output
    """What the target gives for a table of those rows. It must set no seed of its own."""
    is_service: bool = False
    counts_as_run: bool = True

    def other_tables(self) -> Iterator[Rows]:
        """Tables of the user's rows that a chain of the claim's neighbours leads to."""
        removes = self.claim is not None and self.claim.neighbours == "add-remove"
        if removes and not self.is_service and self.size > 1:
            yield np.arange(self.size - 1)
        for number in range(_TRIES):
            yield np.random.default_rng(number).integers(self.size, size=self.size)


class _FailedError(Exception):
    """The target failed. Saying so is the audit's job."""


@dataclass
class _Call:
    requests: Requests
    untouched: dict[str, bytes] = field(default_factory=dict)
    states: list[dict[str, bytes]] = field(default_factory=list)
    """Of the generators that had changed: before each seeding, and at the end."""
    output: Any = None
    """Kept alive, so that no later output can have its address."""
    digest: str = ""


class SeedTrial:
    """Finds the seeds that the target sets in each call, and the seeded generators it keeps."""

    def __init__(self, target: Target, caller: Caller, seed: int) -> None:
        self.target, self._caller, self._seed = target, caller, seed
        self.claim = caller.claim
        self._calls = 0
        self.seeds_each_call = False
        self.repeats_unseen = False
        """Whether fresh processes repeat noise whose source the audit cannot reseed."""
        self._used: dict[str, Any] = {}
        self._made: list[Any] = []
        self._lines: set[tuple[str, str, int]] = set()
        self._all = np.arange(caller.size)
        self.failed = False
        try:
            self._look()
        except _FailedError:
            self._used, self.failed = {}, True

    @property
    def runs(self) -> int:
        """What the trial takes of the audit's runs."""
        return self._calls * self._caller.counts_as_run

    def with_secret_seeds(self) -> Target:
        """The target as its algorithm. `reseed` already varies the generators that it keeps."""
        wrapper = WithSecretSeeds.of(self.target, is_service=self._caller.is_service)
        return wrapper if self.seeds_each_call or wrapper.twins else self.target

    @property
    def finds_seeds(self) -> bool:
        """Whether any seed may be fixed, harmless or not."""
        return bool(self.fixed_generators[0]) or self.seeds_each_call or self.repeats_unseen

    @property
    def fixed_generators(self) -> tuple[list[Any], bool]:
        """The kept generators that may be fixed, and whether all of them are known to be."""
        fixed = [*(self._used[place] for place in self._origins), *self._made]
        return fixed, kept.Origin.UNKNOWN not in self._origins.values()

    @property
    def location(self) -> Location | None:
        """The line that sets the fixed seed. Among several, the harmless ones cannot be told."""
        found = [kept.seeding_lines(self.target, place) for place in self._origins]
        found += [{Location.of(file, line)} for _, file, line in self._lines]
        lines = set[Location]().union(*found)
        return lines.pop() if len(lines) == 1 and all(found) else None

    @cached_property
    def _origins(self) -> dict[str, kept.Origin]:
        return kept.origins(self.target, self._used)

    def seeds_decide_all(self, fixed: list[Any]) -> bool:
        """Whether fresh runs draw nothing but what their seeds fix, and still show a record.

        An output that is a fixed function of the table, and not a constant, has no finite ε.
        """
        if self.repeats_unseen:
            return True
        as_fresh = AsFresh.of(self.target, fixed)
        secret = WithSecretSeeds.of(self.target, is_service=self._caller.is_service)
        try:
            own = self._call(as_fresh, self._all)
            if not _alike(own, self._call(as_fresh, self._all)):
                return False
            tries = (self._call(secret, self._all) for _ in range(_TRIES))
            if all(one.digest == own.digest for one in tries):
                return False
            for rows in self._caller.other_tables():
                if (other := self._call(as_fresh, rows)).digest != own.digest:
                    # The first table again, so that a clock in the output cannot pass for a record.
                    again = self._call(as_fresh, rows), self._call(as_fresh, self._all)
                    return _alike(other, again[0]) and _alike(own, again[1])
        except _FailedError:
            pass
        return False

    def _look(self) -> None:
        before, had_torch = dict(generators(self.target)), "torch" in sys.modules
        first = self._call(self.target, self._all)
        if not had_torch and "torch" in sys.modules:  # It came too late to be watched.
            first = self._call(self.target, self._all)
        after = dict(generators(self.target))
        self._used = {place: after[place] for place in first.states[-1] if place in after}
        unexplained = not (first.states[-1] or first.requests.from_system)
        if not (first.requests.seeds or unexplained):
            return
        second = self._call(self.target, self._all)
        self.seeds_each_call = bool(first.requests.seeds & second.requests.seeds)
        # A generator that the first call made, and that later calls go on with.
        new = (after[place] for place in second.states[-1] if place in after.keys() - before)
        self._made = [one for one in new if kept.seed_is_among(one, first.requests.seeds)]
        fixed = first.requests.seeds if self._made else second.requests.seeds
        self._lines = {line for line in first.requests.lines if line[0] in fixed}
        seeds_once = first.requests.seeds and not second.requests.seeds
        varies = first.digest != second.digest and not (self.seeds_each_call or self._made)
        if varies and (unexplained or seeds_once):
            restart = restart_of(self.target, self._caller.output)
            others = self._caller.other_tables()
            self.repeats_unseen = bool(restart and repeats_its_noise(restart, self._all, others))

    def _call(self, target: Target, rows: Rows) -> _Call:
        self._calls += 1
        with preserved_random_state(), one_thread():
            rng = reseed(target, np.random.SeedSequence((self._seed, self._calls), spawn_key=(0,)))
            watched = dict(generators(target)) | {"rng": rng.bit_generator}
            call = _Call(Requests(), {place: fingerprint(one) for place, one in watched.items()})
            call.requests.before_seeding = partial(_note_states, call, watched, _MOST_SNAPSHOTS)
            try:
                with stoppable(), watching(call.requests), _native_noise_noted(call.requests):
                    call.output = self._caller.output(target, rows, rng)
                call.digest = data_hash(call.output)
            except (Exception, SystemExit) as error:
                raise _FailedError from error
            _note_states(call, watched, len(call.states) + 1)
        return call


@contextmanager
def _native_noise_noted(requests: Requests) -> Iterator[None]:
    """A call into a library with a native sampler counts as a draw from the system."""

    def note(frame: FrameType, event: str, called: Any) -> None:
        module = called.__module__ if event == "c_call" else frame.f_globals.get("__name__")
        if str(module).lstrip("_").partition(".")[0] in _UNSEEN_SAMPLERS:
            requests.from_system = True
            sys.setprofile(earlier)

    earlier, loaded = sys.getprofile(), sys.modules.keys() & _UNSEEN_SAMPLERS
    if loaded:  # Profiling slows the target, so only then.
        sys.setprofile(note)
    try:
        yield
    finally:
        if loaded:
            sys.setprofile(earlier)
    requests.from_system |= loaded != sys.modules.keys() & _UNSEEN_SAMPLERS


def _note_states(call: _Call, watched: dict[str, Any], most: int) -> None:
    if len(call.states) < most:
        now = {place: fingerprint(generator) for place, generator in watched.items()}
        call.states.append({at: one for at, one in now.items() if one != call.untouched[at]})


def _alike(one: _Call, other: _Call) -> bool:
    """The two started from different random states, so any fresh draw leaves them apart."""
    fresh = one.requests.from_system or other.requests.from_system
    return not fresh and one.digest == other.digest and one.states == other.states
