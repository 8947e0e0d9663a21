"""Runs a target with its draws owned, and checks that the draws decide its outputs."""

import math
import os
import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from dpaudit.audit.core.errors import AuditError
from dpaudit.audit.core.location import Location
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.seeding import fingerprint, generators
from dpaudit.audit.runtime.targets import overflows_a_float
from dpaudit.audit.trace.adapter import REPLACEMENTS
from dpaudit.audit.trace.outputs import Columns, apart
from dpaudit.audit.trace.owning import draws_owned
from dpaudit.audit.trace.tape import CallSite, CallSites, Draw, Levels, Tape, is_own
from dpaudit.theory.checks import Floats

# Their compiled code draws nothing but through the generators that a trace owns.
_PLAIN_LIBRARIES = {"numpy", "pandas", "scipy", "pyarrow", "torch", "sklearn", "matplotlib", "PIL"}
_WAYS_OUT = {"subprocess", "multiprocessing", "concurrent", "socket", "ssl", "sqlite3"}
# Generators that move on in a traced run too: torch's, and the audit's own sources of seeds.
_OURS = re.compile(r"^torch|\.entropy$|\.secrets\.")
_SLOW_SECONDS = 0.3
_ENTROPY = os.urandom, getattr(os, "getrandom", None)


class UntraceableError(Exception):
    """Owning the draws would change what the target does. The message says why."""


class OutOfRunsError(Exception):
    """The trace has used all its runs."""


@dataclass(frozen=True)
class TracedRun:
    """One call of the target."""

    row: Floats
    tape: Tape
    failed: bool
    raised_at: Location | None
    spoilt: bool
    """Whether its floats overflowed, which no claim covers unless the user asks."""


