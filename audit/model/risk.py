"""The risk to real records: how well each attack does, for whom, and at what accuracy."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks import roc
from dpaudit.attacks.models.membership import Cut, by_membership
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables import write_csv
from dpaudit.audit.model import risk_display, stored
from dpaudit.audit.model.records import Partition
from dpaudit.audit.model.shadows import Shadows
from dpaudit.audit.render.figures import Grid, Plot, Series
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper
from dpaudit.theory.thresholds import roc_bounds

_LOW_FPRS = (0.01, 0.001)
_FALSE_POSITIVES_NEEDED = 10
_SHOWN_RECORDS = 10
_NOT_PRIVATE = (
    "The risk figures and accuracies are measured on the real records without noise, and rows are "
    "named by number. They hint at the size of the table and of its parts, so publish with care."
)
_RISK_TABLE_HEADERS = (b"row,auc", b"row,score,fpr")


@dataclass(frozen=True, eq=False)
class Side:
    """Members or non-members: each attack's scores, with a row per model and a column per record.

    Attributes:
        records: Which records the columns are.
        utility: Each one's accuracy or squared error, where the labels are known.
    """

    records: NDArray[np.intp]
    scores: Mapping[str, NDArray[np.floating]]
    utility: NDArray[np.floating] | None = None

    def sorted(self, attack: str, columns: NDArray[np.bool_] | slice = slice(None)) -> Floats:
        return np.sort(self.scores[attack][:, columns], axis=None).astype(np.float64)


@dataclass
class Risk:
    """The parts of a report that describe real records."""

    auc: float
    best: str
    beats_claim: bool
    """Whether an attack lies above the claim's curve beyond chance, were records independent."""
    details: dict[str, Any] = field(default_factory=dict)
    grids: list[Grid] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = (_NOT_PRIVATE,)


def attack_shadows(shadows: Shadows, *, classification: bool) -> tuple[Side, Side]:
    """Attack each pair of shadows in turn, with the others as the attacker's own."""
    scores: dict[str, list[Any]] = defaultdict(list)
    pairs = shadows.pairs
    for pair, confidences in enumerate(shadows.confidences):
        half = pairs.halves[pair]
        scores["loss"].append(by_membership(pairs.margins[pair, 0], pairs.margins[pair, 1], half))
        if classification:
            scores["confidence"].append(by_membership(confidences[0], confidences[1], half))
        for attack, *sides in pairs.held_out(pair):
            scores[attack].append(sides)
    if shadows.held.any():
        scores[stored.ATTACK] = list(zip(*shadows.held_by_membership, strict=True))
    everyone = np.arange(pairs.halves.shape[1])
    members, non_members = (
        Side(
            everyone,
            {attack: np.array([one[side] for one in found]) for attack, found in scores.items()},
            shadows.utility[side],
        )
        for side in (0, 1)
    )
    return members, non_members


def describe(
    members: Side,
    non_members: Side,
    partitions: Sequence[Partition],
    *,
    measure: str,
    curve: Curve | None,
    level: float,
) -> Risk:
    """Each attack's figures, and the best one's by part. `level` is that of each interval."""
    sizes = len(members.records), len(non_members.records)
    attacks, outlines = [], []
    for attack in members.scores:
        sides = members.sorted(attack), non_members.sorted(attack)
        rates = {f"{fpr:g}": _tpr_at(fpr, *sides, *sizes, level) for fpr in _LOW_FPRS}
        figures = {"auc": roc.auc(*sides), "advantage": roc.advantage(*sides), "tpr_at_fpr": rates}
        attacks.append({"attack": attack, **figures})
        fpr, tpr = roc.outline(*sides)
        outlines.append(Series(attack, np.append(fpr, 1), np.append(tpr, 1)))
    best: dict[str, Any] = max(attacks, key=lambda figures: figures["auc"])  # type: ignore[arg-type,return-value]
    beaten = curve is not None and _beats(curve, members, non_members, level)
    risk = Risk(
        best["auc"], best["attack"], beaten, {"best_attack": best["attack"], "attacks": attacks}
    )
    risk.grids.append(risk_display.attack_grid(attacks, level))
    risk.warnings += _too_small(sizes[1])
    best_scores = members.scores[risk.best], non_members.scores[risk.best]
    risk.plots += risk_display.plots(outlines, curve, risk.best, *best_scores)

    cut = Cut.at(_LOW_FPRS[0], non_members.sorted(risk.best))
    whole = Partition("", ("all",), np.zeros(sum(sizes), dtype=np.intp))
    overall, *others = (
        list(_by_part(members, non_members, parts, risk.best, cut, measure, level))
        for parts in (whole, *partitions)
    )
    overall[0] |= {"members": sizes[0], "non_members": sizes[1]}
    risk.details |= {"overall": overall[0], "by_class": [], "by_group": []}
    for parts, rows in zip(partitions, others, strict=True):
        if parts.key:
            print_private(f"by {parts.title}: {parts.key}")
        risk.details["by_class" if parts.is_label else "by_group"] = rows
        risk.grids.append(risk_display.part_grid(parts.title, rows + overall, risk.best, measure))
    if not partitions:
        risk.grids.append(risk_display.part_grid(whole.title, overall, risk.best, measure))
    return risk


