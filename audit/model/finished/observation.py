"""The report on one given model, whose members and non-members nobody chose by coins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models.blind import Blind
from dpaudit.attacks.models.signals import Mask
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.model import risk
from dpaudit.audit.model.dataset import Partition
from dpaudit.audit.model.shadows import Shadows
from dpaudit.audit.model.stored import Holding

# By chance, a blind attack passes this about once in 400 audits.
_BLIND_SIGMAS = 3.0
_REVERSED_AUC = 0.45
_NO_PROOF = (
    "No coins chose these members, so that refutes no claim, but it cannot be cleared either. "
    "For a verdict, audit the training function."
)


@dataclass(eq=False)
class Observation:
    """Members and non-members in one list, and what is known of each.

    Attributes:
        positions: Each record's row in the data that it came from.
    """

    member: Mask
    positions: NDArray[np.intp]
    scores: Mapping[str, NDArray[np.floating]]
    utility: NDArray[np.floating] | None = None
    partitions: Sequence[Partition] = ()
    measure: str = "accuracy"
    blind: Blind | None = None
    shadows: Shadows | None = None
    holding: Holding | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def side(self, member: bool) -> risk.Side:
        rows = np.flatnonzero(self.member == member)
        scores = {attack: values[None, rows] for attack, values in self.scores.items()}
        return risk.Side(rows, scores, None if self.utility is None else self.utility[rows])


def report_on(
    seen: Observation, judge: Judge, risk_table: str | Path | None, provenance: Mapping[str, Any]
) -> Report:
    """Risk figures. A leak that the claim forbids is inconclusive, and anything else no verdict."""
    sides = seen.side(True), seen.side(False)
    figures = risk.describe(*sides, seen.partitions, seen.measure, judge, counted=True)
    rows = seen.positions[seen.member]
    parts = figures.section + risk.most_exposed_members(*sides, figures.best, rows, risk_table)
    parts += seen.shadows.section if seen.shadows else Section({"shadows": None})
    warnings = [*seen.warnings, *parts.warnings]
    if seen.blind and seen.blind.sigmas > _BLIND_SIGMAS:
        warnings.insert(
            0,
            f"Members and non-members can be told apart without the model (AUC "
            f"{seen.blind.auc:.3f}), so the attacks may measure that difference and not a leak. "
            "Draw both at random from the same data.",
        )
    if figures.auc < _REVERSED_AUC:
        warnings.append("The model fits non-members better. Check that the two are not swapped.")
    if seen.holding:
        holds = f"The model holds members' rows, in {seen.holding.place}"
        warnings.insert(0, f"{holds}. Whoever receives it can read them.")
        if judge.claim and seen.holding.only_members:
            judge.cannot_clear(f"{holds}, and no others. {_NO_PROOF}")
    if figures.beats_claim and not (seen.holding and seen.holding.only_members):
        judge.cannot_clear(f"An attack finds members better than the claim allows. {_NO_PROOF}")
    untested = ["Any claim of ε: for a verdict, audit the training function."]
    if seen.shadows is None:
        untested.append("Attacks with shadow models, which are often far stronger at a low FPR.")
    return judge.report(
        "model",
        runs=1 + (seen.shadows.trained if seen.shadows else 0),
        auc=figures.auc,
        observed=(),
        warnings=warnings,
        notes=[*parts.notes, *seen.notes],
        untested=untested,
        details={**parts.details, "blind_auc": seen.blind.auc if seen.blind else None},
        grids=parts.grids,
        plots=parts.plots,
        provenance=provenance,
    )
