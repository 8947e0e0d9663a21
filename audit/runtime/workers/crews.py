"""The workers behind a pool: processes on this machine, or those of a Dask cluster."""

import os
import re
import secrets
import time
import warnings
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from dpaudit.audit.core.errors import AuditError, InputError, ResumableError, TargetError
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.workers import relay, worker
from dpaudit.audit.runtime.workers.worker import Reply

_SECONDS_TO_CONNECT = 5
_SECONDS_WITHOUT_WORKERS = 30
# loky tells how its workers ended only in its message, as in {SIGSEGV(-11), EXIT(0)}.
_RETURN_CODE = re.compile(r"\b[A-Z]+\((-?\d+)\)")


class Crew(Protocol):
    """Runs pickled calls, each exactly once as far as the caller can tell."""

    size: int

    def submit(self, call: bytes | None) -> Any:
        """A ticket for `collect`."""

    def collect(self, ticket: Any) -> Reply:
        """Wait for the reply, however many workers are lost on the way."""

    def cancel(self, ticket: Any) -> None: ...

    def close(self) -> None: ...


@dataclass
class _Ticket:
    call: bytes | None
    future: "Future[Reply]"


class LocalCrew:
    """joblib's worker processes."""

    def __init__(self, parcel: Packed, size: int) -> None:
        self.size = size
        self._parcel = parcel
        self._executor = self._start()
        self._open: dict[int, _Ticket] = {}

    def submit(self, call: bytes | None) -> _Ticket:
        ticket = _Ticket(call, self._send(call))
        self._open[id(ticket)] = ticket
        return ticket

    def collect(self, ticket: _Ticket) -> Reply:
        for _ in range(worker.ATTEMPTS):
            try:
                reply = ticket.future.result()
            except BrokenExecutor as error:
                for code in _RETURN_CODE.findall(str(error)):
                    if crashed := worker.crash(int(code)):
                        raise crashed from None
                self._restart()
            else:
                del self._open[id(ticket)]
                return reply
        raise TargetError(worker.KEEPS_DYING)

    def cancel(self, ticket: _Ticket) -> None:
        # Cancelling the future itself can race with the executor's own thread.
        self._open.pop(id(ticket), None)

    def close(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)

    def _start(self) -> Any:
        from joblib.externals.loky import ProcessPoolExecutor

        return ProcessPoolExecutor(
            self.size,
            initializer=worker.start,
            initargs=(self._parcel, os.getpid()),
            env=worker.ONE_THREAD,
        )

    def _send(self, call: bytes | None) -> "Future[Reply]":
        future: Future[Reply] = Future()
        try:
            future = self._executor.submit(worker.perform, call)
        except BrokenExecutor as error:
            future.set_exception(error)
        return future

    def _restart(self) -> None:
        """One death breaks the executor, so all that was unfinished goes to a new one."""
        self.close()
        self._executor = self._start()
        for ticket in self._open.values():
            if not ticket.future.done() or ticket.future.exception() is not None:
                ticket.future = self._send(ticket.call)


class ClusterCrew:
    """The workers of a Dask scheduler, which itself repeats the tasks of a lost one."""

    def __init__(self, parcel: Packed, address: str) -> None:
        self._address = address
        self._client = connect(address)
        self._name = secrets.token_hex(8)
        self.size = max(sum(self._client.nthreads().values()), 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # A task and not scattered data, so that it survives the worker that holds it.
            self._parcel = self._client.submit(_same, parcel, pure=False)

    def submit(self, call: bytes | None) -> Any:
        try:
            return self._client.submit(relay.relay, self._name, call, self._parcel, pure=False)
        except Exception as error:
            raise self._lost(error) from error

    def collect(self, ticket: Any) -> Reply:
        from distributed import KilledWorker

        staffed = time.monotonic()
        try:
            while time.monotonic() - staffed < _SECONDS_WITHOUT_WORKERS:
                with suppress(TimeoutError):
                    reply: Reply = ticket.result(timeout=2)
                    return reply
                if ticket.done() or self._client.nthreads():
                    staffed = time.monotonic()
        except KilledWorker as error:
            raise TargetError(worker.KEEPS_DYING) from error
        except Exception as error:
            raise self._lost(error) from error
        raise ResumableError(
            f"The cluster at {self._address} has had no worker for {_SECONDS_WITHOUT_WORKERS} s. "
            "Start one, and run the same command again."
        )

    def cancel(self, ticket: Any) -> None:
        ticket.release()

    def close(self) -> None:
        with suppress(Exception):
            self._client.run(relay.dismiss, self._name, callback_timeout=_SECONDS_TO_CONNECT)
        with suppress(Exception):
            self._client.close(timeout=_SECONDS_TO_CONNECT)

    def _lost(self, error: Exception) -> AuditError:
        return ResumableError(
            f"The cluster at {self._address} failed with {type(error).__name__}: {error}\n"
            "Check that it is up and has the same dpaudit, and run the same command again."
        )


def connect(address: str) -> Any:
    """A Dask client, or a quick and clear error."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler needs Dask. Install dpaudit with its `cluster` extra."
        ) from None
    try:
        return Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except Exception as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r} ({error}). Check the address, which looks "
            "like tcp://HOST:8786, or leave out --scheduler to run on this machine."
        ) from error


def _same(parcel: Packed) -> Packed:
    return parcel
