"""What a synthetic table is good for. None of it measures privacy."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from dpaudit.audit.render.figures import Grid, Plot, Series
from dpaudit.audit.synthetic.comparison import Comparison
from dpaudit.audit.synthetic.fidelity import marginals, pairs, rare_categories, small_groups
from dpaudit.audit.synthetic.prediction import prediction
from dpaudit.audit.synthetic.rounding import COUNT_STEP, rounded, step_for
from dpaudit.audit.synthetic.section import Section

_BARS = 20
_TRAININGS = {
    "real_on_real": ("real", "held out"),
    "train_synthetic_test_real": ("synthetic", "held out"),
    "train_real_test_synthetic": ("real", "synthetic"),
    "guessing": ("nothing (a constant guess)", "held out"),
}
_METRICS = {
    "accuracy": "Balanced accuracy",
    "auc": "AUC",
    "accuracy_in_small_groups": "The same in small groups",
    "r2": "R²",
}


def utility(tables: Comparison, label: Hashable | None, rng: np.random.Generator) -> Section:
    """Prediction, fidelity, and the fate of rare categories and small groups."""
    exact = {
        "prediction": prediction(tables, label, rng),
        "marginals": marginals(tables),
        "pairs": pairs(tables, rng),
        "rare_categories": rare_categories(tables),
        "small_groups": small_groups(tables, rng),
    }
    step = step_for(len(tables.real))
    figures = rounded(exact, step)
    grids = [_fidelity_grid(figures), _rarity_grid(figures)]
    notes = [f"Utility is rounded to {step:g}, so that it gives away no exact share of your rows."]
    if figures["prediction"] is None:
        notes.append("No models were trained: that needs two columns and a label that varies.")
    else:
        grids.insert(0, _prediction_grid(figures["prediction"]))
    return Section(
        {"utility": figures}, tuple(grids), (_plot(figures["marginals"]),), notes=tuple(notes)
    )


def _prediction_grid(found: dict[str, Any]) -> Grid:
    metrics = [metric for metric in _METRICS if found["real_on_real"].get(metric) is not None]
    return Grid(
        f"Utility: predicting {found['label']!r}",
        ("Trained on", "Tested on", *(_METRICS[metric] for metric in metrics)),
        (
            (*words, *(_number(found[key].get(metric)) for metric in metrics))
            for key, words in _TRAININGS.items()
        ),
        "Gradient-boosted trees. Testing on synthetic rows rewards a table that lacks variety.",
    )


def _fidelity_grid(figures: dict[str, Any]) -> Grid:
    rows = []
    for name, key in (("Single columns", "marginals"), ("Pairs of columns", "pairs")):
        if found := figures[key]:
            worst = max(found, key=lambda one: one["distance"])
            means = (np.mean([one[side] for one in found]) for side in ("distance", "holdout"))
            where = " with ".join(map(repr, worst["columns"]))
            rows.append((name, *map(_number, means), f"{worst['distance']:.2f} in {where}"))
    return Grid(
        "Utility: distance from the real table",
        ("", "Synthetic", "Held out", "Worst"),
        rows,
        "Mean total variation distance, from 0 (alike) to 1. Held-out rows show sampling alone.",
    )


def _rarity_grid(figures: dict[str, Any]) -> Grid:
    kinds = {
        "Rare categories (under 1% of rows)": figures["rare_categories"],
        "Small groups (two values, under 1%)": figures["small_groups"],
    }
    return Grid(
        "Utility: rare categories and small groups",
        ("", "Real", "Lost", "Halved", "Doubled", "Size against real"),
        (
            (
                name,
                *(_count(found[key]) for key in ("count", "lost", "halved", "doubled")),
                "-" if found["size_ratio"] is None else f"{found['size_ratio']:.2f}×",
            )
            for name, found in kinds.items()
        ),
        f"{figures['rare_categories']['invented_share']:.0%} of the synthetic rows hold a category "
        "that no real row has.",
    )


def _plot(found: list[dict[str, Any]]) -> Plot:
    worst = sorted(found, key=lambda one: -one["distance"])[:_BARS]
    names = [one["columns"][0] for one in worst]
    return Plot(
        "Each column's distance from the real table",
        "column",
        "total variation distance",
        [
            Series(label, names, [one[key] for one in worst], "bars")
            for label, key in (("synthetic", "distance"), ("held out", "holdout"))
        ],
    )


def _count(least: int) -> str:
    return f"{least:,} to {least + COUNT_STEP - 1:,}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
