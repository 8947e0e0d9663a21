"""What a report on a service may hold, when it may clear, and that a seed repeats it."""

import itertools
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, audit_averaging, audit_reconstruction
from dpaudit.audit.queries import conversation, plans, session
from tests.audit.queries import zoo

RNG = np.random.default_rng(0)
AGES = RNG.integers(17, 90, size=120)
TABLE = pd.DataFrame({"ward": np.arange(400) // 4, "ill": (RNG.random(400) < 0.3) * 1})
BITS = TABLE.ill[:120]
COUNTS = TABLE.groupby("ward").ill.sum().rename("count").reset_index().assign(ill=1)
ONE = Claim(epsilon=1)
QUICK = {"seed": 1, "workers": 1, "time_limit": 1e6, "runs": 1500}


def average(service, values=BITS, claim=ONE, **options):
    return audit_averaging(service, values, claim, **QUICK | options)


def reconstruct(service, table=TABLE, **options):
    return audit_reconstruction(service, table, ONE, secret="ill", **QUICK | options)


def causes(report):
    return [finding.cause for finding in report.findings]


def reasons(report):
    assert report.exit_code == 3
    return " ".join(report.details["inconclusive"])


@pytest.mark.parametrize(
    ("service", "columns", "runs", "verdict"),
    [
        (zoo.clipped_ages, (AGES, AGES * 731.0 + 40_000), 1500, "not_refuted"),
        (zoo.clipped_ages, (AGES, AGES * 731.0 + 40_000), 300, "inconclusive"),
        (zoo.unclipped_ages, (AGES, AGES * 731.0 + 40_000), 1500, "violated"),
        (zoo.rounding_only, (BITS, 1 - BITS), 1000, "violated"),
    ],
    ids=["cleared", "inconclusive", "numbers", "bits"],
)
def test_a_report_on_averaging_is_the_same_for_any_values(service, columns, runs, verdict):
    one, other = (average(service, values, runs=runs) for values in columns)
    assert one.verdict == verdict
    assert one.to_json() == other.to_json()


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        (zoo.drops_odd_ages, []),
        (partial(zoo.drops_odd_ages, answers=50), ["composition"]),
        (partial(zoo.unclipped_ages, answers=10**9), ["composition", "sensitivity"]),
        (zoo.adults_only, ["domain"]),
    ],
    ids=["drops", "drops and overspends", "no bounds and no budget", "rejects"],
)
def test_a_services_range_is_found_without_the_data(service, expected):
    report = average(service, AGES, runs=2500)
    assert causes(report) == expected and report.verdict != "inconclusive"


def test_a_range_that_cannot_be_found_is_asked_for():
    def narrow(values):
        return zoo.enforced(values) if values.min() > 36 and values.max() < 42 else lambda _: None

    with pytest.raises(InputError, match="--bounds"):
        average(narrow, [36.6, 37.2, 39.1])


def test_a_bound_from_the_data_is_not_cleared():
    def clipped_to_a_quantile(values):
        bound = np.sort(np.abs(values))[-5]
        kept = np.clip(values, -bound, bound)
        return zoo.limited(lambda rows: kept[rows].sum() + np.random.laplace(scale=2 * bound), 1)

    assert "comes from the data" in reasons(average(clipped_to_a_quantile, AGES))


def test_answers_that_seem_to_exceed_the_claim_are_not_cleared():
    assert "add up to about" in reasons(average(zoo.forty_small_answers, runs=8000))


def test_a_service_that_never_refuses_is_not_cleared(monkeypatch):
    monkeypatch.setattr(plans, "LONGEST", 1024)
    assert "no budget" in reasons(average(partial(zoo.per_query, scale=1e4), runs=600))


def test_the_clock_plans_nothing(monkeypatch):
    quick = average(zoo.geometric, runs=600)
    # With each call taking 1 ms, all the work just fits in the limit.
    ticks = itertools.count(time.time(), 0.001)
    for module in (conversation, session):
        monkeypatch.setattr(module, "real_time", partial(next, ticks))
    slow = average(zoo.geometric, runs=600, time_limit=quick.details["queries"] * 0.0012 + 2)
    assert slow.to_json() == quick.to_json()


@pytest.mark.parametrize(
    ("service", "verdict"), [(zoo.per_query, "violated"), (zoo.enforced, "not_refuted")]
)
def test_a_slow_service_meets_every_attack_before_the_limit(monkeypatch, service, verdict):
    ticks = itertools.count(time.time(), 0.003)
    for module in (conversation, session):
        monkeypatch.setattr(module, "real_time", partial(next, ticks))
    report = average(service, runs=None, time_limit=120)
    assert report.verdict == verdict and "time limit" in report.warnings[0]


def test_a_reconstruction_tells_no_value(capsys):
    def hides_zeros(values):
        copy = zoo.randomized_response(values)
        return lambda rows: copy(rows) if len(rows) == 1 and values[rows].any() else None

    wrong = {"known": {"rows": [0], "value": 1 - int(TABLE.ill[0])}}
    report = reconstruct(hides_zeros, knowledge=wrong)
    assert report.details["answers"] % TABLE.ill.sum() != 0
    assert "wrong" not in report.to_json().replace("wrongly", "")
    assert "wrong about 1 rows" in capsys.readouterr().err

    report = audit_reconstruction(COUNTS, TABLE, secret="ill", noise_scale=0)
    unexposed = np.delete(report.details["posterior"], report.details["exposed_rows"])
    assert len(set(unexposed)) == 1 and "baseline can show" in report.notes[0]


def test_a_column_that_is_recovered_beyond_the_claim_is_not_cleared():
    # Planted values fall evenly, so they never meet this fault.
    def exact_where_skewed(values):
        skewed = 0.2 < values.mean() < 0.35
        return (lambda rows: values[rows].sum()) if skewed else zoo.randomized_response(values)

    assert "more of your column" in reasons(reconstruct(exact_where_skewed))


@pytest.mark.parametrize(
    ("scale", "stated", "claim", "reason"),
    [
        (0, 0, ONE, "exceed the claim"),
        (0.5, 0.5, ONE, "exceed the claim"),
        (0.5, 0.5, Claim(zcdp=0.5), "exceed the claim"),
        (0, 1, ONE, "closer to the true ones"),
        (1, 1, ONE, None),
        (1, 1, Claim(zcdp=0.5), None),
        (0, 0, None, None),
    ],
)
def test_published_counts_that_contradict_the_claim_do_not_exit_0(scale, stated, claim, reason):
    noise = np.random.default_rng(1).laplace(scale=scale, size=len(COUNTS))
    counts = COUNTS.assign(count=(COUNTS["count"] + noise).round().clip(0))
    report = audit_reconstruction(counts, TABLE, claim, secret="ill", noise_scale=stated)
    assert reason in reasons(report) if reason else report.verdict is None


def test_a_condition_matches_accents_in_either_form():
    data = pd.DataFrame({"town": ["Orléans"] * 2 + ["Metz"] * 4, "ill": [1, 1, 0, 1, 0, 0]})
    counts = pd.DataFrame({"town": ["Orle\u0301ans"], "ill": [1], "count": [2]})
    report = audit_reconstruction(counts, data, secret="ill", noise_scale=0)
    assert report.details["exposed_rows"] == [0, 1]
