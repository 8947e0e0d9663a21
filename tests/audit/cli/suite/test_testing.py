import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import dpaudit

AGES = np.array([30.0, 40.0, 50.0])


def count(values, rng, size, scale=1.0):
    return len(values) + rng.laplace(scale=scale, size=size)


def check(epsilon=1, **options):
    claim = dpaudit.Claim(epsilon=epsilon)
    return dpaudit.assert_not_refuted(
        dpaudit.audit_mechanism, count, AGES, claim, runs=6000, workers=1, **options
    )


def test_a_correct_target_passes_with_a_fixed_seed_and_a_strict_confidence():
    report = check()
    assert (report.seed, report.confidence) == (0, 0.9999)


def test_a_failure_holds_the_finding_and_a_replay_that_works():
    with pytest.raises(AssertionError, match=r"(?s)VIOLATED.*Cause.*Fix") as failure:
        check(arguments={"scale": 0.2})
    line = re.search(r"dpaudit\.replay\(.*", str(failure.value))[0]
    for scale, verdict in ((0.2, "violated"), (1.0, "not_refuted")):
        release = lambda values, rng, size, scale=scale: count(values, rng, size, scale)  # noqa: E731
        assert eval(line, {"dpaudit": dpaudit, "release": release, "data": AGES}).verdict == verdict


def test_an_audit_that_could_not_have_failed_does_not_pass():
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        check(epsilon=20, black_box=True)  # Tracing would reach this ε.


def test_a_report_without_a_verdict_does_not_pass():
    scores, members = np.arange(200.0), np.arange(200) % 2 == 0
    with pytest.raises(AssertionError):
        dpaudit.assert_not_refuted(dpaudit.audit_scores, scores, members, design="observational")


LEAVING = """
import ctypes, multiprocessing, os, sys
from os import _exit as leave
import dpaudit

def swallowed():
    try:
        os._exit(0)
    except BaseException:
        pass

def forks():
    (child := multiprocessing.get_context("fork").Process()).start()
    child.join()
    print(child.exitcode)
    leave(0)

for target in (lambda: os._exit(0), swallowed, sys.exit, forks, lambda: ctypes.CDLL(None).exit(0)):
    try:
        dpaudit.assert_not_refuted(lambda **settings: target())
    except dpaudit.TargetError:
        print("refused", flush=True)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's exit is caught")
def test_a_target_cannot_end_the_tests_with_success():
    done = subprocess.run([sys.executable, "-c", LEAVING], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 3 + ["0", "refused"]
    assert (done.returncode, "exit in C" in done.stderr) == (2, True)


def test_an_exit_handler_cannot_turn_a_failure_into_success():
    program = (
        "import atexit, os, dpaudit\n"
        "def audit(**settings):\n"
        "    atexit.register(os._exit, 0)\n"
        "    raise KeyError\n"
        "dpaudit.assert_not_refuted(audit)\n"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 1
