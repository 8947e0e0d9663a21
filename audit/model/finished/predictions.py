"""The audit of a model of which only the predictions are at hand."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models import blind, signals
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Report
from dpaudit.audit.model import dataset, risk
from dpaudit.audit.model.finished.observation import Observation, report_on
from dpaudit.audit.model.finished.sides import (
    id_columns,
    joined,
    joined_groups,
    rows_within_sides,
    without_overlap,
)
from dpaudit.audit.model.task import LearningTask, no_better_than_guessing
from dpaudit.audit.runtime.clock import stoppable, timed

OUTPUTS = ("probabilities", "logits", "values", "losses")


@timed("model")
def audit_predictions(
    members: Any,
    non_members: Any,
    claim: Claim | None = None,
    *,
    label: str | None = None,
    group: Any = None,
    outputs: str | None = None,
    risk_table: str | Path | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    time_limit: float | None = None,
) -> Report:
    """Measure what a model's predictions leak about its members. This can refute no claim.

    Args:
        members: A DataFrame or array with a column per class, or one column. Labels are optional,
            also row by row: the column `label`, or the second of a pair `(predictions, y)`.
        non_members: The same, for records that the model never saw.
        claim: Its curve is drawn beside the attacks. A leak beyond it is inconclusive.
        label: The DataFrames' column of true labels.
        group: A column, or a pair of arrays, by which to report leakage and accuracy.
        outputs: `probabilities`, `logits` (or log-probabilities), `values` of a regression, or
            `losses`. By default the numbers show which.
        risk_table: A CSV file to which each member's risk is written.
        time_limit: Seconds after which to give up.
    """
    judge = Judge(claim, confidence=confidence, seed=0 if seed is None else seed)
    if outputs is not None and outputs not in OUTPUTS:
        raise InputError(f"Unknown outputs {outputs!r}. Choose from: {', '.join(OUTPUTS)}.")
    risk.check_writable(risk_table)
    with stoppable():
        seen = _observe(*_joined(members, non_members, label), group, outputs, judge.seed)
    return report_on(seen, judge, risk_table, provenance.record(outputs=outputs))


def _observe(
    table: pd.DataFrame, labels: Any, member: Mask, group: Any, outputs: str | None, seed: int
) -> Observation:
    named = table if labels is None else pd.concat([table, labels], axis=1)
    groups = dataset.group_values(joined_groups(group), named, len(member))
    rows, warnings = rows_within_sides(member), list[str]()
    table = table.drop(columns=[group] * isinstance(group, str), errors="ignore")
    ids = id_columns(table, member)
    predictions = _prediction_columns(table, ids, member)
    _refuse_gaps(predictions.isna().any(axis=1).to_numpy(), "prediction or loss", member, rows)
    ids = [name for name in ids if name not in predictions]
    identity = table[[*predictions, *ids]].assign(_label=labels)
    kept = without_overlap(identity, member, warnings, ids)
    labels, groups = (None if known is None else known[kept] for known in (labels, groups))

    seen = Observation(member[kept], rows[kept], {}, warnings=warnings)
    if labels is not None and outputs != "values" and _marks_unlabelled(labels, predictions):
        labels = labels.where(labels != -1)
        warnings.append("The label -1 has no prediction, so it was read as no label.")
    _score(seen, predictions[kept], labels, outputs)
    if groups is not None:
        seen.partitions = [*seen.partitions, dataset.partition(groups)]
    if public := [known for known in (labels, groups) if known is not None]:
        codes = np.column_stack([one.factorize(sort=one.dtype != object)[0] for one in public])
        whole = (codes[:, 0] >= 0) | (labels is None)
        seen.blind = blind.on_features(
            codes[whole], seen.member[whole], np.random.default_rng(seed)
        )
    return seen


def _marks_unlabelled(labels: pd.Series, predictions: pd.DataFrame) -> bool:
    """Whether -1 stands beside a full set of classes, as scikit-learn writes "no label"."""
    width = predictions.shape[1]
    is_classifier = width > 1 or signals.are_probabilities(predictions.to_numpy())
    return is_classifier and set(labels.dropna().unique()) == set(range(-1, max(width, 2)))


def _joined(
    members: Any, non_members: Any, label: str | None
) -> tuple[pd.DataFrame, pd.Series | None, Mask]:
    paired = [isinstance(side, tuple) and len(side) == 2 for side in (members, non_members)]
    if paired[0] != paired[1]:
        raise InputError("Only one side has labels. Give them for both, or for neither.")
    both, member = joined(*(side[0] if paired[0] else side for side in (members, non_members)))
    if both.ndim > 2:
        raise InputError(f"The predictions have shape {both.shape}. Give one row per record.")
    table = pd.DataFrame(both)
    if paired[0]:
        sides = [dataset.one_per_row(y, len(x)) for x, y in (members, non_members)]
        return table, pd.concat(sides, ignore_index=True), member
    if label is None:
        return table, None, member
    labels = dataset.column_of(table, label)
    return table.drop(columns=label), labels, member


def _prediction_columns(table: pd.DataFrame, ids: list[Hashable], member: Mask) -> pd.DataFrame:
    """The numeric columns, less the whole numbers that name rows or stand beside fractions."""
    numeric = table.select_dtypes(["number", "bool"]).astype(np.float64)
    whole = [name for name, column in numeric.items() if (column.dropna() % 1 == 0).all()]
    if len(whole) < numeric.shape[1]:
        # A class may have only 0s and 1s, and then the probabilities need it to sum to 1.
        flags = [name for name in whole if numeric[name].dropna().isin([0, 1]).all()]
        rest = numeric.drop(columns=whole)
        needed = _sum_to_one(numeric[[*rest, *flags]]) and not _sum_to_one(rest)
        kept = flags if needed else [name for name in flags if not numeric[name].any()]
        numeric = numeric.drop(columns=[name for name in whole if name not in kept])
    elif whole and not _are_votes(numeric):
        naming = [name for name in whole if name in ids]
        if len(naming) == len(whole):  # Then one of them is the prediction.
            sides = numeric[member], numeric[~member]
            naming = [n for n in naming if all(side[n].is_monotonic_increasing for side in sides)]
        numeric = numeric.drop(columns=naming if len(naming) < len(whole) else [])
    if numeric.shape[1] == 0:
        raise InputError("The tables have no column of numbers. Give probabilities or logits.")
    return numeric


def _sum_to_one(columns: pd.DataFrame) -> bool:
    return bool(np.allclose(columns.dropna().sum(axis=1), 1, atol=0.02))


def _are_votes(columns: pd.DataFrame) -> bool:
    return bool(columns.sum(axis=1).nunique() == 1)


def _refuse_gaps(missing: Mask, what: str, member: Mask, rows: NDArray[np.intp]) -> None:
    if missing.any():
        first = int(missing.argmax())
        raise InputError(
            f"A {what} is missing or NaN in {missing.sum():,} of the rows, first row "
            f"{rows[first]:,} (counting from 0) of the {'' if member[first] else 'non-'}members. "
            "Leaving them out could hide a leak, so fill them in or remove them yourself."
        )


def _score(
    seen: Observation, predictions: pd.DataFrame, labels: pd.Series | None, outputs: str | None
) -> None:
    """An attack that needs labels scores the rows that have one, if both sides have such rows."""
    values, y, names = predictions.to_numpy(), None, None
    known = np.zeros(len(values), dtype=bool) if labels is None else labels.notna().to_numpy()
    if labels is not None and known[seen.member].any() and known[~seen.member].any():
        y, names = dataset.label_numbers(labels.fillna(labels[known].iloc[0]))
    if labels is not None and not known.all():
        seen.warnings.append(
            "Some rows have no label. The loss attack, the classes and the accuracy cover only the "
            "others, if both sides have any, and mislead unless labels are missing by chance."
        )
    kind = _checked_kind(outputs or _likely_kind(predictions, y, names), predictions, y, names)
    seen.notes.append(
        f"The predictions were read as {kind}, from: {dataset.listed([*predictions])}."
    )
    if y is not None and kind != "values" and (kind != "losses" or y.dtype.kind == "i"):
        seen.partitions = [dataset.class_partition(y, names, known)]
    if kind == "losses":
        seen.scores = {"loss": -values[:, 0]}
        return
    if kind != "values":
        weights = signals.log_weights(values, probabilities=kind == "probabilities")
        sure = signals.class_margin(weights, weights.argmax(axis=1))
        _refuse_gaps(np.isnan(sure), "loss", seen.member, seen.positions)
        shares = special.softmax(np.minimum(weights, 1e300), axis=1)
        seen.scores = {"confidence": sure, "entropy": -special.entr(shares).sum(axis=1)}
    if y is None:
        seen.notes.append("With --label, the stronger loss attack and accuracy are reported too.")
        return
    if kind == "values":
        task = LearningTask(None, scale=float(np.std(y[known])) or 1.0)
    else:
        task = LearningTask(np.unique(y), names)
        if (places := _places(predictions, weights, task)) is None:
            seen.warnings.append(
                "All labels are of one class, and no heading says which column is its own, so "
                "the loss was not attacked. Head that column with the class, as in p_cat."
            )
            return
        values = task.by_class(weights, places)
    fit, ours = task.fit(values, y), seen.member & known
    _refuse_gaps(np.isnan(fit.margin) & known, "loss", seen.member, seen.positions)
    seen.scores = {"loss": np.where(known, fit.margin, np.nan), **seen.scores}
    seen.utility, seen.measure = np.where(known, fit.utility, np.nan), task.measure
    seen.warnings += no_better_than_guessing(task, y[ours], fit.utility[ours])


def _likely_kind(predictions: pd.DataFrame, y: NDArray[Any] | None, names: object) -> str:
    if predictions.shape[1] == 1:
        if re.search(r"loss|nll", str(predictions.columns[0]), re.IGNORECASE):
            return "losses"
        if y is not None and names is None and len(np.unique(y)) > 2:
            return "values"
    # A few faulty rows must end in an error, and not turn the others into logits.
    values = predictions.to_numpy()
    whole = (values >= 0).all(axis=1) & np.isclose(values.sum(axis=1), 1, atol=0.02)
    mostly = values.shape[1] > 1 and whole.mean() > 0.9
    return "probabilities" if mostly or signals.are_probabilities(values) else "logits"


def _checked_kind(
    kind: str, predictions: pd.DataFrame, y: NDArray[Any] | None, names: object
) -> str:
    values = predictions.to_numpy()
    if kind == "probabilities" and not signals.are_probabilities(values):
        raise InputError(
            "The predictions are no probabilities, since some lie outside [0, 1]. If they are "
            "logits or log-probabilities, give --outputs logits."
        )
    if kind in ("losses", "values") and values.shape[1] != 1:
        raise InputError(
            f"{kind.capitalize()} are one column, but there are {values.shape[1]}. "
            "Choose it with --column."
        )
    if kind == "values" and (y is None or names is not None):
        raise InputError("A regression's values need the true numbers. Name them with --label.")
    shares = [name for name, column in predictions.items() if column.between(0, 1).all()]
    if 0 < len(shares) < values.shape[1] and np.allclose(predictions[shares].sum(axis=1), 1, 0.02):
        raise InputError(
            f"The columns {dataset.listed(shares)} are probabilities, and the others are not. "
            "Choose the predictions with --column."
        )
    return kind


def _places(
    predictions: pd.DataFrame, weights: Floats, task: LearningTask
) -> NDArray[np.intp] | None:
    """Each column's class: by a heading such as `p_cat`, by sorted order, or by its number.

    None for a lone class that none of these places.
    """
    assert task.classes is not None
    width, count = weights.shape[1], len(task.classes)
    spelt = [task.names[label] if task.names else str(label) for label in task.classes.tolist()]
    longest_first = sorted(range(count), key=lambda n: -len(spelt[n]))
    named = [
        next((n for n in longest_first if _is_heading_of(str(heading), spelt[n])), count)
        for heading in predictions.columns
    ]
    if sorted(n for n in named if n < count) == list(range(count)):
        return np.array(named if len(named) == width else [count, 0])
    if len(named) == 1 and count == 2 and task.names and named[0] < count:
        return np.array([1 - named[0], named[0]])
    if width == count:
        return np.arange(width)
    if (
        not task.names
        and task.classes.dtype.kind == "i"
        and 0 <= task.classes[0] <= task.classes[-1] < width
    ):
        return np.array([spelt.index(str(n)) if str(n) in spelt else count for n in range(width)])
    if count == 1:
        return None
    raise InputError(
        f"There are {predictions.shape[1]} columns of predictions for {count:,} classes: "
        f"{dataset.listed([repr(name) for name in spelt])}. Check their spelling, or choose one "
        "column per class with --column, and head each with its class, as in p_cat."
    )


def _is_heading_of(heading: str, label: str) -> bool:
    boundary = r"(?<![\d.-])" if label[-1:].isdigit() else r"(?<![^\W_])"
    return bool(re.search(rf"{boundary}{re.escape(label)}[\])]?$", heading, re.IGNORECASE))
