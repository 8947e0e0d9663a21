"""Tests of a guarantee from many runs that each hold many canaries.

A right guess at a coin wins 1, and a wrong one loses e^ε. Under (ε, δ)-DP that pays at most δ on
average, or δ/2 if only one face is ever guessed, even where the guess rests on all the other coins.
So the bettor may go through a run's canaries, surest first, and stop before its losses pass a
reserve. However the canaries of a run depend on one another, its payoff is then bounded below, and
at most δ per canary on average. Runs are independent, so wealth that is staked on one after another
is a supermartingale, and reaches 1/level with a chance of at most `level` (Ville's inequality).

Each canary needs its own fair coin. A run's scores may depend on earlier runs, but on no later one
and on none of its own coins.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.theory.checks import Floats

# The first wealth is shared among all ways to bet, so trying them needs no share of the level.
# Guesses at both faces, at heads alone and at tails alone.
_FACES = np.array([[1, 1], [1, 0], [0, 1]])
_FACE_SHARES = np.array([0.5, 0.35, 0.15])
# In standard deviations of the scores. At a large ε, only a narrow range of them wins.
_CUTS = np.arange(0, 4.6, 0.125)
_CUT_SHARES = np.append(0.25, np.full(len(_CUTS) - 1, 0.75 / (len(_CUTS) - 1)))
# In wrong guesses. A small reserve is a bold bet, for a plain leak.
_RESERVES = 2.0 ** np.arange(11)
_RESERVE_SHARES = 1 / np.arange(1, 12) / np.sum(1 / np.arange(1, 12))
# The part of the wealth that a run loses with its reserve.
_STAKE = 0.9
# A whole curve is bet against along its tangents with these ε.
TANGENTS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8])
_TOLERANCE = 2e-3


class Bet(NamedTuple):
    """Guess heads above `cut`, tails below minus that, or both."""

    heads: bool
    tails: bool
    cut: float


class Bets:
    """All ways to bet on scores by run and canary, which are centred and scaled to about 1.

    Args:
        repeats: Count each run so many times, to ask what more such runs would show.
    """

    def __init__(self, scores: Floats, coins: NDArray[np.bool_], repeats: float = 1.0) -> None:
        self._canaries, self._repeats = scores.shape[1], repeats
        self._guesses, self._wrong = [], []
        self._on_tangents: dict[float, list[tuple[Floats, Floats]]] = {}
        for heads, tails in _FACES:
            sureness = np.maximum(heads * scores, -tails * scores)
            guesses = np.stack([np.count_nonzero(sureness > cut, axis=1) for cut in _CUTS])
            order = np.argsort(-sureness, axis=1, kind="stable")[:, : guesses.max()]
            wrong = np.take_along_axis((scores > 0) != coins, order, axis=1)
            self._guesses.append(guesses)
            self._wrong.append(np.pad(wrong, ((0, 0), (1, 0))).cumsum(axis=1, dtype=np.int32))

    def against_epsilon(self, epsilon: float, delta: float) -> Floats:
        """The log of each bet's final wealth against (ε, δ)-DP. All began with 1 between them."""
        return self._wealth(self._payoffs(epsilon), delta * math.exp(-epsilon))

    def against_curve(self, deltas: Floats) -> Floats:
        """The same against the curve that has these δ at `TANGENTS`."""
        if not self._on_tangents:
            self._on_tangents = {epsilon: self._payoffs(epsilon) for epsilon in TANGENTS}
        each = map(self._wealth, self._on_tangents.values(), deltas * np.exp(-TANGENTS))
        return np.asarray(np.logaddexp.reduce([*each]) - math.log(len(TANGENTS)))

    def epsilon_lower(self, delta: float, level: float) -> float:
        """The largest ε that the bets refute."""
        coins = self._canaries * len(self._wrong[0]) * self._repeats
        return _largest(lambda e: wins(self.against_epsilon(e, delta), level), math.log(coins) + 1)

    def mu_lower(self, level: float) -> float:
        """The largest μ of Gaussian DP that the bets refute."""

        def refuted(mu: float) -> bool:
            above, below = (special.ndtr(-TANGENTS / mu + side * mu / 2) for side in (1, -1))
            return wins(self.against_curve(np.maximum(above - np.exp(TANGENTS) * below, 0)), level)

        return _largest(refuted, 2 * TANGENTS[-1])

    def _payoffs(self, epsilon: float) -> list[tuple[Floats, Floats]]:
        """By cut and run, in wrong guesses: the final payoff, and the lowest on the way to it."""
        gain, found = math.exp(-epsilon), []
        for guesses, wrong in zip(self._guesses, self._wrong, strict=True):
            walk = gain * (np.arange(wrong.shape[1]) - wrong) - wrong
            at = np.arange(len(walk)), guesses
            found.append((walk[at], np.minimum.accumulate(walk, axis=1)[at]))
        return found

    def _wealth(self, payoffs: list[tuple[Floats, Floats]], per_canary: float) -> Floats:
        wealth = np.full((len(_FACES), len(_CUTS)), -np.inf)
        reserves = _RESERVES[:, None, None]
        for row, (final, lowest) in enumerate(payoffs):
            allowed = per_canary * self._canaries * _FACES[row].mean()
            # Bets that gain nothing are given up, which saves most of the work.
            if (gaining := final.mean(axis=1) > allowed).any():
                # Once the reserve cannot pay for another wrong guess, the run forfeits all of it.
                paid = np.where(lowest[gaining] < 1 - reserves, -reserves, final[gaining])
                growth = np.log1p(_STAKE * (paid - allowed) / (reserves + allowed)).sum(axis=2)
                shared = self._repeats * growth + np.log(_RESERVE_SHARES)[:, None]
                wealth[row, gaining] = np.logaddexp.reduce(shared)
        return np.asarray(wealth + np.log(np.outer(_FACE_SHARES, _CUT_SHARES)))


def wins(wealth: Floats, level: float) -> bool:
    """Whether the bets together have won more than the guarantee allows at `level`."""
    return bool(np.logaddexp.reduce(wealth, axis=None) >= -math.log(level))


def richest(wealth: Floats) -> Bet:
    """The bet that won most, or else the one that guesses every coin."""
    face, cut = divmod(int(wealth.argmax()), len(_CUTS))
    return Bet(bool(_FACES[face, 0]), bool(_FACES[face, 1]), float(_CUTS[cut]))


def _largest(refuted: Callable[[float], bool], high: float) -> float:
    low = 0.0
    while high - low > _TOLERANCE:
        middle = (low + high) / 2
        low, high = (middle, high) if refuted(middle) else (low, middle)
    return low
