"""Traces a training function's noise, on the real table with and without an extreme record.

Its output is the model's answers at fixed points, which is what the canaries see too.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.model.diagnosis import OFFER_OF_BOUNDS, OFFER_OF_REPLACE, UNCLIPPED
from dpaudit.audit.model.games.game import Examples, is_of_floats
from dpaudit.audit.model.games.planting import REACH, SCATTERED, Bounds, Planter
from dpaudit.audit.model.task import BATCH, outputs_of
from dpaudit.audit.model.trainer import Stream, call
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.trace.distributions import Weighted
from dpaudit.audit.trace.examination import TracedFault
from dpaudit.audit.trace.runs import OutOfRunsError, TracedRun, UntraceableError
from dpaudit.audit.trace.screening import Difference, PairLead, TablePair
from dpaudit.audit.trace.tracer import Tracer

Reader = Callable[[Any], Floats]

# A correct function takes about 20 runs. To show that noisy values spend too much takes a fit, and
# several runs for each value. Where they are too many, only a fit of simple outputs is tried.
_FIT_RUNS, _SIMPLE_FIT_RUNS, _RUNS_PER_VALUE, _MOST_VALUES = 200, 80, 7, 150
_PART_OF_A_CAP = 1 / 3
# Twice as many points as features pin down a quadratic model.
_SPARE_POINTS, _MOST_POINTS = 8, 400
# A record far beyond the data costs this much more than one within it, if nothing clips it.
_GROWTH = 30
_USES_SIZE = (
    "One more record changes the model even where all noisy values stay the same. If that is as "
    "the function uses the number of rows, a trace can bill it under --neighbours replace."
)


class Traced(NamedTuple):
    section: Section = Section()
    refutes: bool = False
    clears: bool = False


def trace(planter: Planter, budget: Budget) -> Traced:
    """Give the judge what the trace proves. Where it cannot know, the section says so."""
    trainer, x = planter.trainer, planter.real.x
    planter = replace(planter, rng=trainer.rng(Stream.TRACE, 0))
    rng = reseed(trainer.train, trainer.sequence(Stream.TRACE))
    read = _reader(planter)

    def answers(table: Examples) -> Floats:
        budget.extend(1)
        budget.spend(1, "Tracing the noise")
        return _answers(trainer.train, table, rng, read)

    most = int(budget.left * _PART_OF_A_CAP) if budget.capped else sys.maxsize
    tracer = Tracer(answers, budget.judge, holder=(trainer.train, rng), runs=most)
    pairs, leads = list(_pairs(planter, replacing=planter.replaces)), list[PairLead | None]()
    try:
        with suppress(OutOfRunsError, Stopped), warnings.catch_warnings(action="ignore"):
            values = _noisy_values(tracer.start(planter.real), len(x))
            for pair in pairs:
                leads.append(tracer.screen(pair, thorough=not leads))
            charged = values <= _MOST_VALUES and any(lead and lead.charges for lead in leads)
            runs = _FIT_RUNS + _RUNS_PER_VALUE * values if charged else _SIMPLE_FIT_RUNS
            tracer.target.most = min(most, tracer.target.spent + runs)
            if any(lead and lead.loss for lead in leads):
                tracer.examine()
            if not (planter.replaces or tracer.faults) and tracer.may_use_size:
                runs = _SIMPLE_FIT_RUNS + _RUNS_PER_VALUE * min(values, _MOST_VALUES)
                tracer.target.most = min(most, tracer.target.spent + runs)
                tracer.examine_by_replay(_pairs(planter, replacing=True))
    except UntraceableError as error:
        note = f"The noise was not traced, since {error}. Canaries decide."
        return Traced(Section(notes=(note,)))
    for fault in tracer.faults:
        _accuse(fault, leads[0], planter, budget)
    searched = len(leads) == len(pairs)
    section = tracer.conclude(searched=searched) if leads else Section()
    if not (tracer.faults or planter.replaces) and tracer.may_use_size:
        section += Section(notes=(_USES_SIZE,))
    return Traced(section, bool(tracer.faults), searched and tracer.can_clear)


def _reader(planter: Planter) -> Reader:
    """For a linear model, answers from which each weight stands alone, as the tracer likes best."""
    x = planter.real.x
    points = canaries.scattered(x, min(2 * x[0].size + _SPARE_POINTS, _MOST_POINTS), planter.rng)

    def anywhere(model: Any) -> Floats:
        return outputs_of(model, points, sharp=True)

    def weights(model: Any) -> Floats:
        axes = np.eye(x[0].size + 1, x[0].size, k=-1, dtype=x.dtype).reshape(-1, *x.shape[1:])
        answers = outputs_of(model, axes, sharp=True)
        answers[1:] -= answers[0]
        return answers

    with suppress(Exception):
        if x[0].size < BATCH:
            found = weights(planter.model)
            linear = found[0] + points.reshape(len(points), -1) @ found[1:]
            if np.allclose(anywhere(planter.model), linear, rtol=1e-3, atol=1e-4):
                return weights
    return anywhere


def _answers(train: Any, table: Examples, rng: np.random.Generator, read: Reader) -> Floats:
    """The tracer leaves out a pair on which floats overflow, as the canaries do."""
    try:
        answers = read(call(train, *table, rng))
    except Exception as error:
        raise (OverflowError("of floats") if is_of_floats(error) else error) from None
    if np.isnan(answers).any():
        raise OverflowError("of floats")
    return answers


def _noisy_values(run: TracedRun, rows: int) -> int:
    """How many a run has. It gives up at once where a trace could not follow them."""
    draws = run.tape.draws
    coins = [
        d for d in draws if d.distribution.is_coin and not isinstance(d.distribution, Weighted)
    ]
    if len(coins) == len(draws):
        raise UntraceableError("it draws none that the audit knows")
    if any(len(draw.result) == rows for draw in coins):
        raise UntraceableError("each record has coins of its own, as in DP-SGD's sampling")
    return sum(len(draw.result) for draw in draws) - sum(len(draw.result) for draw in coins)


def _pairs(planter: Planter, *, replacing: bool) -> Iterator[TablePair]:
    """Records within the data's range come first, and then ones that any clipping must cut."""
    real, bounds, classifies = planter.real, planter.bounds, planter.task.classes is not None
    near = planter.canaries(SCATTERED, 1)

    def corners(xs: tuple[Any, Any], ys: tuple[Any, Any]) -> list[Examples]:
        ends = [(x, y) for x in xs[::-1] for y in ys] + [(xs[0] / 2 + xs[1] / 2, ys[0])]
        return [Examples(np.full_like(near.x, x), np.full_like(near.y, y)) for x, y in ends]

    labels = real.y.min(), real.y.max()
    inner = corners((real.x.min(axis=0), real.x.max(axis=0)), labels)
    outer = corners(_ends(real.x, bounds), labels if classifies or bounds else _ends(real.y, None))
    changes: list[tuple[Examples | None, Examples, bool]]
    rest, changes = real, [(None, near, False), *((None, one, True) for one in outer[:4])]
    steps = 1 + (replacing and not planter.replaces)
    if replacing:
        # A far record saturates a classifier, so that only a nearer one pulls in opposite ways.
        rest = real.take(np.arange(len(real.y)) != planter.spare[0])
        changes = [
            *((inner[0], one, False) for one in (near, *inner[1:3])),
            *((outer[0], one, True) for one in outer[1:]),
        ]
    for old, new, is_outer in changes:
        tables = partial(_tables, rest, old, new)
        made_up = is_outer and planter.has_floats and (classifies or not bounds)
        is_far = is_outer and planter.has_floats and not bounds
        yield TablePair(tables, id(old), len(real.y), is_far, public_move=made_up, steps=steps)


