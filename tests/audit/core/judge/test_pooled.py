"""Many runs of many canaries, from mechanisms whose guarantee is known exactly."""

import math
import re

import numpy as np
import pytest
from scipy import special

from dpaudit import Claim
from dpaudit.audit.core.evidence import Design, PooledScores, Scores
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine.goal import runs_to_clear
from dpaudit.theory.betting import TANGENTS, Bets


def gaussian(coins, rng, mu=1.0):
    return (mu * (coins - 0.5) + rng.normal(size=coins.shape)) / math.hypot(1, mu / 2)


def randomized_response(coins, rng, epsilon=1.0):
    return np.where(rng.random(coins.shape) < special.expit(epsilon), 1, -1) * (2.0 * coins - 1)


def whole_runs_published(coins, rng, delta=0.1):
    """(0, δ)-DP, with guesses that are as dependent as can be."""
    return (rng.random((len(coins), 1)) < delta) * (2.0 * coins - 1)


def stops_when_ahead(coins, rng):
    """ε = 1. An attacker cannot tell that it is ahead, but this one abstains by a shared coin."""
    return randomized_response(coins, rng) * rng.choice([0.1, 3], (len(coins), 1))


def weigh(mechanism, claim, runs, canaries, seed, confidence=0.999, **settings):
    rng = np.random.default_rng(seed)
    coins = rng.random((runs, canaries)) < 0.5
    evidence = PooledScores(mechanism(coins, rng, **settings), coins)
    return Judge(claim, confidence=confidence).weigh(evidence, share=1, attack="")


@pytest.mark.parametrize(
    ("mechanism", "claim"),
    [
        (gaussian, Claim(gdp=1)),
        (randomized_response, Claim(1)),
        (stops_when_ahead, Claim(1)),
        (whole_runs_published, Claim(0, 0.1)),
    ],
)
def test_the_wealth_against_an_exact_mechanism_seldom_grows(mechanism, claim):
    rng, wealth = np.random.default_rng(0), []
    for _ in range(150):
        coins = rng.random((6, 40)) < 0.5
        bets = Bets(mechanism(coins, rng), coins)
        if claim.gdp:
            wealth.append(np.exp(bets.against_curve(claim.curve.delta(TANGENTS))).sum())
        else:
            wealth.append(np.exp(bets.against_epsilon(claim.epsilon, claim.delta)).sum())
    assert all(np.mean(np.array(wealth) >= 1 / level) <= level for level in (0.5, 0.2, 0.05))


@pytest.mark.parametrize("epsilon", [0.0, 0.7, 3.0])
def test_over_all_outcomes_of_randomized_response_the_mean_wealth_is_at_most_1(epsilon):
    canaries, right, mean = 4, special.expit(epsilon), 0.0
    faces = (np.arange(2**canaries)[:, None, None] >> np.arange(canaries)) % 2 == 1
    for coins in faces:
        for said in faces:
            chance = np.where(said == coins, right, 1 - right).prod() / len(faces)
            mean += chance * np.exp(Bets(9.0 * said - 4.5, coins).against_epsilon(epsilon, 0)).sum()
    assert 0.3 < mean <= 1


def test_the_bound_on_mu_comes_near_the_truth_where_that_of_one_run_does_not():
    rng = np.random.default_rng(0)
    coins = rng.random((150, 200)) < 0.5
    scores = gaussian(coins, rng, mu=2)
    as_one_run = Scores(scores[coins], scores[~coins], Design.ONE_RUN)
    pooled, single = (
        Judge(Claim(gdp=2)).weigh(evidence, share=1, attack="")
        for evidence in (PooledScores(scores, coins), as_one_run)
    )
    assert single.mu_lower < 1.5 and 1.85 < pooled.mu_lower <= 2 and not pooled.refuted


def test_a_little_too_little_noise_is_refuted_in_few_runs():
    assert all(weigh(gaussian, Claim(gdp=1), 80, 100, seed, mu=1.25).refuted for seed in range(3))


def test_an_attack_that_wins_nothing_is_described_by_more_than_a_few_guesses():
    for seed in range(5):
        ruling = weigh(gaussian, Claim(gdp=1), 10, 30, seed, mu=0.2)
        guesses = re.findall(r'" for (\d+)', ruling.measurement.attack)
        assert not ruling.refuted and sum(map(int, guesses)) >= 20


def test_a_delta_does_not_add_up_over_the_runs():
    ruling = weigh(randomized_response, Claim(1, 1e-3), 100, 100, 0, epsilon=1.5)
    assert ruling.refuted and 1.3 < ruling.epsilon_lower <= 1.5
    assert weigh(whole_runs_published, Claim(0, 0.1), 100, 20, 0, delta=0.5).refuted


@pytest.mark.parametrize("claim", [Claim(5, 1e-5), Claim(gdp=4)])
def test_the_planned_runs_are_the_fewest_that_can_clear(claim):
    runs = int(runs_to_clear(Judge(claim, confidence=0.999), 1.0, canaries=30))
    enough, too_few = (weigh(gaussian, claim, count, 30, 0) for count in (runs, runs - 2))
    assert enough.can_clear and not too_few.can_clear
