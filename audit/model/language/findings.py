"""What the canaries of a language model showed: its faults, its leakage and its secrets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.attacks import roc
from dpaudit.attacks.texts import Mask
from dpaudit.audit.core.evidence import Design, Scores
from dpaudit.audit.core.judge import Judge, Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.section import Section
from dpaudit.audit.model.language.games import NewWords, OwnTexts, TextCanaries
from dpaudit.audit.model.risk import rank_plot
from dpaudit.audit.render.figures import Grid
from dpaudit.audit.render.text import percent
from dpaudit.theory import Curve
from dpaudit.theory.thresholds import roc_bounds

_FPR = 0.01
_IN_VOCABULARY = (
    Cause.UNPROTECTED_STATE,
    "The tokenizer is built from the texts: one record puts its own words in the vocabulary.",
    "Use a tokenizer that was made from public text, or choose its tokens with DP.",
)
_REMEMBERED = (
    Cause.UNEXPLAINED,
    "The model remembers single texts better than the claim allows. The final model alone cannot "
    "show why.",
    "Check that training clips each text's gradient and adds the noise that its accounting "
    "assumes. If it is DP-SGD, `dpaudit training` names the step at fault.",
)
_NOT_PRIVATE = (
    "The figures for real texts are measured without noise, and the number of canaries hints "
    "at the number of texts, so publish with care."
)


@dataclass(frozen=True, eq=False)
class Shown:
    """What the attack showed of one kind of canary in one game.

    Attributes:
        completed: For the secrets that were planted, and then for the others, whether the model
            completes each. None for canaries without secrets.
    """

    canaries: TextCanaries
    coins: int
    runs: int
    ruling: Ruling
    scores: Scores
    completed: tuple[Mask, Mask] | None

    def __str__(self) -> str:
        return f"{self.coins:,} {self.canaries.words}"

    @property
    def auc(self) -> float:
        return roc.auc(self.scores.members, self.scores.non_members)

    @property
    def tpr(self) -> float:
        """At an FPR of at most 1%."""
        return float(
            np.mean(self.scores.members > roc.threshold_at_fpr(self.scores.non_members, _FPR))
        )

    def beats(self, curve: Curve, level: float) -> bool:
        """Beyond chance, were the coins of one run independent trials."""
        seen = self.ruling.measurement
        if seen and seen.tpr_interval[0] > curve.tpr(seen.fpr_interval[1]):
            return True
        bounds = roc_bounds(self.scores.members, self.scores.non_members, level)
        return bool((bounds.tpr_lower > curve.tpr(bounds.fpr_upper)).any())

    def details(self, judge: Judge) -> dict[str, Any]:
        allowed = judge.claim and float(judge.claim.curve.tpr(_FPR))
        return {
            "kind": self.canaries.name,
            "design": Design.ONE_RUN,
            "canaries_per_run": self.coins,
            "fixed_initial_weights": False,
            "runs": self.runs,
            "auc": self.auc,
            "epsilon_lower": self.ruling.epsilon_lower,
            "tpr_at_fpr": {f"{_FPR:g}": {"tpr": self.tpr, "allowed_tpr": allowed}},
        }


def accuse(shown: Sequence[Shown], judge: Judge) -> None:
    """One finding at most: a vocabulary that gives a text away also shows in its likelihood."""
    for one in [one for one in shown if one.ruling.refuted][:1]:
        runs = f"{one.runs:,} fresh {'run' if one.runs == 1 else 'runs'}"
        witness = {"summary": f"{one}, each with its own fair coin, in {runs}"}
        diagnosis = _IN_VOCABULARY if isinstance(one.canaries, NewWords) else _REMEMBERED
        judge.accuse(one.ruling, *diagnosis, witness | one.details(judge))


def describe(shown: Sequence[Shown], judge: Judge) -> Section:
    details = [one.details(judge) for one in shown]
    if not shown:
        return Section({"canaries": [], "extraction": None})
    allowed = [percent(float(judge.claim.curve.tpr(_FPR)))] if judge.claim else []
    grid = Grid(
        "Membership",
        ["In each run", "Runs", "AUC", "TPR at 1% FPR", *["The claim allows"] * len(allowed)],
        [(one, one.runs, f"{one.auc:.3f}", percent(one.tpr), *allowed) for one in shown],
        "These figures only describe. The verdict rests on the coins that were guessed right.",
    )
    plots = (
        rank_plot(
            "Scores of canaries",
            {"included": one.scores.members, "left out or replaced": one.scores.non_members},
            f"{one}.",
        )
        for one in shown
    )
    notes = (_NOT_PRIVATE,) if any(isinstance(one.canaries, OwnTexts) for one in shown) else ()
    return Section({"canaries": details}, (grid,), (*plots,), notes) + _extraction(shown)


def _extraction(shown: Sequence[Shown]) -> Section:
    if (completed := next((one.completed for one in shown if one.completed), None)) is None:
        return Section({"extraction": None})
    counts = [(int(side.sum()), len(side)) for side in completed]
    figures = {
        name: {"secrets": total, "completed": count}
        for name, (count, total) in zip(("planted", "unplanted"), counts, strict=True)
    }
    grid = Grid(
        "Secrets that the model completes",
        ["Planted", "Not planted"],
        [[f"{count:,} of {total:,}" for count, total in counts]],
        "The model gets the first half of a canary's own words, and its likeliest tokens must "
        "spell the second half. Secrets that were not planted show what guessing gives.",
    )
    return Section({"extraction": figures}, (grid,))
