"""Runs a command in a child process, so that nothing the target does can set the exit code."""

import faulthandler
import mmap
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from dpaudit.audit.runtime.processes import end_with_this_process, how_it_ended

FAILED, INTERRUPTED = 2, 130
# Enough to end workers and remove temporary files. A target may ignore Ctrl-C, or hang at exit.
_SECONDS_TO_LEAVE = 10
_NO_CODE = 255
_STOPS = (signal.SIGINT, signal.SIGTERM)


def supervised(command: Callable[[], int]) -> NoReturn:
    """Exit with what `command` returns, or with 2 if its process ends before it has returned."""
    if not hasattr(os, "fork"):
        from dpaudit.audit.runtime.exits import exits_refused

        with exits_refused():
            code = command()
        os._exit(code)  # The target's exit handlers could change the code.
    # Shared memory stays where a target closes every file.
    returned = mmap.mmap(-1, 1)
    returned[0] = _NO_CODE
    # Signals wait until each side has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    if (child := os.fork()) == 0:
        os.setsid()
        # A job runner stops a command with SIGTERM, and its children must stop too.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _carry_out(command, returned)
    status, interrupted = _wait_for(child, lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask))
    if returned[0] != _NO_CODE:
        os._exit(returned[0])
    failure = f"error: The audit's process {how_it_ended(status)}. There is no verdict."
    with suppress(OSError):
        os.write(2, f"{'Interrupted.' if interrupted else failure}\n".encode())
    os._exit(INTERRUPTED if interrupted else FAILED)


def _carry_out(command: Callable[[], int], returned: mmap.mmap) -> NoReturn:
    own = os.getpid()
    faulthandler.enable(2)  # Shows the line of the target at which native code crashed.
    code = command()
    if os.getpid() == own:  # A fork that the target made may get here too.
        returned[0] = code
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_LEAVE)
    sys.exit(code)


def _wait_for(child: int, admit_signals: Callable[[], object]) -> tuple[int, bool]:
    """The child's return code, and whether it was told to stop. Nothing of its group is left."""
    stops: list[int] = []

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, number)

    def stop(number: int, frame: FrameType | None) -> None:
        if not stops:
            signal.alarm(_SECONDS_TO_LEAVE)
        stops.append(number)
        with suppress(ProcessLookupError):
            os.kill(child, number)

    def suspend(number: int, frame: FrameType | None) -> None:
        """Ctrl-Z, which like Ctrl-C reaches only the terminal's own group."""
        signal_group(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        signal_group(signal.SIGCONT)

    call_off = end_with_this_process(child, group=True)
    for number, handler in [*((one, stop) for one in _STOPS), (signal.SIGTSTP, suspend)]:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)
    signal.signal(signal.SIGALRM, lambda *_: signal_group(signal.SIGKILL))
    admit_signals()
    status = FAILED
    with suppress(ChildProcessError):  # Where SIGCHLD is ignored, the status is lost.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(0)
    signal_group(signal.SIGKILL)
    call_off()
    return status, bool(stops)
