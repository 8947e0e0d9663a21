"""The picture at the heart of a report: what an attack did, under what the claim allows."""

from collections.abc import Sequence

import numpy as np

from dpaudit.attacks import roc
from dpaudit.audit.core.evidence import Counts, Evidence, Scores
from dpaudit.audit.core.report import Measurement
from dpaudit.audit.render.figures import Plot, Series
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

_POINTS = 80
_LEAST_FPR_SHOWN = 1e-2


def measured_roc(evidence: Evidence | Sequence[Counts], level: float) -> Series | None:
    """The ROC of scores or of growing counts, with an interval on the TPR at each point alone."""
    if isinstance(evidence, Scores):
        members = len(evidence.members)
        fpr, tpr = roc.outline(evidence.members, evidence.non_members)
        fpr, tpr = np.append(fpr, 1.0), np.append(tpr, 1.0)
    elif isinstance(evidence, Sequence):
        members = evidence[0].members
        highest = {c.false_positives / c.non_members: c.true_positives / members for c in evidence}
        fpr, tpr = np.array(list(highest.items())).T
    else:
        return None
    caught = np.rint(tpr * members)
    low, high = rate_lower(caught, members, level / 2), rate_upper(caught, members, level / 2)
    return Series("measured", fpr, tpr, "line", low, high)


def roc_plot(
    curve: Curve | None, measured: Series | None, judged: Measurement | None = None
) -> Plot:
    """A measured ROC, the point that was judged, or both, on log-log axes under `curve`."""
    rates = [_LEAST_FPR_SHOWN, *(measured.x if measured else ())]
    rates += [judged.fpr_interval[1]] if judged else []
    least = min(rate for rate in rates if rate > 0) / 3
    fpr = np.union1d(np.geomspace(least, 1, _POINTS), np.linspace(0.2, 1, 17))
    series = [Series("guessing", [least, 1], [least, 1], "reference")]
    caption = "An attack is stronger the higher and further left it stands."
    if curve is not None:
        allower = judged.allowed_by if judged else "the claim"
        series.append(Series("the most allowed", fpr, curve.tpr(fpr), "limit"))
        caption += f" The shaded region is beyond what {allower} allows."
    if measured is not None:
        series.append(measured)
    if judged is not None:
        low, high = judged.tpr_interval
        at = [judged.fpr_interval[1]]
        series.append(Series("judged attack", at, [judged.tpr], "points", [low], [high]))
        caption += (
            " The judged attack stands at the top of its FPR interval, with its TPR interval."
        )
    return Plot(
        "The attack against the claim" if curve is not None else "The attack's ROC",
        "false positive rate",
        "true positive rate",
        series,
        caption,
        log_x=True,
        log_y=True,
    )
