"""What attacks on one synthetic table achieve on its members, against held-out controls."""

from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass

import numpy as np
from scipy.stats import rankdata

from dpaudit.attacks import roc
from dpaudit.attacks.synthetic.coding import joined, occurrences, row_keys
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.rows import (
    Flags,
    families,
    guessed_right,
    membership_scores,
    singled_out,
)
from dpaudit.audit.core.evidence import Design, Scores
from dpaudit.audit.core.report import Measurement
from dpaudit.audit.core.section import Section
from dpaudit.audit.render.figures import Grid
from dpaudit.audit.render.text import percent
from dpaudit.audit.synthetic.frames import listing
from dpaudit.audit.synthetic.table.comparison import Comparison
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

VERBATIM = "the row itself is in the synthetic table"
_LOW_FPRS = (0.01, 0.001)
# Each secret costs a search for their nearest rows, and so many give a rate to 1%.
_MOST_PEOPLE = 10_000
_FEW_CONTROLS = 1000
_SECRETS_SHOWN = 3


@dataclass(frozen=True)
class AttackRisk:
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


class Risks:
    """Runs the attacks. The intervals of one kind of attack hold together at `level`."""

    def __init__(
        self, tables: Comparison, curve: Curve | None, level: float, rng: np.random.Generator
    ) -> None:
        self._tables, self._curve, self._level, self._rng = tables, curve, level, rng
        kinds = "membership", "attribute_inference", "singling_out"
        self.found: dict[str, list[AttackRisk]] = {kind: [] for kind in kinds}

    def membership(self, of_text: dict[Hashable, dict[str, Floats]]) -> dict[str, Scores]:
        """Verbatim copies, and each attack at a few false positive rates. Returns their ranks.

        `of_text` has the scores of the attacks on each column of free text.
        """
        tables, members = self._tables, len(self._tables.real)
        population = joined([tables.real, tables.holdout])
        attacks = membership_scores(population, tables.synthetic, self._rng)
        for name, found in of_text.items():
            attacks |= {attack.format(repr(name)): scores for attack, scores in found.items()}
        copied = occurrences(row_keys(population.values), row_keys(tables.synthetic.values)) > 0
        outcomes, ranked = [(VERBATIM, copied[:members], copied[members:])], {}
        for attack, scores in attacks.items():
            # Breaking ties at random lets an attack reach a low FPR where many rows score alike.
            ranks = (rankdata(scores, method="min") + self._rng.random(len(scores))) / len(scores)
            ranked[attack] = sides = Scores(ranks[:members], ranks[members:], Design.OBSERVATIONAL)
            for fpr in (0.1, *_LOW_FPRS):
                cut = roc.threshold_at_fpr(sides.non_members, fpr)
                outcomes.append((attack + _aim(fpr), sides.members > cut, sides.non_members > cut))
        self._measure("membership", outcomes)
        return ranked

    def attribute_inference(self, secrets: list[int]) -> None:
        """For each secret column, how often it is guessed from the others."""
        tables, outcomes = self._tables, []
        groups = [group.take(slice(_MOST_PEOPLE)) for group in (tables.real, tables.holdout)]
        people, members = joined(groups), len(groups[0])
        for at in secrets:
            right = guessed_right(
                people, tables.synthetic, at, tables.coding.discrete[at], self._rng
            )
            outcomes.append((tables.names[at], right[:members], right[members:]))
        self._measure("attribute_inference", outcomes)

    def singling_out(self) -> None:
        """For each family of descriptions, the share of people that one of them fits alone."""
        tables, outcomes = self._tables, []
        for family in families([column.ordered for column in tables.coding.columns], self._rng):
            members, controls = singled_out(family, (tables.real, tables.holdout), tables.synthetic)
            names = listing(tables.names[at] for at in family.columns)
            words = f"{'exact' if family.exact else 'rough'} values of {names}"
            outcomes.append((words, members, controls))
        self._measure("singling_out", outcomes)

    def at_low_fprs(self) -> Iterator[Measurement]:
        """The best membership attack at each."""
        for fpr in _LOW_FPRS:
            aimed = (risk for risk in self.found["membership"] if risk.attack.endswith(_aim(fpr)))
            best = max(aimed, key=lambda risk: risk.success)
            yield Measurement(
                attack=best.attack,
                tpr=best.success,
                tpr_interval=best.success_interval,
                fpr=best.control,
                fpr_interval=best.control_interval,
                members=best.members,
                non_members=best.controls,
                allowed_tpr=best.allowed,
                allowed_by=None if best.allowed is None else "the claim",
            )

    def section(self) -> Section:
        """All figures as data, and the gravest for people."""
        members, attributes, singled = self.found.values()
        verbatim = next(risk for risk in members if risk.attack == VERBATIM)
        shown = [("Membership", members[0]), ("Verbatim copy", verbatim)]
        shown += [(f"Guessing {risk.attack!r}", risk) for risk in attributes[:_SECRETS_SHOWN]]
        shown += [("Singling out", risk) for risk in singled[:1]]
        gravest = [f"membership by {members[0].attack}"]
        gravest += [f"singling out by {risk.attack}" for risk in singled[:1]]
        grid = Grid(
            "Risks",
            ("Attack", "Members", "Held out", "Risk", "Claim allows"),
            (
                (
                    name,
                    _rate(risk.success, risk.success_interval),
                    _rate(risk.control, risk.control_interval),
                    _rate(risk.risk, risk.risk_interval),
                    "no claim" if risk.allowed is None else percent(risk.allowed),
                )
                for name, risk in shown
            ),
            "How often each attack succeeds. Risk is (members − held out) / (1 − held out). The "
            f"gravest attacks are shown: {'; '.join(gravest)}. Intervals allow for that choice, "
            "and treat rows as independent.",
        )
        sizes = {
            name: len(getattr(self._tables, name)) for name in ("real", "holdout", "synthetic")
        }
        details = {kind: [asdict(risk) for risk in found] for kind, found in self.found.items()}
        few = (
            f"With {sizes['holdout']:,} held-out rows, a leak that touches few people may not "
            f"show. An FPR of 1% needs about {_FEW_CONTROLS:,}."
        )
        warnings = (few,) if sizes["holdout"] < _FEW_CONTROLS else ()
        return Section({"table_sizes": sizes, **details}, (grid,), warnings=warnings)

    def _measure(self, kind: str, outcomes: list[tuple[str, Flags, Flags]]) -> None:
        """The gravest come first: by the risk that is certain, then by the gap that was seen."""
        tail = self._level / (4 * max(len(outcomes), 1))
        risks = [self._risk(*outcome, tail) for outcome in outcomes]
        self.found[kind] = sorted(risks, key=lambda r: (-r.risk_interval[0], r.control - r.success))

    def _risk(self, attack: str, members: Flags, controls: Flags, tail: float) -> AttackRisk:
        counts = [members.sum(), controls.sum()], [len(members), len(controls)], tail
        (low, least), (high, most) = rate_lower(*counts).tolist(), rate_upper(*counts).tolist()
        success, control = float(members.mean()), float(controls.mean())
        return AttackRisk(
            attack=attack,
            members=len(members),
            controls=len(controls),
            success=success,
            success_interval=(low, high),
            control=control,
            control_interval=(least, most),
            risk=excess(success, control),
            risk_interval=(excess(low, most), excess(high, least)),
            allowed=None if self._curve is None else self._curve.attack_success(most),
        )


def excess(success: float, control: float) -> float:
    """Anonymeter's risk, and 0 where the controls fare worse."""
    return (success - control) / (1 - control) if success > control else 0.0


def _aim(fpr: float) -> str:
    return f", aiming at an FPR of {fpr * 100:g}%"


def _rate(rate: float, interval: tuple[float, float]) -> str:
    return f"{rate:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
