"""Brings a trace into the audit of a function: its findings, and how much sampling must follow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import Confirmation
from dpaudit.audit.engine.game import Channel, Games
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.mechanism.diagnosis import SIZE_HINT
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Edit, Recipe
from dpaudit.audit.mechanism.traced_search import TracedSearch
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.runtime.clock import Stopped, current_clock
from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.trace.diagnosis import Explanation
from dpaudit.audit.trace.examination import TracedFault
from dpaudit.audit.trace.runs import OutOfRunsError, UntraceableError
from dpaudit.audit.trace.screening import Difference, PairLead
from dpaudit.theory import ParameterError

_SAMPLING_AFTER_A_PASS = 150
# After a pass, this part of the planned runs is about 3 s of counted work. Time that is spent in
# compiled code or in waiting is not counted, and may not take longer than this.
_SAMPLED_PART, _LONGEST_SAMPLING_SECONDS = 30, 30
# A record ten times as large, or a person with more rows, costs this much more if nothing caps it.
_GROWTH = 3
_ABOUT_NOISE = (Cause.NOISE, Cause.SENSITIVITY, Cause.CLIPPING, Cause.COMPOSITION, Cause.RANDOMNESS)
_SLOW = "The target is slow, so the trace tried few pairs. Give --runs for more."
_STOPPED_TRACING = "The audit was stopped before it had traced all its pairs. Give it more time."
_STOPPED_SAMPLING = (
    "The moves under the noise add up to more than the claim, so only sampling can clear it, and "
    "that was stopped early. Give it more time."
)


class Tracing:
    """The traced part of one audit. Where the target cannot be traced, it does nothing."""

    def __init__(
        self, sampler: Sampler, setting: Setting, searches: Sequence[Games], *, black_box: bool
    ) -> None:
        self._setting, self._budget = setting, sampler.budget
        self._subject, self._judge = sampler.pilot.subject, sampler.budget.judge
        traced = [games for games in searches if games.channel is Channel.VALUES]
        self._search = TracedSearch(sampler, setting, traced)
        self._tracer = self._search.tracer
        self._is_all = len(traced) == len(searches) and not self._subject.attacks
        self._active = bool(traced) and not (black_box or self._subject.is_program)
        self._searched = self._stopped = self._contradicted = False
        self._notes: list[str] = []
        self._explanations: dict[PairLead, Explanation] = {}
        self.untested: list[str] = []

    @property
    def clears(self) -> bool:
        return self._active and self._searched and self._tracer.can_clear

    @property
    def suffices(self) -> bool:
        """Whether it has cleared all that the audit tests."""
        return self._is_all and self.clears

    def trace(self) -> Budget | None:
        """What is then left to the sampling attacks, if they are to run at all."""
        budget, target = self._budget, self._tracer.target
        if self._active:
            with self._running():
                self._search.run()
                self._searched = True
                self._explain()
            self._notes += [_SLOW] * (self._active and target.is_slow)
        refuted = self._tracer.has_refuted
        if not (self._is_all and (refuted or self.clears)):
            return budget
        if budget.capped and not self._stopped:
            return budget if budget.left >= _SAMPLING_AFTER_A_PASS else None
        if refuted:
            self.untested.append("Further faults, as the audit ended at the first (add --runs).")
        if refuted or target.is_slow or self._stopped:
            return None
        if self._tracer.skipped_long_tables:
            return budget
        runs = budget.runs // _SAMPLED_PART
        if runs * target.fastest > _LONGEST_SAMPLING_SECONDS:
            runs = 0
        return budget.part(most=max(runs, _SAMPLING_AFTER_A_PASS))

    def follow_up(self, found: Sequence[Confirmation]) -> None:
        """A pass must also cover the pairs that sampling thinks most of."""
        if self.clears and not any(one.ruling.refuted for one in found):
            with self._running():
                self._search.cover([one.game for one in found])
                self._explain()

    def accuse(self, sampled: Sequence[Confirmation]) -> None:
        """Of the faults that sampling has not shown too, since counted rates assume less."""
        values = (one for one in sampled if one.candidate.channel is Channel.VALUES)
        shown = {one.candidate.fails_on_one_side for one in values if one.ruling.refuted}
        self._contradicted = bool(shown)
        for fault in sorted(self._tracer.faults, key=lambda one: one.lead.difference):
            fails = fault.explanation.cause not in _ABOUT_NOISE
            is_new = fault.lead.difference is Difference.FAILURE if False in shown else not fails
            if not shown or (is_new and fails not in shown):
                why = self._explanations.get(fault.lead, fault.explanation)
                witness = self._witness(fault.lead)
                witness |= {"channel": Channel.VALUES.value} if "pair" in witness else {}
                self._judge.accuse(
                    fault.ruling, why.cause, why.message, why.remedy, witness, why.location
                )

    def conclude(self) -> Section:
        """The bill. The judge learns here of a pass, or of a doubt."""
        notes, tracer = Section(notes=tuple(self._notes)), self._tracer
        if not self._active:
            return notes
        section = tracer.conclude(searched=self._searched, contradicted=self._contradicted)
        if not (tracer.faults or self._contradicted):
            if self._stopped and not self._searched:
                self._judge.cannot_clear(_STOPPED_TRACING)
            elif current_clock().cut_short and tracer.overspending:
                self._judge.cannot_clear(_STOPPED_SAMPLING)
        lead, _ = tracer.costliest() or (None, None)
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
            with preserved_random_state(), Watchdog(self._search.outline) as self._search.watchdog:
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

    def _explain(self) -> None:
        """A few more pairs may tell the cause of a fault better."""
        for fault in self._tracer.faults:
            lead = fault.lead
            is_new = lead not in self._explanations and lead.pair.steps == 1
            if is_new and self._setting.neighbours and self._search.spare_runs():
                self._explanations[lead] = self._hinted(self._refined(fault), lead)

    def _refined(self, fault: TracedFault) -> Explanation:
        """Too little noise is an unbounded record, if the loss grows with the record."""
        why, neighbours, lead = fault.explanation, self._setting.neighbours, fault.lead
        of_amount = lead.is_sized and why.cause in (Cause.NOISE, Cause.COMPOSITION)
        if not (neighbours and of_amount) or self._setting.given:
            return why

        def loss(record: Any) -> float:
            rows = min(lead.pair.rows, neighbours.rows)
            pair = neighbours.pair(record, neighbours.ordinary, rows)
            return self._search.measured(pair, keep=False)[0]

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
        adds = neighbours and not neighbours.replacing and isinstance(game, Edit)
        if not (adds and neighbours and why.cause in _ABOUT_NOISE and self._search.spare_runs()):
            return why
        zeros = replace(game, second=(neighbours.records.constant(0),))
        zero = self._search.screen(zeros, thorough=True, keep=False)
        if zero and (zero.difference, zero.effect) == (lead.difference, lead.effect):
            return replace(why, remedy=why.remedy + f" {SIZE_HINT}" * (2 * zero.loss > lead.loss))
        return why

    def _witness(self, lead: PairLead) -> dict[str, Any]:
        """Tables that are two steps apart are no pair to replay."""
        recipe: Recipe = lead.pair.game
        witnesses = Witnesses(self._setting.domain, self._setting.claim)
        summary = {"summary": witnesses.describe(recipe)}
        if lead.pair.steps > 1:
            return summary
        sizes = witnesses.table_sizes(recipe)
        return summary | {"pair": witnesses.to_dict(recipe), "table_sizes": sizes}
