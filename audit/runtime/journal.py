"""Saves finished work as it goes, so that the same command can go on after a crash.

A target can change in ways that no hash of its files shows, such as through a database. So a runner
repeats some of the saved tasks, and compares their results.
"""

import os
import pickle
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.core.stderr import tell_user
from dpaudit.audit.core.storage import is_own_file

current_journal: ContextVar["Journal | None"] = ContextVar("journal", default=None)
# The processes of a command that was just killed hold its journal for up to a second more.
_SECONDS_FOR_LOCK = 1.5
_WORK = "SELECT 1 FROM work WHERE key NOT GLOB 'about *'"


class StaleWork(BaseException):
    """A task no longer gives its saved result. No audit may take this for the target's error."""


class Journal:
    """Values by key, each saved whole or not at all. One process holds a journal at a time.

    Saving is a convenience: where it fails, as on a full disk, the work goes on without it.
    """

    def __init__(self, path: Path | None, scope: str = "") -> None:
        """`scope` keeps apart the audits that share a file."""
        self._path = path
        self._scope = scope
        self._batches = 0
        self._writable = True
        self._database = _open(path) if path else None
        self.resumed = bool(self._query(f"{_WORK} AND scope = ? LIMIT 1", scope))

    @property
    def holds_work(self) -> bool:
        """Whether any audit has saved more than the notes of how it began."""
        return bool(self._query(f"{_WORK} LIMIT 1"))

    def get(self, key: str) -> Any:
        """What was saved under `key`, or None."""
        rows = self._query("SELECT value FROM work WHERE scope = ? AND key = ?", self._scope, key)
        with suppress(Exception):  # What no longer loads is worked out again.
            return pickle.loads(rows[0][0]) if rows else None
        return None

    def put(self, key: str, pickled: bytes) -> None:
        """Save a pickled value."""
        self._write("REPLACE INTO work VALUES (?, ?, ?)", self._scope, key, pickled)

    def clear(self) -> None:
        """Forget all of this scope."""
        self._write("DELETE FROM work WHERE scope = ?", self._scope)
        self.resumed = False

    def next_batch(self) -> int:
        """Numbers each batch of tasks, so that one asked for twice is run twice."""
        self._batches += 1
        return self._batches

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Runners save their tasks here meanwhile."""
        self._batches = 0
        token = current_journal.set(self if self._database else None)
        try:
            yield
        finally:
            current_journal.reset(token)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def delete(self) -> None:
        """Remove the file, unless another process holds it."""
        if self._database is not None and self._path is not None:
            self.close()  # Windows cannot remove an open file.
            with suppress(OSError):
                _remove(self._path)

    def _write(self, statement: str, *values: str | bytes) -> None:
        if self._database is None or not self._writable:
            return
        try:
            self._database.execute(statement, values)
        except sqlite3.Error as error:
            self._writable = False
            tell_user(f"warning: Progress is no longer being saved ({error}).")

    def _query(self, statement: str, *values: str) -> list[Any]:
        with suppress(sqlite3.Error):
            if self._database is not None:
                return self._database.execute(statement, values).fetchall()
        return []


def game_of(task: Any) -> list[Any]:
    """The parts of a task that say what is played, unlike its seed, coins and number of runs."""
    parts = _fields(task) if _has_fields(task) else task if isinstance(task, tuple) else ()
    return [part for part in parts if _has_fields(part)]


def same_result(first: Any, second: Any) -> bool:
    """Whether two unpickled results are equal, but for the time that they took."""
    if type(first) is not type(second):
        return False
    if _has_fields(first):
        return same_result(_fields(first), _fields(second))
    if isinstance(first, Mapping):
        return same_result(list(first.items()), list(second.items()))
    if isinstance(first, np.ndarray) and first.dtype.hasobject:
        return same_result(first.tolist(), second.tolist())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same_result, first, second))
    if isinstance(first, set | frozenset):
        return bool(first == second)
    return pickle.dumps(first) == pickle.dumps(second)


def _fields(value: Any) -> list[Any]:
    names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
    return [getattr(value, name) for name in names if "seconds" not in name]


def _has_fields(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or (is_dataclass(value) and not isinstance(value, type))


def _open(path: Path) -> sqlite3.Connection | None:
    """None where another process has the journal, or it cannot be written."""
    with suppress(OSError, sqlite3.Error):
        # Its values are pickles, so whoever can write them can run code.
        if not all(is_own_file(file) for file in _files(path) if os.path.lexists(file)):
            _remove(path)
        try:
            return _connect(path)
        except sqlite3.OperationalError:
            return None
        except sqlite3.DatabaseError:
            _remove(path)  # It is damaged, so start afresh.
            return _connect(path)
    return None


def _connect(path: Path) -> sqlite3.Connection:
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    database = sqlite3.connect(path, timeout=_SECONDS_FOR_LOCK, isolation_level=None)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;"
            "BEGIN EXCLUSIVE;"
            "CREATE TABLE IF NOT EXISTS work (scope, key, value, PRIMARY KEY (scope, key)); COMMIT;"
        )
    except sqlite3.Error:
        database.close()
        raise
    return database


def _files(path: Path) -> tuple[Path, Path]:
    """SQLite rolls the second back into the first."""
    return path, Path(f"{path}-journal")


def _remove(path: Path) -> None:
    for file in _files(path):
        file.unlink(missing_ok=True)
