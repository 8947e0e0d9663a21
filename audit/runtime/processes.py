"""Other processes: a fresh interpreter that takes calls, and how such processes are ended."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dpaudit.audit.core.errors import TargetError

STUCK = (
    "The target could not be stopped, as when it is stuck in native code. So its process was "
    "ended, and the evidence in it is lost."
)
_ENTRY = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
# Enough to end workers and remove temporary files.
_SECONDS_TO_LEAVE = 5
# The longest time that every system's timer takes.
_LONGEST_ALARM = 10**8
# A shell starts in a millisecond, and needs no lock that a busy interpreter could hold. The second
# of grace lets Python's resource trackers and temporary folders clean up.
_WATCHDOG = 'read _; kill -s TERM -- "$0"; sleep 1; kill -s KILL -- "$0"'
_lifelines: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()
_replies: list[IO[bytes]] = []


class CrashError(TargetError):
    """An interpreter ended in the middle of a call."""

    def __init__(self, code: int) -> None:
        super().__init__(f"The audit's process {how_it_ended(code)}.")
        self.code = code


class Interpreter:
    """A fresh Python process that carries out one call at a time. Ctrl-C does not reach it."""

    def __init__(self, variables: Mapping[str, str] | None = None, *, quiet: bool = False) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ENTRY, *(str(Path(one).absolute()) for one in sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            env={**os.environ, **(variables or {})},
        )
        self._call_off = end_with_this_process(self.process.pid, group=False)
        self._timer: threading.Timer | None = None

    def call(self, function: Callable[[], Any], listen: Callable[..., object] = print) -> Any:
        """`function()` there, which must not raise. `listen` gets what it passes to `tell`."""
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            _send(function, self.process.stdin)
            while (message := pickle.load(self.process.stdout))[0] == "told":
                listen(*message[1])
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            raise CrashError(self.process.returncode) from None
        except BaseException:
            self.process.terminate()
            raise
        return message[1]

    def kill_after(self, seconds: float | None) -> None:
        """Replaces any earlier such order. None only calls that off."""
        if self._timer is not None:
            self._timer.cancel()
        if seconds is not None:
            self._timer = threading.Timer(seconds, self.process.kill)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        """End its input, and give it a moment to leave."""
        self.kill_after(_SECONDS_TO_LEAVE)
        with suppress(OSError), self.process:  # Leaving this block closes the pipes, and waits.
            pass
        self.kill_after(None)
        self._call_off()


def tell(*message: Any) -> None:
    """Inside an interpreter's call: pass these arguments to the caller's `listen`."""
    _send(("told", message), _replies[0])


def die_after(seconds: float) -> None:
    """Have the system end this process with SIGALRM, which no native code delays. 0 undoes it."""
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM))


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


def _serve() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    _replies.append(os.fdopen(os.dup(1), "wb"))
    _lifelines.add(_replies[0])
    # What the target reads or prints must stay clear of the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    faulthandler.enable()
    signal.signal(signal.SIGINT, lambda *_: None)  # Its children would inherit SIG_IGN.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            _send(("result", pickle.load(requests)()), _replies[0])


def _send(value: Any, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(value))
    stream.flush()


def _drop_lifelines() -> None:
    """A fork that kept these pipes open would hide this process's end from their readers."""
    for lifeline in list(_lifelines):
        lifeline.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_lifelines)
