"""The attacker's access to a service: it asks queries and plays games, within the budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from dpaudit.attacks.queries.averaging import Floats, QueryGame, RowReadings, Rows
from dpaudit.attacks.queries.reconstruction.designs import QueryDesign
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.queries.column import SecretColumn
from dpaudit.audit.queries.service import Answers, Persistence, Service
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.seeding import preserved_random_state
from dpaudit.audit.runtime.targets import Target

# About 0.2 s of a quick service, which is worth sending to a worker.
_QUERIES_PER_TASK = 40_000
# Enough openings to tell the size of the noise, roughly.
REPEATS = 8


@dataclass(frozen=True)
class _Openings:
    game: QueryGame
    coins: tuple[bool, ...]
    persistence: Persistence
    seed: np.random.SeedSequence


def _play(service: Service, task: _Openings) -> Answers:
    sides = [task.game.column(service.values, high) for high in (False, True)]
    queries = task.game.queries(len(service.values))
    return service.ask((sides[coin] for coin in task.coins), queries, task.persistence, task.seed)


class Client:
    """It keeps the readings of every game, since all of them help the next search."""

    def __init__(self, service: Service, runner: Runner[Service], budget: Budget) -> None:
        self.service, self.runner, self.budget = service, runner, budget
        self.values = service.values
        """The made-up column on which secrets are planted."""
        self.sizes: tuple[int, ...] = ()
        """The sizes of query that are answered, in order. The survey sets them."""
        self.persistence = Persistence()
        self.queries = 0
        self.complaint: str | None = None
        self.history: dict[QueryGame, RowReadings] = {}
        self._effects: dict[float, float | None] = {}
        self._seeds = np.random.SeedSequence(budget.judge.seed)
        self.rng = np.random.default_rng(self._next_seed())

    @property
    def out_of_runs(self) -> bool:
        return self.budget.capped and not self.budget.left

    def size_near(self, wanted: int) -> int:
        return min(self.sizes, key=lambda size: abs(math.log(size / wanted)))

    def part(self, wanted: int, runs: float, share: float = 0.0) -> Budget:
        """So many runs, but under a cap no more than the fraction `runs` of those left."""
        part = self.budget.part(runs, share, most=wanted)
        part.extend(wanted - part.left)
        return part

    def ask(
        self,
        values: Floats,
        queries: Sequence[Rows] | QueryDesign,
        openings: int = 1,
        stage: str = "Surveying the service",
    ) -> Floats:
        """The answers (openings by queries), in this process. Beyond the cap they are NaN."""
        numbers = np.full((openings, len(queries)), np.nan)
        if count := self.part(openings, 1).left:
            self.budget.spend(count, stage)
            with stoppable():
                answers = self.service.ask(
                    [values] * count, queries, self.persistence, self._next_seed()
                )
            self.queries += answers.queries
            self.complaint = self.complaint or answers.complaint
            numbers[:count] = answers.numbers
        return numbers

    def play(self, game: QueryGame, count: int, budget: Budget) -> RowReadings:
        """Fresh openings in a random order, half of them with the row high."""
        expected, gap = self._expected(game), self.gap(game)
        coins = (self.rng.permutation(min(count, budget.left)) + self.rng.integers(2)) % 2 == 1
        size = math.ceil(_QUERIES_PER_TASK / game.cost)
        tasks = [
            _Openings(
                game, tuple(coins[at : at + size].tolist()), self.persistence, self._next_seed()
            )
            for at in range(0, len(coins), size)
        ]
        numbers, words = [np.empty((0, game.length))], []
        for answers in self.runner.map(_play, tasks):
            budget.spend(len(answers.numbers), f"Trying {game}")
            self.queries += answers.queries
            numbers.append(answers.numbers)
            words += answers.words
        fresh = RowReadings(
            game.differenced((np.concatenate(numbers) - expected) / gap), coins, words
        )
        self.history[game] = self.history[game] + fresh if game in self.history else fresh
        return fresh

    def readings(self, game: QueryGame, fewest: int, runs: float) -> RowReadings:
        """All of a game's so far, made up to `fewest` within the fraction `runs` of a cap."""
        if (missing := fewest - len(self.history.get(game, ()))) > 0:
            self.play(game, missing, self.part(missing, runs))
        return self.history[game]

    def measured_effect(self, level: float) -> float | None:
        """What a row that holds `level` adds to a sum, after any clipping; None if it is refused.

        Every row gets that value, so that the noise is shared out among them.
        """
        if level not in self._effects:
            size = self.sizes[-1]
            answers = self.ask(np.full(len(self.values), level), [np.arange(size)], REPEATS)
            shares, self._effects[level] = answers[~np.isnan(answers)] / size, None
            if len(shares) > 1:
                unchanged = abs(shares.mean() - level) <= 5 * shares.std() / math.sqrt(len(shares))
                self._effects[level] = level if unchanged else float(shares.mean())
        return self._effects[level]

    def effect(self, level: float) -> float:
        return level if (measured := self.measured_effect(level)) is None else measured

    def gap(self, game: QueryGame) -> float:
        """How far the row moves an answer."""
        return (self.effect(game.high) - self.effect(game.low)) or game.high - game.low

    def _expected(self, game: QueryGame) -> Floats:
        """Each answer without noise, where the row is low."""
        levels, codes = np.unique(game.column(self.values, high=False), return_inverse=True)
        effects = np.array([self.effect(level) for level in levels.tolist()])[codes]
        asked = game.queries(len(codes))
        starts = np.cumsum([0, *map(len, asked[:-1])])
        return np.add.reduceat(effects[np.concatenate(asked)], starts)

    def _next_seed(self) -> np.random.SeedSequence:
        return self._seeds.spawn(1)[0]


@contextmanager
def open_client(
    target: Target,
    column: SecretColumn,
    bounds: tuple[float, float] | None,
    budget: Budget,
    workers: int | None,
    scheduler: str | None,
) -> Iterator[Client]:
    """A client of a service that has been seen to open on the user's data."""
    own, ends = Service(target, column.values), list(column.ends(bounds))
    with preserved_random_state(), stoppable():
        own.check()
        choices = (replace(own, values=column.made_up(*pair)) for pair in ends)
        service = next(filter(_answers_any, choices) if len(ends) > 1 else choices, None)
        if service is None and _answers_any(own):
            raise InputError(
                "The service answers on your data, but on none of the made-up numbers that were "
                "tried. Give the range that it takes with --bounds."
            )
    service = service or replace(own, values=column.made_up(*ends[0]))
    with open_runner(service, workers=workers, scheduler=scheduler, check=Service.check) as runner:
        yield Client(service, runner, budget)


def _answers_any(service: Service) -> bool:
    """Whether the service answers a query of one row, of half of them or of all."""
    rows = len(service.values)
    queries = [np.arange(size) for size in (rows // 2, rows, 1)]
    answers = service.ask([service.values], queries, Persistence(), np.random.SeedSequence(0))
    return not np.isnan(answers.numbers).all()
