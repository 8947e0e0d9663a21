"""The audit of a training function."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.evidence import Design
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.budget import Budget, check_runs
from dpaudit.audit.model import diagnosis, risk
from dpaudit.audit.model.dataset import Dataset, as_records
from dpaudit.audit.model.games import DESIGNERS
from dpaudit.audit.model.games.planting import Bounds, Planter
from dpaudit.audit.model.language.records import takes_texts
from dpaudit.audit.model.repeated_noise import is_refuted_by_its_seed
from dpaudit.audit.model.shadows import Shadows, checked_pairs, train_shadows
from dpaudit.audit.model.task import no_better_than_guessing
from dpaudit.audit.model.tracing import Traced, trace
from dpaudit.audit.model.trainer import Trainer, check_worker, trial, try_seeds
from dpaudit.audit.model.verdict import USUAL_RUNS, CanaryTest
from dpaudit.audit.runtime.clock import Stopped, stoppable, timed
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target, bind

# By chance, so many rows are all held as members about once in 1,000 times.
_TELLING_COPIES = 10
_STOPPED = "The audit was stopped before it had tried all that a pass needs. Give it more time."


class _Tested(NamedTuple):
    section: Section = Section()
    refuted: bool = False
    untested: tuple[str, ...] = ()


def _try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    if takes_texts(target, given["data"], given["label"]):
        from dpaudit.audit.model.language.audit import try_text_seeds  # It loads torch.

        return try_text_seeds(target, given)
    return try_seeds(target, given)


@timed("model")
@with_fixed_seeds_judged(_try_seeds)
def audit_model(
    target: Target,
    data: Any,
    claim: Claim | None = None,
    *,
    label: str | None = None,
    group: Any = None,
    arguments: Mapping[str, Any] | None = None,
    shadows: int = 32,
    runs: int | None = None,
    design: str | None = None,
    bounds: tuple[float, float] | None = None,
    attacks: Sequence[Callable[[Any], float]] = (),
    black_box: bool = False,
    keep_seeds: bool = False,
    cache: str | Path | None = None,
    risk_table: str | Path | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Test the claim of a training function, and measure what it leaks about real records.

    Args:
        target: `train(x, y)` on NumPy arrays. It returns a torch module, or anything with
            `predict_proba` or `predict`. With a parameter `rng` it gets a NumPy generator. Or
            `train(texts)`, which returns a Hugging Face `(model, tokenizer)`.
        data: A DataFrame, or a pair `(x, y)`; or texts, as a list or a column of a DataFrame.
        claim: Without one, the report has risk figures and no verdict.
        label: The DataFrame's column to predict.
        group: A column, or one value per row, by which to report leakage and accuracy.
        arguments: Further keyword arguments of the target.
        shadows: How many models to train on random halves, for the risk figures.
        runs: How many models to train for the verdict. By default the canaries take about 120:
            fewer once the claim is refuted, and up to 384 where it takes that to decide.
        design: `one-run` judges a single run with many canaries, and `independent` many runs with
            one. By default the search chooses, and may pool many runs of many canaries.
        bounds: The range of feature values that the claim covers. Without it, any finite value.
        attacks: Functions `score(model) -> float`, which compete with the built-in attacks.
        black_box: Use the models alone, and trace no noise.
        keep_seeds: Audit only the target as it is written, and not also with secret seeds.
        secret_seed: The seeds that the target fixes will be kept secret, so judge its algorithm.
        cache: A folder in which to keep the shadow models' outputs.
        risk_table: A CSV file to which each row's risk is written.
        time_limit: Seconds after which to report what the runs so far support.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    if takes_texts(bind(target, arguments), data, label):
        from dpaudit.audit.model.language.audit import audit_language_model

        return audit_language_model(target, data, judge, runs, design, workers, scheduler, progress)
    records, pairs = as_records(data, label, group), checked_pairs(shadows)
    check_runs(runs, fewest=1)
    chosen = _checked_design(claim, design, bounds, records, attacks)
    risk.check_writable(risk_table)
    trainer = Trainer(bind(target, arguments), records, judge.seed, tuple(attacks))
    budget = Budget(judge, runs or USUAL_RUNS, capped=runs is not None, progress=progress)
    found, tested = None, _Tested()
    with open_runner(trainer, workers=workers, scheduler=scheduler, check=check_worker) as runner:
        progress("Training on the whole table", 0, None)
        first = trial(trainer, 0, looks_inside=True)
        if claim is not None:
            planter = Planter.of(trainer, first, claim.neighbours == "replace", bounds)
            tested = _test(runner, planter, budget, chosen, black_box)
        parts, refuted = Section({"canaries": [], "shadows": None}) + tested.section, tested.refuted
        try:
            found = train_shadows(runner, trainer, first.task, pairs, cache, progress, first)
        except TargetError as error:
            if not refuted:
                raise
            print_private(str(error))
            parts += Section(warnings=("The shadow models failed, so there are no risk figures.",))

    auc, unseen = None, [*tested.untested, *_untested(claim, bounds)]
    if found is not None:
        figures = risk.of_shadows(found, records, first.task, judge, risk_table)
        auc, parts = figures.auc, parts + figures.section + found.section
        for doubt in () if refuted or not claim else _doubts(found, figures, first.stored_in):
            judge.cannot_clear(doubt)
    else:
        unseen.append("The risk to real records, for which too few shadow models were trained.")
        if not refuted and (first.stored_in or not claim):
            judge.cannot_clear(_STOPPED)
    guessing = no_better_than_guessing(first.task, records.y, first.fit.utility)
    return judge.report(
        "model",
        runs=budget.spent + (found.trained if found else 0),
        auc=auc,
        warnings=[*records.warnings, *parts.warnings, *guessing],
        notes=[*parts.notes, *records.notes, *runner.notes],
        untested=unseen,
        details={**parts.details, "public": records.public(first.task.classes is not None)},
        grids=parts.grids,
        plots=parts.plots,
        provenance=provenance.record(
            target=trainer.train,
            shadows=shadows,
            runs=runs,
            design=design,
            bounds=bounds,
            keep_seeds=keep_seeds,
            black_box=black_box,
        ),
    )


def _test(
    runner: Runner[Trainer],
    planter: Planter,
    budget: Budget,
    design: Design | None,
    black_box: bool,
) -> _Tested:
    """Trace the noise, and then play the games."""
    if not planter.noiseless and is_refuted_by_its_seed(planter.trainer, budget.judge):
        return _Tested(refuted=True)
    traced = Traced() if black_box or planter.noiseless else trace(planter, budget)
    if traced.refutes and not budget.capped:
        return _Tested(traced.section, refuted=True)
    test = CanaryTest(runner, planter.trainer, budget.part(), design, cleared=traced.clears)
    try:
        # The trials have shown the target's warnings once.
        with stoppable(), warnings.catch_warnings(action="ignore"):
            games = [game for designer in DESIGNERS for game in designer(planter)]
        test.run(games)
    except Stopped:
        if not (traced.refutes or test.refuted):
            budget.judge.cannot_clear(_STOPPED)
    refuted = traced.refutes or test.refuted
    section = traced.section + diagnosis.conclude(test, planter, refuted)
    return _Tested(section, refuted, (*diagnosis.untested(test),))


def _doubts(shadows: Shadows, figures: risk.RiskFigures, stored_in: str | None) -> Iterator[str]:
    """Leaks that the shadows show, and the canaries did not."""
    members, others = (int(np.count_nonzero(side)) for side in shadows.held_by_membership)
    if members >= _TELLING_COPIES and not others:
        yield (
            f"The model keeps training rows in {stored_in}, but these runs saw too few of "
            "them to refute the claim. Return a model that keeps none."
        )
    if figures.beats_claim:
        yield (
            "Models that trained on half of the rows leak more than the claim allows, but no "
            "canary showed that of the whole table. Give more --runs, or make the guarantee hold "
            "at any size of table."
        )


def _checked_design(
    claim: Claim | None, design: str | None, bounds: Bounds, records: Dataset, attacks: Any
) -> Design | None:
    """Refuse settings under which canaries would not test the claim as it is meant."""
    if not isinstance(attacks, Sequence) or not all(map(callable, attacks)):
        raise InputError("attacks must be a list of functions score(model) -> float.")
    if attacks and (claim is None or design == Design.ONE_RUN):
        raise InputError(
            "Your attacks compete in independent runs with one canary. Give a claim, such as "
            "--epsilon 1, and no --design one-run."
        )
    if design not in (None, Design.ONE_RUN, Design.INDEPENDENT):
        raise InputError(f"Unknown design {design!r}. Choose one-run or independent.")
    if claim is not None and claim.neighbours not in ("add-remove", "replace"):
        raise InputError(
            f"A model trains on records, so {claim.neighbours} neighbours do not apply. "
            "Use add-remove or replace."
        )
    if bounds is not None:
        if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise InputError(f"The bounds are {bounds!r}. Give two finite numbers, lower first.")
        if outside := int(np.sum((records.x < bounds[0]) | (records.x > bounds[1]))):
            raise InputError(
                f"{outside:,} feature values lie outside the bounds. Give bounds that hold for "
                "every feature, or scale the data."
            )
    return None if design is None else Design(design)


def _untested(claim: Claim | None, bounds: Bounds) -> Iterator[str]:
    yield "What training saves or logs beside the model that it returns."
    if claim is None:
        yield "The worst case. Give --epsilon to plant canaries and test a claim."
        return
    yield "Faults that a final model hides. `dpaudit training` tests each step."
    yield "Records with missing values or a new class, floating-point attacks and timing."
    if bounds is not None:
        yield "Feature values outside the bounds."
    if claim.unit is not None:
        yield "People with several rows: each canary was a person with one."
