"""Tries a function or a program for noise that is the same in every fresh run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.engine.budget import check_runs
from dpaudit.audit.engine.drawing import Subject, watched
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.runtime.external import CommandError, CommandTarget
from dpaudit.audit.runtime.seeds.restarts import Rows, repeats_its_noise
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.targets import Target, unwrapped


def try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """For the arguments of `audit_mechanism`."""
    claim: Claim = given["claim"]
    data = Setting.checked(given["data"], claim, given["bounds"], given["neighbour"]).data
    check_runs(given["runs"])

    def output(target: Target, rows: Rows, rng: np.random.Generator, *size: int) -> Any:
        part = "some rows of your data" if len(rows) else "an empty table"
        words = "your own data" if len(rows) == len(data) else part
        with watched(words):
            return Subject.of(target, None).caller(_rows_of(data, rows), rng)(*size)

    is_program = isinstance(unwrapped(target), CommandTarget)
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
        self.repeats_unseen = repeats_its_noise(
            self._restart, self._all, self._caller.other_tables()
        )

    def _restart(self, rows: Rows, size: int) -> list[str] | None:
        unwrapped(self.target).close()
        self._calls += size
        output: Any = self._caller.output
        rng = np.random.default_rng((self._seed, self._calls))
        try:
            return list(map(repr, output(self.target, rows, rng, size)))
        except CommandError:
            return None
