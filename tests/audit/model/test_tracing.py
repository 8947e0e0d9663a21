import inspect
import re
from functools import partial

import numpy as np
import pytest

from dpaudit import Claim, audit_model
from tests.audit.model import cases, zoo

DATA = zoo.blobs()


def audit(train, claim, data=DATA, **settings):
    return audit_model(train, data, claim, shadows=4, seed=0, workers=1, **settings)


def line_of_noise(train):
    lines, first = inspect.getsourcelines(train)
    return first + next(n for n, line in enumerate(lines) if "np.random." in line)


@pytest.mark.parametrize("name", cases.TRACED)
def test_too_little_noise_is_refuted_with_its_line_and_the_twin_gets_a_bill(name):
    train, claim, data = cases.TRACED[name]
    (finding,) = audit(partial(train, share=0.8), claim, data).findings
    assert (finding.location.file, finding.location.line) == (
        "tests/audit/model/zoo.py",
        line_of_noise(train),
    )
    twin = audit(train, claim, data)
    bill = twin.details["bill"]
    assert twin.verdict == "not_refuted" and bill["places"][0]["line"] == line_of_noise(train)
    assert bill["epsilon"] == pytest.approx(bill["claimed_epsilon"], rel=0.05)


def test_under_black_box_nothing_is_traced():
    train, claim, _ = cases.TRACED["output perturbation"]
    report = audit(train, claim, black_box=True)
    assert report.verdict == "not_refuted" and "bill" not in report.details


def test_the_trace_clears_a_claim_that_is_too_large_for_canaries():
    train, claim = partial(zoo.perturbed_output, share=0.2), Claim(20, neighbours="replace")
    assert audit(train, claim).verdict == "not_refuted"
    assert audit(train, claim, black_box=True).verdict == "inconclusive"


def test_a_trace_that_clears_does_not_pass_rows_that_the_model_keeps():
    report = audit(partial(zoo.keeping, form=lambda x, y: x), Claim(1, 1e-5))
    assert report.details["bill"]["epsilon"] < 1 and report.verdict == "violated"


def test_noisy_values_that_the_model_may_not_keep_are_no_pass_and_no_accusation():
    report = audit(partial(zoo.noisy_regression, share=0.8), Claim(gdp=2.0), cases.REGRESSION)
    assert report.verdict == "inconclusive"
    assert "spend more than the claim" in report.details["inconclusive"][0]


def test_dpsgd_costs_the_trace_a_few_runs_and_the_canaries_decide():
    train, claim = partial(zoo.light_sgd, noise_multiplier=30.0), Claim(1, 1e-5)
    traced, untraced = (audit(train, claim, black_box=box) for box in (False, True))
    assert traced.verdict == "not_refuted" and 0 < traced.runs - untraced.runs <= 5
    assert traced.details["canaries"] == untraced.details["canaries"]
    assert any("each record has coins of its own" in note for note in traced.notes)


def test_an_unclipped_record_is_named_unless_the_bounds_excuse_it():
    train, data = partial(zoo.class_sums, mu=0.1, clip=False), (np.tanh(DATA[0]) / 3, DATA[1])
    (finding,) = audit(train, Claim(1, 1e-5), data).findings
    assert finding.cause == "sensitivity" and "--bounds" in finding.remedy and finding.location
    assert audit(train, Claim(1, 1e-5), data, bounds=(-0.4, 0.4)).verdict == "not_refuted"


@pytest.mark.parametrize("fails", ["with NaN", "with an error"])
def test_overflow_on_a_far_record_is_no_violation(fails):
    def train(x, y):
        model = zoo.class_sums(x, y, 0.1)
        if np.abs(x).max() > 20 and fails == "with an error":
            raise ValueError("The input contains infinity.")
        return zoo.Linear(model.weights * np.nan) if np.abs(x).max() > 20 else model

    assert audit(train, Claim(1, 1e-5)).verdict == "not_refuted"


def test_a_traced_report_holds_no_scale_that_the_data_set():
    def train(x, y):
        sums = x.T @ np.eye(3)[y]
        return zoo.Linear(sums + np.random.laplace(0, x[:, 0].max(), sums.shape))

    report = audit(train, Claim(1), (DATA[0] + 7654321, DATA[1]))
    assert report.verdict == "violated"
    assert not re.search(r"(?<![\d.])(76543|7\.654)", report.to_json() + str(report))


def test_a_cap_covers_the_trace_and_the_canaries():
    train, claim, _ = cases.TRACED["output perturbation"]
    report = audit(train, claim, runs=120)
    assert report.runs == 4 + 120 and report.details["bill"] and report.details["canaries"]


@pytest.mark.parametrize(("low", "verdict"), [(-5, "not_refuted"), (0, "violated")])
def test_diffprivlibs_regression_is_traced_through_its_adapter(low, verdict):
    pytest.importorskip("diffprivlib.models")
    report = audit(cases.regression(1, low), cases.REPLACE, cases.REGRESSION)
    assert report.verdict == verdict and report.details["bill"]["places"]
    assert all("diffprivlib/" in finding.location.file for finding in report.findings)
