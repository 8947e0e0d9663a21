"""What every audit takes. A job's fields are its command's flags and its keys in a suite."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.runtime.clock import Stopped, running_clock, stoppable, without_evidence
from dpaudit.audit.runtime.targets import load_target, loaded_together

if TYPE_CHECKING:
    from dpaudit.audit.data.tables import Table

Audit = Callable[..., Report]
"""An `audit_…` function that lacks only the settings which all audits share."""

_SHARED = ("confidence", "seed", "secret_seed", "workers", "scheduler", "time_limit")
_ROWS_BY_NUMBER = "Warnings about a file may name its rows by number, and never their content."


@dataclass
class Inputs:
    """Reads a job's tables, and keeps their warnings for its report."""

    warnings: list[str] = field(default_factory=list)

    def table(
        self, path: str | Path, columns: Sequence[str] | None = None, blanks_expected: bool = False
    ) -> "Table":
        from dpaudit.audit.data.tables import read_table

        table = read_table(path, columns, blanks_expected=blanks_expected)
        self.warnings += table.warnings
        return table


@dataclass(frozen=True)
class Prepared:
    """A job that is ready to run."""

    audit: Audit
    inputs: Inputs
    unused: list[str]
    """The fields that were given a value, and have no effect on this audit."""

    def run(self, progress: Progress) -> Report:
        tells_progress = "progress" in inspect.signature(self.audit).parameters
        report = self.audit(progress=progress) if tells_progress else self.audit()
        if self.inputs.warnings:
            report = replace(report, notes=(*report.notes, _ROWS_BY_NUMBER))
        return replace(report, warnings=(*dict.fromkeys(self.inputs.warnings), *report.warnings))


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """A subclass's docstring is its command's help. Import heavy modules inside `audit`."""

    default_seed: ClassVar[int | None] = None
    """Set where the audit runs no target, so that equal input gives an equal report."""

    epsilon: flags.Epsilon = None
    delta: flags.Delta = None
    confidence: flags.Confidence = 0.95
    seed: flags.Seed = None
    secret_seed: flags.SecretSeed = False
    workers: flags.Workers = None
    scheduler: flags.Scheduler = None
    time_limit: flags.TimeLimit = None

    @abstractmethod
    def audit(self, inputs: Inputs) -> Audit:
        """Read the files, load the target and check all that is quick to check."""

    def settings(self) -> dict[str, Any]:
        """The arguments that the shared flags give to the audit."""
        return {name: getattr(self, name) for name in _SHARED}

    def prepare(self, load: Callable[[Any, Inputs], Audit] | None = None) -> Prepared:
        """The job, checked and ready to run, with `load` in the place of `audit` if it is given.

        A flag has an effect only if `audit` reads it, or the audit has a parameter for it. Both
        are observed here, so that no job can ignore a flag without a word.
        """
        inputs, used = Inputs(), {"time_limit"}  # `within_limit` keeps to it in any case.
        with stoppable(), loaded_together():
            settings = self.settings()
            audit = (load or type(self).audit)(_noting_reads(self, used), inputs)
        taken = inspect.signature(audit).parameters
        if settings.get("attacks") and "attacks" not in taken:
            raise InputError("--attack needs a target that can be run. Leave it out.")
        used |= {"attack", *(settings.keys() & taken.keys())}
        given = [one.name for one in fields(self) if getattr(self, one.name) != one.default]
        audit = partial(audit, **{name: settings[name] for name in settings if name in taken})
        return Prepared(audit, inputs, [name for name in given if name not in used])

    def within_limit(
        self, name: str, run: Callable[[], Report], since: float | None, claim: Claim | None = None
    ) -> Report:
        """`run()` under the time limit, which counts `since` then, and so covers the loading."""
        with running_clock(self.time_limit, since) as clock, suppress(Stopped):
            clock.check()
            return run()
        return self.stopped(name, claim)

    def stopped(self, name: str, claim: Claim | None = None) -> Report:
        """The report where the audit was not even ready in time."""
        neighbours, unit = getattr(self, "neighbours", "add-remove"), getattr(self, "unit", None)
        claim = claim or self.claim(neighbours, unit)
        return without_evidence(name, claim, self.confidence, self.seed)

    def claim(self, neighbours: str = "add-remove", unit: str | None = None) -> Claim | None:
        """The claim that the flags make, if they make one. A δ alone makes none."""
        given = {name: getattr(self, name, None) for name in flags.GUARANTEE if name != "delta"}
        if all(value is None for value in given.values()):
            return None
        return flags.claim_from_flags({**given, "delta": self.delta}, neighbours, unit)

    def required_claim(self, neighbours: str = "add-remove", unit: str | None = None) -> Claim:
        """The same, for an audit that has nothing to say without one."""
        if (claim := self.claim(neighbours, unit)) is None:
            raise InputError("There is no claim to test. Give one, such as --epsilon 1.")
        return claim


@dataclass(frozen=True, kw_only=True)
class CurveJob(Job):
    """A job whose claim may be any guarantee, and not only (ε, δ)."""

    gdp: flags.Gdp = None
    zcdp: flags.Zcdp = None
    rdp: flags.Rdp = None
    laplace: flags.Laplace = None
    noise_multiplier: flags.NoiseMultiplier = None
    sample_rate: flags.SampleRate = None
    steps: flags.Steps = None


@dataclass(frozen=True, kw_only=True)
class AttackJob(CurveJob):
    """A job that traces its target, and lets the user's own attacks score its outputs."""

    black_box: flags.BlackBox = False
    attack: flags.Attacks = None

    def settings(self) -> dict[str, Any]:
        attacks = tuple(map(load_target, self.attack or ()))
        return {**super().settings(), "black_box": self.black_box, "attacks": attacks}


def _noting_reads(job: Job, names: set[str]) -> Any:
    """A copy of the job that adds to `names` each attribute that is read of it."""

    def noted(copy: Job, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(copy, name)

    return type(type(job).__name__, (type(job),), {"__getattribute__": noted})(**vars(job))
