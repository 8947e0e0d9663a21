"""Real processes, stopped in the middle of an audit."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.audit.runtime.workers.cluster import wait_until

# Its settings lie where no fingerprint looks.
RELEASE = """
import os, time
import numpy as np

def setting(name, default):
    file = os.environ["CALLS"] + name
    return float(open(file).read()) if os.path.exists(file) else default

def count(values, size):
    calls = os.environ["CALLS"]
    with open(calls, "ab") as log:
        log.write(b".")
    time.sleep(0.006)  # Long enough to be worth saving.
    while os.path.getsize(calls) > setting(" stall", 1e9):
        time.sleep(0.05)
    scale = setting(" scale", 1) * float(os.environ.get("NOISE", 1))
    return len(values) + np.random.laplace(scale=scale, size=size)
"""
AUDIT = """
[[audit]]
name = "{0}"
kind = "mechanism"
target = "release.py:count"
data = "{0}.csv"
epsilon = 1
runs = 2000
black-box = true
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
        stall = self.set("stall", after)
        process = subprocess.Popen(
            [sys.executable, "-m", "dpaudit", *command, "--workers", str(workers)],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        children = []
        try:
            wait_until(lambda: self.calls() > after or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(how)
            return process.wait(60), children
        finally:
            process.kill()
            wait_until(lambda: not any(map(is_alive, children)), 30)
            stall.unlink()

    def set(self, name, value):
        (file := Path(f"{self.log} {name}")).write_text(str(value))
        return file


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != "zombie"
    return False


def journals():
    return list(Path(os.environ["DPAUDIT_CACHE"], "runs").iterdir())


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
SINGLE += ["--black-box"]  # Traced runs are not saved.
SUITE = ["run", "suite.toml", "--seed", "3"]


def test_a_killed_suite_goes_on_to_the_same_result(project):
    unbroken, _, calls = project.finish(*SUITE)
    assert project.interrupt(SUITE, calls * 3 // 4, signal.SIGKILL)[0] == -signal.SIGKILL
    resumed, said, further_calls = project.finish(*SUITE)
    assert resumed == unbroken
    assert "Going on from the saved work of 'second'" in said
    assert "afresh" not in said
    assert 0 < further_calls < calls
    assert not journals()


def test_ctrl_c_leaves_no_worker_and_keeps_the_seed_that_was_drawn(project):
    code, children = project.interrupt(SINGLE, 60, signal.SIGINT, workers=2)
    assert code == 130
    assert len(children) >= 2
    resumed, said, _ = project.finish(*SINGLE)
    assert "Going on" in said
    assert "afresh" not in said
    assert resumed == project.finish(*SINGLE, "--seed", resumed["seed"])[0]


@pytest.mark.parametrize(
    ("changed", "said"),
    [("code", "have changed"), ("variable", "have changed"), ("setting", "does not repeat")],
)
def test_an_old_pass_is_not_reused_after_a_change(project, monkeypatch, changed, said):
    command = [*SINGLE, "--seed", "3", "--workers", "1"]
    assert project.cli(*command, "--report", "/dev/full").code == 2
    if changed == "code":
        Path("release.py").write_text(RELEASE.replace("scale=scale", "scale=0.01"))
    elif changed == "variable":
        monkeypatch.setenv("NOISE", "0.01")
    else:
        project.set("scale", 0.01)
    outcome = project.cli(*command)
    assert (outcome.code, said in outcome.err) == (1, True)


def test_a_suite_that_ended_with_a_failure_keeps_nothing(project):
    Path("broken.py").write_text("def count(values):\n    raise KeyError\n")
    failing = AUDIT.format("second").replace("release.py", "broken.py")
    Path("suite.toml").write_text(AUDIT.format("first") + failing)
    assert project.cli(*SUITE, "--workers", "1").code == 2
    assert not journals()


def test_a_report_that_does_not_fit_on_the_disk_loses_nothing(project):
    command = [*SINGLE, "--seed", "3"]
    with Path("/dev/full").open("w") as full:
        process = subprocess.run(
            [sys.executable, "-m", "dpaudit", *command, "--workers", "1", "--report", "a.html"],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (process.returncode, "No space left" in process.stderr) == (2, True)
    assert "NOT REFUTED" in Path("a.html").read_text()
    calls, kept = project.calls(), re.search(r"dpaudit show (.+)", process.stderr)[1]
    resumed, _, further_calls = project.finish(*command)
    assert resumed == without_versions(project.cli("show", kept, "--json").json)
    assert further_calls < calls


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
