"""Tests a claim with canaries: the engine searches the games, and confirms the best afresh."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from scipy import special

from dpaudit.attacks import roc
from dpaudit.attacks.models.coins import CoinAttack
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.attacks.outputs.events import wilson
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Design, Evidence, Scores
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm, last_share
from dpaudit.audit.engine.goal import goal_for, trials_to_clear
from dpaudit.audit.engine.search import CAREFUL, is_sure, ranked, search
from dpaudit.audit.model.games.game import CanaryGame, RunOutput, play
from dpaudit.audit.model.games.kept_rows import KeptRows
from dpaudit.audit.model.trainer import Stream, Trainer
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.runtime.runner import Runner

USUAL_RUNS, _MOST_RUNS = 100, 384
# The most runs that one family of games is searched with, and the usual runs that are judged.
_SEARCH_RUNS, _JUDGED_RUNS = 64, 64
# For a game with few coins that is set to win. A quarter of them refute ε = 1 at 99.9%.
_LONGEST = 288
# Of a cap on runs: 40 of 96 try every game once.
_SEARCH_PART = 0.42
# Of the runs and the share that are left: what a game takes where another waits, and what one
# takes that may overflow and give way.
_BEFORE_ANOTHER, _BEFORE_OVERFLOW = 0.75, 0.9
_KEPT_ROWS_SHARE = 0.2
# These refute a gross leak with many coins a run.
_QUICK_RUNS = 16
# Runs that are not judged, and show each canary's usual margin to a single run that is.
_CALIBRATION_RUNS = 16
# Standard errors by which rates are doubted, where the question is only how to spend runs.
_LIKELY = 2.0
# An advantage that is worth the runs of a game from fixed weights.
_FAINT = 0.1
# On each side. The default runs toss fewer on a table of 500 rows.
_MOST_COINS = 50_000
CONTROL_RUNS = 8


class CanaryCandidate:
    """A game, with the attacks that its search runs have shown.

    Args:
        reach: The runs that it would be judged on, at `level`, if it were set to win.
    """

    def __init__(
        self, game: CanaryGame, number: int, test: "CanaryTest", reach: int, level: float
    ) -> None:
        self.game, self.reach, self.judged = game, reach, False
        self.error: str | None = None
        """Why the game cannot be played."""
        self.rng = test.trainer.rng(Stream.COINS, number)
        self._test, self._number, self._level, self._runs = test, number, level, 0
        self._coins, self._outputs = np.empty((0, len(game)), dtype=bool), list[RunOutput]()
        self._attacks: Sequence[CoinAttack] = ()
        if len(game) > 1:  # Margins need no threshold, so even a single run can be judged.
            self._attacks = game.attacks(test.trainer, np.empty(0), self._coins)

    @property
    def playable(self) -> bool:
        return bool(self._attacks) and self.error is None

    @property
    def attack(self) -> CoinAttack:
        return max(self._attacks, key=lambda attack: round(self._excess(attack, CAREFUL), 6))

    @property
    def advantage(self) -> float:
        """The TPR less the FPR, both doubted by two standard errors."""
        return max(float(np.subtract(*attack.rates(_LIKELY)).max()) for attack in self._attacks)

    def merit(self, caution: float) -> float:
        if self.error or not self._outputs:
            return -math.inf
        return max(self._excess(attack, caution) for attack in self._attacks)

    def wanted(self, offered: int) -> int:
        """The search runs that are of use: its fewest, and more while an attack is unsettled."""
        if not self._outputs:
            return self.game.search_runs
        unsettled = self.playable and any(attack.unsettled for attack in self._attacks)
        return min(max(offered, 0), len(self._outputs)) // 2 * 2 * unsettled

    def learn(self, runs: int, budget: Budget) -> None:
        """Make so many more search runs, and fit the attacks again."""
        game, done = self.game, len(self._outputs)
        coins = game.paired_coins(self.rng, runs)
        games = [game.for_search(done + n, toss) for n, toss in enumerate(coins)]
        self._outputs += self.play(coins, budget, "Searching for canaries", games)
        self._coins = np.concatenate([self._coins, coins])
        self._attacks = game.attacks(self._test.trainer, values_of(self._outputs), self._coins)
        # Beyond the data's range, even one failure may be overflow.
        failures = self.failures(self._outputs)
        if len(failures) > (0 if game.may_overflow else len(self._outputs) // 2):
            self.error = failures[0]
        elif all(output.error for output in self._outputs):
            self.error = self._outputs[0].error

    def play(
        self, coins: Mask, budget: Budget, stage: str, games: Iterable[CanaryGame] = ()
    ) -> list[RunOutput]:
        """A fresh run for each row of `coins`, of its own game or of these."""
        identities = [(self._number, self._runs + n) for n in range(len(coins))]
        self._runs += len(coins)
        jobs = zip(games or [self.game] * len(coins), coins, identities, strict=True)
        outputs = []
        for output in self._test.runner.map(play, jobs):
            outputs.append(output)
            budget.spend(1, stage)
        return outputs

    def failures(self, outputs: Iterable[RunOutput]) -> list[str]:
        watched = self.game.watches_errors
        return [run.error for run in outputs if run.error and not (run.refused and watched)]

    def _excess(self, attack: CoinAttack, caution: float) -> float:
        """How far beyond the claim the bounds on its rates would lie, after `reach` runs."""
        goal, trials = self._test.goal, max(1.0, len(self.game) * self.reach / 2)
        hits = np.array(attack.rates(caution)) * trials
        lower, upper = wilson(hits, trials, -special.ndtri(self._level / 2))
        return float(goal.merit(lower[0], upper[1]).max()) - goal.bar


@dataclass(frozen=True, eq=False)
class Played:
    """A game as the judge saw it, with the scores of heads and of tails."""

    candidate: CanaryCandidate
    ruling: Ruling
    runs: int
    heads: Floats
    tails: Floats

    @property
    def game(self) -> CanaryGame:
        return self.candidate.game

    @property
    def auc(self) -> float:
        return roc.auc(np.sort(self.heads), np.sort(self.tails))

    def details(self) -> dict[str, Any]:
        return {
            "kind": self.game.kind.name,
            "design": self.game.design,
            "canaries_per_run": len(self.game) if self.game.design is Design.ONE_RUN else 1,
            "fixed_initial_weights": self.game.fixes_weights,
            "runs": self.runs,
            "auc": self.auc,
            "epsilon_lower": self.ruling.epsilon_lower,
        }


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
        self.claim = self.budget.judge.claim
        self.goal = goal_for(self.claim)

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
        for number, game in enumerate(games):
            if self.design in (None, game.design):
                reach, level = self._reach(game), self.budget.level / 2
                self.candidates.append(CanaryCandidate(game, number, self, reach, level))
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

    def runs_to_clear(self, candidate: CanaryCandidate, share: float, planned: int) -> float:
        """Those with which a look on this share can clear the claim, if the `planned` cannot."""
        judge, coins = self.budget.judge, len(candidate.game)
        if coins == 1:
            return 2 * trials_to_clear(judge, share)
        fewest = max(planned, 1) * coins
        return float(np.ceil(coins_to_clear(self.claim, judge.confidence, share, fewest) / coins))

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
            self._confirm(lead, self._part(_QUICK_RUNS).part(share=1 - _BEFORE_ANOTHER))

    def _worth_judging(self) -> list[CanaryCandidate]:
        """Beating the claim says more than beating it from known weights, so that comes first."""
        waiting = self._waiting()
        best = [one for one in waiting if not one.game.fixes_weights][:1]
        likely = [one for one in best if one.merit(_LIKELY) > 0]
        shown = [one for one in waiting if one.advantage > _FAINT]
        fixed = [one for one in shown if one.game.fixes_weights]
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
                needed[one] = self.runs_to_clear(one, share, planned)
                if needed[one] <= max(planned, 0 if self.budget.capped else _JUDGED_RUNS):
                    return one
        return min(needed, key=needed.__getitem__, default=None)

    def _waiting(self) -> list[CanaryCandidate]:
        searched = (one for one in self.candidates if one.playable and one.game.search_runs)
        return ranked([one for one in searched if not one.judged], CAREFUL)

    @property
    def _room(self) -> int:
        return _MOST_RUNS - CONTROL_RUNS - self.budget.spent

    def _judge(self, candidate: CanaryCandidate, judged: Budget, *, is_last: bool) -> None:
        """Confirm it on its part of the `judged` runs, and on more where it takes that."""
        game, candidate.judged = candidate.game, True
        if self._is_over:
            return None
        if is_last:
            part = judged.part(share=_BEFORE_OVERFLOW if game.may_overflow else 1.0)
        else:
            part = judged.part(_BEFORE_ANOTHER, _BEFORE_ANOTHER)
        if self.design is Design.ONE_RUN:
            if (spare := min(_CALIBRATION_RUNS, part.left - 1) // 2 * 2) >= game.search_runs:
                candidate.learn(spare, part)
            return self._confirm(candidate, part.part(most=1))
        room = self._room - (0 if is_last else _JUDGED_RUNS // 4)
        if candidate.merit(_LIKELY) > 0 and candidate.reach > _JUDGED_RUNS:
            part.extend(min(candidate.reach, room) - part.left)
        if not (game.fixes_weights or part.capped or self.can_clear):
            needed = self.runs_to_clear(candidate, last_share(part), part.left)
            part.extend(int(needed) - part.left if needed <= room else 0)
        controls = part.capped and may_show_size(game) and part.left > 4 * CONTROL_RUNS
        return self._confirm(candidate, part.part(most=part.left - controls * CONTROL_RUNS))

    def _confirm(self, candidate: CanaryCandidate, budget: Budget) -> None:
        current_clock().check()
        game, attack, cost = candidate.game, candidate.attack, 2 if len(candidate.game) == 1 else 1
        outputs, coins, scores = list[RunOutput](), np.empty((0, len(game)), bool), np.empty(0)

        def draw(trials: int) -> Evidence | None:
            nonlocal coins, scores
            if candidate.error:
                return None
            tossed = game.coins(candidate.rng, trials * cost)
            outputs.extend(candidate.play(tossed, budget, "Training with canaries"))
            if game.may_overflow and (failures := candidate.failures(outputs)):
                candidate.error = failures[0]
                return None
            coins, scores = np.concatenate([coins, tossed]), attack.scores(values_of(outputs))
            return game.evidence(scores, coins)

        words, premise = f"{game}: {attack.words}", None
        if game.fixes_weights:
            words = f"from the same initial weights, {words}"
            premise = Premise(self.claim.curve, "the claim, for known initial weights,")
        # Many coins refute no claim with a δ on a share that is too small, so they get few looks.
        pooled = max(_QUICK_RUNS, 0 if budget.capped else budget.left // 4)
        fewest = pooled if game.design is Design.ONE_RUN else None
        ruling = confirm(draw, budget, attack=words, premise=premise, cost=cost, fewest=fewest)
        if ruling is not None:
            self.played = [one for one in self.played if one.candidate is not candidate]
            self.played.append(Played(candidate, ruling, len(coins), scores[coins], scores[~coins]))
            if len(game) == 1:
                budget.judge.illustrate(ruling, Scores(scores[coins], scores[~coins]))

    def _part(self, runs: int, of_cap: float = 1.0) -> Budget:
        """So many runs, or under a cap this part of what is left."""
        if self.budget.capped:
            return self.budget.part(of_cap)
        runs = max(0, min(runs, _MOST_RUNS - self.budget.spent))
        self.budget.extend(runs - self.budget.left)
        return self.budget.part(most=runs)

    def _reach(self, game: CanaryGame) -> int:
        if self.design is Design.ONE_RUN:
            return 1
        if self.budget.capped:
            return int(self.budget.left * (1 - _SEARCH_PART))
        return _LONGEST if len(game) == 1 or game.fixes_weights else _JUDGED_RUNS


def _family(candidate: CanaryCandidate) -> tuple[bool, bool]:
    return candidate.game.fixes_weights, len(candidate.game) == 1


def _advance(budget: Budget, candidates: Sequence[CanaryCandidate], offered: int) -> None:
    for candidate in candidates:
        given = 0
        while 0 < (runs := candidate.wanted(offered - given)) <= budget.left:
            candidate.learn(runs, budget)
            given += runs
            if is_sure(candidate) and not budget.capped:
                return


@lru_cache
def coins_to_clear(claim: Claim, confidence: float, share: float, fewest: int) -> float:
    """Asks a judge about perfect guesses at ever more coins. For a curve it gives no factor."""
    half = fewest / 2
    while half <= max(_MOST_COINS, fewest / 2):
        perfect = Scores(np.ones(math.ceil(half)), np.zeros(math.ceil(half)), Design.ONE_RUN)
        ruling = Judge(claim, confidence=confidence, seed=0).weigh(perfect, share=share, attack="")
        if ruling.can_clear:
            return 2 * half
        half *= 1.3 * ruling.shortfall if math.isfinite(ruling.shortfall) else 1.7
    return 2 * half if claim.epsilon is not None else math.inf


def values_of(outputs: Iterable[RunOutput]) -> Floats:
    return np.array([output.values for output in outputs])


def may_show_size(game: CanaryGame) -> bool:
    """Whether the attack could fire on the number of rows alone, which control runs would tell."""
    return len(game) == 1 and game.tails is None and not game.fixes_weights


def _bounds_epsilon(game: CanaryGame) -> bool:
    return not game.fixes_weights and not isinstance(game, KeptRows)
