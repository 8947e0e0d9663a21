import math
from itertools import combinations_with_replacement

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from dpaudit import theory
from tests.theory.truth import FPRS, KINDS, log_uniform, pure_composition_delta, random_curve


@pytest.mark.parametrize(("one", "other"), list(combinations_with_replacement(KINDS, 2))[::2])
def test_composition_never_lowers_risk(one, other):
    first, second = random_curve(one, 10), random_curve(other, 11)
    alone = np.maximum(first.tpr(FPRS[1:]), second.tpr(FPRS[1:]))
    # Each curve overstates by its own small margin.
    assert np.all(theory.compose([first, second]).tpr(FPRS[1:]) >= alone * (1 - 1e-3))


@pytest.mark.parametrize("seed", range(12))
def test_pure_composition_against_the_binomial_sum(seed):
    rng = np.random.default_rng(seed)
    each, times = log_uniform(rng, 1e-4, 50), int(log_uniform(rng, 2, 200))
    delta = log_uniform(rng, 1e-13, 1e-5)
    epsilon = theory.compose([(theory.approximate_dp(each), times)]).epsilon(delta)
    assert pure_composition_delta(each, times, epsilon * (1 + 1e-13)) <= delta
    assert pure_composition_delta(each, times, 0.99 * epsilon) > delta


def test_failure_probabilities_compound():
    curve = theory.compose([(theory.approximate_dp(0.1, 0.01), 10)])
    assert curve.tpr(0.0) == pytest.approx(1 - 0.99**10)
    assert curve.delta(0.5) == pytest.approx(
        1 - 0.99**10 * (1 - float(pure_composition_delta(0.1, 10, 0.5))), rel=1e-3
    )


@pytest.mark.parametrize(("each", "times"), [(0.1, 50), (2, 3), (0.02, 5000)])
def test_laplace_composition_against_dp_accounting(each, times):
    expected = pld.from_laplace_mechanism(1 / each, value_discretization_interval=each / 100)
    expected = expected.self_compose(times)
    curve = theory.compose([theory.laplace(each)] * times)
    assert 0.9999 <= curve.advantage() / expected.get_delta_for_epsilon(0) <= 1.003
    assert 0.9999 <= curve.epsilon(1e-6) / expected.get_epsilon_for_delta(1e-6) <= 1.003
    assert curve.epsilon(0.0) == pytest.approx(each * times)


def test_thousands_of_different_answers_keep_their_sum_and_their_limit():
    epsilons = np.geomspace(0.004, 0.006, 2000)
    curve = theory.compose(map(theory.laplace, epsilons))
    assert curve.epsilon(0.0) == pytest.approx(epsilons.sum())
    central_limit = theory.gdp(np.linalg.norm(epsilons))
    assert curve.advantage() == pytest.approx(central_limit.advantage(), rel=0.005)


def test_families_that_are_closed_under_composition_stay_exact():
    assert theory.compose([theory.gdp(3), (theory.gdp(2), 4)]) == theory.gdp(5)
    assert theory.compose([(theory.zcdp(0.1), 5)]).epsilon(1e-9) == theory.zcdp(0.5).epsilon(1e-9)
    twice = theory.compose([(theory.dpsgd(1, 0.05, 50), 2)])
    assert twice.epsilon(1e-5) == pytest.approx(theory.dpsgd(1, 0.05, 100).epsilon(1e-5))
    assert theory.compose([]).advantage() == 0


def test_renyi_guarantees_compose_at_least_as_tightly_as_their_sum():
    mixed = theory.compose([(theory.rdp(8, 0.1), 10), theory.zcdp(0.125)])
    assert theory.gdp(math.sqrt(0.5)).epsilon(1e-6) <= mixed.epsilon(1e-6)
    assert mixed.epsilon(1e-6) <= theory.rdp(8, 2).epsilon(1e-6) * 1.001


def test_composing_in_stages_loses_nothing():
    stage = theory.compose([(theory.laplace(0.1), 10), theory.gdp(0.2)])
    at_once = theory.compose([(theory.laplace(0.1), 30), (theory.gdp(0.2), 3)])
    assert theory.compose([(stage, 3)]).epsilon(1e-6) == at_once.epsilon(1e-6)


@pytest.mark.filterwarnings("error")
def test_a_loss_too_large_to_sum_counts_as_exposure():
    huge = theory.subsample(theory.laplace(1e200), 0.5)
    assert theory.compose([huge, theory.gdp(1)]).advantage() == 1


def test_three_methods_side_by_side():
    bounds = theory.compare_composition([(theory.approximate_dp(0.1, 1e-8), 100)], 1e-5)
    assert bounds.basic == pytest.approx(10)
    assert bounds.advanced == pytest.approx(math.sqrt(-2 * math.log(9e-6)) + 10 * math.expm1(0.1))
    assert pure_composition_delta(0.1, 100, bounds.exact) == pytest.approx(9e-6, rel=0.02)


def test_methods_that_give_no_bound_say_so():
    pure = theory.compare_composition([(theory.laplace(1), 3)], 0)
    assert (pure.basic, pure.advanced, pure.exact) == (3, math.inf, 3)
    spent = theory.compare_composition([(theory.approximate_dp(1, 1e-5), 3)], 1e-5)
    assert spent.basic == spent.advanced == spent.exact == math.inf


def test_curves_without_an_epsilon_share_delta():
    bounds = theory.compare_composition([(theory.gdp(0.1), 10)], 1e-5)
    assert bounds.basic == pytest.approx(10 * theory.gdp(0.1).epsilon(1e-6))
    assert bounds.exact < bounds.basic < bounds.advanced


@pytest.mark.parametrize("curves", [theory.gdp(1), [1.0], [(theory.gdp(1), -1)]])
def test_bad_lists_are_refused(curves):
    with pytest.raises(theory.ParameterError, match="times"):
        theory.compose(curves)
