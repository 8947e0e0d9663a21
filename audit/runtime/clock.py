"""Stops an audit at its time limit, or on Ctrl-C. The clock never plans one."""

import inspect
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from numbers import Real
from typing import ParamSpec

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Report

P = ParamSpec("P")

# A target may swallow the exception, so it is raised again this often.
_SECONDS_BETWEEN_STOPS = 0.05
# Bound now, since an audit may show its target another time.
_now = time.monotonic


class Stopped(BaseException):
    """The clock has stopped the audit. Catch it to report on the evidence so far."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended an audit. `report` is what its evidence so far supports."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


@dataclass
class Clock:
    """One audit's deadline."""

    deadline: float = math.inf
    interrupted: bool = False
    cut_short: bool = False
    """Whether any work was left undone."""
    _running: int = 0
    _ringing: bool = False

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.interrupted else max(0.0, self.deadline - _now())

    def check(self) -> None:
        if not self.seconds_left:
            self.cut_short = True
            raise Stopped

    def _on_signal(self, *_: object) -> None:
        if not self._ringing:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
        self._ringing = False
        if self._running:
            self.check()

    def _ring(self, done: threading.Event, thread: int) -> None:
        while not done.wait(_SECONDS_BETWEEN_STOPS):
            if self._running and not self.seconds_left and not self._ringing:
                self._ringing = True
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(thread, signal.SIGINT)  # This also ends a wait.
                else:
                    signal.raise_signal(signal.SIGINT)


_current: ContextVar[Clock | None] = ContextVar("clock", default=None)


def current_clock() -> Clock:
    return _current.get() or Clock()


@contextmanager
def stoppable() -> Iterator[None]:
    """Work that `Stopped` may cut off at any line. If the time ran out, its result is void."""
    clock = current_clock()
    clock.check()
    clock._running += 1
    try:
        yield
    except Exception:
        clock.check()
        raise
    finally:
        clock._running -= 1
    clock.check()


def checked_time_limit(seconds: float | None) -> float:
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not seconds > 0:
        raise InputError(f"The time limit must be a number of seconds above 0, but is {seconds!r}.")
    return float(seconds)


@contextmanager
def running_clock(seconds: float | None) -> Iterator[Clock]:
    """Outside the main thread no signal can be handled, so a call under way runs to its end."""
    clock = Clock(min(current_clock().deadline, _now() + checked_time_limit(seconds)))
    token = _current.set(clock)
    try:
        if threading.current_thread() is not threading.main_thread():
            yield clock
            return
        done = threading.Event()
        ringer = threading.Thread(
            target=clock._ring, args=(done, threading.get_ident()), daemon=True
        )
        previous = signal.signal(signal.SIGINT, clock._on_signal)
        ringer.start()
        try:
            yield clock
        finally:
            done.set()
            ringer.join()
            signal.signal(signal.SIGINT, previous or signal.SIG_DFL)
    finally:
        _current.reset(token)


def timed(name: str) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """For an audit with the parameters `claim`, `confidence`, `seed` and `time_limit`."""

    def decorate(audit: Callable[P, Report]) -> Callable[P, Report]:
        @wraps(audit)
        def within_limit(*args: P.args, **keywords: P.kwargs) -> Report:
            bound = inspect.signature(audit).bind(*args, **keywords)
            bound.apply_defaults()
            given = bound.arguments
            with running_clock(given["time_limit"]) as clock:
                try:
                    report = audit(*args, **keywords)
                except Stopped:
                    judge = Judge(
                        given["claim"], confidence=given["confidence"], seed=given["seed"]
                    )
                    judge.cannot_clear("The audit was stopped before it had any evidence.")
                    report = judge.report(name, runs=0, untested=())
            if clock.cut_short:
                cause = "Ctrl-C" if clock.interrupted else "The time limit"
                note = f"{cause} stopped the audit, so its seed may not repeat it."
                report = replace(report, notes=(note, *report.notes))
            if clock.interrupted:
                raise Interrupted(report)
            return report

        return within_limit

    return decorate