def _tables(rest: Examples, old: Examples | None, new: Examples) -> tuple[Examples, Examples]:
    return Examples.joined(rest, old), Examples.joined(rest, new)


def _ends(values: NDArray[Any], bounds: Bounds) -> tuple[Any, Any]:
    """Round numbers far beyond the values, so that a report may say how far they move a sum."""
    if values.dtype.kind != "f":
        return values.min(axis=0), values.max(axis=0)
    far = 1000.0 ** np.ceil(np.log10(REACH * (np.nanmax(np.abs(values)) + 1)) / 3)
    far = min(far, float(np.sqrt(np.finfo(values.dtype).max)) / 100)
    return bounds or (-far, far)


def _accuse(fault: TracedFault, near: PairLead | None, planter: Planter, budget: Budget) -> None:
    why, lead, is_far = fault.explanation, fault.lead, fault.lead.pair.game
    cause, message, remedy = why.cause, why.message, why.remedy
    sized = near and near.difference is lead.difference and lead.is_sized
    if is_far and near and sized and cause is not Cause.DOMAIN and lead.loss > _GROWTH * near.loss:
        cause, message, remedy = UNCLIPPED
    if is_far and cause in (Cause.SENSITIVITY, Cause.DOMAIN):
        remedy += OFFER_OF_BOUNDS
    if not planter.replaces and lead.difference is not Difference.CHARGES:
        remedy += f" {OFFER_OF_REPLACE}"
    record = "a record far beyond the range of the data" if is_far else "an extreme record"
    change = (
        "in the place of another" if planter.replaces or lead.pair.steps > 1 else "and without it"
    )
    witness = {"summary": f"Your table with {record} {change}, under the same draws of noise"}
    budget.judge.accuse(fault.ruling, cause, message, remedy, witness, why.location)
