import math

import dp_accounting as dp
import numpy as np
import pytest

from dpaudit import theory
from dpaudit.theory.divergences import gdp_mu, renyi_epsilon, zcdp_rho
from tests.theory.truth import FPRS, mp

PURE = [
    family(epsilon)
    for family in (theory.laplace, theory.approximate_dp)
    for epsilon in (1e-7, 0.01, 1, 8)
]


def true_divergence(curve, order):
    e, a = mp.mpf(curve.epsilon(0.0)), mp.mpf(order)
    if curve == theory.laplace(float(e)):
        moment = (a * mp.exp((a - 1) * e) + (a - 1) * mp.exp(-a * e)) / (2 * a - 1)
    else:
        moment = (mp.exp(a * e) + mp.exp((1 - a) * e)) / (1 + mp.exp(e))
    return float(mp.log(moment) / (a - 1))


@pytest.mark.parametrize("curve", PURE)
def test_renyi_and_rho_cover_pure_mechanisms_at_every_order(curve):
    for order in (1.0001, 1.5, 2, 30, 1e4):
        exact = true_divergence(curve, order)
        assert exact * (1 - 1e-12) <= renyi_epsilon(curve, order) <= 1.01 * exact
        assert exact <= order * zcdp_rho(curve) * (1 + 1e-12)


@pytest.mark.parametrize("curve", PURE)
def test_mu_is_the_least_that_covers_the_curve(curve):
    gaussian = theory.gdp(gdp_mu(curve))
    assert np.all(gaussian.tpr(FPRS) >= curve.tpr(FPRS) * (1 - 1e-12))
    assert gaussian.advantage() == pytest.approx(curve.advantage())


@pytest.mark.parametrize(("order", "slack"), [(2, 1e-6), (16, 1e-6), (300, 1e-6), (7.5, 0.02)])
def test_dpsgd_against_the_rdp_accountant(order, slack):
    accountant = dp.rdp.RdpAccountant([order])
    accountant.compose(dp.PoissonSampledDpEvent(0.01, dp.GaussianDpEvent(1.5)), 1000)
    ratio = renyi_epsilon(theory.dpsgd(1.5, 0.01, 1000), order) / accountant.rdp[0]
    assert 1 <= ratio <= 1 + slack


def test_a_chance_of_exposure_has_no_finite_cost():
    for curve in (theory.approximate_dp(1, 1e-12), theory.dpsgd_schedule([(0, 0.1, 1), (1, 1, 1)])):
        assert renyi_epsilon(curve, 2) == zcdp_rho(curve) == gdp_mu(curve) == math.inf


def test_a_renyi_bound_covers_only_lower_orders():
    curve = theory.rdp([4, 8], [1, 3])
    assert [renyi_epsilon(curve, order) for order in (2, 5, 9)] == [1, 3, math.inf]


def test_costs_add_over_a_composition():
    curve = theory.compose([(theory.gdp(0.5), 4), theory.zcdp(0.25)])
    assert zcdp_rho(curve) == pytest.approx(0.75)
    assert renyi_epsilon(curve, 4) == pytest.approx(3)
    assert gdp_mu(curve) == math.inf
