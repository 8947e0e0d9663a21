"""The risk to real records: how well each attack does, for whom, and at what accuracy."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from dpaudit.attacks import roc
from dpaudit.attacks.models.membership import Cut, by_membership
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.roc_plot import roc_plot
from dpaudit.audit.core.section import Section
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables import write_csv
from dpaudit.audit.model import stored
from dpaudit.audit.model.dataset import Dataset, Partition
from dpaudit.audit.model.shadows import Shadows
from dpaudit.audit.model.task import LearningTask
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper
from dpaudit.theory.thresholds import roc_bounds

_LOW_FPRS = (0.01, 0.001)
_FALSE_POSITIVES_NEEDED = 10
_SHOWN_RECORDS, _SHOWN_PARTS = 10, 15
_NOT_PRIVATE = (
    "The risk figures and accuracies are measured on the real records without noise, and rows are "
    "named by number. They hint at the size of the table and of its parts, so publish with care."
)
_RISK_TABLE_HEADERS = (b"row,auc", b"row,score,fpr")
_MEASURES = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "rmse": ("RMSE", "{:.4g}"),
    "loss": ("Loss", "{:.3f}"),
}


@dataclass(frozen=True, eq=False)
class Side:
    """Members or non-members: each attack's scores, with a row per model and a column per record.

    NaN stands for a record that an attack cannot score, for want of its label.

    Attributes:
        records: Which records the columns are.
        utility: Each one's accuracy or squared error, where the labels are known.
    """

    records: NDArray[np.intp]
    scores: Mapping[str, NDArray[np.floating]]
    utility: NDArray[np.floating] | None = None

    def scored(self, attack: str) -> Mask:
        return np.asarray(~np.isnan(self.scores[attack][0]))

    def sorted(self, attack: str, among: Mask | bool = True) -> Floats:
        columns = self.scored(attack) & among
        return np.sort(self.scores[attack][:, columns], axis=None).astype(np.float64)


class RiskFigures(NamedTuple):
    """What the attacks on real records show."""

    best: str
    auc: float
    beats_claim: bool
    """Whether an attack lies above the claim's curve beyond chance, were records independent."""
    section: Section


def of_shadows(
    shadows: Shadows, records: Dataset, task: LearningTask, judge: Judge, table: str | Path | None
) -> RiskFigures:
    """Attack each pair of shadows in turn, with the others as the attacker's own."""
    pairs, classifies = shadows.pairs, task.classes is not None
    sides = _attack_each_pair(shadows, classifies)
    risk = describe(*sides, records.partitions(classifies), task.measure, judge, counted=False)
    middle = len(pairs) // 2
    chosen = np.argsort(-pairs[:middle].reference.exposure(), kind="stable")[:_SHOWN_RECORDS]
    confirmed = zip(
        records.positions[chosen], pairs[middle:].reference.exposure()[chosen], strict=True
    )
    top = sorted(confirmed, key=lambda one: -one[1])
    if table is not None:
        write_csv(
            pd.DataFrame({"row": records.positions, "auc": pairs.reference.exposure()}), table
        )
    grid = Grid(
        "The most exposed records",
        ["Row", "AUC"],
        [(row, f"{auc:.3f}") for row, auc in top],
        "Chosen on half of the shadow models and measured on the rest, since the top of a "
        "noisy ranking reads too high. Rows count from 0; --risk-table lists all.",
    )
    note = (
        f"The AUC and the tables describe real records, in {2 * len(pairs)} shadow models "
        "that each trained on half of the rows."
    )
    exposed = Section({"most_exposed": [{"row": row, "auc": auc} for row, auc in top]}, (grid,))
    return risk._replace(section=Section(notes=(note,)) + risk.section + exposed)


def most_exposed_members(
    members: Side, others: Side, attack: str, positions: NDArray[np.intp], table: str | Path | None
) -> Section:
    """For one model: the FPR that the attack must accept to catch each member."""
    scores, theirs = members.scores[attack][0], others.sorted(attack)
    fpr = np.where(
        members.scored(attack), 1 - np.searchsorted(theirs, scores) / len(theirs), np.nan
    )
    by_row = pd.DataFrame({"row": positions, "score": scores, "fpr": fpr})
    if table is not None:
        write_csv(by_row, table)
    top = by_row.dropna().sort_values("score", ascending=False, kind="stable").head(_SHOWN_RECORDS)
    grid = Grid(
        "The most exposed members",
        ["Row", "Non-members that score as high"],
        zip(top["row"], map(_percent, top["fpr"]), strict=True),
        "Some members score highest by chance, even where nothing leaks. "
        "Rows count from 0; --risk-table lists all.",
    )
    return Section({"most_exposed": top[["row", "fpr"]].to_dict("records")}, (grid,))


