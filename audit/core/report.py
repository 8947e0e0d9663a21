"""The result of an audit, as immutable data."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Self

from dpaudit.audit.core import wording
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.core.tightness import Tightness
from dpaudit.audit.render.document import Document, Fault, Lines
from dpaudit.audit.render.figures import Grid, Plot
from dpaudit.audit.render.text import percent

FORMAT = 1
_HEADLINE_DETAILS = ("accuracy", "baseline")


class Verdict(StrEnum):
    """What the evidence says of the claim. No verdict means "private"."""

    VIOLATED = "violated"
    NOT_REFUTED = "not_refuted"
    INCONCLUSIVE = "inconclusive"


class Cause(StrEnum):
    """The kind of fault behind a finding."""

    NOISE = "noise"
    SENSITIVITY = "sensitivity"
    CLIPPING = "clipping"
    SAMPLING = "sampling"
    ACCOUNTING = "accounting"
    COMPOSITION = "composition"
    RANDOMNESS = "randomness"
    DOMAIN = "domain"
    UNPROTECTED_STATE = "unprotected-state"
    FLOATING_POINT = "floating-point"
    MISSING_VALUES = "missing-values"
    TIMING = "timing"
    UNEXPLAINED = "unexplained"


class Basis(StrEnum):
    """What a finding refutes."""

    CLAIM = "claim"
    """An attack beat the claimed curve itself."""
    PREMISE = "premise"
    """Something from which the claim was computed is untrue, which is weaker."""


@dataclass(frozen=True)
class Measurement:
    """One attack's error rates, with Clopper-Pearson intervals at its share of the budget.

    In the one-run design the trials are not independent, so the intervals only describe.
    """

    attack: str
    tpr: float
    tpr_interval: tuple[float, float]
    fpr: float
    fpr_interval: tuple[float, float]
    members: int
    non_members: int
    allowed_tpr: float | None = None
    """The most that the curve allows at the top of `fpr_interval`."""
    allowed_by: str | None = None
    """Whose curve that is: "the claim", or a premise in words."""
    computed: bool = False
    """Whether a trace worked the rates out. They are then bounds, from no trials."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        values = {f.name: data[f.name] for f in fields(cls) if f.name != "computed"}
        values["computed"] = data.get("computed", False)
        for name in ("tpr_interval", "fpr_interval"):
            values[name] = tuple(values[name])
        return cls(**values)

    def lines(self) -> Lines:
        """The attack, beside the most that is allowed."""
        tpr = wording.rate(self.tpr, self.tpr_interval)
        fpr = wording.rate(self.fpr, self.fpr_interval)
        rows = [
            ("Attack", self.attack),
            ("TPR", f"{tpr} of {self.members:,} members were caught"),
            ("FPR", f"{fpr} of {self.non_members:,} non-members were flagged"),
        ]
        if self.computed:
            rows[1:] = [
                ("TPR", f"at least {percent(self.tpr)} of members are caught (computed)"),
                ("FPR", f"at most {percent(self.fpr)} of non-members are flagged (computed)"),
            ]
        if self.allowed_tpr is not None:
            most, at = percent(self.allowed_tpr), percent(self.fpr_interval[1])
            rows.append(("Allowed", f"{self.allowed_by} allows a TPR of {most} at an FPR of {at}"))
        return rows


