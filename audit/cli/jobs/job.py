"""What every audit takes. A job's fields are its command's flags and its keys in a suite."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report

if TYPE_CHECKING:
    from dpaudit.audit.data.tables import Table

Audit = Callable[..., Report]
"""An `audit_…` function that lacks only the settings which all audits share."""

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

    def prepare(self) -> Callable[[Progress], Report]:
        """The job, checked and ready to run."""
        inputs, settings = Inputs(), self.settings()
        audit = self.audit(inputs)
        return lambda progress: self.run(audit, inputs, {**settings, "progress": progress})

    def settings(self) -> dict[str, Any]:
        """The arguments that the shared flags give to the audit."""
        return {field.name: getattr(self, field.name) for field in fields(Job)[2:]}

    def run(self, audit: Audit, inputs: Inputs, settings: Mapping[str, Any]) -> Report:
        """Call `audit` with those of the shared settings that it takes."""
        taken = inspect.signature(audit).parameters
        report = audit(**{name: value for name, value in settings.items() if name in taken})
        if inputs.warnings:
            report = replace(report, notes=(*report.notes, _ROWS_BY_NUMBER))
        return replace(report, warnings=(*dict.fromkeys(inputs.warnings), *report.warnings))

    def claim(self, neighbours: str = "add-remove", unit: str | None = None) -> Claim | None:
        """The claim that the flags make, if they make one."""
        given = {name: getattr(self, name, None) for name in flags.GUARANTEE}
        return flags.claim_from_flags(given, neighbours, unit)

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
        from dpaudit.audit.runtime.targets import load_target

        attacks = tuple(map(load_target, self.attack or ()))
        return {**super().settings(), "black_box": self.black_box, "attacks": attacks}
