"""Commands and suites under a time limit, Ctrl-C and SIGTERM."""

import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dpaudit.audit.cli.output import Pace, bar, time_left
from tests.audit.runtime.workers.cluster import wait_until

TARGETS = """
import ctypes, pathlib, time
from dpaudit.audit.runtime import clock

clock._SECONDS_UNTIL_STUCK = 0.2

def exact(values):
    return len(values)

def sleeps(values):
    pathlib.Path("called").touch()
    time.sleep(3600)

def stuck(values):
    # It holds the interpreter's lock, and no signal ends its wait.
    pathlib.Path("called").touch()
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
"""
FLAGS = ["--data", "ages.csv", "--epsilon", "1", "--workers", "1", "--json"]
DEFAULTS = (
    'workers = 1\n[defaults]\nkind = "mechanism"\ndata = "ages.csv"\nepsilon = 1\nruns = 200\n'
)
# The command's clock starts after the slow imports, so that a short limit reaches the target.
WARM = (
    "import dpaudit.audit.mechanism.audit, dpaudit.audit.data.tables\n"
    "from dpaudit.audit.cli.main import main; main()"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dpaudit.audit.runtime.clock._SECONDS_UNTIL_STUCK", 10.0)
    Path("ages.csv").write_text("age\n30\n40\n")
    Path("targets.py").write_text(TARGETS)


def suite(*audits):
    entries = (f'[[audit]]\ntarget = "targets.py:{name}"\n{more}\n' for name, more in audits)
    Path("suite.toml").write_text(DEFAULTS + "".join(entries))
    return "run", "suite.toml", "--json"


def verdicts(report):
    return [entry["report"]["verdict"] for entry in report["audits"]]


def signalled(words, how, again=False):
    """The exit code and the output of a command that gets a signal once its target is called."""
    with subprocess.Popen(
        [sys.executable, "-m", "dpaudit", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: Path("called").exists() or process.poll() is not None)
            process.send_signal(how)
            if again:
                next(line for line in process.stderr if "Ctrl-C again" in line)
                time.sleep(0.3)  # Any sooner, it would be taken for an echo of the first.
                process.send_signal(how)
            out, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, out


def test_the_limit_covers_a_target_that_hangs_on_import(cli):
    Path("slow.py").write_text("import time\ntime.sleep(3600)\n")
    flags = "--neighbours", "replace", "--time-limit", 0.5
    outcome = cli("mechanism", "slow.py:count", *FLAGS, *flags)
    assert (outcome.code, outcome.json["claim"]["neighbours"]) == (3, "replace")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_delivers_its_report(how):
    files = "--report", "page.html", "--junit", "junit.xml"
    code, out = signalled(["mechanism", "targets.py:sleeps", *FLAGS, *files], how)
    assert (code, json.loads(out)["verdict"]) == (130, "inconclusive")
    assert "INCONCLUSIVE" in Path("page.html").read_text()
    assert "<error" in Path("junit.xml").read_text()


def test_a_second_ctrl_c_ends_even_native_code():
    words = ["mechanism", "targets.py:stuck", *FLAGS]
    assert signalled(words, signal.SIGINT, again=True) == (130, "")


def test_native_code_does_not_hold_a_command_past_its_limit():
    words = ["mechanism", "targets.py:stuck", *FLAGS, "--time-limit", "3"]
    done = subprocess.run([sys.executable, "-c", WARM, *words], capture_output=True, timeout=120)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "inconclusive")
    assert (b"could not be stopped" in done.stderr) == Path("called").exists()


def test_an_interrupted_suite_reports_what_it_has_and_marks_the_rest():
    code, out = signalled(suite(("exact", ""), ("sleeps", ""), ("exact", "")), signal.SIGINT)
    assert (code, verdicts(json.loads(out))) == (130, ["violated", *["inconclusive"] * 2])


def test_an_audit_that_is_stuck_costs_a_suite_only_itself(cli):
    outcome = cli(*suite(("exact", ""), ("stuck", "time-limit = 1"), ("exact", "")))
    assert (outcome.code, verdicts(outcome.json)) == (1, ["violated", "inconclusive", "violated"])


def test_the_limit_of_a_suite_is_for_all_of_it(cli):
    outcome = cli(*suite(("sleeps", ""), ("exact", "")), "--time-limit", 0.5)
    assert (outcome.code, verdicts(outcome.json)) == (3, ["inconclusive"] * 2)


def test_the_bar_is_never_full():
    assert [bar(done, 1000).endswith("99%") for done in (999, 1000, 2000)] == [True, False, False]
    assert "%" not in bar(1000, 1000)


def test_the_bar_says_how_long_is_left():
    pace = Pace(since=0)
    assert pace.seconds_needed(10, 250, 1000) == 30
    assert pace.seconds_needed(20, 0, 8) == math.inf
    assert pace.seconds_needed(24, 2, 8) == 12
    assert time_left(30, math.inf) == ", about 30 s left"
    assert "Ctrl-C" in time_left(3000, math.inf)
    assert time_left(3000, 600) == ", at most 10 min left"
    assert time_left(math.inf, math.inf) == ""
