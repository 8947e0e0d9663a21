"""Tests a claim with canaries: a search for the strongest game, then fresh runs for the judge.

Every canary of every judged run has its own fair coin, and each coin reaches one run only. The runs
together are therefore one mechanism with the claimed guarantee, and the one-run bound covers all
their coins at once. With a single canary, the runs are independent trials.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.attacks import canaries, roc
from dpaudit.attacks.membership import Mask
from dpaudit.audit.evidence import Counts, Design, Scores
from dpaudit.audit.execution import Pool
from dpaudit.audit.figures import Plot, histogram_plot
from dpaudit.audit.judge import Judge, Ruling
from dpaudit.audit.model.games import Game, Kind, Outcome, Toss, play
from dpaudit.audit.model.search import (
    CONTROL,
    JUDGED,
    Pilot,
    margins,
    pilot_runs,
    readings,
    run_pilot,
)
from dpaudit.audit.model.trainer import Stream, Trainer
from dpaudit.audit.progress import Progress

_SEARCH_SHARE = 0.4
# An early look, after this part of the runs, may end the game. It spends this part of the budget.
_EARLY_RUNS, _EARLY_SHARE = 0.125, 0.25
_PROMISING = 0.5
_CALIBRATION_RUNS = 16
_CONTROL_RUNS = 8


@dataclass(frozen=True, eq=False)
class Played:
    """A game as the judge saw it."""

    pilot: Pilot
    ruling: Ruling
    runs: int
    heads: np.ndarray
    tails: np.ndarray

    @property
    def design(self) -> Design:
        return Design.INDEPENDENT if len(self.pilot.game) == 1 else Design.ONE_RUN

    @property
    def flawless(self) -> bool:
        """Whether only the number of runs kept the attack from showing more."""
        seen = self.ruling.measurement
        return self.design is Design.INDEPENDENT and bool(seen and seen.tpr - seen.fpr == 1)

    def details(self) -> dict[str, Any]:
        return {
            "kind": self.pilot.game.kind.name.lower(),
            "design": self.design,
            "canaries_per_run": len(self.pilot.game),
            "runs": self.runs,
            "auc": roc.auc(np.sort(self.heads), np.sort(self.tails)),
            "epsilon_lower": self.ruling.epsilon_lower,
        }

    def plot(self) -> Plot:
        samples = {"included": self.heads, "left out or replaced": self.tails}
        return histogram_plot("Scores of canaries", "score", samples, f"{self.pilot.game}.")


@dataclass
class Contest:
    """The runs spent on a claim."""

    pool: Pool[Trainer]
    trainer: Trainer
    judge: Judge
    progress: Progress
    budget: int
    design: Design | None
    runs: int = 0
    played: list[Played] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)

    def hold(self, games: Sequence[Game]) -> None:
        """Search, then judge the best game. One that overflows gives way to the next."""
        if self.design is not None:
            games = [g for g in games if (len(g) == 1) == (self.design is Design.INDEPENDENT)]
        ranked = self._search(games)
        while ranked and self.runs < self.budget and self.judge.unspent > 1e-9:
            pilot, could_refute = ranked.pop(0)
            # The strongest attack may have too few trials for a large ε, where another has enough.
            fallback = [] if could_refute else [other for other in ranked if other[1]]
            part = 0.5 if fallback else 1.0
            runs = max(1, int(part * (self.budget - self.runs)))
            if played := self._confirm(pilot, runs, part * self.judge.unspent):
                self.played.append(played)
                ranked = [] if played.ruling.refuted else fallback

    def rests_on_size(self, played: Played) -> bool:
        """Whether the attack on one added canary also fires for any added row."""
        game = played.pilot.game
        if len(game) > 1 or game.tails or self.runs + _CONTROL_RUNS > self.budget:
            return False
        rows = np.append(game.base, game.base[0])
        padded = replace(game, base=rows, features_from=rows)
        outcomes = self._play(padded, np.zeros((_CONTROL_RUNS, 1), dtype=bool), CONTROL, 0)
        return sum(map(played.pilot.threshold.says_heads, outcomes)) > 0.75 * _CONTROL_RUNS

    def _search(self, games: Sequence[Game]) -> list[tuple[Pilot, bool]]:
        """The playable games, best first, each with whether it could refute the claim at all."""
        claim, confidence = self.judge.claim, self.judge.confidence
        assert claim is not None
        pilots: list[Pilot] = []
        untried = []
        for game in games:
            runs = pilot_runs(game)
            if len(game) == 1 and self.design is None and any(len(p.game) == 1 for p in pilots):
                continue
            if self.runs + runs > _SEARCH_SHARE * self.budget:
                untried.append(game)
                continue
            self.progress("Searching for canaries", self.runs, self.budget)
            pilot = run_pilot(self.pool, self.trainer, game, runs)
            self.runs += runs
            if pilot.error:
                self._give_up(game, pilot.error)
                continue
            pilots.append(pilot)
            if (
                pilot.strength > _PROMISING
                and pilot.forecast(claim, confidence, self._first_look(game)).refuted
            ):
                return [(pilot, True), *((other, True) for other in pilots[:-1])]
        if not any(p.forecast(claim, confidence, self._judged_runs()).refuted for p in pilots):
            pilots = [self._prolonged(pilot) for pilot in pilots]
        pilots = pilots or [Pilot(g, np.empty((0, len(g)), dtype=bool), []) for g in untried]
        forecasts = [(p, p.forecast(claim, confidence, self._judged_runs())) for p in pilots]
        forecasts.sort(key=lambda one: _promise(*one), reverse=True)
        return [(pilot, ruling.could_refute) for pilot, ruling in forecasts]

    def _prolonged(self, pilot: Pilot) -> Pilot:
        """With as many runs again, where they may settle a doubt and the search has room."""
        done = pilot.outcomes
        if not pilot.deserves_more or self.runs + len(done) > _SEARCH_SHARE * self.budget:
            return pilot
        self.runs += len(done)
        longer = run_pilot(self.pool, self.trainer, pilot.game, 2 * len(done), done)
        return pilot if longer.error else longer

    def _judged_runs(self) -> int:
        return 1 if self.design is Design.ONE_RUN else max(1, self.budget - self.runs)

    def _first_look(self, game: Game) -> int:
        runs = self._judged_runs()
        return max(1, int(runs * (0.5 if len(game) == 1 else _EARLY_RUNS)))

    def _confirm(self, pilot: Pilot, runs: int, share: float) -> Played | None:
        game = pilot.game
        known = list(pilot.outcomes)
        if self.design is Design.ONE_RUN:
            spare = min(_CALIBRATION_RUNS, runs - 1)
            known += self._play(game, self._coins(game, spare, CONTROL), CONTROL, 0)
            runs = 1
        coins, early = self._coins(game, runs, JUDGED), min(runs, self._first_look(game))
        looks = {early: _EARLY_SHARE, runs: 1 - _EARLY_SHARE} if early < runs else {runs: 1.0}
        outcomes: list[Outcome] = []
        played = None
        for total, part in looks.items():
            outcomes += self._play(game, coins[len(outcomes) : total], JUDGED, len(outcomes))
            error = next((outcome.error for outcome in outcomes if outcome.error), None)
            if error and game.kind is Kind.DISTANT:
                self._give_up(game, error)
                return None
            played = self._weigh(pilot, known, outcomes, coins[:total], share * part) or played
            if played and played.ruling.refuted:
                break
        return played

    def _weigh(
        self, pilot: Pilot, known: list[Outcome], outcomes: list[Outcome], coins: Mask, share: float
    ) -> Played | None:
        game, heads = pilot.game, coins.ravel()
        if heads.all() or not heads.any():
            return None
        evidence: Counts | Scores
        if len(game) == 1:
            rule = pilot.threshold
            scores = np.nan_to_num([rule.sign * readings(one)[rule.reading] for one in outcomes])
            said = np.array([rule.says_heads(outcome) for outcome in outcomes])
            evidence = Counts(*(int(n.sum()) for n in (said & heads, heads, said & ~heads, ~heads)))
            attack = f"{game}: {rule}"
        else:
            pooled = canaries.calibrated(margins(game, known + outcomes))
            scores = pilot.sign * pooled[len(known) :].ravel()
            evidence = Scores(scores[heads], scores[~heads], Design.ONE_RUN)
            attack = f"{game} in each run, by their margins"
        ruling = self.judge.weigh(evidence, share=share, attack=attack)
        if isinstance(evidence, Counts):
            self.judge.illustrate(ruling, Scores(scores[heads], scores[~heads]))
        return Played(pilot, ruling, len(outcomes), scores[heads], scores[~heads])

    def _coins(self, game: Game, runs: int, stage: int) -> Mask:
        return self.trainer.rng(Stream.COINS, game.number, stage).random((runs, len(game))) < 0.5

    def _play(self, game: Game, coins: Mask, stage: int, first: int) -> list[Outcome]:
        tosses = (Toss(game, toss, (stage, first + n)) for n, toss in enumerate(coins))
        outcomes = []
        for outcome in self.pool.map(play, tosses):
            outcomes.append(outcome)
            self.runs += 1
            self.progress("Training with canaries", self.runs, self.budget)
        return outcomes

    def _give_up(self, game: Game, error: str) -> None:
        self.untested.append(f"A table with {game}: training on it ended in {error}.")


def _promise(pilot: Pilot, forecast: Ruling) -> tuple[bool, float, float, bool]:
    """Orders games: by the forecast, and where that shows nothing, by the signal in all trials."""
    signal = pilot.strength * len(pilot.game) ** 0.5
    return forecast.refuted, forecast.epsilon_lower or 0.0, signal, forecast.could_refute
