"""Runs a suite's audits in another process, so that a target which ends it costs one audit."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from dpaudit.audit.core.errors import AuditError, InputError, ResumableError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.runtime.processes import end_with_this_process, how_it_ended

Result = TypeVar("Result")

_ENTRY = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Enough to end workers and remove temporary files, and less than the command's own limit.
_SECONDS_TO_LEAVE = 5
_SECONDS_BETWEEN_PROGRESS = 0.05


class CrashError(TargetError):
    """The process ended in the middle of a call."""


class AuditProcess:
    """A fresh interpreter that works in `folder`. Another takes its place after a crash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def call(self, function: Callable[[Progress], Result], progress: Progress) -> Result:
        """`function(progress)` there. Whatever it raises arrives as an `AuditError`."""
        child = self._child = self._child or self._start()
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):
            _send((self._folder, function), child.stdin)
        try:
            while (message := _receive(child.stdout))[0] == "progress":
                progress(*message[1])
        except BaseException:
            child.terminate()
            raise
        kind, value = message
        if kind == "ended":
            self.close()
            raise CrashError(f"The audit's process {how_it_ended(child.returncode)}.")
        if kind == "error":
            raise value
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        """End the process."""
        child, self._child = self._child, None
        if child is None:
            return
        assert child.stdin is not None
        with suppress(OSError), self._cleanup:
            try:
                with suppress(OSError):
                    child.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_SECONDS_TO_LEAVE)
            finally:
                child.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        search_path = [str(Path(folder).absolute()) for folder in sys.path]
        child = subprocess.Popen(
            [sys.executable, "-c", _ENTRY, *search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._cleanup.enter_context(child)
        self._cleanup.callback(end_with_this_process(child.pid, group=False))
        return child


def serve() -> None:
    """The other process: answers calls until its input ends."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the target reads or prints must stay clear of the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if os.name == "posix":  # A fork that held the pipe open would hide this process's end.
        os.register_at_fork(after_in_child=replies.close)
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    told = 0.0

    def progress(stage: str, done: float, total: float | None, /) -> None:
        nonlocal told
        if time.monotonic() - told > _SECONDS_BETWEEN_PROGRESS:
            told = time.monotonic()
            _send(("progress", (stage, done, total)), replies)

    with suppress(EOFError, KeyboardInterrupt):
        while True:
            folder, function = pickle.load(requests)
            try:
                os.chdir(folder)
                reply = "result", function(progress)
            except (Exception, SystemExit) as error:
                reply = "error", _portable(error)
            _send(reply, replies)


def _portable(error: BaseException) -> AuditError:
    """The target's own kinds of error cannot be unpickled in the caller."""
    from dpaudit.theory.errors import ParameterError

    for kind in (ResumableError, TargetError, InputError, AuditError):
        if isinstance(error, kind):
            return kind(str(error))
    if isinstance(error, ParameterError):
        return InputError(str(error))
    return AuditError("".join(traceback.format_exception(error)).rstrip())


def _send(value: Any, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(value))
    stream.flush()


def _receive(stream: IO[bytes]) -> tuple[str, Any]:
    try:
        return pickle.load(stream)  # type: ignore[no-any-return]
    except (EOFError, pickle.UnpicklingError):
        return "ended", None
