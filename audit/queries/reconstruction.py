"""The audit that recovers a whole secret column, from a live service or from published counts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from dpaudit.attacks.queries.reconstruction import STAGES, ImpossibleAnswerError
from dpaudit.attacks.queries.reconstruction.release import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge, Ruling
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables import write_csv
from dpaudit.audit.queries import faults, inquiry, stated_noise
from dpaudit.audit.queries.attacker import Attacker, prepare_attacker
from dpaudit.audit.queries.conditions import Values
from dpaudit.audit.queries.examination import Examination
from dpaudit.audit.queries.knowledge import Source
from dpaudit.audit.queries.live import best_reader
from dpaudit.audit.queries.planting import planting
from dpaudit.audit.queries.published import read_published
from dpaudit.audit.queries.recovery import Recovery
from dpaudit.audit.queries.seeds import try_seeds
from dpaudit.audit.queries.session import (
    TIME_LIMIT,
    checked_positive,
    open_session,
    service_claim,
)
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target, bind

# The rest goes to the attacks on one row, which see smaller faults and tell them apart.
_PLANTED_SHARE = 0.2
# The judge refuses coins that look unfair, as a handful may.
_FEWEST_PLANTED = 8


@dataclass
class _Result:
    """What either kind of release gave."""

    belief: Floats
    runs: int = 0
    answers: int = 0
    releases_per_row: int = 1
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)


@with_fixed_seeds_judged(try_seeds)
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
    time_limit: float = TIME_LIMIT,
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
        arguments: With `query_epsilon`, `bounds`, `runs` and `time_limit`, as for
            `audit_averaging`. They apply to a live service only.
    """
    judge = Judge(service_claim(claim), confidence=confidence, seed=seed)
    checked_positive("query_epsilon", query_epsilon)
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
        target, planted = bind(target, arguments), planting(attacker.column, bounds)
        with open_session(
            target,
            planted,
            own_values=attacker.column.values,
            seed=judge.seed,
            runs=runs,
            time_limit=time_limit,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        ) as session:
            found = inquiry.begin(
                session, judge, share=1 - _PLANTED_SHARE, query_epsilon=query_epsilon
            )
            result = _from_service(attacker, found, _Result(before))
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
    public = inquiry.public(attacker.column, knows_values=True) if attacker.column else []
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
) -> _Result:
    published = read_published(counts, secret, attacker.public, Values(attacker.labels), noise)
    try:
        belief = attacker.infer(published.release)
    except ImpossibleAnswerError as error:
        raise InputError(
            f"No table with these rows gives these counts: {published.places[error.answer]} does "
            "not fit the rows and the other counts. Check that the counts describe this data, and "
            "that their noise is no larger than was stated."
        ) from None
    notes = []
    if judge.claim is not None:
        truth = attacker.column.codes if attacker.column else None
        if doubt := next(stated_noise.doubts(published, judge.claim, truth), None):
            judge.cannot_clear(doubt)
        elif stated_noise.exceeds_for_replacing(published, judge.claim):
            notes = ["The stated noise meets the claim for adding a record, not for replacing one."]
    return _Result(
        belief,
        notes=notes,
        answers=len(published.places),
        warnings=published.warnings,
        untested=[
            "The claim: a verdict needs planted secrets, so audit the code behind the counts."
        ],
    )


def _from_service(attacker: Attacker, found: Examination, result: _Result) -> _Result:
    session = found.game.session
    if found.game.survey.obstacle is None:
        ruling = _reconstruct_live(attacker, found, result)
        if ruling is not None and ruling.refuted:
            _add_reconstruction(found, ruling, result.answers)
    inquiry.conclude(found)
    result.runs = session.cost.openings
    result.notes += session.pool.notes
    result.warnings += inquiry.warnings(found)
    result.untested += inquiry.untested(found)
    return result


def _reconstruct_live(attacker: Attacker, found: Examination, result: _Result) -> Ruling | None:
    """Attacks the real column for the figures, and planted values for the verdict."""
    column, session = attacker.column, found.game.session
    assert column is not None
    judged = found.judge.claim is not None
    found.settle_range()
    if judged:
        found.start()
    reader, calibration = best_reader(found.game, found.base, column.levels)
    release, result.answers = reader.read(column.codes), reader.answers
    result.notes.append(f"The attack on your data asked {reader.queries:,} queries.")
    if session.spent:
        found.doubts.append(
            "The reconstruction did not get all its answers, so its figures may be too low. Raise "
            "--runs or --time-limit."
        )
    scores = reader.planted_scores(found.base.low, found.base.high)
    if judged:
        found.finish()
    # Decoding comes last, so that it takes none of the service's time.
    session.progress("Reconstructing", 0, None)
    try:
        belief = attacker.infer(release)
    except ImpossibleAnswerError:
        belief = attacker.infer(release, set(attacker.stages) - {"propagate"})
        print_private("Some answers were wilder than in rehearsal, so none ruled a value out.")
    result.belief = (
        calibration.apply(belief, result.belief) if "refine" in attacker.stages else belief
    )
    if reader.per_value:
        result.releases_per_row = 2
        result.notes.append(
            "The service clips the codes of the values, so it was opened once per value, on 0 and "
            "1. Replacing a value then touches two openings, which the allowed accuracy reflects."
        )
    if scores is None or len(column.codes) < _FEWEST_PLANTED:
        return None
    return found.judge.weigh(
        scores, share=_PLANTED_SHARE, attack="reconstruction of planted secrets"
    )


def _add_reconstruction(found: Examination, ruling: Ruling, answers: int) -> None:
    """The planted column is the witness for overspending. Other causes keep their own."""
    witness: dict[str, Any] = {
        "summary": f"each row set to {found.base.low:g} or {found.base.high:g} by a fair coin, and "
        "all rows reconstructed from one opening",
        "answers": answers,
    }
    for number, fault in enumerate(found.faults):
        if fault.kind.cause is Cause.COMPOSITION:
            found.faults[number] = faults.Fault(
                fault.kind, ruling, {**witness, "one_row": fault.witness}
            )
    if not found.faults:
        found.faults.append(faults.Fault(faults.RECONSTRUCTED, ruling, witness))


def _write_posteriors(belief: Floats, labels: list[Any], path: Path) -> None:
    names = [f"P({label:g})" if isinstance(label, float) else f"P({label})" for label in labels]
    frame = pd.DataFrame(belief.round(6), columns=names)
    frame.insert(0, "row", range(len(frame)))
    write_csv(frame, path)