def describe(
    members: Side,
    others: Side,
    partitions: Sequence[Partition],
    measure: str,
    judge: Judge,
    *,
    counted: bool,
) -> RiskFigures:
    """Each attack's figures, and the best one's by part.

    Args:
        counted: Whether to give the number of records, which under add-remove is no public figure.
    """
    curve, level = judge.claim.curve if judge.claim else None, judge.level(1)
    measured = [_measured(members, others, attack, level) for attack in members.scores]
    attacks = [figures for figures, _ in measured]
    best, auc = max(((one["attack"], one["auc"]) for one in attacks), key=lambda one: one[1])
    sizes = {"members": len(members.records), "non_members": len(others.records)}
    whole = Partition("", ("all",), np.zeros(sum(sizes.values()), dtype=np.intp))
    overall, *by_part = (
        list(_by_part(members, others, parts, best, measure, level))
        for parts in (whole, *partitions)
    )
    details = {"best_attack": best, "attacks": attacks, "by_class": [], "by_group": []}
    details["overall"] = overall[0] | (sizes if counted else {})
    grids = [_attack_grid(attacks, level)]
    for parts, rows in zip(partitions, by_part, strict=True):
        if parts.key:
            print_private(f"by {parts.title}: {parts.key}")
        details["by_class" if parts.is_label else "by_group"] = rows
        grids.append(_part_grid(parts.title, rows + overall, best, measure))
    grids += [] if partitions else [_part_grid(whole.title, overall, best, measure)]
    samples = {"members": members.sorted(best), "non-members": others.sorted(best)}
    plots = (
        _roc_plot([outline for _, outline in measured], curve),
        rank_plot("Scores of real records", samples, f"For the attack {best}."),
    )
    rough = [
        f"The non-members are too few for an FPR of {fpr * 100:g}%, which needs about "
        f"{round(_FALSE_POSITIVES_NEEDED / fpr):,}. The TPRs marked * are rough."
        for fpr in _LOW_FPRS
        if any(one["tpr_at_fpr"][f"{fpr:g}"]["too_small"] for one in attacks)
    ]
    section = Section(details, (*grids,), plots, (_NOT_PRIVATE,), (*rough[:1],))
    return RiskFigures(
        best, auc, curve is not None and _beats(curve, members, others, level), section
    )


