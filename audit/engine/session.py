"""One audit's access to its target: who runs it, and how many runs are left."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from dpaudit.attacks.outputs.features import Sides, Unread, joined
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.engine.drawing import Drawn, Lens, Pair, Subject, Task, draw
from dpaudit.audit.engine.effort import Effort, plan_effort, work_grows
from dpaudit.audit.engine.pilot import Pilot, run_pilot, still_works
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.seeding import preserved_random_state

FEWEST_RUNS = 20
# The last resort, for a target whose time goes where no calls are counted: into compiled code,
# another program or waiting. It is three times the planned work, and is reckoned for one process.
_LONGEST_LOOK_SECONDS = 300.0
# Once a violation is clear, more runs only sharpen the report.
_LONGEST_SHARPENING_SECONDS = 100.0
# A lead may take this many times the runs of the last look.
_MOST_FOR_A_LEAD = 3
_RUNS_WORTH_A_LAST_CHECK = 200
_TASKS_PER_STAGE, _TASKS_PER_PROBE = 24, 4
_VALUES_PER_TASK = 1 << 20
_RUNS_PER_TASK = 1 << 13, 1 << 17
_LAST_CHECK = 4


@dataclass(frozen=True)
class Budget:
    """The total of runs at which a piece of work must end."""

    runs: int


class Session:
    """Draws outputs within a budget of runs.

    A cap on runs makes one look. Without one there are several, each far longer than the last,
    and each draws just what a cap of its length would.
    """

    def __init__(
        self,
        pool: Runner[Subject],
        pilot: Pilot,
        judge: Judge,
        plan: int | Effort,
        progress: Progress,
    ) -> None:
        self.pool, self.pilot, self.judge = pool, pilot, judge
        self.capped = not isinstance(plan, Effort)
        effort = plan if isinstance(plan, Effort) else Effort((plan,), 0, pilot.seconds_per_run)
        self.looks, self.seconds_per_run = effort.looks, effort.seconds_per_run
        self.spent = pilot.runs + effort.spent
        self.unread: set[Unread] = set()
        self.notes: list[str] = []
        self.batched = pilot.subject.takes_size and not pilot.singly
        self._progress = progress
        self.begin(self.looks[-1])

    def begin(self, runs: int) -> None:
        """Start a look of this many runs, the pilot's included."""
        self.checks_again = runs >= _RUNS_WORTH_A_LAST_CHECK
        self.budget = Budget(self.spent + runs - self.pilot.runs - _LAST_CHECK * self.checks_again)
        self.untested: set[str] = set()
        self._look, self._stages, self._drawn = runs, 0, 0
        self._seconds = self._processor_seconds = 0.0

    def goes_on(self, *, clear: bool) -> bool:
        """Whether another look follows this one. Only here may the clock end an audit."""
        following = next((runs for runs in self.looks if runs > self._look), None)
        if following is None:
            return False
        if self._fits(following, _LONGEST_SHARPENING_SECONDS if clear else _LONGEST_LOOK_SECONDS):
            return True
        self.notes.append(
            f"The target is slow, so the clock stopped the audit short of the {self.looks[-1]:,} "
            f"runs planned. With the same seed, --runs {self._look} repeats it on any machine."
        )
        return False

    def extend(self, runs: int) -> int:
        """Add up to `runs` to the budget for a lead, unless there is a cap. Returns how many."""
        runs = min(runs, _MOST_FOR_A_LEAD * self.looks[-1])
        if self.capped or not self._fits(self.looks[-1], _LONGEST_LOOK_SECONDS):
            return 0
        self.budget = Budget(self.budget.runs + runs)
        return runs

    def _fits(self, runs: int, seconds: float) -> bool:
        # A busy machine slows the average run, but seldom the quickest, nor the processor's time.
        drawn = max(self._drawn, 1)
        pace = min(self.seconds_per_run, self._seconds / drawn)
        return runs * max(pace, self._processor_seconds / drawn) <= seconds

    def left(self, budget: Budget) -> int:
        """How many more runs fit in `budget`."""
        return max(0, budget.runs - self.spent)

    def part(self, fraction: float, budget: Budget | None = None) -> Budget:
        """A fraction of what is left of `budget`, or of the whole look's."""
        return Budget(self.spent + int(self.left(budget or self.budget) * fraction))

    def split(self, task: Task, size: float, among: int = 1) -> list[Task]:
        """`task` in pieces that fit in memory, for one of `among` pairs that run together."""
        piped = self.pilot.subject.is_program
        most = _RUNS_PER_TASK[self.batched and not task.singly and not piped]
        most = max(1, min(most, int(_VALUES_PER_TASK / size)))
        pieces = max(math.ceil(task.runs / most), min(_TASKS_PER_STAGE // among, task.runs))
        return [replace(task, runs=(task.runs + piece) // pieces) for piece in range(pieces)]

    def draw(self, stage: str, tasks: Sequence[Task]) -> Iterator[Drawn]:
        """Run the tasks in order, each with a seed of its own unless it is paired."""
        self._stages += 1
        seed = self.judge.seed, self._look, self._stages
        seeded = (
            replace(
                task,
                seed=(*seed, 0 if task.paired else number + 1, *task.seed),
                singly=task.singly or self.pilot.singly,
            )
            for number, task in enumerate(tasks)
        )
        for drawn in self.pool.map(draw, seeded):
            self.spent += drawn.runs
            self.unread.update(*(side.unread for side in drawn.sides or ()))
            self._drawn += drawn.runs
            self._seconds += drawn.seconds
            self._processor_seconds += drawn.processor_seconds
            self._progress(stage, min(self.spent / max(self.budget.runs, self.looks[-1]), 1.0), 1.0)
            yield self._without_clocks(drawn)

    def compare(self, stage: str, pairs: Iterable[Pair], runs: int, lens: Lens) -> Iterator[Drawn]:
        """A few runs of each pair from one random state, so that noise cancels where it can."""
        paired = lens is not Lens.TIME
        return self.draw(stage, [Task(pair, runs, lens, paired) for pair in pairs])

    def work_grows(self, pairs: Sequence[Pair]) -> bool:
        """Whether the second table of any pair takes far more work than the first."""
        self.spent += 2 * len(pairs)
        return any(list(self.pool.map(work_grows, pairs)))

    def probe(self, pair: Pair, runs: int) -> Sides | None:
        """Paired outputs for a diagnosis, or None where the audit's runs are spent."""
        if self.left(self.budget) < 2 * runs:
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


@contextmanager
def open_session(
    subject: Subject,
    judge: Judge,
    *,
    own_data: Any,
    typical: Any = None,
    runs: int | None = None,
    searches: int = 1,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Iterator[Session]:
    """Try the target on the user's data, and get ready to run it many times.

    Args:
        own_data: The user's data in the form that the target takes.
        typical: A table like those of most pairs, by which to judge the cost of a run.
        runs: Caps the total. Without it, the runs follow from the claim and that cost.
        searches: How many will share the runs, each of which must be able to clear the claim.
    """
    check_runs(runs)
    tables = [table for table in (typical, own_data) if table is not None]
    with preserved_random_state():
        pilot = run_pilot(subject, own_data, judge.seed, runs)
        plan = plan_effort(pilot, tables, judge, searches) if runs is None else int(runs)
    check = partial(still_works, own_data, judge.seed)
    with open_runner(pilot.subject, workers=workers, scheduler=scheduler, check=check) as pool:
        session = Session(pool, pilot, judge, plan, progress)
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
