"""The audit that recovers a whole secret column, from a live service or from published counts."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from dpaudit.attacks.queries.reconstruction import STAGES, ImpossibleAnswerError
from dpaudit.attacks.queries.reconstruction.system import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge, Ruling
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables import write_csv
from dpaudit.audit.engine.confirm import confirm
from dpaudit.audit.queries.client import open_client
from dpaudit.audit.queries.diagnosis import RECONSTRUCTED, ServiceFault
from dpaudit.audit.queries.entry import budget_of, check_query_epsilon, judge_of, service_audit
from dpaudit.audit.queries.one_row import OneRow
from dpaudit.audit.queries.reconstruction import published
from dpaudit.audit.queries.reconstruction.attacker import Attacker, Source, prepare_attacker
from dpaudit.audit.queries.reconstruction.conditions import SecretValues
from dpaudit.audit.queries.reconstruction.live import best_attack
from dpaudit.audit.queries.reconstruction.recovery import Recovery
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.targets import Target, bind

# The rest goes to the attacks on one row, which see smaller faults and tell them apart.
_PLANTED_SHARE = 0.2
# The judge refuses coins that look unfair, as a handful may.
_FEWEST_PLANTED = 8


@dataclass
class _Reconstruction:
    """What either kind of release gave."""

    belief: Floats
    runs: int = 0
    answers: int = 0
    releases_per_row: int = 1
    planted: Ruling | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)


@service_audit("reconstruct")
def audit_reconstruction(
    target: Target | pd.DataFrame,
    data: pd.DataFrame,
    claim: Claim | None = None,
    *,
    secret: str,
    knowledge: Source | None = None,
    auxiliary: pd.DataFrame | None = None,
    stages: Collection[str] = STAGES,
    noise_scale: float | None = None,
    noise_sd: float | None = None,
    posteriors: str | PathLike[str] | None = None,
    arguments: Mapping[str, Any] | None = None,
    query_epsilon: float | None = None,
    bounds: tuple[float, float] | None = None,
    runs: int | None = None,
    time_limit: float | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Recover the column `secret`, knowing all other columns.

    The report's `details` hold `accuracy`, `baseline`, `allowed_accuracy`, `exposed_rows` and
    `posterior`. Only a live service gets a verdict, which rests on planted secrets.

    Args:
        target: A service as for `audit_averaging`, or a table of published counts.
        data: The table. With published counts it may lack the secret, and no accuracy is given.
        claim: The total for one opening, or for all the counts.
        secret: The column to recover, which has at most 50 values.
        knowledge: What the attacker knows, as a TOML file or a mapping like it.
        auxiliary: A table of other people, from which the attacker learns correlations.
        stages: Any of `propagate`, `decode` and `refine`.
        noise_scale: The scale of the Laplace noise in published counts, 0 if they are exact.
        noise_sd: The standard deviation of their noise, if it is Gaussian.
        posteriors: A CSV file to write each row's probability of each value to. It can reveal the
            secrets, which the report does not.
        arguments: With `query_epsilon`, `bounds` and `runs`, as for `audit_averaging`. They apply
            to a live service only.
        time_limit: The most seconds to spend, by default 120 for a live service.
    """
    judge = judge_of(claim, confidence, seed)
    check_query_epsilon(query_epsilon)
    counts = target if isinstance(target, pd.DataFrame) else None
    attacker = prepare_attacker(
        data, secret, counts=counts, knowledge=knowledge, auxiliary=auxiliary, stages=stages
    )
    before = attacker.without_release()
    if counts is not None:
        if arguments or any(setting is not None for setting in (query_epsilon, bounds, runs)):
            raise InputError(
                "Published counts cannot be asked again. Leave out --arg, --query-epsilon, "
                "--bounds and --runs."
            )
        result = _from_counts(judge, attacker, counts, secret, (noise_scale, noise_sd))
    elif noise_scale is not None or noise_sd is not None:
        raise InputError(
            "A live service's noise is measured. Leave out --noise-scale and --noise-sd."
        )
    else:
        assert attacker.column is not None
        target, column = bind(target, arguments), attacker.column
        budget, result = budget_of(judge, runs, progress), _Reconstruction(before)
        with open_client(target, column, bounds, budget, workers, scheduler) as client:
            one_row = OneRow(client, None, column.numeric and bounds is None, query_epsilon)
            _from_service(attacker, one_row, result)
    if posteriors is not None:
        _write_posteriors(result.belief, attacker.labels, Path(posteriors))
    curve = judge.claim.curve.group(result.releases_per_row) if judge.claim else None
    truth = attacker.column.codes if attacker.column else None
    recovery = Recovery(before, result.belief, truth, curve)
    if counts is None and recovery.beats_claim:
        judge.cannot_clear(
            "The attack recovered clearly more of your column than the claim allows. To see "
            "whether similar rows explain that, shuffle the column and audit again."
        )
    public = attacker.column.public(knows_values=True) if attacker.column else []
    return judge.report(
        "reconstruct",
        runs=result.runs,
        untested=[*result.untested, "Attackers who know more than this one was given."],
        notes=[*recovery.notes(), *attacker.notes, *result.notes],
        warnings=[*attacker.warnings, *result.warnings],
        details={**recovery.details(), "answers": result.answers, "public": public},
        grids=[recovery.grid()],
        plots=[recovery.plot()],
        provenance=record(
            target=target if counts is None else None,
            secret=secret,
            stages=attacker.stages,
            query_epsilon=query_epsilon,
        ),
        observed=None if counts is None else (),
    )


