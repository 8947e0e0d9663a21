"""Opens the service under audit and asks it queries. One opening is one trial."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from time import time as real_time
from typing import Any

import numpy as np

from dpaudit.attacks.queries.averaging import Floats, Rows
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.queries.clock import Calendar, OutOfTime, interrupted_at
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import Target, failure, open_parameters

# Squares of larger answers would overflow.
_LARGEST_ANSWER = 1e100
_WORD = re.compile(r"[\w.+-]+")
PROTOCOL = "The target is `open(values) -> ask`, and `ask(rows)` returns a sum or None."


@dataclass(frozen=True)
class Persistence:
    """What the attacker does when refused: ask again so often, and let a year pass first."""

    retries: int = 0
    waits: bool = False


@dataclass(frozen=True)
class Service:
    """What travels to a worker."""

    open: Target
    values: Floats
    """The column on which the audit plants its secrets."""
    deadline: float

    def rehearse(self) -> None:
        """Open the service once, where a failure is no output but bad input."""
        try:
            with interrupted_at(self.deadline):
                ask = self.opener(np.random.default_rng())(self.values.copy())
        except OutOfTime:
            raise TargetError(
                "Opening the service took all the time. Raise --time-limit."
            ) from None
        except (Exception, SystemExit) as error:
            raise TargetError(
                f"Opening the service failed with {failure(error)}\n{PROTOCOL}"
            ) from error
        if not callable(ask):
            raise TargetError(f"The target returned a {type(ask).__name__}. {PROTOCOL}")

    def answers(self) -> bool:
        """Whether the service answers a query of one row, of half of them or of all."""
        rows = len(self.values)
        openings = [(self.values, [np.arange(size)]) for size in (1, rows // 2, rows)]
        transcripts = converse(self, openings, Persistence(), np.random.SeedSequence(0))
        return not np.isnan(transcripts.answers).all()

    def opener(self, rng: np.random.Generator) -> Callable[[Floats], Any]:
        return partial(self.open, rng=rng) if "rng" in open_parameters(self.open) else self.open


@dataclass
class Cost:
    """What the service was asked."""

    openings: int = 0
    queries: int = 0

    def add(self, other: "Cost") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Transcripts:
    """The answers of each finished opening, with NaN for a refusal of any kind."""

    answers: list[Floats] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    complaint: str | None = None
    """The first exception, or the first answer that was no number."""
    words: list[set[str]] = field(default_factory=list)
    """For a caller who listens, the words of all such outputs in each finished opening."""


def converse(
    service: Service,
    openings: Iterable[tuple[Floats, Iterable[Rows]]],
    persistence: Persistence,
    seed: np.random.SeedSequence,
    listens: bool = False,
) -> Transcripts:
    """Open the service on each column and ask its queries, until they or the time run out."""
    opener = service.opener(reseed(service.open, seed))
    caller = _Caller(service.deadline, persistence, listens)
    with suppress(OutOfTime), interrupted_at(service.deadline), caller.clocks():
        for values, queries in openings:
            caller.run(opener, values, queries)
    return caller.transcripts


class _Caller:
    def __init__(self, deadline: float, persistence: Persistence, listens: bool) -> None:
        self.transcripts = Transcripts()
        self._deadline = deadline
        self._persistence = persistence
        self._calendar = Calendar()
        self._listens = listens
        self._heard: set[str] = set()

    @contextmanager
    def clocks(self) -> Iterator[None]:
        with self._calendar.installed() if self._persistence.waits else nullcontext():
            yield

    def run(self, opener: Callable[[Floats], Any], values: Floats, queries: Iterable[Rows]) -> None:
        cost = self.transcripts.cost
        self._calendar.waits = 0
        ask = self._call(opener, values)
        cost.openings += 1
        answers, retries = [], self._persistence.retries
        for rows in queries:
            answer = self._call(ask, rows)
            if answer is None and retries:
                answer = self._insist(ask, rows)
                # A service that stays shut once is not worth the wait again.
                retries = retries if answer is not None else 0
            answers.append(answer)
        cost.queries += len(answers)
        self.transcripts.answers.append(self._numbers(answers))
        if self._listens:
            self.transcripts.words.append(self._heard)
            self._heard = set()

    def _hear(self, output: Any) -> None:
        if self._listens:
            with suppress(Exception):
                self._heard.update(_WORD.findall(f"{type(output).__name__} {output}"))

    def _insist(self, ask: Any, rows: Rows) -> Any:
        for _ in range(self._persistence.retries):
            self._calendar.wait()
            self.transcripts.cost.queries += 1
            if (answer := self._call(ask, rows)) is not None:
                return answer
        return None

    def _call(self, function: Any, argument: Floats | Rows) -> Any:
        if real_time() > self._deadline:
            raise OutOfTime
        try:
            return function(argument.copy())
        except (Exception, SystemExit) as error:
            self._hear(error)
            if self.transcripts.complaint is None:
                self.transcripts.complaint = f"it failed with {failure(error)}"
            return None

    def _numbers(self, answers: list[Any]) -> Floats:
        try:
            numbers = np.array(answers, dtype=np.float64).reshape(len(answers))
        except Exception:
            numbers = np.array([self._number(answer) for answer in answers])
        return np.minimum(np.maximum(numbers, -_LARGEST_ANSWER), _LARGEST_ANSWER)

    def _number(self, answer: Any) -> float:
        try:
            return float(np.asarray(answer, dtype=np.float64).item())
        except Exception:
            self._hear(answer)
            if self.transcripts.complaint is None:
                self.transcripts.complaint = f"it returned a {type(answer).__name__}"
            return np.nan
