"""Ends other processes when this one dies, and words how a process ended."""

import os
import signal
import subprocess
import weakref
from collections.abc import Callable
from typing import IO

# A shell starts in a millisecond, and needs no lock that a busy interpreter could hold. The second
# of grace lets Python's resource trackers and temporary folders clean up.
_WATCHDOG = 'read _; kill -s TERM -- "$0"; sleep 1; kill -s KILL -- "$0"'
_lifelines: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def end_with_this_process(pid: int, *, group: bool) -> Callable[[], None]:
    """End a process, or the group that it leads, once this one is gone, even by SIGKILL.

    Returns what calls that off.
    """
    if os.name != "posix":
        return lambda: None
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, str(-pid if group else pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert watchdog.stdin is not None
    _lifelines.add(watchdog.stdin)

    def call_off() -> None:
        with watchdog:
            watchdog.kill()

    return call_off


def how_it_ended(code: int) -> str:
    """The rest of a sentence about a process with this return code, and the usual cause."""
    if code >= 0:
        return f"ended with status {code}, as when the target calls os._exit or exit in C"
    name = {one.value: one.name for one in signal.Signals}.get(-code, f"signal {-code}")
    cause = "memory runs out" if name == "SIGKILL" else "native code crashes"
    return f"was killed by {name} ({signal.strsignal(-code)}), as when {cause}"


def _drop_lifelines() -> None:
    """A fork that kept them open would keep the watchdogs waiting."""
    for lifeline in list(_lifelines):
        lifeline.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_lifelines)
