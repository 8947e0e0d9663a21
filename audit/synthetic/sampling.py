"""Has the engine confirm each lead, or else search all games, and names what it refutes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from scipy.special import bdtrc

from dpaudit.audit.core.judge import Premise
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import FEWEST_RUNS, Budget
from dpaudit.audit.engine.candidate import (
    Confirmation,
    FrozenAttack,
    GameCandidate,
    confirm_attacks,
)
from dpaudit.audit.engine.confirm import last_share
from dpaudit.audit.engine.game import Games
from dpaudit.audit.engine.goal import goal_for, trials_to_refute
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.engine.sampling import attack_games
from dpaudit.audit.runtime.clock import Stopped, current_clock
from dpaudit.audit.synthetic.diagnosis import diagnose
from dpaudit.audit.synthetic.games import GameMaker, TargetGame
from dpaudit.audit.synthetic.leads import Lead, LeadFinder
from dpaudit.audit.synthetic.leaks import Leak, LeakDiagnosis
from dpaudit.audit.synthetic.summaries import (
    FEWEST_FITS,
    Summaries,
    describe,
    sensitivity,
    statistics_in,
)
from dpaudit.audit.trace.examination import TracedFault

_OF_NOISE = {Cause.NOISE: Leak.TOO_LITTLE_NOISE, Cause.COMPOSITION: Leak.BUDGET}
# A lead's part of the share that is left, and its part where the runs allow for no second one.
_LEAD_SHARE, _ONLY_LEAD_SHARE, _RUNS_FOR_ONE_LEAD = 0.3, 0.8, 300
# A lead may add this many runs to the plan. Under a cap it gets at least these, for a good bound.
_MOST_ADDED, _USEFUL_RUNS = 30_000, 400
# Fresh fits that refute nothing still keep an audit from clearing: if their rates are this many
# standard errors past the claim, which a generator right at it is in about 1 audit of 300, or if
# they have this many hits and no false alarm.
_SUSPECT_CAUTION, _SUSPECT_HITS, _UNLIKELY = 2.0, 5, 0.01
# For the sensitivity of the user's own rows: fits on each side, and as a part of the audit's runs.
_OWN_FITS, _OWN_PART = 60, 1 / 16


class SamplingAudit:
    """Tells the synthetic tables of two neighbours apart."""

    def __init__(self, sampler: Sampler, budget: Budget, games: GameMaker) -> None:
        assert budget.judge.claim is not None
        self._sampler, self._budget, self._games = sampler, budget, games
        self._claim, self._names = budget.judge.claim, games.values.names
        self._finder = LeadFinder(sampler, budget, games, goal_for(self._claim))
        self._premise: Premise | None = None
        self._leaks: dict[Leak, tuple[Confirmation, TargetGame, LeakDiagnosis]] = {}
        self._measured: dict[str, Summaries] = {}

    def run(self, traced: Sequence[TracedFault]) -> Section:
        """Accuse the generator of each leak that is proved, and measure its sensitivity.

        Args:
            traced: What the trace has refuted. Only a cap on runs then asks for more.
        """
        judge = self._budget.judge
        try:
            if self._budget.capped or not traced:
                self._attack()
        except Stopped:
            judge.cannot_clear("The audit was stopped before it had searched all games.")
        self._accuse(traced)
        if not self._budget.capped and (traced or self._leaks):
            self._sampler.untested.add("Further faults, as the audit ended at the first.")
        spent = self._sampler.budget.spent
        fits = min(_OWN_FITS, int(spent * _OWN_PART), self._budget.left // 2)
        with suppress(Stopped):
            if fits >= FEWEST_FITS:
                own = self._finder.fit(self._games.own(), fits, "measuring sensitivity")
                self._measured["your own"] = own
        return sensitivity(self._measured, judge.level(1))

    def _accuse(self, traced: Sequence[TracedFault]) -> None:
        """Counted rates assume less, so a fault that both show takes just its line from a trace."""
        judge, values = self._budget.judge, self._games.values
        line = traced[0].explanation.location if traced else None
        for leak in filter(self._leaks.__contains__, Leak):
            found, game, diagnosis = self._leaks[leak]
            witness = game.witness(values) | diagnosis.witness(self._names)
            where = line if leak in _OF_NOISE.values() else None
            judge.accuse(found.ruling, *diagnosis.explain(self._names), witness, where)
        for fault in () if self._leaks.keys() & _OF_NOISE.values() else traced:
            why = fault.explanation
            diagnosis = LeakDiagnosis(_OF_NOISE.get(why.cause, Leak.UNEXPLAINED))
            witness = fault.lead.pair.game.witness(values) | diagnosis.witness(self._names)
            judge.accuse(fault.ruling, why.cause, why.message, why.remedy, witness, why.location)

    def _attack(self) -> None:
        self._follow(self._finder.gross())
        if Leak.SIZE in self._leaks:
            # Every statistic now betrays the size, so other faults show only at equal sizes.
            twice = "the claim, for a removal and then an addition,"
            self._premise = Premise(self._claim.curve.group(2), twice)
            self._finder.games = replace(self._games, replaces=True)
            self._follow(self._finder.gross())
        if not self._leaks:
            self._follow(self._finder.subtle())
        # A lead that has used up the runs is all that there is to judge by.
        if not self._leaks and (self._budget.left >= FEWEST_RUNS or not self._measured):
            games = self._games.for_search(self._finder.promising)
            if self._budget.left < _RUNS_FOR_ONE_LEAD / 2:  # Too few to choose among games.
                games = Games(games.core[:1])
            for found in attack_games(
                self._sampler, [games], lambda event, _: describe(event, self._names), self._budget
            ):
                assert isinstance(found.game, TargetGame)
                self._diagnosed(found, Summaries(found.game, self._games.values, found.sides))

    def _follow(self, leads: Iterable[Lead]) -> None:
        """Confirm one after another, until one refutes the claim and hides no graver fault."""
        for lead in leads:
            found = self._confirmed(lead)
            if found is not None:
                fresh = replace(lead.outputs, sides=found.sides)
                diagnosis = self._diagnosed(found, fresh + lead.outputs)
                if not found.ruling.refuted:
                    self._doubt(found, fresh, diagnosis)
                elif not fresh.has_failures:
                    return
                else:
                    self._finder.ignores_failures = True
            current_clock().check()

    def _confirmed(self, lead: Lead) -> Confirmation | None:
        budget, curve = self._budget, (self._premise or self._claim).curve
        only = budget.left < _RUNS_FOR_ONE_LEAD
        share = _ONLY_LEAD_SHARE if only else _LEAD_SHARE
        level = budget.judge.level(last_share(budget) * share)
        needed = 2 * (trials_to_refute(curve, level, lead.tpr, lead.fpr) or 0)
        runs = int(budget.left * (1 if only else lead.part))
        if needed and not lead.fpr and budget.capped:
            runs = min(runs, max(needed, min(_USEFUL_RUNS, budget.left // 4)))
        elif needed and not budget.capped and needed <= _MOST_ADDED / 2:
            # Runs to spare cost nothing where the lead holds, since its looks then end early.
            runs = 2 * needed if not lead.fpr else max(runs, 2 * needed)
            budget.extend(runs - int(budget.left * lead.part))
        return confirm_attacks(
            self._sampler,
            budget.part(share=share, most=runs),
            GameCandidate(lead.outputs.game, self._finder.goal),
            [FrozenAttack(lead.event, describe(lead.event, self._names))],
            premise=self._premise,
            fewest=trials_to_refute(curve, level),
        )

    def _diagnosed(self, found: Confirmation, outputs: Summaries) -> LeakDiagnosis:
        diagnosis = diagnose(outputs, self._finder.goal, found.event.binning.view.features)
        if not self._leaks:
            self._measured["worst case"] = outputs
        if found.ruling.refuted:
            self._leaks.setdefault(diagnosis.leak, (found, outputs.game, diagnosis))
        return diagnosis

    def _doubt(self, found: Confirmation, fresh: Summaries, diagnosis: LeakDiagnosis) -> None:
        """Note fresh fits that look like a leak, though they do not prove one."""
        curve, counts = (self._premise or self._claim).curve, found.counts
        hits, alarms, fits = counts.true_positives, counts.false_positives, counts.members
        read = {at for s in statistics_in(found.event.binning.view.features) for at in s.columns}
        made_up = read.intersection(fresh.values.unguessable(fresh.game.target))
        telling = not alarms and hits >= (1 if made_up else _SUSPECT_HITS)
        beyond_delta = telling and bdtrc(hits - 1, fits, curve.tpr(0.0)) < _UNLIKELY
        if not beyond_delta and goal_for(curve).excess(counts, _SUSPECT_CAUTION) <= 0:
            return
        level = self._budget.judge.level(_LEAD_SHARE / 2)
        needed = trials_to_refute(curve, level, hits / fits, alarms / fits)
        runs = f"about --runs {10 * max(needed, fits)}" if needed else "more than can be drawn"
        self._budget.judge.cannot_clear(
            f"Suspected, but not proved: {diagnosis.explain(self._names)[1]} That showed in "
            f"{hits:,} of {fits:,} fits on one table and in {alarms:,} on the other. Refuting "
            f"this claim needs {runs}."
        )
