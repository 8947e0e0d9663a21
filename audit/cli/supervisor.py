"""Runs a command in a child process, so that nothing the target does can set the exit code."""

import faulthandler
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from dpaudit.audit.core.stderr import tell_user
from dpaudit.audit.runtime.clock import stuck_guards
from dpaudit.audit.runtime.processes import STUCK, die_after, end_with_this_process, how_it_ended

FAILED, INTERRUPTED = 2, 130
# After Ctrl-C: enough to write the report, even that of a suite which first ends a stuck audit.
_SECONDS_TO_REPORT = 30
# A target may hang at exit.
_SECONDS_TO_LEAVE = 10
# After a second Ctrl-C: enough to remove temporary files, which may hold the data.
_SECONDS_TO_TIDY = 1
# `timeout` and other launchers deliver one signal twice, to the process and to its group.
_SECONDS_OF_ECHO = 0.1
_STOPS = (signal.SIGINT, signal.SIGTERM)
# The places in the memory that the child shares, which stays where a target closes every file.
_CODE, _GUARDED = 0, 1
_NO_CODE = 255


def supervised(command: Callable[[], int]) -> NoReturn:
    """Exit with what `command` returns, or with 2 if its process ends before it has returned."""
    if not hasattr(os, "fork"):
        from dpaudit.audit.runtime.exits import exits_refused

        with exits_refused():
            code = command()
        os._exit(code)  # The target's exit handlers could change the code.
    shared = mmap.mmap(-1, 2)
    shared[_CODE] = _NO_CODE
    status, interrupted = _in_child(command, shared)
    if status == -signal.SIGALRM and shared[_GUARDED] and not interrupted:
        tell_user(STUCK)
        # No time is left now, so the command writes its report without loading the target.
        status, interrupted = _in_child(command, shared)
    if shared[_CODE] != _NO_CODE:
        os._exit(shared[_CODE])
    failure = f"error: The audit's process {how_it_ended(status)}. There is no verdict."
    tell_user("Interrupted." if interrupted else failure)
    os._exit(INTERRUPTED if interrupted else FAILED)


def _in_child(command: Callable[[], int], shared: mmap.mmap) -> tuple[int, bool]:
    # Signals wait until each side has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    if child := os.fork():
        return _wait_for(child, lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask))
    os.setsid()
    # A job runner stops a command with SIGTERM, and expects what Ctrl-C gives.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    own = os.getpid()

    def guard(seconds: float) -> None:
        shared[_GUARDED] = seconds > 0
        die_after(seconds)

    stuck_guards.append(guard)
    faulthandler.enable(2)  # Shows the line of the target at which native code crashed.
    code = command()
    if os.getpid() == own:  # A fork that the target made may get here too.
        shared[_CODE] = code
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    die_after(_SECONDS_TO_LEAVE)
    sys.exit(code)


def _wait_for(child: int, admit_signals: Callable[[], object]) -> tuple[int, bool]:
    """The child's return code, and whether it was told to stop. Nothing of its group is left."""
    stops: list[float] = []

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, number)

    def stop(number: int, frame: FrameType | None) -> None:
        if stops and time.monotonic() - stops[-1] < _SECONDS_OF_ECHO:
            return
        signal.alarm(_SECONDS_TO_TIDY if stops else _SECONDS_TO_REPORT)
        if not stops:
            tell_user("Stopping. Press Ctrl-C again to end at once.")
        stops.append(time.monotonic())
        with suppress(ProcessLookupError):
            os.kill(child, number)

    def suspend(number: int, frame: FrameType | None) -> None:
        """Ctrl-Z, which like Ctrl-C reaches only the terminal's own group."""
        signal_group(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        signal_group(signal.SIGCONT)

    call_off = end_with_this_process(child, group=True)
    handlers = dict.fromkeys(_STOPS, stop) | {signal.SIGTSTP: suspend}
    earlier = {number: signal.getsignal(number) for number in (*handlers, signal.SIGALRM)}
    for number, handler in handlers.items():
        if earlier[number] is not signal.SIG_IGN:
            signal.signal(number, handler)
    signal.signal(signal.SIGALRM, lambda *_: signal_group(signal.SIGKILL))
    admit_signals()
    status = FAILED
    with suppress(ChildProcessError):  # Where SIGCHLD is ignored, the status is lost.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(0)
    signal_group(signal.SIGKILL)
    call_off()
    for number in () if stops else earlier:  # Another child would inherit the handlers.
        signal.signal(number, earlier[number])
    return status, bool(stops)
