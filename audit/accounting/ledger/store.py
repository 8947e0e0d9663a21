"""The ledger's SQLite database: its format, and transactions that are safe across processes."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from dpaudit.audit.core.errors import AuditError, InputError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"dpLg")
_SECONDS_TO_WAIT = 120.0

# Amounts are JSON objects of exact fractions, such as {"epsilon": "3/10", "delta": "0"}.
_SCHEMA = (
    "CREATE TABLE ledger (total TEXT NOT NULL)",
    "CREATE TABLE budgets (name TEXT PRIMARY KEY, allowed TEXT NOT NULL, spent TEXT NOT NULL)",
    """CREATE TABLE entries (
        number INTEGER PRIMARY KEY, time TEXT NOT NULL, budget TEXT NOT NULL, claim TEXT NOT NULL,
        cost TEXT NOT NULL, accepted INTEGER NOT NULL, note TEXT NOT NULL
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class FileStore:
    """A ledger on disk. Each transaction has its own connection, so threads and forks are safe."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def creating(self) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction that begins by making the tables."""
        return self._transaction("rwc", write=True)

    def transaction(self, *, write: bool) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction. One that writes excludes all other writers from its first read."""
        return self._transaction("rw", write=write)

    @contextmanager
    def _transaction(self, mode: str, *, write: bool) -> Iterator[sqlite3.Connection]:
        address = f"{self.path.as_uri()}?mode={mode}"
        try:
            database = sqlite3.connect(address, _SECONDS_TO_WAIT, isolation_level=None, uri=True)
            with closing(database), database:
                # A commit must outlive a power cut, for the answer is released right after it.
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if mode == "rwc":
                    self._create(database)
                self._check_format(database)
                yield database
        except sqlite3.Error as error:
            raise self._explain(error, creating=mode == "rwc") from error

    def _create(self, database: sqlite3.Connection) -> None:
        if database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            raise self._exists()
        _make_tables(database)

    def _check_format(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._foreign()
        if (found := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            raise InputError(
                f"{self.path} is a ledger of format {found}, but this version of dpaudit reads "
                f"format {FORMAT}. Upgrade dpaudit."
            )

    def _exists(self) -> InputError:
        return InputError(
            f"{self.path} already exists, and a ledger is never overwritten. Open it, or choose "
            "another name."
        )

    def _foreign(self) -> InputError:
        return InputError(f"{self.path} is not a dpaudit ledger. Check the file's name.")

    def _explain(self, error: sqlite3.Error, *, creating: bool) -> AuditError:
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_NOTADB:
            return self._exists() if creating else self._foreign()
        if code == sqlite3.SQLITE_CANTOPEN and creating:
            return InputError(f"Cannot create {self.path}. Name a file in a folder you can write.")
        if code == sqlite3.SQLITE_CANTOPEN and not self.path.is_file():
            return InputError(
                f"There is no ledger at {self.path}. Make one with `dpaudit ledger create`."
            )
        return AuditError(
            f"Cannot use the ledger {self.path}: {error}. Release nothing until a spend succeeds."
        )


class MemoryStore:
    """A ledger that lasts as long as its object. A copy of it is a separate ledger."""

    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()

    @contextmanager
    def creating(self) -> Iterator[sqlite3.Connection]:
        """A transaction that begins by making the tables."""
        with self.transaction(write=True) as database:
            _make_tables(database)
            yield database

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        """A transaction, which excludes all others."""
        with self._lock, self._database:
            self._database.execute("BEGIN")
            yield self._database

    def __getstate__(self) -> bytes:
        with self._lock:
            return self._database.serialize()

    def __setstate__(self, content: bytes) -> None:
        MemoryStore.__init__(self)
        self._database.deserialize(content)

    def __del__(self) -> None:
        self._database.close()


def _make_tables(database: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        database.execute(statement)
