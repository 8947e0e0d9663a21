"""Tests a claim with canaries: a search for the strongest game, then fresh runs for the judge.

Every canary of every judged run has its own fair coin, and each coin reaches one run only. The runs
together are therefore one mechanism with the claimed guarantee, and the one-run bound covers all
their coins at once. With a single canary, the runs are independent trials.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.attacks import roc
from dpaudit.attacks.models.membership import Mask
from dpaudit.audit.core.evidence import Counts, Design, PValue, Scores
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.model.games import Game, Outcome, Toss, play
from dpaudit.audit.model.risk_display import rank_plot
from dpaudit.audit.model.search import (
    CONTROL,
    EARLY,
    JUDGED,
    DeviationPilot,
    Pilot,
    Prospect,
    failure_in,
    is_needless,
    pilot_runs,
    run_pilot,
    scores,
)
from dpaudit.audit.model.trainer import Stream, Trainer
from dpaudit.audit.render.figures import Plot
from dpaudit.audit.runtime.runner import Runner

_SEARCH_SHARE = 0.42
# What a game may take of the runs and the budget that are left, where another waits.
_BEFORE_A_RESERVE = 0.75
# An early look, after this part of the runs, may end the game. It spends this part of the budget.
_EARLY_RUNS, _EARLY_SHARE = 0.125, 0.25
# With overtime there are three looks: after the usual runs, midway, and at the end.
_OVERTIME_SHARES = (0.4, 0.3, 0.3)
# A game that may overflow leaves this part of the budget to the next.
_AFTER_OVERFLOW = 0.1
_PROMISING = 0.5
_CALIBRATION_RUNS = 16
_CONTROL_RUNS = 8
# More guesses are tried in more ways, each with a smaller share, and coins fall unevenly.
_SPARE_RUNS = 1.2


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
        return Design.INDEPENDENT if self.pilot.game.planted == 1 else Design.ONE_RUN

    @property
    def flawless(self) -> bool:
        """Whether only the number of runs kept the attack from showing more."""
        seen = self.ruling.measurement
        return self.design is Design.INDEPENDENT and bool(seen and seen.tpr - seen.fpr == 1)

    @property
    def auc(self) -> float:
        return roc.auc(np.sort(self.heads), np.sort(self.tails))

    def details(self) -> dict[str, Any]:
        return {
            "kind": self.pilot.game.kind.name.lower(),
            "design": self.design,
            "canaries_per_run": self.pilot.game.planted,
            "fixed_initial_weights": self.pilot.game.fixes_weights,
            "runs": self.runs,
            "auc": self.auc,
            "epsilon_lower": self.ruling.epsilon_lower,
        }

    def plot(self) -> Plot:
        samples = {"included": self.heads, "left out or replaced": self.tails}
        return rank_plot("Scores of canaries", samples, f"{self.pilot.game}.")


@dataclass
class Contest:
    """The runs spent on a claim.

    A game may add `overtime` to the `budget` of runs where it takes that to clear the claim. Games
    from fixed weights may add it to settle a doubt, and where they are forecast to win with it.
    """

    pool: Runner[Trainer]
    trainer: Trainer
    judge: Judge
    progress: Progress
    budget: int
    design: Design | None
    overtime: int = 0
    runs: int = 0
    played: list[Played] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    _searched: int = 0

    def hold(self, games: Sequence[Game]) -> None:
        """Search, then judge the best game. One that overflows gives way to the next."""
        if self.design is not None:
            games = [g for g in games if (len(g) == 1) == (self.design is Design.INDEPENDENT)]
        ranked = self._search(games)
        while ranked and not self.refuted and self.runs < self.budget and self.judge.unspent > 1e-9:
            first = ranked.pop(0)
            reserves = [other for other in ranked if other.backs_up(first)]
            part = _BEFORE_A_RESERVE if reserves else 1.0
            runs = max(1, int(part * (self.budget - self.runs)))
            if ranked and not reserves and first.pilot.game.may_overflow:
                part -= _AFTER_OVERFLOW
            extra = self.overtime * (first.pilot.game.fixes_weights and first.forecast.refuted)
            share = part * self.judge.unspent
            runs += self._added_to_clear(first.pilot, runs, share)
            if self._confirm(first.pilot, JUDGED, runs, share, extra):
                ranked = self._ranked([reserve.pilot for reserve in reserves])

    @property
    def refuted(self) -> bool:
        return any(played.ruling.refuted for played in self.played)

    def rests_on_size(self, played: Played) -> bool:
        """Whether the attack on one added canary also fires for any added row."""
        game = played.pilot.game
        if not _may_show_size(game) or self.runs + _CONTROL_RUNS > self.budget:
            return False
        padded = replace(game, base=game.base.resized(+1, besides=game.heads.y[0]))
        outcomes = self.play(padded, np.zeros((_CONTROL_RUNS, 1), dtype=bool), CONTROL, 0)
        return sum(map(played.pilot.threshold.says_heads, outcomes)) > 0.75 * _CONTROL_RUNS

    def _search(self, games: Sequence[Game]) -> list[Prospect]:
        """The playable games, best first. One that looks sure to win is judged on the spot."""
        pilots: list[Pilot] = []
        untried = []
        for game in games:
            if self.design is None and is_needless(game, pilots):
                continue
            if (pilot := self._piloted(game, pilot_runs(game))) is None:
                untried.append(game)
                continue
            if pilot.error:
                self._give_up(game, pilot.error)
                continue
            pilots.append(pilot)
            runs = self._first_look(game)
            if pilot.strength <= _PROMISING or not self._prospect(pilot, runs).forecast.refuted:
                continue
            if self.design is not None:
                break
            if len(game) == 1:  # Its first look would take half of the runs.
                continue
            # The forecast overrates a game that meets the claim exactly, so the search may go on.
            if not self._confirm(pilot, EARLY, runs, _EARLY_SHARE * self.judge.unspent):
                pilots.pop()
            if self.refuted:
                return []
        pilots = pilots or [Pilot(g, np.empty((0, len(g)), dtype=bool), []) for g in untried]
        pilots = [self._settled(pilot) for pilot in pilots]
        ranked = self._ranked(pilots)
        if any(prospect.forecast.refuted for prospect in ranked):
            return ranked
        return self._ranked([self._prolonged(pilot) for pilot in pilots])

    def _piloted(self, game: Game, runs: int, done: Sequence[Outcome] = ()) -> Pilot | None:
        """None where the search has no room left."""
        more = runs - len(done)
        if (game.watches_deviation or game.tries_label) and more <= self.overtime:
            self.extend(more)
        elif self._searched + more > _SEARCH_SHARE * self.budget or self.runs + more >= self.budget:
            return None
        else:
            self._searched += more
        self.progress("Searching for canaries", self.runs, self.budget)
        self.runs += more
        return run_pilot(self.pool, self.trainer, game, runs, done)

    def extend(self, runs: int) -> None:
        """Move so many runs from the overtime to the budget."""
        self.overtime -= runs
        self.budget += runs

    def _added_to_clear(self, pilot: Pilot, runs: int, share: float) -> int:
        """Takes from the overtime what the game's last look lacks, if that much is left."""
        if pilot.game.fixes_weights or not self.overtime or self.judge.claim is None:
            return 0
        controls = _CONTROL_RUNS * _may_show_size(pilot.game)
        judged, last = max(1, int((runs - controls) / _SPARE_RUNS)), share * (1 - _EARLY_SHARE)
        shortfall = pilot.forecast(self.judge.claim, self.judge.confidence, judged, last).shortfall
        lacking = judged * shortfall * _SPARE_RUNS + controls - runs
        if shortfall == 1 or lacking > _SPARE_RUNS * self.overtime:
            return 0
        added = min(max(0, math.ceil(lacking)), self.overtime)
        self.extend(added)
        return added

    def _settled(self, pilot: Pilot) -> Pilot:
        """Doubled until it is plain whether one canary shows from fixed weights."""
        while isinstance(pilot, DeviationPilot) and pilot.in_doubt:
            longer = self._piloted(pilot.game, 2 * len(pilot.outcomes), pilot.outcomes)
            if longer is None or longer.error:
                break
            pilot = longer
        return pilot

    def _prolonged(self, pilot: Pilot) -> Pilot:
        """With as many runs again, where they may settle a doubt about one canary."""
        if len(pilot.game) > 1 or pilot.game.fixes_weights or not pilot.shows_wide_gap:
            return pilot
        longer = self._piloted(pilot.game, 2 * len(pilot.outcomes), pilot.outcomes)
        return pilot if longer is None or longer.error else longer

    def _ranked(self, pilots: Sequence[Pilot]) -> list[Prospect]:
        return sorted(map(self._outlook, pilots), key=lambda one: one.promise, reverse=True)

    def _outlook(self, pilot: Pilot) -> Prospect:
        """The prospect of a game with the runs that it would get."""
        if not pilot.game.fixes_weights:
            return self._prospect(pilot, self._judged_runs())
        # A game with fixed weights always leaves some runs to one that can bound ε.
        runs = max(1, int(_BEFORE_A_RESERVE * self._judged_runs()))
        longest = self._prospect(pilot, runs + self.overtime)
        return longest if longest.forecast.refuted else self._prospect(pilot, runs)

    def _prospect(self, pilot: Pilot, runs: int) -> Prospect:
        assert self.judge.claim is not None
        forecast = pilot.forecast(self.judge.claim, self.judge.confidence, runs)
        let_down = any(played.pilot is pilot for played in self.played)
        return Prospect(pilot, replace(forecast, refuted=False) if let_down else forecast)

    def _judged_runs(self) -> int:
        return 1 if self.design is Design.ONE_RUN else max(1, self.budget - self.runs)

    def _first_look(self, game: Game) -> int:
        runs = self._judged_runs()
        return max(1, int(runs * (0.5 if len(game) == 1 else _EARLY_RUNS)))

    def _confirm(self, pilot: Pilot, stage: int, runs: int, share: float, extra: int = 0) -> bool:
        """Have fresh runs judged, and `extra` if needed. False where they gave nothing to judge."""
        game = pilot.game
        known = list(pilot.outcomes)
        if self.design is Design.ONE_RUN:
            spare = min(_CALIBRATION_RUNS, runs - 1)
            known += self.play(game, self._coins(game, spare, CONTROL), CONTROL, 0)
            runs = 1
        elif _may_show_size(game) and runs > 4 * _CONTROL_RUNS:
            runs -= _CONTROL_RUNS
        coins, looks = self._coins(game, runs + extra, stage), self._looks(game, runs, extra)
        outcomes: list[Outcome] = []
        played = None
        for total, part in looks:
            self.extend(max(0, total - max(runs, len(outcomes))))
            outcomes += self.play(game, coins[len(outcomes) : total], stage, len(outcomes))
            error = next(filter(None, (failure_in(game, outcome) for outcome in outcomes)), None)
            if error and game.may_overflow:
                self._give_up(game, error)
                # The runs decided that these looks are off, so their shares cannot be used again.
                lost = share * sum(later for size, later in looks if size >= total)
                self.judge.weigh(PValue(1.0, could_refute=False), share=lost, attack=str(game))
                return False
            played = self._weigh(pilot, known, outcomes, coins[:total], share * part) or played
            if played and played.ruling.refuted:
                break
        self.played += [played] if played else []
        return played is not None

    def _looks(self, game: Game, runs: int, extra: int) -> list[tuple[int, float]]:
        """The runs up to each look, and its part of the share. All are fixed before the first."""
        if extra:
            totals = runs, round((runs * (runs + extra)) ** 0.5), runs + extra
            return list(zip(totals, _OVERTIME_SHARES, strict=True))
        early = self._first_look(game)
        return [(early, _EARLY_SHARE), (runs, 1 - _EARLY_SHARE)] if early < runs else [(runs, 1.0)]

    def _weigh(
        self, pilot: Pilot, known: list[Outcome], outcomes: list[Outcome], coins: Mask, share: float
    ) -> Played | None:
        game, heads = pilot.game, coins.ravel()
        if heads.all() or not heads.any():
            return None
        evidence: Counts | Scores
        if len(game) == 1:
            rule = pilot.threshold
            values = np.nan_to_num([rule.score(outcome) for outcome in outcomes])
            said = np.array([rule.says_heads(outcome) for outcome in outcomes])
            evidence = Counts.of_guesses(said, heads)
            attack = f"{game}: {rule.words}"
        else:
            values = pilot.sign * scores(game, known + outcomes)[len(known) :].ravel()
            evidence = Scores(values[heads], values[~heads], Design.ONE_RUN)
            attack = f"{game} in each run, by their margins"
        premise = None
        if game.fixes_weights and self.judge.claim:
            attack = f"from the same initial weights, {attack}"
            premise = Premise(self.judge.claim.curve, "the claim, for known initial weights,")
        ruling = self.judge.weigh(evidence, share=share, attack=attack, premise=premise)
        if isinstance(evidence, Counts):
            self.judge.illustrate(ruling, Scores(values[heads], values[~heads]))
        return Played(pilot, ruling, len(outcomes), values[heads], values[~heads])

    def _coins(self, game: Game, runs: int, stage: int) -> Mask:
        return self.trainer.rng(Stream.COINS, game.number, stage).random((runs, len(game))) < 0.5

    def play(self, game: Game, coins: Mask, stage: int, first: int) -> list[Outcome]:
        """One counted run for each row of `coins`, numbered from `first`."""
        tosses = (Toss(game, toss, (stage, first + n)) for n, toss in enumerate(coins))
        outcomes = []
        for outcome in self.pool.map(play, tosses):
            outcomes.append(outcome)
            self.runs += 1
            self.progress("Training with canaries", self.runs, self.budget)
        return outcomes

    def _give_up(self, game: Game, error: str) -> None:
        self.untested.append(f"A table with {game}: training on it ended in {error}.")


def _may_show_size(game: Game) -> bool:
    """Whether the attack could fire on the number of rows alone, which control runs would tell."""
    return len(game) == 1 and game.tails is None and not game.fixes_weights
