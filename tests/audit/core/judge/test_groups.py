"""Counts on tables that are several records apart."""

import math

import numpy as np
import pytest
from scipy import stats

from dpaudit import Claim, theory
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge
from dpaudit.theory.intervals import group_epsilon

TIGHT = [(Claim(gdp=0.5), stats.norm(scale=2)), (Claim(epsilon=0.5), stats.laplace(scale=2))]


def judged(claim, hits, alarms, trials, group, confidence=0.95):
    judge = Judge(claim, confidence=confidence, seed=0)
    judge.weigh(Counts(hits, trials, alarms, trials, group), share=1, attack="an attack")
    return judge.report("test", runs=2 * trials, untested=[], provenance={"test": True})


@pytest.mark.parametrize(("claim", "noise"), TIGHT)
@pytest.mark.parametrize(("shift", "least", "most"), [(6, 0, 0.2), (8, 0.9, 1)])
def test_a_count_at_its_claim_stands_and_one_with_less_noise_falls(
    claim, noise, shift, least, most
):
    errors = np.random.default_rng(0).binomial(1000, noise.sf(shift / 2), (30, 2)).tolist()
    reports = [judged(claim, 1000 - missed, alarms, 1000, 6, 0.8) for missed, alarms in errors]
    assert least <= np.mean([report.verdict == "violated" for report in reports]) <= most


def test_the_bounds_and_the_tightness_are_those_of_one_record():
    errors = [round(1e6 * noise.sf(3)) for _, noise in TIGHT]
    gaussian, laplace = (
        judged(claim, 10**6 - wrong, wrong, 10**6, 6)
        for (claim, _), wrong in zip(TIGHT, errors, strict=True)
    )
    assert 0.495 < gaussian.tightness.mu_lower < 0.5
    assert gaussian.tightness.share == pytest.approx(1, abs=1e-3)
    assert 0.495 < laplace.epsilon_lower < 0.5
    assert "a group of 6 records" in laplace.measurements[0].allowed_by


def test_a_group_clears_nothing():
    assert judged(Claim(epsilon=0.1), 5000, 5000, 10_000, 2).verdict == "inconclusive"


@pytest.mark.parametrize(("delta", "group", "fpr"), [(0, 2, 0.3), (1e-3, 5, 0.01), (0.01, 9, 1e-3)])
def test_the_bound_inverts_the_curve_of_a_group(delta, group, fpr):
    tpr = theory.approximate_dp(0.4, delta).group(group).tpr(fpr)
    assert 0.4 - 1e-5 < group_epsilon(tpr, fpr, delta, group) <= 0.4


def test_in_the_tail_a_group_multiplies_epsilon():
    assert group_epsilon(1e-3 * math.exp(3), 1e-3, 0, 3) == pytest.approx(1, abs=1e-5)
    assert group_epsilon(0.25, 0.1, 0.05, 4) == 0
