import math

import dp_accounting as dp
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from dpaudit import theory
from dpaudit.theory.mechanisms import discrete_laplace
from tests.theory.truth import FPRS, discrete_delta

EPSILONS = (0.0, 0.2, 1.0, 3.0)


def assert_matches(curve, p, q, tolerance=1e-6):
    for epsilon in EPSILONS:
        exact = discrete_delta(p, q, epsilon)
        assert exact - 1e-14 <= curve.delta(epsilon) <= exact * (1 + tolerance) + 1e-14


def test_randomized_response():
    p = np.array([0.76, 0.06, 0.06, 0.06, 0.06])
    assert_matches(theory.randomized_response(0.3, 5), p, np.roll(p, 1))
    assert theory.randomized_response(0.5).epsilon(0.0) == pytest.approx(math.log(3))


@pytest.mark.parametrize(("sigma", "shift"), [(0.4, 1), (3, 2), (40, 7)])
def test_discrete_noise(sigma, shift):
    points = np.arange(-2000, 2001)
    for curve, weights in [
        (theory.discrete_gaussian(sigma, shift), np.exp(-((points / sigma) ** 2) / 2)),
        (discrete_laplace(1 / sigma, shift), np.exp(-np.abs(points) / sigma)),
    ]:
        p = weights / weights.sum()
        assert_matches(curve, p, np.roll(p, shift))


def test_sampling_and_then_composing_keeps_the_directions_apart():
    absent, sampled = np.array([0.0, 0.18, 0.72, 0.1]), np.array([0.1, 0.72, 0.18, 0.0])
    present = 0.7 * absent + 0.3 * sampled
    curve = theory.subsample(theory.approximate_dp(math.log(4), 0.1), 0.3)
    assert_matches(curve, present, absent)
    cubes = [np.einsum("i,j,k->ijk", x, x, x) for x in (present, absent)]
    assert_matches(theory.compose([(curve, 3)]), *cubes, tolerance=0.005)


def test_sampling_amplifies_pure_epsilon():
    curve = theory.subsample(theory.laplace(2), 0.01)
    assert curve.epsilon(0.0) == pytest.approx(math.log1p(0.01 * math.expm1(2)))


@pytest.mark.parametrize(
    "event",
    [
        dp.GaussianDpEvent(2.0),
        dp.SelfComposedDpEvent(dp.LaplaceDpEvent(5.0), 20),
        dp.SelfComposedDpEvent(dp.dp_event.DiscreteLaplaceDpEvent(0.1, 3), 5),
        dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.2, dp.LaplaceDpEvent(1.0)), 40),
        dp.ComposedDpEvent(
            [
                dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(1.5)), 99),
                dp.LaplaceDpEvent(3.0),
                dp.GaussianDpEvent(4.0),
                dp.NoOpDpEvent(),
            ]
        ),
    ],
    ids=lambda event: type(event).__name__,
)
def test_events_agree_with_the_pld_accountant(event):
    accountant = dp.pld.PLDAccountant().compose(event)
    curve = theory.from_event(event)
    assert 0.998 <= curve.epsilon(1e-6) / accountant.get_epsilon(1e-6) <= 1.005
    assert 0.998 <= curve.advantage() / accountant.get_delta(0) <= 1.005


def test_repeated_randomized_response_counts_every_answer():
    event = dp.SelfComposedDpEvent(dp.RandomizedResponseDpEvent(0.5, 2), 10)
    assert theory.from_event(event).epsilon(0.0) == pytest.approx(10 * math.log(3))


def test_concentrated_events():
    assert theory.from_event(dp.ZCDpEvent(0.5)).tpr(0.1) == pytest.approx(0.48373, abs=1e-4)
    assert theory.from_event(dp.ZCDpEvent(0.5, xi=0.2)).tpr(0.1) > 0.5


@pytest.mark.parametrize(
    "event", [dp.NonPrivateDpEvent(), dp.GaussianDpEvent(0.0), dp.LaplaceDpEvent(0.0)]
)
def test_events_without_noise_give_no_privacy(event):
    assert theory.from_event(dp.ComposedDpEvent([event, dp.GaussianDpEvent(1.0)])).advantage() == 1


@pytest.mark.parametrize(
    "event", [dp.UnsupportedDpEvent(), dp.SampledWithoutReplacementDpEvent(9, 3, dp.NoOpDpEvent())]
)
def test_unknown_events_are_refused(event):
    with pytest.raises(theory.ParameterError, match=type(event).__name__):
        theory.from_event(event)


def test_a_composed_pld_is_read_from_its_safe_side():
    step = pld.from_gaussian_mechanism(0.5, sampling_prob=0.002, value_discretization_interval=2e-4)
    curve = theory.from_pld(step.self_compose(10_000))
    assert 0.01346926 <= curve.tpr(1e-4) <= 0.0136
    assert np.all(curve.tpr(FPRS) >= FPRS)


def test_a_pld_does_not_understate_at_tiny_delta():
    step = pld.from_gaussian_mechanism(4, sampling_prob=0.01)
    assert theory.from_pld(step.self_compose(10_000)).epsilon(1e-12) >= 1.710343


def test_a_pld_composes_further():
    single = pld.from_discrete_gaussian_mechanism(5, sampling_prob=0.5)
    curve = theory.compose([(theory.from_pld(single), 30)])
    expected = single.self_compose(30).get_epsilon_for_delta(1e-6)
    assert 0.9999 <= curve.epsilon(1e-6) / expected <= 1.005


def test_an_optimistic_pld_is_refused():
    optimistic = pld.from_laplace_mechanism(9, pessimistic_estimate=False, use_connect_dots=False)
    with pytest.raises(theory.ParameterError, match="optimistic"):
        theory.from_pld(optimistic)
