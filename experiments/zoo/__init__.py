"""Audits every correct and broken program of the tests on many seeds."""

from collections.abc import Callable
from dataclasses import dataclass

from dpaudit import Report


@dataclass(frozen=True)
class Case:
    """One program. Each `tests/audit/*/*cases.py` lists its own in `CASES`."""

    name: str
    broken: bool
    audit: Callable[[int], Report]
    """Audits the program with that seed, at 99.9% and with one worker."""
    may_stay_open: bool = False
    """The audit cannot see what would decide it, as in a pipeline without `--data`."""
