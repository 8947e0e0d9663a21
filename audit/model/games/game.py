"""What a membership game is, its two designs, and one run of it."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models.coins import CoinAttack, MarginAttack, thresholds
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.audit.core.evidence import Counts, Design, PooledScores, Scores
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.model.task import LearningTask
from dpaudit.audit.model.trainer import Stream, Trainer

REFUSALS = ("training ends in an error", "training ends without an error")
# So many real rows show a canary that upsets the whole model.
_REAL_ROWS_ASKED = 200
# How NumPy, SciPy, scikit-learn and torch complain of numbers that overflowed earlier.
_OF_FLOATS = re.compile(r"\b(nan|inf)s?\b|finit|overflow|too large|converge|singular", re.I)


class CanaryKind(NamedTuple):
    """What a game's canaries are: by name in JSON, and in words."""

    name: str
    words: str
    is_extreme: bool = False


class Examples(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]

    def take(self, which: NDArray[Any]) -> "Examples":
        return Examples(self.x[which], self.y[which])

    @staticmethod
    def joined(*parts: "Examples | None") -> "Examples":
        return Examples(*map(np.concatenate, zip(*filter(None, parts), strict=True)))


@dataclass(frozen=True, eq=False)
class BaseTable:
    """The rows of a game's table that no coin decides, in a form that is small to send.

    Attributes:
        rows: The real rows that they are made from.
        stand_ins: Features that some of them bear in place of their own.
        choice: For each row, which stand-in it bears, or -1 for none.
    """

    rows: NDArray[np.intp]
    labels: NDArray[Any]
    stand_ins: NDArray[Any]
    choice: NDArray[np.intp]

    def examples(self, real_x: NDArray[Any]) -> Examples:
        x = real_x[self.rows]
        x[self.choice >= 0] = self.stand_ins[self.choice[self.choice >= 0]]
        return Examples(x, self.labels)


@dataclass(frozen=True, eq=False)
class CanaryGame(ABC):
    """Each canary's coin puts its row of `heads` in the table, or else its row of `tails`.

    Without `tails`, the coin includes or omits it. Real rows make room, so that the table keeps the
    size for which ε was computed: exactly under replace, and on average under add-remove.

    Attributes:
        search_runs: The fewest from which its attacks learn anything.
        weights: Those from which every run starts. The game then tests a premise of the claim.
    """

    kind: CanaryKind
    task: LearningTask
    base: BaseTable
    heads: Examples
    tails: Examples | None
    search_runs: int = 4
    weights: InitialWeights | None = field(default=None, kw_only=True)

    design: ClassVar[Design]
    is_tight: ClassVar[bool] = False
    """Whether it comes so near to a true claim that more runs would show a small fault."""

    def __len__(self) -> int:
        return len(self.heads.y)

    def __str__(self) -> str:
        return f"{len(self):,} {'canary' if len(self) == 1 else 'canaries'} ({self.kind.words})"

    @property
    def fixes_weights(self) -> bool:
        return self.weights is not None

    @property
    def may_overflow(self) -> bool:
        """Whether its table holds values so large that a failure says nothing of privacy."""
        return self.kind.is_extreme or self.fixes_weights

    @property
    def watches_errors(self) -> bool:
        """Whether an error that its coin causes in training is an output like any other."""
        return False

    @abstractmethod
    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        """The numbers that its attacks need of a model, which trained on the labels `seen`."""

    @abstractmethod
    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        """What stands in their place for a run that gave no model."""

    @abstractmethod
    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        """Fitted to the search runs. The one with the most merit is judged."""

    def coins(self, rng: np.random.Generator, runs: int) -> Mask:
        """For runs that are judged."""
        return rng.random((runs, len(self))) < 0.5

    def paired_coins(self, rng: np.random.Generator, runs: int) -> Mask:
        """For the search: every second run has the coins of the last, turned over."""
        coins = rng.random((runs, len(self))) < 0.5
        coins[1::2] = ~coins[::2]
        return coins

    @abstractmethod
    def evidence(self, scores: Floats, coins: Mask) -> Counts | Scores | None:
        """What an attack's scores on fresh runs show, if anything."""

    def conditions(self) -> AbstractContextManager[object]:
        """What holds while the model trains."""
        return nullcontext() if self.weights is None else self.weights.fixed()

    def table(self, real_x: NDArray[Any], coins: Mask) -> Examples:
        tails = self.tails and self.tails.take(~coins)
        return Examples.joined(self.base.examples(real_x), self.heads.take(coins), tails)

    def for_search(self, run: int, coins: Mask) -> Self:
        """The game that this search run plays in its place."""
        return self

    def resized(self, change: int, besides: object = None) -> Self:
        """With a row of the commonest label `besides` one once more, once less, or as it is."""
        base = self.base
        labels, first, counts = np.unique(base.labels, return_index=True, return_counts=True)
        counts[labels == besides] = 0
        copies = np.ones(len(base.rows), dtype=np.intp)
        copies[first[counts.argmax()]] += change
        kept = np.repeat(np.arange(len(base.rows)), copies)
        base = BaseTable(base.rows[kept], base.labels[kept], base.stand_ins, base.choice[kept])
        return replace(self, base=base)

    def answers(
        self, trainer: Trainer, model: Any, seen: NDArray[Any], asked: Examples
    ) -> tuple[Floats, NDArray[Any]]:
        """The predictions and labels of the rows `asked`, and then of some real rows.

        A few rows alone would not show whether the outputs are logits or probabilities.
        """
        real = Examples(trainer.records.x, trainer.records.y)
        both = Examples.joined(asked, real.take(self.base.rows[:_REAL_ROWS_ASKED]))
        return self.task.predict(model, both.x, seen, sharp=True), both.y

    def margins(
        self, trainer: Trainer, model: Any, seen: NDArray[Any], asked: Examples
    ) -> list[Floats]:
        """Those of the rows `asked`, and those of the real rows."""
        fit = self.task.fit(*self.answers(trainer, model, seen, asked))
        return np.split(fit.margin.astype(float), [len(asked.y)])


