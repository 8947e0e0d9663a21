"""Traces a generator's noise, which shows a small excess that its sampled rows would hide."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.drawing import watched
from dpaudit.audit.engine.sampler import runs_to_clear
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.synthetic.domain import Values
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.games import GameMaker, TargetGame
from dpaudit.audit.synthetic.synthesizer import Synthesizer
from dpaudit.audit.trace.alignment import is_shiftable, scale_of
from dpaudit.audit.trace.examination import TracedFault
from dpaudit.audit.trace.holdings import Holdings
from dpaudit.audit.trace.outputs import Digest
from dpaudit.audit.trace.runs import OutOfRunsError, UntraceableError
from dpaudit.audit.trace.screening import Difference, TablePair
from dpaudit.audit.trace.tracer import Tracer

# An excess takes about a fit for each noisy value. It may have this part of the runs, or so many.
_PART, _FEWEST_RUNS = 1 / 3, 44
# More than most generators cut a number into, so that no two of their bins look alike.
_BINS = 64


class GeneratorTrace(NamedTuple):
    faults: Sequence[TracedFault] = ()
    section: Section = Section()
    suffices: bool = False
    """Whether it has cleared a generator that is too slow to sample."""


def trace(synthesizer: Synthesizer, games: GameMaker, budget: Budget) -> GeneratorTrace:
    """It tries enough games for a pass only where sampling could not give one."""
    values, judge = games.values, budget.judge
    holdings = Holdings.of(synthesizer.generate)

    def call(table: pd.DataFrame) -> Any:
        budget.spend(1, "tracing")
        with watched("a table that the audit made up"):
            return _summary(as_table(synthesizer.fit(table, rng), values.names), values)

    def is_public(value: Any) -> bool:
        return isinstance(value, float) and holdings.shows(value)

    runs = max(int(budget.left * _PART), min(budget.left, _FEWEST_RUNS))
    tracer = Tracer(call, judge, holder=synthesizer, runs=runs, is_public=is_public, sampled=True)
    out_of_reach, searched = not budget.capped and budget.left < runs_to_clear(judge, 2), False
    try:
        with preserved_random_state(), suppress(OutOfRunsError, Stopped):
            rng = reseed(synthesizer, np.random.SeedSequence(judge.seed, spawn_key=(1,)))
            searched = _search(tracer, games, out_of_reach=out_of_reach)
    except UntraceableError as error:
        return GeneratorTrace((), Section(notes=(f"The noise was not traced, since {error}.",)))
    if not (tracer.costliest() or tracer.target.left):
        return GeneratorTrace(
            (), Section(notes=("The audit had too few fits to trace the noise.",))
        )
    suffices = searched and tracer.can_clear and tracer.target.is_slow
    return GeneratorTrace(tracer.faults, tracer.conclude(searched=searched), suffices)


def _search(tracer: Tracer, games: GameMaker, *, out_of_reach: bool) -> bool:
    """Whether it tried all that a pass needs. Replay alone decides, as no law fits sampled rows."""
    target, values = tracer.target, games.values
    draws = tracer.start(games.traced(0)[0].frames(values)[0]).tape.draws
    scales = [scale_of(draw) * draw.gain for draw in draws if is_shiftable(draw.distribution)]
    noise = np.abs(np.concatenate([[0.0], *scales]))
    # A move or a scale could measure a real number, and no real category.
    public = not any(column.ordered for column in values.columns)
    pairs = list(_pairs(games.traced(noise.max()), values, public=public))
    if to_clear := out_of_reach or target.is_slow:
        pairs += _pairs([*games.quick(), *filter(None, [games.huge()])], values, public=False)
    for number, pair in enumerate(pairs):
        # The tails are tried late, since an excess needs the runs.
        lead = tracer.screen(pair, thorough=to_clear and number == len(pairs) - 1)
        if lead and tracer.exceeds(lead.charges):
            # Where not every noisy value can be moved, a doubt is all that the runs would buy.
            most = target.most
            if len(noise) >= target.left:
                target.most = min(most, target.spent + _FEWEST_RUNS)
            tracer.examine()
            target.most = most
        if tracer.faults or not lead or not (lead.charges or lead.difference is Difference.CHARGES):
            to_clear = False  # What goes round the noise shows better in sampling.
            break
    if to_clear:
        tracer.screen_far_branches()
    tracer.examine()
    return to_clear


def _pairs(games: Sequence[TargetGame], values: Values, *, public: bool) -> Iterator[TablePair]:
    for game in games:
        first = game.crowd, game.rival, game.real_rows and (game.real_rows, game.target)
        yield TablePair(partial(game.frames, values), first, 0, game, public, public)


def _summary(synthetic: pd.DataFrame | None, values: Values) -> Any:
    """Counts follow the noise smoothly, unlike sampled rows. A digest shows any other change."""
    if synthetic is None:
        return None
    counts: dict[Hashable, Any] = {}
    for one in (one for one in values.by_column if one.column.name in synthetic):
        real = np.unique(np.nan_to_num(one.numbers[: values.rows]))
        edges = np.linspace(real[0], real[-1], _BINS) if one.column.ordered else real[:_BINS]
        cells = np.searchsorted(edges, one.column.read(synthetic[one.column.name]), side="right")
        counts[one.column.name] = np.bincount(cells, minlength=len(edges) + 1).astype(np.float64)
    rows = pd.util.hash_pandas_object(synthetic.astype(str), index=False).to_numpy()
    return {"counts": counts, "rows": Digest(int(rows.sum()))}