def check_writable(path: str | Path | None) -> None:
    """Fail before the training, and not after it.

    Data in memory may have come from any file, so only an earlier risk table is replaced.
    """
    if path is None:
        return
    path = Path(path)
    if path.is_dir() or not os.access(path if path.is_file() else path.parent, os.R_OK | os.W_OK):
        raise InputError(f"The risk table cannot be written to {path}. Choose another place.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if stream.readline(100).strip() not in _RISK_TABLE_HEADERS:
                raise InputError(
                    f"{path} is no earlier risk table and may be an input, so it is not replaced. "
                    "Choose another name, or delete it."
                )


def rank_plot(title: str, samples: Mapping[str, NDArray[np.floating]], caption: str) -> Plot:
    """Scores by their ranks, since their values are statistics of the records."""
    flat = [np.ravel(scores) for scores in samples.values()]
    ranks = stats.rankdata(np.concatenate(flat))
    parts = np.split((ranks - 0.5) / len(ranks), np.cumsum([len(one) for one in flat])[:-1])
    ranked = dict(zip(samples, parts, strict=True))
    return histogram_plot(title, "share of all scores that are lower", ranked, caption)


def _attack_each_pair(shadows: Shadows, classifies: bool) -> tuple[Side, Side]:
    scores: dict[str, list[Any]] = defaultdict(list)
    pairs = shadows.pairs
    for pair, confidences in enumerate(shadows.confidences):
        half = pairs.halves[pair]
        scores["loss"].append(by_membership(pairs.margins[pair, 0], pairs.margins[pair, 1], half))
        if classifies:
            scores["confidence"].append(by_membership(confidences[0], confidences[1], half))
        for attack, *sides in pairs.held_out(pair):
            scores[attack].append(sides)
    if shadows.held.any():
        scores[stored.ATTACK] = list(zip(*shadows.held_by_membership, strict=True))
    members, others = (
        Side(
            np.arange(pairs.halves.shape[1]),
            {attack: np.array([one[side] for one in found]) for attack, found in scores.items()},
            shadows.utility[side],
        )
        for side in (0, 1)
    )
    return members, others


def _measured(members: Side, others: Side, attack: str, level: float) -> tuple[Any, Series]:
    """An attack's figures, and the outline of its ROC."""
    sides, rates = (members.sorted(attack), others.sorted(attack)), {}
    ours, theirs = (int(side.scored(attack).sum()) for side in (members, others))
    for fpr in _LOW_FPRS:
        caught = Cut.at(fpr, sides[1]).share(sides[0])
        rates[f"{fpr:g}"] = {
            "tpr": caught,
            "tpr_interval": _interval(caught, ours, level),
            "fpr_interval": _interval(fpr, theirs, level),
            "too_small": theirs * fpr < _FALSE_POSITIVES_NEEDED,
        }
    figures = {"auc": roc.auc(*sides), "advantage": roc.advantage(*sides), "tpr_at_fpr": rates}
    fprs, tprs = roc.outline(*sides)
    return {"attack": attack, **figures}, Series(attack, np.append(fprs, 1), np.append(tprs, 1))


def _beats(curve: Curve, members: Side, others: Side, level: float) -> bool:
    """It takes one model, so that each record counts once."""
    for attack in members.scores:
        first = (side.scores[attack][0, side.scored(attack)] for side in (members, others))
        ours, theirs = (np.sort(scores).astype(float) for scores in first)
        bounds = roc_bounds(ours, theirs, level / len(members.scores))
        if (bounds.tpr_lower > curve.tpr(bounds.fpr_upper)).any():
            return True
    return False


def _interval(share: float, records: int, level: float) -> list[float]:
    """It counts each record once, however many models it was scored against."""
    return [float(bound(share * records, records, level / 2)) for bound in (rate_lower, rate_upper)]


def _by_part(
    members: Side, others: Side, parts: Partition, attack: str, measure: str, level: float
) -> Iterator[dict[str, Any]]:
    cut = Cut.at(_LOW_FPRS[0], others.sorted(attack))
    codes = parts.codes[members.records], parts.codes[others.records]
    for code, name in enumerate(parts.names):
        inside, outside = codes[0] == code, codes[1] == code
        if not (inside.any() or outside.any()):
            continue
        ours, theirs = members.sorted(attack, inside), others.sorted(attack, outside)
        caught, size = (
            cut.share(ours) if ours.size else None,
            np.sum(inside & members.scored(attack)),
        )
        yield {
            "name": name,
            # The sizes of the parts are a histogram of the records.
            "members": None,
            "non_members": None,
            "auc": roc.auc(ours, theirs) if ours.size and theirs.size else None,
            "tpr": caught,
            "tpr_interval": None if caught is None else _interval(caught, int(size), level),
            "fpr": cut.share(theirs) if theirs.size else None,
            f"{measure}_members": _utility(members, inside, measure),
            f"{measure}_non_members": _utility(others, outside, measure),
        }


def _utility(side: Side, among: Mask, measure: str) -> float | None:
    if side.utility is None or np.isnan(side.utility[among]).all():
        return None
    mean = float(np.nanmean(side.utility[among]))
    return float(np.sqrt(mean)) if measure == "rmse" else mean


def _attack_grid(attacks: Sequence[Mapping[str, Any]], level: float) -> Grid:
    return Grid(
        "Risk to real records",
        ["Attack", "AUC", "Advantage", *(f"TPR at {fpr * 100:g}% FPR" for fpr in _LOW_FPRS)],
        [
            (
                one["attack"],
                f"{one['auc']:.3f}",
                f"{one['advantage']:.3f}",
                *(_tpr(rate) + "*" * rate["too_small"] for rate in one["tpr_at_fpr"].values()),
            )
            for one in attacks
        ],
        f"With {100 * (1 - level):.10g}% intervals. They only describe: records of one model are "
        "not independent trials.",
    )


def _part_grid(by: str, rows: list[dict[str, Any]], best: str, measure: str) -> Grid:
    caption = f"For the attack {best}, at the threshold that gives 1% FPR over all records."
    if len(rows) > _SHOWN_PARTS + 1:
        caption += f" These are the {_SHOWN_PARTS} most exposed; --json has all {len(rows) - 1:,}."
        rows = [*sorted(rows[:-1], key=lambda row: -(row["auc"] or 0))[:_SHOWN_PARTS], rows[-1]]
    title, shape = _MEASURES[measure]
    sides = {"members": "members", "non_members": "others"}
    known = [side for side in sides if rows[-1][f"{measure}_{side}"] is not None]
    return Grid(
        f"By {by}" if len(rows) > 1 else "Overall",
        [by, "AUC", "TPR", *(f"{title}, {sides[side]}" for side in known)],
        [
            (
                row["name"],
                _or_dash("{:.3f}", row["auc"]),
                _tpr(row),
                *(_or_dash(shape, row[f"{measure}_{side}"]) for side in known),
            )
            for row in rows
        ],
        caption,
    )


def _roc_plot(outlines: list[Series], curve: Curve | None) -> Plot:
    # The claim's curve must reach as far to the left as any attack's.
    leftmost = min(outlines, key=lambda one: min((fpr for fpr in one.x if fpr > 0), default=1))
    frame = roc_plot(curve, leftmost)
    series = [*(one for one in frame.series if one is not leftmost), *outlines]
    return replace(frame, title="Attacks on real records", series=series, log_x=True, log_y=True)


def _tpr(rate: Mapping[str, Any]) -> str:
    if rate["tpr"] is None:
        return "-"
    low, high = map(_percent, rate["tpr_interval"])
    return f"{_percent(rate['tpr'])} ({low[:-1]} to {high[:-1]})"


def _percent(rate: float) -> str:
    return f"{rate:.2%}" if 0 < rate < 0.01 else f"{rate:.1%}"


def _or_dash(shape: str, value: float | None) -> str:
    return "-" if value is None else shape.format(value)
