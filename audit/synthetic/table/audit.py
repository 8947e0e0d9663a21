"""The audit of one synthetic table, without its generator. It neither refutes nor clears."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd

from dpaudit.attacks import roc
from dpaudit.attacks.outputs import features
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.roc_plot import measured_roc, roc_plot
from dpaudit.audit.render.figures import histogram_plot
from dpaudit.audit.runtime.clock import Stopped, stoppable, timed
from dpaudit.audit.synthetic.frames import checked_column, checked_table, listing
from dpaudit.audit.synthetic.table.comparison import Comparison, FreeText, compare
from dpaudit.audit.synthetic.table.copies import (
    copied_rows,
)
from dpaudit.audit.synthetic.table.risks import Risks
from dpaudit.audit.synthetic.table.utility import utility

# Each costs a search for nearest rows.
_MOST_SECRETS = 20
_ROWS_SHOWN = 5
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


@timed("synthetic")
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
    time_limit: float | None = None,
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
        time_limit: Seconds, after which the report has the figures measured so far.
        progress: Called with the stage, the work done and the total.
    """
    judge = Judge(claim, confidence=confidence, seed=0 if seed is None else seed)
    if claim is not None and claim.unit is not None:
        raise InputError("These figures count rows, not people. Give a claim without a unit.")
    rng, curve = np.random.default_rng(judge.seed), claim.curve if claim else None
    synthetic, real = checked_table(synthetic, "synthetic"), checked_table(data, "real")
    holdout = checked_table(holdout, "held-out")
    with stoppable():
        progress("membership inference", 0, 4)
        whole = compare(real, holdout, synthetic, rng)
        tables, text = whole.matched(), FreeText.of(real, holdout, synthetic, whole)
        shared = real[[column.name for column in whole.coding.columns]]
        guessed, left_out = _secrets(tables, shared, secrets, rng)
        if label is not None:
            checked_column(label, shared, "label")
        risks, of_text = Risks(tables, curve, judge.level(1), rng), text.scores()
        ranks = risks.membership(of_text)
        copied = copied_rows(tables, text, of_text, curve, judge.level(1))
    try:
        with stoppable():
            progress("attribute inference", 1, 4)
            risks.attribute_inference(guessed)
            progress("singling out", 2, 4)
            risks.singling_out()
    except Stopped:
        judge.cannot_clear("The audit was stopped before it had tried every attack.")
    progress("utility", 3, 4)
    section = risks.section() + utility(whole, label, rng)
    doubts = (*_leaks(risks, copied), *tables.doubts)
    for doubt in doubts if claim else ():
        judge.cannot_clear(doubt)

    aucs = {attack: roc.auc(one.members, one.non_members) for attack, one in ranks.items()}
    best = max(aucs, key=aucs.__getitem__)
    sides = {"members": ranks[best].members, "held-out rows": ranks[best].non_members}
    return judge.report(
        "synthetic",
        runs=1,
        auc=aucs[best],
        observed=list(risks.at_low_fprs()),
        notes=(*_NOTES, *section.notes),
        warnings=(*(() if claim else doubts), *section.warnings, *tables.warnings),
        untested=(*_UNTESTED, *left_out),
        details={**section.details, "copied_rows": [{"row": row} for row in copied]},
        grids=section.grids,
        plots=(
            roc_plot(curve, measured_roc(ranks[best], judge.level(1))),
            histogram_plot("Membership scores", f"rank by {best}", sides),
            *section.plots,
        ),
        provenance=record(secrets=secrets, label=label),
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


def _leaks(risks: Risks, copied: list[int]) -> Iterator[str]:
    beyond = [kind for kind, found in risks.found.items() if any(r.beyond_claim for r in found)]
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
