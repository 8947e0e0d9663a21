"""Membership games: canaries, the table around them, and one run for a toss of their coins."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks import canaries
from dpaudit.attacks.membership import Mask
from dpaudit.attacks.signals import Floats
from dpaudit.audit.model.querying import Task
from dpaudit.audit.model.trainer import Stream, Trainer

Bounds = tuple[float, float] | None

_MOST_CANARIES = 2000
_FEW = 8
# Rows of each class that canaries never displace, so that no coin decides the set of classes.
_ANCHORS = 5
_PROBES = 200
# One canary must outweigh the whole table in any statistic that is not clipped.
_REACH_OF_MANY, _REACH_OF_ONE = 4.0, 300.0


class Kind(StrEnum):
    """What the canaries are."""

    MISLABELLED = "real rows with a wrong label"
    SCATTERED = "extreme values from the data in new combinations"
    DISTANT = "values far beyond the range of the data"


class Rows(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]

    def take(self, which: NDArray[Any]) -> "Rows":
        return Rows(self.x[which], self.y[which])

    @staticmethod
    def joined(parts: "list[Rows | None]") -> "Rows":
        return Rows(*map(np.concatenate, zip(*filter(None, parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Game:
    """Each canary's coin puts its row of `heads` in the table, or else its row of `tails`.

    Without `tails`, the coin includes or omits it. Real rows make room, so that the table keeps the
    size for which ε was computed: exactly under replace, and on average under add-remove.

    Attributes:
        base: The real rows of the table.
        features_from: For each of those, the row whose features it has.
    """

    number: int
    kind: Kind
    task: Task
    base: NDArray[np.intp]
    features_from: NDArray[np.intp]
    heads: Rows
    tails: Rows | None

    def __len__(self) -> int:
        return len(self.heads.y)

    def __str__(self) -> str:
        return f"{len(self):,} {'canary' if len(self) == 1 else 'canaries'} ({self.kind})"

    def table(self, real: Rows, coins: Mask, rng: np.random.Generator) -> Rows:
        """The training set, shuffled, so that no position gives a coin away."""
        base = Rows(real.x[self.features_from], real.y[self.base])
        tails = None if self.tails is None else self.tails.take(~coins)
        table = Rows.joined([base, self.heads.take(coins), tails])
        return table.take(rng.permutation(len(table.y)))


class Toss(NamedTuple):
    """One run to be made. `identity` names its random state."""

    game: Game
    coins: Mask
    identity: tuple[int, ...]


class Outcome(NamedTuple):
    """What the final model of one run shows, or why there is none."""

    margins: Floats
    """Per canary, higher for heads. NaN where the run failed."""
    probes: Floats
    """The margins of some real rows."""
    error: str | None = None


def play(trainer: Trainer, toss: Toss) -> Outcome:
    """Train once with the user's own function, and read nothing but the model that it returns."""
    game, real = toss.game, Rows(trainer.records.x, trainer.records.y)
    order, training = trainer.sequence(Stream.GAME, game.number, *toss.identity).spawn(2)
    table = game.table(real, toss.coins, np.random.default_rng(order))
    probes = real.take(game.base[:_PROBES])
    # One row alone would not show whether the outputs are logits or probabilities.
    asked = Rows.joined([game.heads, game.tails, probes])

    def read(model: Any) -> Outcome:
        predictions = game.task.predict(model, asked.x, table.y, sharp=True)
        ours, theirs = np.split(game.task.fit(predictions, asked.y).margin, [-len(probes.y)])
        error = "a NaN output" if np.isnan(ours).any() else None
        return Outcome(ours.reshape(-1, len(game)).astype(float), theirs.astype(float), error)

    try:
        with warnings.catch_warnings(action="ignore"):
            return trainer.run(*table, training, read)[0]
    except (Exception, SystemExit) as error:
        shape = (2 if game.tails else 1, len(game))
        missing = np.full(shape, np.nan), np.full(len(probes.y), np.nan)
        return Outcome(*missing, type(error).__name__)


def design_games(trainer: Trainer, task: Task, *, replace_one: bool, bounds: Bounds) -> list[Game]:
    """The games worth a try, likeliest first.

    A wrong label leaves the deepest mark, so one more run on the real table tells what the model
    would answer for each canary.
    """
    drafts = list(_drafts(trainer, task, replace_one, bounds))
    real = Rows(trainer.records.x, trainer.records.y)

    def label(model: Any) -> list[Game]:
        return [_labelled(game, model, real, bounds, trainer) for game in drafts]

    with warnings.catch_warnings(action="ignore"):
        return trainer.run(*real, trainer.sequence(Stream.CANARIES), label)[0]