def exposure_by_record(shadows: Shadows, positions: NDArray[np.intp], risk: Risk) -> pd.DataFrame:
    """Every record's risk. The top of the list goes into `risk`, measured again on other models."""
    pairs, middle = shadows.pairs, len(shadows.pairs) // 2
    chosen = np.argsort(-pairs[:middle].reference.exposure(), kind="stable")[:_SHOWN_RECORDS]
    confirmed = pairs[middle:].reference.exposure()[chosen]
    top = sorted(zip(positions[chosen], confirmed, strict=True), key=lambda one: -one[1])
    risk.details["most_exposed"] = [{"row": row, "auc": auc} for row, auc in top]
    risk.grids.append(risk_display.exposed_records_grid(top))
    return pd.DataFrame({"row": positions, "auc": pairs.reference.exposure()})


def exposure_by_member(
    members: Side, non_members: Side, positions: NDArray[np.intp], risk: Risk
) -> pd.DataFrame:
    """For one model: the FPR that the best attack must accept to catch each member."""
    scores, others = members.scores[risk.best][0], non_members.sorted(risk.best)
    fpr = 1 - np.searchsorted(others, scores, side="left") / len(others)
    table = pd.DataFrame({"row": positions, "score": scores, "fpr": fpr})
    top = table.sort_values("score", ascending=False, kind="stable").head(_SHOWN_RECORDS)
    risk.details["most_exposed"] = top[["row", "fpr"]].to_dict("records")
    risk.grids.append(risk_display.exposed_members_grid(zip(top["row"], top["fpr"], strict=True)))
    return table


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


def save(table: pd.DataFrame, path: str | Path | None) -> None:
    """Write every record's risk, if the user asked for that."""
    if path is not None:
        write_csv(table, path)


def _beats(curve: Curve, members: Side, non_members: Side, level: float) -> bool:
    """It takes one model, so that each record counts once."""
    for attack, scores in members.scores.items():
        ours, theirs = (np.sort(s[0]).astype(float) for s in (scores, non_members.scores[attack]))
        bounds = roc_bounds(ours, theirs, level / len(members.scores))
        if (bounds.tpr_lower > curve.tpr(bounds.fpr_upper)).any():
            return True
    return False


def _rate(share: float, records: int, level: float) -> list[float]:
    """An interval that counts each record once, however many models it was scored against."""
    count = share * records
    return [float(bound(count, records, level / 2)) for bound in (rate_lower, rate_upper)]


def _tpr_at(
    fpr: float, members: Floats, non_members: Floats, size_in: int, size_out: int, level: float
) -> dict[str, Any]:
    caught = Cut.at(fpr, non_members).share(members)
    return {
        "tpr": caught,
        "tpr_interval": _rate(caught, size_in, level),
        "fpr_interval": _rate(fpr, size_out, level),
        "too_small": size_out * fpr < _FALSE_POSITIVES_NEEDED,
    }


def _by_part(
    members: Side,
    non_members: Side,
    parts: Partition,
    attack: str,
    cut: Cut,
    measure: str,
    level: float,
) -> Iterator[dict[str, Any]]:
    codes = parts.codes[members.records], parts.codes[non_members.records]
    for code, name in enumerate(parts.names):
        inside, outside = codes[0] == code, codes[1] == code
        if not (inside.any() or outside.any()):
            continue
        ours, theirs = members.sorted(attack, inside), non_members.sorted(attack, outside)
        caught = cut.share(ours) if ours.size else None
        yield {
            "name": name,
            # The sizes of the parts are a histogram of the records.
            "members": None,
            "non_members": None,
            "auc": roc.auc(ours, theirs) if ours.size and theirs.size else None,
            "tpr": caught,
            "tpr_interval": None if caught is None else _rate(caught, int(inside.sum()), level),
            "fpr": cut.share(theirs) if theirs.size else None,
            f"{measure}_members": _utility(members, inside, measure),
            f"{measure}_non_members": _utility(non_members, outside, measure),
        }


def _utility(side: Side, columns: NDArray[np.bool_], measure: str) -> float | None:
    if side.utility is None or not columns.any():
        return None
    mean = float(side.utility[columns].mean())
    return float(np.sqrt(mean)) if measure == "rmse" else mean


def _too_small(non_members: int) -> Iterator[str]:
    for fpr in _LOW_FPRS:
        if non_members < (needed := round(_FALSE_POSITIVES_NEEDED / fpr)):
            yield (
                f"The non-members are too few for an FPR of {fpr * 100:g}%, which "
                f"needs about {needed:,}. The TPRs marked * are rough."
            )
            return
