"""A report's sentences, the same in the terminal and on the page."""

import math
from collections import Counter

from dpaudit.audit.core.report import Basis, Finding, Measurement, Report, Verdict
from dpaudit.audit.core.suite_report import FAILED, SuiteEntry, SuiteReport
from dpaudit.audit.render.figures import Grid
from dpaudit.audit.render.text import percent
from dpaudit.audit.render.text import printable as printable


def headline(report: Report) -> tuple[str, str]:
    """The verdict, and one sentence on what it means."""
    confidence = f"{report.confidence * 100:.10g}% confidence"
    if report.verdict is Verdict.VIOLATED:
        if any(finding.basis is Basis.CLAIM for finding in report.findings):
            return "VIOLATED", f"An attack did better than the claim allows ({confidence})."
        return "VIOLATED", f"The code does not do what its ε was computed for ({confidence})."
    if report.verdict is Verdict.NOT_REFUTED:
        return "NOT REFUTED", f"No violation was found ({confidence}). This is no proof of privacy."
    if report.verdict is Verdict.INCONCLUSIVE:
        return "INCONCLUSIVE", "This audit can neither refute the claim nor clear it."
    if report.claim is None:
        return "NO VERDICT", "There is no claim to judge. These figures describe the risk."
    return "NO VERDICT", "This design cannot test a claim. These figures describe the risk."


def suite_headline(suite: SuiteReport) -> tuple[str, str]:
    """The suite's verdict, and how its audits came out."""
    counts = Counter(map(_outcome, suite.audits))
    tally = ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items())
    verdict = str(suite.verdict or "no verdict").replace("_", " ").upper()
    return (
        "FAILED" if suite.exit_code == FAILED else verdict,
        f"Audits: {tally}. Together they have {suite.confidence * 100:.10g}% confidence.",
    )


def suite_grid(suite: SuiteReport) -> Grid:
    """One line for each audit."""
    rows = []
    for entry in suite.audits:
        report = entry.report
        claim = report.claim.guarantee if report and report.claim else ""
        bound = "" if not report or report.epsilon_lower is None else _floor(report.epsilon_lower)
        causes = dict.fromkeys(finding.cause for finding in report.findings) if report else {}
        rows.append((entry.name, _outcome(entry), claim, bound, ", ".join(causes)))
    return Grid("Summary", ("Audit", "Verdict", "Claim", "ε at least", "Cause"), rows)


def _outcome(entry: SuiteEntry) -> str:
    return headline(entry.report)[0] if entry.report else "FAILED"


def summary(report: Report) -> list[tuple[str, str]]:
    """Labelled lines on the claim and on what the audit shows as a whole."""
    reasons = report.details.get("inconclusive", ())
    rows = [("" if number else "Why", reason) for number, reason in enumerate(reasons)]
    if report.claim is not None:
        rows.append(("Claim", str(report.claim) + _scope(report)))
    if report.epsilon_lower is not None and report.epsilon_ceiling is not None:
        at_delta = f" at δ = {report.delta:g}" if report.delta else ""
        rows.append(
            (
                "Measured",
                f"ε is at least {_floor(report.epsilon_lower)}{at_delta}. With these trials, "
                f"a perfect attack would have shown {_floor(report.epsilon_ceiling)}.",
            )
        )
    if fault := report.details.get("smallest_fault"):
        rows.append(("Power", _power(fault.get("epsilon"), fault.get("delta"), report.delta)))
    if report.auc is not None:
        rows.append(("AUC", f"{report.auc:.3f} (guessing gives 0.5, a perfect attack 1)"))
    return rows


def _scope(report: Report) -> str:
    """What the audit takes to be private, and what public."""
    text = ""
    if private := report.details.get("private"):
        text += f". The private records are {private}"
    if public := report.details.get("public"):
        text += f". Taken to be public: {'; '.join(public)}"
    return text and f"{text}."


def _power(epsilon: float | None, delta: float | None, claimed: float) -> str:
    faults = [] if epsilon is None else [f"a true ε of {math.ceil(epsilon * 100) / 100:g}"]
    faults += [] if delta is None else [f"a true δ of {delta:.2g}"]
    text = f"The smallest fault that this audit could have found is {', or '.join(faults)}."
    if delta is None:
        text += " It cannot see a fault in δ."
    elif 0 < claimed < delta / 2:
        text += f" A δ of {claimed:g} is out of its reach."
    return text if faults else "Only a nearly perfect attack would have shown."


def rates(measurement: Measurement) -> list[tuple[str, str]]:
    """Labelled lines on one attack, beside the most that is allowed."""
    m = measurement
    rows = [
        ("Attack", m.attack),
        ("TPR", f"{_rate(m.tpr, m.tpr_interval)} of {m.members:,} members were caught"),
        ("FPR", f"{_rate(m.fpr, m.fpr_interval)} of {m.non_members:,} non-members were flagged"),
    ]
    if m.allowed_tpr is not None:
        allowed, fpr = percent(m.allowed_tpr), percent(m.fpr_interval[1])
        rows.append(("Allowed", f"{m.allowed_by} allows a TPR of {allowed} at an FPR of {fpr}"))
    return rows


def explanation(finding: Finding) -> list[tuple[str, str]]:
    """Labelled lines on one fault: its evidence, its cause and what to change."""
    rows = rates(finding.measurement) if finding.measurement else []
    if witness := finding.witness.get("summary"):
        rows.append(("Witness", str(witness)))
    rows.append(("Cause", f"{finding.cause}: {finding.message}"))
    if finding.basis is Basis.PREMISE:
        rows.append(("Refutes", "a premise from which ε was computed, and not ε directly"))
    return [*rows, ("Fix", finding.remedy)]


def shown_measurements(report: Report) -> tuple[Measurement, ...]:
    """Findings bring their own; a cleared target shows the nearest miss; no verdict shows all."""
    if report.findings:
        return ()
    return report.measurements if report.verdict is None else report.measurements[:1]


def _rate(rate: float, interval: tuple[float, float]) -> str:
    return f"{percent(rate)} ({percent(interval[0])} to {percent(interval[1])})"


def _floor(bound: float) -> str:
    """A lower bound, rounded down so that it stays one."""
    digits = 3 if bound < 1.1 else 2
    return f"{math.floor(bound * 10**digits) / 10**digits:g}"
