"""The game that verdicts rest on: a fair coin sets one row, and a fresh opening must hide it."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import Flags, Floats, Rows, Wording
from dpaudit.audit.queries.conversation import Persistence, Service, Transcripts, converse
from dpaudit.audit.queries.session import Session
from dpaudit.audit.queries.survey import Survey, effect

_QUERIES_PER_TASK = 40_000
# An opening takes about as long as this many queries.
OPENING_COST = 8


@dataclass(frozen=True)
class Plan:
    """`length` queries about `row`, which holds `low` or `high`. All other rows are known."""

    row: int
    low: float
    high: float
    seed: int
    wording: Wording = Wording.REPEAT
    size: int = 1
    length: int = 1
    planted: int | None = None
    """If set, so many other rows of the query hold `high`, and all the rest `low`."""

    def __str__(self) -> str:
        rows = "row" if self.size == 1 else f"{self.size:,} rows"
        if self.length == 1:
            beside = f", {self.planted} of the others high" if self.planted is not None else ""
            return f"one query of {'one ' * (self.size == 1)}{rows}{beside}"
        return f"{self.length:,} queries of {'one ' * (self.size == 1)}{rows}, {self.wording}"

    def queries(self, rows: int) -> list[Rows]:
        return _queries(replace(self, low=0, high=0, planted=None), rows)

    def column(self, background: Floats, high: bool) -> Floats:
        """The values that the service is opened on."""
        values = background.copy()
        if self.planted is not None:
            values[:] = self.low
            values[self.queries(len(values))[0][: self.planted]] = self.high
        values[self.row] = self.high if high else self.low
        return values


@lru_cache(maxsize=4)
def _queries(plan: Plan, rows: int) -> list[Rows]:
    rng = np.random.default_rng(plan.seed)
    return averaging.queries(plan.wording, plan.row, rows, plan.size, plan.length, rng)


@dataclass(frozen=True, eq=False)
class Trials:
    """The readings of some openings, and whether the row was high in each."""

    readings: Floats
    truth: Flags

    def __add__(self, other: "Trials") -> "Trials":
        readings = np.concatenate([self.readings, other.readings])
        return Trials(readings, np.append(self.truth, other.truth))

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def both_sides(self) -> bool:
        return bool(self.truth.any() and not self.truth.all())


@dataclass(frozen=True)
class _Batch:
    plan: Plan
    coins: tuple[bool, ...]
    persistence: Persistence
    seed: np.random.SeedSequence


def _play(service: Service, batch: _Batch) -> Transcripts:
    sides = [batch.plan.column(service.values, high) for high in (False, True)]
    asked = batch.plan.queries(len(service.values))
    openings = ((sides[coin], asked) for coin in batch.coins)
    transcripts = converse(service, openings, batch.persistence, batch.seed)
    # One array travels back faster than thousands.
    transcripts.answers = np.reshape(transcripts.answers, (-1, len(asked)))  # type: ignore[assignment]
    return transcripts


@dataclass
class Game:
    """Plays plans, and keeps every trial for later searches."""

    session: Session
    survey: Survey
    history: dict[Plan, Trials] = field(default_factory=dict)
    unanswered: set[float] = field(default_factory=set)
    """Values at which the service refuses, if every row holds them."""
    _effects: dict[float, float] = field(default_factory=dict)

    def effect(self, level: float) -> float:
        """What a row that holds `level` adds to a sum."""
        if level not in self._effects:
            if (measured := effect(self.session, self.survey, level)) is None:
                self.unanswered.add(level)
            self._effects[level] = level if measured is None else measured
        return self._effects[level]

    def gap(self, plan: Plan) -> float:
        """How far the row moves an answer."""
        return (self.effect(plan.high) - self.effect(plan.low)) or plan.high - plan.low

    def play(self, plan: Plan, wanted: int, part: float) -> Trials:
        """Fresh trials: as many as wanted, or as `part` of the remaining runs allows."""
        session, expected, gap = self.session, self._expected(plan), self.gap(plan)
        count = session.affordable_openings(wanted, part)
        coins = session.rng.random(count) < 0.5
        tasks = math.ceil(count * (plan.length + OPENING_COST) / _QUERIES_PER_TASK)
        batches = [
            _Batch(plan, tuple(some.tolist()), session.persistence, session.next_seed())
            for some in (np.array_split(coins, min(tasks, count)) if count else ())
        ]
        answers, truth = [np.empty((0, plan.length))], [np.empty(0, dtype=bool)]
        for batch, transcripts in zip(batches, session.pool.map(_play, batches), strict=True):
            session.record(transcripts, len(batch.coins))
            answers.append(np.asarray(transcripts.answers))
            truth.append(np.array(batch.coins[: len(answers[-1])], dtype=bool))
            session.progress(f"Trying {plan}", len(truth) - 1, len(batches))
        readings = (np.concatenate(answers) - expected) / gap
        if plan.wording.paired:
            readings = readings[:, 0:-1:2] - readings[:, 1::2]
        trials = Trials(readings, np.concatenate(truth))
        self.history[plan] = self.history[plan] + trials if plan in self.history else trials
        return trials

    def _expected(self, plan: Plan) -> Floats:
        """Each answer without noise, where the row is low."""
        values = plan.column(self.session.service.values, high=False)
        levels, codes = np.unique(values, return_inverse=True)
        effects = np.array([self.effect(level) for level in levels.tolist()])[codes]
        asked = plan.queries(len(values))
        starts = np.cumsum([0, *map(len, asked[:-1])])
        return np.add.reduceat(effects[np.concatenate(asked)], starts)
