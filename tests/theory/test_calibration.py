import math

import numpy as np
import pytest

from dpaudit import theory
from dpaudit.theory.saving import epsilon_route
from tests.theory.truth import log_uniform


@pytest.mark.parametrize("seed", range(9))
def test_the_noise_meets_the_goal_and_a_little_less_does_not(seed):
    rng = np.random.default_rng(seed)
    rate, steps = log_uniform(rng, 0.01, 1), int(log_uniform(rng, 50, 3000))
    fpr = log_uniform(rng, 1e-6, 0.05)
    goal, limit, measure = [
        ({"advantage": 0.05}, 0.05, lambda curve: curve.advantage()),
        ({"fpr": fpr, "tpr": 4 * fpr}, 4 * fpr, lambda curve: curve.tpr(fpr)),
        ({"epsilon": 3, "delta": 1e-9}, 3, lambda curve: curve.epsilon(1e-9)),
    ][seed % 3]
    found = theory.calibrate_dpsgd(rate, steps, **goal)
    assert found.achieved == measure(theory.dpsgd(found.noise_multiplier, rate, steps)) <= limit
    assert measure(theory.dpsgd(0.997 * found.noise_multiplier, rate, steps)) > limit


def test_no_noise_is_needed_where_records_are_seldom_sampled():
    assert theory.calibrate_dpsgd(0.001, 10, advantage=0.05).noise_multiplier == 0


@pytest.mark.parametrize(
    ("goal", "reason"),
    [
        ({"advantage": 0}, "above 0"),
        ({"epsilon": 1}, "delta above 0"),
        ({"fpr": 0.1, "tpr": 0.05}, "guessing at random"),
        ({"fpr": 0.1, "tpr": 0.1}, "TPR above the FPR"),
        ({"epsilon": 1, "delta": 1e-40}, "numerical reach"),
        ({"advantage": 1e-14}, "numerical reach"),
        ({"fpr": 0, "tpr": 0.1}, "FPR above 0"),
        ({"fpr": 0.1}, "exactly one goal"),
        ({"advantage": 0.1, "epsilon": 1}, "exactly one goal"),
    ],
)
def test_an_unreachable_goal_says_why(goal, reason):
    with pytest.raises(theory.ParameterError, match=reason):
        theory.calibrate_dpsgd(0.01, 100, **goal)


def test_risk_may_rise_or_fall_with_the_parameter():
    exact = -2 * math.log(0.9)
    rising = theory.calibrate(theory.laplace, 0, 50, advantage=0.1)
    falling = theory.calibrate(lambda scale: theory.laplace(1 / scale), 1e-3, 1e6, advantage=0.1)
    assert 0.999 * exact <= rising.parameter <= exact
    assert 0.999 * exact <= 1 / falling.parameter <= exact
    assert max(rising.achieved, falling.achieved) <= 0.1


def test_a_whole_number_of_answers():
    def answers(times):
        return theory.compose([(theory.gdp(0.1), times)])

    found = theory.calibrate(answers, 1, 10**6, fpr=0.01, tpr=0.0924, integer=True)
    assert found.parameter == 100


def test_a_range_may_be_all_safe_or_all_too_risky():
    assert theory.calibrate(theory.gdp, 0.01, 0.02, advantage=0.5).parameter == 0.02
    with pytest.raises(theory.ParameterError, match="Widen the range"):
        theory.calibrate(theory.gdp, 1, 2, advantage=0.01)


@pytest.mark.parametrize(
    "goal", [{"advantage": 0.2}, {"fpr": 0.01, "tpr": 0.1}, {"fpr": 0.5, "tpr": 0.9}]
)
def test_the_route_through_epsilon_promises_the_same_with_more_noise(goal):
    direct = theory.calibrate_dpsgd(0.05, 200, **goal)
    route = epsilon_route(direct, 1e-5)
    promised = direct.goal.measure(theory.approximate_dp(route.epsilon, 1e-5))
    assert promised == pytest.approx(direct.goal.limit)
    assert theory.dpsgd(route.noise_multiplier, 0.05, 200).epsilon(1e-5) <= route.epsilon
    assert route.saving == 1 - direct.noise_multiplier / route.noise_multiplier > 0.1


def test_a_mechanism_that_returns_no_curve_is_refused():
    with pytest.raises(theory.ParameterError, match="must return a curve"):
        theory.calibrate(lambda scale: 1 / scale, 1, 10, advantage=0.1)
