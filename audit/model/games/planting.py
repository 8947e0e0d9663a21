"""Designs canaries and the rows around them, and the games that suit any model."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.model.games.game import (
    BaseTable,
    CanaryGame,
    CanaryKind,
    Examples,
    ManyCanaries,
    OneCanary,
)
from dpaudit.audit.model.task import LearningTask, network_in
from dpaudit.audit.model.trainer import Stream, Trainer, Trial, trial

Bounds = tuple[float, float] | None

MISLABELLED = CanaryKind("mislabelled", "real rows with a wrong label")
SCATTERED = CanaryKind("scattered", "extreme values from the data in new combinations")
DISTANT = CanaryKind("distant", "values far beyond the range of the data", is_extreme=True)
NEARBY = CanaryKind("nearby", "near copies of other rows")

# In ranges of a feature, and of a label. The first outweighs a table in an unclipped statistic.
REACH, _LABEL_REACH = 300.0, 4.0
# A game with fewer canaries than this needs more runs to show anything.
_FEW = 8
# With the real rows that are asked about too, about so many fill one batch.
_MOST_CANARIES = 2000
# Rows of each class that canaries never displace, so that no coin decides the set of classes.
_ANCHORS = 5
# A near copy stands beside this many equal rows, which is more than most votes of neighbours take.
_COPIES = 10
# Each takes four runs.
_LABELS_TRIED = 4
# Standard deviations of the number of heads, which few runs pass.
_SIZE_RANGE = 2.5


@dataclass(frozen=True, eq=False)
class Planter:
    """What is known when games are designed, and the parts that they are made of.

    Attributes:
        model: One that trained on the real table. A label that it would not give leaves the
            deepest mark.
        stored_in: The class and attribute in which it seems to keep rows, if it does.
        noiseless: Whether two runs on the real table gave the same model.
        replaces: Whether the claim's neighbours replace a record.
    """

    trainer: Trainer
    task: LearningTask
    model: Any
    stored_in: str | None
    noiseless: bool
    replaces: bool
    bounds: Bounds
    rng: np.random.Generator

    @classmethod
    def of(cls, trainer: Trainer, first: Trial, replaces: bool, bounds: Bounds) -> Self:
        """It trains on the real table a second time."""
        second, rng = trial(trainer, 1), trainer.rng(Stream.CANARIES)
        same = first.behaviour == second.behaviour
        return cls(trainer, first.task, second.model, first.stored_in, same, replaces, bounds, rng)

    @property
    def real(self) -> Examples:
        return Examples(self.trainer.records.x, self.trainer.records.y)

    @property
    def has_floats(self) -> bool:
        """Integers are codes or pixels, with no room beyond their range or between their values."""
        return self.real.x.dtype.kind == "f"

    @cached_property
    def spare(self) -> NDArray[np.intp]:
        """The rows that may make room, in random order."""
        y, classes = self.real.y, self.task.classes
        order = self.rng.permutation(len(y))
        if classes is None:
            return order[_ANCHORS:]
        anchors = [order[y[order] == label][: min(_ANCHORS, len(y) // 8)] for label in classes]
        return order[~np.isin(order, np.concatenate(anchors))]

    @property
    def is_unbounded(self) -> bool:
        """Whether the claim covers any finite value, and the table can hold it."""
        return self.has_floats and self.bounds is None

    @property
    def classes(self) -> int:
        """1 in regression."""
        return 1 if self.task.classes is None else len(self.task.classes)

    @property
    def many(self) -> int:
        """How many canaries fit."""
        return self.rounded(min(len(self.real.y) // 2, len(self.spare), _MOST_CANARIES))

    @staticmethod
    def rounded(count: int) -> int:
        """The report gives the number of canaries, so it has only two digits."""
        return int(count - count % 10 ** max(0, len(str(count)) - 2))

    @cached_property
    def row_length(self) -> float:
        """That of a usual row."""
        known = np.where(np.isfinite(self.real.x), self.real.x, 0).reshape(len(self.real.y), -1)
        return float(np.sqrt(np.mean(np.sum(known.astype(float) ** 2, axis=1)))) or 1.0

    @property
    def limits(self) -> tuple[float, float]:
        """Of a canary's features."""
        if not self.has_floats:
            return float(self.real.x.min()), float(self.real.x.max())
        return self.bounds or (-math.inf, math.inf)

    @property
    def blank(self) -> NDArray[Any]:
        """One row that is as near to zero as the limits allow."""
        return np.full_like(self.real.x[:1], np.clip(0, *self.limits))

    def on_axes(self, length: float, *, both_ways: bool = False) -> NDArray[Any]:
        points = canaries.on_axes(self.blank, length, self.limits, self.rng)
        if both_ways and self.has_floats and self.limits[0] < 0 < self.limits[1]:
            return np.concatenate([points, self.within_bounds(-points)])
        return points

    def train(self, table: Examples) -> Any:
        """A model that only steers the design of games."""
        return self.trainer.train_on(*table, np.random.SeedSequence(int(self.rng.integers(2**62))))

    def sides(self, kind: CanaryKind, count: int) -> tuple[Examples, Examples | None]:
        """The rows of heads, and under replace those of tails."""
        heads = self.canaries(kind, count)
        if not self.replaces:
            return heads, None
        if kind in (MISLABELLED, SCATTERED):
            return heads, Examples(heads.x, self.unlike(heads.y))
        return heads, self.canaries(kind, count)

    def canaries(self, kind: CanaryKind, count: int) -> Examples:
        """Rows with labels that would surprise the model."""
        x, y = self.real.take(self.spare[:count])
        if kind is NEARBY:
            x = canaries.nearby(x, self.real.x, self.rng)
        elif kind is not MISLABELLED:
            x = self.invented(kind, count)
        beyond = kind is DISTANT and self.bounds is None
        return Examples(x, self.unlike(self.predicted(x, y), beyond=beyond))

    def invented(self, kind: CanaryKind, count: int) -> NDArray[Any]:
        if kind is SCATTERED:
            return canaries.scattered(self.real.x, count, self.rng)
        return self.within_bounds(canaries.distant(self.real.x, count, REACH, self.rng))

    def within_bounds(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.bounds is None else np.clip(x, *self.bounds).astype(x.dtype)

    def predict(self, x: NDArray[Any]) -> Floats | None:
        try:
            return self.task.predict(self.model, x, self.real.y, sharp=True)
        except Exception:  # The game's own runs will fail too, and say so.
            return None

    def predicted(self, x: NDArray[Any], otherwise: NDArray[Any]) -> NDArray[Any]:
        """The labels that the model would give."""
        if (predictions := self.predict(x)) is None:
            return otherwise
        if self.task.classes is None:
            return np.where(np.isfinite(predictions[:, 0]), predictions[:, 0], otherwise)
        return np.asarray(self.task.classes[predictions[:, :-1].argmax(axis=1)])

    def unlike(self, labels: NDArray[Any], *, beyond: bool = False) -> NDArray[Any]:
        """Another of the table's classes, or the further end of its labels' range, or `beyond`."""
        if (classes := self.task.classes) is not None:
            steps = self.rng.integers(1, max(len(classes), 2), len(labels))
            return np.asarray(classes[(np.searchsorted(classes, labels) + steps) % len(classes)])
        low, high = self.real.y.min(), self.real.y.max()
        overshoot = _LABEL_REACH * (high - low) * (beyond and self.real.y.dtype.kind == "f")
        ends = np.where(labels > (low + high) / 2, low - overshoot, high + overshoot)
        return np.asarray(ends, dtype=self.real.y.dtype)

    def base(self, kind: CanaryKind, count: int) -> BaseTable:
        """The real table, with room for so many canaries."""
        x, y = self.real
        sources = self.spare[:count]
        displaced = count if self.replaces else self._displaced(count)
        rows = np.setdiff1d(
            np.arange(len(y)), sources[: None if kind is MISLABELLED else displaced]
        )
        if kind is MISLABELLED:
            # A copy with the right label would undo the canary, so other real rows stand in twice.
            rows = np.append(rows, self.rng.choice(rows, count - displaced, replace=False))
        rows = self.rng.permutation(rows)
        spare = np.isin(rows, self.spare)
        if kind is NEARBY:
            return BaseTable(rows, y[rows], x[sources], np.where(spare, spare.cumsum() % count, -1))
        # Where most rows share their features, sampling them adds little noise of its own.
        shared = spare & (kind is not MISLABELLED and count > 1)
        return BaseTable(rows, y[rows], x[rows[:1]], np.where(shared, 0, -1))

    def blank_base(self, count: int) -> BaseTable:
        """The same with blank rows, which move no weight of a first layer."""
        base = self.base(SCATTERED, count)
        return BaseTable(base.rows, base.labels, self.blank, np.zeros_like(base.rows))

    def _displaced(self, count: int) -> int:
        """Half as many rows as canaries, unless the table's size must keep to one side."""
        shift = self._safe_side * _SIZE_RANGE * math.sqrt(count) / 2 if count > 1 else 0
        return int(np.clip(math.ceil(count / 2 - shift), 0, count))

    @cached_property
    def _safe_side(self) -> int:
        """1 or -1 if only larger, or only smaller, tables train for as many steps as this one.

        One row more or less may change the number of batches, and so the ε that the code spends.
        """
        if network_in(self.model) is None:
            return 0
        real, change = self.real, math.ceil(_SIZE_RANGE * math.sqrt(self.many) / 2)
        moved, rows = self.spare[:change], np.arange(len(real.y))
        try:
            less, same, more = (
                self._calls(real.take(each))
                for each in (np.setdiff1d(rows, moved), rows, np.append(rows, moved))
            )
        except (Exception, SystemExit):  # The games' own runs will fail too, and say so.
            return 0
        return (more == same) - (less == same)

    def _calls(self, table: Examples) -> int:
        """How often training calls a torch module."""
        calls, modules = list[None](), sys.modules["torch"].nn.modules.module
        with modules.register_module_forward_pre_hook(lambda *_: calls.append(None)):
            self.train(table)
        return len(calls)


class NearCopies(ManyCanaries):
    """A tree or a vote of neighbours tells a near copy from its original only if it trained on it.

    That shows whatever noise the labels bear.
    """

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        asked = np.concatenate([self.base.stand_ins, self.both_sides.x])
        answers = self.task.predict(model, asked, seen, sharp=True)
        if self.task.classes is not None:
            answers = special.softmax(np.clip(answers, -1e300, 1e300), axis=1)
        answers = answers.reshape(-1, len(self), answers.shape[1])
        return np.asarray(np.abs(answers[1:] - answers[0]).sum(axis=2).ravel())


def with_many_canaries(planter: Planter) -> Iterator[CanaryGame]:
    """For models that memorise."""
    many, floats = planter.many, planter.has_floats
    copied = min(len(planter.spare) // (_COPIES + 1), _MOST_CANARIES)
    for kind, count in [
        (MISLABELLED, many),
        (SCATTERED, many),
        (NEARBY, copied * (floats and not _is_network(planter.model))),
    ]:
        if count > 1:
            design = NearCopies if kind is NEARBY else ManyCanaries
            base, sides = planter.base(kind, count), planter.sides(kind, count)
            yield design(kind, planter.task, base, *sides, search_runs=4 if count >= _FEW else 8)


def with_one_canary(planter: Planter) -> Iterator[CanaryGame]:
    """For unclipped statistics, bounds from the data, and small models without noise."""
    task, classes = planter.task, planter.task.classes
    # Two pairs of runs show only a gross leak, so the first game has more.
    runs = 16 if planter.trainer.attacks else 8
    if planter.has_floats:
        real = planter.real.take(planter.spare[:1]) if planter.replaces else None
        heads = planter.canaries(DISTANT, 1)
        yield OneCanary(DISTANT, task, planter.base(DISTANT, 1), heads, real, runs)
        runs = 4
    base, (heads, tails) = planter.base(SCATTERED, 1), planter.sides(SCATTERED, 1)
    yield OneCanary(SCATTERED, task, base, heads, tails, runs)
    if planter.noiseless and classes is not None:
        # A statistic of one class does not move for a canary of another.
        for label in np.setdiff1d(classes, heads.y)[:_LABELS_TRIED, None]:
            other = tails and Examples(heads.x, planter.unlike(label))
            yield OneCanary(SCATTERED, task, base, Examples(heads.x, label), other)


def _is_network(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(model, torch.nn.Module) and list(model.parameters()))
