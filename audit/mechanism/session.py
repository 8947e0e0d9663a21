"""One audit's access to its target: who runs it, and how many runs are left."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from dpaudit.attacks.features import Sides, Unread, joined
from dpaudit.audit.errors import InputError, TargetError
from dpaudit.audit.execution import Pool, open_pool, preserved_random_state
from dpaudit.audit.external import CommandTarget
from dpaudit.audit.judge import Judge
from dpaudit.audit.mechanism.drawing import Drawn, Lens, Pair, Subject, Task, draw
from dpaudit.audit.mechanism.pilot import Pilot, run_pilot, still_works
from dpaudit.audit.progress import Progress, silent

FEWEST_RUNS = 20
_MOST_RUNS = 40_000_000
_SECONDS = 7.5, 50.0
_RUNS_WORTH_WAITING_FOR = 150_000
_LATEST_SECONDS = 70.0
_SLOW_RUNS = 200
_OVERHEAD_SECONDS = 1.5e-6, 5e-8
_TASKS_PER_STAGE, _TASKS_PER_PROBE = 24, 4
_VALUES_PER_TASK = 1 << 20
_RUNS_PER_TASK = 1 << 13, 1 << 17
_LAST_CHECK = 4


@dataclass(frozen=True)
class Budget:
    """Where a piece of work must end: at a total of runs and, by default, at a time."""

    runs: int
    deadline: float | None
    floor: int = 0
    """Short of this total it goes on until `latest`, so a busy machine costs time and not power."""
    latest: float = 0.0


class Session:
    """Draws outputs within a budget. With a cap on runs, no choice depends on the clock."""

    def __init__(
        self, pool: Pool[Subject], pilot: Pilot, judge: Judge, runs: int | None, progress: Progress
    ) -> None:
        self.pool, self.pilot, self.judge = pool, pilot, judge
        self.spent = pilot.runs
        self.unread: set[Unread] = set()
        self.batched = pilot.subject.takes_size and not pilot.singly
        self.seconds_per_run = pilot.seconds_per_run + _OVERHEAD_SECONDS[self.batched]
        self._progress = progress
        self._started = time.monotonic()
        self._speedup = 0.8
        self._stages = 0
        wanted = pilot.seconds_per_run * _RUNS_WORTH_WAITING_FOR
        seconds = min(max(wanted, _SECONDS[0]), _SECONDS[1])
        deadline = self._started + seconds if runs is None else None
        cap = runs or _MOST_RUNS
        self.checks_again = cap >= _SLOW_RUNS and (runs is not None or wanted < 1000 * seconds)
        floor = min(int(0.6 * seconds / self.seconds_per_run), _RUNS_WORTH_WAITING_FOR)
        latest = self._started + min(4 * seconds, _LATEST_SECONDS)
        self.budget = Budget(cap - _LAST_CHECK * self.checks_again, deadline, floor, latest)

    def left(self, budget: Budget, seconds_per_run: float | None = None) -> int:
        """How many more runs fit in `budget`."""
        runs = budget.runs - self.spent
        if budget.deadline is not None:
            rate = self._speedup / (seconds_per_run or self.seconds_per_run)
            timely, late = (
                (end - time.monotonic()) * rate for end in (budget.deadline, budget.latest)
            )
            runs = min(runs, int(max(timely, min(late, budget.floor - self.spent))))
        return max(0, runs)

    def part(self, fraction: float, budget: Budget | None = None) -> Budget:
        """A fraction of what is left of `budget`, or of the whole audit's."""
        budget, now = budget or self.budget, time.monotonic()
        runs, floor = (
            self.spent + int(max(0, end - self.spent) * fraction)
            for end in (budget.runs, budget.floor)
        )
        deadline, latest = (
            now + max(0.0, end - now) * fraction for end in (budget.deadline or 0, budget.latest)
        )
        return Budget(runs, budget.deadline and deadline, floor, latest)

    def split(self, task: Task, size: float, among: int = 1) -> list[Task]:
        """`task` in pieces that fit in memory, for one of `among` pairs that run together."""
        target = self.pilot.subject.target
        piped = isinstance(getattr(target, "func", target), CommandTarget)
        most = _RUNS_PER_TASK[self.batched and not task.singly and not piped]
        most = max(1, min(most, int(_VALUES_PER_TASK / size)))
        pieces = max(math.ceil(task.runs / most), min(_TASKS_PER_STAGE // among, task.runs))
        return [replace(task, runs=(task.runs + piece) // pieces) for piece in range(pieces)]

    def draw(self, stage: str, tasks: Sequence[Task]) -> Iterator[Drawn]:
        """Run the tasks in order, each with a seed of its own unless it is paired."""
        self._stages += 1
        seeded = (
            replace(
                task,
                seed=(self.judge.seed, self._stages, 0 if task.paired else number + 1, *task.seed),
                singly=task.singly or self.pilot.singly,
            )
            for number, task in enumerate(tasks)
        )
        started, working = time.monotonic(), 0.0
        for drawn in self.pool.map(draw, seeded):
            self.spent += drawn.runs
            self.unread.update(*(side.unread for side in drawn.sides or ()))
            working += drawn.seconds
            self._tell(stage)
            yield self._without_clocks(drawn)
        if (elapsed := time.monotonic() - started) > 0.2:
            self._speedup = max(0.7, working / elapsed)

    def compare(self, stage: str, pairs: Iterable[Pair], runs: int, lens: Lens) -> Iterator[Drawn]:
        """A few runs of each pair from one random state, so that noise cancels where it can."""
        paired = lens is not Lens.TIME
        return self.draw(stage, [Task(pair, runs, lens, paired) for pair in pairs])

    def probe(self, pair: Pair, runs: int) -> Sides | None:
        """Paired outputs for a diagnosis, or None where the audit's runs or time are spent."""
        if self.left(replace(self.budget, floor=self.budget.runs)) < 2 * runs:
            return None
        tasks = [
            Task(pair, (runs + piece) // _TASKS_PER_PROBE, paired=True, seed=(piece,))
            for piece in range(_TASKS_PER_PROBE)
        ]
        return self.sides("diagnosing", tasks)

    def sides(self, stage: str, tasks: Sequence[Task]) -> Sides:
        """The outputs of several tasks on one pair, joined."""
        drawn = [one.sides for one in self.draw(stage, tasks) if one.sides]
        first, second = (joined(side) for side in zip(*drawn, strict=True))
        return first, second

    def _without_clocks(self, drawn: Drawn) -> Drawn:
        if drawn.sides is None or not self.pilot.drifting:
            return drawn
        first, second = (side.without(self.pilot.drifting) for side in drawn.sides)
        return replace(drawn, sides=(first, second))

    def _tell(self, stage: str) -> None:
        done = self.spent / max(self.budget.runs, 1)
        if self.budget.deadline is not None:
            elapsed = time.monotonic() - self._started
            done = max(done, elapsed / (self.budget.deadline - self._started))
        self._progress(stage, min(done, 1.0), 1.0)


@contextmanager
def open_session(
    subject: Subject,
    judge: Judge,
    *,
    own_data: Any,
    typical: Any = None,
    runs: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Iterator[Session]:
    """Try the target on the user's data, and get ready to run it many times.

    Args:
        own_data: The user's data in the form that the target takes.
        typical: A table like those of most pairs, by which to judge the speed of the target.
        runs: Caps the total. Without it, the session lasts about 10 s for a fast target and about
            a minute for a slow one.
    """
    check_runs(runs)
    with preserved_random_state():
        pilot = run_pilot(subject, own_data, judge.seed, runs, typical)
    check = partial(still_works, own_data, judge.seed)
    with open_pool(pilot.subject, workers=workers, scheduler=scheduler, rehearse=check) as pool:
        session = Session(pool, pilot, judge, runs, progress)
        yield session
        if session.checks_again:
            try:
                session.spent += check(pilot.subject)
            except TargetError as error:
                raise TargetError(
                    "The target worked at first, but keeps state from one call to the next, such "
                    f"as a spent budget. Make each call start afresh. {error}"
                ) from error


def check_runs(runs: int | None) -> None:
    """Refuse a cap on runs with which no audit can start."""
    if runs is not None and (not isinstance(runs, Integral) or runs < FEWEST_RUNS):
        raise InputError(
            f"runs must be a whole number of at least {FEWEST_RUNS}, but is {runs!r}. "
            "Most claims need thousands."
        )
