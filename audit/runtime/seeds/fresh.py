"""Calls a function in a fresh interpreter that has just imported the target's modules."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.seeding import fingerprint, generators

SECONDS_APART = 1.0
"""Between two fresh runs, so that a seed read from the clock in whole seconds has changed."""
# Enough to import a large library and train a few small models.
_SECONDS = 300

UNTOUCHED: set[bytes] = set()
"""In the fresh interpreter: the states of the global generators before the import."""


def request_for(parcel: Packed, function: Callable[[], Any]) -> bytes:
    """What `ask` sends. Equal requests may share an answer."""
    return pickle.dumps((parcel, cloudpickle.dumps(function), sys.path))


def ask(request: bytes) -> Any:
    """The function's result, or None where the import or the call fails."""
    with suppress(subprocess.SubprocessError, pickle.UnpicklingError, EOFError):
        done = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _answer; _answer()"],
            input=request,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
        return pickle.loads(done.stdout)
    return None


def _answer() -> None:
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    parcel, function, sys.path[:] = pickle.load(sys.stdin.buffer)
    UNTOUCHED.update(fingerprint(generator) for _, generator in generators(None))
    parcel.open()
    pickle.dump(pickle.loads(function)(), reply)
    reply.close()
    os._exit(0)  # The user's exit handlers and threads have no business here.