class ManyCanaries(CanaryGame):
    """Every canary of every run has its own fair coin.

    Those of one run are not independent trials, and neither of the judge's bounds takes them so.
    """

    design = Design.ONE_RUN

    @property
    def both_sides(self) -> Examples:
        return Examples.joined(self.heads, self.tails)

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        return self.margins(trainer, model, seen, self.both_sides)[0]

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.full(len(self.both_sides.y), np.nan)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        return [MarginAttack(outputs, coins, labels=self.both_sides.y.reshape(-1, len(self)))]

    def evidence(self, scores: Floats, coins: Mask) -> Scores | None:
        if coins.all() or not coins.any():
            return None
        if len(coins) > 1:
            return PooledScores(scores, coins)
        return Scores(scores[coins], scores[~coins], Design.ONE_RUN)


class OneCanary(CanaryGame):
    """Independent trials, half of them on each side. The user's own attacks compete here."""

    design = Design.INDEPENDENT
    _WATCHED = (
        "the canary's margin",
        "the size of the canary's margin",
        "the mean margin of real rows",
        "the size of real rows' margins",
        "the spread of real rows' margins",
    )

    @property
    def watches_errors(self) -> bool:
        return not self.fixes_weights

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        asked = Examples.joined(self.heads, self.tails)
        own, real = map(tamed, self.margins(trainer, model, seen, asked))
        sizes = np.log(np.array([abs(own[0]), np.abs(real).mean(), np.abs(real).std()]) + 1e-12)
        watched = own[0] - own[1:].sum(), sizes[0], real.mean(), *sizes[1:]
        return np.concatenate([tamed(trainer.scores(model)), watched, [False]])

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.append(np.full(len(trainer.attacks) + len(self._WATCHED), np.nan), refused)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        return [*thresholds(outputs, coins, [*trainer.attack_names, *self._WATCHED, REFUSALS])]

    def coins(self, rng: np.random.Generator, runs: int) -> Mask:
        return self.paired_coins(rng, runs)

    def for_search(self, run: int, coins: Mask) -> Self:
        """From known weights, both runs of a pair get one size: that of tails, and next of heads.

        DP-SGD takes the size to be public, and such a network shows it. So the search must learn to
        disregard it, and never be drawn to a game by it.
        """
        if self.tails or not self.fixes_weights:
            return self
        return self.resized(run // 2 % 2 - int(coins[0]))

    def evidence(self, scores: Floats, coins: Mask) -> Counts:
        return Counts.of_guesses(scores > 0, coins)


class RunOutput(NamedTuple):
    """What the final model of one run shows, or why there is none."""

    values: Floats
    error: str | None = None
    refused: bool = False
    """Whether training raised the error, and for no reason of floating point."""


def play(trainer: Trainer, job: tuple[CanaryGame, Mask, tuple[int, ...]]) -> RunOutput:
    """Train once on a toss of the coins, and read nothing but the model that is returned."""
    game, coins, identity = job
    order, training = trainer.sequence(Stream.GAME, *identity).spawn(2)
    table = game.table(trainer.records.x, coins)
    # Shuffled, so that no position gives a coin away.
    table = table.take(np.random.default_rng(order).permutation(len(table.y)))
    trained = False
    try:
        with warnings.catch_warnings(action="ignore"), game.conditions():
            model, trained = trainer.train_on(*table, training), True
            values = game.read(trainer, model, table.y)
    except (Exception, SystemExit) as error:
        refused = not trained and not is_of_floats(error)
        return RunOutput(game.unread(trainer, refused), type(error).__name__, refused)
    return RunOutput(values, "a NaN output" if np.isnan(values).any() else None)


def tamed(values: Floats) -> Floats:
    """On a scale without heavy tails."""
    return np.asarray(np.arcsinh(np.clip(values, -1e12, 1e12)))


def is_of_floats(error: BaseException) -> bool:
    numeric = isinstance(error, ArithmeticError | np.linalg.LinAlgError)
    return numeric or bool(_OF_FLOATS.search(str(error)))
