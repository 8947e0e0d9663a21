"""What both audits do with a live service: survey it, examine one row, and report on that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.averaging import Floats
from dpaudit.audit.errors import InputError
from dpaudit.audit.judge import Judge
from dpaudit.audit.queries.column import Column
from dpaudit.audit.queries.examination import Examination
from dpaudit.audit.queries.faults import Fault
from dpaudit.audit.queries.game import Game, Plan
from dpaudit.audit.queries.session import Session
from dpaudit.audit.queries.survey import survey

UNTESTED = (
    "Queries other than sums over rows, and queries chosen from earlier answers.",
    "Leaks through timing, the last bits of an answer, or a noisy number in a refusal.",
    "Several users who pool their answers, or one who opens the service again.",
)


@dataclass(frozen=True)
class Planting:
    """The values that the audit gives the service. They reveal no real one."""

    low: float
    high: float
    background: Floats
    unbounded: bool


def planting(column: Column, bounds: tuple[float, float] | None = None) -> Planting:
    """The two values of the row under attack, and those of all other rows."""
    if bounds is not None:
        if not column.numeric:
            raise InputError("This column arrives as whole numbers from 0, so leave out --bounds.")
        if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise InputError(f"The bounds must be finite, the lower one first, but are {bounds}.")
        low, high = map(float, bounds)
    elif column.numeric:
        step = 10.0 ** math.floor(math.log10(np.ptp(column.levels)))
        low, high = (
            step * math.floor(column.levels[0] / step),
            step * math.ceil(column.levels[-1] / step),
        )
    else:
        low, high = 0.0, float(column.levels[-1])
    # Few distinct values keep it cheap to learn what the service makes of each.
    two_valued = np.where(column.values > (low + high) / 2, high, low)
    return Planting(low, high, two_valued, column.numeric and bounds is None)


def begin(
    session: Session,
    judge: Judge,
    planted: Planting,
    *,
    share: float,
    row: int | None = None,
    query_epsilon: float | None = None,
) -> Examination:
    """Survey the service. The examination can be run unless the survey met an obstacle."""
    row = int(session.rng.integers(len(planted.background))) if row is None else row
    base = Plan(row, planted.low, planted.high, int(session.rng.integers(2**31)))
    game = Game(session, survey(session, row))
    return Examination(game, judge, base, share, planted.unbounded, query_epsilon)


def accuse(judge: Judge, faults: list[Fault]) -> None:
    for fault in faults:
        kind = fault.kind
        judge.accuse(fault.ruling, kind.cause, kind.message, kind.remedy, fault.witness)


def warnings(examination: Examination) -> Iterator[str]:
    game = examination.game
    if game.survey.obstacle:
        yield game.survey.obstacle
    yield from examination.warnings
    if game.session.hurried and not examination.faults:
        yield "The time limit cut the audit short, so a seed may not repeat it. Raise --time-limit."


def untested(examination: Examination) -> Iterator[str]:
    if longest := max((plan.length for plan in examination.plans), default=0):
        row = examination.base.row
        yield f"More than {longest:,} queries aimed at row {row}, and such attacks on other rows."
    if examination.query_epsilon is None:
        yield "Whether each answer has the noise that it is charged for (--query-epsilon)."
    yield from UNTESTED
