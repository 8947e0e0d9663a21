"""Hands games to the engine: it searches for the best attack, and confirms it on fresh runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks import roc
from dpaudit.attacks.outputs.events import Binning, Choice, Tally, best_event, binning_for
from dpaudit.attacks.outputs.features import Feature, Floats, Kind
from dpaudit.attacks.outputs.views import Single
from dpaudit.attacks.queries.averaging import (
    LIKELIHOOD,
    MEAN,
    REFUSALS,
    QueryGame,
    RowReadings,
    statistics,
)
from dpaudit.audit.core.evidence import Counts, Scores
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm_together
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.search import search
from dpaudit.audit.queries.client import Client
from dpaudit.audit.queries.games import pilot

_SCORE = Single(Feature((), Kind.NUMBER))
# Other statistics are doubted more than the usual best ones, so that they seldom win by chance.
_USUAL, _MORE_CAUTION = (REFUSALS, LIKELIHOOD), 1.3
# The confirming runs outnumber the search's, so they can afford a rarer event than it is sure of.
CAUTION_OF_EVENT = 2.0
# The last look also tries the usual statistic at every threshold, in case the search was unlucky.
_SHARE_OF_SCORES = 0.35
# The complement of a commoner event shows as much.
_MOST_FPR = 0.6


@dataclass(frozen=True)
class Confirmed:
    """An attack, and the ruling on so many fresh `runs` of it."""

    game: QueryGame
    statistic: str
    ruling: Ruling
    runs: int


class QueryCandidate:
    """A game, with the best event on any statistic of its readings so far."""

    def __init__(self, client: Client, game: QueryGame, goal: Goal, thorough: bool) -> None:
        self.game, self._client, self._goal, self._thorough = game, client, goal, thorough
        self._binned: dict[str, tuple[Binning, Tally]] = {}
        self._fitted: RowReadings | None = None
        self._best: dict[float, tuple[str, Choice]] = {}

    def merit(self, caution: float) -> float:
        if not self._client.history[self.game].has_both_sides:
            return -np.inf
        return self._choice(caution)[1].merit - self._goal.bar

    def confirm(self, budget: Budget, premise: Premise | None) -> Confirmed | None:
        """None if there were no runs or no time for any look."""
        if not (seen := self._client.history[self.game]).has_both_sides:
            return None
        name, choice = self._choice(CAUTION_OF_EVENT)
        event, usual = choice.event, LIKELIHOOD if seen.values.shape[1] > 1 else MEAN
        found, fresh = self._statistics, RowReadings(seen.values[:0], seen.high[:0], [])

        def draw(pairs: int) -> tuple[Counts, Scores | None]:
            nonlocal fresh
            fresh += self._client.play(self.game, 2 * pairs, budget)
            sides, runs = fresh.sides(found[name](fresh)), len(fresh) // 2
            hits = [event.hits(event.binning.tally_sorted(side)) for side in sides]
            counts = Counts(hits[event.likelier], runs, hits[1 - event.likelier], runs)
            return counts, None if budget.left > 1 else Scores(*fresh.sides(found[usual](fresh)))

        # The judge shows one ruling per name, and an attack may face several curves.
        game = f"against {premise.description}, {self.game}" if premise else self.game
        attacks = [
            (f"{game}: {event.condition_on(name, lambda _: False)}", 1 - _SHARE_OF_SCORES),
            (f"{game}: a score from the {usual}", _SHARE_OF_SCORES),
        ]
        # Five looks are enough, since the quick try has come first.
        ruling, other = confirm_together(
            draw, budget, attacks=attacks, premise=premise, cost=2, fewest=max(budget.left // 32, 8)
        )
        if ruling is None:
            return None
        high, low = fresh.sides(found[name](fresh))
        rising = roc.auc(high, low) >= 0.5
        budget.judge.illustrate(ruling, Scores(high, low) if rising else Scores(-high, -low))
        if other and other.refuted and not ruling.refuted:
            ruling, name = other, usual
        return Confirmed(self.game, name, ruling, len(fresh))

    def _choice(self, caution: float) -> tuple[str, Choice]:
        if (seen := self._client.history[self.game]) is not self._fitted:
            self._fit(seen)
        if caution not in self._best:
            choices = {
                name: best_event(
                    *binned,
                    self._merit_of_rates,
                    caution * (1 if name in _USUAL else _MORE_CAUTION),
                )
                for name, binned in self._binned.items()
            }
            self._best[caution] = max(choices.items(), key=lambda one: round(one[1].merit, 6))
        return self._best[caution]

    def _merit_of_rates(self, tpr: Floats, fpr: Floats) -> Floats:
        """Where nothing leaks, the safest event would be one that always happens."""
        return np.where(fpr < _MOST_FPR, self._goal.merit(tpr, fpr), -np.inf)

    def _fit(self, seen: RowReadings) -> None:
        self._fitted, self._statistics = seen, statistics(seen, self._thorough)
        self._binned, self._best = {}, {}
        for name, statistic in self._statistics.items():
            sides = list(seen.sides(statistic(seen)))
            binning = binning_for(_SCORE, sides, {})
            self._binned[name] = binning, np.array([binning.tally_sorted(side) for side in sides])


def best_candidate(
    client: Client, games: Sequence[QueryGame], goal: Goal, budget: Budget, thorough: bool
) -> QueryCandidate:
    """Half of the runs choose the game, and the rest go to the winner, to place its event."""

    def advance(field: Sequence[QueryCandidate], runs: int) -> None:
        for candidate in field:
            client.play(candidate.game, runs, budget)

    for game in games:
        pilot(client, game)
    candidates = [QueryCandidate(client, game, goal, thorough) for game in games]
    winner = search(candidates, advance, budget.part(0.5), keep=1)
    return search(winner, advance, budget, keep=1)[0]