@dataclass(frozen=True)
class Finding:
    """One fault that the evidence shows."""

    cause: Cause
    message: str
    remedy: str
    basis: Basis
    measurement: Measurement | None = None
    witness: Mapping[str, Any] = field(default_factory=dict)
    """What reproduces the fault, as JSON data. Its `summary` says so in words."""
    location: Location | None = None

    def to_dict(self) -> dict[str, Any]:
        rates = (
            asdict(self.measurement)
            if self.measurement
            else dict.fromkeys(f.name for f in fields(Measurement))
        )
        words = {"cause": self.cause, "message": self.message, "remedy": self.remedy}
        place = self.location
        where = {
            "location": place and place.to_dict(),
            "code": place and place.code,
        }
        return {**words, "basis": self.basis, **where, **rates, "witness": self.witness}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        place = data.get("location")
        return cls(
            cause=Cause(data["cause"]),
            message=data["message"],
            remedy=data["remedy"],
            basis=Basis(data["basis"]),
            measurement=None if data["tpr"] is None else Measurement.from_dict(data),
            witness=data["witness"],
            location=place and Location.from_dict(place, data.get("code") or ""),
        )

    def fault(self) -> Fault:
        """Its evidence, its cause, its line and what to change."""
        rows = [*(self.measurement.lines() if self.measurement else ())]
        if witness := self.witness.get("summary"):
            rows.append(("Witness", str(witness)))
        rows.append(("Cause", f"{self.cause}: {self.message}"))
        if place := self.location:
            rows += [("Where", str(place)), *([("Code", place.code)] if place.code else ())]
        if self.basis is Basis.PREMISE:
            rows.append(("Refutes", "a premise from which ε was computed, and not ε directly"))
        rows.append(("Fix", self.remedy))
        fault = Fault(self.cause, self.message, rows)
        return replace(fault, file=place.file, line=place.line, code=place.code) if place else fault


class Publishable(ABC):
    """The forms of an audit's report and of a suite's. Each imports its libraries when asked."""

    @property
    @abstractmethod
    def exit_code(self) -> int:
        """What the command exits with."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data."""

    @abstractmethod
    def document(self) -> Document:
        """In words."""

    def to_json(self) -> str:
        """What `--json` prints."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One self-contained page: what `--report` writes."""
        from dpaudit.audit.render.html import page

        return page(self.document())

    def to_junit(self) -> str:
        """What `--junit` writes."""
        from dpaudit.audit.render.ci import junit

        return junit(self.document())

    def to_sarif(self) -> str:
        """What `--sarif` writes."""
        from dpaudit.audit.render.ci import sarif

        return sarif(self.document())

    def __str__(self) -> str:
        from dpaudit.audit.render.terminal import plain_text

        return plain_text(self.document())

    def _repr_html_(self) -> str:
        from dpaudit.audit.render.html import page

        return page(self.document(), whole=False)


