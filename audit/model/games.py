"""A membership game: canaries, the table around them, and one run for a toss of their coins."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.membership import Mask
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.model import stored
from dpaudit.audit.model.initial_weights import InitialWeights
from dpaudit.audit.model.querying import Task
from dpaudit.audit.model.trainer import Stream, Trainer

_PROBES = 200
# How NumPy, SciPy, scikit-learn and torch complain of numbers that overflowed earlier.
_OF_FLOATS = re.compile(r"\b(nan|inf)s?\b|finit|overflow|too large|converge|singular", re.I)


class Kind(StrEnum):
    """What the canaries are."""

    MISLABELLED = "real rows with a wrong label"
    SCATTERED = "extreme values from the data in new combinations"
    DISTANT = "values far beyond the range of the data"
    NEARBY = "near copies of other rows"
    STORED = "looked for in the model's own arrays"


class Rows(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]

    def take(self, which: NDArray[Any]) -> "Rows":
        return Rows(self.x[which], self.y[which])

    @staticmethod
    def joined(parts: "list[Rows | None]") -> "Rows":
        return Rows(*map(np.concatenate, zip(*filter(None, parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Base:
    """The rows of a game's table that no coin decides.

    Attributes:
        rows: The real rows that they are made from.
        stand_ins: Features that some of them bear in place of their own.
        choice: For each row, which stand-in it bears, or -1 for none.
    """

    rows: NDArray[np.intp]
    labels: NDArray[Any]
    stand_ins: NDArray[Any]
    choice: NDArray[np.intp]

    def table(self, real: Rows) -> Rows:
        x = real.x[self.rows]
        x[self.choice >= 0] = self.stand_ins[self.choice[self.choice >= 0]]
        return Rows(x, self.labels)

    def distinct_stand_ins(self) -> Rows:
        choices, first = np.unique(self.choice, return_index=True)
        return Rows(self.stand_ins[choices[choices >= 0]], self.labels[first[choices >= 0]])

    def resized(self, change: int, besides: object = None) -> "Base":
        """With a row of the commonest label `besides` one once more, once less, or as it is."""
        labels, first, counts = np.unique(self.labels, return_index=True, return_counts=True)
        counts[labels == besides] = 0
        copies = np.ones(len(self.rows), dtype=np.intp)
        copies[first[counts.argmax()]] += change
        order = np.repeat(np.arange(len(self.rows)), copies)
        return Base(self.rows[order], self.labels[order], self.stand_ins, self.choice[order])


@dataclass(frozen=True, eq=False)
class Game:
    """Each canary's coin puts its row of `heads` in the table, or else its row of `tails`.

    Without `tails`, the coin includes or omits it. Real rows make room, so that the table keeps the
    size for which ε was computed: exactly under replace, and on average under add-remove.

    Attributes:
        weights_seed: If set, every run's network starts from the weights that this seed gives.
        tries_label: Whether it is a further try with another label, where one canary left no mark.
        stored_in: The class and attribute in which the canaries are looked for, if they are.
    """

    number: int
    kind: Kind
    task: Task
    base: Base
    heads: Rows
    tails: Rows | None
    weights_seed: int | None = None
    tries_label: bool = False
    stored_in: str | None = None

    def __len__(self) -> int:
        return len(self.heads.y)

    def __str__(self) -> str:
        if self.kind is Kind.STORED:
            return f"1 canary of {len(self):,} candidates ({self.kind})"
        return f"{len(self):,} {'canary' if len(self) == 1 else 'canaries'} ({self.kind})"

    @property
    def planted(self) -> int:
        """How many canaries a run may hold. Those that are looked for are candidates for one."""
        return 1 if self.kind is Kind.STORED else len(self)

    @property
    def fixes_weights(self) -> bool:
        return self.weights_seed is not None

    @property
    def may_overflow(self) -> bool:
        """Whether its table holds values so large that a failure says nothing of privacy."""
        return self.kind is Kind.DISTANT or self.fixes_weights

    @property
    def watches_deviation(self) -> bool:
        """Whether its runs are alike enough to hold each against those that came up tails."""
        return self.fixes_weights and len(self) == 1

    def table(self, real: Rows, coins: Mask, rng: np.random.Generator) -> Rows:
        """The training set, shuffled, so that no position gives a coin away."""
        tails = None if self.tails is None else self.tails.take(~coins)
        table = Rows.joined([self.base.table(real), self.heads.take(coins), tails])
        return table.take(rng.permutation(len(table.y)))


class Toss(NamedTuple):
    """One run to be made. `identity` names its random state."""

    game: Game
    coins: Mask
    identity: tuple[int, ...]


class Outcome(NamedTuple):
    """What the final model of one run shows, or why there is none."""

    margins: Floats
    """A row for heads and any for tails, higher where a canary was used. NaN for a failed run."""
    probes: Floats
    """The margins of some real rows, or of the stand-ins where the game watches for deviation."""
    error: str | None = None
    refused: bool = False
    """Whether training raised the error, and for no reason of floating point. That is an output."""


def play(trainer: Trainer, toss: Toss) -> Outcome:
    """Train once with the user's own function, and read nothing but the model that it returns."""
    game, real = toss.game, Rows(trainer.records.x, trainer.records.y)
    order, training = trainer.sequence(Stream.GAME, game.number, *toss.identity).spawn(2)
    table = game.table(real, toss.coins, np.random.default_rng(order))
    probes = real.take(game.base.rows[:_PROBES])
    # A few rows alone would not show whether the outputs are logits or probabilities.
    padding = None
    if game.watches_deviation:
        probes, padding = game.base.distinct_stand_ins(), probes
    asked = Rows.joined([game.heads, game.tails, padding, probes])
    shape = (2 if game.tails else 1, len(game))

    trained = False

    def read(model: Any) -> Outcome:
        nonlocal trained
        trained = True
        if game.kind is Kind.STORED:
            held = stored.scores_in(model, game.stored_in, asked.x)
            return Outcome(held[None, : len(game)], np.zeros(0))
        predictions = game.task.predict(model, asked.x, table.y, sharp=True)
        margins = game.task.fit(predictions, asked.y).margin
        ours, theirs = margins[: shape[0] * shape[1]], margins[-len(probes.y) :]
        if game.kind is Kind.NEARBY:
            beside = game.task.predict(model, game.base.stand_ins, table.y, sharp=True)
            ours = canaries.disagreement(predictions[: ours.size], np.tile(beside, (shape[0], 1)))
        error = "a NaN output" if np.isnan(ours).any() else None
        return Outcome(ours.reshape(shape).astype(float), theirs.astype(float), error)

    seed = game.weights_seed
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            nullcontext() if seed is None else InitialWeights(seed).fixed(),
        ):
            return trainer.run(*table, training, read)
    except (Exception, SystemExit) as error:
        nothing = np.full(shape, np.nan), np.full(len(probes.y), np.nan)
        return Outcome(*nothing, type(error).__name__, not trained and not _is_of_floats(error))


def _is_of_floats(error: BaseException) -> bool:
    numeric = isinstance(error, ArithmeticError | np.linalg.LinAlgError)
    return numeric or bool(_OF_FLOATS.search(str(error)))
