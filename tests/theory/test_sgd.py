import math
import tracemalloc

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from dpaudit import theory
from dpaudit.theory.accounting import Part, compose_parts
from dpaudit.theory.losses import SampledGaussianLoss
from dpaudit.theory.polygon import PolygonCurve
from tests.theory.truth import log_uniform, step_delta


def oracle(phases, interval=5e-4):
    total = pld.identity(interval)
    for sigma, rate, steps in phases:
        step = pld.from_gaussian_mechanism(
            sigma, sampling_prob=rate, value_discretization_interval=interval
        )
        total = total.compose(step.self_compose(steps))
    return total


@pytest.mark.parametrize(
    "phases",
    [
        [(1.1, 0.02, 500)],
        [(3, 0.6, 20)],
        [(0.8, 0.01, 30)],
        [(2, 0.05, 100), (1.2, 0.02, 300), (6, 1, 2)],
    ],
    ids=str,
)
def test_the_fast_path_agrees_with_dp_accounting(phases):
    expected, curve = oracle(phases), theory.dpsgd_schedule(phases)
    assert 0.999 <= curve.advantage() / expected.get_delta_for_epsilon(0) <= 1.005
    for delta in (1e-3, 1e-7):
        epsilon = expected.get_epsilon_for_delta(delta)
        assert 0.999 * epsilon <= curve.epsilon(delta) <= 1.005 * epsilon
        assert 0.99 * epsilon <= theory.dpsgd_epsilon_lower(phases, delta) <= epsilon


@pytest.mark.parametrize("seed", range(20))
def test_one_step_is_bracketed_tightly(seed):
    rng = np.random.default_rng(seed)
    sigma, rate = log_uniform(rng, 0.01, 30), log_uniform(rng, 1e-5, 1)
    delta = log_uniform(rng, 1e-12, 1e-8)
    upper = theory.dpsgd(sigma, rate, 1).epsilon(delta)
    lower = theory.dpsgd_epsilon_lower([(sigma, rate, 1)], delta)
    assert step_delta(sigma, rate, upper) <= delta < step_delta(sigma, rate, 0.99 * upper)
    assert step_delta(sigma, rate, lower) >= delta
    assert lower > 0.9 * upper


@pytest.mark.parametrize(("sigma", "steps"), [(30, 1000), (2, 10), (50, 10**5), (0.1, 7)])
def test_the_lattice_reproduces_the_gaussian_closed_form(sigma, steps):
    loss = SampledGaussianLoss(sigma, 1.0)
    found = PolygonCurve(compose_parts([Part(loss, loss, steps)]))
    deltas = np.geomspace(1e-18, 1e-2, 9)
    ratios = found.epsilon(deltas) / theory.gdp(math.sqrt(steps) / sigma).epsilon(deltas)
    assert np.all((ratios >= 1) & (ratios <= 1.005))


@pytest.mark.parametrize(("sigma", "rate", "steps"), [(0.6, 1e-5, 10), (0.8, 1e-5, 30)])
def test_a_heavy_tail_is_that_of_one_rare_step(sigma, rate, steps):
    epsilon = theory.dpsgd(sigma, rate, steps).epsilon(1e-12)
    assert 0.97e-12 <= steps * step_delta(sigma, rate, epsilon) <= 1e-12


@pytest.mark.parametrize(
    ("phase", "delta"),
    [((0.01, 0.01, 100), 1e-5), ((0.1, 0.05, 200), 1e-5), ((4, 0.01, 10**4), 1e-12)],
)
def test_the_bounds_on_epsilon_are_close(phase, delta):
    upper = theory.dpsgd(*phase).epsilon(delta)
    assert 0.99 * upper <= theory.dpsgd_epsilon_lower([phase], delta) < upper


def test_a_long_schedule_is_merged_in_the_safe_direction():
    phases = [(1.5 * 0.9998**step, 0.02, 20) for step in range(40)]
    parts = [Part(loss := SampledGaussianLoss(s, q), loss, n) for s, q, n in phases]
    unmerged = PolygonCurve(compose_parts(parts)).epsilon(1e-5)
    assert unmerged <= theory.dpsgd_schedule(phases).epsilon(1e-5) <= 1.005 * unmerged
    assert 0.99 * unmerged <= theory.dpsgd_epsilon_lower(phases, 1e-5) <= unmerged


def test_steps_without_noise_expose_whoever_is_sampled():
    assert theory.dpsgd(0, 0.1, 2).tpr(0.0) == pytest.approx(0.19)
    mixed = [(0, 1e-3, 1), (1, 0.01, 100)]
    assert theory.dpsgd_schedule(mixed).epsilon(1e-5) == math.inf
    assert theory.dpsgd_epsilon_lower(mixed, 1e-5) == math.inf
    assert theory.dpsgd_epsilon_lower(mixed, 2e-3) <= theory.dpsgd_schedule(mixed).epsilon(2e-3)


@pytest.mark.parametrize("phases", [[], [(1, 0.5, 0)], [(1, 0, 100)]])
def test_a_run_that_touches_no_data_has_no_risk(phases):
    assert theory.dpsgd_schedule(phases).epsilon(0.0) == 0
    assert theory.dpsgd_epsilon_lower(phases, 1e-5) == 0


def test_a_million_steps_fit_in_little_memory():
    tracemalloc.start()
    try:
        epsilon = theory.dpsgd(0.5, 0.01, 10**6).epsilon(1e-12)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < epsilon < math.inf
    assert peak < 500e6
