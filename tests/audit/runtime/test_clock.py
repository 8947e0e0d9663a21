"""Real signals. Each target makes the time run out itself, so no test depends on speed."""

import builtins
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest

import dpaudit
from dpaudit import Basis, Cause, Claim, Finding, InputError, Interrupted, Location
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.runtime.clock import Stopped, current_clock, running_clock, stoppable, timed
from dpaudit.audit.runtime.runner import open_runner
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged

HOUR = 3600
CLAIM = Claim(epsilon=1)


@pytest.fixture(autouse=True)
def ctrl_c_as_in_a_terminal():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def run_out():
    current_clock().deadline = time.monotonic()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@timed("example")
def audit(work, claim=CLAIM, confidence=0.95, seed=0, time_limit=None, secret_seed=False):
    """Sees a violation, and then does `work`."""
    judge = Judge(claim, confidence=confidence, seed=seed)
    ruling = judge.weigh(Counts(100, 100, 0, 100), share=1, attack="exact")
    judge.accuse(ruling, Cause.NOISE, "", "", location=Location("f.py", 2, "rng(918273)"))
    with suppress(Stopped), stoppable():
        work()
    return judge.report("example", runs=200, untested=())


def sleeps():
    time.sleep(HOUR)


def spins():
    while True:
        pass


def swallows():
    for _ in range(2):
        with suppress(BaseException):
            sleeps()


def retries():
    while True:
        with suppress(BaseException):
            return time.sleep(0.3)


def wraps_the_error():
    try:
        sleeps()
    except BaseException as error:
        raise ValueError("no answer") from error


@pytest.mark.parametrize("target", [sleeps, spins, swallows, retries, wraps_the_error])
def test_the_limit_stops_any_target_and_keeps_what_was_seen(target):
    report = audit(lambda: (run_out(), target()))
    assert report.verdict == "violated"
    assert report.notes[0].startswith("The time limit stopped")


def test_a_limit_in_seconds():
    assert "time limit" in audit(sleeps, time_limit=0.1).notes[0]
    assert not audit(lambda: None, time_limit=HOUR).notes


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "5", True])
def test_a_limit_that_is_no_time_is_refused(limit):
    with pytest.raises(InputError, match="time limit"):
        audit(print, time_limit=limit)


def test_ctrl_c_raises_the_report():
    with pytest.raises(Interrupted) as caught:
        audit(lambda: (press_ctrl_c(), sleeps()))
    assert caught.value.report.verdict == "violated"


def test_a_second_ctrl_c_ends_at_once():
    def stubborn():
        with suppress(Stopped):
            press_ctrl_c()
            sleeps()
        press_ctrl_c()
        sleeps()

    with pytest.raises(KeyboardInterrupt) as caught:
        audit(stubborn)
    assert not isinstance(caught.value, Interrupted)


def test_the_callers_own_handlers_and_threads_are_left_alone():
    pressed, threads = [], threading.active_count()
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    report = audit(press_ctrl_c)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (pressed, report.notes, threading.active_count()) == ([True], (), threads)


def test_outside_the_main_thread_a_call_runs_to_its_end_and_is_void():
    with ThreadPoolExecutor(1) as executor:
        assert "time limit" in executor.submit(audit, run_out).result().notes[0]


def test_an_inner_limit_only_shortens_and_only_for_a_while():
    with running_clock(HOUR) as clock:
        with running_clock(2 * HOUR):
            assert clock.seconds_left <= HOUR
        with pytest.raises(Stopped), running_clock(0.01), stoppable():
            sleeps()
        assert clock.seconds_left > HOUR / 2


def test_an_import_by_native_code_is_not_cut_off_in_the_audit_s_hook(monkeypatch):
    original, imported = builtins.__import__, []

    def hook(name, *args, **keywords):
        if name == "decimal":
            run_out()
            time.sleep(0.2)
            imported.append(name)
        return original(name, *args, **keywords)

    monkeypatch.setattr(builtins, "__import__", hook)
    with pytest.raises(Stopped), running_clock(None), stoppable():
        __import__("decimal")
        sleeps()
    assert imported


def test_a_block_that_is_closing_is_not_cut_off():
    closed = []

    @contextmanager
    def patched():
        yield
        run_out()
        time.sleep(0.2)
        closed.append(True)

    with pytest.raises(Stopped), running_clock(None), stoppable():
        with patched():
            pass
        sleeps()
    assert closed


def test_workers_that_hang_are_ended():
    def task(_, number):
        return time.sleep(HOUR) if number else os.getpid()

    with running_clock(None), open_runner(None, workers=2) as runner:
        results = runner.map(task, range(3))
        worker = next(results)
        with pytest.raises(Stopped), running_clock(0.1):
            next(results)
    assert not psutil.pid_exists(worker)


def test_a_program_that_was_stopped_gives_no_stale_reply():
    source = (
        "import json, sys, time\n"
        "for line in sys.stdin:\n"
        "    value = json.loads(line)['data'][0]\n"
        "    time.sleep(value)\n"
        "    print(json.dumps({'outputs': [value]}), flush=True)\n"
    )
    program = dpaudit.CommandTarget([sys.executable, "-S", "-c", source])
    with pytest.raises(Stopped), running_clock(0.1), stoppable():
        program([30], size=1, rng=np.random.default_rng())
    assert program([0], size=1, rng=np.random.default_rng()) == [0]
    program.close()


def test_scores_without_time_are_inconclusive():
    scores = [0, 1] * 500
    report = dpaudit.audit_scores(scores, scores, CLAIM, design="independent", time_limit=1e-9)
    assert (report.audit, report.verdict, report.claim) == ("scores", "inconclusive", CLAIM)


def test_no_line_is_quoted_under_a_secret_seed():
    assert "918273" in str(audit(lambda: None))
    report = audit(lambda: None, secret_seed=True)
    assert "f.py:2" in str(report)
    for form in (str, type(report).to_json, type(report).to_sarif, type(report).to_junit):
        assert "918273" not in form(report)


def audit_with_fixed_seed(inner, **options):
    def start(target, given):
        return SeedTrial(target, Caller(CLAIM, 3, lambda f, rows, rng: f(rows)), 0)

    @timed("example")
    @with_fixed_seeds_judged(start)
    def judged(
        target,
        arguments=None,
        runs=None,
        confidence=0.95,
        seed=0,
        secret_seed=False,
        keep_seeds=False,
        time_limit=None,
    ):
        return inner()

    return judged(lambda rows: len(rows) + np.random.default_rng(7).laplace(), **options)


def test_a_fixed_seed_that_was_proved_survives_the_clock():
    def out_of_time():
        run_out()
        current_clock().check()

    report = audit_with_fixed_seed(out_of_time)
    assert (report.audit, report.exit_code) == ("example", 1)
    assert [finding.cause for finding in report.findings] == ["randomness"]


def test_a_seed_that_is_kept_replaces_only_the_finding_that_it_explains():
    findings = tuple(Finding(cause, "", "", Basis.CLAIM) for cause in (Cause.NOISE, Cause.DOMAIN))
    other = replace(audit(lambda: None), findings=findings)
    report = audit_with_fixed_seed(lambda: other, keep_seeds=True)
    assert [finding.cause for finding in report.findings] == ["domain", "randomness"]