class TracedTarget:
    """Counts the runs, and keeps what they show of the target as a whole."""

    def __init__(self, call: Callable[[Any], Any], holder: Any, seed: int, runs: int) -> None:
        self.call, self.most, self.spent = call, runs, 0
        self._holder = holder
        self.columns, self.sites = Columns(), CallSites()
        self.rng = np.random.default_rng([seed, 16])
        self.follows_noise = True
        self.derives_seeds = False
        """Whether it seeds generators with draws that the trace owns."""
        self.shares_state = False
        """Whether it draws twice from one state of a generator. The tape hides that."""
        self.fastest = math.inf
        """The seconds of its quickest call."""
        self.is_slow = False
        self.unseen: set[tuple[str, CallSite | None]] = set()
        self.unsteady: set[int] = set()
        """The columns that differ between runs with the same draws."""

    @property
    def left(self) -> int:
        return self.most - self.spent

    def random_levels(self) -> Levels:
        return Levels(int(self.rng.integers(2**62)))

    def run(
        self,
        table: Any,
        levels: Levels,
        recorded: Mapping[CallSite, list[Draw]] | None = None,
        *,
        follow: bool = False,
    ) -> TracedRun:
        """With `follow`, the tape sees additions. It replays the draws that are `recorded`."""
        if self.left <= 0:
            raise OutOfRunsError
        tape = Tape(self.sites, levels, recorded, follows_noise=follow and self.follows_noise)
        run = self._played(tape, lambda: self.call(table))
        for site, draws in () if levels.fill or levels.given else tape.by_site.items():
            self.sites.most_calls[site] = max(self.sites.most_calls[site], len(draws))
        return run

    def rows(self, *runs: TracedRun) -> Floats:
        """Their outputs, without the unsteady ones."""
        return self.steady([run.row for run in runs])

    def steady(self, rows: list[Floats]) -> Floats:
        table = self.columns.stacked(rows)
        table[:, list(self.unsteady)] = np.nan
        return table

    def _played(self, tape: Tape, call: Callable[[], Any]) -> TracedRun:
        self.spent += 1
        trouble: set[str] = set()
        started = time.perf_counter()
        try:
            with (
                stoppable(),
                draws_owned(follows_noise=tape.follows_noise),
                np.errstate(all="call", call=lambda kind, _: trouble.add(kind)),
            ):
                output = tape.play(call)
            self.fastest = min(self.fastest, time.perf_counter() - started)
            row, failed, line = self.columns.read(output), False, None
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            row, failed, line = self.columns.failure(error), True, _raised_at(error)
            if isinstance(error, OverflowError) and overflows_a_float(error):
                trouble.add("overflow")
        self.unseen |= tape.unseen
        spoilt = "overflow" in trouble or {"underflow", "invalid value"} <= trouble
        return TracedRun(row, tape, failed, line, spoilt)

    def check(self, table: Any) -> TracedRun:
        """Try the trace on a table on which the target works, and return one run."""
        with draws_owned():  # What the trace itself imports must not change the number of runs.
            modules = set(sys.modules)
        levels = self.random_levels()
        first = self.run(table, levels, follow=True)
        if first.failed:
            self.follows_noise = False
        if first.failed or sys.modules.keys() - modules:  # An import may have brought samplers.
            first = self.run(table, levels, follow=True)
        if first.failed:
            raise UntraceableError("the target fails when the audit owns its draws")
        if not first.tape.draws:
            raise UntraceableError("it draws from no generator or library that the audit knows")
        other = self.run(table, self.random_levels(), follow=True)
        marks = set(other.tape.marks)
        if fixed := {site for site, mark in first.tape.marks if (site, mark) in marks}:
            if not all(d.distribution.is_coin for site in fixed for d in first.tape.by_site[site]):
                raise UntraceableError("its noise is the same in every run")
            # Coins with a fixed seed are constants of the code.
            self.sites.left_alone |= fixed
            first = self.run(table, levels, follow=True)
        self.check_independent(first)
        again = self.run(table, levels)
        if len(again.tape.draws) != len(first.tape.draws):
            raise UntraceableError("equal draws lead it to different calls of its samplers")
        self.derives_seeds = not set(first.tape.marks).isdisjoint(again.tape.marks)
        self.unsteady = set(np.flatnonzero(apart(*self.rows(first, again))).tolist())
        # Noise from a store that a later run fills must not be filled from the tails.
        self.sites.closed = bool(self.unsteady)
        self.is_slow = self.fastest > _SLOW_SECONDS
        return first

    def check_independent(self, run: TracedRun) -> None:
        """For a run at random levels. The tape makes all draws independent, as most really are."""
        marks = Counter(mark for _, mark in run.tape.marks)
        if repeated := [site for site, mark in run.tape.marks if marks[mark] > 1]:
            self.shares_state = True
            self.unseen.add(("numbers from a generator's state that was used before", repeated[-1]))

    def may_draw_unseen(self, table: Any, *, wary: bool) -> bool:
        """Whether a run reaches randomness that the trace does not own.

        Such noise may be nearly always 0, so equal outputs do not rule it out. If `wary`, an
        output that varies anyway counts too, as does any generator that changes its state.
        It takes one run, even beyond the most.
        """
        if self.unseen or (wary and self.unsteady):
            return True
        reached: set[str] = set()

        def note(frame: FrameType, event: str, called: Any) -> None:
            module = str(frame.f_globals.get("__name__"))
            entropy = event == "c_call" and called in _ENTROPY and module not in ("random", "uuid")
            if entropy or frame.f_code is threading.Thread.start.__code__:
                reached.add("subprocess")
            elif event == "call":
                reached.add(module)
                reached.update(_named_modules(frame) if is_own(frame) else ())

        def profiled() -> Any:
            earlier = sys.getprofile()
            sys.setprofile(note)
            try:
                return self.call(table)
            finally:
                sys.setprofile(earlier)

        kept = dict(generators(self._holder))
        states = {at: fingerprint(one) for at, one in kept.items() if not _OURS.search(at)}
        self._played(Tape(self.sites, self.random_levels(), reads_generators=False), profiled)
        packages = {module.partition(".")[0] for module in reached}
        changed = any(fingerprint(kept[place]) != state for place, state in states.items())
        return (wary and changed) or bool(packages & (_WAYS_OUT | _compiled_packages()))


def _raised_at(error: BaseException) -> Location | None:
    own = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_own(frame)]
    return Location.of(own[-1][0].f_code.co_filename, own[-1][1]) if own else None


def _named_modules(frame: FrameType) -> set[str]:
    """A call of compiled code may leave no other sign."""
    found = set()
    for name in frame.f_code.co_names:
        value = frame.f_globals.get(name, sys.modules.get(name))
        is_module = isinstance(value, ModuleType)
        found.add(value.__name__ if is_module else type(value).__module__)  # type: ignore[union-attr]
        found.add(str(getattr(value, "__module__", "")) if callable(value) else "")
    return {"subprocess" if name in ("ctypes", "cffi") else name for name in found}


def _compiled_packages() -> set[str]:
    compiled = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if str(getattr(module, "__dict__", {}).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    }
    adapted = {module.partition(".")[0] for module, _ in REPLACEMENTS}
    return compiled - adapted - _PLAIN_LIBRARIES - sys.stdlib_module_names
