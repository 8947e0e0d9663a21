import os
import pickle
import sqlite3
import stat
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from dpaudit import TargetError
from dpaudit.audit.cli.jobs.resuming import saved_run
from dpaudit.audit.runtime.journal import Journal, StaleWork
from dpaudit.audit.runtime.runner import open_runner

NAME = "ab" * 16


@pytest.fixture
def runs():
    (folder := Path(os.environ["DPAUDIT_CACHE"], "runs")).mkdir()
    return folder


def cut_off(error=KeyboardInterrupt):
    with pytest.raises(error), saved_run(NAME) as saved, closing(Journal(saved.path)) as journal:
        journal.put("task", pickle.dumps("output"))
        raise error
    return saved.path


def found():
    with saved_run(NAME) as saved, closing(Journal(saved.path)) as journal:
        return journal.get("task")


def test_only_an_interruption_keeps_work(runs):
    cut_off(TargetError)
    assert not list(runs.iterdir())
    cut_off()
    assert found() == "output"
    assert not list(runs.iterdir())


def test_only_old_journals_are_deleted(runs):
    own = {runs / name for name in ("thesis.pdf", "results.sqlite", "results.1.sqlite")}
    for file in [*own, runs / f"{'0' * 32}.1.sqlite", runs / f"{'0' * 32}.1.sqlite-journal"]:
        file.touch()
        os.utime(file, (0, 0))
    found()
    assert set(runs.iterdir()) == own


def test_nobody_else_can_read_the_work(runs):
    runs.chmod(0o777)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cut_off(), runs)] == [0o600, 0o700]


@pytest.mark.parametrize("fault", ["owner", "mode", "link", "linked folder", "open parent"])
def test_what_another_user_could_have_written_is_not_unpickled(runs, tmp_path, monkeypatch, fault):
    file = cut_off()
    if fault == "owner":
        lstat = Path.lstat
        foreign = os.stat_result([*lstat(file)[:4], os.geteuid() + 1, *lstat(file)[5:]])
        monkeypatch.setattr(Path, "lstat", lambda path: foreign if path == file else lstat(path))
    elif fault == "mode":
        file.chmod(0o666)
    elif fault == "open parent":
        runs.parent.chmod(0o777)
    else:
        link = file if fault == "link" else runs
        link.symlink_to(link.rename(tmp_path / "elsewhere"))
    assert found() is None
    assert (tmp_path / "elsewhere").exists() == ("link" in fault)


def test_a_journal_is_closed_before_it_is_removed(runs, monkeypatch):
    databases, connect, unlink = [], sqlite3.connect, Path.unlink

    def noted(*arguments, **options):
        databases.append(connect(*arguments, **options))
        return databases[-1]

    def as_on_windows(path, missing_ok=False):
        for database in databases:
            with pytest.raises(sqlite3.ProgrammingError, match="closed"):
                database.cursor()
        unlink(path, missing_ok)

    monkeypatch.setattr(sqlite3, "connect", noted)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    found()
    assert databases
    assert not list(runs.iterdir())


@dataclass(frozen=True)
class Pair:
    value: int


@dataclass(frozen=True)
class Drawn:
    output: int
    seconds: int


def clipped(state, task):
    state["calls"] += 1
    return Drawn(min(task[0].value, state["bound"]) + task[1], state["calls"] + state["bound"])


def test_a_change_that_shows_on_one_pair_alone_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("dpaudit.audit.runtime.runner._LEAST_SAVED_SECONDS", 0)
    monkeypatch.setattr("dpaudit.audit.runtime.runner._SAVED_BYTES_PER_SECOND", 1e18)
    tasks = [(Pair(1), seed) for seed in range(35)] + [(Pair(1000), 0)]

    def run(bound):
        state = {"calls": 0, "bound": bound}
        journal = Journal(tmp_path / "journal")
        with closing(journal), journal.recording(), open_runner(state, workers=1) as runner:
            return [drawn.output for drawn in runner.map(clipped, tasks)], state["calls"]

    outputs, calls = run(100)
    assert (calls, run(100)) == (36, (outputs, 5))
    with pytest.raises(StaleWork):
        run(10**6)
