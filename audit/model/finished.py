"""The audit of a finished model, with records that it was and was not trained on."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks import blind, signals
from dpaudit.attacks.membership import Mask
from dpaudit.audit import provenance
from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import AuditError, InputError, TargetError
from dpaudit.audit.execution import open_pool
from dpaudit.audit.judge import Judge
from dpaudit.audit.model import observed, risk
from dpaudit.audit.model.observed import Observation
from dpaudit.audit.model.querying import Fit, Task, no_better_than_guessing
from dpaudit.audit.model.records import Records, as_records, features_and_labels, joined_groups
from dpaudit.audit.model.shadows import checked_pairs, open_cache, train_shadows
from dpaudit.audit.model.trainer import Trainer, refuse_nan, rehearse, trial
from dpaudit.audit.progress import Progress, silent
from dpaudit.audit.report import Report
from dpaudit.audit.targets import bind, failure

# Shadows train on half of all the records given, which should be about as many as the members.
_COMPARABLE_SIZES = 1.5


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
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Measure what one model leaks about its members. This design gives no verdict on a claim.

    Args:
        target: A torch module, or anything with `predict_proba` or `predict`. For text, the name
            or folder of a causal language model from Hugging Face, or a pair (model, tokenizer).
        members: A DataFrame with the column `label`, a pair `(x, y)`, or a list of texts.
        non_members: The same, for records that the model never saw.
        claim: Its curve is drawn beside the attacks.
        label: The DataFrames' column that the model predicts.
        group: A column, or a pair of arrays, by which to report leakage and accuracy.
        train: `train(x, y)`, much as the model was trained. Its shadows allow LiRA and RMIA.
        arguments: Further keyword arguments of `train`.
        shadows: How many models `train` trains.
        reference: A language model that never saw the members, such as the one that was fine-tuned.
        cache: A folder in which to keep the shadow models' outputs.
        risk_table: A CSV file to which each member's risk is written.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    risk.check_writable(risk_table)
    if arguments and train is None:
        raise InputError("The arguments are for a training function. Give one with --train.")
    if isinstance(target, str | Path | tuple):
        from dpaudit.audit.model.language import observe_texts

        if train is not None:
            raise InputError("A language model is compared with --reference, and takes no --train.")
        seen = observe_texts(target, reference, members, non_members, group, judge.seed, progress)
        return observed.report_on(
            seen, judge, risk_table, provenance.record(data=[list(members), list(non_members)])
        )
    if reference is not None:
        raise InputError("--reference is for language models. For shadow models, give --train.")

    pairs = checked_pairs(shadows)
    seen, records, task = _observe(target, members, non_members, label, group, judge.seed)
    if train is not None:
        trainer = Trainer(bind(train, arguments), records, judge.seed)
        with open_pool(trainer, workers=workers, scheduler=scheduler, rehearse=rehearse) as pool:
            store = open_cache(cache, trainer, trial(trainer, 0))
            found = train_shadows(pool, trainer, task, pairs, store, progress)
        # The target's probabilities of 0 and 1 must be read as the shadows' were.
        limit = max(float(np.abs(found.pairs.margins[0]).max()), signals.LEAST_LIMIT)
        margins = np.nan_to_num(seen.scores["loss"], posinf=limit, neginf=-limit)
        seen.scores = {**seen.scores, **found.pairs.reference.scores(margins)}
        seen.shadows = found
        seen.notes += [*found.notes, *pool.notes]
        seen.warnings += found.warnings
        if not 1 / _COMPARABLE_SIZES < 2 * seen.member.mean() < _COMPARABLE_SIZES:
            seen.warnings.append(
                f"Shadow models trained on {len(records) // 2:,} rows, and the model has "
                f"{seen.member.sum():,} members here. The attacks are stronger where these agree."
            )
    made_of = provenance.record(target=train, data=[records.x, records.y], shadows=shadows)
    return observed.report_on(seen, judge, risk_table, made_of)


def _observe(
    model: Any, members: Any, non_members: Any, label: str | None, group: Any, seed: int
) -> tuple[Observation, Records, Task]:
    data, member = _joined(members, non_members, label)
    if group is not None and not isinstance(group, str):
        group = joined_groups(group)
    records = as_records(data, label, group)
    rows, member = observed.rows_within_sides(member)[records.positions], member[records.positions]
    if member.all() or not member.any():
        raise InputError("One side has no labelled row. Give labelled members and non-members.")

    warnings = list(records.warnings)
    features = features_and_labels(data, label)[0]
    numbers = np.column_stack([records.x.reshape(len(records), -1), records.y])
    whole = features.iloc[records.positions] if isinstance(features, pd.DataFrame) else None
    identity = pd.DataFrame(numbers) if whole is None else whole.assign(_label=records.y)
    kept = observed.without_overlap(identity, member, warnings)
    records, rows, member = records.take(kept), rows[kept], member[kept]

    # A pipeline that was fitted on a table does its own encoding.
    names = getattr(model, "feature_names_in_", None)
    own_encoding = names is not None and whole is not None and set(names) <= set(whole.columns)
    inputs = features.iloc[records.positions][list(names)] if own_encoding else records.x  # type: ignore[arg-type]
    task, fit = _ask(model, inputs, records, member)
    refuse_nan(fit.margin, rows)
    warnings += no_better_than_guessing(task, records.y[member], fit.utility[member])
    classification = task.classes is not None
    seen = Observation(
        member,
        rows,
        {"loss": fit.margin, **({"confidence": fit.confidence} if classification else {})},
        fit.utility,
        records.partitions(classification=classification),
        measure=task.measure,
        blind=blind.on_features(numbers[kept], member, np.random.default_rng(seed)),
        notes=[] if own_encoding else list(records.notes),
        warnings=[w for w in warnings if not (own_encoding and w in records.warnings)],
    )
    return seen, records, task


def _joined(members: Any, non_members: Any, label: str | None) -> tuple[Any, Mask]:
    if isinstance(members, pd.DataFrame) and isinstance(non_members, pd.DataFrame):
        return observed.joined(members, non_members)
    ours, theirs = (features_and_labels(side, label) for side in (members, non_members))
    x, member = observed.joined(ours[0], theirs[0])
    return (x, pd.concat([ours[1], theirs[1]], ignore_index=True)), member


def _ask(model: Any, inputs: Any, records: Records, member: Mask) -> tuple[Task, Fit]:
    try:
        task = Task.of(model, inputs, records.y, records.label_names)
        return task, task.fit(task.predict(model, inputs, records.y[member]), records.y)
    except AuditError:
        raise
    except Exception as error:
        raise TargetError(
            f"The model failed on features of shape {inputs.shape} with {failure(error)}\n"
            "Give the features as it was trained on them; --column chooses and orders them."
        ) from error
