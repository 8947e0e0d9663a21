import time
from functools import partial

import numpy as np
import pytest

from dpaudit import Claim, InputError, TargetError, audit_averaging
from dpaudit.attacks.queries.averaging import RowReadings
from dpaudit.audit.queries.diagnosis import suggested_epsilon
from tests.audit.queries import zoo

BITS = (np.random.default_rng(0).random(120) < 0.3) * 1.0
AGES = np.random.default_rng(0).integers(17, 90, size=120)
ONE = Claim(epsilon=1)


def audit(service, values=BITS, claim=ONE, runs=1500, **options):
    options = {"seed": 1, "workers": 1, "time_limit": 1e6, **options}
    return audit_averaging(service, values, claim, runs=runs, **options)


def causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize("service", zoo.BROKEN, ids=lambda service: service.__name__)
def test_a_broken_service_is_caught_and_named(service):
    runs = 20_000 if service in zoo.SUBTLE else 1500
    assert causes(audit(service, runs=runs)) == [zoo.BROKEN[service]]


def test_the_runs_that_are_given_go_into_the_bound():
    few, many = (audit(zoo.least_size_only, runs=runs) for runs in (1500, 15_000))
    assert 1450 < few.runs <= 1500 and 14_500 < many.runs <= 15_000
    assert many.epsilon_lower > few.epsilon_lower + np.log(10) - 0.3


@pytest.mark.parametrize("service", zoo.CORRECT, ids=lambda service: service.__name__)
def test_a_correct_service_is_cleared(service):
    report = audit(service)
    assert report.verdict == "not_refuted"
    assert report.epsilon_lower <= 1 < report.epsilon_ceiling
    assert not report.warnings


def test_gaussian_noise_is_cleared_at_its_delta():
    assert audit(zoo.gaussian, claim=Claim(1, 1e-5), query_epsilon=0.3).verdict == "not_refuted"


@pytest.mark.parametrize(
    "answers, scale, declared, expected",
    [
        (4, 4, 0.25, []),
        (4, 1.5, 0.25, ["noise"]),
        (1, 1.2, 0.1, ["noise"]),
        (1, 0.5, 2, ["composition"]),
        (100, 1, 0.25, ["noise", "composition"]),
    ],
)
def test_the_declared_epsilon_tells_noise_from_overspending(answers, scale, declared, expected):
    service = partial(zoo.enforced, answers=answers, scale=scale)
    assert causes(audit(service, runs=8000, query_epsilon=declared)) == expected


def test_many_answers_are_held_against_those_paid_for():
    service = partial(zoo.enforced, answers=30, scale=1)
    report = audit(service, claim=Claim(epsilon=7), runs=7000, query_epsilon=1)
    assert [(found.cause, found.basis) for found in report.findings] == [("composition", "premise")]


def test_answers_that_share_noise_may_outnumber_those_paid_for():
    report = audit(zoo.noisy_copy_and_output, runs=3000, query_epsilon=0.05)
    assert report.verdict == "not_refuted"


def test_numbers_must_be_clipped_unless_bounds_are_given():
    assert audit(zoo.clipped_ages, AGES).verdict == "not_refuted"
    assert causes(audit(zoo.unclipped_ages, AGES)) == ["sensitivity"]
    assert audit(zoo.unclipped_ages, AGES, bounds=(0, 120)).verdict == "not_refuted"
    assert causes(audit(partial(zoo.clipped_ages, answers=50), AGES)) == ["composition"]


def test_the_error_falls_as_the_theory_says():
    error = audit(zoo.per_query, runs=15_000).details["error"]
    at = error["answers"].index(50)
    assert error["mean"][at] / np.sqrt(2) == pytest.approx(0.141, abs=0.008)
    assert error["median"][at] / np.sqrt(2) == pytest.approx(0.110, abs=0.008)


@pytest.mark.parametrize("answers", [0, 20, 5000])
def test_a_budget_that_outlives_the_opening_is_no_verdict(answers):
    shared = zoo.limited(lambda call: call(), answers)
    report = audit(lambda values: lambda rows: shared(lambda: zoo.laplace(values, 5000)(rows)))
    assert report.verdict == "inconclusive"
    assert report.details["inconclusive"]


