"""The zoo's results, as Markdown tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median

_LEAST_CAUGHT = 0.9
_VERDICTS = ("violated", "not_refuted", "inconclusive")


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _header(*titles: str) -> str:
    return f"{_line(titles)}\n{_line(['---'] * len(titles))}"


HEADER = _header(
    "Audit", "Program", "Truth", "Violated", "Not refuted", "Inconclusive", "Runs", "CPU s"
)


@dataclass(frozen=True)
class Outcome:
    """One audit."""

    verdict: str
    runs: int
    seconds: float


@dataclass(frozen=True)
class Row:
    """One program on all seeds. Runs and time are medians."""

    audit: str
    name: str
    broken: bool
    may_stay_open: bool
    outcomes: Sequence[Outcome]

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(outcome.verdict for outcome in self.outcomes)

    @property
    def meets_target(self) -> bool:
        caught = self.verdicts["violated"] / len(self.outcomes)
        if self.verdicts["failed"]:
            return False
        return (self.may_stay_open or caught >= _LEAST_CAUGHT) if self.broken else caught == 0

    def __str__(self) -> str:
        truth = ("broken" if self.broken else "correct") + "†" * self.may_stay_open
        runs = median(outcome.runs for outcome in self.outcomes)
        seconds = median(outcome.seconds for outcome in self.outcomes)
        name = f"`{self.name}`" + " **misses the target**" * (not self.meets_target)
        counts = (self.verdicts[verdict] for verdict in _VERDICTS)
        return _line([self.audit, name, truth, *counts, f"{runs:,.0f}", f"{seconds:.1f}"])


def summary(rows: Sequence[Row]) -> str:
    """One line for each kind of audit."""
    titles = "Audit", "Correct programs", "Accused", "Broken programs", "Caught", "Left open"
    lines = [_header(*titles)]
    for audit, group in groupby(rows, lambda row: row.audit):
        own = list(group)
        correct = [row for row in own if not row.broken]
        broken = [row for row in own if row.broken and not row.may_stay_open]
        left_open = len(own) - len(correct) - len(broken)
        cells = len(correct), _violated(correct), len(broken), _violated(broken), left_open
        lines.append(_line([audit, *cells]))
    return "\n".join(lines)


def _violated(rows: Sequence[Row]) -> str:
    audits = sum(len(row.outcomes) for row in rows)
    return f"{sum(row.verdicts['violated'] for row in rows):,} of {audits:,} audits"
