"""One game with canaries: its runs, the attacks that they show, and how it was judged."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dpaudit.attacks import roc
from dpaudit.attacks.models.coins import CoinAttack
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.attacks.outputs.events import wilson
from dpaudit.audit.core.evidence import Counts, Design, Evidence, Scores
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.search import CAREFUL, HOPEFUL
from dpaudit.audit.model.games.game import CanaryGame, OneCanary, RunOutput, play
from dpaudit.audit.model.trainer import Stream, Trainer
from dpaudit.audit.runtime.runner import Runner

LIKELY = 2.0
"""Standard errors by which rates are doubted, where the question is only how to spend runs."""
QUICK_RUNS = 16
"""These refute a gross leak with many coins a run."""
# So many coins of a tight game seldom miss its merit by more than this part of the claim.
_TELLING_COINS, _FAR_WITHIN = 500, 0.2
# Noise that is 25% low shows plainly in so many. In fewer, any lean past the claim is a sign.
_SURE_COINS = 4000
# Thresholds, in standard deviations of the scores.
_CUTS = np.arange(-3, 3.1, 0.5)


class CanaryCandidate:
    """A game, with the attacks that its search runs have shown.

    Args:
        reach: The runs that it would be judged on, at `level`, if it were set to win.
    """

    def __init__(
        self,
        game: CanaryGame,
        number: int,
        runner: Runner[Trainer],
        trainer: Trainer,
        goal: Goal,
        reach: int,
        level: float,
    ) -> None:
        self.game, self.reach, self.judged = game, reach, False
        self.error: str | None = None
        """Why the game cannot be played."""
        self._runner, self._trainer, self._goal, self._level = runner, trainer, goal, level
        self._number, self._runs, self._rng = number, 0, trainer.rng(Stream.COINS, number)
        self._coins, self._outputs = np.empty((0, len(game)), dtype=bool), list[RunOutput]()
        self._attacks: Sequence[CoinAttack] = ()
        if not self.is_single:  # Margins need no threshold, so even a single run can be judged.
            self._attacks = game.attacks(trainer, np.empty(0), self._coins)

    @property
    def is_single(self) -> bool:
        return isinstance(self.game, OneCanary)

    @property
    def playable(self) -> bool:
        return bool(self._attacks) and self.error is None

    @property
    def attack(self) -> CoinAttack:
        return max(self._attacks, key=lambda attack: round(self._excess(attack, CAREFUL), 6))

    @property
    def advantage(self) -> float:
        """The TPR less the FPR, both doubted by two standard errors."""
        return max(float(np.subtract(*attack.rates(LIKELY)).max()) for attack in self._attacks)

    def merit(self, caution: float) -> float:
        if self.error or not self._outputs:
            return -math.inf
        return max(self._excess(attack, caution) for attack in self._attacks)

    def wanted(self, offered: int, for_bound: bool) -> int:
        """The search runs that are of use: its fewest, and more while an attack is unsettled.

        Args:
            for_bound: The best bound is wanted, even if it is sure to lie within the claim.
        """
        if not self._outputs:
            return self.game.search_runs
        known = self.game.is_tight and self._coins.size >= _TELLING_COINS
        if known and not for_bound and self.merit(0) < -_FAR_WITHIN * self._goal.bar:
            return 0
        unsettled = any(attack.unsettled for attack in self._attacks)
        unsettled = self.playable and (unsettled or (self.game.is_tight and not known))
        return min(max(offered, 0), len(self._outputs)) // 2 * 2 * unsettled

    def learn(self, runs: int, budget: Budget) -> None:
        """Make so many more search runs, and fit the attacks again."""
        game, done = self.game, len(self._outputs)
        coins = game.paired_coins(self._rng, runs)
        games = [game.for_search(done + n, toss) for n, toss in enumerate(coins)]
        self._outputs += self.play(coins, budget, "Searching for canaries", games)
        self._coins = np.concatenate([self._coins, coins])
        self._attacks = game.attacks(self._trainer, values_of(self._outputs), self._coins)
        # Beyond the data's range, even one failure may be overflow.
        failures = self.failures(self._outputs)
        if len(failures) > (0 if game.may_overflow else len(self._outputs) // 2):
            self.error = failures[0]
        elif all(output.error for output in self._outputs):
            self.error = self._outputs[0].error

    def confirm(self, budget: Budget, *, on_trial: int | None = None) -> "Played | None":
        """Have its best attack judged on fresh runs, with all of the budget's runs and share.

        Args:
            on_trial: From so many runs on, give up after any look with no sign of a violation.
        """
        game, attack, cost = self.game, self.attack, 1 + self.is_single
        outputs, coins, scores = list[RunOutput](), np.empty((0, len(game)), bool), np.empty(0)

        def draw(trials: int) -> Evidence | None:
            nonlocal coins, scores
            may_end = on_trial is not None and len(coins) >= on_trial
            if self.error or (may_end and not self._is_hopeful(scores, coins)):
                return None
            tossed = game.coins(self._rng, trials * cost)
            outputs.extend(self.play(tossed, budget, "Training with canaries"))
            if game.may_overflow and (failures := self.failures(outputs)):
                self.error = failures[0]
                return None
            coins, scores = np.concatenate([coins, tossed]), attack.scores(values_of(outputs))
            return game.evidence(scores, coins)

        words, premise, claim = f"{game}: {attack.words}", None, budget.judge.claim
        if game.weights and claim:
            words = f"from {game.weights.words}, {words}"
            start = "chosen" if game.weights.factors else "known"
            premise = Premise(claim.curve, f"the claim, for {start} initial weights,")
        # Each look costs a part of the share, so many coins get few.
        first = min(on_trial or budget.left, budget.left // 4)
        pooled = max(QUICK_RUNS, 0 if budget.capped else first)
        fewest = pooled if game.design is Design.ONE_RUN else None
        ruling = confirm(draw, budget, attack=words, premise=premise, cost=cost, fewest=fewest)
        if ruling is None:
            return None
        if self.is_single:
            budget.judge.illustrate(ruling, Scores(scores[coins], scores[~coins]))
        return Played(self, ruling, len(coins), scores[coins], scores[~coins])

    def play(
        self, coins: Mask, budget: Budget, stage: str, games: Iterable[CanaryGame] = ()
    ) -> list[RunOutput]:
        """A fresh run for each row of `coins`, of its own game or of these."""
        identities = [(self._number, self._runs + n) for n in range(len(coins))]
        self._runs += len(coins)
        jobs = zip(games or [self.game] * len(coins), coins, identities, strict=True)
        outputs = []
        for output in self._runner.map(play, jobs):
            outputs.append(output)
            budget.spend(1, stage)
        return outputs

    def failures(self, outputs: Iterable[RunOutput]) -> list[str]:
        watched = self.game.watches_errors
        return [run.error for run in outputs if run.error and not (run.refused and watched)]

    def _is_hopeful(self, scores: Floats, coins: Mask) -> bool:
        if coins.all() or not coins.any():
            return False
        # The best of many thresholds leans past the claim by chance, so only one is doubted less.
        tried = [(0.0, min(1.0, coins.size / _SURE_COINS)), *((cut, 1.0) for cut in _CUTS)]
        return any(
            self._goal.excess(Counts.of_guesses(scores > cut, coins), part * HOPEFUL) > 0
            for cut, part in tried
        )

    def _excess(self, attack: CoinAttack, caution: float) -> float:
        """How far beyond the claim the bounds on its rates would lie, after `reach` runs."""
        goal, trials = self._goal, max(1.0, len(self.game) * self.reach / 2)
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
            "chosen_initial_weights": bool(self.game.weights and self.game.weights.factors),
            "runs": self.runs,
            "auc": self.auc,
            "epsilon_lower": self.ruling.epsilon_lower,
        }


def values_of(outputs: Iterable[RunOutput]) -> Floats:
    return np.array([output.values for output in outputs])
