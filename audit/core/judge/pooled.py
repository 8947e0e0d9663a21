"""Rulings on many runs with many canaries each, by betting on their coins."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from dpaudit.audit.core.evidence import Counts, PooledScores
from dpaudit.audit.core.judge.independent import measure
from dpaudit.audit.core.judge.power import MARGIN, SmallestFault, least
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.report import Basis
from dpaudit.theory.betting import TANGENTS, Bets, richest, wins
from dpaudit.theory.checks import Floats

# More runs than any audit makes.
_MOST_RUNS = 1e12
# So many coins show a rate of errors well enough, and are repeated to stand for more.
_MOST_SIMULATED = 200_000
# Fewer guesses describe no attack.
_FEWEST_SHOWN = 20


def rule_on_pooled(scores: PooledScores, standard: Standard, level: float, attack: str) -> Ruling:
    """Bet against the standard, and describe the bet that won most."""
    (runs, canaries), coins = scores.coins.shape, scores.coins
    bets, perfect, wealth_of = Bets(scores.by_run, coins), _perfect(canaries, runs), _bet(standard)
    wealth = wealth_of(bets)
    bet = richest(wealth)
    if (np.abs(scores.by_run) > bet.cut).sum() < _FEWEST_SHOWN and not wins(wealth, level):
        bet = bet._replace(cut=0.0, heads=True, tails=True)  # It lost least by hardly playing.
    heads, tails = scores.by_run > bet.cut, scores.by_run < -bet.cut
    faces = {'"member"': heads & bet.heads, '"not"': tails & bet.tails}
    guesses = " and ".join(f"{face} for {at.sum():,}" for face, at in faces.items() if at.any())
    right = np.sum(faces['"member"'] & coins) + np.sum(faces['"not"'] & ~coins)
    description = f"{attack}: {guesses}, of which {right:,} were right" if guesses else attack
    counts = Counts.of_guesses(heads if bet.heads else ~tails, coins)
    on_claim = standard.basis is Basis.CLAIM
    epsilon = bets.epsilon_lower(standard.delta, level) if on_claim else None
    ceiling = (
        None if epsilon is None else max(perfect.epsilon_lower(standard.delta, level), epsilon)
    )
    return Ruling(
        refuted=wins(wealth, level),
        could_refute=wins(wealth_of(perfect), level),
        basis=standard.basis,
        measurement=measure(description, counts, standard, level / 2, level / 2),
        epsilon_lower=epsilon,
        epsilon_ceiling=ceiling,
        shortfall=_shortfall(standard, level, canaries, runs) if on_claim else 1.0,
        mu_lower=None if standard.mu is None else bets.mu_lower(level),
    )


def smallest_pooled_fault(scores: PooledScores, standard: Standard, level: float) -> SmallestFault:
    """That of randomized response on every coin."""
    (runs, canaries), wealth_of = scores.coins.shape, _bet(standard)
    simulated = min(runs, max(1, _MOST_SIMULATED // canaries))
    chances = np.random.default_rng(0).random((2, simulated, canaries))
    coins = chances[0] < 0.5

    def at_epsilon(epsilon: float) -> bool:
        said = coins == (chances[1] < special.expit(epsilon))
        return wins(wealth_of(Bets(2.0 * said - 1, coins, runs / simulated)), level)

    return SmallestFault(least(at_epsilon, math.log(2 * runs * canaries) + 1), None)


def _bet(standard: Standard, margin: float = 0.0) -> Callable[[Bets], Floats]:
    if (epsilon := standard.epsilon) is not None:
        return lambda bets: bets.against_epsilon(epsilon + margin, standard.delta)
    deltas = np.ones(len(TANGENTS)) if standard.curve is None else standard.curve.delta(TANGENTS)
    return lambda bets: bets.against_curve(deltas)


def _perfect(canaries: int, runs: float) -> Bets:
    coins = (np.arange(2)[:, None] + np.arange(canaries)) % 2 == 0
    return Bets(2.0 * coins - 1, coins, runs / 2)


def _shortfall(standard: Standard, level: float, canaries: int, runs: int) -> float:
    """A whole curve has no one ε for the ceiling to pass. It need only be refutable."""
    wealth_of = _bet(standard, MARGIN)

    def clears(log_factor: float) -> bool:
        return wins(wealth_of(_perfect(canaries, runs * math.exp(log_factor))), level)

    if clears(0):
        return 1.0
    log_factor = least(clears, math.log(_MOST_RUNS / runs))
    return math.inf if log_factor is None else math.exp(log_factor)
