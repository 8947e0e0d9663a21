import math
import pickle

import numpy as np
import pytest

from dpaudit import theory
from tests.theory.truth import EVENLY, FPRS, KINDS, log_uniform, mp, random_curve


@pytest.fixture(
    scope="module", params=[(kind, seed) for kind in KINDS for seed in range(3)], ids=str
)
def curve(request):
    return random_curve(*request.param)


def assert_well_formed(curve):
    tprs = curve.tpr(FPRS)
    assert np.all((tprs >= FPRS) & (tprs <= 1))
    assert np.all(np.diff(tprs) >= -1e-12 * tprs[1:])
    assert np.all(np.diff(tprs[EVENLY], 2) <= 1e-10)
    np.testing.assert_allclose(curve.fnr(FPRS), 1 - tprs, atol=1e-10)
    assert curve.bayes_risk(0.5) == pytest.approx((1 - curve.advantage()) / 2, abs=1e-10)


def test_curves_are_monotone_and_convex(curve):
    assert_well_formed(curve)


def test_curves_are_symmetric(curve):
    fprs = np.linspace(0.01, 0.9 * curve.fnr(0.0), 9)
    np.testing.assert_allclose(curve.fnr(curve.fnr(fprs)), fprs, atol=1e-4)


def test_delta_and_bayes_risk_agree_with_a_search_over_tests(curve):
    fprs = np.concatenate([np.geomspace(1e-14, 0.5, 50_000), 1 - np.geomspace(1e-14, 0.5, 50_000)])
    tprs = curve.tpr(fprs)
    for epsilon in (0.0, 0.3, 2.0):
        searched = max((tprs - math.exp(epsilon) * fprs).max(), 0)
        assert searched - 1e-12 <= curve.delta(epsilon) <= searched + 1e-3
    for prior in (0.05, 0.8):
        searched = (prior * (1 - tprs) + (1 - prior) * fprs).min()
        assert searched - 1e-3 <= curve.bayes_risk(prior) <= searched + 1e-12


@pytest.mark.parametrize("delta", [0.2, 1e-3, 1e-8])
def test_epsilon_at_delta_gives_a_guarantee_that_covers_the_curve(curve, delta):
    epsilon = curve.epsilon(delta)
    if math.isinf(epsilon):
        assert curve.tpr(0.0) > delta
        return
    assert np.all(theory.approximate_dp(epsilon, delta).tpr(FPRS) >= curve.tpr(FPRS) * (1 - 1e-7))
    assert epsilon == 0 or curve.delta(epsilon * 0.999) > delta


def test_a_group_applies_the_curve_once_for_each_record(curve):
    expected = curve.tpr(curve.tpr(curve.tpr(FPRS)))
    found = curve.group(3).tpr(FPRS)
    assert np.all(found >= expected * (1 - 1e-8))
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_arrays_keep_their_shape_and_curves_pickle(curve):
    grid = np.array([[0.1, 0.2], [0.3, 0.4]])
    copy = pickle.loads(pickle.dumps(curve))
    for name in ("tpr", "fnr", "delta", "epsilon", "bayes_risk", "attack_success", "posterior"):
        assert getattr(copy, name)(grid)[1, 0] == getattr(curve, name)(0.3)
        assert type(getattr(curve, name)(1)) is float


def test_posterior_from_one_percent():
    beliefs = [theory.approximate_dp(epsilon).posterior(0.01) for epsilon in (0.1, 1, 3, 8, 10)]
    assert [round(100 * belief, 1) for belief in beliefs] == [1.1, 2.7, 16.9, 96.8, 99.6]


def test_posterior_with_delta_needs_a_floor_on_the_fpr():
    assert theory.approximate_dp(0.1, 1e-9).posterior(0.01) == 1
    assert theory.gdp(1).posterior(0.01, fpr=0.001) == pytest.approx(0.1560, abs=1e-4)


def test_known_values():
    assert theory.gdp(1).attack_success(1e-4) == pytest.approx(0.003274, abs=1e-6)
    assert theory.gdp(1).group(2).tpr(0.01) == pytest.approx(0.372081, abs=1e-6)
    assert theory.approximate_dp(0.5).group(7).epsilon(0.0) == pytest.approx(3.5)


