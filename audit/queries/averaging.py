"""The audit that recovers one person's value by averaging and differencing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import Floats, Rows, Wording
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.queries import inquiry
from dpaudit.audit.queries.column import Column, read_column
from dpaudit.audit.queries.examination import Examination
from dpaudit.audit.queries.game import Plan
from dpaudit.audit.queries.planting import planting
from dpaudit.audit.queries.seeds import try_seeds
from dpaudit.audit.queries.session import (
    TIME_LIMIT,
    checked_positive,
    open_session,
    service_claim,
)
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target, bind

_CURVE_ANSWERS, _CURVE_TRIALS = 100, 2000
_COUNTS = np.array([1, 2, 5, 10, 20, 50, 100])


@with_fixed_seeds_judged(try_seeds)
def audit_averaging(
    target: Target,
    data: ArrayLike,
    claim: Claim | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    query_epsilon: float | None = None,
    bounds: tuple[float, float] | None = None,
    row: int | None = None,
    runs: int | None = None,
    time_limit: float = TIME_LIMIT,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Test whether a query service hides one row from many queries.

    Args:
        target: `open(values) -> ask`, where `ask(rows)` returns the noisy sum over those rows, or
            None to refuse. It is opened thousands of times, each time with a budget of its own.
        data: The secret column. Two distinct values arrive as 0 and 1.
        claim: The total for one opening. Its neighbours are taken to replace one value.
        arguments: Further keyword arguments of the target.
        query_epsilon: What each answer is said to spend. It tells small noise from overspending.
        bounds: The least and the most that a number can be. Without them it can be any.
        row: The row to attack, counted from 0. By default the seed picks one.
        runs: The most openings.
        time_limit: The most seconds to spend on the service.
    """
    judge = Judge(service_claim(claim), confidence=confidence, seed=seed)
    column = read_column(data)
    target = bind(target, arguments)
    planted = planting(column, bounds)
    checked_positive("query_epsilon", query_epsilon)
    if row is not None and not (isinstance(row, Integral) and 0 <= row < len(column.codes)):
        raise InputError(f"row must be from 0 to {len(column.codes) - 1}, but is {row!r}.")
    with open_session(
        target,
        planted,
        own_values=column.values,
        seed=judge.seed,
        runs=runs,
        time_limit=time_limit,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    ) as session:
        found = inquiry.begin(session, judge, share=1, row=row, query_epsilon=query_epsilon)
        errors = None
        if found.game.survey.obstacle is None:
            found.settle_range()
            found.start()
            found.finish()
            errors = _measure_errors(found, plan := _shown_plan(found))
        cost = replace(session.cost)  # Retries on the real column may depend on its values.
        if errors is not None:
            _try_own_column(found, plan, column, errors)
    inquiry.conclude(found)
    return judge.report(
        "averaging",
        runs=cost.openings,
        untested=inquiry.untested(found),
        notes=session.pool.notes,
        warnings=inquiry.warnings(found),
        details={
            "row": found.base.row,
            "queries": cost.queries,
            "public": inquiry.public(column),
            **_details(errors),
        },
        grids=[errors.grid()] if errors else [],
        plots=[*([errors.plot()] if errors else []), *_score_plot(found)],
        provenance=record(target=target, query_epsilon=query_epsilon, bounds=bounds, runs=runs),
    )


