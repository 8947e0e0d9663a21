"""A report in words, ready for any of its forms."""

from collections.abc import Sequence
from dataclasses import dataclass

from dpaudit.audit.render.figures import Grid, Plot

Lines = Sequence[tuple[str, str]]
"""Labels, each with its text."""


@dataclass(frozen=True)
class Fault:
    """One finding, and its place in the code where that is known."""

    cause: str
    message: str
    lines: Lines
    file: str | None = None
    line: int = 0
    code: str = ""


@dataclass(frozen=True, kw_only=True)
class Document:
    """One audit, or a suite with a document for each of its audits."""

    name: str
    outcome: str
    """One of: violated, not refuted, inconclusive, no verdict, failed."""
    meaning: str
    date: str | None = None
    file: str | None = None
    """What was audited."""
    summary: Lines = ()
    attacks: Sequence[Lines] = ()
    faults: Sequence[Fault] = ()
    warnings: Sequence[str] = ()
    grids: Sequence[Grid] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()
    untested: Sequence[str] = ()
    footer: str = ""
    command: str | None = None
    origin: Lines = ()
    audits: Sequence["Document"] = ()

    @property
    def passes(self) -> bool:
        return self.outcome in ("not refuted", "no verdict")

    @property
    def reason(self) -> str:
        """Why it came out so, in short."""
        reasons = [f"{fault.cause}: {fault.message}" for fault in self.faults]
        reasons += [text for label, text in self.summary if label in ("Why", "")]
        return " ".join(reasons) or self.meaning
