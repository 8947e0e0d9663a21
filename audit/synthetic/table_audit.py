"""The audit of one synthetic table, without its generator. It neither refutes nor clears."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from dpaudit.attacks import roc
from dpaudit.attacks.outputs import features
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.text import WORDING
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Measurement, Report
from dpaudit.audit.core.roc_plot import measured_roc, roc_plot
from dpaudit.audit.render.figures import Grid, histogram_plot
from dpaudit.audit.render.text import percent
from dpaudit.audit.synthetic import risks
from dpaudit.audit.synthetic.comparison import Comparison, compare
from dpaudit.audit.synthetic.copies import (
    beyond_chance,
    closest_texts,
    matching_rows,
    matching_texts,
)
from dpaudit.audit.synthetic.frames import checked_column, checked_table, listing
from dpaudit.audit.synthetic.free_text import FreeText
from dpaudit.audit.synthetic.risks import Risk
from dpaudit.audit.synthetic.section import Section
from dpaudit.audit.synthetic.utility import utility

_MOST_SECRETS = 20
_SECRETS_SHOWN, _ROWS_SHOWN = 3, 5
_FEW_CONTROLS = 1000
_NOTES = (
    "This report has risk figures, which were measured on your rows and say how many there are, "
    "and it may name rows by number. It holds no value of any row.",
    "One table cannot test a claim, since its rows are not independent trials and a claim covers "
    "the worst case. For a verdict, audit the generator.",
    "Distance to the closest record proves nothing: it compares no neighbouring tables, it "
    "averages away the exposed few, and a shifted copy of the real table passes it. Here it only "
    "serves as an attack, so a high figure shows a leak and a low one shows no privacy.",
)
_UNTESTED = (
    "The generator: its noise, its seed, and categories or ranges that it read from the data.",
    "Attackers who know the generator, or who aim at one person.",
    "That the held-out rows come from the same population and never reached the generator.",
)


def audit_synthetic_table(
    synthetic: pd.DataFrame,
    data: pd.DataFrame,
    claim: Claim | None = None,
    *,
    holdout: pd.DataFrame,
    secrets: Sequence[Hashable] | None = None,
    label: Hashable | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Measure the risks and the utility of a synthetic table.

    The report has no verdict, or is inconclusive where the table shows more than the claim allows.

    Args:
        synthetic: The table to release.
        data: The real rows that the generator saw.
        claim: With one, each figure stands beside the most that the claim allows.
        holdout: Rows from the same population that it never saw. They are the control.
        secrets: The columns that attribute inference guesses. By default, each in turn.
        label: The column that models predict to measure utility. By default, the last one with
            few values.
        confidence: That of the intervals.
        seed: The default is 0, so equal input gives an equal report.
        progress: Called with the stage, the work done and the total.
    """
    judge = Judge(claim, confidence=confidence, seed=0 if seed is None else seed)
    if claim is not None and claim.unit is not None:
        raise InputError("These figures count rows, not people. Give a claim without a unit.")
    rng = np.random.default_rng(judge.seed)
    synthetic, real = checked_table(synthetic, "synthetic"), checked_table(data, "real")
    holdout = checked_table(holdout, "held-out")
    whole = compare(real, holdout, synthetic, rng)
    tables, text = whole.matched(), FreeText.of(real, holdout, synthetic, whole)
    shared = real[[column.name for column in whole.coding.columns]]
    guessed, left_out = _secrets(tables, shared, secrets, rng)
    if label is not None:
        checked_column(label, shared, "label")
    scale = risks.Scale(claim.curve if claim else None, judge.level(1))

    progress("membership inference", 0, 4)
    by_column = text.scores()
    of_text = {
        attack.format(repr(name)): values
        for name, found in by_column.items()
        for attack, values in found.items()
    }
    members, scores = risks.membership(tables, of_text, scale, rng)
    copied = _copied_rows(tables, text, by_column, scale)
    aucs = {attack: roc.auc(s.members, s.non_members) for attack, s in scores.items()}
    best = max(aucs, key=aucs.__getitem__)
    progress("attribute inference", 1, 4)
    attributes = risks.attributes(tables, guessed, scale, rng)
    progress("singling out", 2, 4)
    singled = risks.singling_out(tables, scale, rng)
    progress("utility", 3, 4)
    kinds = {"membership": members, "attribute_inference": attributes, "singling_out": singled}
    section = _risks(tables, kinds) + utility(whole, label, rng)
    doubts = (*_leaks(kinds, copied), *tables.doubts)
    for doubt in doubts if claim else ():
        judge.cannot_clear(doubt)

    sides = {"members": scores[best].members, "held-out rows": scores[best].non_members}
    return judge.report(
        "synthetic",
        runs=1,
        auc=aucs[best],
        observed=list(_at_low_fpr(members)),
        notes=(*_NOTES, *section.notes),
        warnings=(*(() if claim else doubts), *section.warnings, *tables.warnings),
        untested=(*_UNTESTED, *left_out),
        details={**section.details, "copied_rows": [{"row": row} for row in copied]},
        grids=section.grids,
        plots=(
            roc_plot(claim.curve if claim else None, measured_roc(scores[best], judge.level(1))),
            histogram_plot("Membership scores", f"rank by {best}", sides),
            *section.plots,
        ),
        provenance=record(secrets=secrets, label=label),
    )


