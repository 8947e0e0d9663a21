"""Shows what fresh interpreters do: how their generators start, and which outputs they give."""

import inspect
import math
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from dpaudit.audit.core.provenance import data_hash
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.packing import Packed, pack_modules
from dpaudit.audit.runtime.processes import CrashError, Interpreter
from dpaudit.audit.runtime.seeding import fingerprint, generators
from dpaudit.audit.runtime.targets import Target

Rows = NDArray[np.intp]
Output = Callable[[Target, Rows, np.random.Generator], Any]
Restart = Callable[[Rows, int], list[str] | None]
"""The first so many outputs of a fresh process on a table, or None where it fails."""

SECONDS_APART = 1.0
"""Between two fresh runs, so that a seed read from the clock in whole seconds has changed."""
# Enough to import a large library and train a few small models.
_SECONDS = 300

UNTOUCHED: set[bytes] = set()
"""In the fresh interpreter: the states of the global generators before the import."""

_FIRST_CALLS, _CALLS = 2, 32
# Fresh noise gives the same outputs in the same order at most once in so many times.
_LEAST_ORDERS = 10**9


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


def repeats_its_noise(restart: Restart, rows: Rows, others: Iterable[Rows]) -> bool:
    """Whether the outputs vary from call to call and with the table, but not between processes."""
    if (first := restart(rows, _FIRST_CALLS)) is None or first != restart(rows, _FIRST_CALLS):
        return False
    own = restart(rows, _CALLS) or []
    orders = math.factorial(len(own)) // math.prod(map(math.factorial, Counter(own).values()))
    if orders < _LEAST_ORDERS or own != restart(rows, _CALLS):
        return False
    for changed in others:
        if (other := restart(changed, _CALLS)) not in (None, own):
            return other == restart(changed, _CALLS)
    return False


def restart_of(target: Target, output: Output) -> Restart | None:
    """None unless importing makes the target anew. A copy would bring its state along."""
    function: Any = target
    bound: list[Any] = []
    while isinstance(function, partial):
        function, bound = function.func, [*bound, *function.args, *function.keywords.values()]
    packed, names = pack_modules(target)
    if not inspect.isfunction(function) or function.__module__ not in names:
        return None
    is_global = vars(sys.modules[function.__module__]).get(function.__qualname__) is function
    if not is_global or not all(isinstance(one, int | float | str | None) for one in bound):
        return None

    def restart(rows: Rows, calls: int) -> list[str] | None:
        time.sleep(SECONDS_APART * (calls == _FIRST_CALLS))
        request = request_for(packed, partial(_outputs, target, output, rows, calls))
        return ask(request)  # type: ignore[no-any-return]

    return restart


def _outputs(target: Target, output: Output, rows: Rows, calls: int) -> list[str]:
    return [data_hash(output(target, rows, np.random.default_rng())) for _ in range(calls)]
