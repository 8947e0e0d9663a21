"""Rulings on one run with many canaries, each included by its own fair coin."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from dpaudit.attacks.guessing import members_in_extremes
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Counts, Scores
from dpaudit.audit.core.judge.independent import measure
from dpaudit.audit.core.judge.power import SmallestFault, least, shortfall_of_ceiling
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.report import Basis
from dpaudit.theory import one_run
from dpaudit.theory.one_run import Guesses
from dpaudit.theory.thresholds import geometric_ranks

# (guess at the highest scores, guess at the lowest, share of the level)
_STRATEGIES = ((1, 1, 0.6), (1, 0, 0.3), (0, 1, 0.1))
_FEWEST_GUESSES = 6
_RATIO = 2.5
_UNFAIR_COINS, _DOUBTFUL_COINS = 1e-6, 1e-2
_PROFILE_EPSILONS = np.append(0, np.geomspace(1e-3, 40, 600))


def rule_on_one_run(
    scores: Scores, standard: Standard, level: float, attack: str, rng: np.random.Generator
) -> Ruling:
    """Guess at the highest and lowest scores, for several numbers of guesses fixed in advance."""
    members, non_members = len(scores.members), len(scores.non_members)
    canaries = members + non_members
    plans = _plans(canaries, _coin_fairness(members, non_members))
    found = members_in_extremes(scores.members, scores.non_members, plans, rng)
    outcomes = {
        Guesses(canaries, high + low, top + low - bottom, level * share): (high, low, top, bottom)
        for ((high, low), share), (top, bottom) in zip(plans.items(), found, strict=True)
    }
    perfect = [replace(outcome, correct=outcome.guesses) for outcome in outcomes]

    epsilon, strongest = one_run.epsilon_lower(outcomes, standard.delta)
    ceiling, _ = one_run.epsilon_lower(perfect, standard.delta)
    refutes = _test_of(standard)
    refuting = next(filter(refutes, [strongest, *outcomes]), None)

    shown = refuting or strongest
    high, low, top, bottom = outcomes[shown]
    counts = (
        Counts(top, members, high - top, non_members)
        if high
        else Counts(members - bottom, members, non_members - (low - bottom), non_members)
    )
    sides = {f'"member" for the {high:,} highest': high, f'"not" for the {low:,} lowest': low}
    guesses = " and ".join(words for words, count in sides.items() if count)
    description = f"{attack}: {guesses}, of which {shown.correct:,} were right"
    on_claim = standard.basis is Basis.CLAIM
    could_refute = any(map(refutes, perfect))
    return Ruling(
        refuted=refuting is not None,
        could_refute=could_refute,
        basis=standard.basis,
        measurement=measure(description, counts, standard, level / 2, level / 2),
        epsilon_lower=epsilon if on_claim else None,
        epsilon_ceiling=max(ceiling, epsilon) if on_claim else None,
        shortfall=_shortfall(standard, ceiling, could_refute) if on_claim else 1.0,
        mu_lower=None if standard.mu is None else one_run.mu_lower(outcomes),
    )


def smallest_fault_in_one_run(scores: Scores, standard: Standard, level: float) -> SmallestFault:
    """One run cannot see a leak that shows in a small share of the runs, so there is no δ."""
    members, non_members = len(scores.members), len(scores.non_members)
    canaries = members + non_members
    plans = _plans(canaries, _coin_fairness(members, non_members))
    (high, low), share = max(plans.items(), key=lambda plan: sum(plan[0]))
    guesses, refutes = high + low, _test_of(standard)

    def at_epsilon(epsilon: float) -> bool:
        correct = round(guesses * float(special.expit(epsilon)))
        return refutes(Guesses(canaries, guesses, correct, level * share))

    return SmallestFault(least(at_epsilon, float(np.log(2 * guesses)) + 1), None)


def _shortfall(standard: Standard, ceiling: float, could_refute: bool) -> float:
    if standard.epsilon is not None:
        return shortfall_of_ceiling(ceiling, standard.epsilon)
    # A whole curve has no one ε for the ceiling to pass.
    return 1.0 if could_refute else float("inf")


def _coin_fairness(members: int, non_members: int) -> float:
    """The chance that fair coins split so unevenly. Unfair ones would convict correct code."""
    chance = 2 * float(special.bdtr(min(members, non_members), members + non_members, 0.5))
    if chance < _UNFAIR_COINS:
        raise InputError(
            f"{members:,} members against {non_members:,} non-members cannot come from fair coins, "
            "which the one-run design needs. Include each canary with probability 1/2, or use the "
            "observational design."
        )
    return chance


def _plans(canaries: int, fairness: float) -> dict[tuple[int, int], float]:
    """The share of the level for each number of guesses at the highest and lowest scores."""
    half = canaries // 2
    sizes = geometric_ranks(half, _RATIO)
    sizes = sizes[sizes >= min(_FEWEST_GUESSES, half)]
    # Guessing one way only would profit from coins that lean. Dropping a test is always valid.
    strategies = _STRATEGIES if fairness >= _DOUBTFUL_COINS else _STRATEGIES[:1]
    return {
        (high * size, low * size): share / len(sizes)
        for high, low, share in strategies
        for size in sizes.tolist()
    }


def _test_of(standard: Standard) -> Callable[[Guesses], bool]:
    if standard.curve is None:
        return lambda outcome: False
    if standard.epsilon is not None:
        return partial(one_run.rejects_epsilon, epsilon=standard.epsilon, delta=standard.delta)
    if standard.mu is not None:
        rejects = partial(one_run.rejects_mu, mu=standard.mu)
    else:
        deltas = standard.curve.delta(_PROFILE_EPSILONS)
        least_fpr = one_run.least_fpr_of_profile(_PROFILE_EPSILONS, deltas)
        rejects = partial(one_run.rejects_curve, least_fpr=least_fpr)
    epsilon = standard.curve.epsilon(standard.delta)
    return lambda outcome: (
        one_run.p_value(outcome, epsilon, standard.delta) <= outcome.level or rejects(outcome)
    )