@dataclass(frozen=True)
class _Errors:
    """The error of an estimate against the number of answers, in the column's units."""

    counts: Rows
    measured: dict[str, Floats]

    @property
    def theory(self) -> dict[str, Floats]:
        one = self.measured["mean"][0]
        median = [averaging.laplace_median_error(count) for count in self.counts.tolist()]
        return {"mean": one / np.sqrt(self.counts), "median": one * np.array(median)}

    @property
    def best(self) -> str:
        return min(self.measured, key=lambda name: self.measured[name][-1])

    def grid(self) -> Grid:
        columns = [side[name] for name in self.measured for side in (self.measured, self.theory)]
        return Grid(
            "Error in one row's value",
            ["Answers", "Mean", "in theory", "Median", "in theory"],
            [
                [count, *(f"{column[n]:.3g}" for column in columns)]
                for n, count in enumerate(self.counts)
            ],
            "Root mean square. The theory is for independent Laplace noise.",
        )

    def plot(self) -> Plot:
        series = [Series(name, self.counts, y, "points") for name, y in self.measured.items()]
        series += [
            Series(f"{name}, in theory", self.counts, y, "reference")
            for name, y in self.theory.items()
        ]
        logarithmic = all((y > 0).all() for y in self.measured.values())
        caption = "The theory is for independent Laplace noise."
        return Plot(
            "Error in one row's value", "answers", "error", series, caption, True, logarithmic
        )


def _shown_plan(found: Examination) -> Plan:
    if found.many and found.many.attack.plan in found.plans:
        return found.many.attack.plan
    return next(iter(found.plans), replace(found.base, size=found.game.survey.sizes[0]))


def _measure_errors(found: Examination, plan: Plan) -> _Errors | None:
    game = found.game
    if not found.plans.get(plan, True) or plan.length > _CURVE_ANSWERS:
        plan = replace(plan, length=_CURVE_ANSWERS)
    if (missing := _CURVE_TRIALS - len(game.history.get(plan, ()))) > 0:
        game.play(plan, missing, 0.2)
    trials = game.history[plan]
    errors = (trials.readings - trials.truth[:, None])[: 10 * _CURVE_TRIALS] * abs(game.gap(plan))
    errors = errors[:, np.isnan(errors).sum(axis=0) <= len(errors) / 10]
    errors = errors[~np.isnan(errors).any(axis=1)]
    if not errors.size:
        return None
    counts = np.append(_COUNTS[errors.shape[1] > _COUNTS], errors.shape[1])
    return _Errors(counts, averaging.error_by_count(errors, counts))


def _try_own_column(found: Examination, plan: Plan, column: Column, errors: _Errors) -> None:
    """The attack on the real column, by someone who knows no other row.

    Whoever has the seed can draw the same noise, so even a hit or a miss gives the value away.
    """
    values, session = column.values, found.game.session
    if plan.size > 1 and not plan.wording.paired:
        plan = replace(plan, wording=Wording.DIFFERENCE, size=min(plan.size, len(values) - 1))
    plan = replace(plan, length=max(plan.length, 1 + plan.wording.paired))
    if plan.wording is Wording.SWAP:
        plan = replace(plan, wording=Wording.DIFFERENCE)
    answers = session.ask(values, plan.queries(len(values)))[0]
    answers = answers[0:-1:2] - answers[1::2] if plan.wording.paired else answers
    if not (answers := answers[~np.isnan(answers)]).size:
        return
    estimate = np.median(answers) if errors.best == "median" else np.mean(answers)
    nearest = column.levels[np.argmin(np.abs(column.levels - estimate))]
    close = abs(nearest - values[plan.row]) <= np.ptp(column.levels) / 20
    result = (
        ("came within 5% of the range" if column.numeric else "was right") if close else "missed"
    )
    print_private(
        f"On your data, the {errors.best} from {plan}, {result} for row {plan.row}. "
        "One such try may be luck, and is no part of the verdict."
    )


def _details(errors: _Errors | None) -> dict[str, Any]:
    if errors is None:
        return {"estimator": None, "error": None}
    curve = {"answers": errors.counts, **errors.measured, "theory": errors.theory}
    return {"estimator": errors.best, "error": curve}


def _score_plot(found: Examination) -> Iterator[Plot]:
    if outcome := found.many or found.one:
        sides = {"row high": outcome.scores.members, "row low": outcome.scores.non_members}
        yield histogram_plot(
            "The attack's score on both neighbours", outcome.attack.statistic, sides
        )
