"""Traces a function on the pairs of its search, and says how much sampling should follow."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import Confirmation
from dpaudit.audit.engine.drawing import BatchError, hushed
from dpaudit.audit.engine.effort import work_grows
from dpaudit.audit.engine.game import Chain, Channel, Games
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.mechanism.climbing import Climb
from dpaudit.audit.mechanism.diagnosis import SIZE_HINT
from dpaudit.audit.mechanism.domain import Domain
from dpaudit.audit.mechanism.masking import Vocabulary
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Edit, Moves, Recipe
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.trace.diagnosis import Explanation
from dpaudit.audit.trace.holdings import Holdings
from dpaudit.audit.trace.runs import OutOfRunsError, UntraceableError
from dpaudit.audit.trace.screening import Difference, PairLead, TablePair
from dpaudit.audit.trace.tracer import TracedFault, Tracer
from dpaudit.theory import ParameterError

# With the sampling that follows, these keep a target of 10 ms within 10 s.
_MOST_SCREENING, _MOST_EXAMINING, _SAMPLING_AFTER_A_PASS = 420, 400, 150
# After a pass, this part of the planned runs is about 3 s of counted work. Time that is spent in
# compiled code or in waiting is not counted, and may not take longer than this.
_SAMPLED_PART, _LONGEST_SAMPLING_SECONDS = 30, 30
_FEWEST_SCREENING, _FEWEST_EXAMINING = 24, 44
# A slow target gets 50 calls in all, a few of which fall before and after this stage.
_SLOW_SECONDS, _SLOW_RUNS, _SLOW_FIRST_LOOK, _SLOW_EXAMINING = 0.3, 46, 7, 28
# Calls of a sampler, in all runs. Each takes about 20 µs, as do 40 values of an output.
_MOST_WORK, _VALUES_PER_CALL = 2e5, 40
# Rounding moves the output on both sides of an integer's limit, but seldom this much more on one.
_JUMP = 50
# A record ten times as large, or a person with more rows, costs this much more if nothing caps it.
_GROWTH = 3
# Runs: the most that screening one pair takes, and those left to the rest of a capped audit.
_LONGEST_STEP, _KEPT = 10, 5
_DONE = object()
_ABOUT_NOISE = (Cause.NOISE, Cause.SENSITIVITY, Cause.CLIPPING, Cause.COMPOSITION, Cause.RANDOMNESS)


class Tracing:
    """The traced part of one audit. Where the target cannot be traced, it does nothing."""

    def __init__(
        self, sampler: Sampler, setting: Setting, searches: Sequence[Games], *, black_box: bool
    ) -> None:
        self._sampler, self._setting, self._budget = sampler, setting, sampler.budget
        self._subject, self._judge = sampler.pilot.subject, sampler.budget.judge
        self._searches = [games for games in searches if games.channel is Channel.VALUES]
        self._is_all = len(self._searches) == len(searches) and not self._subject.attacks
        self._witnesses = Witnesses(setting.domain, setting.claim)
        self._vocabulary = Vocabulary(self._subject.target, setting.seen)
        self._holdings = Holdings.of(self._subject.target)
        self._rng = np.random.default_rng([self._judge.seed, 1])
        self._tracer = Tracer(
            self._call,
            self._judge,
            holder=(self._subject.target, self._rng),
            runs=0,
            is_public=self._is_public,
        )
        self._active = bool(self._searches) and not (black_box or self._subject.is_program)
        self._searched = self._is_slow = self._stopped = self._contradicted = False
        self._screened: dict[str, PairLead | None] = {}
        self._examining = _FEWEST_EXAMINING
        self._shown: tuple[Any, tuple[Any, Any]] = None, (None, None)
        """The latest game and its tables, to say on which the target hangs."""
        self._seconds: list[float] = []
        self._notes: list[str] = []
        self._explanations: dict[int, Explanation] = {}
        self.untested: list[str] = []

    @property
    def clears(self) -> bool:
        return self._active and self._searched and self._tracer.can_clear

    def trace(self) -> Budget | None:
        """What is then left to the sampling attacks, if they are to run at all."""
        if self._active:
            with self._running():
                self._search()
        budget, refuted = self._budget, self._tracer.has_refuted
        if not (self._is_all and (refuted or self.clears)):
            return budget
        if budget.capped and not self._stopped:
            return budget if budget.left >= _SAMPLING_AFTER_A_PASS else None
        if refuted:
            self.untested.append("Further faults, as the audit ended at the first (add --runs).")
        if refuted or self._is_slow or self._stopped:
            return None
        if self._tracer.skipped_long_tables:
            return budget
        runs = budget.runs // _SAMPLED_PART
        if runs * min(self._seconds) > _LONGEST_SAMPLING_SECONDS:
            runs = 0
        return budget.part(most=max(runs, _SAMPLING_AFTER_A_PASS))

    def follow_up(self, found: Sequence[Confirmation]) -> None:
        """A pass must also cover the pairs that sampling thinks most of."""
        if self.clears and not any(one.ruling.refuted for one in found):
            with self._running():
                self._allow(_FEWEST_EXAMINING)
                for one in found:
                    if _key(one.game) not in self._screened and self._tracer.target.left > 8:
                        self._screen(one.game, thorough=True)
                self._examine()

    def accuse(self, sampled: Sequence[Confirmation]) -> None:
        """Of the faults that sampling has not shown too, since counted rates assume less."""
        self._contradicted = any(
            one.ruling.refuted for one in sampled if one.candidate.channel is Channel.VALUES
        )
        values = (one for one in sampled if one.candidate.channel is Channel.VALUES)
        shown = {one.candidate.fails_on_one_side for one in values if one.ruling.refuted}
        for fault in sorted(self._tracer.faults, key=lambda one: one.lead.difference):
            fails = fault.explanation.cause not in _ABOUT_NOISE
            is_new = fault.lead.difference is Difference.FAILURE if False in shown else not fails
            if not shown or (is_new and fails not in shown):
                why = self._explanations.get(id(fault), fault.explanation)
                witness = self._witness(fault.lead) | {"channel": Channel.VALUES.value}
                self._judge.accuse(
                    fault.ruling, why.cause, why.message, why.remedy, witness, why.location
                )

    def conclude(self) -> Section:
        """The bill. The judge learns here of a pass, or of a doubt."""
        notes = Section(notes=tuple(self._notes))
        if not self._active:
            return notes
        section = self._tracer.conclude(searched=self._searched, contradicted=self._contradicted)
        lead, _ = self._tracer.costliest() or (None, None)
        return notes + section + Section({"strongest": self._witness(lead)} if lead else {})

    def located(self, report: Report) -> Report:
        """With a line for each finding that sampling made, where the trace knows one."""
        tracer = self._tracer
        lines = {
            fault.explanation.cause in _ABOUT_NOISE: fault.explanation.location
            for fault in reversed(tracer.faults)
        }
        if not tracer.faults and len(tracer.bill.noisy_lines) == 1:
            lines[True] = next(iter(tracer.bill.noisy_lines))
        counted = {f.cause for f in report.findings if f.measurement and not f.measurement.computed}
        findings = (
            replace(one, location=one.location or lines.get(one.cause in _ABOUT_NOISE))
            if one.witness.get("channel") == Channel.VALUES
            else one
            for one in report.findings
            if not (one.measurement and one.measurement.computed and one.cause in counted)
        )
        return replace(report, findings=tuple(findings))

    @contextmanager
    def _running(self) -> Iterator[None]:
        seed = np.random.SeedSequence((self._judge.seed, self._tracer.target.spent), spawn_key=(1,))
        try:
            with preserved_random_state(), Watchdog(self._outline) as self._watchdog:
                reseed(self._subject.target, seed)
                yield
        except OutOfRunsError:
            pass
        except Stopped:
            self._stopped = True
        except (ArithmeticError, LookupError, np.linalg.LinAlgError, ParameterError) as error:
            # Outputs at the ends of the floats can defeat a fit, and sampling needs none.
            self._active = False
            self._notes.append(f"The trace failed ({type(error).__name__}). Sampling decides.")
        except UntraceableError as error:
            self._active = False
            self._notes.append(f"The noise was not traced, since {error}. Sampling decides.")

    def _call(self, table: Any) -> Any:
        self._watchdog.calling(next((s for s in (0, 1) if table is self._shown[1][s]), -1))
        self._budget.spend(1, "tracing")
        call, started = self._subject.caller(table, self._rng), time.perf_counter()
        try:
            with hushed():
                output = self._subject.kept(call())
                return output[0] if self._subject.takes_size else output
        except BatchError as error:
            return error.returned
        finally:
            self._seconds.append(time.perf_counter() - started)

    def _outline(self, side: int) -> str:
        if side < 0:
            return "a table that the audit made up" if self._screened else "your own data"
        return str(self._shown[0].outline(self._setting.domain, side))

    def _is_public(self, value: Any) -> bool:
        return (
            self._holdings.shows(value)
            if isinstance(value, float)
            else self._vocabulary.is_public(value)
        )

    def _allow(self, runs: int) -> None:
        """So many more runs, as far as a cap permits."""
        self._budget.extend(runs + _KEPT - self._budget.left)
        self._tracer.target.most = self._tracer.target.spent + min(runs, self._budget.left - _KEPT)

    def _search(self) -> None:
        tracer, budget = self._tracer, self._budget
        self._allow(_FEWEST_SCREENING)
        run = tracer.start(self._setting.data)
        self._is_slow = min(self._seconds) > _SLOW_SECONDS
        work = len(run.tape.draws) + len(run.row) / _VALUES_PER_CALL + 1
        screening = int(
            min(max(min(budget.runs // 10, _MOST_WORK / work), _FEWEST_SCREENING), _MOST_SCREENING)
        )
        self._examining = min(max(2 * screening, _FEWEST_EXAMINING), _MOST_EXAMINING)
        core = [game for games in self._searches for game in games.core]
        if self._is_slow:
            self._notes.append(
                "The target is slow, so the trace tried few pairs. Give --runs for more."
            )
            self._search_slowly(core)
            return
        end = tracer.target.spent + screening
        self._within(screening, (self._screen(game, thorough=True) for game in core))
        before = tracer.target.spent
        self._examine()
        self._searched = True
        if not tracer.has_refuted:
            self._within(end - before, self._further(end - before))
            self._examine(again=True)

    def _search_slowly(self, core: list[Any]) -> None:
        """The runs that a first lead would take go to more pairs where there is none."""
        steps = (self._screen(game, thorough=number == 3) for number, game in enumerate(core))
        self._within(_SLOW_FIRST_LOOK, steps)
        self._examining = max(_SLOW_RUNS - self._budget.spent, _SLOW_EXAMINING)
        self._examine()
        self._searched = True
        if not self._tracer.has_refuted:
            self._within(_SLOW_RUNS - self._budget.spent - 6, steps, self._further(0))
            self._examining = _SLOW_EXAMINING
            self._examine()

    def _within(self, runs: int, *steps: Iterator[Any]) -> None:
        """Take steps until about so many runs are spent."""
        target = self._tracer.target
        end = target.spent + runs
        self._allow(runs + _LONGEST_STEP)
        for own in steps:
            while target.spent < end and target.left >= _LONGEST_STEP:
                if next(own, _DONE) is _DONE:
                    break

    def _examine(self, *, again: bool = False) -> None:
        self._allow(self._examining)
        self._tracer.examine(again=again)
        for fault in self._tracer.faults:
            if id(fault) not in self._explanations:
                self._explanations[id(fault)] = fault.explanation
                self._explanations[id(fault)] = self._hinted(self._refined(fault), fault.lead)

    def _further(self, runs: int) -> Iterator[Any]:
        """All kinds of pair in turn, so that a small budget reaches some of each."""
        kinds: list[Iterator[Any]] = [self._climbing()]
        for games in self._searches:
            others = map(self._screen, games.others)
            kinds += [others, others, (self._screen(game) for game, _ in games.lone)]
            kinds += [self._far_out(games), *map(self._breaking, games.chains)] * bool(runs)
        live = list(kinds)
        while live:
            for kind in list(live):
                if next(kind, _DONE) is _DONE:
                    live.remove(kind)
                else:
                    yield

    def _climbing(self) -> Iterator[None]:
        neighbours, games = self._setting.neighbours, self._searches[0]
        leads = [
            lead for lead in self._screened.values() if lead and isinstance(lead.pair.game, Edit)
        ]
        leads = [
            lead for lead in leads if lead.difference in (Difference.CHARGES, Difference.MOVES)
        ]
        if neighbours and games.others and leads:
            start = max(leads, key=lambda lead: (float(f"{lead.loss:.4g}"), -lead.pair.rows))
            climb = Climb(neighbours.records, start.pair.game, self._measured)
            yield from climb.corners()
            yield from climb.edges([*self._holdings.held, *self._holdings.written])

    def _far_out(self, games: Games) -> Iterator[Any]:
        """Numbers past any likely bound, unless the target's work grows with them."""
        if not (games.reserve or games.limits):
            return
        self._tracer.target.spent += 2 * len(games.gauges)
        self._budget.spend(2 * len(games.gauges), "tracing")
        if any(work_grows(self._subject, game) for game in games.gauges):
            return
        for game in games.reserve:
            yield self._screen(game)
        for limit in games.limits:
            below = self._screen(limit.below, keep=False)
            yield
            across = self._screen(limit.across, keep=False)
            yield
            if below and across and across.loss >= max(1, _JUMP * below.loss):
                yield self._screen(limit.game)

    def _breaking(self, chain: Chain) -> Iterator[Any]:
        """Halve the chain down to a step at which outputs come, go, or lose their noise."""

        def nature(place: int) -> Hashable:
            game = chain.link(min(place, chain.links - 1))
            return self._tracer.pairs.nature(
                game.tables(self._setting.domain)[place == chain.links]
            )

        # The shortest tables are among the other pairs, and their failures would hide a later step.
        low, high = min(2, chain.links - 1), chain.links
        first, last = nature(low), nature(high)
        while first != last and high - low > 1:
            yield
            middle = (low + high) // 2
            low, high = (middle, high) if nature(middle) == first else (low, middle)
        if first != last:
            yield self._screen(chain.link(low), thorough=True)

    def _measured(self, game: Edit, *, keep: bool = True) -> tuple[float, Hashable]:
        lead = self._screen(game, keep=keep)
        sized = lead and lead.difference in (Difference.CHARGES, Difference.MOVES)
        return (lead.loss, lead.effect) if lead and sized else (0.0, None)

    def _screen(self, game: Any, *, thorough: bool = False, keep: bool = True) -> PairLead | None:
        if _key(game) in self._screened and keep and not thorough:
            return self._screened[_key(game)]
        domain = self._setting.domain

        def tables() -> tuple[Any, Any]:
            self._shown = game, game.tables(domain)
            return self._shown[1]

        pair = TablePair(
            tables,
            _first_table(game, domain),
            getattr(game, "shared", len(domain)),
            game,
            made_up=(isinstance(game, Edit) and not game.rows)
            or (isinstance(game, Moves) and game.level is not None),
            public_move=not self._witnesses.moves_a_real_number(game),
        )
        lead = self._tracer.screen(pair, thorough=thorough, keep=keep)
        if keep:
            self._screened[_key(game)] = lead
        return lead

    def _refined(self, fault: TracedFault) -> Explanation:
        """Too little noise is an unbounded record, if the loss grows with the record."""
        why, neighbours, lead = fault.explanation, self._setting.neighbours, fault.lead
        sized = lead.difference in (Difference.CHARGES, Difference.MOVES)
        if not (neighbours and sized and why.cause in (Cause.NOISE, Cause.COMPOSITION)):
            return why
        if self._setting.given or not self._has_spare_runs:
            return why

        def loss(record: Any) -> float:
            pair = neighbours.pair(
                record, neighbours.ordinary, min(lead.pair.rows, neighbours.rows)
            )
            return self._measured(pair, keep=False)[0]

        def grows(near: Any, far: Any) -> bool:
            return 0 < _GROWTH * loss(near) < loss(far) and _GROWTH * loss(far) > lead.loss

        extreme, high = neighbours.records.extreme, neighbours.high
        sides = [grows(extreme(sign, reach=100), extreme(sign)) for sign in (1, -1)]
        if sum(sides) == 1:
            side = "large" if sides[0] else "very negative"
            message = f"Only one side is clipped: a {side} value moves the output without limit."
            return Explanation(Cause.CLIPPING, message, "Clip to both bounds.", why.location)
        if all(sides):
            message = "The larger a record's value, the further it moves the output, without limit."
            remedy = "Clip each value to public bounds, and scale the noise to them."
            return Explanation(Cause.SENSITIVITY, message, remedy, why.location)
        if self._setting.claim.unit and lead.loss > _GROWTH * loss(high):
            message = f"One person with many rows moves the output far more. {why.message}"
            remedy = "Cap each person's rows, keys and total, and scale the noise to that cap."
            return Explanation(Cause.SENSITIVITY, message, remedy, why.location)
        return why

    def _hinted(self, why: Explanation, lead: PairLead) -> Explanation:
        """Where a record of zeros does as much harm, only the table's size shows."""
        neighbours, game = self._setting.neighbours, lead.pair.game
        fits = neighbours and not neighbours.replacing and isinstance(game, Edit)
        if not (fits and neighbours and why.cause in _ABOUT_NOISE and self._has_spare_runs):
            return why
        zero = self._screen(
            replace(game, second=(neighbours.records.constant(0),)), thorough=True, keep=False
        )
        alike = zero and zero.difference is lead.difference and 2 * zero.loss > lead.loss
        return (
            replace(why, remedy=f"{why.remedy} {SIZE_HINT}")
            if alike and zero and zero.effect == lead.effect
            else why
        )

    @property
    def _has_spare_runs(self) -> bool:
        return not self._is_slow and self._tracer.target.left >= 3 * _LONGEST_STEP

    def _witness(self, lead: PairLead) -> dict[str, Any]:
        recipe: Recipe = lead.pair.game
        return {
            "summary": self._witnesses.describe(recipe),
            "pair": self._witnesses.to_dict(recipe),
            "table_sizes": self._witnesses.table_sizes(recipe),
        }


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
