"""What runs inside a worker process."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from dpaudit.audit.errors import AuditError
from dpaudit.audit.execution.shipping import Parcel
from dpaudit.audit.targets import failure

_SECONDS_BETWEEN_PARENT_CHECKS = 0.5
# The global generators belong to the process, so a worker's threads must take turns.
_turn = threading.Lock()
_opened: dict[str, Any] = {}
_parcels: list[Parcel] = []


@dataclass(frozen=True)
class Reply:
    """A task's pickled result, or why there is none."""

    seconds: float = 0.0
    result: bytes | None = None
    error: AuditError | None = None


def start_local(parcel: Parcel, parent: int) -> None:
    """Set up a worker on this machine. It ends with its parent, even a killed one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _parcels.append(parcel)

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_PARENT_CHECKS)
        os._exit(0)

    threading.Thread(target=follow, daemon=True).start()


def perform(pool: str, call: bytes | None, parcel: Parcel | None = None) -> Reply:
    """Run one pickled `(function, task)`. With none, only get ready."""
    with _turn:
        try:
            shared = _shared(pool, parcel or _parcels[0])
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


def _shared(pool: str, parcel: Parcel) -> Any:
    if pool not in _opened:
        _opened.clear()
        shared, rehearse = parcel.open()
        if rehearse is not None:
            rehearse(shared)
        threadpool_limits(1)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        _opened[pool] = shared
    return _opened[pool]
