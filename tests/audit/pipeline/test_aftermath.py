"""What the real command leaves after an audit with --data: the script's files, and no process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.audit.pipeline import rank_cases
from tests.audit.pipeline.cases import DELTA, SCRIPTS, USUAL, people

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over orphans")
DAEMON = "import subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("project", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("AUDIT_OF", str(tmp_path))
    people(1).to_csv("people.csv", index=False)
    return tmp_path / "project"


def start(script, claim, *words):
    flags = "--data=people.csv", f"--epsilon={claim.epsilon(DELTA)}", f"--delta={DELTA}", "--seed=1"
    return subprocess.Popen(
        [sys.executable, "-m", "dpaudit", "training", script, *flags, *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def survivors():
    """The names of the processes that were started in this test's environment."""
    mark, names = f"AUDIT_OF={os.environ['AUDIT_OF']}\0".encode(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (process / "environ").read_bytes():
                names.append((process / "comm").read_text().strip())
    return names


def comes_true(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def copies(folder):
    return list(folder.parent.glob("temporary/dpaudit-*"))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_seeded_ranks_leave_what_they_leave_alone(folder):
    subprocess.run([sys.executable, SCRIPTS / "ranks.py", "spawn", "seeded"], check=True)
    alone = files_in(folder)
    (folder / "model.pt").unlink()
    words = "--processes=2", "--secret-seed", "--", "seeded"
    assert start(SCRIPTS / "ranks.py", rank_cases.USUAL, *words).wait() == 0
    assert files_in(folder) == alone
    assert not survivors() and not copies(folder)


def test_the_daemon_of_every_run_is_ended(folder):
    (folder / "train.py").write_text(DAEMON + (SCRIPTS / "with_numpy.py").read_text())
    assert start("train.py", USUAL).wait() == 0
    assert not survivors() and not copies(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_an_audit_that_is_stopped_in_a_replay(folder, number):
    (folder / "train.py").write_text(DAEMON + "import time\ntime.sleep(600)\n")
    before = files_in(folder)
    with start("train.py", USUAL, "--processes=2") as audit:
        started = comes_true(lambda: survivors().count("sleep") == 2)
        audit.send_signal(number)
        assert audit.wait() not in (0, 1) and started
    assert comes_true(lambda: not survivors() and not copies(folder))
    assert files_in(folder) == before
