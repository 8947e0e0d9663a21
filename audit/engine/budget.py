"""The runs that an audit may make, and its shares of the chance of a false accusation."""

import math
from collections.abc import Iterator
from numbers import Integral

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent

FEWEST_RUNS = 20


class Budget:
    """Counts runs and holds shares. What a part spends, the whole has spent.

    Args:
        runs: How many are planned.
        capped: The user chose that number. It is then never passed, and all of it goes into the
            best bound. Otherwise an audit ends as soon as it has refuted the claim.
    """

    def __init__(
        self, judge: Judge, runs: int, *, capped: bool = False, progress: Progress = silent
    ) -> None:
        self.judge, self.runs, self.capped = judge, runs, capped
        self.spent = 0
        self._share = judge.unspent
        self._progress = progress
        self._whole: Budget | None = None

    @property
    def left(self) -> int:
        return max(0, min(budget.runs - budget.spent for budget in self._outwards()))

    @property
    def share(self) -> float:
        """Of the judge's chance of error, what this budget may still stake."""
        return max(0.0, min(self.judge.unspent, *(budget._share for budget in self._outwards())))

    @property
    def level(self) -> float:
        """The chance of a false accusation that its share buys."""
        return self.judge.level(self.share)

    def part(self, runs: float = 1.0, share: float = 1.0, *, most: float = math.inf) -> "Budget":
        """These fractions of what is left, and at `most` so many runs. The rest stays here."""
        part = Budget(self.judge, int(min(self.left * runs, most)), capped=self.capped)
        part._share, part._whole = self.share * share, self
        return part

    def spend(self, runs: int, stage: str) -> None:
        for budget in self._outwards():
            budget.spent += runs
        budget._progress(stage, min(budget.spent, budget.runs), budget.runs)

    def extend(self, runs: int) -> int:
        """Plan so many more runs, unless there is a cap. Returns how many were added."""
        if self.capped or runs <= 0:
            return 0
        for budget in self._outwards():
            budget.runs += runs
        return runs

    def stake(self) -> float:
        """Take the whole share, before the evidence that it pays for is drawn."""
        share = self.share
        for budget in self._outwards():
            budget._share -= share
        return share

    def _outwards(self) -> Iterator["Budget"]:
        budget: Budget | None = self
        while budget is not None:
            yield budget
            budget = budget._whole


def check_runs(runs: int | None, fewest: int = FEWEST_RUNS) -> None:
    """Refuse a cap that no audit could work with."""
    if runs is not None and (not isinstance(runs, Integral) or runs < fewest):
        raise InputError(f"runs must be a whole number of at least {fewest}, but is {runs!r}.")
