"""Traces a generator's noise, which shows a small excess that its sampled rows would hide."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.drawing import watched
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.synthetic.domain import Values
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.games import GameMaker
from dpaudit.audit.synthetic.synthesizer import Synthesizer
from dpaudit.audit.trace.alignment import is_shiftable, scale_of
from dpaudit.audit.trace.holdings import Holdings
from dpaudit.audit.trace.runs import OutOfRunsError, UntraceableError
from dpaudit.audit.trace.screening import Difference, PairLead, TablePair
from dpaudit.audit.trace.spending import Spending
from dpaudit.audit.trace.tracer import TracedFault, Tracer

# An excess takes about a fit for each noisy value. It may have this part of the runs, or so many.
_PART, _FEWEST_RUNS = 1 / 3, 44
_RUNS_FOR_A_BILL = 3
# More than most generators cut a number into, so that no two of their bins look alike.
_BINS = 64


def trace(
    synthesizer: Synthesizer, games: GameMaker, budget: Budget
) -> tuple[list[TracedFault], Section]:
    """The faults and the bill. A trace clears nothing here, since it sees only a few games."""
    values, judge = games.values, budget.judge
    assert judge.claim is not None
    # A move or a scale could measure a real number, and no real category.
    public = not any(column.ordered for column in values.columns)

    def call(table: pd.DataFrame) -> Any:
        budget.spend(1, "tracing")
        with watched("a table that the audit made up"):
            return _histograms(as_table(synthesizer.fit(table, rng), values.names), values)

    runs = max(int(budget.left * _PART), min(budget.left, _FEWEST_RUNS))
    holdings = Holdings.of(synthesizer.generate)

    def is_public(value: Any) -> bool:
        return isinstance(value, float) and holdings.shows(value)

    tracer = Tracer(call, judge, holder=synthesizer, runs=runs, is_public=is_public)
    try:
        with preserved_random_state():
            rng = reseed(synthesizer, np.random.SeedSequence(judge.seed, spawn_key=(1,)))
            draws = tracer.start(games.traced(0)[0].frames(values)[0]).tape.draws
            scales = [scale_of(d) * d.gain for d in draws if is_shiftable(d.distribution)]
            noise = np.abs(np.concatenate([[0.0], *scales]))
            for game in games.traced(noise.max()):
                pair = TablePair(partial(game.frames, values), None, 0, game, public, public)
                lead = tracer.screen(pair)
                if not lead or not (lead.charges or lead.difference is Difference.CHARGES):
                    break  # Something goes round the noise, and sampling shows that better.
                _examine(tracer, lead, judge.claim, len(noise))
                if tracer.faults:
                    break
    except UntraceableError as error:
        return [], Section(notes=(f"The noise was not traced, since {error}.",))
    except (OutOfRunsError, Stopped):
        if not tracer.costliest():
            return [], Section(notes=("The audit had too few fits to trace the noise.",))
    return tracer.faults, tracer.conclude(searched=False)


def _examine(tracer: Tracer, lead: PairLead, claim: Claim, noisy_values: int) -> None:
    """By record and replay alone, since no law fits sampled rows."""
    target, most, runs = tracer.target, tracer.target.most, _RUNS_FOR_A_BILL
    if Spending.of_charges(lead.charges, claim).exceeds(claim):
        # Where not every noisy value can be moved, a doubt is all that the runs would buy.
        runs = target.left if noisy_values < target.left else _FEWEST_RUNS
    lead.is_sampled, target.most = True, min(most, target.spent + runs)
    tracer.examine()
    target.most = most


def _histograms(synthetic: pd.DataFrame | None, values: Values) -> dict[Hashable, Floats] | None:
    """Unlike the sampled rows, their counts follow the noise smoothly, and keep their places."""
    if synthetic is None:
        return None
    counts = {}
    for one in (one for one in values.by_column if one.column.name in synthetic):
        real = np.unique(np.nan_to_num(one.numbers[: values.rows]))
        edges = np.linspace(real[0], real[-1], _BINS) if one.column.ordered else real[:_BINS]
        cells = np.searchsorted(edges, one.column.read(synthetic[one.column.name]), side="right")
        counts[one.column.name] = np.bincount(cells, minlength=len(edges) + 1).astype(np.float64)
    return counts
