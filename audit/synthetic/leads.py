"""Attacks that need next to no learning: one statistic of one game.

The common faults of generators show in these within a few fits, where a search among all games and
statistics takes hundreds. A lead is no evidence until the engine has confirmed it on fresh fits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from dpaudit.attacks.outputs.events import Binning, Event
from dpaudit.attacks.outputs.features import Feature, Kind, features_of
from dpaudit.attacks.outputs.views import Single
from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.engine.search import HOPEFUL
from dpaudit.audit.synthetic.domain import Record
from dpaudit.audit.synthetic.games import GameMaker, TargetGame
from dpaudit.audit.synthetic.summaries import ROUNDING, ROWS, Summaries, feature_of

# Fits on each side. They double for as long as a statistic tells the tables apart.
_FEWEST_FITS, _MOST_FITS = 3, 48
# Under ε = 1, so many fits beyond all of the other table's come up 2% of the time, and 20%.
_CONVINCING_HITS, _FEWEST_HITS = 12, 5
# The least share of fits in which it must do so: if it is constant on the other table, and if not.
_DEPARTING, _APART = 1 / 8, 3 / 4
# A few fits flatter a rate that depends on the noise.
_FLATTERY = 0.6
# More records than the threshold of any usual δ, and the fits in which to see their value.
_CROWD, _CROWD_FITS = 128, 4
# Where the crowd has less than this part of its true share, its rows only trickle out.
_TRICKLE = 0.2
# Parts of the runs that are left: for a first look at all games, and for one doubling of fits.
_FIRST_LOOKS, _DOUBLING_PART = 1 / 15, 1 / 6
# To see a crowd's value, and then to find its threshold by halving.
_CROWD_RUNS = 2 * _CROWD_FITS * _CROWD.bit_length()


@dataclass(frozen=True)
class Lead:
    """An attack that deserves fresh fits, and the TPR that may be expected of it at no FPR."""

    outputs: Summaries
    event: Event
    tpr: float
    part: float = 0.75
    """Of the runs that are left, the most that it is worth."""


@dataclass
class LeadFinder:
    """Tries one game after another, so that the audit can end at the first that refutes."""

    sampler: Sampler
    budget: Budget
    games: GameMaker
    goal: Goal
    ignores_failures: bool = False
    promising: list[TargetGame] = field(default_factory=list)
    """Games that showed too little for a lead, and deserve a place in the search."""

    def gross(self, spare: Budget) -> Iterator[Lead]:
        """Statistics that show on one table and never on the other, while `spare` runs last."""
        games = self.games.quick()
        fits = self.budget.part(_FIRST_LOOKS).left // (2 * len(games))
        fits = int(np.clip(fits, _FEWEST_FITS, _MOST_FITS // 3))
        for game in games:
            yield from self._one_sided(game, fits, spare)
            if spare.left < 2 * fits:
                break

    def subtle(self, spare: Budget) -> Iterator[Lead]:
        """Those of huge numbers and of thresholds, as far as the `spare` runs allow."""
        # A generator that reads its range from the data could exhaust memory on this one.
        if spare.left >= 4 * _FEWEST_FITS and (game := self.games.huge()):
            yield from self._one_sided(game, 2 * _FEWEST_FITS, spare)
        for target in (self.games.other, self.games.stranger):
            if target and spare.left >= _CROWD_RUNS:
                yield from self._in_company(target, spare)

    def fit(
        self, game: TargetGame, fits: int, budget: Budget, stage: str = "screening"
    ) -> Summaries:
        """So many fresh fits on each table."""
        return Summaries(game, self.games.values, self.sampler.outputs(game, fits, budget, stage))

    def _one_sided(self, game: TargetGame, fits: int, budget: Budget) -> Iterator[Lead]:
        outputs = self.fit(game, fits, budget) if self.budget.left >= 2 * fits else None
        while outputs and (found := _most_one_sided(outputs)):
            feature, hits = found
            if self.ignores_failures and outputs.has_failures:
                return
            costly = 2 * outputs.fits > self.budget.part(_DOUBLING_PART).left
            if hits >= _CONVINCING_HITS or (costly and hits >= min(outputs.fits, _FEWEST_HITS)):
                event = outputs.best_event(feature, self.goal, HOPEFUL).event
                yield Lead(outputs, event, _FLATTERY * hits / outputs.fits)
                return
            if costly or outputs.fits >= _MOST_FITS:
                self.promising.append(game)
                return
            outputs += self.fit(game, outputs.fits, budget)

    def _in_company(self, target: Record, budget: Budget) -> Iterator[Lead]:
        """Values that seem never to come out of one record may do so once many have them."""
        values, game = self.games.values, self.games.in_company(target, 0)
        crowd = self.fit(replace(game, copies=_CROWD), _CROWD_FITS, budget)
        # Values of a public domain may come out with no record behind them.
        unknown = values.undeclared(target) or range(len(target))
        own = [s for s in crowd.of(Of.LIKE, Of.WORDING) if s.columns[0] in unknown]
        own = [s for s in own if crowd.seen(s)[0] and not crowd.seen(s)[1]]
        if not own:
            return
        best = max(own, key=crowd.mean)
        share, alone = crowd.mean(best)[0], self.games.alone(target)
        if best.of is Of.LIKE and share < _TRICKLE * _CROWD / (
            _CROWD + crowd.summary.others.shape[1]
        ):
            # No threshold, then: each record has a small chance of its own to come out.
            rate = min(share * crowd.mean(ROWS)[0] / _CROWD, 0.5)
            yield Lead(self.fit(alone, 1, budget), _appears(best), _FLATTERY * rate, part=0.9)
            return
        low, high = 0, _CROWD
        while high - low > 1:
            middle = (low + high) // 2
            seen = self.fit(replace(game, copies=middle), _CROWD_FITS, budget).seen(best)[0]
            low, high = (low, middle) if seen >= 0.5 else (middle, high)
        yield from self._one_sided(self.games.in_company(target, low), _FEWEST_FITS, budget)
        if best.columns[0] in values.unguessable(target):
            # Noise may lift one record over a low threshold too seldom for a search to notice.
            part = float(np.clip(budget.left / max(self.budget.left, 1), 1 / 3, 1 / 2))
            yield Lead(self.fit(alone, 1, budget), _appears(best), 0.0, part)


def _appears(statistic: Statistic) -> Event:
    """That the statistic is above 0."""
    binning = Binning(
        Single(feature_of(statistic)), np.array([ROUNDING]), np.empty(0), ROUNDING, {}
    )
    return Event(binning, 1, 2, inside=True, likelier=0)


def _most_one_sided(outputs: Summaries) -> tuple[Feature, int] | None:
    """The feature that most often lies beyond all that it is on the other table, and how often.

    One that is constant there counts for more. Of equals the first is taken, so the number of rows
    before any other, and with it a failure.
    """
    scores = (feature for feature in features_of(outputs.sides) if feature.kind is Kind.SCORE)
    read = [feature_of(ROWS), *scores, *map(feature_of, outputs.statistics)]
    sides = [np.nan_to_num(side.matrix(read), nan=-np.inf) for side in outputs.sides]
    found = []
    for side, sign in product((0, 1), (1, -1)):
        own, other = sign * sides[side], sign * sides[1 - side]
        edge = other.max(axis=1)
        hits = (own > edge[:, None] + ROUNDING).sum(axis=1)
        constant = edge <= other.min(axis=1) + ROUNDING
        telling = hits >= np.where(constant, _DEPARTING, _APART) * outputs.fits
        found += [
            (hits[at] * (1 + constant[at] / 2), -at, hits[at]) for at in np.flatnonzero(telling)
        ]
    if not found:
        return None
    _, place, most = max(found)
    return read[-place], int(most)
