import random
import re
import sys
import time

import numpy as np
import pytest

from dpaudit import Claim, Verdict, audit_mechanism
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine import effort
from dpaudit.audit.engine.drawing import Subject
from dpaudit.audit.engine.game import Games
from dpaudit.audit.engine.pilot import run_pilot
from dpaudit.audit.engine.sampler import open_sampler, runs_to_clear
from dpaudit.audit.engine.sampling import attack_games
from dpaudit.audit.mechanism.recipes import Given
from dpaudit.audit.runtime.clock import current_clock
from tests.audit.mechanism import everyday, zoo
from tests.audit.mechanism.zoo import AGES, total

PURE = Claim(epsilon=1)


def count(values, rng):
    return len(values) + rng.laplace()


def batched_count(values, rng, size):
    return len(values) + rng.laplace(size=size)


def laborious(calls):
    def release(values, rng):
        for _ in range(calls):
            len(values)
        return count(values, rng)

    return release


def planned(release, claim=PURE):
    pilot = run_pilot(Subject.of(release, None), AGES, 0)
    return effort.planned_runs(pilot, [AGES], 0, runs_to_clear(Judge(claim, seed=0)))


@pytest.fixture
def less_work(monkeypatch):
    monkeypatch.setattr(effort, "_WORK", 3e6)


def slow_clock(monkeypatch, seconds_per_call, release):
    """`release`, on a machine whose clock moves only during its calls."""
    now = [0.0]
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda: now[0])
    monkeypatch.setattr(time, "perf_counter_ns", lambda: int(now[0] * 1e9))

    def timed(values, rng):
        now[0] += seconds_per_call
        return release(values, rng)

    return timed


def outcome(report):
    return report.verdict, report.epsilon_lower, report.epsilon_ceiling, report.measurements


def test_a_seed_repeats_a_default_audit_on_a_slower_machine(monkeypatch, less_work):
    quick, slow = (
        audit_mechanism(slow_clock(monkeypatch, seconds, count), AGES, PURE, seed=3, workers=1)
        for seconds in (1e-5, 1e-2)
    )
    assert quick.verdict is Verdict.NOT_REFUTED
    assert (quick.runs, quick.notes, *outcome(quick)) == (slow.runs, slow.notes, *outcome(slow))


def test_a_target_that_waits_gets_a_verdict_within_minutes(monkeypatch):
    waiting = slow_clock(monkeypatch, 1.0, count)
    report = audit_mechanism(waiting, AGES, PURE, black_box=True, seed=3, workers=1)
    assert report.verdict is Verdict.NOT_REFUTED
    assert report.runs < 600
    assert any("The target is slow" in note for note in report.notes)


def test_a_seed_repeats_a_default_audit_on_any_number_of_workers(less_work):
    alone, together = (audit_mechanism(count, AGES, PURE, seed=3, workers=n) for n in (1, 2))
    assert alone.to_dict() == together.to_dict()


def counted(release, deadline=None):
    """`release`, and its calls so far. The audit's time is up at call number `deadline`."""
    calls = []

    def call(values, rng):
        calls.append(1)
        if len(calls) == deadline:
            current_clock().deadline = 0
        return release(values, rng)

    return call, calls


def default_audit(release, claim=PURE, **options):
    options = {"confidence": 0.999, "seed": 0, "workers": 1, "black_box": True} | options
    return audit_mechanism(release, AGES, claim, **options)


GROSS = {
    "no noise": (lambda values, rng: total(values), "noise"),
    "thin noise": (lambda values, rng: total(values) + rng.laplace(), "noise"),
    "noise from the system": (
        lambda values, rng: values.sum() + np.random.default_rng().laplace(scale=100),
        "sensitivity",
    ),
    "exact, beside None": (zoo.exact_size_deep_in_the_output, "noise"),
    "a scale that explodes": (
        lambda v, rng: np.random.default_rng().laplace(scale=1 if len(v) else 1e30),
        "sensitivity",
    ),
    "no clipping": (zoo.unclipped_sum, "sensitivity"),
    "half the clipping": (zoo.clipped_from_above_only, "clipping"),
    "keys from the data": (lambda v, rng: everyday.histogram_of_seen_values(v), "domain"),
    "one exact count of 30": (lambda v, rng: everyday.thirty_counts(v, rng, exact=17), "noise"),
}


@pytest.mark.parametrize("options", [{}, {"runs": 150}, {"black_box": False}], ids=str)
@pytest.mark.parametrize("name", GROSS)
def test_a_gross_leak_is_refuted_and_explained_within_150_calls(name, options, monkeypatch):
    monkeypatch.setattr(np.random.bit_generator, "randbits", random.Random(0).getrandbits)
    release, calls = counted(GROSS[name][0])
    report = default_audit(release, **options)
    assert [finding.cause for finding in report.findings] == [GROSS[name][1]]
    assert len(calls) == report.runs <= 150


def test_a_gross_leak_beside_a_failure_is_refuted_within_150_calls():
    for options in ({"runs": 150}, {}):
        release, _ = counted(lambda values, rng: values.mean(), deadline=150)
        assert default_audit(release, **options).findings[0].cause == "noise"


