"""Findings before they are filed, so that the gravest can be filed first."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dpaudit.attacks.outputs import features
from dpaudit.audit.core.evidence import Counts, PValue, Scores
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.core.report import Cause

TOLERANCE = 1.01
"""Differences under 1% are not findings."""

_NAMES_SHOWN = 5
_GRAVITY = [
    Cause.UNPROTECTED_STATE,
    Cause.RANDOMNESS,
    Cause.CLIPPING,
    Cause.NOISE,
    Cause.SAMPLING,
    Cause.ACCOUNTING,
]


@dataclass(frozen=True)
class Charge:
    """What is wrong, in words."""

    cause: Cause
    message: str
    remedy: str
    witness: Mapping[str, Any] = field(default_factory=dict)
    last: bool = False
    """Whether it is listed after all others, which it must not hide."""


class Docket:
    """What is gathered about one fit. It may spend `budget` of the audit's chance of error.

    Which fit's claim the report states is known only at the end, so the evidence is kept and
    `file` lays it before the judge who writes the report.
    """

    def __init__(self, confidence: float, budget: float = 1.0) -> None:
        self._judge, self._budget = Judge(None, confidence=confidence), budget
        self._evidence: list[tuple[Ruling, Counts | PValue, dict[str, Any]]] = []
        self._charges: list[tuple[Ruling, Charge]] = []
        self._scores: dict[int, Scores] = {}
        self.untested: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        self.complete = True

    @property
    def causes(self) -> set[Cause]:
        return {charge.cause for _, charge in self._charges}

    def level(self, share: float) -> float:
        return self._judge.level(share * self._budget)

    def weigh(
        self, evidence: Counts | PValue, share: float, attack: str, premise: Premise | None = None
    ) -> Ruling:
        terms: dict[str, Any] = {
            "share": share * self._budget,
            "attack": attack,
            "premise": premise,
        }
        ruling = self._judge.weigh(evidence, **terms)
        self._evidence.append((ruling, evidence, terms))
        return ruling

    def illustrate(self, ruling: Ruling, scores: Scores) -> None:
        self._scores[id(ruling)] = scores

    def weigh_bound(self, exceeded: bool, share: float, attack: str) -> Ruling:
        """For a confidence bound made at `level(share)`, or for a certain fact at share 0."""
        return self.weigh(PValue(self.level(share) if exceeded else 1.0), share, attack)

    def charge(self, ruling: Ruling, charge: Charge) -> None:
        self._charges.append((ruling, charge))

    def give_up(self, test: str) -> None:
        """The claim needs a test that could not be run. `test` names it, and says why."""
        self.untested.append(test)
        self.cannot_clear(f"The claim needs a test that could not be run. {test}")

    def cannot_clear(self, reason: str) -> None:
        """`reason` says what is unknown, and what would settle it."""
        self.doubts.append(reason)
        self.complete = False

    def file(self, judge: Judge) -> None:
        for reason in () if self.causes else self.doubts:
            judge.cannot_clear(reason)
        if self.causes:
            self.untested += [d for d in self.doubts if not d.endswith(tuple(self.untested))]
        rulings = {
            id(own): judge.weigh(evidence, **terms) for own, evidence, terms in self._evidence
        }
        for key, scores in self._scores.items():
            judge.illustrate(rulings[key], scores)
        ordered = sorted(self._charges, key=lambda one: (one[1].last, _GRAVITY.index(one[1].cause)))
        for own, charge in ordered:
            judge.accuse(
                rulings[id(own)], charge.cause, charge.message, charge.remedy, charge.witness
            )


def listing(names: Iterable[str]) -> str:
    """Such as "a, b and 3 more"."""
    return features.listing(names, _NAMES_SHOWN)
