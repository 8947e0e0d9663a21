"""Train on synthetic and test on real, the reverse, and the real-on-real reference."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from dpaudit.attacks import roc
from dpaudit.attacks.synthetic.coding import FEW_VALUES, MOST_CELLS, Coded
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.audit.synthetic.comparison import Comparison
from dpaudit.audit.synthetic.fidelity import categorical

Model = Callable[[Coded], Floats]

_MOST_ROWS = 20_000
_MOST_CLASSES = 8
_SMALL_GROUP = 0.05
_TREES = {"max_iter": 30, "learning_rate": 0.2, "max_leaf_nodes": 15, "early_stopping": False}


def prediction(
    tables: Comparison, label: Hashable | None, rng: np.random.Generator
) -> dict[str, Any] | None:
    """Each model's scores, or None where there is nothing to predict."""
    at = _label_place(tables, label)
    if at is None or len(tables.names) < 2:
        return None
    kind = _Classes if tables.coding.discrete[at] else _Numbers
    task = kind(tables, at, int(rng.integers(2**31)))
    real, holdout, synthetic = (
        table.take(np.flatnonzero(task.usable(table))[:_MOST_ROWS])
        for table in (tables.real, tables.holdout, tables.synthetic)
    )
    if not len(real) or not len(holdout):
        return None
    with threadpool_limits(1):
        on_real = task.train(real)
        return {
            "label": tables.names[at],
            "real_on_real": task.test(on_real, holdout),
            "train_synthetic_test_real": (
                task.test(task.train(synthetic), holdout) if len(synthetic) else {}
            ),
            "train_real_test_synthetic": task.test(on_real, synthetic) if len(synthetic) else {},
            "guessing": task.test(task.guess(real), holdout),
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


def _balanced(right: NDArray[np.bool_], truth: NDArray[np.intp]) -> float:
    """Each class counts alike, since the plain accuracy of a poor model is a real class's share."""
    return float(np.mean([right[truth == one].mean() for one in np.unique(truth)]))


class _Task:
    def __init__(self, tables: Comparison, label: int, seed: int) -> None:
        self.tables, self.label = tables, label
        self.others = np.arange(len(tables.names)) != label
        self.unordered = np.array([not column.ordered for column in tables.coding.columns])
        self.settings = _TREES | {
            "categorical_features": self.unordered[self.others],
            "random_state": seed,
        }

    def inputs(self, table: Coded) -> Floats:
        return np.asarray(
            np.where(self.unordered[:, None], table.cells, table.positions)[self.others].T
        )


class _Numbers(_Task):
    def usable(self, table: Coded) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(table.values[self.label]))

    def train(self, table: Coded) -> Model:
        trees = HistGradientBoostingRegressor(**self.settings)
        trees.fit(self.inputs(table), table.values[self.label])
        return lambda rows: np.asarray(trees.predict(self.inputs(rows)))

    def guess(self, table: Coded) -> Model:
        return lambda rows: np.full(len(rows), table.values[self.label].mean())

    def test(self, model: Model, table: Coded) -> dict[str, float | None]:
        truth = table.values[self.label]
        error, variance = np.mean((model(table) - truth) ** 2), truth.var()
        return {"r2": float(1 - error / variance) if variance else None}


class _Classes(_Task):
    """The commonest classes, and one more for all the rest."""

    def usable(self, table: Coded) -> NDArray[np.bool_]:
        return np.ones(len(table), dtype=bool)

    def classes(self, table: Coded) -> NDArray[np.intp]:
        counts = np.bincount(self.tables.real.cells[self.label], minlength=MOST_CELLS)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        return np.asarray(np.minimum(ranks, _MOST_CLASSES)[table.cells[self.label]])

    def train(self, table: Coded) -> Model:
        if len(np.unique(classes := self.classes(table))) < 2:
            return self.guess(table)
        trees = HistGradientBoostingClassifier(**self.settings).fit(self.inputs(table), classes)
        spread = np.eye(_MOST_CLASSES + 1)[trees.classes_]
        return lambda rows: np.asarray(trees.predict_proba(self.inputs(rows)) @ spread)

    def guess(self, table: Coded) -> Model:
        shares = np.bincount(self.classes(table), minlength=_MOST_CLASSES + 1) / len(table)
        return lambda rows: np.tile(shares, (len(rows), 1))

    def test(self, model: Model, table: Coded) -> dict[str, float | None]:
        truth, chances = self.classes(table), model(table)
        right, small = chances.argmax(axis=1) == truth, self._in_small_group(table)
        aucs = [
            roc.auc(np.sort(chances[truth == one, one]), np.sort(chances[truth != one, one]))
            for one in np.unique(truth)
            if (truth != one).any()
        ]
        return {
            "accuracy": _balanced(right, truth),
            "auc": float(np.mean(aucs)) if aucs else None,
            "accuracy_in_small_groups": _balanced(right[small], truth[small])
            if small.any()
            else None,
        }

    def _in_small_group(self, table: Coded) -> NDArray[np.bool_]:
        """Whether a row has a category that under 5% of the real rows have."""
        small, real = np.zeros(len(table), dtype=bool), self.tables.real
        for at in set(categorical(self.tables)) - {self.label}:
            shares = np.bincount(real.cells[at], minlength=MOST_CELLS) / len(real)
            small |= shares[table.cells[at]] < _SMALL_GROUP
        return small