@pytest.mark.parametrize("scale", [1, 50])
def test_ending_early_hides_no_fault_behind_a_failure(scale):
    def release(values, rng):
        return total(values) + 0 * min(values) + rng.laplace(scale=scale)

    report = default_audit(release)
    assert [finding.cause for finding in report.findings] == ["noise", "domain"]
    assert report.runs < 15_000


def test_ending_early_hides_no_side_channel():
    report = default_audit(GROSS["thin noise"][0], missing_values=True)
    assert [finding.cause for finding in report.findings] == ["noise", "missing-values"]


@pytest.mark.parametrize("runs", [None, 10**6])
@pytest.mark.parametrize(
    ("scale", "deadline", "verdict"),
    [(1, 150, "violated"), (100, 200, "inconclusive"), (100, 30, "inconclusive")],
)
def test_a_stopped_audit_reports_what_it_has_seen(runs, scale, deadline, verdict):
    release, calls = counted(lambda v, rng: total(v) + rng.laplace(scale=scale), deadline)
    report = default_audit(release, runs=runs, confidence=0.95)
    assert report.verdict == verdict
    assert report.runs <= len(calls) < deadline + 100


def test_a_stopped_audit_clears_a_claim_only_once_it_has_tried_all_its_pairs():
    def exact_for_nine(values, rng):
        return len(values) + rng.laplace() * (len(values) != 9)

    early = default_audit(counted(exact_for_nine, 200)[0], confidence=0.95)
    assert early.verdict is Verdict.INCONCLUSIVE
    assert "tried all its pairs" in early.details["inconclusive"][0]
    assert default_audit(counted(count, 12_000)[0]).verdict is Verdict.NOT_REFUTED


def test_the_work_in_a_long_call_is_counted_only_as_far_as_it_matters():
    watched = []

    def release(values, rng):
        output = laborious(1_100_000)(values, rng)
        watched.append(sys.getprofile())
        return output

    assert planned(release, Claim(epsilon=0.1)) == 150 and not any(watched)


def test_a_stopped_audit_says_how_many_runs_would_settle_it():
    claim = Claim(epsilon=4)
    stopped = default_audit(counted(count, 200)[0], claim)
    assert stopped.verdict is Verdict.INCONCLUSIVE
    assert re.search(r"time limit.*made \d+ of the [\d,]+ runs", " ".join(stopped.notes))
    settled = default_audit(count, claim, runs=stopped.details["runs_needed"])
    assert settled.verdict is Verdict.NOT_REFUTED


def test_a_leak_that_the_search_has_seen_is_not_cleared_by_a_stop():
    release, _ = counted(lambda v, rng: total(v) + rng.laplace(scale=30), deadline=700)
    assert default_audit(release, confidence=0.9999).verdict is not Verdict.NOT_REFUTED


def test_early_attempts_accuse_an_exact_claim_no_more_often_than_the_confidence_allows(monkeypatch):
    monkeypatch.setattr(effort, "_WORK", 2e5)
    reports = []
    for seed in range(40):
        judge = Judge(PURE, confidence=0.8, seed=seed)
        with open_sampler(Subject.of(count, None), judge, own_data=AGES, workers=1) as sampler:
            attack_games(sampler, [Games([Given(AGES, AGES[1:], ((0,), ()))])], lambda *_: "")
        reports.append(judge.report("mechanism", runs=sampler.budget.spent, untested=()))
    assert sum(report.verdict is Verdict.VIOLATED for report in reports) <= 8


def test_the_runs_follow_from_the_work_in_a_call():
    assert planned(batched_count) == 5_000_000
    assert planned(count) == 300_000
    assert planned(laborious(3000)) == 30_000


def test_the_runs_follow_from_the_claim_where_that_is_affordable():
    assert planned(laborious(3000), Claim(epsilon=7)) == 100_000
    assert planned(laborious(3000), Claim(epsilon=15)) == 30_000


def test_a_large_epsilon_is_cleared_by_default(less_work):
    report = audit_mechanism(count, AGES, Claim(epsilon=6), seed=0, workers=1, black_box=True)
    assert report.verdict is Verdict.NOT_REFUTED
    assert report.epsilon_ceiling >= 6.5


def test_fifteen_percent_too_little_noise_is_refuted_by_default():
    report = zoo.BROKEN["fifteen_percent_too_little_noise"].audit(runs=None, black_box=True)
    assert report.verdict is Verdict.VIOLATED


@pytest.mark.parametrize("over", [np.arange, lambda top: [abs(n) for n in range(min(top, 50_000))]])
def test_a_target_whose_work_grows_with_a_value_gets_no_vast_one(over):
    largest = []

    def release(values, rng):
        largest.append(top := int(values.max(initial=0)))
        if top == 100_000:
            over(top)
        return count(values, rng)

    report = audit_mechanism(release, AGES / 100, PURE, runs=2500, seed=0, workers=1)
    assert max(largest) == 100_000
    assert any("work grows" in line for line in report.untested)


def test_a_few_possible_values_in_a_batch_are_not_taken_for_a_stale_one():
    def release(values, rng, size):
        return total(values) > np.where(rng.random(size) < 0.1, np.inf, 0)

    assert all(run_pilot(Subject.of(release, None), AGES, n).batched for n in range(100))
