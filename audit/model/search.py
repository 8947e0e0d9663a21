"""Tries each game on a few runs, to choose the one that fresh runs will judge."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from dpaudit.attacks.models import canaries, deviation, signals
from dpaudit.attacks.models.membership import Mask
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Counts, Design, Scores
from dpaudit.audit.core.judge import Judge, Ruling
from dpaudit.audit.model.games import Game, Outcome, Toss, play
from dpaudit.audit.model.trainer import Stream, Trainer
from dpaudit.audit.runtime.runner import Runner

PILOT, JUDGED, CONTROL, EARLY = range(4)
# What a game with one canary may watch. Real rows show a canary that upsets the whole model.
READINGS = (
    "the canary's margin",
    "the size of the canary's margin",
    "the mean margin of real rows",
    "the size of real rows' margins",
    "the spread of real rows' margins",
    "whether training fails",
)
REFUSALS = ("training ends in an error", "training ends without an error")
_PAIRS_OF_MANY, _PAIRS_OF_FEW, _MANY = 2, 4, 8
# Gaps between heads and tails, in standard deviations.
_FAINT, _WIDE, _SURE = 0.25, 1.5, 8.0
# P-values of a search for deviation: a reason to search on, to play the game, and to stop.
_HINT, _LIKELY, _SETTLED = 0.11, 0.02, 5e-4
_FEWEST_TO_SETTLE, _MOST_TO_SETTLE = 16, 64


@dataclass(frozen=True)
class Threshold:
    """The frozen attack on one canary: heads where the score is above `value`."""

    words: str
    score: Callable[[Outcome], float]
    value: float

    def says_heads(self, outcome: Outcome) -> bool:
        return self.score(outcome) > self.value


@dataclass(frozen=True, eq=False)
class Pilot:
    """A game's search runs. They come in pairs, the second with every coin turned over."""

    game: Game
    coins: np.ndarray
    outcomes: Sequence[Outcome]

    @property
    def error(self) -> str | None:
        """Why the game cannot be played. Beyond the data's range, one failure may be overflow."""
        errors = [error for run in self.outcomes if (error := failure_in(self.game, run))]
        if self.outcomes and all(run.error for run in self.outcomes):
            return self.outcomes[0].error
        tolerated = 0 if self.game.may_overflow else len(self.outcomes) // 2
        return errors[0] if len(errors) > tolerated else None

    @cached_property
    def threshold(self) -> Threshold:
        if not self.outcomes:
            return _on_reading(0, 1.0, 0.0)
        reading = max(range(len(self._separations)), key=lambda n: self._separations[n][1])
        sign = self._sign(self._separations[reading])
        heads, tails = (sign * side[:, reading] for side in self._sides)
        # The threshold keeps nearer to the side that varies less, but well off both.
        lean = np.clip((tails.std() + 1e-12) / (heads.std() + tails.std() + 2e-12), 0.25, 0.75)
        value = tails.mean() + lean * (heads.mean() - tails.mean())
        return _on_reading(reading, sign, float(value))

    @property
    def sign(self) -> float:
        """Whether heads raise many canaries' margins, as they do unless the runs deny it."""
        return self._sign(self._separations[0]) if self.outcomes else 1.0

    @property
    def strength(self) -> float:
        """A cautious gap between heads and tails, in standard deviations."""
        return (
            min(_SURE, max(cautious for _, cautious in self._separations)) if self.outcomes else 0
        )

    @property
    def shows_wide_gap(self) -> bool:
        """Whether heads and tails lie far apart, which in a few runs may be chance."""
        return bool(self.outcomes) and any(abs(gap) > _WIDE for gap, _ in self._separations)

    @property
    def shows_signs(self) -> bool:
        """Whether the game may be worth playing, though no refutation is forecast."""
        return self.strength > _FAINT or self.shows_wide_gap

    def forecast(self, claim: Claim, confidence: float, runs: int, share: float = 0.5) -> Ruling:
        """What so many runs can be expected to show. It only steers the search."""
        half = max(1, len(self.game) * runs // 2)
        evidence: Counts | Scores
        if len(self.game) == 1:
            tpr, fpr = self._rates
            evidence = Counts(round(half * tpr), half, round(half * fpr), half)
        else:
            quantiles = special.ndtri((np.arange(half) + 0.5) / half)
            evidence = Scores(quantiles + self.strength, quantiles, Design.ONE_RUN)
        return Judge(claim, confidence=confidence, seed=0).weigh(evidence, share=share, attack="")

    @property
    def _rates(self) -> tuple[float, float]:
        """The TPR and FPR on one canary, if scores are normal."""
        right = float(special.ndtr(self.strength / 2))
        return right, 1 - right

    @cached_property
    def _sides(self) -> tuple[Floats, Floats]:
        if len(self.game) == 1:
            values = _filled(np.array([readings(outcome) for outcome in self.outcomes]))
        else:
            values = scores(self.game, self.outcomes)
        first, second, coins = values[::2], values[1::2], self.coins[::2]
        return np.where(coins, first, second), np.where(coins, second, first)

    @cached_property
    def _separations(self) -> list[tuple[float, float]]:
        heads, tails = self._sides
        if len(self.game) > 1:
            return [canaries.separation(heads, tails)]
        return [canaries.separation(heads[:, [n]], tails[:, [n]]) for n in range(len(READINGS))]

    @staticmethod
    def _sign(separation: tuple[float, float]) -> float:
        estimate, cautious = separation
        return -1.0 if estimate < 0 < cautious else 1.0


class DeviationPilot(Pilot):
    """The search runs of one canary from fixed weights."""

    @cached_property
    def threshold(self) -> Threshold:
        attack = self._fitted.attack
        return Threshold(str(attack), lambda run: float(attack.scores(_row(run))), attack.threshold)

    @property
    def strength(self) -> float:
        tpr, fpr = special.ndtri(self._rates)
        return float(np.clip(tpr - fpr, 0, _SURE))

    @property
    def shows_signs(self) -> bool:
        return self._fitted.chance <= (_LIKELY if len(self.outcomes) > _FEWEST_TO_SETTLE else _HINT)

    @property
    def in_doubt(self) -> bool:
        """Whether more runs should decide. A canary that is seldom sampled shows in few."""
        runs, fitted = len(self.outcomes), self._fitted
        if fitted.chance <= _SETTLED or runs >= _MOST_TO_SETTLE:
            return False
        heads, tails = self._sides
        hint = min(fitted.chance, deviation.chance_of_gap(heads[:, 0], tails[:, 0])) <= _HINT
        outlier = fitted.tpr > 0 and fitted.fpr < _SETTLED
        # Where chance has few sources, a longer fit may account for all of them.
        simple = runs <= _FEWEST_TO_SETTLE and deviation.unexplained(tails) < 0.5
        return runs < _FEWEST_TO_SETTLE or fitted.exact or hint or outlier or simple

    @property
    def _rates(self) -> tuple[float, float]:
        fitted = self._fitted
        return (fitted.tpr, fitted.fpr) if fitted.chance <= _LIKELY else (0.5, 0.5)

    @cached_property
    def _fitted(self) -> deviation.Fitted:
        return deviation.fit(*self._sides)

    @cached_property
    def _sides(self) -> tuple[Floats, Floats]:
        runs, heads = _filled(np.array([_row(run) for run in self.outcomes])), self.coins[:, 0]
        return runs[heads], runs[~heads]


class Prospect(NamedTuple):
    """A game after the search, with what the remaining runs are forecast to show."""

    pilot: Pilot
    forecast: Ruling

    @property
    def promise(self) -> tuple[bool, bool, bool, float, float, float]:
        """Orders games. Beating the claim says more than beating it from known weights."""
        pilot, forecast = self
        on_premise = pilot.game.fixes_weights
        return (
            forecast.refuted and not on_premise,
            on_premise and self.hopeful,
            not on_premise,
            forecast.epsilon_lower or 0.0,
            -forecast.shortfall,
            pilot.strength * len(pilot.game) ** 0.5,
        )

    @property
    def hopeful(self) -> bool:
        return (self.forecast.refuted or self.pilot.shows_signs) and self.forecast.could_refute

    def backs_up(self, first: "Prospect") -> bool:
        """Whether this game can show what `first` cannot."""
        if self.pilot.game.fixes_weights:
            return self.hopeful
        # The strongest attack may have too few trials for a large ε, where another has enough.
        enough = self.forecast.shortfall < first.forecast.shortfall
        return enough or self.forecast.refuted or first.pilot.game.fixes_weights


def is_needless(game: Game, pilots: Sequence[Pilot]) -> bool:
    """Whether a game with one canary, which takes many runs to try, has a rival that will do."""
    rivals = [pilot for pilot in pilots if pilot.game.fixes_weights == game.fixes_weights]
    if game.tries_label:
        rivals = [pilot for pilot in rivals if pilot.strength > _FAINT]
    return len(game) == 1 and any(len(one.game) == 1 for one in rivals)


def pilot_runs(game: Game) -> int:
    return 2 * (_PAIRS_OF_FEW if len(game) < _MANY else _PAIRS_OF_MANY)


def run_pilot(
    pool: Runner[Trainer], trainer: Trainer, game: Game, runs: int, done: Sequence[Outcome] = ()
) -> Pilot:
    """`runs` in all, of which a shorter pilot has `done` the first."""
    coins = trainer.rng(Stream.COINS, game.number, PILOT).random((runs, len(game))) < 0.5
    coins[1::2] = ~coins[::2]
    tosses = [Toss(_sized(game, n, toss), toss, (PILOT, n)) for n, toss in enumerate(coins)]
    outcomes = [*done, *pool.map(play, tosses[len(done) :])]
    return (DeviationPilot if game.watches_deviation else Pilot)(game, coins, outcomes)


def _sized(game: Game, run: int, coins: Mask) -> Game:
    """Gives both runs of a pair one size of table: that of tails, and in the next that of heads.

    DP-SGD takes the size to be public, and a network shows it. So the search must learn to
    disregard it, and never be drawn to a game by it.
    """
    if not game.watches_deviation or game.tails is not None:
        return game
    return replace(game, base=game.base.resized(run // 2 % 2 - int(coins[0])))


def failure_in(game: Game, run: Outcome) -> str | None:
    """The run's error, unless one canary's coin may have caused it: then it is an output."""
    return None if run.refused and len(game) == 1 and not game.fixes_weights else run.error


def scores(game: Game, outcomes: Iterable[Outcome]) -> Floats:
    """Finite scores by run and canary, higher for heads. A failed run says nothing of any."""
    sides = np.array([outcome.margins for outcome in outcomes])
    signals.make_finite(sides)
    values = canaries.without_drift(_filled(sides[:, 0]), game.heads.y)
    if game.tails:
        values -= canaries.without_drift(_filled(sides[:, 1]), game.tails.y)
    return canaries.calibrated(values)


def readings(outcome: Outcome) -> Floats:
    """The values of `READINGS`, on a scale that tames heavy tails."""
    canary, real = (np.arcsinh(np.clip(m, -1e12, 1e12)) for m in (outcome.margins, outcome.probes))
    sizes = [np.log(np.mean(np.abs(values)) + 1e-12) for values in (canary[0], real)]
    spread = np.log(np.abs(real).std() + 1e-12)
    own = canary[0, 0] - canary[1:].sum()
    return np.array([own, sizes[0], real.mean(), sizes[1], spread, outcome.refused])


def _on_reading(reading: int, sign: float, value: float) -> Threshold:
    words = f"{READINGS[reading]} is {'high' if sign > 0 else 'low'}"
    if reading == len(READINGS) - 1:
        words = REFUSALS[sign < 0]
    return Threshold(words, lambda outcome: float(sign * readings(outcome)[reading]), value)


def _row(outcome: Outcome) -> Floats:
    """The canary's margin, then those of the stand-ins."""
    canary, others = (np.clip(m, -1e12, 1e12) for m in (outcome.margins, outcome.probes))
    return np.append(canary[0, 0] - canary[1:].sum(), np.nan_to_num(others))


def _filled(values: Floats) -> Floats:
    known = ~np.isnan(values)
    means = np.where(known, values, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, values, means)
