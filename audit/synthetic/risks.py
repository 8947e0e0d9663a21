"""What attacks on one synthetic table achieve on its members, against held-out controls."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from dpaudit.attacks import roc
from dpaudit.attacks.synthetic.attributes import guessed_right
from dpaudit.attacks.synthetic.coding import joined, occurrences, row_keys
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.membership import membership_scores
from dpaudit.attacks.synthetic.singling_out import families, singled_out
from dpaudit.audit.core.evidence import Design, Scores
from dpaudit.audit.synthetic.comparison import Comparison
from dpaudit.audit.synthetic.frames import listing
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

Flags = NDArray[np.bool_]

VERBATIM = "the row itself is in the synthetic table"
LOW_FPRS = (0.01, 0.001)
_FPRS = (0.1, *LOW_FPRS)
_MOST_PEOPLE = 10_000


@dataclass(frozen=True)
class Risk:
    """One attack's success on members and on controls, with Clopper-Pearson intervals."""

    attack: str
    members: int
    controls: int
    success: float
    success_interval: tuple[float, float]
    control: float
    control_interval: tuple[float, float]
    risk: float
    """(success − control) / (1 − control): the share of the otherwise safe whom it reaches."""
    risk_interval: tuple[float, float]
    allowed: float | None
    """The most success that the claim allows, at the top of `control_interval`."""

    @property
    def beyond_claim(self) -> bool:
        return self.allowed is not None and self.success_interval[0] > self.allowed


@dataclass(frozen=True)
class Scale:
    """Turns successes into risks. All intervals of one list hold together at `level`."""

    curve: Curve | None
    level: float

    def __call__(self, outcomes: list[tuple[str, Flags, Flags]]) -> list[Risk]:
        """The gravest first: by the risk that is certain, then by the gap that was seen."""
        tail = self.level / (4 * max(len(outcomes), 1))
        risks = [self._risk(*outcome, tail) for outcome in outcomes]
        return sorted(risks, key=lambda r: (-r.risk_interval[0], r.control - r.success))

    def _risk(self, attack: str, members: Flags, controls: Flags, tail: float) -> Risk:
        (low, high), (least, most) = (
            (
                float(rate_lower(side.sum(), len(side), tail)),
                float(rate_upper(side.sum(), len(side), tail)),
            )
            for side in (members, controls)
        )
        success, control = float(members.mean()), float(controls.mean())
        return Risk(
            attack=attack,
            members=len(members),
            controls=len(controls),
            success=success,
            success_interval=(low, high),
            control=control,
            control_interval=(least, most),
            risk=excess(success, control),
            risk_interval=(excess(low, most), excess(high, least)),
            allowed=None if self.curve is None else self.curve.attack_success(most),
        )


def excess(success: float, control: float) -> float:
    """Anonymeter's risk, and 0 where the controls fare worse."""
    return (success - control) / (1 - control) if success > control else 0.0


def membership(
    tables: Comparison, of_text: dict[str, Floats], scale: Scale, rng: np.random.Generator
) -> tuple[list[Risk], dict[str, Scores]]:
    """Each attack at a few false positive rates, verbatim copies, and each attack's ranks.

    `of_text` has the scores of the attacks on free text.
    """
    population, members = joined([tables.real, tables.holdout]), len(tables.real)
    copied = occurrences(row_keys(population.values), row_keys(tables.synthetic.values)) > 0
    outcomes = [(VERBATIM, copied[:members], copied[members:])]
    ranked = {}
    for attack, scores in (membership_scores(population, tables.synthetic, rng) | of_text).items():
        # Breaking ties at random lets an attack reach a low FPR where many rows score alike.
        ranks = (rankdata(scores, method="min") + rng.random(len(scores))) / len(scores)
        ranked[attack] = sides = Scores(ranks[:members], ranks[members:], Design.OBSERVATIONAL)
        for fpr in _FPRS:
            cut = roc.threshold_at_fpr(sides.non_members, fpr)
            outcomes.append((at_fpr(attack, fpr), sides.members > cut, sides.non_members > cut))
    return scale(outcomes), ranked


def at_fpr(attack: str, fpr: float) -> str:
    """The name of an attack with one threshold."""
    return f"{attack}, aiming at an FPR of {fpr * 100:g}%"


def attributes(
    tables: Comparison, secrets: list[int], scale: Scale, rng: np.random.Generator
) -> list[Risk]:
    """For each secret column, how often it is guessed from the others. Each is named by column."""
    groups = [group.take(slice(_MOST_PEOPLE)) for group in (tables.real, tables.holdout)]
    people, members = joined(groups), len(groups[0])
    outcomes = []
    for secret in secrets:
        right = guessed_right(people, tables.synthetic, secret, tables.coding.discrete[secret], rng)
        outcomes.append((tables.names[secret], right[:members], right[members:]))
    return scale(outcomes)


def singling_out(tables: Comparison, scale: Scale, rng: np.random.Generator) -> list[Risk]:
    """For each family of descriptions, the share of people that one of them fits alone."""
    outcomes = []
    for family in families([column.ordered for column in tables.coding.columns], rng):
        members, controls = singled_out(family, (tables.real, tables.holdout), tables.synthetic)
        names = listing(tables.names[at] for at in family.columns)
        words = f"{'exact' if family.exact else 'rough'} values of {names}"
        outcomes.append((words, members, controls))
    return scale(outcomes)
