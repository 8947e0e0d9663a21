"""What a report on a service may hold, when it may clear, and that a seed repeats it."""

import itertools
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, audit_averaging, audit_reconstruction
from dpaudit.audit.queries import games
from dpaudit.audit.runtime import clock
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
    monkeypatch.setattr(games, "LONGEST", 1024)
    assert "no budget" in reasons(average(partial(zoo.per_query, scale=1e4), runs=600))


def slowed(service, monkeypatch, seconds):
    """Each query moves the audit's clock on by so many seconds, and nothing else does."""
    now = [0.0]
    monkeypatch.setattr(clock, "_now", lambda: now[0])

    def open_slowly(values):
        ask = service(values)

        def slowly(rows):
            now[0] += seconds
            return ask(rows)

        return slowly

    return open_slowly


def test_the_clock_plans_nothing(monkeypatch):
    quick = average(slowed(zoo.sticky, monkeypatch, 0), runs=600)
    # With each query taking 1 ms, all the work just fits in the limit.
    limit = quick.details["queries"] * 0.0011
    slow = average(slowed(zoo.sticky, monkeypatch, 0.001), runs=600, time_limit=limit)
    assert replace(slow, provenance=quick.provenance).to_json() == quick.to_json()


def test_a_slow_service_is_cleared_within_the_default_limit(monkeypatch):
    report = average(slowed(zoo.enforced, monkeypatch, 0.003), runs=None, time_limit=None)
    assert report.verdict == "not_refuted" and "time limit" in report.notes[0]


def test_an_audit_ends_once_a_gross_fault_is_confirmed(monkeypatch):
    report = average(slowed(zoo.per_query, monkeypatch, 0.003), runs=None, time_limit=None)
    assert causes(report) == ["composition"] and not report.notes
    assert report.runs < 1500


@pytest.mark.parametrize("audit", [average, reconstruct])
@pytest.mark.parametrize("queries", [2, 3000, 5000, 7000, 12_000])
def test_a_broken_service_is_never_cleared_wherever_the_audit_stops(monkeypatch, audit, queries):
    report = audit(slowed(zoo.per_query, monkeypatch, 1), runs=None, time_limit=queries)
    assert report.verdict in ("inconclusive", "violated") and "time limit" in report.notes[0]
    assert report.verdict == "violated" or queries < 12_000


@pytest.mark.parametrize("audit", [average, reconstruct])
@pytest.mark.parametrize("runs", [20, 45, 70, 100])
def test_too_few_runs_are_kept_to_and_clear_nothing(audit, runs):
    report = audit(zoo.enforced, runs=runs, query_epsilon=0.05)
    assert report.verdict == "inconclusive" and report.runs <= max(runs, 21)


def test_ctrl_c_keeps_the_fault_that_was_found():
    asked = itertools.count()

    def interrupted(values):
        def ask(rows):
            if next(asked) == 20_000:
                signal.raise_signal(signal.SIGINT)
            return values[rows].sum() + np.random.laplace()

        return ask

    with pytest.raises(clock.Interrupted) as caught:
        average(interrupted, runs=None)
    assert causes(caught.value.report) == ["composition"]
    assert caught.value.report.details["error"]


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
