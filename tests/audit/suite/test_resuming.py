"""Real processes, stopped in the middle of an audit."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.audit.execution.cluster import wait_until

RELEASE = """
import os, time
import numpy as np

def count(values, size):
    calls = os.environ["CALLS"]
    with open(calls, "ab") as log:
        log.write(b".")
    time.sleep(0.01)  # Long enough to be worth saving.
    while os.path.getsize(calls) > int(os.environ.get("STALL_AFTER", 10**9)):
        time.sleep(0.05)
    return len(values) + np.random.laplace(size=size)
"""
AUDIT = """
[[audit]]
name = "{0}"
kind = "mechanism"
target = "release.py:count"
data = "{0}.csv"
epsilon = 1
runs = 2000
"""


class Project:
    def __init__(self, folder, cli, monkeypatch):
        self.folder, self.cli = folder, cli
        self.log = folder.parent / f"{folder.name} calls"
        (folder / "release.py").write_text(RELEASE)
        for name in ("first", "second"):
            (folder / f"{name}.csv").write_text("age\n30\n40\n50\n")
        (folder / "suite.toml").write_text(AUDIT.format("first") + AUDIT.format("second"))
        monkeypatch.chdir(folder)
        monkeypatch.setenv("CALLS", str(self.log))

    def calls(self):
        return self.log.stat().st_size if self.log.exists() else 0

    def finish(self, *command):
        """The report, what was said beside it, and the calls of the target that it took."""
        self.log.unlink(missing_ok=True)
        outcome = self.cli(*command, "--workers", "1", "--json")
        assert outcome.code == 0, outcome.err
        return without_versions(outcome.json), outcome.err, self.calls()

    def interrupt(self, command, after, how, workers=1):
        self.log.unlink(missing_ok=True)
        process = subprocess.Popen(
            [sys.executable, "-m", "dpaudit", *command, "--workers", str(workers)],
            env={**os.environ, "STALL_AFTER": str(after)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            wait_until(lambda: self.calls() > after or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(how)
            return process.wait(60), children
        finally:
            process.kill()


def without_versions(report):
    """They list the libraries that the process has loaded."""
    return json.loads(json.dumps(report), object_hook=lambda d: {**d, "versions": None})


@pytest.fixture
def project(tmp_path, cli, monkeypatch):
    return Project(tmp_path, cli, monkeypatch)


SINGLE = [
    "mechanism",
    "release.py:count",
    "--data",
    "first.csv",
    "--epsilon",
    "1",
    "--runs",
    "2000",
]
SINGLE += ["--confidence", "0.999999"]  # One test draws its own seed.
SUITE = ["run", "suite.toml", "--seed", "3"]


def test_a_killed_suite_goes_on_to_the_same_result(project):
    unbroken, _, calls = project.finish(*SUITE)
    assert project.interrupt(SUITE, calls * 3 // 4, signal.SIGKILL)[0] == -signal.SIGKILL
    resumed, said, further_calls = project.finish(*SUITE)
    assert resumed == unbroken
    assert "Going on from the saved work of 'second'" in said
    assert 0 < further_calls < calls / 2 - 10
    assert not list(Path(os.environ["DPAUDIT_CACHE"], "runs").iterdir())


def test_ctrl_c_leaves_no_worker_and_keeps_the_seed_that_was_drawn(project):
    code, children = project.interrupt(SINGLE, 60, signal.SIGINT, workers=2)
    assert code == 130
    assert len(children) >= 2
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), 30)
    resumed, _, further_calls = project.finish(*SINGLE)
    unbroken, _, calls = project.finish(*SINGLE, "--seed", resumed["seed"])
    assert resumed == unbroken
    assert further_calls < calls - 20


@pytest.mark.parametrize("changed", ["first.csv", "release.py"])
def test_a_change_is_noticed_and_not_mixed_in(project, changed):
    command = [*SINGLE, "--seed", "3"]
    assert project.cli(*command, "--workers", "1", "--report", "/dev/full").code == 2
    file = project.folder / changed
    file.write_text(file.read_text().replace("50", "55").replace("(size=", "(scale=2, size="))
    resumed, said, calls = project.finish(*command)
    assert "have changed" in said
    assert (resumed, calls) == project.finish(*command)[::2]


def test_a_page_that_does_not_fit_on_the_disk_loses_nothing(project):
    outcome = project.cli(*SUITE, "--workers", "1", "--json", "--report", "/dev/full")
    assert outcome.code == 2
    assert "No space left" in outcome.err
    resumed, _, calls = project.finish(*SUITE)
    assert (resumed, calls) == (without_versions(outcome.json), 0)


def test_an_audit_outlives_a_disk_that_fills_up(project):
    command = [*SINGLE, "--seed", "3"]
    process = subprocess.run(
        [sys.executable, "-B", "-m", "dpaudit", *command, "--workers", "1", "--json"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert "no longer being saved" in process.stderr
    assert without_versions(json.loads(process.stdout)) == project.finish(*command)[0]
