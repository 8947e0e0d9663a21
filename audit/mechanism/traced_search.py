"""Chooses the pairs that a trace screens, and how many runs each stage of it gets."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit.audit.engine.drawing import BatchError, hushed
from dpaudit.audit.engine.effort import work_grows
from dpaudit.audit.engine.game import Chain, Games
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.mechanism.climbing import Climb
from dpaudit.audit.mechanism.domain import Domain
from dpaudit.audit.mechanism.masking import Vocabulary
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Edit, Moves, Recipe, Record
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.trace.holdings import Holdings
from dpaudit.audit.trace.screening import PairLead, TablePair
from dpaudit.audit.trace.tracer import MOST_OWN_ROWS, Tracer

# With the sampling that follows, these keep a target of 10 ms within 10 s.
_MOST_SCREENING, _MOST_EXAMINING = 400, 400
_FEWEST_SCREENING, _FEWEST_EXAMINING = 24, 44
# A slow target gets 50 calls in all, a few of which fall before and after this stage.
_SLOW_RUNS, _SLOW_FIRST_LOOK, _SLOW_EXAMINING, _SLOW_LAST_LOOK = 46, 7, 28, 8
# Calls of a sampler, in all runs. Each takes about 20 µs, as do 40 values of an output.
_MOST_WORK, _VALUES_PER_CALL = 2e5, 40
# Rounding moves the output on both sides of an integer's limit, but seldom this much more on one.
_JUMP = 50
# Runs: the most that screening one pair takes, and those left to the rest of a capped audit.
_LONGEST_STEP, _KEPT = 10, 5
# Tables that are tried only where a far noisy value has shown another path.
_LONG_TABLES, _RUNS_FOR_FAR_BRANCHES = (2**12, 2**15, 2**18), 70
# A crowd lifts a count this many scales of its noise above 0.
_CROWD_SCALES, _FEWEST_COPIES, _MOST_COPIES = 8, 10, 200
_MOST_SHORTENED = 4
_DONE = object()


class TracedSearch:
    """Its methods call the target, which they may do only while its `watchdog` is set."""

    watchdog: Watchdog

    def __init__(self, sampler: Sampler, setting: Setting, searches: Sequence[Games]) -> None:
        self._setting, self._searches = setting, searches
        self._budget, self._subject = sampler.budget, sampler.pilot.subject
        self._witnesses = Witnesses(setting.domain, setting.claim)
        self._vocabulary = Vocabulary(self._subject.target, setting.seen)
        self._holdings = Holdings.of(self._subject.target)
        judge = sampler.budget.judge
        self._rng = np.random.default_rng([judge.seed, 1])
        holder = self._subject.target, self._rng
        self.tracer = Tracer(self._call, judge, holder=holder, runs=0, is_public=self._is_public)
        self._screened: dict[str, PairLead | None] = {}
        self._examining = _FEWEST_EXAMINING
        self._shown: tuple[Any, tuple[Any, Any]] = None, (None, None)
        """The latest game and its tables, to say on which the target hangs."""

    def run(self) -> None:
        """Search until the claim is refuted, or all that was planned is done."""
        tracer, target = self.tracer, self.tracer.target
        self._allow(_FEWEST_SCREENING)
        run = tracer.start(self._setting.data)
        core = [game for games in self._searches for game in games.core]
        if target.is_slow:
            self._run_slowly(core)
            return
        work = len(run.tape.draws) + len(run.row) / _VALUES_PER_CALL + 1
        affordable = min(self._budget.runs // 10, _MOST_WORK / work)
        screening = int(min(max(affordable, _FEWEST_SCREENING), _MOST_SCREENING))
        self._examining = min(max(2 * screening, _FEWEST_EXAMINING), _MOST_EXAMINING)
        end = target.spent + screening
        self._within(screening, (self.screen(game, thorough=True) for game in core))
        rest = end - target.spent
        self._examine()
        if tracer.has_refuted or target.shares_state:
            return
        self._within(rest, self._further(far=rest > 0))
        self._within(_FEWEST_SCREENING, map(self.screen, self._shortened()))
        self._allow(_RUNS_FOR_FAR_BRANCHES)
        tracer.screen_far_branches(self._long_pairs())
        self._examine(again=True)
        if not tracer.has_refuted and tracer.may_use_size:
            self._allow(self._examining)
            tracer.examine_by_replay(self._replacements())

    def _run_slowly(self, core: list[Any]) -> None:
        """The runs that a first lead would take go to more pairs where there is none."""
        steps = (self.screen(game, thorough=number == 3) for number, game in enumerate(core))
        self._within(_SLOW_FIRST_LOOK, steps)
        self._examining = max(_SLOW_RUNS - self._budget.spent, _SLOW_EXAMINING)
        self._examine()
        if not self.tracer.has_refuted:
            rest = _SLOW_RUNS - self._budget.spent - _SLOW_LAST_LOOK
            self._within(rest, steps, self._further(far=False))
            self._allow(_FEWEST_SCREENING)
            self.tracer.screen_far_branches(self._long_pairs())
            self._examining = _SLOW_EXAMINING
            self._examine()

    def cover(self, games: Sequence[Any]) -> None:
        """Trace these games too."""
        self._allow(_FEWEST_EXAMINING)
        for game in games:
            if _key(game) not in self._screened and self.tracer.target.left >= _LONGEST_STEP:
                self.screen(game, thorough=True)
        self._examine()

    def spare_runs(self) -> bool:
        """Allow the runs of a few more pairs, unless they would be dear."""
        self._allow(_FEWEST_EXAMINING)
        return not self.tracer.target.is_slow and self.tracer.target.left >= 3 * _LONGEST_STEP

    def outline(self, side: int) -> str:
        """The table of the latest call, in words."""
        if side < 0:
            return "a table that the audit made up" if self._screened else "your own data"
        return str(self._shown[0].outline(self._setting.domain, side))

    def screen(self, game: Any, *, thorough: bool = False, keep: bool = True) -> PairLead | None:
        if _key(game) in self._screened and keep and not thorough:
            return self._screened[_key(game)]
        lead = self.tracer.screen(self._pair(game), thorough=thorough, keep=keep)
        if keep:
            self._screened[_key(game)] = lead
        return lead

    def measured(self, game: Edit, *, keep: bool = True) -> tuple[float, Hashable]:
        """A pair's loss, and which of the noisy values it moves."""
        lead = self.screen(game, keep=keep)
        return (lead.loss, lead.effect) if lead and lead.is_sized else (0.0, None)

    def _pair(self, game: Any) -> TablePair:
        domain = self._setting.domain

        def tables() -> tuple[Any, Any]:
            self._shown = game, game.tables(domain)
            return self._shown[1]

        return TablePair(
            tables,
            _first_table(game, domain),
            getattr(game, "shared", len(domain)),
            game,
            made_up=(isinstance(game, Edit) and not game.rows)
            or (isinstance(game, Moves) and game.level is not None),
            public_move=not self._witnesses.moves_a_real_number(game),
            own_rows=sum(r.copies for r in game.second) if isinstance(game, Edit) else 1,
        )

    def _call(self, table: Any) -> Any:
        self.watchdog.calling(next((s for s in (0, 1) if table is self._shown[1][s]), -1))
        self._budget.spend(1, "tracing")
        call = self._subject.caller(table, self._rng)
        try:
            with hushed():
                output = self._subject.kept(call())
                return output[0] if self._subject.takes_size else output
        except BatchError as error:
            return error.returned

    def _is_public(self, value: Any) -> bool:
        if isinstance(value, float):
            return self._holdings.shows(value)
        return self._vocabulary.is_public(value)

    def _allow(self, runs: int) -> None:
        """So many more runs, as far as a cap permits."""
        self._budget.extend(runs + _KEPT - self._budget.left)
        self.tracer.target.most = self.tracer.target.spent + min(runs, self._budget.left - _KEPT)

    def _within(self, runs: int, *steps: Iterator[Any]) -> None:
        """Take steps until about so many runs are spent."""
        target = self.tracer.target
        end = target.spent + runs
        self._allow(runs + _LONGEST_STEP)
        for own in steps:
            while target.spent < end and target.left >= _LONGEST_STEP:
                if next(own, _DONE) is _DONE:
                    break

    def _examine(self, *, again: bool = False) -> None:
        self._allow(self._examining)
        tracer, known = self.tracer, self.tracer.overspending
        tracer.examine(again=again)
        for lead in [lead for lead in tracer.overspending if lead not in known][:1]:
            if isinstance(lead.pair.game, Edit) and self._searches[0].chains and not tracer.faults:
                self._allow(self._examining)
                tracer.examine_by_replay([self._pair(_crowded(lead))])

    def _further(self, *, far: bool) -> Iterator[Any]:
        """All kinds of pair in turn, so that a small budget reaches some of each."""
        live: list[Iterator[Any]] = [self._climbing()]
        for games in self._searches:
            others = map(self.screen, games.others)
            live += [others, others, (self.screen(game) for game, _ in games.lone)]
            live += [self._far_numbers(games), *map(self._breaking, games.chains)] * far
        while live:
            for kind in list(live):
                if next(kind, _DONE) is _DONE:
                    live.remove(kind)
                else:
                    yield

    def _climbing(self) -> Iterator[None]:
        neighbours, sized = self._setting.neighbours, filter(None, self._screened.values())
        leads = [lead for lead in sized if lead.is_sized and isinstance(lead.pair.game, Edit)]
        if neighbours and self._searches[0].others and leads:
            start = max(leads, key=lambda lead: (float(f"{lead.loss:.4g}"), -lead.pair.rows))
            climb = Climb(neighbours.records, start.pair.game, self.measured)
            yield from climb.corners()
            yield from climb.rivals()
            yield from climb.edges([*self._holdings.held, *self._holdings.written])

    def _shortened(self) -> Iterator[Edit]:
        """Coins keep the fits to short tables, so the costliest records are tried on one."""
        neighbours, sized = self._setting.neighbours, filter(None, self._screened.values())
        leads = [lead for lead in sized if lead.is_sized and isinstance(lead.pair.game, Edit)]
        if neighbours and self._searches[0].others and any(lead.has_coins for lead in leads):
            for lead in sorted(leads, key=lambda lead: -lead.loss)[:_MOST_SHORTENED]:
                first, second = map(_fewer, (lead.pair.game.first, lead.pair.game.second))
                yield neighbours.padded(Edit(0, first, second))

    def _far_numbers(self, games: Games) -> Iterator[Any]:
        """Numbers past any likely bound, unless the target's work grows with them."""
        if not (games.reserve or games.limits):
            return
        self.tracer.target.spent += 2 * len(games.gauges)
        self._budget.spend(2 * len(games.gauges), "tracing")
        if any(work_grows(self._subject, game) for game in games.gauges):
            return
        for game in games.reserve:
            yield self.screen(game)
        for limit in games.limits:
            below = self.screen(limit.below, keep=False)
            yield
            across = self.screen(limit.across, keep=False)
            yield
            if below and across and across.loss >= max(1, _JUMP * below.loss):
                yield self.screen(limit.game)

    def _breaking(self, chain: Chain) -> Iterator[Any]:
        """Halve the chain down to a step at which outputs come, go, or lose their noise."""

        def nature(place: int) -> Hashable:
            game = chain.link(min(place, chain.links - 1))
            table = game.tables(self._setting.domain)[place == chain.links]
            return self.tracer.pairs.nature(table)

        # The shortest tables are among the other pairs, and their failures would hide a later step.
        low, high = min(2, chain.links - 1), chain.links
        first, last = nature(low), nature(high)
        if first == last:
            return
        # The fault may lie at the step, or in all that is done beyond it.
        yield self.screen(chain.link(high - 1))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if nature(middle) == first else (low, middle)
            yield
        yield self.screen(chain.link(low), thorough=True)

    def _long_pairs(self) -> Iterator[TablePair]:
        if (own := self._setting.neighbours) and self._searches[0].chains:
            for rows in _LONG_TABLES:
                for filler in (own.high, own.low, own.ordinary):
                    yield self._pair(own.pair(own.high, own.low, 0, (filler.times(rows),)))

    def _replacements(self) -> Iterator[TablePair]:
        if (own := self._setting.neighbours) and self._searches[0].chains and not own.replacing:
            for old, new in ((own.low, own.high), (own.ordinary, own.high)):
                yield replace(self._pair(Edit(own.rows, (old,), (new,))), steps=2)