def _from_counts(
    judge: Judge,
    attacker: Attacker,
    counts: pd.DataFrame,
    secret: str,
    noise: tuple[float | None, float | None],
) -> _Reconstruction:
    table = published.read_published(
        counts, secret, attacker.public, SecretValues(attacker.labels), noise
    )
    try:
        belief = attacker.infer(table.release)
    except ImpossibleAnswerError as error:
        raise InputError(
            f"No table with these rows gives these counts: {table.places[error.answer]} does "
            "not fit the rows and the other counts. Check that the counts describe this data, and "
            "that their noise is no larger than was stated."
        ) from None
    notes = []
    if judge.claim is not None:
        truth = attacker.column.codes if attacker.column else None
        if doubt := published.doubt_about_noise(table, judge.claim, truth):
            judge.cannot_clear(doubt)
        elif published.exceeds_for_replacing(table, judge.claim):
            notes = ["The stated noise meets the claim for adding a record, not for replacing one."]
    return _Reconstruction(
        belief,
        notes=notes,
        answers=len(table.places),
        warnings=table.warnings,
        untested=[
            "The claim: a verdict needs planted secrets, so audit the code behind the counts."
        ],
    )


def _from_service(attacker: Attacker, one_row: OneRow, result: _Reconstruction) -> None:
    client = one_row.client
    judge, complete = client.budget.judge, False
    with suppress(Stopped):
        if one_row.prepare():
            if judge.claim:
                one_row.attack_quickly()
            complete = _reconstruct_live(attacker, one_row, result)
            if judge.claim:
                one_row.attack_fully()
                one_row.attack_with_the_rest()
    if not (complete or one_row.survey.obstacle):
        judge.cannot_clear(
            "The reconstruction did not get all its answers, so its figures may be too low. Raise "
            "--runs or --time-limit."
        )
    one_row.conclude(_faults(one_row, result))
    result.runs = client.budget.spent
    result.notes += client.runner.notes
    result.untested += one_row.untested()


def _reconstruct_live(attacker: Attacker, one_row: OneRow, result: _Reconstruction) -> bool:
    """Attacks planted values for the verdict, and the real column for the figures.

    Returns whether the runs were enough for that.
    """
    column, client, base = attacker.column, one_row.client, one_row.base
    assert column is not None
    attack, tempering = best_attack(client, one_row.survey, base, column.levels)
    result.answers = attack.answers
    if len(column.codes) >= _FEWEST_PLANTED:
        result.planted = confirm(
            lambda _: attack.planted_scores(base.low, base.high),
            client.part(1, 1, _PLANTED_SHARE),
            attack="reconstruction of planted secrets",
        )
    release = attack.read(column.codes)
    result.notes.append(f"The attack on your data asked {attack.queries:,} queries.")
    client.budget.spend(0, "Reconstructing")
    try:
        belief = attacker.infer(release)
    except ImpossibleAnswerError:
        belief = attacker.infer(release, set(attacker.stages) - {"propagate"})
        print_private("Some answers were wilder than on planted values, so none ruled a value out.")
    result.belief = (
        tempering.apply(belief, result.belief) if "refine" in attacker.stages else belief
    )
    if attack.per_value:
        result.releases_per_row = 2
        result.notes.append(
            "The service clips the codes of the values, so it was opened once per value, on 0 and "
            "1. Replacing a value then touches two openings, which the allowed accuracy reflects."
        )
    return not client.out_of_runs


def _faults(one_row: OneRow, result: _Reconstruction) -> list[ServiceFault]:
    """The planted column is the witness for overspending. Other causes keep their own."""
    faults, ruling, base = one_row.faults(), result.planted, one_row.base
    if ruling is None or not ruling.refuted:
        return faults
    witness: dict[str, Any] = {
        "summary": f"each row set to {base.low:g} or {base.high:g} by a fair coin, and all rows "
        "reconstructed from one opening",
        "answers": result.answers,
    }
    return [
        ServiceFault(ruling, fault.kind, {**witness, "one_row": fault.witness})
        if fault.kind.cause is Cause.COMPOSITION
        else fault
        for fault in faults
    ] or [ServiceFault(ruling, RECONSTRUCTED, witness)]


def _write_posteriors(belief: Floats, labels: list[Any], path: Path) -> None:
    names = [f"P({label:g})" if isinstance(label, float) else f"P({label})" for label in labels]
    frame = pd.DataFrame(belief.round(6), columns=names)
    frame.insert(0, "row", range(len(frame)))
    write_csv(frame, path)
