"""The result of a suite."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dpaudit.audit.core import wording
from dpaudit.audit.core.report import (
    FORMAT,
    Publishable,
    Report,
    Verdict,
    exit_code,
    outcome,
    reading_saved,
)
from dpaudit.audit.render.document import Document
from dpaudit.audit.render.figures import Grid

FAILED = 2


@dataclass(frozen=True)
class SuiteEntry:
    """One audit's report, or the kind of failure that stopped it."""

    name: str
    report: Report | None
    error: str | None = None

    def document(self) -> Document:
        if self.report is None:
            return Document(name=self.name, outcome="failed", meaning=self.error or "")
        return replace(self.report.document(), name=self.name)

    def row(self) -> tuple[str, ...]:
        """Its line in the suite's summary."""
        if (report := self.report) is None:
            return self.name, "FAILED", "", "", ""
        claim = report.claim.guarantee if report.claim else ""
        bound = "" if report.epsilon_lower is None else wording.lower_bound(report.epsilon_lower)
        causes = ", ".join(dict.fromkeys(finding.cause for finding in report.findings))
        return self.name, outcome(report.verdict).upper(), claim, bound, causes


@dataclass(frozen=True, kw_only=True)
class SuiteReport(Publishable):
    """Audits whose chances of a false accusation add up to 1 - `confidence`."""

    audits: tuple[SuiteEntry, ...]
    confidence: float
    seed: int
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict | None:
        """The gravest verdict. An audit that failed counts as inconclusive."""
        verdicts = {e.report.verdict if e.report else Verdict.INCONCLUSIVE for e in self.audits}
        gravest_first = (Verdict.VIOLATED, Verdict.INCONCLUSIVE, Verdict.NOT_REFUTED)
        return next((verdict for verdict in gravest_first if verdict in verdicts), None)

    @property
    def exit_code(self) -> int:
        """1 if any audit is violated; else 2 if one failed; else 3 if one is inconclusive."""
        failed = any(entry.report is None for entry in self.audits)
        return (
            FAILED if failed and self.verdict is not Verdict.VIOLATED else exit_code(self.verdict)
        )

    def to_dict(self) -> dict[str, Any]:
        """The suite as strict JSON data, with its audits' findings gathered at the top."""
        entries = [
            {"name": e.name, "error": e.error, "report": e.report and e.report.to_dict()}
            for e in self.audits
        ]
        done: list[Any] = [(e["name"], e["report"]) for e in entries if e["report"]]
        return {
            "format": FORMAT,
            "audit": "suite",
            "verdict": self.verdict and self.verdict.value,
            **dict.fromkeys(("claim", "epsilon_lower", "epsilon_ceiling", "auc", "tightness")),
            "confidence": self.confidence,
            "seed": self.seed,
            "runs": sum(report["runs"] for _, report in done),
            "findings": [{"name": name, **one} for name, r in done for one in r["findings"]],
            "untested": [f"{name}: {line}" for name, r in done for line in r["untested"]],
            "audits": entries,
            "provenance": dict(self.provenance),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        with reading_saved(data):
            audits = tuple(
                SuiteEntry(e["name"], e["report"] and Report.from_dict(e["report"]), e["error"])
                for e in data["audits"]
            )
            shared = {name: data[name] for name in ("confidence", "seed", "provenance")}
        return cls(audits=audits, **shared)

    def document(self) -> Document:
        audits = [entry.document() for entry in self.audits]
        counts = Counter(audit.outcome for audit in audits)
        tally = ", ".join(f"{count} {words}" for words, count in counts.items())
        columns = "Audit", "Verdict", "Claim", "ε at least", "Cause"
        return Document(
            name="suite",
            outcome="failed" if self.exit_code == FAILED else outcome(self.verdict),
            meaning=f"Audits: {tally}. Together they have {wording.confidence(self.confidence)}.",
            grids=[Grid("Summary", columns, [entry.row() for entry in self.audits])],
            origin=wording.origin(self.seed, None, self.provenance),
            date=self.provenance.get("date"),
            command=self.provenance.get("command"),
            audits=audits,
        )
