"""Calls a function in a fresh interpreter that has just imported the target's modules."""

import pickle
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import cloudpickle

from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.packing import Packed
from dpaudit.audit.runtime.processes import CrashError, Interpreter
from dpaudit.audit.runtime.seeding import fingerprint, generators

SECONDS_APART = 1.0
"""Between two fresh runs, so that a seed read from the clock in whole seconds has changed."""
# Enough to import a large library and train a few small models.
_SECONDS = 300

UNTOUCHED: set[bytes] = set()
"""In the fresh interpreter: the states of the global generators before the import."""


def request_for(packed: Packed, function: Callable[[], Any]) -> bytes:
    """What `ask` sends. Equal requests may share an answer."""
    return pickle.dumps((packed, cloudpickle.dumps(function)))


def ask(request: bytes) -> Any:
    """The function's result, or None where the import or the call fails."""
    with closing(Interpreter(quiet=True)) as interpreter, suppress(CrashError):
        interpreter.kill_after(_SECONDS)
        with stoppable():
            answer = interpreter.call(partial(_answer, request))
        interpreter.process.kill()  # The user's exit handlers and threads have no business here.
        return answer
    return None


def _answer(request: bytes) -> Any:
    packed, function = pickle.loads(request)
    UNTOUCHED.update(fingerprint(generator) for _, generator in generators(None))
    packed.open()
    return pickle.loads(function)()
