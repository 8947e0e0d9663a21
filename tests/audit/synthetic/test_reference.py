import numpy as np
import pytest
from scipy.stats import norm

from dpaudit import InputError, audit_synthetic
from dpaudit.teaching import GaussianMarginals, LaplaceMarginals, PateLabels
from tests.audit.synthetic import zoo

DOMAIN = {"side": zoo.CATEGORIES["side"], "kind": zoo.CATEGORIES["kind"]}
PATE = PateLabels(DOMAIN, label="kind")


def audit(generator, runs):
    table = zoo.people(*generator.domain, rows=16)
    return audit_synthetic(generator, table, generator.claim, runs=runs, seed=1, workers=1)


def test_laplace_marginals_stand_with_a_bound_of_half_their_epsilon():
    report = audit(LaplaceMarginals({"kind": DOMAIN["kind"]}), 1200)
    assert report.verdict == "not_refuted"
    assert 0.5 <= report.epsilon_lower <= 1


@pytest.mark.parametrize("generator", [GaussianMarginals(DOMAIN), PATE])
def test_the_others_stand_with_a_bound_above_zero(generator):
    report = audit(generator, 700)
    assert report.verdict == "not_refuted"
    assert 0 < report.epsilon_lower <= 1


@pytest.mark.parametrize(
    ("generator", "runs", "cause"),
    [
        (LaplaceMarginals(zoo.CATEGORIES), 600, "composition"),
        (GaussianMarginals(DOMAIN), 300, "domain"),
        (PATE, 300, "sensitivity"),
    ],
)
def test_each_broken_twin_falls(generator, runs, cause):
    assert [finding.cause for finding in audit(generator.broken_twin(), runs).findings] == [cause]


def test_a_label_that_follows_a_public_column_is_not_taken_for_a_copy():
    twin = PateLabels(
        {"side": ["right", "left"], "kind": ["cat", "dog"]}, label="kind"
    ).broken_twin()
    assert [finding.witness["leak"] for finding in audit(twin, 600).findings] == ["votes"]


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
def test_laplace_accounting_adds_up_to_the_claim(neighbours):
    generator = LaplaceMarginals(DOMAIN, 0.8, neighbours=neighbours)
    assert generator.scale == pytest.approx(5 if neighbours == "replace" else 2.5)
    assert generator.curve.epsilon(0) == pytest.approx(0.8, rel=0.01)


@pytest.mark.parametrize(("generator", "moved"), [(GaussianMarginals(DOMAIN), 2), (PATE, 40)])
def test_gaussian_noise_meets_the_closed_form(generator, moved):
    mu = np.sqrt(moved) / generator.sigma
    delta = norm.cdf(mu / 2 - 1 / mu) - np.e * norm.cdf(-mu / 2 - 1 / mu)
    assert 0.95e-5 < delta <= 1.000001e-5
    assert generator.curve.delta(1) == pytest.approx(delta)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"domain": {"age": {"min": 0, "max": 9}}}, "tuple"),
        ({"domain": {"age": (9, 0)}}, "tuple"),
        ({"domain": {"kind": []}}, "list of categories"),
        ({"domain": DOMAIN, "neighbours": "one-answer"}, "add-remove or replace"),
        ({"domain": DOMAIN, "epsilon": 0}, "above 0"),
    ],
)
def test_bad_settings_are_named(options, words):
    with pytest.raises(InputError, match=words):
        LaplaceMarginals(**options)


def test_teachers_learn_the_label():
    table = zoo.people("age", rows=3000).assign(old=lambda table: table["age"] > 50)
    teach = PateLabels({"age": (0, 100), "old": [False, True]}, 8, label="old")
    labelled = teach(table, np.random.default_rng(1))
    assert np.mean(labelled["old"].astype(bool) == (labelled["age"] > 50)) >= 0.9
