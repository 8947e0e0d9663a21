"""The audit that recovers one person's value by averaging and differencing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import Floats, QueryGame, Rows, Wording
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.queries.client import Client, open_client
from dpaudit.audit.queries.column import SecretColumn, read_column
from dpaudit.audit.queries.diagnosis import QueryTest
from dpaudit.audit.queries.entry import budget_of, check_query_epsilon, judge_of, service_audit
from dpaudit.audit.queries.one_row import OneRow
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.targets import Target, bind

_COUNTS, _MOST_ANSWERS = np.array([1, 2, 5, 10, 20, 50]), 100
# These give the errors to about 5% of their size, and to 2% for whoever asks for the runs.
_CURVE_RUNS, _CURVE_RUNS_IF_CAPPED = 200, 1500


@service_audit("averaging")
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
    time_limit: float | None = None,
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
        runs: Caps the openings. Those that the tests leave go into the best bound on ε.
        time_limit: The most seconds to spend, 120 by default.
    """
    judge, column = judge_of(claim, confidence, seed), read_column(data)
    target, budget = bind(target, arguments), budget_of(judge, runs, progress)
    check_query_epsilon(query_epsilon)
    if row is not None and not (isinstance(row, Integral) and 0 <= row < len(column.codes)):
        raise InputError(f"row must be from 0 to {len(column.codes) - 1}, but is {row!r}.")
    with open_client(target, column, bounds, budget, workers, scheduler) as client:
        one_row = OneRow(client, row, column.numeric and bounds is None, query_epsilon)
        with suppress(Stopped):
            if one_row.prepare():
                one_row.attack_quickly()
                one_row.attack_fully()
        errors = _measure_errors(client, one_row.best_game or one_row.base)
        one_row.attack_with_the_rest()
        one_row.conclude(one_row.faults())
        # Retries on the real column may depend on its values, so they are not counted.
        openings, queries = budget.spent, client.queries
        if errors is not None:
            with suppress(Stopped):
                _try_own_column(client, column, errors)
    return judge.report(
        "averaging",
        runs=openings,
        untested=one_row.untested(),
        notes=client.runner.notes,
        details={
            "row": one_row.base.row,
            "queries": queries,
            "public": column.public(),
            "estimator": errors and errors.best,
            "error": errors
            and {"answers": errors.counts, **errors.measured, "theory": errors.theory},
        },
        grids=[errors.grid()] if errors else [],
        plots=[*([errors.plot()] if errors else []), *_score_plot(one_row)],
        provenance=record(target=target, query_epsilon=query_epsilon, bounds=bounds, runs=runs),
    )


@dataclass(frozen=True)
class _ErrorCurve:
    """The error of an estimate against the number of answers, in the column's units."""

    game: QueryGame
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


def _measure_errors(client: Client, game: QueryGame) -> _ErrorCurve | None:
    """With as many answers as the curve shows or, if the time is up, from the runs so far."""
    if game not in client.history:
        return None
    length = 1 if game.length == 1 else min(game.limit or _MOST_ANSWERS, _MOST_ANSWERS)
    runs = _CURVE_RUNS_IF_CAPPED if client.budget.capped else _CURVE_RUNS
    with suppress(Stopped):
        client.readings(replace(game, length=length), runs, 0.2)
        game = replace(game, length=length)
    errors = client.history[game].errors[:, :_MOST_ANSWERS] * abs(client.gap(game))
    errors = errors[:, np.isnan(errors).sum(axis=0) <= len(errors) / 10]
    errors = errors[~np.isnan(errors).any(axis=1)]
    if not errors.size:
        return None
    counts = np.append(_COUNTS[errors.shape[1] > _COUNTS], errors.shape[1])
    return _ErrorCurve(game, counts, averaging.error_by_count(errors, counts))


def _try_own_column(client: Client, column: SecretColumn, errors: _ErrorCurve) -> None:
    """The attack on the real column, by someone who knows no other row.

    Whoever has the seed can draw the same noise, so even a hit or a miss gives the value away.
    """
    values, game = column.values, errors.game
    if game.size > 1 or game.wording.paired:
        size, length = min(game.size, len(values) - 1), max(game.length, 2)
        game = replace(game, wording=Wording.DIFFERENCE, size=size, length=length)
    answers = client.ask(values, game.queries(len(values)), stage="Attacking your column")
    answers = game.differenced(answers)[0]
    if not (answers := answers[~np.isnan(answers)]).size:
        return
    estimate = np.median(answers) if errors.best == "median" else np.mean(answers)
    nearest = column.levels[np.argmin(np.abs(column.levels - estimate))]
    close = abs(nearest - values[game.row]) <= np.ptp(column.levels) / 20
    result = (
        ("came within 5% of the range" if column.numeric else "was right") if close else "missed"
    )
    print_private(
        f"On your data, the {errors.best} from {game}, {result} for row {game.row}. "
        "One such try may be luck, and is no part of the verdict."
    )


def _score_plot(one_row: OneRow) -> Iterator[Plot]:
    if found := one_row.confirmed.get(QueryTest.MANY) or one_row.confirmed.get(QueryTest.ONE):
        seen = one_row.client.history[found.game]
        scores = averaging.statistics(seen)[found.statistic](seen)
        sides = dict(zip(("row high", "row low"), seen.sides(scores), strict=True))
        yield histogram_plot("The attack's score on both neighbours", found.statistic, sides)
