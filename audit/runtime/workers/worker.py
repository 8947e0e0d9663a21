"""What runs inside a worker process."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.processes import how_it_ended
from dpaudit.audit.runtime.targets import failure

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
ATTEMPTS = 3
KEEPS_DYING = (
    "A worker was killed each time that it ran the target, as when memory runs out. That is no "
    "output, so there is no verdict."
)
_SECONDS_BETWEEN_PARENT_CHECKS = 0.5
_received: list[Packed] = []


@dataclass(frozen=True)
class Reply:
    """A task's pickled result, or why there is none."""

    seconds: float = 0.0
    result: bytes | None = None
    error: AuditError | None = None


def crash(code: int) -> TargetError | None:
    """The error for a worker that ended itself, or None for one that was killed from outside.

    To repeat a task until it stops crashing would hide a crash that depends on the data.
    """
    if code < 0 and -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        return None
    return TargetError(f"A worker {how_it_ended(code)}. That is no output, so there is no verdict.")


def start(packed: Packed, parent: int) -> None:
    """Set up a worker. It ends with its parent, even a killed one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _received.append(packed)

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_PARENT_CHECKS)
        os._exit(0)

    threading.Thread(target=follow, daemon=True).start()
    # All workers get ready at once. A failure comes again with the first task, which reports it.
    with suppress(Exception, SystemExit):
        _shared()


def perform(call: bytes | None) -> Reply:
    """Run one pickled `(function, task)`. With none, only get ready."""
    try:
        shared = _shared()
        if call is None:
            return Reply()
        function, task = pickle.loads(call)
        started = time.perf_counter()
        result = function(shared, task)
        return Reply(time.perf_counter() - started, cloudpickle.dumps(result))
    except AuditError as error:
        return Reply(error=error)
    except (Exception, SystemExit) as error:
        return Reply(error=AuditError(f"A worker failed with {failure(error)}"))
    finally:
        sys.stdout.flush()


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums come out the same on any number of cores only if each task has one thread."""
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else None
    try:
        with threadpool_limits(1):
            if torch:
                torch.set_num_threads(1)
            yield
    finally:
        if torch:
            torch.set_num_threads(threads)


@cache
def _shared() -> Any:
    shared, rehearse = _received[0].open()
    if rehearse is not None:
        rehearse(shared)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    return shared
