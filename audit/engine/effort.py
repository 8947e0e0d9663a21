"""How many runs an audit takes by default. Work is counted, so that the clock decides nothing."""

import math
import sys
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.engine.drawing import Subject, outcome, watched
from dpaudit.audit.engine.game import Game
from dpaudit.audit.engine.pilot import Pilot, try_call
from dpaudit.audit.runtime.seeding import reseed

# A function call inside pandas or scikit-learn takes about 1 µs, so this is about 100 s.
_WORK = 1e8
# What a run costs beyond the target's own calls, alone and in a batch, and for each value read.
_OVERHEAD, _BATCHED_OVERHEAD, _PER_VALUE = 250, 10, 2
_BATCHES = 2, 8
# Counting slows a call severalfold, and with this many it gets the fewest runs anyway.
_MOST_CALLS = 1_000_000
# Enough to clear ε = 1 at 95%, or to refute it at 99.9%.
_FEWEST_RUNS = 150
# A large ε may take this many times the usual work. Past that, the audit is inconclusive.
_MOST_FOR_THE_CEILING = 5
# More calls, or more bytes, than any detour for an unusual value takes. It is a third of what a
# loop or an array over the range up to 10⁵ does.
_GROWN = 30_000, 250_000
# Round figures absorb the few calls by which two counts may differ.
_ROUND_FACTORS = (1, 2, 3, 5, 10)


def planned_runs(
    pilot: Pilot, tables: Sequence[Any], seed: int, needed: int, most: float = math.inf
) -> int:
    """From the cost of a run on the first of `tables` that the target takes.

    The runs that go into counting are added to the pilot's.

    Args:
        needed: The runs that can clear the claim. They are planned if they are affordable.
        most: Runs beyond this are planned only if they are needed.
    """
    cost = float(_OVERHEAD)
    # How often a reply from another program is polled for depends on the machine.
    for table in () if pilot.subject.is_program else tables:
        with suppress(TargetError):
            cost = _cost(pilot, table, seed)
            break
    usual = _WORK / (cost + _PER_VALUE * pilot.size)
    runs = max(_FEWEST_RUNS, *(figure for figure in _round_figures(usual) if figure <= usual))
    if min(runs, most) < needed <= _MOST_FOR_THE_CEILING * runs:
        return min(figure for figure in _round_figures(needed) if figure >= needed)
    return int(min(runs, most))


def work_grows(subject: Subject, game: Game) -> bool:
    """Whether a call on the second table takes far more calls or memory. It takes two runs."""
    first, second = (_work(subject, table) for table in game.tables(subject.data))
    return bool((second > 2 * first + _GROWN).any())


def _work(subject: Subject, table: Any) -> Any:
    counted, traced = _Counted(subject.target), tracemalloc.is_tracing()
    rng = reseed(subject.target, np.random.SeedSequence(0))
    call = replace(subject, target=counted).caller(table, rng)
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        with watched("a table with one far-out record"):
            outcome(call)
        return np.array([sum(counted.calls), tracemalloc.get_traced_memory()[1] - before])
    finally:
        if not traced:
            tracemalloc.stop()


def _round_figures(near: float) -> list[int]:
    return [factor * 10 ** math.floor(math.log10(near)) for factor in _ROUND_FACTORS]


def _cost(pilot: Pilot, table: Any, seed: int) -> float:
    """The function calls that one more output takes."""

    def calls(size: int) -> int:
        counted = _Counted(pilot.subject.target, math.inf if pilot.batched else _MOST_CALLS)
        for _ in range(2):  # The first may fill caches.
            pilot.runs += try_call(pilot.subject, table, seed, size, through=counted)[1]
        return min(counted.calls)

    if not pilot.batched:
        return _OVERHEAD + calls(1)
    few, many = _BATCHES
    return _BATCHED_OVERHEAD + max(calls(many) - calls(few), 0) / (many - few)


@dataclass(frozen=True)
class _Counted:
    """Counts the functions, Python's and built-in, that each successful call enters."""

    target: Callable[..., Any]
    most: float = math.inf
    calls: list[int] = field(default_factory=list)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        count = 0

        def note(frame: object, event: str, argument: object) -> None:
            nonlocal count
            count += event.endswith("call")
            if count >= self.most:
                sys.setprofile(None)

        profiler: Any = sys.getprofile()
        sys.setprofile(note)
        try:
            output = self.target(*arguments, **keywords)
        finally:
            # cProfile's hook cannot be called from Python, so it must install itself.
            getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
        self.calls.append(count)
        return output
