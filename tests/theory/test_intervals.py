import json
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import stats

from dpaudit import theory
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge
from dpaudit.theory import one_run
from dpaudit.theory.intervals import rate_lower, rate_upper
from dpaudit.theory.one_run import Guesses

REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())["statistics"]


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (10, 10), (3, 17), (400, 1000)])
def test_bounds_are_the_exact_binomial_interval(successes, trials):
    exact = stats.binomtest(successes, trials).proportion_ci(0.95, "exact")
    assert rate_lower(successes, trials, 0.025) == pytest.approx(exact.low, abs=1e-9)
    assert rate_upper(successes, trials, 0.025) == pytest.approx(exact.high, abs=1e-9)


def test_a_bound_is_right_where_scipys_quantile_is_not():
    # With so many trials the count is Poisson, whose tail mpmath gives directly.
    mean = float(rate_lower(1000, 10**9, 0.025)) * 10**9
    assert float(mpmath.gammainc(1000, 0, mean, regularized=True)) == pytest.approx(0.025, rel=1e-3)


def judged_epsilon(counts, delta=0, confidence=0.95):
    judge = Judge(None, delta=delta, confidence=confidence)
    return judge.weigh(Counts(*counts), share=1, attack="any").epsilon_lower


@pytest.mark.parametrize(
    ("counts", "epsilon"),
    [
        ((400, 1000, 100, 1000), 1.12218),
        ((900, 1000, 600, 1000), 1.12218),
        ((100, 100, 0, 100), 3.281),
        ((1000, 1000, 0, 1000), 5.601),
        ((10_000, 10_000, 0, 10_000), 7.905),
        ((100, 1000, 400, 1000), 0),
    ],
)
def test_epsilon_from_counts(counts, epsilon):
    assert judged_epsilon(counts) == pytest.approx(epsilon, abs=5e-4)


@pytest.mark.parametrize(("delta", "epsilon"), [(0, 0.7022), (1e-4, 0.6730)])
def test_the_one_run_p_value_crosses_its_level_at_the_known_epsilon(delta, epsilon):
    outcome = Guesses(canaries=1000, guesses=100, correct=75, level=0.05)
    assert one_run.p_value(outcome, epsilon - 1e-3, delta) < 0.05
    assert one_run.p_value(outcome, epsilon + 1e-3, delta) > 0.05


@pytest.mark.parametrize(("mu", "rejected"), [(0.600, True), (0.605, False)])
def test_the_one_run_test_of_a_curve_stops_at_the_known_mu(mu, rejected):
    epsilons = np.linspace(0, 10, 2000)
    least_fpr = one_run.least_fpr_of_profile(epsilons, theory.gdp(mu).delta(epsilons))
    assert one_run.rejects_curve(Guesses(1000, 100, 90, 0.05), least_fpr) is rejected


@pytest.mark.parametrize("case", REFERENCE["clopper_pearson"])
def test_reference_bounds(case):
    bound = rate_upper if case["side"] == "upper" else rate_lower
    found = bound(case["k"], case["n"], 1 - case["confidence"])
    assert found == pytest.approx(case["bound"], rel=1e-6, abs=0)


@pytest.mark.parametrize("case", REFERENCE["epsilon_lower_bound"])
def test_reference_epsilons(case):
    counts = case["tp"], case["tp"] + case["fn"], case["fp"], case["fp"] + case["tn"]
    found = judged_epsilon(counts, case["delta"], case["confidence"])
    assert found == pytest.approx(case["epsilon_lower"], rel=1e-6)
