"""Real processes whose target ends them: 0, 1 and 3 come from a delivered report alone."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.audit.runtime.workers.cluster import wait_until

COMMAND = [sys.executable, "-m", "dpaudit", "mechanism", "--data", "ages.csv", "--epsilon", "1"]
COMMAND += ["--seed", "0", "--runs", "2000", "--workers", "1", "--json"]
EXACT = "def count(values):\n    return len(values)\n"
SLEEPER = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"])
open("started", "w").close()
time.sleep(300)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "ages.csv").write_text("age\n30\n40\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def audit(folder, source):
    (folder / "release.py").write_text(f"import atexit, ctypes, os, typer\n{source}")
    return subprocess.run([*COMMAND, "release.py:count"], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("os._exit(1)", "os._exit"),
        ("def count(values): os._exit(0)", "os._exit"),
        ("ctypes.string_at(0)", "SIGSEGV"),
    ],
)
def test_a_target_that_ends_the_process_gives_no_verdict(folder, source, cause):
    done = audit(folder, source)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_an_exit_handler_cannot_change_a_verdict(folder):
    done = audit(folder, f"atexit.register(os._exit, 0)\n{EXACT}")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "violated")


@pytest.mark.parametrize(
    ("target", "how", "code"),
    [
        (["--command", f"{sys.executable} -S sleeper.py"], signal.SIGKILL, -signal.SIGKILL),
        (["sleeper.py:count"], signal.SIGKILL, -signal.SIGKILL),
        (["sleeper.py:count"], signal.SIGTERM, 130),
    ],
)
def test_nothing_outlives_the_command(folder, target, how, code):
    (folder / "sleeper.py").write_text(SLEEPER)
    process, started = subprocess.Popen([*COMMAND, *target]), []

    def alive():
        return [one for one in started if one.is_running() and one.status() != "zombie"]

    try:
        wait_until((folder / "started").exists)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        assert process.wait(60) == code
        wait_until(lambda: not alive(), 20)
    finally:
        for one in [process, *alive()]:
            one.kill()