def test_many_renyi_orders_approach_zcdp():
    orders = 1 + np.geomspace(1e-3, 100, 150)
    many, every = theory.rdp(orders, orders / 2).tpr(FPRS[1:]), theory.zcdp(0.5).tpr(FPRS[1:])
    np.testing.assert_allclose(many, every, rtol=0.01)
    assert np.all(every >= theory.gdp(1).tpr(FPRS[1:]))


@pytest.mark.parametrize("seed", range(25))
def test_renyi_tpr_is_just_beyond_what_the_divergence_allows(seed):
    rng = np.random.default_rng(seed)
    order, bound = 1 + log_uniform(rng, 1e-3, 1e4), log_uniform(rng, 1e-8, 30)
    fpr = log_uniform(rng, 1e-12, 0.9)

    def divergence(p, q):
        p, q, a = mp.mpf(p), mp.mpf(q), mp.mpf(order)
        return mp.log(p**a * q ** (1 - a) + (1 - p) ** a * (1 - q) ** (1 - a)) / (a - 1)

    def allowed(tpr):
        return tpr <= fpr or (tpr < 1 and max(divergence(tpr, fpr), divergence(fpr, tpr)) <= bound)

    tpr = theory.rdp(order, bound).tpr(fpr)
    assert allowed(0.995 * tpr) and not allowed(tpr * (1 + 1e-10))


@pytest.mark.parametrize("mu", [1e-9, 1e-5, 0.3, 40, 1e4])
@pytest.mark.parametrize("delta", [1e-12, 1e-80])
def test_gaussian_epsilon_in_high_precision(mu, delta):
    def true_delta(epsilon):
        m, e = mp.mpf(mu), mp.mpf(epsilon)
        return mp.ncdf(m / 2 - e / m) - mp.exp(e) * mp.ncdf(-m / 2 - e / m)

    epsilon = theory.gdp(mu).epsilon(delta)
    assert true_delta(epsilon * (1 + 1e-9)) <= delta < true_delta(epsilon * (1 - 1e-6))


@pytest.mark.parametrize(
    "make",
    [
        lambda: theory.approximate_dp(1000, 1e-12),
        lambda: theory.approximate_dp(1e300).group(5),
        lambda: theory.laplace(1000),
        lambda: theory.gdp(1000),
        lambda: theory.zcdp(1000),
        lambda: theory.rdp(2, 1000),
        lambda: theory.rdp([2, math.inf], [math.inf, 1]),
        lambda: theory.dpsgd(0.01, 1, 10**6),
        lambda: theory.dpsgd(0.01, 0.01, 10**6),
        lambda: theory.dpsgd(1e9, 1e-30, 5),
        lambda: theory.compose([(theory.laplace(1000), 1000), theory.gdp(100)]),
        lambda: theory.compose([(theory.approximate_dp(1e-6), 10**6)]),
        lambda: theory.approximate_dp(1e-3).group(10**6),
    ],
)
def test_extreme_parameters_give_finite_answers(make):
    curve = make()
    assert_well_formed(curve)
    assert 0 <= curve.epsilon(1e-12) < math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.gdp(-1), "mu"),
        (lambda: theory.laplace(math.nan), "epsilon"),
        (lambda: theory.approximate_dp(1, 1), "delta"),
        (lambda: theory.rdp(1, 1), "order"),
        (lambda: theory.rdp([2, 3], [1]), "each order"),
        (lambda: theory.dpsgd(1, 1.5, 10), "sample_rate"),
        (lambda: theory.dpsgd(1, 0.5, 2.5), "steps"),
        (lambda: theory.dpsgd(1, 0.5, 10**10), "Cannot compose"),
        (lambda: theory.gdp(1).tpr([0.1, math.nan]), "fpr"),
        (lambda: theory.gdp(1).epsilon("small"), "delta"),
        (lambda: theory.gdp(1).group(0), "k"),
    ],
)
def test_bad_parameters_are_named(call, message):
    with pytest.raises(theory.ParameterError, match=message):
        call()
