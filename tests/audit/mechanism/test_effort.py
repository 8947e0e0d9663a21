import re
import time

import numpy as np
import pytest

from dpaudit import Claim, Verdict, audit_mechanism
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine import effort
from dpaudit.audit.engine.drawing import Subject
from dpaudit.audit.engine.pilot import run_pilot
from tests.audit.mechanism import zoo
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
    pilot = run_pilot(Subject.of(release, None), AGES, 0, None)
    return effort.plan_effort(pilot, [AGES], Judge(claim, seed=0), 1).looks[-1]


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


def test_a_seed_repeats_a_default_audit_on_any_number_of_workers(less_work):
    alone, together = (audit_mechanism(count, AGES, PURE, seed=3, workers=n) for n in (1, 2))
    assert alone.to_dict() == together.to_dict()


@pytest.mark.parametrize(("seconds", "runs"), [(1.0, 150), (0.05, 2500)])
def test_the_clock_stops_a_slow_target_and_the_report_says_what_repeats_it(
    monkeypatch, seconds, runs
):
    release = slow_clock(monkeypatch, seconds, count)
    stopped = audit_mechanism(release, AGES, PURE, seed=0, workers=1)
    assert stopped.verdict is Verdict.NOT_REFUTED
    (named,) = map(int, re.findall(r"the clock stopped.*--runs (\d+)", " ".join(stopped.notes)))
    assert runs <= named < runs + 50
    repeated = audit_mechanism(count, AGES, PURE, seed=0, workers=1, runs=named)
    assert outcome(repeated) == outcome(stopped)


def test_the_runs_follow_from_the_work_in_a_call():
    assert planned(batched_count) == 5_000_000
    assert planned(count) == 300_000
    assert planned(laborious(3000)) == 30_000


def test_the_runs_follow_from_the_claim_where_that_is_affordable():
    assert planned(laborious(3000), Claim(epsilon=7)) == 100_000
    assert planned(laborious(3000), Claim(epsilon=15)) == 30_000


def test_a_large_epsilon_is_cleared_by_default(less_work):
    report = audit_mechanism(count, AGES, Claim(epsilon=6), seed=0, workers=1)
    assert report.verdict is Verdict.NOT_REFUTED
    assert report.epsilon_ceiling >= 6.5


def test_fifteen_percent_too_little_noise_is_refuted_by_default():
    report = zoo.BROKEN["fifteen_percent_too_little_noise"].audit(runs=None)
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

    assert not any(run_pilot(Subject.of(release, None), AGES, n, None).singly for n in range(100))
