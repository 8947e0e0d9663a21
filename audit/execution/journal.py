"""Saves finished work as it goes, so that the same command can go on after a crash."""

import pickle
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

current_journal: ContextVar["Journal | None"] = ContextVar("journal", default=None)


class Journal:
    """Values by key, each saved whole or not at all. One process holds a journal at a time.

    Saving is a convenience: where it fails, as on a full disk, the work goes on without it.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._scope = ""
        self._batches = 0
        self._writable = True
        self._database = _open(path) if path else None
        self.resumed = bool(self._database and self._query("SELECT 1 FROM saved LIMIT 1"))

    @property
    def holds_work(self) -> bool:
        """Whether more is saved than the notes of how the work began."""
        return bool(self._query("SELECT 1 FROM saved WHERE key NOT GLOB 'about *' LIMIT 1"))

    def get(self, key: str) -> Any:
        """What was saved under `key`, or None."""
        rows = self._query("SELECT value FROM saved WHERE key = ?", self._scope + key)
        with suppress(Exception):  # What no longer loads is worked out again.
            return pickle.loads(rows[0][0]) if rows else None
        return None

    def put(self, key: str, pickled: bytes) -> None:
        """Save a pickled value."""
        if self._database is None or not self._writable:
            return
        try:
            self._database.execute("REPLACE INTO saved VALUES (?, ?)", (self._scope + key, pickled))
        except sqlite3.Error as error:
            self._writable = False
            print(f"warning: Progress is no longer being saved ({error}).", file=sys.stderr)

    def next_batch(self) -> int:
        """Numbers each batch of tasks, so that one asked for twice is run twice."""
        self._batches += 1
        return self._batches

    @contextmanager
    def recording(self, scope: str) -> Iterator[None]:
        """Pools save their tasks here meanwhile, under a prefix that names the audit."""
        self._scope, self._batches = scope, 0
        token = current_journal.set(self if self._database else None)
        try:
            yield
        finally:
            current_journal.reset(token)
            self._scope = ""

    def close(self, *, finished: bool) -> None:
        """Let go of the journal. Once the work is `finished`, nothing of it is kept."""
        if self._database is not None and self._path is not None:
            if finished:
                self._path.unlink(missing_ok=True)
            self._database.close()
            if finished:
                Path(f"{self._path}-journal").unlink(missing_ok=True)
            self._database = None

    def _query(self, statement: str, *values: str) -> list[Any]:
        with suppress(sqlite3.Error):
            if self._database is not None:
                return self._database.execute(statement, values).fetchall()
        return []


def _open(path: Path) -> sqlite3.Connection | None:
    """None where another process has the journal, or it cannot be written."""
    for _ in range(2):
        database = None
        try:
            database = sqlite3.connect(path, timeout=0, isolation_level=None)
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS saved (key TEXT PRIMARY KEY, value BLOB); COMMIT;"
            )
        except sqlite3.DatabaseError as error:
            if database is not None:
                database.close()
            if isinstance(error, sqlite3.OperationalError):
                break
            path.unlink(missing_ok=True)  # It is damaged, so start afresh.
        else:
            return database
    return None
