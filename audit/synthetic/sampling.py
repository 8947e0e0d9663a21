"""Has the engine confirm each lead, or else search all games, and names what it refutes."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.special import bdtrc

from dpaudit.audit.core.evidence import Counts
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
from dpaudit.audit.engine.goal import goal_for, trials_to_clear, trials_to_refute
from dpaudit.audit.engine.sampler import Sampler, runs_to_clear
from dpaudit.audit.engine.sampling import attack_games
from dpaudit.audit.engine.search import HOPEFUL
from dpaudit.audit.runtime.clock import Stopped, current_clock
from dpaudit.audit.synthetic.diagnosis import diagnose
from dpaudit.audit.synthetic.games import GameMaker, TargetGame
from dpaudit.audit.synthetic.groups import RUNS_TO_LEARN, GroupCandidate, GroupGame, GroupSearch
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
from dpaudit.theory import Curve

_OF_NOISE = {Cause.NOISE: Leak.TOO_LITTLE_NOISE, Cause.COMPOSITION: Leak.BUDGET}
# A lead's part of the share that is left, and its part where the runs allow for no second one.
_LEAD_SHARE, _ONLY_LEAD_SHARE, _RUNS_FOR_ONE_LEAD = 0.3, 0.8, 300
# A lead may add this many runs to the plan. Under a cap it gets at least these, for a good bound.
_MOST_ADDED, _USEFUL_RUNS = 30_000, 400
# Fresh fits that refute nothing still keep an audit from clearing: if their rates are this many
# standard errors past the claim, which a generator right at it is in about 1 audit of 300, or if
# they have this many hits and no false alarm.
_SUSPECT_CAUTION, _SUSPECT_HITS, _UNLIKELY = 2.0, 5, 0.01
# The search of all games keeps half of the runs, up to this many, and always this part of them.
_SEARCH_RUNS, _SEARCH_PART = 1000, 1 / 8
# Where the runs are too few to clear the claim, the leads still get this part of them.
_LEAST_FOR_LEADS = 0.2
# A group's search has this part of its runs. More than so many no longer improve its score.
_LEARNING_PART, _MOST_LEARNING = 1 / 4, 800
# Of what is left, for a group that is expected to refute.
_LIKELY_PART = 0.8
# Its noise overlaps, so it has false alarms even where a few fits showed none.
_LEAST_FPR = 0.005
# On each side, for a diagnosis. Every lead leaves them.
_CONTROL_FITS = 2
# For each measurement of sensitivity: fits on each side, and as a part of the audit's runs.
_OWN_FITS, _OWN_PART = 60, 1 / 16


class SamplingAudit:
    """Tells the synthetic tables of two neighbours apart."""

    def __init__(self, sampler: Sampler, budget: Budget, games: GameMaker) -> None:
        assert budget.judge.claim is not None
        self._sampler, self._budget, self._games = sampler, budget, games
        self._claim, self._names = budget.judge.claim, games.values.names
        self._finder = LeadFinder(sampler, budget, games, goal_for(self._claim))
        self._runs_to_clear = runs_to_clear(budget.judge)
        self._premise: Premise | None = None
        self._leaks: dict[Leak, tuple[Confirmation, TargetGame | GroupGame, LeakDiagnosis]] = {}
        self._measured: dict[str, Summaries] = {}

    def run(self, traced: Sequence[TracedFault]) -> Section:
        """Accuse the generator of each leak that is proved, and measure its sensitivity.

        Args:
            traced: What the trace has refuted. Only a cap on runs then asks for more.
        """
        judge = self._budget.judge
        if traced or self._budget.left < 2 * trials_to_clear(judge, 1.0):
            self._runs_to_clear = 0  # Nothing can clear the claim, so no runs are kept for that.
        try:
            if self._budget.capped or not traced:
                self._attack()
        except Stopped:
            judge.cannot_clear("The audit was stopped before it had searched all games.")
        self._accuse(traced)
        if not self._budget.capped and (traced or self._leaks):
            self._sampler.untested.add("Further faults, as the audit ended at the first.")
        spent = self._sampler.budget.spent
        games = {"worst case": self._games.odd_one()} if self._leaks else {}
        with suppress(Stopped):
            for name, game in (games | {"your own": self._games.own()}).items():
                fits = min(_OWN_FITS, int(spent * _OWN_PART), self._budget.left // 2)
                if fits >= FEWEST_FITS and name not in self._measured:
                    stage = "measuring sensitivity"
                    self._measured[name] = self._finder.fit(game, fits, self._budget, stage)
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
        self._follow(self._finder.gross(self._for_leads()))
        if Leak.SIZE in self._leaks:
            # Every statistic now betrays the size, so other faults show only at equal sizes.
            twice = "the claim, for a removal and then an addition,"
            self._premise = Premise(self._claim.curve.group(2), twice)
            self._finder.games = replace(self._games, replaces=True)
            self._follow(self._finder.gross(self._for_leads()))
        if not self._leaks:
            self._follow(self._finder.subtle(self._for_leads()))
        if not self._leaks and self._group:
            self._attack_group(self._group)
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
        curve = (self._premise or self._claim).curve
        for lead in leads:
            # A faint lead may use up the runs and prove nothing, so a likelier attack goes first.
            if self._is_faint(lead) and self._group and self._group.beats_claim():
                self._attack_group(self._group)
                if self._leaks:
                    return
            only = self._budget.left < _RUNS_FOR_ONE_LEAD
            part, share = (1, _ONLY_LEAD_SHARE) if only else (lead.part, _LEAD_SHARE)
            budget = self._planned(curve, part, share, lead.tpr)
            if found := confirm_attacks(
                self._sampler,
                budget,
                GameCandidate(lead.outputs.game, self._finder.goal),
                [FrozenAttack(lead.event, describe(lead.event, self._names))],
                premise=self._premise,
                fewest=trials_to_refute(curve, budget.judge.level(last_share(budget))),
            ):
                fresh = replace(lead.outputs, sides=found.sides)
                diagnosis = self._diagnosed(found, fresh + lead.outputs)
                if not found.ruling.refuted:
                    read = statistics_in(found.event.binning.view.features)
                    made_up = fresh.values.unguessable(fresh.game.target)
                    unguessable = any(at in made_up for one in read for at in one.columns)
                    if _is_suspect(found.counts, curve, 1 if unguessable else _SUSPECT_HITS):
                        self._doubt(found.counts, curve, diagnosis)
                elif not fresh.has_failures:
                    return
                else:
                    self._finder.ignores_failures = True
            current_clock().check()

    def _is_faint(self, lead: Lead) -> bool:
        """Whether it has a rate, and one that the runs are unlikely to prove."""
        budget = self._budget
        if self._leaks or not lead.tpr or budget.left < _RUNS_FOR_ONE_LEAD:
            return False
        trials = trials_to_refute(self._claim.curve, budget.level * _LEAD_SHARE, lead.tpr)
        return not trials or (budget.capped and 2 * trials > budget.left * lead.part)

    @cached_property
    def _group(self) -> GroupCandidate | None:
        """The best group of targets, if the runs allow a search for one."""
        spare = self._for_groups()
        if spare.left < RUNS_TO_LEARN:
            return None
        runs = np.clip(spare.left * _LEARNING_PART, RUNS_TO_LEARN, _MOST_LEARNING)
        best = GroupSearch(self._sampler, spare.part(most=runs), self._games).best()
        current_clock().check()
        return best

    def _attack_group(self, group: GroupCandidate) -> None:
        """Where it refutes nothing, it still gives the best bound, and so has most of the runs."""
        self._group = None  # It has one turn.
        size, attacks = group.game.size, group.attacks()
        curve, candidate = self._claim.curve.group(size), GameCandidate(group.game, group.goal)
        candidate.distinguisher.sides = group.sides  # They order the report's ROC.

        def confirmed(part: float, tpr: float = 0.0, fpr: float = 0.0) -> Confirmation | None:
            budget = self._planned(curve, part, max(part, _LEAD_SHARE), tpr, max(fpr, _LEAST_FPR))
            fewest = trials_to_refute(curve, budget.judge.level(last_share(budget)))
            return confirm_attacks(
                self._sampler, budget, candidate, attacks, fewest=fewest, group=size
            )

        part = self._for_groups().left / max(self._budget.left, 1)
        if group.beats_claim():
            found = confirmed(max(part, _LIKELY_PART), 1 - group.errors, group.errors)
        else:
            found = confirmed(part)
        if found and not found.ruling.refuted and group.goal.excess(found.counts, HOPEFUL) > 0:
            # A few fits seldom reach suspicion, so rates that lean past the claim get more.
            again = confirmed(_LIKELY_PART, found.seen.tpr, found.seen.fpr)
            leans = not again or group.goal.excess(again.counts, 0.0) > 0
            if (leans or _is_suspect(found.counts, curve)) and not (again and again.ruling.refuted):
                self._doubt(found.counts, curve, group.diagnose(found.event, found.sides))
            found = again
        if found and found.ruling.refuted:
            diagnosis = group.diagnose(found.event, found.sides)
            self._leaks[diagnosis.leak] = found, group.game, diagnosis
        current_clock().check()

    def _for_leads(self) -> Budget:
        """The runs that the search of all games can do without, and still clear the claim."""
        left = self._budget.left
        return self._budget.part(most=max(left - self._runs_to_clear, left * _LEAST_FOR_LEADS))

    def _for_groups(self) -> Budget:
        left = self._budget.left
        kept = max(self._runs_to_clear, min(left // 2, _SEARCH_RUNS), left * _SEARCH_PART)
        return self._budget.part(most=max(left - kept, 0))

    def _planned(
        self, curve: Curve, part: float, share: float, tpr: float = 0.0, fpr: float = 0.0
    ) -> Budget:
        """These parts of what is left, or the runs that an attack with these rates needs."""
        budget = self._budget
        level = budget.judge.level(last_share(budget) * share)
        needed = 2 * (trials_to_refute(curve, level, tpr, fpr) or 0)
        runs = planned = min(int(budget.left * part), budget.left - 2 * _CONTROL_FITS)
        if needed and not fpr and budget.capped:
            runs = min(runs, max(needed, min(_USEFUL_RUNS, budget.left // 4)))
        elif needed and not budget.capped and needed <= _MOST_ADDED / 2:
            # Runs to spare cost nothing where the lead holds, since its looks then end early.
            runs = 2 * needed if not fpr else max(runs, 2 * needed)
            budget.extend(runs - planned)
        return budget.part(share=share, most=max(runs, 0))

    def _diagnosed(self, found: Confirmation, outputs: Summaries) -> LeakDiagnosis:
        read, control = found.event.binning.view.features, partial(self._control, outputs.game)
        diagnosis = diagnose(outputs, self._finder.goal, read, control)
        if not self._leaks:
            self._measured["worst case"] = outputs
        if found.ruling.refuted:
            self._leaks.setdefault(diagnosis.leak, (found, outputs.game, diagnosis))
        return diagnosis

    def _control(self, game: TargetGame) -> Summaries | None:
        with suppress(Stopped):
            if self._budget.left >= 2 * _CONTROL_FITS:
                alone = self._games.alone(game.target)
                return self._finder.fit(alone, _CONTROL_FITS, self._budget, "diagnosing")
        return None

    def _doubt(self, counts: Counts, curve: Curve, diagnosis: LeakDiagnosis) -> None:
        hits, alarms, fits = counts.true_positives, counts.false_positives, counts.members
        level = self._budget.judge.level(_LEAD_SHARE / 2)
        needed = trials_to_refute(curve, level, hits / fits, alarms / fits)
        runs = f"about --runs {10 * max(needed, fits)}" if needed else "more than can be drawn"
        self._budget.judge.cannot_clear(
            f"Suspected, but not proved: {diagnosis.explain(self._names)[1]} That showed in "
            f"{hits:,} of {fits:,} fits on one table and in {alarms:,} on the other. Refuting "
            f"this claim needs {runs}."
        )


def _is_suspect(counts: Counts, curve: Curve, fewest_hits: float = math.inf) -> bool:
    """Whether fresh fits look like a leak. So do `fewest_hits` with no false alarm."""
    hits = counts.true_positives
    telling = not counts.false_positives and hits >= fewest_hits
    if telling and bdtrc(hits - 1, counts.members, curve.tpr(0.0)) < _UNLIKELY:
        return True
    return goal_for(curve).excess(counts, _SUSPECT_CAUTION) > 0
