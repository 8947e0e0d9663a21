"""The audit of a training function."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Design
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Report
from dpaudit.audit.model import explain, risk
from dpaudit.audit.model.contest import Contest
from dpaudit.audit.model.games import Game, Kind
from dpaudit.audit.model.picking import pick_out
from dpaudit.audit.model.planting import Bounds, design_games
from dpaudit.audit.model.querying import no_better_than_guessing
from dpaudit.audit.model.records import Records, as_records
from dpaudit.audit.model.seeds import try_seeds
from dpaudit.audit.model.shadows import Shadows, checked_pairs, open_cache, train_shadows
from dpaudit.audit.model.trainer import Trainer, rehearse, trial
from dpaudit.audit.runtime.runner import open_runner
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target, bind

_RUNS, _OVERTIME = 96, 288
# By chance, so many rows are all held as members about once in 1,000 times.
_TELLING_COPIES = 10
_BEATEN_BY_SHADOWS = (
    "Models that trained on half of the rows leak more than the claim allows, but no canary showed "
    "that of the whole table. Give more --runs, or make the guarantee hold at any size of table."
)


@with_fixed_seeds_judged(try_seeds)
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
    keep_seeds: bool = False,
    cache: str | Path | None = None,
    risk_table: str | Path | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Measure what a training function leaks about real records, and test its claim with canaries.

    Args:
        target: `train(x, y)` on NumPy arrays. It returns a torch module, or anything with
            `predict_proba` or `predict`. With a parameter `rng` it gets a NumPy generator.
        data: A DataFrame, or a pair `(x, y)`.
        claim: Without one, the report has risk figures and no verdict.
        label: The DataFrame's column to predict.
        group: A column, or one value per row, by which to report leakage and accuracy.
        arguments: Further keyword arguments of the target.
        shadows: How many models to train on random halves, for the risk figures.
        runs: The most models to train with canaries, search included. By default 96, and up
            to 384 where the claim needs them or a network seems to lack noise.
        design: `one-run` judges a single run with many canaries, and `independent` many runs with
            one. By default the search chooses, and may pool many runs of many canaries.
        bounds: The range of feature values that the claim covers. Without it, any finite value.
        keep_seeds: Audit only the target as it is written, and not also with secret seeds.
        secret_seed: The seeds that the target fixes will be kept secret, so judge its algorithm.
        cache: A folder in which to keep the shadow models' outputs.
        risk_table: A CSV file to which each row's risk is written.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    records = as_records(data, label, group)
    pairs, chosen = checked_pairs(shadows), _checked_design(claim, runs, design, bounds, records)
    risk.check_writable(risk_table)
    trainer = Trainer(bind(target, arguments), records, judge.seed)
    contest = None
    with open_runner(trainer, workers=workers, scheduler=scheduler, check=rehearse) as pool:
        progress("Training on the whole table", 0, None)
        first = trial(trainer, 0, looks_inside=True)
        task, store = first.task, open_cache(cache, trainer, first)
        found = train_shadows(
            pool, trainer, task, pairs, store, progress, stored_in=first.stored_in
        )
        if claim is not None:
            second = trial(trainer, 1)
            same = first.behaviour == second.behaviour
            habits = explain.Habits(same)
            overtime = _OVERTIME if runs is None and chosen is not Design.ONE_RUN else 0
            contest = Contest(pool, trainer, judge, progress, runs or _RUNS, chosen, overtime)
            replace_one = claim.neighbours == "replace"
            games = design_games(
                trainer, first, noiseless=same, replace_one=replace_one, bounds=bounds
            )
            _hold(contest, games, found)
            explain.accuse(contest, habits, bounds)
            for doubt in explain.doubts(contest, habits):
                judge.cannot_clear(doubt)

    classification = task.classes is not None
    figures = risk.describe(
        *risk.attack_shadows(found, classification=classification),
        records.partitions(classification=classification),
        measure=task.measure,
        curve=claim.curve if claim else None,
        level=judge.level(1),
    )
    # The number of records is no public figure under add-remove.
    figures.details["overall"] |= {"members": None, "non_members": None}
    if figures.beats_claim and not (contest and contest.refuted):
        judge.cannot_clear(_BEATEN_BY_SHADOWS)
    risk.save(risk.exposure_by_record(found, records.positions, figures), risk_table)
    warnings = [*records.warnings, *found.warnings, *figures.warnings]
    warnings += no_better_than_guessing(task, records.y, first.fit.utility)
    notes = [
        f"The AUC and the tables describe real records, in {2 * len(found.pairs)} shadow models "
        "that each trained on half of the rows.",
        *figures.notes,
        *records.notes,
        *found.notes,
        *pool.notes,
    ]
    played = contest.played if contest else []
    needed = explain.runs_needed(contest) if contest else None
    return judge.report(
        "model",
        runs=2 * pairs + (contest.runs if contest else 0),
        auc=figures.auc,
        warnings=warnings,
        notes=[*(explain.notes(contest) if contest else ()), *notes],
        untested=[*(contest.untested if contest else ()), *_untested(claim, bounds)],
        details={
            **figures.details,
            "shadows": found.details(),
            "canaries": [one.details() for one in played],
            "public": records.public(classification=classification),
            **({"runs_needed": needed} if needed else {}),
        },
        grids=figures.grids,
        plots=[*(one.plot() for one in played), *figures.plots],
        provenance=provenance.record(
            target=trainer.train,
            shadows=shadows,
            runs=runs,
            design=design,
            bounds=bounds,
            keep_seeds=keep_seeds,
        ),
    )


def _hold(contest: Contest, games: list[Game], shadows: Shadows) -> None:
    """Look for stored rows first, since a few runs settle that."""
    kept = next((game for game in games if game.kind is Kind.STORED), None)
    members, others = (int(np.count_nonzero(side)) for side in shadows.held_by_membership)
    if kept and contest.design is not Design.ONE_RUN:
        pick_out(contest, kept, is_likely=members >= _TELLING_COPIES + 2 * others)
    if not contest.refuted:
        contest.hold([game for game in games if game is not kept])
    if kept and members >= _TELLING_COPIES and not others and not contest.refuted:
        contest.judge.cannot_clear(
            f"The model keeps training rows in {kept.stored_in}, but these runs saw too few of "
            "them to refute the claim. Return a model that keeps none."
        )


def _checked_design(
    claim: Claim | None, runs: int | None, design: str | None, bounds: Bounds, records: Records
) -> Design | None:
    """Refuse settings under which canaries would not test the claim as it is meant."""
    if runs is not None and (not isinstance(runs, Integral) or runs < 1):
        raise InputError(f"runs must be a whole number of at least 1, but is {runs!r}.")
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
    yield "Attacks on the model's weights other than a search for rows, and what training saves."
    if claim is None:
        yield "The worst case. Give --epsilon to plant canaries and test a claim."
        return
    yield "Small faults, which a final model rarely shows. `dpaudit training` tests each step."
    yield "Records with missing values or a new class, floating-point attacks and timing."
    if bounds is not None:
        yield "Feature values outside the bounds."
    if claim.unit is not None:
        yield "People with several rows: each canary was a person with one."