@dataclass(frozen=True, kw_only=True)
class Report(Publishable):
    """Findings that share one significance budget, and what the audit could not see."""

    audit: str
    """The command that made it."""
    verdict: Verdict | None
    """None where there is no claim, or the design supports no verdict."""
    claim: Claim | None
    confidence: float
    seed: int
    delta: float
    """The δ at which the two bounds on ε hold."""
    epsilon_lower: float | None
    epsilon_ceiling: float | None
    """The most that a perfect attack could have shown with these trials."""
    runs: int
    auc: float | None = None
    tightness: Tightness | None = None
    """None where nothing was held against a curve that allows any advantage."""
    findings: tuple[Finding, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    """The attacks that were judged, strongest first."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Figures proper to this kind of audit, as JSON data."""
    grids: tuple[Grid, ...] = ()
    plots: tuple[Plot, ...] = field(default=(), repr=False)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """Parameters, library versions, hashes of target and data, and the command, if any."""

    @property
    def accuracy(self) -> float | None:
        """For a reconstruction: the share of secrets that the attack recovered."""
        return self.details.get("accuracy")

    @property
    def baseline(self) -> float | None:
        """For a reconstruction: the same attacker's accuracy without the release."""
        return self.details.get("baseline")

    @property
    def exit_code(self) -> int:
        """What the command exits with: 1 for violated, 3 for inconclusive, else 0."""
        return exit_code(self.verdict)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data."""
        data = {"format": FORMAT, **{f.name: getattr(self, f.name) for f in fields(self)}}
        data["claim"] = self.claim and self.claim.to_dict()
        data["findings"] = [finding.to_dict() for finding in self.findings]
        data |= {name: self.details[name] for name in _HEADLINE_DETAILS if name in self.details}
        return dict(to_plain(data))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        with reading_saved(data):
            values = {f.name: data[f.name] for f in fields(cls) if f.name != "tightness"}
            values["tightness"] = data.get("tightness") and Tightness.from_dict(data["tightness"])
            values["verdict"] = values["verdict"] and Verdict(values["verdict"])
            values["claim"] = values["claim"] and Claim.from_dict(values["claim"])
            values["findings"] = map(Finding.from_dict, values["findings"])
            values["measurements"] = map(Measurement.from_dict, values["measurements"])
            values["grids"] = tuple(Grid(**grid) for grid in values["grids"])
            values["plots"] = tuple(map(Plot.from_dict, values["plots"]))
            for name in ("findings", "measurements", "notes", "warnings", "untested"):
                values[name] = tuple(values[name])
        return cls(**values)

    def with_locations(self, change: Callable[[Location], Location]) -> Self:
        """The same, with the location of each finding changed."""
        findings = (replace(f, location=f.location and change(f.location)) for f in self.findings)
        return replace(self, findings=tuple(findings))

    def document(self) -> Document:
        # Findings bring their attacks. A verdict without any shows the nearest miss.
        attacks = self.measurements if self.verdict is None else self.measurements[:1]
        runs = "1 run, " if self.runs == 1 else f"{self.runs:,} runs, " * bool(self.runs)
        return Document(
            name=self.audit,
            outcome=outcome(self.verdict),
            meaning=self._meaning(),
            summary=list(self._summary()),
            attacks=[] if self.findings else [attack.lines() for attack in attacks],
            faults=[finding.fault() for finding in self.findings],
            warnings=self.warnings,
            grids=self.grids,
            plots=self.plots,
            notes=self.notes,
            untested=self.untested,
            footer=f"{runs}seed {self.seed}",
            origin=wording.origin(self.seed, self.runs, self.provenance),
            date=self.provenance.get("date"),
            file=self.provenance.get("file"),
            command=self.provenance.get("command"),
        )

    def _meaning(self) -> str:
        confidence = wording.confidence(self.confidence)
        if self.verdict is Verdict.VIOLATED:
            if any(finding.basis is Basis.CLAIM for finding in self.findings):
                return f"An attack did better than the claim allows ({confidence})."
            return f"The code does not do what its ε was computed for ({confidence})."
        if self.verdict is Verdict.NOT_REFUTED:
            return f"No violation was found ({confidence}). This is no proof of privacy."
        if self.verdict is Verdict.INCONCLUSIVE:
            return "This audit can neither refute the claim nor clear it."
        if self.claim is None:
            return "There is no claim to judge. These figures describe the risk."
        return "This design cannot test a claim. These figures describe the risk."

    def _summary(self) -> Iterator[tuple[str, str]]:
        for number, reason in enumerate(self.details.get("inconclusive", ())):
            yield "" if number else "Why", reason
        if self.claim is not None:
            yield "Claim", str(self.claim) + wording.scope(self.details)
        if self.epsilon_lower is not None and self.epsilon_ceiling is not None:
            lower, ceiling = map(wording.lower_bound, (self.epsilon_lower, self.epsilon_ceiling))
            at_delta = f" at δ = {self.delta:g}" if self.delta else ""
            perfect = f"With these trials, a perfect attack would have shown {ceiling}."
            yield "Measured", f"ε is at least {lower}{at_delta}. {perfect}"
        if self.tightness is not None:
            yield from self.tightness.lines(violated=self.verdict is Verdict.VIOLATED)
        if fault := self.details.get("smallest_fault"):
            yield "Power", wording.power(fault.get("epsilon"), fault.get("delta"), self.delta)
        if self.auc is not None:
            yield "AUC", f"{self.auc:.3f} (guessing gives 0.5, a perfect attack 1)"


def outcome(verdict: Verdict | None) -> str:
    """A verdict in words."""
    return str(verdict or "no verdict").replace("_", " ")


def exit_code(verdict: Verdict | None) -> int:
    """1 for violated, 3 for inconclusive, else 0."""
    return {Verdict.VIOLATED: 1, Verdict.INCONCLUSIVE: 3, None: 0}.get(verdict, 0)


@contextmanager
def reading_saved(data: Any) -> Iterator[None]:
    """Turns whatever is wrong with a saved report into one clear error."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is int and version > FORMAT:
        raise InputError(
            f"This report has format {version}, and this dpaudit reads up to {FORMAT}. "
            "Upgrade dpaudit."
        )
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"This is not a dpaudit report ({type(error).__name__}: {error}). "
            "Save one by running an audit with --json."
        ) from error
