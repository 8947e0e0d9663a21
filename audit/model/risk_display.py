"""The risk to real records, as the report's tables and plots."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from dpaudit.audit.core.roc_plot import roc_plot
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.theory import Curve

_SHOWN_PARTS = 15
_MEASURES = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "rmse": ("RMSE", "{:.4g}"),
    "loss": ("Loss", "{:.3f}"),
}


def attack_grid(attacks: Sequence[Mapping[str, Any]], level: float) -> Grid:
    return Grid(
        "Risk to real records",
        [
            "Attack",
            "AUC",
            "Advantage",
            *(f"TPR at {fpr * 100:g}% FPR" for fpr in map(float, attacks[0]["tpr_at_fpr"])),
        ],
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


def part_grid(by: str, rows: list[dict[str, Any]], best: str, measure: str) -> Grid:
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


def exposed_records_grid(top: Iterable[tuple[int, float]]) -> Grid:
    return Grid(
        "The most exposed records",
        ["Row", "AUC"],
        [(row, f"{auc:.3f}") for row, auc in top],
        "Chosen on half of the shadow models and measured on the rest, since the top of a "
        "noisy ranking reads too high. Rows count from 0; --risk-table lists all.",
    )


def exposed_members_grid(top: Iterable[tuple[int, float]]) -> Grid:
    return Grid(
        "The most exposed members",
        ["Row", "Non-members that score as high"],
        [(row, _percent(fpr)) for row, fpr in top],
        "Some members score highest by chance, even where nothing leaks. "
        "Rows count from 0; --risk-table lists all.",
    )


def plots(
    outlines: list[Series],
    curve: Curve | None,
    best: str,
    members: NDArray[np.floating],
    non_members: NDArray[np.floating],
) -> list[Plot]:
    """Every attack's ROC, and the scores of the best one."""
    # The claim's curve must reach as far to the left as any attack's.
    leftmost = min(outlines, key=lambda one: min((fpr for fpr in one.x if fpr > 0), default=1))
    frame = roc_plot(curve, leftmost)
    series = [*(one for one in frame.series if one is not leftmost), *outlines]
    title = "Attacks on real records"
    samples = {"members": members, "non-members": non_members}
    return [
        Plot(title, frame.x_label, frame.y_label, series, frame.caption, log_x=True, log_y=True),
        rank_plot("Scores of real records", samples, f"For the attack {best}."),
    ]


def rank_plot(title: str, samples: Mapping[str, NDArray[np.floating]], caption: str) -> Plot:
    """Scores by their ranks, since their values are statistics of the records."""
    flat = [np.ravel(scores) for scores in samples.values()]
    ranks = stats.rankdata(np.concatenate(flat))
    parts = np.split((ranks - 0.5) / len(ranks), np.cumsum([len(one) for one in flat])[:-1])
    ranked = dict(zip(samples, parts, strict=True))
    return histogram_plot(title, "share of all scores that are lower", ranked, caption)


def _tpr(rate: Mapping[str, Any]) -> str:
    if rate["tpr"] is None:
        return "-"
    low, high = map(_percent, rate["tpr_interval"])
    return f"{_percent(rate['tpr'])} ({low[:-1]} to {high[:-1]})"


def _percent(rate: float) -> str:
    return f"{rate:.2%}" if 0 < rate < 0.01 else f"{rate:.1%}"


def _or_dash(shape: str, value: float | None) -> str:
    return "-" if value is None else shape.format(value)
