"""Workers on a Dask cluster. Each passes its tasks to an interpreter that serves one audit alone.

A Dask worker's own threads draw from Python's global generator, which would shift the target's
stream, and it outlives the audit, so the user's modules must not stay in it.
"""

import os
import secrets
import threading
import time
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from dpaudit.audit.core.errors import AuditError, InputError, ResumableError, TargetError
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.processes import CrashError, Interpreter
from dpaudit.audit.runtime.workers import worker
from dpaudit.audit.runtime.workers.worker import Reply

_SECONDS_TO_CONNECT = 5
_SECONDS_WITHOUT_WORKERS = 30
# An audit that was killed cannot dismiss its interpreters, so they are not kept for longer.
_SECONDS_IDLE = 120
_interpreters: dict[tuple[str, int], Interpreter] = {}
"""On a Dask worker, by audit and thread."""


class ClusterWorkers:
    """The workers of a Dask scheduler, which itself repeats the tasks of a lost one."""

    def __init__(self, packed: Packed, address: str) -> None:
        self._address = address
        self._client = connect(address)
        self._name = secrets.token_hex(8)
        self.size = max(sum(self._client.nthreads().values()), 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # A task and not scattered data, so that it survives the worker that holds it.
            self._packed = self._client.submit(_same, packed, pure=False)

    def submit(self, call: bytes | None) -> Any:
        try:
            return self._client.submit(_perform, self._name, call, self._packed, pure=False)
        except Exception as error:
            raise self._lost(error) from error

    def collect(self, ticket: Any) -> Reply:
        from distributed import KilledWorker

        last_seen = time.monotonic()
        try:
            while time.monotonic() - last_seen < _SECONDS_WITHOUT_WORKERS:
                with suppress(TimeoutError):
                    reply: Reply = ticket.result(timeout=2)
                    return reply
                if ticket.done() or self._client.nthreads():
                    last_seen = time.monotonic()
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
            self._client.run(_dismiss, self._name, callback_timeout=_SECONDS_TO_CONNECT)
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


def _same(packed: Packed) -> Packed:
    return packed


def _perform(audit: str, call: bytes | None, packed: Packed) -> Reply:
    key = audit, threading.get_ident()
    for _ in range(worker.ATTEMPTS):
        try:
            if (interpreter := _interpreters.get(key)) is None:
                interpreter = _interpreters[key] = Interpreter(worker.ONE_THREAD)
                interpreter.call(partial(worker.start, packed, os.getpid()))
            interpreter.kill_after(None)
            reply: Reply = interpreter.call(partial(worker.perform, call))
            interpreter.kill_after(_SECONDS_IDLE)
            return reply
        except CrashError as error:
            if _interpreters.pop(key, None) is None:
                break  # It was dismissed.
            if crashed := worker.crash(error.code):
                return Reply(error=crashed)
    return Reply(error=TargetError(worker.KEEPS_DYING))


def _dismiss(audit: str) -> None:
    for key in list(_interpreters):
        if key[0] == audit and (interpreter := _interpreters.pop(key, None)):
            interpreter.process.kill()
            interpreter.close()
