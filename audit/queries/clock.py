"""Time as a service sees it, and a limit on the time that it may take."""

import datetime
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import time as real_time
from typing import Any
from unittest import mock

from dpaudit.audit.core.sources import is_users

_WAIT_SECONDS = 400 * 86_400
# Dates end with the year 9999.
_MOST_WAITS = 5_000


class OutOfTime(BaseException):
    """Raised into a call that blocks. A service's own `except Exception` does not catch it."""


@contextmanager
def interrupted_at(deadline: float) -> Iterator[None]:
    """Raise `OutOfTime` at the deadline, where a timer signal is to be had and not in use."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (in_main_thread and hasattr(signal, "setitimer")) or any(
        signal.getitimer(signal.ITIMER_REAL)
    ):
        yield
        return

    def interrupt(*_: object) -> None:
        raise OutOfTime

    earlier = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, min(max(deadline - real_time(), 0.0) + 0.5, 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


class Calendar:
    """Lets a year pass at once for the calling thread, to find budgets that renew themselves."""

    def __init__(self) -> None:
        self.waits = 0
        self._thread = threading.get_ident()

    def wait(self) -> None:
        self.waits = min(self.waits + 1, _MOST_WAITS)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the clocks in `time` and `datetime`, and where the user's modules import them."""
        clocks: dict[int, Any] = {}
        for name in ("time", "monotonic", "perf_counter"):
            for suffix, unit in (("", 1), ("_ns", 10**9)):
                real = getattr(time, name + suffix)
                clocks[id(real)] = self._shifted(real, unit)
        # `date.today` reads `time.time`, but `datetime.now` does not.
        clocks[id(datetime.datetime)] = self._shifted_datetime()
        users = [
            module
            for name, module in list(sys.modules.items())
            if inspect.ismodule(module) and name != __name__ and is_users(module)
        ]
        with ExitStack() as stack:
            for module in (time, datetime, *users):
                for name, value in list(vars(module).items()):
                    if id(value) in clocks:
                        stack.enter_context(mock.patch.object(module, name, clocks[id(value)]))
            yield

    def _seconds(self) -> int:
        return self.waits * _WAIT_SECONDS if threading.get_ident() == self._thread else 0

    def _shifted(self, clock: Callable[[], float], unit: int) -> Callable[[], float]:
        return lambda: clock() + self._seconds() * unit

    def _shifted_datetime(self) -> type:
        real, seconds = datetime.datetime, self._seconds

        class Kind(type):
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, real)

        def now(zone: Any = None, tz: Any = None) -> datetime.datetime:
            return real.now(zone or tz) + datetime.timedelta(seconds=seconds())

        def utcnow() -> datetime.datetime:
            return now(datetime.UTC).replace(tzinfo=None)

        return Kind("datetime", (real,), {"now": staticmethod(now), "utcnow": staticmethod(utcnow)})
