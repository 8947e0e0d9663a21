"""Train on synthetic and test on real, the reverse, and the real-on-real reference."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from dpaudit.attacks import roc
from dpaudit.attacks.synthetic.coding import FEW_VALUES, MOST_CELLS, Coded
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.rows import Flags
from dpaudit.audit.synthetic.table.comparison import Comparison

# With these, a model takes about a second at most. The rarer classes count as one.
_MOST_ROWS, _MOST_CLASSES = 20_000, 8
_TREES = {"max_iter": 30, "learning_rate": 0.2, "max_leaf_nodes": 15, "early_stopping": False}
# A row is in a small group if it has a category that under this share of the real rows have.
_SMALL_GROUP = 0.05


class _Examples(NamedTuple):
    inputs: Floats
    truth: Any
    in_small_group: Flags


def prediction(
    tables: Comparison, label: Hashable | None, rng: np.random.Generator
) -> dict[str, Any] | None:
    """Each model's scores, or None where there is nothing to predict."""
    at = _label_place(tables, label)
    if at is None or len(tables.names) < 2:
        return None
    real, holdout, synthetic = (
        _examples(tables, table, at) for table in (tables.real, tables.holdout, tables.synthetic)
    )
    if not len(real.truth) or not len(holdout.truth):
        return None
    unordered = np.delete([not column.ordered for column in tables.coding.columns], at)
    settings = _TREES | {"categorical_features": unordered, "random_state": rng.integers(2**31)}
    if tables.coding.discrete[at]:
        trees, guess, test = HistGradientBoostingClassifier(**settings), DummyClassifier(), _classes
    else:
        trees, guess, test = HistGradientBoostingRegressor(**settings), DummyRegressor(), _numbers

    def trained(rows: _Examples) -> Any:
        return clone(trees if np.ptp(rows.truth) else guess).fit(rows.inputs, rows.truth)

    usable = len(synthetic.truth) > 0
    with threadpool_limits(1):
        on_real = trained(real)
        return {
            "label": tables.names[at],
            "real_on_real": test(on_real, holdout),
            "train_synthetic_test_real": test(trained(synthetic), holdout) if usable else {},
            "train_real_test_synthetic": test(on_real, synthetic) if usable else {},
            "guessing": test(guess.fit(real.inputs, real.truth), holdout),
        }


def _label_place(tables: Comparison, label: Hashable | None) -> int | None:
    """That of `label`, or of the last column with a few values, or of the last number."""
    columns = tables.coding.columns
    counts = [len(np.unique(values)) for values in tables.real.values]
    varying = [at for at, count in enumerate(counts) if count > 1]
    if label is not None:
        return next((at for at in varying if columns[at].name == label), None)
    few = [at for at in varying if counts[at] <= FEW_VALUES]
    return next(reversed(few or [at for at in varying if columns[at].ordered]), None)


def _examples(tables: Comparison, table: Coded, label: int) -> _Examples:
    counts = np.array([np.bincount(cells, minlength=MOST_CELLS) for cells in tables.real.cells])
    truth = table.values[label]
    if tables.coding.discrete[label]:
        ranks = np.argsort(np.argsort(-counts[label], kind="stable"))
        truth = np.minimum(ranks, _MOST_CLASSES)[table.cells[label]]
    kept = np.flatnonzero(~np.isnan(truth))[:_MOST_ROWS]
    table, ordered = table.take(kept), [[column.ordered] for column in tables.coding.columns]
    inputs = np.delete(np.where(ordered, table.positions, table.cells), label, axis=0)
    small = np.take_along_axis(counts, table.cells, axis=1) < _SMALL_GROUP * len(tables.real)
    groups = [at for at in tables.categorical if at != label]
    return _Examples(inputs.T, truth[kept], np.asarray(small[groups].any(axis=0)))


def _numbers(model: Any, rows: _Examples) -> dict[str, float | None]:
    return {"r2": float(model.score(rows.inputs, rows.truth)) if np.ptp(rows.truth) else None}


def _classes(model: Any, rows: _Examples) -> dict[str, float | None]:
    chances = model.predict_proba(rows.inputs) @ np.eye(_MOST_CLASSES + 1)[model.classes_]
    truth, small = rows.truth, rows.in_small_group
    right = chances.argmax(axis=1) == truth
    aucs = [
        roc.auc(np.sort(chances[truth == one, one]), np.sort(chances[truth != one, one]))
        for one in np.unique(truth)
        if (truth != one).any()
    ]
    return {
        "accuracy": _balanced(right, truth),
        "auc": float(np.mean(aucs)) if aucs else None,
        "accuracy_in_small_groups": _balanced(right[small], truth[small]) if small.any() else None,
    }


def _balanced(right: Flags, truth: Any) -> float:
    """Each class counts alike, since the plain accuracy of a poor model is a real class's share."""
    return float(np.mean([right[truth == one].mean() for one in np.unique(truth)]))
