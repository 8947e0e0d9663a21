import inspect
from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, audit_synthetic
from dpaudit.teaching import PateLabels
from tests.audit.synthetic import zoo

TWO, THREE = ("colour", "kind"), ("colour", "kind", "side")
ONE, GAUSSIAN = Claim(epsilon=1), Claim(epsilon=1, delta=1e-5)


def audit(generate, columns, claim=ONE, **options):
    table = zoo.people(*columns, rows=16)
    return audit_synthetic(generate, table, claim, seed=1, confidence=0.999, workers=1, **options)


def in_pandas(table, share):
    columns = {}
    for name in table:
        counts = table[name].value_counts().reindex(zoo.CATEGORIES[name], fill_value=0)
        weights = (counts + np.random.laplace(0, 2 * share, len(counts))).clip(lower=1e-9)
        columns[name] = np.random.choice(counts.index, 200, p=weights / weights.sum())
    return pd.DataFrame(columns)


@pytest.mark.parametrize("share", [0.5, 0.8])
@pytest.mark.parametrize(
    ("generate", "columns", "claim", "sampler"),
    [
        (
            lambda t, rng, share: zoo.marginals(t, rng, 1 / share),
            ("colour", "age"),
            ONE,
            "laplace(",
        ),
        (zoo.gaussian_marginals, TWO, GAUSSIAN, "normal("),
        (in_pandas, TWO, ONE, "laplace("),
    ],
)
def test_too_little_noise_is_refuted_in_few_fits_with_its_line(
    generate, columns, claim, sampler, share
):
    report = audit(partial(generate, share=share), columns, claim)
    (finding,) = report.findings
    assert (finding.basis, finding.witness["leak"]) == ("premise", "budget-per-column")
    assert sampler in finding.location.code
    assert report.runs <= 55


def test_the_excess_is_found_at_a_large_epsilon():
    report = audit(partial(zoo.marginals, epsilon=10), TWO, Claim(epsilon=8))
    assert (report.verdict, report.runs <= 55) == ("violated", True)


@pytest.mark.parametrize(
    ("generate", "claim"),
    [(zoo.marginals, ONE), (zoo.gaussian_marginals, GAUSSIAN), (zoo.consistent_marginals, ONE)],
)
def test_a_correct_generator_gets_a_bill_for_all_of_its_budget(generate, claim):
    report = audit(generate, TWO, claim, runs=300)
    assert report.verdict == "not_refuted"
    assert report.details["bill"]["epsilon"] == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(
    ("generate", "claim"),
    [
        (zoo.private_structure, ONE),
        (partial(zoo.private_structure, selection="noisy max"), ONE),
        (PateLabels({name: zoo.CATEGORIES[name] for name in THREE}, label="colour"), GAUSSIAN),
    ],
)
def test_private_selection_is_not_accused(generate, claim):
    assert audit(generate, THREE, claim, runs=350).verdict == "not_refuted"


@pytest.mark.parametrize(("epsilon", "verdict"), [(8, "not_refuted"), (8.5, "violated")])
def test_a_slow_generator_gets_its_verdict_within_50_fits(epsilon, verdict, monkeypatch):
    monkeypatch.setattr("dpaudit.audit.trace.runs._SLOW_SECONDS", -1)
    report = audit(partial(zoo.marginals, epsilon=epsilon), TWO, Claim(epsilon=8))
    assert (report.verdict, report.runs <= 50) == (verdict, True)


def test_a_slow_generator_that_copies_a_strange_row_is_not_cleared(monkeypatch):
    def generate(table, rng):
        strange = table[~table["colour"].isin(zoo.CATEGORIES["colour"])]
        return pd.concat([zoo.marginals(table, rng), strange])

    monkeypatch.setattr("dpaudit.audit.trace.runs._SLOW_SECONDS", -1)
    assert audit(generate, TWO).verdict == "violated"


def test_a_black_box_is_not_traced():
    report = audit(partial(zoo.marginals, epsilon=1.25), TWO, runs=300, black_box=True)
    assert (report.verdict, "bill" in report.details) == ("not_refuted", False)


def test_a_fault_that_sampling_shows_too_is_one_finding_with_the_line():
    (finding,) = audit(partial(zoo.marginals, epsilon=8), THREE, runs=300).findings
    source, first = inspect.getsourcelines(zoo._noisy)
    assert (finding.basis, finding.location.line) == ("claim", first + len(source) - 1)