def _copied_rows(
    tables: Comparison,
    text: FreeText,
    scores: dict[Hashable, dict[str, Floats]],
    scale: risks.Scale,
) -> list[int]:
    matches = list(matching_rows(tables))
    for name, found in scores.items():
        matches.append(list(matching_texts(text.columns[name], found[WORDING], text.released)))
        matches += map(closest_texts, found.values())
    level = scale.level / len(matches)
    return sorted(
        {row for one in matches for row in beyond_chance(one, tables, scale.curve, level)}
    )


def _secrets(
    tables: Comparison,
    shared: pd.DataFrame,
    named: Sequence[Hashable] | None,
    rng: np.random.Generator,
) -> tuple[list[int], list[str]]:
    """The places of the columns to guess, and what is left untested."""
    named = [named] if isinstance(named, str) else named or ()
    names = [column.name for column in tables.coding.columns]
    if unmatched := [n for n in named if checked_column(n, shared, "secret") not in names]:
        raise InputError(
            f"The synthetic values of the secret {listing(unmatched)} are not written like the "
            "real ones, so no guess could be right. Decode them, or name another secret."
        )
    places, count = [names.index(name) for name in named], len(names)
    if count < 2:
        return [], ["Attribute inference, which needs two columns."]
    if places or count <= _MOST_SECRETS:
        return list(dict.fromkeys(places or range(count))), []
    return sorted(rng.permutation(count)[:_MOST_SECRETS].tolist()), [
        f"Attribute inference on {count - _MOST_SECRETS:,} columns. Name them with --secret."
    ]


def _at_low_fpr(members: list[Risk]) -> Iterator[Measurement]:
    for fpr in risks.LOW_FPRS:
        aimed = (risk for risk in members if risk.attack.endswith(risks.at_fpr("", fpr)))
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


def _risks(tables: Comparison, kinds: dict[str, list[Risk]]) -> Section:
    members, attributes, singled = kinds.values()
    verbatim = next(risk for risk in members if risk.attack == risks.VERBATIM)
    shown = [("Membership", members[0]), ("Verbatim copy", verbatim)]
    shown += [(f"Guessing {risk.attack!r}", risk) for risk in attributes[:_SECRETS_SHOWN]]
    shown.append(("Singling out", singled[0]))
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
        f"gravest attacks are shown: membership by {members[0].attack}; singling out by "
        f"{singled[0].attack}. Intervals allow for that choice, and treat rows as independent.",
    )
    rows = {"real": tables.real, "holdout": tables.holdout, "synthetic": tables.synthetic}
    details = {
        "table_sizes": {name: len(table) for name, table in rows.items()},
        **{kind: [asdict(risk) for risk in found] for kind, found in kinds.items()},
    }
    return Section(details, (grid,), warnings=tuple(_cautions(tables)))


def _leaks(kinds: dict[str, list[Risk]], copied: list[int]) -> Iterator[str]:
    beyond = [kind for kind, found in kinds.items() if any(risk.beyond_claim for risk in found)]
    if beyond:
        yield (
            f"Attacks did better than the claim allows ({', '.join(beyond).replace('_', ' ')}). "
            "One table cannot refute a claim, so audit the generator before you release it."
        )
    if copied:
        yield (
            "The synthetic table holds real rows, or their text, that are too unusual to be there "
            f"by chance: row {features.listing(map(str, copied), _ROWS_SHOWN)}. Audit the "
            "generator before you release it."
        )


def _cautions(tables: Comparison) -> Iterator[str]:
    if len(tables.holdout) < _FEW_CONTROLS:
        yield (
            f"With {len(tables.holdout):,} held-out rows, a leak that touches few people may not "
            f"show. An FPR of 1% needs about {_FEW_CONTROLS:,}."
        )


def _rate(rate: float, interval: tuple[float, float]) -> str:
    return f"{rate:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
