"""What a synthetic table is good for. None of it measures privacy.

Beside the synthetic table, an exact distance from the real one would give away its exact shares. So
figures are rounded until they describe the population.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from dpaudit.attacks.synthetic.coding import MOST_CELLS, Coded
from dpaudit.attacks.synthetic.columns import UNKNOWN, Floats
from dpaudit.attacks.synthetic.rows import column_pairs, pair_cells
from dpaudit.audit.core.section import Section
from dpaudit.audit.render.figures import Grid, Plot, Series
from dpaudit.audit.runtime.clock import Stopped, stoppable
from dpaudit.audit.synthetic.table.comparison import Comparison
from dpaudit.audit.synthetic.table.prediction import prediction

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
_RARE = 0.01
_FEWEST_IN_GROUP = 5
# As statistical offices round counts, so that no rare category of one person shows.
_COUNT_STEP = 5
_STEPS = (0.01, 0.02, 0.05, 0.1)
_RATIO_STEP = 0.25


def utility(tables: Comparison, label: Hashable | None, rng: np.random.Generator) -> Section:
    """Prediction, fidelity, and the fate of rare categories and small groups."""
    try:
        with stoppable():
            exact = {
                "prediction": prediction(tables, label, rng),
                "marginals": marginals(tables),
                "pairs": pairs(tables, rng),
                "rare_categories": _rare_categories(tables),
                "small_groups": _small_groups(tables, rng),
            }
    except Stopped:
        return no_utility("the audit was stopped first")
    # The finest step that is at least two standard errors of a share, or else the coarsest.
    step = next((step for step in _STEPS if step * len(tables.real) ** 0.5 >= 1), _STEPS[-1])
    figures = _rounded(exact, step)
    grids = [_fidelity_grid(figures), _rarity_grid(figures)]
    notes = [f"Utility is rounded to {step:g}, so that it gives away no exact share of your rows."]
    if figures["prediction"] is None:
        notes.append("No models were trained: that needs two columns and a label that varies.")
    else:
        grids.insert(0, _prediction_grid(figures["prediction"]))
    return Section(
        {"utility": figures}, tuple(grids), (_plot(figures["marginals"]),), notes=tuple(notes)
    )


def no_utility(reason: str) -> Section:
    return Section({"utility": None}, warnings=(f"Utility was not measured, since {reason}.",))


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
    return f"{least:,} to {least + _COUNT_STEP - 1:,}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def marginals(tables: Comparison) -> list[dict[str, Any]]:
    """Each column's total variation distance from the real table, numbers cut into deciles."""
    return [_distances(tables, (at, at)) for at in range(len(tables.names))]


def pairs(tables: Comparison, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The same for two-way tables."""
    return [_distances(tables, pair) for pair in column_pairs(len(tables.names), rng)]


def _rare_categories(tables: Comparison) -> dict[str, Any]:
    """What became of the categories that hold under 1% of the real rows."""
    real, synthetic = [np.empty(0)], [np.empty(0)]
    invented = np.zeros(len(tables.synthetic), dtype=bool)
    for at in tables.categorical:
        count = len(tables.coding.columns[at].codes)
        shares = [
            _code_shares(table.values[at], count) for table in (tables.real, tables.synthetic)
        ]
        rare = (shares[0] > 0) & (shares[0] < _RARE)
        real.append(shares[0][rare])
        synthetic.append(shares[1][rare])
        invented |= tables.synthetic.values[at] == UNKNOWN
    return _fate(real, synthetic) | {"invented_share": float(invented.mean())}


def _small_groups(tables: Comparison, rng: np.random.Generator) -> dict[str, Any]:
    """What became of the groups that two values define: at least five real rows, and under 1%."""
    real, synthetic = [np.empty(0)], [np.empty(0)]
    for pair in column_pairs(len(tables.names), rng):
        shares = _shares(tables.real, pair)
        small = (shares * len(tables.real) > _FEWEST_IN_GROUP - 0.5) & (shares < _RARE)
        real.append(shares[small])
        synthetic.append(_shares(tables.synthetic, pair)[small])
    return _fate(real, synthetic)


def _fate(real_parts: list[Floats], synthetic_parts: list[Floats]) -> dict[str, Any]:
    real, synthetic = np.concatenate(real_parts), np.concatenate(synthetic_parts)
    return {
        "count": len(real),
        "lost": int(np.sum(synthetic == 0)),
        "halved": int(np.sum((synthetic > 0) & (synthetic <= real / 2))),
        "doubled": int(np.sum(synthetic >= 2 * real)),
        "size_ratio": float(synthetic.sum() / real.sum()) if len(real) else None,
    }


def _distances(tables: Comparison, pair: tuple[int, int]) -> dict[str, Any]:
    real = _shares(tables.real, pair)
    return {
        "columns": [tables.names[at] for at in dict.fromkeys(pair)],
        "distance": float(np.abs(_shares(tables.synthetic, pair) - real).sum() / 2),
        "holdout": float(np.abs(_shares(tables.holdout, pair) - real).sum() / 2),
    }


def _shares(table: Coded, pair: tuple[int, int]) -> Floats:
    return np.bincount(pair_cells(table, *pair), minlength=MOST_CELLS**2) / len(table)


def _code_shares(codes: Floats, count: int) -> Floats:
    return np.bincount(codes[codes >= 0].astype(np.intp), minlength=count) / len(codes)


def _rounded(figures: Any, step: float) -> Any:
    """Each fraction to the nearest `step`, and each count down to a multiple of five."""
    if isinstance(figures, dict):
        found = {key: _rounded(value, step) for key, value in figures.items()}
        if figures.get("size_ratio") is not None:
            ratio = _rounded(figures["size_ratio"], _RATIO_STEP)
            found["size_ratio"] = ratio if found["count"] else None
        return found
    if isinstance(figures, list):
        return [_rounded(value, step) for value in figures]
    if isinstance(figures, float):
        return round(round(figures / step, 0) * step, 2) + 0.0
    return figures - figures % _COUNT_STEP if isinstance(figures, int) else figures
