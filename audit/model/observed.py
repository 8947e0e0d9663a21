"""The report on one given model, whose members and non-members nobody chose by coins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks.models.blind import Blind
from dpaudit.attacks.models.membership import Mask
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Report
from dpaudit.audit.data.tables.sheet import loose
from dpaudit.audit.model import risk
from dpaudit.audit.model.records import Partition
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


def joined(members: Any, non_members: Any) -> tuple[Any, Mask]:
    """Two tables or arrays as one, and which rows are members."""
    if isinstance(members, pd.DataFrame) and isinstance(non_members, pd.DataFrame):
        if set(members.columns) != set(non_members.columns):
            spelling = {loose(name): name for name in members.columns}
            non_members = non_members.rename(columns=lambda name: spelling.get(loose(name), name))
        if differing := set(members.columns) ^ set(non_members.columns):
            raise InputError(
                "Members and non-members need the same columns, but only one side has: "
                f"{', '.join(sorted(map(str, differing)))}. Choose those to use with --column."
            )
        both: Any = pd.concat([members, non_members], ignore_index=True)
    else:
        members, non_members = (
            np.asarray(side.toarray() if hasattr(side, "toarray") else side)
            for side in (members, non_members)
        )
        if members.shape[1:] != non_members.shape[1:] or 0 in (members.ndim, non_members.ndim):
            raise InputError(
                f"Members have shape {members.shape} and non-members {non_members.shape}. "
                "Give both in the same form."
            )
        both = np.concatenate([members, non_members])
    if min(len(members), len(non_members)) == 0:
        raise InputError("An attack needs both members and non-members, but one side has no rows.")
    return both, np.arange(len(both)) < len(members)


def rows_within_sides(member: Mask) -> NDArray[np.intp]:
    """Each record's row in its own table, where the members come first."""
    return np.asarray(np.arange(len(member)) - np.where(member, 0, member.sum()))


def report_on(
    seen: Observation, judge: Judge, risk_table: str | Path | None, provenance: Mapping[str, Any]
) -> Report:
    """Risk figures. A leak that the claim forbids is inconclusive, and anything else no verdict."""
    members, non_members = seen.side(True), seen.side(False)
    figures = risk.describe(
        members,
        non_members,
        seen.partitions,
        measure=seen.measure,
        curve=judge.claim.curve if judge.claim else None,
        level=judge.level(1),
    )
    by_row = risk.exposure_by_member(members, non_members, seen.positions[seen.member], figures)
    risk.save(by_row, risk_table)
    warnings = [*seen.warnings, *figures.warnings]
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
        runs=1 + (2 * len(seen.shadows.pairs) if seen.shadows else 0),
        auc=figures.auc,
        observed=(),
        warnings=warnings,
        notes=[*figures.notes, *seen.notes],
        untested=untested,
        details={
            **figures.details,
            "shadows": seen.shadows.details() if seen.shadows else None,
            "blind_auc": seen.blind.auc if seen.blind else None,
        },
        grids=figures.grids,
        plots=figures.plots,
        provenance=provenance,
    )
