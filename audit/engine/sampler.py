"""Draws a target's outputs on games, here or on workers, and spends their runs from a budget."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dpaudit.attacks.outputs.features import Sides, Unread, joined_sides
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.engine.budget import Budget, check_runs
from dpaudit.audit.engine.drawing import Drawn, Subject, Task, draw
from dpaudit.audit.engine.effort import planned_runs
from dpaudit.audit.engine.game import Channel, Game
from dpaudit.audit.engine.goal import trials_to_clear
from dpaudit.audit.engine.pilot import TRIES, Pilot, run_pilot, still_works
from dpaudit.audit.runtime.clock import Stopped, stoppable
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.seeding import preserved_random_state

_RUNS_WORTH_A_FULL_PILOT, _RUNS_WORTH_A_LAST_CHECK = 100, 200
# The least part of a search's runs, and of its share, that goes to its verdict.
_CONFIRMING_RUNS, _CONFIRMING_SHARE = 0.3, 0.5
# Several tasks keep the workers busy, and each costs about as much as this many quick runs.
_FEWEST_TASKS, _MOST_TASKS, _RUNS_WORTH_A_TASK = 8, 24, 64
# What one task may hold in memory. An output that is kept for a user's attack may be a table.
_MOST_VALUES, _MOST_BATCHED, _MOST_SINGLE, _MOST_SCORED = 1 << 20, 1 << 17, 1 << 13, 1 << 8


class Sampler:
    """One audit's access to its target."""

    def __init__(self, runner: Runner[Subject], pilot: Pilot, budget: Budget) -> None:
        self.runner, self.pilot, self.budget = runner, pilot, budget
        self.unread: set[Unread] = set()
        self.untested: set[str] = set()
        self._draws = 0

    def draw(self, tasks: Sequence[Task], budget: Budget, stage: str) -> Iterator[Drawn]:
        """Run the tasks in order, each with a seed of its own unless it is paired."""
        self._draws += 1
        seed = budget.judge.seed, self._draws
        seeded = (
            replace(
                task,
                seed=(*seed, 0 if task.paired else number + 1, *task.seed),
                singly=task.singly or not self.pilot.batched,
            )
            for number, task in enumerate(tasks)
        )
        for drawn in self.runner.map(draw, seeded):
            budget.spend(drawn.runs, stage)
            self.unread.update(*(side.unread for side in drawn.sides or ()))
            if drawn.sides and self.pilot.drifting:
                first, second = (side.without(self.pilot.drifting) for side in drawn.sides)
                yield replace(drawn, sides=(first, second))
            else:
                yield drawn

    def split(self, task: Task, size: float, *, among: int = 1, fewest: int = 1) -> list[Task]:
        """`task` in pieces that fit in memory, for one of `among` games that run together."""
        most = _MOST_SCORED if self.pilot.subject.attacks else _MOST_SINGLE
        if self.pilot.batched and not task.singly:
            most = _MOST_SINGLE if self.pilot.subject.is_program else _MOST_BATCHED
        most = max(1, min(most, int(_MOST_VALUES / size)))
        usual = min(max(task.runs // _RUNS_WORTH_A_TASK, _FEWEST_TASKS), _MOST_TASKS) // among
        pieces = min(max(math.ceil(task.runs / most), usual, fewest), task.runs)
        return [replace(task, runs=(task.runs + at) // pieces, seed=(at,)) for at in range(pieces)]

    def outputs(
        self, game: Game, runs: int, budget: Budget, stage: str, *, paired: bool = False
    ) -> Sides:
        """So many fresh outputs on each table. `paired` ones share their noise where they can."""
        tasks = self.split(Task(game, runs, paired=paired), self.pilot.size, among=1 + 3 * paired)
        return joined_sides(drawn.sides for drawn in self.draw(tasks, budget, stage) if drawn.sides)

    def screen(
        self, games: Iterable[Game], runs: int, budget: Budget, channel: Channel = Channel.VALUES
    ) -> Iterator[Drawn]:
        """A few runs of each game from one random state, so that noise cancels where it can."""
        paired = channel is not Channel.TIMING
        tasks = [Task(game, runs, channel, paired, screens=paired) for game in games]
        return self.draw(tasks, budget, "screening")


@contextmanager
def open_sampler(
    subject: Subject,
    judge: Judge,
    *,
    own_data: Any,
    typical: Any = None,
    runs: int | None = None,
    most: float = math.inf,
    searches: int = 1,
    brief: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Iterator[Sampler]:
    """Try the target on the user's data, plan the budget, and get ready to run it many times.

    Args:
        own_data: The user's data in the form that the target takes.
        typical: A table like those of most games, by which to judge the cost of a run.
        runs: Caps the total. Without it, the runs follow from the claim and that cost.
        most: The most runs to plan, unless the claim needs more.
        searches: How many will share the runs, each of which must be able to clear the claim.
        brief: Keep the pilot to three calls.
    """
    check_runs(runs)
    brief |= runs is not None and runs < _RUNS_WORTH_A_FULL_PILOT
    progress("trying your data", 0, None)
    with preserved_random_state(), stoppable():
        pilot = run_pilot(subject, own_data, judge.seed, brief=brief)
        tables = [table for table in (typical, own_data) if table is not None]
        total = runs or planned_runs(
            pilot, tables, judge.seed, runs_to_clear(judge, searches), most
        )
    checks = total >= _RUNS_WORTH_A_LAST_CHECK
    budget = Budget(judge, int(total) - TRIES * checks, capped=runs is not None, progress=progress)
    budget.spend(pilot.runs, "trying your data")
    check = partial(still_works, own_data, judge.seed)
    with open_runner(pilot.subject, workers=workers, scheduler=scheduler, check=check) as runner:
        yield Sampler(runner, pilot, budget)
        try:
            if checks:
                with suppress(Stopped), stoppable():
                    budget.spend(check(pilot.subject), "trying your data")
        except TargetError as error:
            raise TargetError(
                "The target worked at first, but keeps state from one call to the next, such as a "
                f"spent budget. Make each call start afresh. {error}"
            ) from error


def runs_to_clear(judge: Judge, searches: int = 1) -> int:
    """The runs of an audit in which each search can clear the claim."""
    trials = trials_to_clear(judge, _CONFIRMING_SHARE / searches)
    return math.ceil(searches * 2 * trials / _CONFIRMING_RUNS)
