"""Keeps a target from ending its caller's process with a status that reads as success.

A command runs its audit in a child process. A call from Python cannot: a fresh interpreter would
lack the caller's state, such as its mocks, and a fork hangs once OpenMP, CUDA or JAX has started.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.core.sources import is_users

_real_exit = os._exit
_attempts: dict[int, list[TargetError]] = {}
"""By the id of the guarded process. Its forks, as of multiprocessing, must still be able to end."""


@contextmanager
def exits_refused() -> Iterator[None]:
    """Meanwhile `os._exit` and `sys.exit` are a `TargetError`, and `exit` in C gives status 2."""
    if os.getpid() in _attempts:
        yield
        return
    attempts = _attempts[os.getpid()] = []
    _rebind(_real_exit, _refuse)
    try:
        with _native_exit_fails():
            yield
    except SystemExit as stop:
        raise TargetError("The target called sys.exit, so there is no verdict.") from stop
    finally:
        _rebind(_refuse, _real_exit)
        _attempts.pop(os.getpid(), None)
    if attempts:  # The target caught the error, or it was raised in another thread.
        raise attempts[0]


def refuse_exits_at_shutdown() -> None:
    """After a failed test, no exit handler of the target may replace the process's status."""
    atexit.unregister(_refuse_from_now_on)
    atexit.register(_refuse_from_now_on)  # The last to be registered runs first.


def _refuse_from_now_on() -> None:
    _attempts[os.getpid()] = []
    _rebind(_real_exit, _refuse)


def _refuse(status: int) -> NoReturn:
    # A watchdog thread, as of pytest-timeout, must still be able to fail a hung process.
    is_watchdog = status % 256 and threading.current_thread() is not threading.main_thread()
    if (attempts := _attempts.get(os.getpid())) is None or is_watchdog:
        _real_exit(status)
    attempts.append(TargetError(f"The target called os._exit({status}), so there is no verdict."))
    raise attempts[-1]


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Also where the user's code has imported the function under a name of its own."""
    for module in [os, sys.modules[os.name], *filter(is_users, list(sys.modules.values()))]:
        vars(module).update({name: new for name, value in vars(module).items() if value is old})


@contextmanager
def _native_exit_fails() -> Iterator[None]:
    libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
    # The handler must be gone before the interpreter is. Only glibc can take one back, and only
    # the main thread is sure to get that far.
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or not hasattr(libc, "gnu_get_libc_version"):
        yield
        return

    def on_exit(_: int) -> None:
        if guarded == os.getpid():
            with suppress(OSError):
                os.write(2, b"error: The target called exit in C, so there is no verdict.\n")
            _real_exit(2)

    guarded: int | None = os.getpid()
    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(on_exit)
    libc["__cxa_atexit"](handler, None, handler)
    try:
        yield
    finally:
        guarded = None
        libc["__cxa_finalize"](handler)  # Runs the handler once, and forgets it.
