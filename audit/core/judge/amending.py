"""Changes a finished report's verdict, by what was learnt outside its runs."""

from dataclasses import replace
from typing import Any

from dpaudit.audit.core.report import Finding, Report, Verdict


def with_finding(report: Report, finding: Finding) -> Report:
    """For a fault that is certain, or that was shown at the report's own confidence."""
    return replace(
        report,
        verdict=Verdict.VIOLATED,
        findings=(*report.findings, finding),
        untested=(*report.details.get("inconclusive", ()), *report.untested),
        details=_without(report, "smallest_fault", "inconclusive", "runs_needed"),
    )


def with_doubt(report: Report, reason: str) -> Report:
    """As if the judge had been told `cannot_clear(reason)`."""
    if report.verdict is Verdict.VIOLATED:
        return replace(report, untested=(reason, *report.untested))
    reasons = [reason, *report.details.get("inconclusive", ())]
    details = _without(report, "smallest_fault") | {"inconclusive": reasons}
    return replace(report, verdict=Verdict.INCONCLUSIVE, details=details)


def _without(report: Report, *names: str) -> dict[str, Any]:
    return {name: value for name, value in report.details.items() if name not in names}
