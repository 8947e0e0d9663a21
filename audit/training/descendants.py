"""Stands between the audit and the script, to end all that the script starts."""

import ctypes
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dpaudit.audit.training.request import Request

_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h.


def fork_for_script(request: Request, lifeline: int) -> None:
    """Returns in a fork. This process waits until that ends, or the audit closes the lifeline."""
    if sys.platform == "linux":
        # Orphans then become our children, even those that have left the process group.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (script := os.fork()) == 0:
        os.close(lifeline)
        return
    abandoned = threading.Event()

    def stop_if_abandoned() -> None:
        os.read(lifeline, 1)
        abandoned.set()
        os.kill(script, signal.SIGKILL)

    try:
        signal.signal(signal.SIGINT, lambda *_: os.kill(script, signal.SIGINT))
        threading.Thread(target=stop_if_abandoned, daemon=True).start()
        while (ended := os.wait())[0] != script:
            pass
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while children := list(_children()):
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        if abandoned.is_set():
            shutil.rmtree(request.scratch, ignore_errors=True)
        else:
            request.status_file.write_text(str(os.waitstatus_to_exitcode(ended[1])))
    finally:
        os.killpg(0, signal.SIGKILL)


def _children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(status.parent.name)