def _drafts(trainer: Trainer, task: Task, replace_one: bool, bounds: Bounds) -> Iterator[Game]:
    """Games whose canaries still bear the labels of the rows that they displace."""
    x, y = trainer.records.x, trainer.records.y
    spare = _spare_rows(y, task, trainer.rng(Stream.CANARIES))
    many = min(len(y) // 2, len(spare), _MOST_CANARIES)
    plans = [
        (Kind.MISLABELLED, many),
        (Kind.DISTANT, many),
        (Kind.DISTANT, 1),
        (Kind.SCATTERED, many),
        (Kind.DISTANT, many // _FEW),
        (Kind.SCATTERED, 1),
    ]
    for number, (kind, count) in enumerate(dict.fromkeys(plans)):
        # Integers are codes or pixels, with no room beyond their range.
        if not 0 < count <= len(spare) or (kind is Kind.DISTANT and x.dtype.kind != "f"):
            continue
        rng, rows = trainer.rng(Stream.CANARIES, number), spare[:count]
        heads = Rows(_features(kind, x, rows, bounds, rng), y[rows])
        tails = heads if replace_one else None
        if replace_one and kind is Kind.DISTANT:
            tails = Rows(x[rows] if count == 1 else _features(kind, x, rows, bounds, rng), y[rows])
        displaced = count if replace_one else math.ceil(count / 2)
        if kind is Kind.MISLABELLED and not replace_one:
            # A twin with the right label would undo the canary, so other real rows stand in twice.
            others = np.setdiff1d(np.arange(len(y)), rows)
            base = np.append(others, rng.choice(others, count - displaced, replace=False))
        else:
            base = np.setdiff1d(np.arange(len(y)), rows[:displaced])
        features_from = base = rng.permutation(base)
        if kind is not Kind.MISLABELLED and count > 1:
            # Where most rows share their features, sampling them adds no noise of its own.
            features_from = np.where(np.isin(base, spare), base[0], base)
        yield Game(number, kind, task, base, features_from, heads, tails)


def _spare_rows(y: NDArray[Any], task: Task, rng: np.random.Generator) -> NDArray[np.intp]:
    """The rows that may make room, in random order."""
    order = rng.permutation(len(y))
    if task.classes is None:
        return order[_ANCHORS:]
    anchors = [order[y[order] == label][: min(_ANCHORS, len(y) // 8)] for label in task.classes]
    return order[~np.isin(order, np.concatenate(anchors))]


def _features(
    kind: Kind, x: NDArray[Any], rows: NDArray[np.intp], bounds: Bounds, rng: np.random.Generator
) -> NDArray[Any]:
    if kind is Kind.MISLABELLED:
        return x[rows]
    if kind is Kind.SCATTERED:
        return canaries.scattered(x, len(rows), rng)
    far = canaries.distant(x, len(rows), _REACH_OF_ONE if len(rows) == 1 else _REACH_OF_MANY, rng)
    return far if bounds is None else np.clip(far, *bounds).astype(x.dtype)


def _labelled(game: Game, model: Any, real: Rows, bounds: Bounds, trainer: Trainer) -> Game:
    rng = trainer.rng(Stream.CANARIES, game.number, 1)
    beyond = game.kind is Kind.DISTANT and bounds is None and real.y.dtype.kind == "f"

    def surprising(rows: Rows) -> Rows:
        expected = _expected(game.task, model, rows, real.y)
        return Rows(rows.x, _unlike(expected, game.task, real.y, beyond, rng))

    heads, tails = surprising(game.heads), game.tails
    if tails and game.kind is not Kind.DISTANT:
        tails = Rows(heads.x, _unlike(heads.y, game.task, real.y, False, rng))
    elif tails and len(game) > 1:
        tails = surprising(tails)
    return replace(game, heads=heads, tails=tails)


def _expected(task: Task, model: Any, rows: Rows, seen: NDArray[Any]) -> NDArray[Any]:
    """The model's answers, or the rows' own labels where it has none."""
    try:
        predictions = task.predict(model, rows.x, seen, sharp=True)
    except Exception:  # The game's own runs will fail too, and say so.
        return rows.y
    if task.classes is None:
        return np.where(np.isfinite(predictions[:, 0]), predictions[:, 0], rows.y)
    return np.asarray(task.classes[predictions[:, :-1].argmax(axis=1)])


def _unlike(
    labels: NDArray[Any], task: Task, seen: NDArray[Any], beyond: bool, rng: np.random.Generator
) -> NDArray[Any]:
    """Another of the table's classes, or the further end of its labels' range."""
    if task.classes is not None:
        places = np.searchsorted(task.classes, labels)
        return np.asarray(task.classes[canaries.other_class(places, len(task.classes), rng)])
    low, high = seen.min(), seen.max()
    overshoot = _REACH_OF_MANY * (high - low) * beyond
    ends = np.where(labels > (low + high) / 2, low - overshoot, high + overshoot)
    return np.asarray(ends, dtype=seen.dtype)
