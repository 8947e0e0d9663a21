"""Tests a claim with canaries: the engine searches the games, and confirms the best afresh."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from dpaudit.audit.core.evidence import Design
from dpaudit.audit.engine import goal
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import last_share
from dpaudit.audit.engine.search import CAREFUL, HOPEFUL, is_sure, ranked, search
from dpaudit.audit.model.candidate import LIKELY, QUICK_RUNS, CanaryCandidate, Played
from dpaudit.audit.model.games.game import CanaryGame, OneCanary
from dpaudit.audit.model.games.kept_rows import KeptRows
from dpaudit.audit.model.trainer import Trainer
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.runtime.runner import Runner

USUAL_RUNS, _MOST_RUNS = 100, 384
# The most runs that one family of games is searched with, and the usual runs that are judged.
_SEARCH_RUNS, _JUDGED_RUNS = 64, 64
# For a tight game, or one with one coin, that is set to win. A quarter refute ε = 1 at 99.9%.
_LONGEST = 288
# A tight game with few canaries gets up to four times that, for the coins that refute noise which
# is 25% low. One that shows nothing may end after the first runs.
_COINS_TO_REFUTE, _MOST_DOUBLINGS, _FIRST_RUNS = 12_000, 2, 36
# Of its share, the least that a look before the last gets.
_EARLY_LOOK = 0.06
# Of a cap on runs: 50 of 120 try nearly every game once.
_SEARCH_PART = 0.42
# Of the runs and the share that are left: what a game takes where another waits, and what one
# takes that may overflow and give way.
_BEFORE_ANOTHER, _BEFORE_OVERFLOW = 0.75, 0.9
_KEPT_ROWS_SHARE = 0.2
# Runs that are not judged, and show each canary's usual margin to a single run that is.
_CALIBRATION_RUNS = 16
# An advantage that is worth the runs of one more game.
_FAINT = 0.1
CONTROL_RUNS = 8


@dataclass
class CanaryTest:
    """The games that are played for one claim. `design`, if the user gave one, limits them."""

    runner: Runner[Trainer]
    trainer: Trainer
    budget: Budget
    design: Design | None
    cleared: bool = False
    """Whether a trace has cleared the claim, so that the canaries need not be enough for that."""
    candidates: list[CanaryCandidate] = field(default_factory=list)
    played: list[Played] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.budget.judge.claim is not None
        self.claim, self._most_runs = self.budget.judge.claim, _MOST_RUNS

    @property
    def refuted(self) -> bool:
        return any(played.ruling.refuted for played in self.played)

    @property
    def can_clear(self) -> bool:
        """Whether finding nothing says anything. Not every game bounds ε."""
        bounding = (one for one in self.played if _bounds_epsilon(one.game))
        return self.cleared or any(one.ruling.can_clear for one in bounding)

    def run(self, games: Iterable[CanaryGame]) -> None:
        """Raises `Stopped` if the clock cuts off any game but the last."""
        aim, level = goal.goal_for(self.claim), self.budget.level / 2
        self.candidates += [
            CanaryCandidate(game, number, self.runner, self.trainer, aim, self._reach(game), level)
            for number, game in enumerate(games)
            if self.design in (None, game.design) and self._is_of_use(game)
        ]
        for candidate in self.candidates:
            if isinstance(game := candidate.game, KeptRows):  # A few runs settle it.
                part = self._part(game.most_runs, of_cap=0.5)
                self._confirm(candidate, part.part(share=_KEPT_ROWS_SHARE, most=game.most_runs))
        self._search()
        current_clock().check()
        judged, waiting = self._part(_JUDGED_RUNS), self._worth_judging()
        while waiting:
            candidate = waiting.pop(0)
            self._judge(candidate, judged, is_last=not waiting)
            if candidate.error and not waiting and (other := self._best_to_clear()):
                waiting.append(other)

    def runs_to_clear(self, candidate: CanaryCandidate, share: float) -> float:
        """Those with which a look on this share can clear the claim."""
        if candidate.is_single:
            return 2 * goal.trials_to_clear(self.budget.judge, share)
        return goal.runs_to_clear(self.budget.judge, share, len(candidate.game))

    def _is_of_use(self, game: CanaryGame) -> bool:
        """From known weights many canaries beat one, which is for those who cannot have many."""
        needs_one = self.design is Design.INDEPENDENT or bool(self.trainer.attacks)
        return needs_one or not (game.fixes_weights and isinstance(game, OneCanary))

    @property
    def _is_over(self) -> bool:
        return self.budget.share < 1e-9 or (self.refuted and not self.budget.capped)

    def _search(self) -> None:
        """Family by family, since a few runs tell far more of many coins than of one."""

        capped = self.budget.part(_SEARCH_PART) if self.budget.capped else None
        searched = sorted((one for one in self.candidates if one.game.search_runs), key=_family)
        for _, members in groupby(searched, key=_family):
            rest = list(members)
            while rest and not self._is_over:
                part = capped.part(most=_SEARCH_RUNS) if capped else self._part(_SEARCH_RUNS)
                (lead,) = search(rest, partial(_advance, part), part, keep=1)
                if capped or not is_sure(lead):
                    break
                rest.remove(lead)
                self._try_now(lead)

    def _try_now(self, lead: CanaryCandidate) -> None:
        """The merit overrates a game that meets the claim exactly, so the search may go on."""
        failed = (one.candidate for one in self.played if _family(one.candidate) == _family(lead))
        if lead.game.design is not Design.ONE_RUN or self.design is not None:
            self._judge(lead, self._part(_JUDGED_RUNS), is_last=False)
        elif all(lead.advantage > one.advantage for one in failed):
            self._confirm(lead, self._part(QUICK_RUNS).part(share=1 - _BEFORE_ANOTHER))

    def _worth_judging(self) -> list[CanaryCandidate]:
        """Beating the claim says more than beating it from known weights, so that comes first."""
        waiting = self._waiting()
        best = [one for one in waiting if not one.game.fixes_weights][:1]
        likely = [one for one in best if _is_promising(one)]
        shown = [one for one in waiting if one.advantage > _FAINT]
        known = [one for one in waiting if one.game.fixes_weights]
        tight = [one for one in known if one.game.is_tight][:1]
        fixed = [one for one in known if one in tight or (one.is_single and one in shown)]
        last = self._best_to_clear((1 - _BEFORE_ANOTHER) ** len(fixed))
        order = [*likely, *fixed, *(one for one in best if one in shown or not last), last]
        return list(dict.fromkeys(filter(None, order)))

    def _best_to_clear(self, part: float = 1.0) -> CanaryCandidate | None:
        """The strongest attack may have too few coins for a large ε, where another has enough."""
        if self.can_clear or self._is_over:
            return None
        planned = int(part * (self.budget.left if self.budget.capped else _JUDGED_RUNS))
        share, needed = last_share(self.budget) * part * _BEFORE_OVERFLOW, {}
        for one in self._waiting():
            if not one.game.fixes_weights:
                needed[one] = self.runs_to_clear(one, share)
                if needed[one] <= max(planned, 0 if self.budget.capped else _JUDGED_RUNS):
                    return one
        return min(needed, key=needed.__getitem__, default=None)

    def _waiting(self) -> list[CanaryCandidate]:
        """Best first. Where the search saw nothing of a game, only a tight one has a chance."""
        searched = (one for one in self.candidates if one.playable and one.game.search_runs)
        waiting = ranked([one for one in searched if not one.judged], CAREFUL)
        return sorted(waiting, key=lambda one: not (one.game.is_tight or one.advantage > _FAINT))

    @property
    def _room(self) -> int:
        return self._most_runs - CONTROL_RUNS - self.budget.spent

    def _judge(self, candidate: CanaryCandidate, judged: Budget, *, is_last: bool) -> None:
        """Confirm it on its part of the `judged` runs, and on more where it takes that."""
        game, candidate.judged = candidate.game, True
        if self._is_over:
            return None
        if not judged.capped:  # An earlier game may have left runs that were added for it alone.
            judged = judged.part(most=max(_JUDGED_RUNS - judged.spent, _JUDGED_RUNS // 4))
        if is_last:
            part = judged.part(share=_BEFORE_OVERFLOW if game.may_overflow else 1.0)
        else:
            part = judged.part(_BEFORE_ANOTHER, _BEFORE_ANOTHER)
        if self.design is Design.ONE_RUN:
            if (spare := min(_CALIBRATION_RUNS, part.left - 1) // 2 * 2) >= game.search_runs:
                candidate.learn(spare, part)
            return self._confirm(candidate, part.part(most=1))
        room = self._room - (0 if is_last else _JUDGED_RUNS // 4)
        on_trial = None if part.capped else self._trial_runs(candidate, part.share)
        if on_trial:
            part.extend(candidate.reach - part.left)
        elif _is_promising(candidate) and candidate.reach > _JUDGED_RUNS:
            part.extend(min(candidate.reach, room) - part.left)
        if not (game.fixes_weights or part.capped or self.can_clear):
            needed = self.runs_to_clear(candidate, last_share(part))
            part.extend(int(needed) - part.left if needed <= room else 0)
        controls = part.capped and may_show_size(game) and part.left > 4 * CONTROL_RUNS
        part = part.part(most=part.left - controls * CONTROL_RUNS)
        self._confirm(candidate, part, on_trial=on_trial)
        self._most_runs += max(0, part.spent - _LONGEST) if on_trial else 0
        return None

    def _trial_runs(self, candidate: CanaryCandidate, share: float) -> int | None:
        """The runs after which a tight game may end, since the search sees too little of one."""
        game = candidate.game
        if not game.is_tight:
            return None
        if _is_promising(candidate):
            return _LONGEST
        if game.fixes_weights:
            return _FIRST_RUNS
        if any(one.game.is_tight for one in self.played):
            return None
        needed = 0 if self.can_clear else self.runs_to_clear(candidate, share * _EARLY_LOOK)
        return 2 * _FIRST_RUNS if needed <= 2 * _FIRST_RUNS else None

    def _confirm(
        self, candidate: CanaryCandidate, budget: Budget, *, on_trial: int | None = None
    ) -> None:
        current_clock().check()
        if played := candidate.confirm(budget, on_trial=on_trial):
            self.played = [*(one for one in self.played if one.candidate is not candidate), played]

    def _part(self, runs: int, of_cap: float = 1.0) -> Budget:
        """So many runs, or under a cap this part of what is left."""
        if self.budget.capped:
            return self.budget.part(of_cap)
        runs = max(0, min(runs, self._most_runs - self.budget.spent))
        self.budget.extend(runs - self.budget.left)
        return self.budget.part(most=runs)

    def _reach(self, game: CanaryGame) -> int:
        if self.design is Design.ONE_RUN:
            return 1
        if self.budget.capped:
            return int(self.budget.left * (1 - _SEARCH_PART))
        if game.is_tight:
            lacking = math.ceil(math.log2(_COINS_TO_REFUTE / _LONGEST / len(game)))
            return _LONGEST << max(0, min(lacking, _MOST_DOUBLINGS))
        return _LONGEST if isinstance(game, OneCanary) else _JUDGED_RUNS


def _family(candidate: CanaryCandidate) -> tuple[bool, bool]:
    return candidate.game.fixes_weights, candidate.is_single


def _is_promising(candidate: CanaryCandidate) -> bool:
    """A tight game seldom looks far beyond the claim, and seldom beyond it by chance."""
    return candidate.merit(HOPEFUL if candidate.game.is_tight else LIKELY) > 0


def _advance(budget: Budget, candidates: Sequence[CanaryCandidate], offered: int) -> None:
    for candidate in candidates:
        given = 0
        while 0 < (runs := candidate.wanted(offered - given, budget.capped)) <= budget.left:
            candidate.learn(runs, budget)
            given += runs
            if is_sure(candidate) and not budget.capped:
                return


def may_show_size(game: CanaryGame) -> bool:
    """Whether the attack could fire on the number of rows alone, which control runs would tell."""
    return isinstance(game, OneCanary) and game.tails is None and not game.fixes_weights


def _bounds_epsilon(game: CanaryGame) -> bool:
    return not game.fixes_weights and not isinstance(game, KeptRows)
