"""For noise whose source is out of sight: whether fresh processes give the same row of outputs."""

import inspect
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.audit.core.provenance import data_hash
from dpaudit.audit.runtime.packing import pack_modules
from dpaudit.audit.runtime.seeds import fresh
from dpaudit.audit.runtime.targets import Target

Rows = NDArray[np.intp]
Output = Callable[[Target, Rows, np.random.Generator], Any]
Restart = Callable[[Rows, int], list[str] | None]
"""The first so many outputs of a fresh process on a table, or None where it fails."""

_FIRST_CALLS, _CALLS = 2, 32
# Fresh noise gives the same outputs in the same order at most once in so many times.
_LEAST_ORDERS = 10**9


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
        time.sleep(fresh.SECONDS_APART * (calls == _FIRST_CALLS))
        request = fresh.request_for(packed, partial(_outputs, target, output, rows, calls))
        return fresh.ask(request)  # type: ignore[no-any-return]

    return restart


def _outputs(target: Target, output: Output, rows: Rows, calls: int) -> list[str]:
    return [data_hash(output(target, rows, np.random.default_rng())) for _ in range(calls)]
