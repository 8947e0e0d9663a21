"""Workers on this machine, which are joblib's processes."""

import os
import re
from concurrent.futures import BrokenExecutor, Future
from itertools import count
from typing import Any

from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.workers import worker
from dpaudit.audit.runtime.workers.worker import Reply

# loky tells how its workers ended only in its message, as in {SIGSEGV(-11), EXIT(0)}.
_RETURN_CODE = re.compile(r"\b[A-Z]+\((-?\d+)\)")


class LocalWorkers:
    """Runs pickled calls, each exactly once as far as the caller can tell."""

    def __init__(self, packed: Packed, size: int) -> None:
        self.size = size
        self._packed = packed
        self._executor = self._start()
        self._tickets = count()
        self._open: dict[int, tuple[bytes | None, Future[Reply]]] = {}

    def submit(self, call: bytes | None) -> int:
        """A ticket for `collect`."""
        self._send(ticket := next(self._tickets), call)
        return ticket

    def is_done(self, ticket: int) -> bool:
        return self._open[ticket][1].done()

    def collect(self, ticket: int) -> Reply:
        """Wait for the reply, though workers may be lost on the way."""
        for _ in range(worker.ATTEMPTS):
            try:
                self._open[ticket][1].result()
                return self._open.pop(ticket)[1].result()
            except BrokenExecutor as error:
                for code in _RETURN_CODE.findall(str(error)):
                    if crashed := worker.crash(int(code)):
                        raise crashed from None
                self._restart()
        raise TargetError(worker.KEEPS_DYING)

    def cancel(self, ticket: int) -> None:
        # Cancelling the future itself can race with the executor's own thread.
        self._open.pop(ticket, None)

    def close(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)

    def _start(self) -> Any:
        from joblib.externals.loky import ProcessPoolExecutor

        arguments = self._packed, os.getpid()
        return ProcessPoolExecutor(
            self.size, initializer=worker.start, initargs=arguments, env=worker.ONE_THREAD
        )

    def _send(self, ticket: int, call: bytes | None) -> None:
        future: Future[Reply] = Future()
        try:
            future = self._executor.submit(worker.perform, call)
        except BrokenExecutor as error:
            future.set_exception(error)
        self._open[ticket] = call, future

    def _restart(self) -> None:
        """One death breaks the executor, so all that was unfinished goes to a new one."""
        self.close()
        self._executor = self._start()
        for ticket, (call, future) in self._open.items():
            if not future.done() or future.exception() is not None:
                self._send(ticket, call)