def _crowded(lead: PairLead) -> Edit:
    """With copies of the records that differ, since a clamp hides the move of an empty cell."""
    game: Edit = lead.pair.game
    move = max(charge.move for charge in lead.charges)
    copies = min(max(math.ceil(_CROWD_SCALES / move), _FEWEST_COPIES), _MOST_COPIES)
    crowd = tuple(record.times(copies) for record in (*game.first, *game.second))
    return replace(game, filler=(*game.filler, *crowd))


def _fewer(person: tuple[Record, ...]) -> tuple[Record, ...]:
    most = max(MOST_OWN_ROWS // max(len(person), 1), 1)
    return tuple(record.times(min(record.copies, most)) for record in person)


def _key(game: Any) -> str:
    return repr(game) if isinstance(game, Edit | Moves) else "given"


def _first_table(game: Recipe, domain: Domain) -> Hashable:
    if isinstance(game, Edit):
        # A fraction or a gap in the other table changes the type of a column in both.
        values = [item for record in game.second for item in record.values.items()]
        odd = {
            n
            for n, v in values
            if v is None or (isinstance(v, float) and domain.columns[n].is_whole)
        }
        return repr(replace(game, second=())), frozenset(odd)
    return repr(replace(game, second=())) if isinstance(game, Moves) else id(game)
