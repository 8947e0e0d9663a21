"""Opens the service under audit and asks it queries. One opening is one run."""

import datetime
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dpaudit.attacks.queries.averaging import Floats, Rows, Words
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.runtime.patching import Patch, Site
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import Target, failure, open_parameters

PROTOCOL = "The target is `open(values) -> ask`, and `ask(rows)` returns a sum or None."
# Squares of larger answers would overflow.
_LARGEST_ANSWER = 1e100
_WORD = re.compile(r"[\w.+-]+")
# A wait outlasts a yearly budget, and dates end with the year 9999.
_WAIT_SECONDS, _MOST_WAITS = 400 * 86_400, 5_000
# Outside the main thread no signal ends a long opening, and reading the clock costs time.
_QUERIES_PER_CHECK = 16


@dataclass(frozen=True)
class Persistence:
    """What the attacker does when refused: ask again so often, and let a year pass first."""

    retries: int = 0
    waits: bool = False


@dataclass(frozen=True)
class Answers:
    """What some openings gave."""

    numbers: Floats
    """Openings by queries, with NaN for a refusal of any kind."""
    words: list[Words]
    """Those of each opening's exceptions, and of its answers that were no number."""
    queries: int
    complaint: str | None
    """The first such output, for a message to the user."""


@dataclass(frozen=True)
class Service:
    """The target, and a column on which it must open."""

    open: Target
    values: Floats

    def check(self) -> None:
        """Open the service once, where a failure is no output but bad input."""
        try:
            ask = opener(self.open, np.random.default_rng())(self.values.copy())
        except (Exception, SystemExit) as error:
            raise TargetError(
                f"Opening the service failed with {failure(error)}\n{PROTOCOL}"
            ) from error
        if not callable(ask):
            raise TargetError(f"The target returned a {type(ask).__name__}. {PROTOCOL}")

    def ask(
        self,
        columns: Iterable[Floats],
        queries: Iterable[Rows],
        persistence: Persistence,
        seed: np.random.SeedSequence,
    ) -> Answers:
        """Open the service on each column, and ask all the queries each time."""
        open_service = opener(self.open, reseed(self.open, seed))
        asker = _Asker(persistence.retries)
        with _shifted_clocks.applied() if persistence.waits else nullcontext():
            numbers = np.array([asker.run(open_service, values, queries) for values in columns])
        numbers = numbers.clip(-_LARGEST_ANSWER, _LARGEST_ANSWER)
        return Answers(numbers, asker.words, numbers.size + asker.retried, asker.complaint)


def opener(target: Target, rng: np.random.Generator) -> Target:
    return partial(target, rng=rng) if "rng" in open_parameters(target) else target


class _Asker:
    def __init__(self, retries: int) -> None:
        self.retried = 0
        self.words: list[Words] = []
        self.complaint: str | None = None
        self._retries, self._clock = retries, current_clock()
        self._texts: set[str] = set()

    def run(self, open_service: Target, values: Floats, queries: Iterable[Rows]) -> list[float]:
        _calendar.waits, self._texts, retries = 0, set(), self._retries
        ask, answers = self._call(open_service, values), []
        for number, rows in enumerate(queries):
            if not number % _QUERIES_PER_CHECK:
                self._clock.check()
            if not isinstance(answer := self._call(ask, rows), float):
                answer = self._number(answer)
            if retries and math.isnan(answer):
                answer = self._ask_again(ask, rows)
                # A service that stays shut once is not worth the wait again.
                retries = 0 if math.isnan(answer) else retries
            answers.append(answer)
        self.words.append(
            tuple(_WORD.findall(" ".join(sorted(self._texts)))) if self._texts else ()
        )
        return answers

    def _ask_again(self, ask: Any, rows: Rows) -> float:
        for _ in range(self._retries):
            _calendar.waits = min(_calendar.waits + 1, _MOST_WAITS)
            self.retried += 1
            if not math.isnan(answer := self._number(self._call(ask, rows))):
                break
        return answer

    def _call(self, function: Any, argument: Floats | Rows) -> Any:
        try:
            return function(argument.copy())
        except (Exception, SystemExit) as error:
            self.complaint = self.complaint or f"it failed with {failure(error)}"
            self._note(error)
            return None

    def _number(self, answer: Any) -> float:
        try:
            return math.nan if answer is None else float(np.asarray(answer, np.float64).item())
        except Exception:
            self.complaint = self.complaint or f"it returned a {type(answer).__name__}"
            self._note(answer)
            return math.nan

    def _note(self, output: Any) -> None:
        self._texts.add(type(output).__name__)
        with suppress(Exception):
            self._texts.add(str(output))


class _Calendar(threading.local):
    """Lets years pass at once for one thread, to find budgets that renew themselves."""

    waits = 0

    def clocks(self) -> Iterator[Site]:
        for name in ("time", "monotonic", "perf_counter"):
            yield time, name, partial(self._shifted, _WAIT_SECONDS)
            yield time, f"{name}_ns", partial(self._shifted, _WAIT_SECONDS * 10**9)
        # `date.today` reads `time.time`, but `datetime.now` does not.
        yield datetime, "datetime", self._shifted_datetime

    def _shifted(self, wait: int, clock: Callable[[], float]) -> Callable[[], float]:
        return lambda: clock() + self.waits * wait

    def _shifted_datetime(self, real: type[datetime.datetime]) -> type:
        class AnyDatetime(type):
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, real)

        def now(tz: Any = None) -> datetime.datetime:
            return real.now(tz) + datetime.timedelta(seconds=self.waits * _WAIT_SECONDS)

        def utcnow() -> datetime.datetime:
            return now(datetime.UTC).replace(tzinfo=None)

        methods = {"now": staticmethod(now), "utcnow": staticmethod(utcnow)}
        return AnyDatetime("datetime", (real,), methods)


_calendar = _Calendar()
_shifted_clocks = Patch(_calendar.clocks)
