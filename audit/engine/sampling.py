"""The sampling audit: screens games, searches for the best attack, and confirms it on fresh runs.

It does so in attempts, each afresh and far longer than the last. So an audit has evidence early,
and can end as soon as it knows the fault. The last attempt has most of the runs and of the share.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from dpaudit.attacks.outputs.events import Event
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import (
    Confirmation,
    FrozenAttack,
    GameCandidate,
    advance,
    confirm_attacks,
)
from dpaudit.audit.engine.confirm import last_share
from dpaudit.audit.engine.game import Games
from dpaudit.audit.engine.goal import goal_for, trials_to_clear, trials_to_refute
from dpaudit.audit.engine.lone_keys import LoneKey, find_lone_key
from dpaudit.audit.engine.sampler import Sampler, runs_to_clear
from dpaudit.audit.engine.screening import VAST, Screening
from dpaudit.audit.engine.search import CAREFUL, HOPEFUL, search
from dpaudit.audit.runtime.clock import Stopped, current_clock

# The runs of the early attempts. The first refutes a gross leak at ε = 1 and 99.9%, and leaves
# room for the pilot and the diagnosis within 150 calls.
_ATTEMPTS = (112, 1000, 10_000, 60_000, 500_000)
# The whole is at least this many times an early attempt. Under a cap they only serve an audit that
# is stopped, so there are fewer.
_GROWTH, _GROWTH_IF_CAPPED = 4, 50
# A shorter attempt leaves out many games and blurs the cause, so only a gross leak ends it there.
_THOROUGH, _GROSS_ADVANTAGE = 10_000, 0.9
# Of the share that is left, for an early attempt that expects to refute, and for any other.
_EARLY_SHARE, _TOKEN_SHARE = 0.2, 0.02
_FEWEST_RUNS = 8
# Time in compiled code, in another program or in waiting is not counted when runs are planned. So
# where the user sets no limit, an attempt that would take this long is left out.
_LONGEST_ATTEMPT_SECONDS = 600
_DIAGNOSIS_RUNS, _DIAGNOSIS_PART = 1200, 0.08
_SEARCHING, _LEAST_SEARCHING = 0.45, 0.2
# A search's error falls with the root of its runs, and each run is lost to the verdict. The two
# balance where it grows as the 2/3 power of the whole. Up to here, rare leaks need its full part.
_AMPLE_RUNS = 5_000_000
# Trials beyond those that a perfect attack needs. They make up for one error.
_SPARE = 1.1
# Standard errors by which a rate is doubted: for a long shot, and for the choice among events.
_BOLD, _CHOOSING = 0.9, 2.2
_LONG_SHOT_LEAD, _LONG_SHOT_SHARE = 0.3, 0.25
# Of an attempt's runs: to look for a lone key, at most to confirm it, and at most to add for that.
_KEY_SEARCH, _KEY_CONFIRMATION, _KEY_EXTENSION = 0.25, 0.85, 4
_KEY_SHARE = 0.7
_MOST_TO_SHRINK = 4000

Describe = Callable[[Event, GameCandidate], str]
"""Puts an attack on a game into words that a report may hold."""


def attack_games(
    sampler: Sampler,
    searches: Sequence[Games],
    describe: Describe,
    budget: Budget | None = None,
    is_check: bool = False,
) -> list[Confirmation]:
    """Attack each set of games, with equal parts of the runs and of the share.

    A few runs are left for the diagnosis. What was seen but not proved is told to the judge.

    Args:
        budget: By default, all that the sampler has left.
        is_check: A trace has cleared the claim, so a pass does not rest on these games.

    Returns:
        For each set: what refutes, or else what came closest. An attack on outputs comes before
        one that makes the target fail.
    """
    budget = budget or sampler.budget
    left = budget.left
    each = (left - min(_DIAGNOSIS_RUNS, math.ceil(left * _DIAGNOSIS_PART))) // len(searches)
    attempts = [
        _Attempts(sampler, games, describe, budget.part(share=1 / len(searches), most=each))
        for games in searches
    ]
    growth = _GROWTH_IF_CAPPED if budget.capped else _GROWTH
    early = [runs for runs in _ATTEMPTS[:: 1 + budget.capped] if runs * growth <= each]
    unsettled, stopped = list(attempts) if each >= _FEWEST_RUNS else [], False
    started, too_slow = time.perf_counter(), False
    try:
        for runs in (*early, None):
            pace = (time.perf_counter() - started) / max(left - budget.left, 1)
            planned = sum(min(runs or each, one.runs_left) for one in unsettled)
            if too_slow := budget.left < left and _is_too_long(pace * planned, budget):
                sampler.runner.notes.append(
                    f"The target is slow, so the audit ended after {sampler.budget.spent:,} of the "
                    f"{sampler.budget.runs:,} runs planned. Give --runs or --time-limit for more."
                )
                break
            for one in unsettled:
                one.attempt(runs)
            if runs and not budget.capped:
                # A side channel is named only if it adds to the values' leak, which takes runs.
                gross = len(searches) == 1 and attempts[0].is_gross
                unsettled = [one for one in unsettled if not (gross or one.is_settled(runs))]
                if not unsettled and runs < _THOROUGH:
                    sampler.untested.add(
                        "Further faults, as the audit ended at the first gross one (add --runs)."
                    )
    except Stopped:
        stopped = True
        sampler.runner.notes.append(
            f"It had made {sampler.budget.spent:,} of the {sampler.budget.runs:,} runs planned."
        )
    if too_slow and left - budget.left < _THOROUGH:
        sampler.untested.add("Most of the search's pairs, as the audit ended early.")
    for one in attempts:
        one.tell_doubts(HOPEFUL if stopped else CAREFUL)
    if not all(one.latest for one in attempts):
        needed = max(runs_to_clear(budget.judge, len(searches)), 2 * sampler.budget.spent)
        budget.judge.cannot_clear(
            f"The audit ended before every search had a verdict. That takes about {needed:,} runs."
        )
    elif stopped and not is_check and not all(one.is_covered for one in attempts):
        # The smallest fault that a pass states would not hold for the pairs that were left out.
        budget.judge.cannot_clear(
            "The audit was stopped before it had tried all its pairs, and one of those could leak "
            "any amount. Give it more time, or choose a shorter search with --runs."
        )
    return [found for one in attempts for found in one.results]


def _is_too_long(seconds: float, budget: Budget) -> bool:
    unlimited = not budget.capped and math.isinf(current_clock().deadline)
    return unlimited and seconds > _LONGEST_ATTEMPT_SECONDS


class _Attempts:
    """The attempts on one set of games, and what they have found."""

    def __init__(self, sampler: Sampler, games: Games, describe: Describe, budget: Budget) -> None:
        assert budget.judge.claim is not None
        self._sampler, self._games, self._describe, self._budget = sampler, games, describe, budget
        self._curve, self._goal = budget.judge.claim.curve, goal_for(budget.judge.claim)
        self.latest: list[Confirmation] = []
        """Those of the last attempt that had any."""
        self._refuting: dict[bool, Confirmation] = {}
        """The last refutation by outputs, and the last by a failure."""
        self._unconfirmed: list[GameCandidate] = []
        self._doubt: str | None = None
        """About a lone key."""
        self._saw_failure = self._has_lead = self._tries_all = False
        self.is_covered = False
        """Whether its verdict is from an attempt that tried all the games that were planned."""

    @property
    def results(self) -> list[Confirmation]:
        return [self._refuting[fails] for fails in sorted(self._refuting)] or self.latest

    @property
    def runs_left(self) -> int:
        return self._budget.left

    @property
    def is_gross(self) -> bool:
        """Whether outputs all but name the table, and no failure is left to look into."""
        found = self._refuting.get(False)
        explained = True in self._refuting or not self._saw_failure
        return bool(found and explained and found.seen.tpr - found.seen.fpr >= _GROSS_ADVANTAGE)

    def is_settled(self, runs: int) -> bool:
        """Whether the claim is refuted, and an attempt of so many runs saw no other fault."""
        unproved = self._has_lead and False not in self._refuting
        return runs >= _THOROUGH and bool(self._refuting) and not unproved

    def attempt(self, runs: int | None) -> None:
        """An early attempt of so many runs, or the last, with all that is left."""
        # What is left to learn after a refutation is its cause, and any other fault.
        proved = False in self._refuting and not self._budget.capped
        most = runs or (_THOROUGH if proved else math.inf)
        sampler, budget = self._sampler, self._budget.part(most=most)
        size, best_share = budget.left, _EARLY_SHARE if runs else 1.0
        screening = Screening(sampler, self._games, self._goal, budget)
        field = self._unconfirmed = screening.candidates()
        self._saw_failure, self._tries_all = screening.saw_failure, screening.is_whole or not runs
        key = find_lone_key(sampler, self._games.lone, self._goal, budget.part(_KEY_SEARCH))
        level = budget.judge.level(last_share(budget) * best_share * _KEY_SHARE)
        wanted = key.runs_to_refute(self._curve, level) if key else 0
        self._doubt = key.doubt(self._curve, 2 * wanted) if key and wanted else None
        reserved = min(wanted, int(budget.left * _KEY_CONFIRMATION))
        leader = self._search(field, budget.part(most=budget.left - reserved), best_share)
        self._has_lead = leader.merit(CAREFUL) > 0
        found: list[Confirmation] = []
        if key and wanted and (key.is_rare or not leader.beats_claim()):
            spare = (budget.left - reserved) // 2 * key.is_clear
            reserved += spare + budget.extend(min(wanted - reserved, _KEY_EXTENSION * size))
            part = budget.part(share=best_share * _KEY_SHARE, most=reserved)
            self._record(found, self._confirm_key(key, part, wanted))
            if found and found[0].ruling.refuted:
                return
        finalists = [self._shrunk(one, budget) for one in _finalists(leader, field)]
        for_failure = self._runs_to_refute(budget.share / 2)
        if not runs and budget.left < 2 * for_failure:
            del finalists[1:]
        for at, one in enumerate(finalists):
            later = len(finalists) - at - 1
            # A failure needs few runs, so the attack beside it has most.
            own = budget.left - later * int(min(max(budget.left / 5, for_failure), budget.left / 2))
            if runs:
                part = self._early_part(one, own, 2 * runs)
            else:
                part = budget.part(share=1 / (1 + later), most=own)
            self._record(found, self._confirm(one, self._events(one, part), part))

    def _search(self, field: list[GameCandidate], budget: Budget, share: float) -> GameCandidate:
        """The best candidate. Where runs are scarce, it leaves what a gross leak would need."""
        spare = 1 - self._runs_to_refute(budget.share * share) / max(budget.left, 1)
        usual = _SEARCHING / max(budget.left / _AMPLE_RUNS, 1) ** (1 / 3)
        part = budget.part(min(spare, usual) if spare >= _LEAST_SEARCHING else usual)
        step = partial(advance, self._sampler, part)
        best = search(field, step, part, to_the_end=True)
        current_clock().check()
        verdict = budget.part(share=share)

        def promise(one: GameCandidate) -> tuple[float, float]:
            # In a few runs a fair game may look perfect too, but its sides lie less far apart.
            return round(one.merit(CAREFUL, _margin(one, verdict)), 6), min(one.strength, VAST)

        leader = max(best, key=promise)
        if not leader.runs:
            step([leader], 2)
        return leader

    def _runs_to_refute(self, share: float) -> float:
        trials = trials_to_refute(self._curve, self._budget.judge.level(share))
        return 2 * math.ceil(_SPARE * trials) if trials else math.inf

    def _early_part(self, candidate: GameCandidate, runs: int, most: int) -> Budget:
        """`runs`, or up to `most` if the verdict that the search expects needs more."""
        budget = self._budget
        if candidate.beats_claim(CAREFUL) and not budget.capped:
            share, needed = _EARLY_SHARE, self._runs_to_refute(budget.share * _EARLY_SHARE)
        else:
            share = _TOKEN_SHARE
            needed = 2 * trials_to_clear(budget.judge, budget.share * share)
        return budget.part(share=share, most=needed if runs < needed <= most else runs)

    def _record(self, found: list[Confirmation], one: Confirmation | None) -> None:
        if one is not None:
            found.append(one)
            # A failure that was seen stays a doubt until it has had fresh runs of its own.
            others = () if one.candidate.fails_on_one_side else self._unconfirmed
            self.latest, self._unconfirmed = found, [c for c in others if c.plainly_fails]
            self.is_covered |= self._tries_all or one.ruling.refuted
            if one.ruling.refuted:
                self._refuting[one.candidate.fails_on_one_side] = one
        current_clock().check()

    def _confirm(
        self, candidate: GameCandidate, events: dict[Event, float], budget: Budget
    ) -> Confirmation | None:
        attacks = [FrozenAttack(e, self._describe(e, candidate), own) for e, own in events.items()]
        # An earlier look would see no more than the attempt before, or could not refute.
        fewest = max(budget.left // 8, min(self._runs_to_refute(budget.share), budget.left) // 2)
        return confirm_attacks(self._sampler, budget, candidate, attacks, fewest=int(fewest))

    def _confirm_key(self, key: LoneKey, budget: Budget, wanted: int) -> Confirmation | None:
        if (found := self._confirm(key.candidate, {key.event: 1.0}, budget)) is None:
            return None
        if not found.ruling.refuted:
            self._doubt = key.doubt(self._curve, 2 * wanted, found.counts)
        return replace(found, on_lone_key=key.is_rare)

    def _events(self, candidate: GameCandidate, budget: Budget) -> dict[Event, float]:
        """The safest event, and perhaps a long shot that was seen too seldom to be sure of."""
        safe, bold = candidate.best(_CHOOSING, _margin(candidate, budget)), candidate.best(_BOLD)
        shot = candidate.distinguisher.own_value() if safe.merit <= self._goal.bar else None
        leads = bold.merit > max(self._goal.bar, safe.merit) + _LONG_SHOT_LEAD
        if shot is None and leads and bold.fpr < safe.fpr / 4:
            shot = bold.event
        if shot is None:
            return {safe.event: 1.0}
        return {safe.event: 1 - _LONG_SHOT_SHARE, shot: _LONG_SHOT_SHARE}

    def _shrunk(self, candidate: GameCandidate, budget: Budget) -> GameCandidate:
        """The smallest form of a game that leaks, which leaks about as clearly in the same way."""
        if not candidate.beats_claim():
            return candidate
        choice = candidate.best(CAREFUL)
        blatant = choice.tpr > 0.3 and choice.fpr < 0.003
        budget = budget.part(0.25 if blatant else 0.1)
        trials = min(candidate.runs, _MOST_TO_SHRINK // 20 if blatant else _MOST_TO_SHRINK)
        # Fewer runs show less, above all where an event never happens on one side.
        rates = np.array([choice.tpr * 0.7]), np.array([max(choice.fpr, 12 / trials)])
        needed = float(self._goal.merit(*rates)[0])
        screening = Screening(self._sampler, self._games, self._goal, budget)
        simpler = iter(self._games.simpler(candidate.game))
        while budget.left >= 2 * trials + 64 and (game := next(simpler, None)):
            (rival,) = screening.screened([game], 16)
            advance(self._sampler, budget, [rival], 2 * trials)
            alike = rival.fails_on_one_side == candidate.fails_on_one_side
            if alike and rival.beats_claim() and rival.best(CAREFUL).merit >= needed:
                candidate, simpler = rival, iter(self._games.simpler(game))
        return candidate

    def tell_doubts(self, caution: float) -> None:
        """Keep the judge from clearing a leak that was seen, on too few runs to prove it."""
        if self._refuting:
            return
        judge = self._budget.judge
        seen = any(self._goal.excess(one.counts, caution) > 0 for one in self.latest)
        if self._doubt:
            judge.cannot_clear(self._doubt)
        elif seen or any(one.beats_claim() for one in self._unconfirmed):
            judge.cannot_clear(
                "An attack seems to beat the claim, but its fresh runs were too few to prove that. "
                f"About {4 * self._sampler.budget.spent:,} runs would settle it."
            )


def _margin(candidate: GameCandidate, verdict: Budget) -> float:
    """What the judge will take off on that budget's runs, in standard errors of the search."""
    errors = -float(ndtri(verdict.judge.level(last_share(verdict)) / 2))
    return round(errors * min(1.0, math.sqrt(2 * candidate.runs / max(verdict.left, 1))), 1)


def _finalists(leader: GameCandidate, field: list[GameCandidate]) -> list[GameCandidate]:
    """A game on which the target plainly fails is confirmed beside the leader, or in its place."""
    failing = next((one for one in field if one.plainly_fails), None)
    if failing is None or leader.fails_on_one_side:
        return [leader]
    return [leader, failing] if leader.beats_claim() else [failing]
