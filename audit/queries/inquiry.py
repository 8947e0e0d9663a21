"""What both audits do with a live service: survey it, examine one row, and report on that."""

from collections.abc import Iterator

from dpaudit.audit.core.judge import Judge
from dpaudit.audit.queries.column import Column
from dpaudit.audit.queries.examination import Examination
from dpaudit.audit.queries.game import Game, Plan
from dpaudit.audit.queries.session import Session
from dpaudit.audit.queries.survey import survey

UNTESTED = (
    "Queries other than sums over rows, and queries chosen from earlier answers.",
    "Leaks through timing, the last bits of an answer, or a noisy number in a refusal.",
    "Several users who pool their answers, or one who opens the service again.",
)


def begin(
    session: Session,
    judge: Judge,
    *,
    share: float,
    row: int | None = None,
    query_epsilon: float | None = None,
) -> Examination:
    """Survey the service. The examination can be run unless the survey met an obstacle."""
    planted = session.planted
    row = int(session.rng.integers(planted.rows)) if row is None else row
    base = Plan(row, planted.low, planted.high, int(session.rng.integers(2**31)))
    game = Game(session, survey(session, row))
    return Examination(game, judge, base, share, planted.unbounded, query_epsilon)


def conclude(examination: Examination) -> None:
    """Give the judge the faults, or else all that keeps the service from being cleared."""
    judge, obstacle = examination.judge, examination.game.survey.obstacle
    for fault in examination.faults:
        kind = fault.kind
        judge.accuse(fault.ruling, kind.cause, kind.message, kind.remedy, fault.witness)
    if not examination.faults:
        for doubt in [obstacle] if obstacle else examination.doubts:
            judge.cannot_clear(doubt)


def warnings(examination: Examination) -> Iterator[str]:
    if examination.game.session.hurried:
        yield "The time limit cut the audit short, so a seed may not repeat it. Raise --time-limit."


def public(column: Column, *, knows_values: bool = False) -> list[str]:
    """What the audit takes to be public. Categories arrive numbered, which shows how many."""
    several = len(column.levels) > 2 and (knows_values or not column.numeric)
    return ["the number of records", *["which values occur"] * several]


def untested(examination: Examination) -> Iterator[str]:
    if longest := max((plan.length for plan in examination.plans), default=0):
        row = examination.base.row
        yield f"More than {longest:,} queries aimed at row {row}, and such attacks on other rows."
    yield "Values other than the two that were planted."
    if examination.query_epsilon is None:
        yield "Whether each answer has the noise that it is charged for (--query-epsilon)."
    yield from UNTESTED
