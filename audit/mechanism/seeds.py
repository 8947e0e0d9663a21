"""Tries a function or a program for noise that is the same in every fresh run."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import TargetError
from dpaudit.audit.external import CommandError, CommandTarget
from dpaudit.audit.mechanism.drawing import Subject, hushed
from dpaudit.audit.mechanism.hanging import Watchdog
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.session import check_runs
from dpaudit.audit.seeds.trial import Caller, Rows, SeedTrial
from dpaudit.audit.targets import Target

_FIRST_BATCH, _BATCH = 2, 32
# Fresh noise gives the same outputs in the same order at most once in so many times.
_LEAST_ORDERS = 10**9


def try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """For the arguments of `audit_mechanism`."""
    claim: Claim = given["claim"]
    data = Setting.checked(given["data"], claim, given["bounds"], given["neighbour"]).data
    check_runs(given["runs"])

    def output(target: Target, rows: Rows, rng: np.random.Generator, *size: int) -> Any:
        part = "some rows of your data" if len(rows) else "an empty table"
        words = "your own data" if len(rows) == len(data) else part
        with Watchdog(lambda _: words) as watchdog, hushed():
            watchdog.calling(0)
            return Subject.of(target, None).caller(_rows_of(data, rows), rng)(*size)

    is_program = isinstance(getattr(target, "func", target), CommandTarget)
    return (_ProgramTrial if is_program else SeedTrial)(
        target, Caller(claim, len(data), output), given["seed"]
    )


def _rows_of(data: Any, rows: Rows) -> Any:
    if len(rows) == len(data) and (rows == np.arange(len(data))).all():
        return data
    if hasattr(data, "iloc"):
        return data.iloc[rows].reset_index(drop=True)
    return data[rows] if isinstance(data, np.ndarray) else type(data)(data[row] for row in rows)


class _ProgramTrial(SeedTrial):
    """A program's generators are out of sight, so it is started again with another seed."""

    def _look(self) -> None:
        with suppress(CommandError):
            if self._fresh(self._all, _FIRST_BATCH) != self._fresh(self._all, _FIRST_BATCH):
                return
            own = self._fresh(self._all, _BATCH)
            orders = math.factorial(_BATCH) // math.prod(map(math.factorial, Counter(own).values()))
            self.seeds_each_call = (
                orders >= _LEAST_ORDERS
                and own == self._fresh(self._all, _BATCH)
                and any(self._shows(rows, own) for rows in self._caller.other_tables())
            )

    def seeds_decide_all(self, fixed: list[Any]) -> bool:
        return self.seeds_each_call

    def with_secret_seeds(self) -> Target:
        """Each copy of the program would repeat the others, so only one may run."""
        self.needs_one_process = self.seeds_each_call
        return self.target

    def _shows(self, rows: Rows, own: list[str]) -> bool:
        with suppress(TargetError):
            return own != (other := self._fresh(rows, _BATCH)) and other == self._fresh(
                rows, _BATCH
            )
        return False

    def _fresh(self, rows: Rows, size: int) -> list[str]:
        program: Any = getattr(self.target, "func", self.target)
        program.close()
        self._calls += size
        output: Any = self._caller.output
        rng = np.random.default_rng((self._seed, self._calls))
        return list(map(repr, output(self.target, rows, rng, size)))