def test_a_cache_that_outlives_the_opening_is_no_verdict():
    known = {}

    def stale(values):
        return lambda rows: known.setdefault(rows.tobytes(), zoo.per_query(values)(rows))

    assert audit(stale, runs=600).verdict == "inconclusive"


def test_a_service_that_blocks_is_interrupted():
    def waits_for_budget(values):
        ask = zoo.enforced(values)
        return lambda rows: ask(rows) or time.sleep(3600)

    report = audit(waits_for_budget, time_limit=1)
    assert report.verdict == "inconclusive"
    assert "time limit" in report.notes[0]


def test_a_claim_beyond_the_ceiling_is_inconclusive():
    assert audit(zoo.enforced, claim=Claim(epsilon=12), runs=500).verdict == "inconclusive"


def test_one_seed_gives_one_report_on_any_number_of_workers():
    alone, shared = (audit(zoo.geometric, runs=600, workers=workers) for workers in (1, 2))
    assert alone.measurements == shared.measurements


@pytest.mark.parametrize(
    "service, message",
    [
        (lambda values: 1 / 0, "ZeroDivisionError"),
        (lambda values: values.sum(), "returned a float64"),
        (lambda values: lambda rows: rows.missing, "AttributeError"),
        (lambda values: lambda rows: {"sum": 1}, "returned a dict"),
    ],
)
def test_a_failing_target_shows_its_own_error(service, message):
    with pytest.raises(TargetError, match=message):
        audit(service)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"values": [1.0, np.nan, 2.0]}, "missing"),
        ({"values": ["a", "a"]}, "one value only"),
        ({"row": 120}, "row must be"),
        ({"query_epsilon": 0}, "query_epsilon"),
        ({"values": AGES, "bounds": (5, 1)}, "lower one first"),
        ({"claim": Claim(epsilon=1, unit="person")}, "replacing one value"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        audit(zoo.enforced, **options)


def test_the_command(cli):
    result = cli(
        *("averaging", "examples/services/counts.py:ten_answers", "--arg", "scale=1.5"),
        *("--data", "examples/data/patients.csv", "--column", "Smoker", "--epsilon", "1"),
        *("--runs", "3000", "--seed", "1", "--workers", "1", "--json"),
    )
    assert result.code == 1
    assert result.json["claim"]["neighbours"] == "replace"
    assert [finding["cause"] for finding in result.json["findings"]] == ["composition"]


@pytest.mark.parametrize("raises", [True, False], ids=["raised", "returned"])
@pytest.mark.parametrize("telling", [True, False])
def test_the_text_of_a_refusal_is_an_output(raises, telling):
    def service(values):
        answer = zoo.enforced(values, answers=4, scale=4)

        def ask(rows):
            if (noisy := answer(rows)) is not None:
                return noisy
            withheld = values[rows].sum() if telling else len(rows)
            text = f"Request {np.random.randint(10**6)}: budget spent, withholding {withheld}"
            if raises:
                raise PermissionError(text)
            return text

        return ask

    report = audit(service)
    assert report.verdict == ("violated" if telling else "not_refuted")
    assert ["text or the type" in found.message for found in report.findings] == [True] * telling


def test_a_zero_without_noise_is_told_from_small_noise():
    def exact_zeros(values):
        ask = zoo.laplace(values, 4)
        return zoo.limited(lambda rows: ask(rows) if values[rows].any() else 0.0, 4)

    (finding,) = audit(exact_zeros).findings
    assert finding.cause == "noise" and "0 included" in finding.remedy


@pytest.mark.parametrize("later", [np.nan, -30.0], ids=["refused", "without the rows"])
def test_only_answers_that_hold_the_row_add_to_the_suggested_epsilon(later):
    rng = np.random.default_rng(0)
    truth = rng.random(20_000) < 0.5
    readings = truth[:, None] + rng.laplace(scale=4, size=(len(truth), 10))
    readings[:, 4:] = later + rng.laplace(scale=4, size=(len(truth), 6))
    suggested = suggested_epsilon(RowReadings(readings, truth, [()] * len(truth)), 0)
    assert suggested == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("seed", [3, 8])
def test_a_small_fault_is_caught_where_the_search_is_unlucky(seed):
    from tests.audit.queries.cases import CASES

    (case,) = (case for case in CASES if case.name == "averaging: small_noise")
    assert case.audit(seed).verdict == "violated"
