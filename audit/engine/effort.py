"""How many runs an audit takes by default. Work is counted, so that the clock decides nothing."""

import math
import sys
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine.drawing import Pair, Stopwatch, Subject, hushed
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.engine.pilot import Pilot, rehearse
from dpaudit.audit.runtime.seeding import reseed

# A function call inside pandas or scikit-learn takes about 1 µs, so this is about 100 s.
_WORK = 1e8
# What a run costs beyond the target's own calls, alone and in a batch, and for each value read.
_OVERHEAD, _BATCHED_OVERHEAD, _PER_VALUE = 250, 10, 2
_BATCHES = 2, 8
_TRIES = 2
# A large ε may take this many times the usual work. Past that, the audit is inconclusive.
_MOST_FOR_THE_CEILING = 5
# The least part of a search's runs that goes to its verdict.
_CONFIRMED = 0.3
# The first is the fewest runs that clear ε = 1 at 95%.
_LOOKS = (150, 500, 2500, 20_000, 80_000, 500_000, 3_000_000)
_LEAST_GROWTH = 2.5
# More calls, or more bytes, than any detour for an unusual value takes. It is a third of what a
# loop or an array over the range up to 10⁵ does.
_GROWN = 30_000, 250_000
_ROUND_FACTORS = (1, 2, 3, 5, 10)


@dataclass(frozen=True)
class Effort:
    """The runs of each look that a default audit may take, and those that went into counting."""

    looks: tuple[int, ...]
    spent: int
    seconds_per_run: float


def plan_effort(pilot: Pilot, tables: list[Any], judge: Judge, searches: int) -> Effort:
    """From the cost of a run on the first of `tables` that the target takes, and the claim."""
    counter = _Counter(pilot, judge.seed)
    cost = float(_OVERHEAD)
    # How often a reply from another program is polled for depends on the machine.
    for table in () if pilot.subject.is_program else tables:
        with suppress(TargetError):
            cost = counter.cost(table)
            break
    usual = _WORK / (cost + _PER_VALUE * pilot.size)
    # Round figures absorb the few calls by which two counts may differ.
    runs = max(_LOOKS[0], *(figure for figure in _round_figures(usual) if figure <= usual))
    needed = searches * _runs_to_clear(judge, 1 / searches)
    if runs < needed <= _MOST_FOR_THE_CEILING * runs:
        runs = min(figure for figure in _round_figures(needed) if figure >= needed)
    looks = (*(look for look in _LOOKS if look * _LEAST_GROWTH <= runs), runs)
    return Effort(looks, counter.runs, min(counter.pace, pilot.seconds_per_run))


def work_grows(subject: Subject, pair: Pair) -> bool:
    """Whether a call on the second table takes far more calls or memory. It takes two runs."""
    first, second = (_work(subject, table) for table in pair.tables(subject.data))
    return bool((second > 2 * first + _GROWN).any())


def _work(subject: Subject, table: Any) -> Any:
    counted, traced = _Counted(subject.target), tracemalloc.is_tracing()
    call = replace(subject, target=counted).caller(
        table, reseed(subject.target, np.random.SeedSequence(0))
    )
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        with Watchdog(lambda _: "a table with one far-out record") as watchdog, hushed():
            watchdog.calling(0)
            call()
    except AuditError:
        raise
    except (Exception, SystemExit):
        pass  # The screening sees a failure too.
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        if not traced:
            tracemalloc.stop()
    return np.array([sum(counted.calls), peak - before])


def _round_figures(near: float) -> list[int]:
    return [factor * 10 ** math.floor(math.log10(near)) for factor in _ROUND_FACTORS]


def _runs_to_clear(judge: Judge, share: float) -> float:
    """The runs of a search whose verdict can clear the claim, even on half of its share."""
    scratch, trials = Judge(judge.claim, confidence=judge.confidence, seed=0), 4
    perfect = scratch.weigh(Counts(trials, trials, 0, trials), share=share / 2, attack="")
    return 2 * trials * perfect.shortfall / _CONFIRMED


@dataclass
class _Counter:
    pilot: Pilot
    seed: int
    runs: int = 0
    pace: float = math.inf

    def cost(self, table: Any) -> float:
        """The function calls that one more output takes."""
        if not self.pilot.subject.takes_size or self.pilot.singly:
            return _OVERHEAD + self._calls(table, 1)
        few, many = _BATCHES
        more = self._calls(table, many) - self._calls(table, few)
        return _BATCHED_OVERHEAD + max(more, 0) / (many - few)

    def _calls(self, table: Any, size: int) -> int:
        """The fewest of several tries, since the first fills caches."""
        subject = self.pilot.subject
        counted, timed = _Counted(subject.target), Stopwatch(subject.target)
        wrappers: list[Callable[..., Any]] = [timed, *[counted] * _TRIES, timed]
        for wrapper in wrappers:
            self.runs += size + rehearse(subject, table, self.seed, size, wrapper)[1] - 1
        self.pace = min(self.pace, min(timed.seconds) / size)
        return min(counted.calls)


@dataclass(frozen=True)
class _Counted:
    """Counts the functions, Python's and built-in, that each successful call enters."""

    target: Callable[..., Any]
    calls: list[int] = field(default_factory=list)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        count = 0

        def note(frame: object, event: str, argument: object) -> None:
            nonlocal count
            count += event.endswith("call")

        profiler: Any = sys.getprofile()
        sys.setprofile(note)
        try:
            output = self.target(*arguments, **keywords)
        finally:
            # cProfile's hook cannot be called from Python, so it must install itself.
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
        self.calls.append(count)
        return output
