"""Tries each game on a few runs, to choose the one that fresh runs will judge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from dpaudit.attacks import canaries, signals
from dpaudit.attacks.signals import Floats
from dpaudit.audit.claim import Claim
from dpaudit.audit.evidence import Counts, Design, Scores
from dpaudit.audit.execution import Pool
from dpaudit.audit.judge import Judge, Ruling
from dpaudit.audit.model.games import Game, Kind, Outcome, Toss, play
from dpaudit.audit.model.trainer import Stream, Trainer

PILOT, JUDGED, CONTROL, EARLY = range(4)
# What a game with one canary may watch. The last three show a canary that upsets the whole model.
READINGS = (
    "the canary's margin",
    "the size of the canary's margin",
    "the mean margin of real rows",
    "the size of real rows' margins",
    "the spread of real rows' margins",
)
_PAIRS_OF_MANY, _PAIRS_OF_FEW, _MANY = 2, 4, 8
# Gaps between heads and tails, in standard deviations.
_FAINT, _CLEAR, _WIDE, _SURE = 0.25, 1.0, 1.5, 8.0


@dataclass(frozen=True)
class Threshold:
    """The frozen attack on one canary: heads where `sign` times a reading is above `value`."""

    reading: int
    sign: float
    value: float

    def says_heads(self, outcome: Outcome) -> bool:
        return bool(self.sign * readings(outcome)[self.reading] > self.value)

    def __str__(self) -> str:
        return f"{READINGS[self.reading]} is {'high' if self.sign > 0 else 'low'}"


@dataclass(frozen=True, eq=False)
class Pilot:
    """A game's search runs. They come in pairs, the second with every coin turned over."""

    game: Game
    coins: np.ndarray
    outcomes: Sequence[Outcome]

    @property
    def error(self) -> str | None:
        """Why the game cannot be played. Beyond the data's range, one failure may be overflow."""
        errors = [outcome.error for outcome in self.outcomes if outcome.error]
        tolerated = 0 if self.game.kind is Kind.DISTANT else len(self.outcomes) // 2
        return errors[0] if len(errors) > tolerated else None

    @cached_property
    def threshold(self) -> Threshold:
        if not self.outcomes:
            return Threshold(0, 1.0, 0.0)
        reading = max(range(len(self._separations)), key=lambda n: self._separations[n][1])
        sign = self._sign(self._separations[reading])
        heads, tails = (sign * side[:, reading] for side in self._sides)
        # The threshold keeps nearer to the side that varies less, but well off both.
        lean = np.clip((tails.std() + 1e-12) / (heads.std() + tails.std() + 2e-12), 0.25, 0.75)
        return Threshold(reading, sign, float(tails.mean() + lean * (heads.mean() - tails.mean())))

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

    def forecast(self, claim: Claim, confidence: float, runs: int) -> Ruling:
        """What so many runs would show if scores were normal. It only steers the search."""
        half = max(1, len(self.game) * runs // 2)
        evidence: Counts | Scores
        if len(self.game) == 1:
            right = round(half * float(special.ndtr(self.strength / 2)))
            evidence = Counts(right, half, half - right, half)
        else:
            quantiles = special.ndtri((np.arange(half) + 0.5) / half)
            evidence = Scores(quantiles + self.strength, quantiles, Design.ONE_RUN)
        return Judge(claim, confidence=confidence, seed=0).weigh(evidence, share=0.5, attack="")

    @cached_property
    def _sides(self) -> tuple[Floats, Floats]:
        if len(self.game) == 1:
            values = _filled(np.array([readings(outcome) for outcome in self.outcomes]))
        else:
            values = canaries.calibrated(margins(self.game, self.outcomes))
        first, second, coins = values[::2], values[1::2], self.coins[::2]
        return np.where(coins, first, second), np.where(coins, second, first)

    @cached_property
    def _separations(self) -> list[tuple[float, float]]:
        heads, tails = self._sides
        if len(self.game) > 1:
            return [canaries.separation(heads, tails)]
        # The other readings can show the size of the table, which DP-SGD takes to be public.
        watched = 1 if self.game.fixes_weights else len(READINGS)
        return [canaries.separation(heads[:, [n]], tails[:, [n]]) for n in range(watched)]

    @staticmethod
    def _sign(separation: tuple[float, float]) -> float:
        estimate, cautious = separation
        return -1.0 if estimate < 0 < cautious else 1.0


class Prospect(NamedTuple):
    """A game after the search, with what the remaining runs are forecast to show."""

    pilot: Pilot
    forecast: Ruling

    @property
    def promise(self) -> tuple[bool, bool, bool, float, float, bool]:
        """Orders games. Beating the claim says more than beating it from known weights."""
        pilot, forecast = self
        on_premise = pilot.game.fixes_weights
        return (
            forecast.refuted and not on_premise,
            on_premise and self.hopeful,
            not on_premise,
            forecast.epsilon_lower or 0.0,
            pilot.strength * len(pilot.game) ** 0.5,
            forecast.could_refute,
        )

    @property
    def hopeful(self) -> bool:
        signs = self.forecast.refuted or self.pilot.strength > _FAINT or self.pilot.shows_wide_gap
        return signs and self.forecast.could_refute

    def backs_up(self, first: "Prospect") -> bool:
        """Whether this game can show what `first` cannot."""
        if self.pilot.game.fixes_weights:
            return self.hopeful
        # The strongest attack may have too few trials for a large ε, where another has enough.
        enough = self.forecast.could_refute and not first.forecast.could_refute
        return enough or self.forecast.refuted or first.pilot.game.fixes_weights


def is_needless(game: Game, pilots: Sequence[Pilot]) -> bool:
    """Whether a game with one canary, which takes many runs to try, has a rival that will do."""
    rivals = [pilot for pilot in pilots if pilot.game.fixes_weights == game.fixes_weights]
    return len(game) == 1 and any(
        len(one.game) == 1 or (game.fixes_weights and one.strength > _CLEAR) for one in rivals
    )


def pilot_runs(game: Game) -> int:
    return 2 * (_PAIRS_OF_FEW if len(game) < _MANY else _PAIRS_OF_MANY)


def run_pilot(
    pool: Pool[Trainer], trainer: Trainer, game: Game, runs: int, done: Sequence[Outcome] = ()
) -> Pilot:
    """`runs` in all, of which a shorter pilot has `done` the first."""
    coins = trainer.rng(Stream.COINS, game.number, PILOT).random((runs, len(game))) < 0.5
    coins[1::2] = ~coins[::2]
    tosses = [Toss(game, toss, (PILOT, number)) for number, toss in enumerate(coins)]
    return Pilot(game, coins, [*done, *pool.map(play, tosses[len(done) :])])


def margins(game: Game, outcomes: Iterable[Outcome]) -> Floats:
    """Finite margins by run and canary. A failed run gets each canary's mean."""
    sides = np.array([outcome.margins for outcome in outcomes])
    signals.make_finite(sides)
    values = canaries.without_drift(_filled(sides[:, 0]), game.heads.y)
    if game.tails:
        values -= canaries.without_drift(_filled(sides[:, 1]), game.tails.y)
    return values


def readings(outcome: Outcome) -> Floats:
    """The values of `READINGS`, on a scale that tames heavy tails."""
    canary, real = (np.arcsinh(np.clip(m, -1e12, 1e12)) for m in (outcome.margins, outcome.probes))
    sizes = [np.log(np.mean(np.abs(values)) + 1e-12) for values in (canary[0], real)]
    spread = np.log(np.abs(real).std() + 1e-12)
    return np.array([canary[0, 0] - canary[1:].sum(), sizes[0], real.mean(), sizes[1], spread])


def _filled(values: Floats) -> Floats:
    known = ~np.isnan(values)
    means = np.where(known, values, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, values, means)
