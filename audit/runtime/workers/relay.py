"""On a Dask worker, passes each task to a process that belongs to one audit alone.

The worker's own threads draw from Python's global generator, which would shift the target's
stream, and the worker outlives the audit, so the user's modules must not stay in it.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.workers import worker

# A client that was killed cannot dismiss its processes, so they leave by themselves.
_SECONDS_IDLE = 120
# Its pipe closes a moment before its status can be read.
_SECONDS_TO_EXIT = 1
_idle: dict[str, list["subprocess.Popen[bytes]"]] = {}
_lock = threading.Lock()


def relay(pool: str, call: bytes | None, parcel: Packed) -> worker.Reply:
    """Run one call in one of this pool's processes."""
    for _ in range(worker.ATTEMPTS):
        with _lock:
            idle = _idle.setdefault(pool, [])
            child = idle.pop() if idle else None
        is_new, child = child is None, child or _start()
        assert child.stdin is not None and child.stdout is not None
        try:
            if is_new:
                _send(parcel, child.stdin)
            _send(call, child.stdin)
            reply: worker.Reply = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_EXIT)
            _end(child)
            if crashed := worker.crash(child.returncode):
                return worker.Reply(error=crashed)
            continue
        with _lock:
            if _idle.get(pool) is idle:
                idle.append(child)
                return reply
        _end(child)
        return reply
    return worker.Reply(error=TargetError(worker.KEEPS_DYING))


def dismiss(pool: str) -> None:
    """End this pool's processes. One that is at work ends after its task."""
    with _lock:
        children = _idle.pop(pool, [])
    for child in children:
        _end(child)


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | worker.ONE_THREAD,
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait()
    for stream in (child.stdin, child.stdout):
        with suppress(OSError):
            if stream is not None:
                stream.close()


def _send(value: Any, stream: IO[bytes]) -> None:
    pickle.dump(value, stream)
    stream.flush()


def _serve(parent: int) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the target reads or prints must stay clear of the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(EOFError):
        worker.start(pickle.load(requests), parent)
        while True:
            _send(worker.perform(pickle.load(requests)), replies)
            if not select.select([requests], [], [], _SECONDS_IDLE)[0]:
                signal.raise_signal(signal.SIGKILL)  # An exit would be taken for the target's.


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
