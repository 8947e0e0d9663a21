"""The audit of a finished model, with records that it was and was not trained on."""

from collections.abc import Callable, Hashable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.models import blind, signals
from dpaudit.attacks.models.signals import Mask
from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Report
from dpaudit.audit.model import risk, stored
from dpaudit.audit.model.dataset import (
    Dataset,
    as_records,
    features_and_labels,
    group_values,
    listed,
)
from dpaudit.audit.model.finished.observation import Observation, report_on
from dpaudit.audit.model.finished.sides import (
    id_columns,
    joined,
    joined_groups,
    rows_within_sides,
    without_overlap,
)
from dpaudit.audit.model.shadows import checked_pairs, train_shadows
from dpaudit.audit.model.task import Fit, LearningTask, no_better_than_guessing, refuse_nan
from dpaudit.audit.model.trainer import Trainer, check_worker
from dpaudit.audit.runtime.clock import stoppable, timed
from dpaudit.audit.runtime.exits import exits_refused
from dpaudit.audit.runtime.runner import open_runner
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.runtime.targets import bind, failure

# Shadows train on half of all the records given, which should be about as many as the members.
_COMPARABLE_SIZES = 1.5
_ROWS_TRIED = 200


@timed("model")
@exits_refused()
def audit_finished_model(
    target: Any,
    members: Any,
    non_members: Any,
    claim: Claim | None = None,
    *,
    label: str | None = None,
    group: Any = None,
    train: Callable[..., Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    shadows: int = 32,
    reference: Any = None,
    cache: str | Path | None = None,
    risk_table: str | Path | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    time_limit: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Measure what one model leaks about its members. This design can refute no claim.

    Args:
        target: A torch module, or anything with `predict_proba` or `predict`. For text, the name
            or folder of a causal language model from Hugging Face, or a pair (model, tokenizer).
        members: A DataFrame with the column `label`, a pair `(x, y)`, or a list of texts.
        non_members: The same, for records that the model never saw.
        claim: Its curve is drawn beside the attacks. A leak beyond it is inconclusive.
        label: The DataFrames' column that the model predicts.
        group: A column, or a pair of arrays, by which to report leakage and accuracy.
        train: `train(x, y)`, much as the model was trained. Its shadows allow LiRA and RMIA.
        arguments: Further keyword arguments of `train`.
        shadows: How many models `train` trains.
        reference: A language model that never saw the members, such as the one that was fine-tuned.
        cache: A folder in which to keep the shadow models' outputs.
        risk_table: A CSV file to which each member's risk is written.
        time_limit: Seconds after which to report, with the shadow models that are ready.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    risk.check_writable(risk_table)
    if arguments and train is None:
        raise InputError("The arguments are for a training function. Give one with --train.")
    if isinstance(target, str | Path | tuple):
        from dpaudit.audit.model.finished.texts import observe_texts

        if train is not None:
            raise InputError("A language model is compared with --reference, and takes no --train.")
        with stoppable():
            sides = members, non_members
            seen = observe_texts(target, reference, sides, group, judge.seed, progress)
        return report_on(seen, judge, risk_table, provenance.record())
    if reference is not None:
        raise InputError("--reference is for language models. For shadow models, give --train.")

    pairs = checked_pairs(shadows)
    with preserved_random_state(), stoppable():
        reseed(target, np.random.SeedSequence(judge.seed))  # A model may answer at random.
        seen, records, task = _observe(target, members, non_members, label, group, judge.seed)
    if train is not None:
        trainer = Trainer(bind(train, arguments), records, judge.seed)
        with open_runner(
            trainer, workers=workers, scheduler=scheduler, check=check_worker
        ) as runner:
            seen.shadows = train_shadows(runner, trainer, task, pairs, cache, progress)
        seen.notes += runner.notes
        if seen.shadows is None and claim is not None:
            judge.cannot_clear("The audit was stopped before the shadow models could attack.")
    if (found := seen.shadows) is not None:
        # The target's probabilities of 0 and 1 must be read as the shadows' were.
        limit = max(float(np.abs(found.pairs.margins[0]).max()), signals.LEAST_LIMIT)
        margins = np.nan_to_num(seen.scores["loss"], posinf=limit, neginf=-limit)
        seen.scores = {**seen.scores, **found.pairs.reference.scores(margins)}
        if not 1 / _COMPARABLE_SIZES < 2 * seen.member.mean() < _COMPARABLE_SIZES:
            seen.warnings.append(
                f"Shadow models trained on {len(records) // 2:,} rows, and the model has "
                f"{seen.member.sum():,} members here. The attacks are stronger where these agree."
            )
    made_of = provenance.record(target=train, shadows=shadows)
    return report_on(seen, judge, risk_table, made_of)


def _observe(
    model: Any, members: Any, non_members: Any, label: str | None, group: Any, seed: int
) -> tuple[Observation, Dataset, LearningTask]:
    arrays = stored.arrays_in(model)
    data, member = _joined(members, non_members, label)
    features, labels = features_and_labels(data, label)
    group = group_values(joined_groups(group), data if label else features, len(member))
    is_table = isinstance(features, pd.DataFrame)
    ids = id_columns(features, member) if is_table else []
    # A pipeline that was fitted on a table does its own encoding.
    names = list(getattr(model, "feature_names_in_", ()))
    own_encoding = is_table and bool(names) and set(names) <= set(features.columns)
    unused = (
        [name for name in features if name not in names]
        if own_encoding
        else _unused_ids(model, features, labels, ids)
    )
    records = as_records(
        (features.drop(columns=unused) if unused else features, labels), None, group
    )
    rows, member = rows_within_sides(member)[records.positions], member[records.positions]
    if member.all() or not member.any():
        raise InputError("One side has no labelled row. Give labelled members and non-members.")

    warnings = [] if own_encoding else list(records.warnings)
    numbers = np.column_stack([records.x.reshape(len(records), -1), records.y])
    identity = pd.DataFrame(numbers)
    if is_table:
        naming = features.drop(columns=[name for name in unused if name not in ids])
        identity = naming.iloc[records.positions].assign(_label=records.y)
    kept = without_overlap(identity, member, warnings, ids)
    records, rows, member = records.take(kept), rows[kept], member[kept]

    inputs = features.iloc[records.positions][names] if own_encoding else records.x
    task, fit = _ask(model, inputs, records, member)
    refuse_nan(fit.margin, rows)
    warnings += no_better_than_guessing(task, records.y[member], fit.utility[member])
    classification = task.classes is not None
    seen = Observation(
        member,
        rows,
        {"loss": fit.margin, **({"confidence": fit.confidence} if classification else {})},
        fit.utility,
        records.partitions(classification),
        measure=task.measure,
        blind=blind.on_features(numbers[kept], member, np.random.default_rng(seed)),
        notes=[] if own_encoding else list(records.notes),
        warnings=warnings,
    )
    if unused and not own_encoding:
        seen.notes.append(f"Left out as ids, which the model does not take: {listed(unused)}.")
    found = stored.matches(model, arrays, inputs)
    seen.holding = stored.holding(found, records.x, member)
    if seen.holding:
        seen.scores = {**seen.scores, stored.ATTACK: seen.holding.scores}
    return seen, records, task


def _unused_ids(
    model: Any, features: Any, labels: pd.Series, ids: list[Hashable]
) -> list[Hashable]:
    """None if the model takes every column, or else those without which it fits members best."""

    def fit_without(names: list[Hashable]) -> float:
        try:
            records = as_records((features.drop(columns=names), labels), None)
            task = LearningTask.of(model, records.x, records.y, records.label_names)
            answers = task.predict(model, records.x[:_ROWS_TRIED], records.y)
            return float(np.tanh(task.fit(answers, records.y[:_ROWS_TRIED]).margin).mean())
        except Exception:  # If no choice works, the audit itself reports the error.
            return -np.inf

    if not ids or fit_without([]) > -np.inf:
        return []
    choices = (list(some) for size in range(len(ids)) for some in combinations(ids, size + 1))
    return max([[], *choices], key=fit_without)


def _joined(members: Any, non_members: Any, label: str | None) -> tuple[Any, Mask]:
    if isinstance(members, pd.DataFrame) and isinstance(non_members, pd.DataFrame):
        return joined(members, non_members)
    ours, theirs = (features_and_labels(side, label) for side in (members, non_members))
    x, member = joined(ours[0], theirs[0])
    return (x, pd.concat([ours[1], theirs[1]], ignore_index=True)), member


def _ask(model: Any, inputs: Any, records: Dataset, member: Mask) -> tuple[LearningTask, Fit]:
    try:
        task = LearningTask.of(model, inputs, records.y, records.label_names)
        return task, task.fit(task.predict(model, inputs, records.y[member]), records.y)
    except AuditError:
        raise
    except Exception as error:
        raise TargetError(
            f"The model failed on features of shape {inputs.shape} with {failure(error)}\n"
            "Give the features as it was trained on them; --column chooses and orders them."
        ) from error
