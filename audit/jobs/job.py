"""What every audit takes. A job's fields are its command's flags and its keys in a suite."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import InputError
from dpaudit.audit.jobs import flags
from dpaudit.audit.progress import Progress
from dpaudit.audit.report import Report

Run = Callable[[Progress], Report]


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """A subclass's docstring is its command's help. Import heavy modules inside `prepare`."""

    default_seed: ClassVar[int | None] = None
    """Set where the audit runs no target, so that equal input gives an equal report."""

    epsilon: flags.Epsilon = None
    delta: flags.Delta = None
    confidence: flags.Confidence = 0.95
    seed: flags.Seed = None
    workers: flags.Workers = None
    scheduler: flags.Scheduler = None

    @abstractmethod
    def prepare(self) -> Run:
        """Read the files, load the target and check all that is quick to check."""

    def claim(self, neighbours: str = "add-remove", unit: str | None = None) -> Claim | None:
        """The claim that the flags make, if they make one."""
        return flags.claim_from_flags(
            epsilon=self.epsilon, delta=self.delta, neighbours=neighbours, unit=unit
        )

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

    def claim(self, neighbours: str = "add-remove", unit: str | None = None) -> Claim | None:
        return flags.claim_from_flags(
            epsilon=self.epsilon,
            delta=self.delta,
            gdp=self.gdp,
            zcdp=self.zcdp,
            rdp=self.rdp,
            laplace=self.laplace,
            noise_multiplier=self.noise_multiplier,
            sample_rate=self.sample_rate,
            steps=self.steps,
            neighbours=neighbours,
            unit=unit,
        )
