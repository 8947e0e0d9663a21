"""Stops an audit at its time limit, or on Ctrl-C. The clock never plans one."""

import builtins
import inspect
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from numbers import Real
from types import FrameType
from typing import Any, ParamSpec

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.provenance import today
from dpaudit.audit.core.report import Report

P = ParamSpec("P")

_SECONDS_BETWEEN_CHECKS = 0.05
# What handles `Stopped`, as to end a child process, is not itself stopped for so long.
_SECONDS_TO_UNWIND = 3.0
# A call that no signal ends is given this long to return, since to end its process loses the
# evidence.
_SECONDS_UNTIL_STUCK = 10.0
# Hardly any program uses this signal, and one that comes after the audit is ignored.
_WAKE = signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGURG"]
# Bound now, since an audit may show its target another time.
_now = time.monotonic

stuck_guards: list[Callable[[float], object]] = []
"""In a process that a parent looks after: what ends it after so many seconds, or never for 0."""


class Stopped(BaseException):
    """The clock has stopped the audit. Catch it to report on the evidence so far."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended an audit or a suite. `report` is what its evidence so far supports."""

    def __init__(self, report: Any) -> None:
        super().__init__("The report so far is this exception's `report`.")
        self.report = report


@dataclass
class Clock:
    """The deadline of one audit, or of the command that runs it."""

    deadline: float = math.inf
    interrupted: bool = False
    cut_short: bool = False
    """Whether any work was left undone."""
    on_interrupt: Callable[[], object] = lambda: None
    _open_blocks: int = 0
    _pause: float = _SECONDS_BETWEEN_CHECKS
    _next_stop: float = -math.inf

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.interrupted else max(0.0, self.deadline - _now())

    def check(self) -> None:
        """Raise `Stopped` if the time is up."""
        if not self.seconds_left:
            self.cut_short = True
            raise Stopped

    def _is_due(self) -> bool:
        return bool(self._open_blocks) and not self.seconds_left and _now() >= self._next_stop

    def _stop(self, number: int, frame: FrameType | None) -> None:
        if isinstance(sys.exception(), Stopped) and _now() < self._next_stop + _SECONDS_TO_UNWIND:
            return
        if self._is_due() and not _is_cleaning_up(frame) and not _is_import_hook(frame):
            # A target that swallows the exception gets it again. One that then starts its work
            # anew must be able to finish, so the pauses grow.
            self._pause *= 2
            self._next_stop = _now() + self._pause
            self.check()


_current: ContextVar[Clock | None] = ContextVar("clock", default=None)


def current_clock() -> Clock:
    return _current.get() or Clock()


def checked_time_limit(seconds: float | None) -> float:
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise InputError(f"The time limit must be a number of seconds above 0, but is {seconds!r}.")
    return float(seconds)


@contextmanager
def running_clock(seconds: float | None, since: float | None = None) -> Iterator[Clock]:
    """A limit counted from now, or `since` a monotonic time. Inside another it can only shorten.

    Outside the main thread no signal can be handled, so a call under way runs to its end.
    """
    deadline = (_now() if since is None else since) + checked_time_limit(seconds)
    with ExitStack() as stack:
        if (clock := _current.get()) is None:
            stack.callback(_current.reset, _current.set(clock := Clock()))
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(_signals_to(clock))
        stack.callback(setattr, clock, "deadline", clock.deadline)
        clock.deadline = min(clock.deadline, deadline)
        yield clock


@contextmanager
def stoppable() -> Iterator[None]:
    """Work that `Stopped` may cut off at any line. If the time ran out, its result is void."""
    clock = current_clock()
    clock.check()
    guards = stuck_guards if not clock._open_blocks and clock.deadline < math.inf else []
    for guard in guards:
        guard(clock.seconds_left + _SECONDS_UNTIL_STUCK)
    clock._pause, clock._next_stop = _SECONDS_BETWEEN_CHECKS, -math.inf
    clock._open_blocks += 1
    try:
        yield
    except (Exception, SystemExit):
        clock.check()  # The target may have turned `Stopped` into an error of its own.
        raise
    finally:
        clock._open_blocks -= 1
        for guard in guards:
            guard(0)
    clock.check()


def timed(name: str) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """For a public audit, with the parameters `confidence`, `seed` and `time_limit`.

    Every report leaves through here, so it is dated here too, and made safe for a secret seed.
    """

    def decorate(audit: Callable[P, Report]) -> Callable[P, Report]:
        @wraps(audit)
        def within_limit(*args: P.args, **keywords: P.kwargs) -> Report:
            bound = inspect.signature(audit).bind(*args, **keywords)
            bound.apply_defaults()
            given, is_outermost = bound.arguments, _current.get() is None
            with running_clock(given["time_limit"]) as clock:
                try:
                    report = audit(*args, **keywords)
                except Stopped:
                    claim, confidence = given.get("claim"), given["confidence"]
                    report = without_evidence(name, claim, confidence or 0.95, given["seed"])
            if clock.cut_short:
                cause = "An interruption" if clock.interrupted else "The time limit"
                note = f"{cause} stopped the audit, so its seed may not repeat it."
                report = replace(report, notes=tuple(dict.fromkeys((note, *report.notes))))
            provenance = {**report.provenance, "date": today()}
            report = replace(report, audit=report.audit or name, provenance=provenance)
            if given.get("secret_seed"):  # Any quoted line could hold the seed.
                report = report.with_locations(lambda place: replace(place, code=""))
            if clock.interrupted and is_outermost:
                raise Interrupted(report)
            return report

        return within_limit

    return decorate


def without_evidence(name: str, claim: Claim | None, confidence: float, seed: int | None) -> Report:
    """The report of an audit that was stopped before it could judge anything."""
    from dpaudit.audit.core.judge import Judge

    judge = Judge(claim, confidence=confidence, seed=seed)
    judge.cannot_clear(
        "The audit was stopped, and has no evidence to show. Give it more time, and check that "
        "the target does not hang."
    )
    report = judge.report(name, runs=0, untested=())
    return replace(report, provenance={**report.provenance, "date": today()})


@contextmanager
def _signals_to(clock: Clock) -> Iterator[None]:
    """Takes over only the signals that would have raised KeyboardInterrupt."""
    owner, main, done = os.getpid(), threading.get_ident(), threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if clock.interrupted or os.getpid() != owner:  # A fork has no report to write.
            raise KeyboardInterrupt
        clock.interrupted = True
        clock.on_interrupt()

    def wake_when_due() -> None:
        while not done.wait(_SECONDS_BETWEEN_CHECKS):
            if clock._is_due():
                if sys.platform == "win32":
                    signal.raise_signal(_WAKE)
                else:
                    signal.pthread_kill(main, _WAKE)  # This also ends a wait.

    handlers = {_WAKE: clock._stop} | {
        number: interrupt
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is signal.default_int_handler
    }
    with ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        waker = threading.Thread(target=wake_when_due, daemon=True)
        waker.start()
        stack.callback(waker.join)
        stack.callback(done.set)
        yield


def _is_import_hook(frame: FrameType | None) -> bool:
    """Native code imports what is loaded already, and may abort the process if that raises."""
    hook = getattr(builtins.__import__, "__code__", None)
    return frame is not None and frame.f_code is hook


def _is_cleaning_up(frame: FrameType | None) -> bool:
    """An exception while a `with` block opens or closes would leave its patch or lock in place."""
    return any(
        one.f_code.co_name in ("__enter__", "__exit__")
        and one.f_globals.get("__name__", "").startswith(("contextlib", "threading", "dpaudit."))
        for one, _ in traceback.walk_stack(frame)
    )
