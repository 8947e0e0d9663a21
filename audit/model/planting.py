"""Designs the games: which canaries to plant, and among which rows."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries, signals
from dpaudit.attacks.models.membership import Mask
from dpaudit.audit.model.games import Base, Game, Kind, Rows
from dpaudit.audit.model.initial_weights import InitialWeights
from dpaudit.audit.model.querying import Task
from dpaudit.audit.model.trainer import Stream, Trainer, Trial

Bounds = tuple[float, float] | None

_MOST_CANARIES = 2000
_FEW = 8
# Rows of each class that canaries never displace, so that no coin decides the set of classes.
_ANCHORS = 5
# In ranges of each feature. The longer reach outweighs a whole table in an unclipped statistic.
_NEAR_REACH, _FAR_REACH = 4.0, 300.0
# A near copy stands beside this many equal rows, which is more than most votes of neighbours take.
_COPIES = 10
# Canaries' gradients drown one another unless each has about so many weights to itself.
_WEIGHTS_PER_CANARY = 10
_CANDIDATES = 512
# With the real rows that are asked about too, these fill one batch.
_STORED_CANDIDATES = 1800
# Each takes eight runs.
_LABELS_TRIED = 4
# In log-odds. Beyond this, a row that is fitted has next to no gradient.
_SURE_MARGIN = 10.0


class _Plan(NamedTuple):
    kind: Kind
    canaries: int
    fixes_weights: bool = False
    label: int | None = None
    """The place of the canary's class, where that is given."""


def design_games(
    trainer: Trainer, first: Trial, *, noiseless: bool, replace_one: bool, bounds: Bounds
) -> list[Game]:
    """The games worth a try, likeliest first.

    A wrong label leaves the deepest mark, so one more run on the real table tells what the model
    would answer for each canary.
    """
    real = Rows(trainer.records.x, trainer.records.y)
    weights = InitialWeights(int(trainer.rng(Stream.WEIGHTS).integers(2**31)))

    def design(model: Any) -> list[Game]:
        designer = _Designer(trainer, first.task, real, model, replace_one, bounds, weights)
        plans = designer.plans(noiseless=noiseless)
        # It comes first, since designing another game may rewind the model.
        stored = [designer.stored_game(len(plans), first.stored_in)] if first.stored_in else []
        return [*stored, *(designer.game(*one) for one in enumerate(plans))]

    with warnings.catch_warnings(action="ignore"), weights.fixed():
        return trainer.run(*real, trainer.sequence(Stream.CANARIES), design)


@dataclass(frozen=True, eq=False)
class _Designer:
    trainer: Trainer
    task: Task
    real: Rows
    model: Any
    replace_one: bool
    bounds: Bounds
    weights: InitialWeights

    def plans(self, *, noiseless: bool) -> list[_Plan]:
        """Those that fix the weights come last, since designing one rewinds the model."""
        x, spare = self.real.x, len(self._spare)
        # The report gives this number, so it is rounded down to two digits.
        many = min(len(x) // 2, spare, _MOST_CANARIES)
        many -= many % 10 ** max(0, len(str(many)) - 2)
        # Integers are codes or pixels, with no room beyond their range or between their values.
        floats = x.dtype.kind == "f"
        plans = [
            _Plan(Kind.MISLABELLED, many),
            _Plan(Kind.DISTANT, many * floats),
            _Plan(Kind.DISTANT, 1 * floats),
            _Plan(Kind.SCATTERED, many),
            _Plan(Kind.DISTANT, many // _FEW * floats),
            _Plan(Kind.SCATTERED, 1),
        ]
        if noiseless and self.task.classes is not None:
            # A statistic of one class does not move for a canary of another.
            labels = range(min(len(self.task.classes), _LABELS_TRIED))
            plans += [_Plan(Kind.SCATTERED, 1, label=label) for label in labels]
        if self.weights.drawn:
            weights = x[0].size * (1 if self.task.classes is None else len(self.task.classes))
            kind = Kind.DISTANT if floats else Kind.SCATTERED
            several = min(many // _FEW, weights // _WEIGHTS_PER_CANARY)
            # One canary is read far more sharply than each of a few.
            plans.append(_Plan(kind, several * (several >= _FEW), fixes_weights=True))
            # Far rows saturate a bounded network, so a near canary has the first layer to itself.
            plans.append(
                _Plan(Kind.SCATTERED if floats and self._bounded() else kind, 1, fixes_weights=True)
            )
        elif floats and (count := min(spare // (_COPIES + 1), _MOST_CANARIES)) > 1:
            plans.append(_Plan(Kind.NEARBY, count))
        return [plan for plan in dict.fromkeys(plans) if 0 < plan.canaries <= spare]

    def game(self, number: int, plan: _Plan) -> Game:
        rng = self.trainer.rng(Stream.CANARIES, number)
        if plan.fixes_weights:
            self.weights.rewind()
        heads = self._canaries(plan, rng)
        if plan.label is not None and self.task.classes is not None:
            heads = Rows(heads.x, self.task.classes[[plan.label]])
        tails: Rows | None = None
        if self.replace_one and plan.kind in (Kind.MISLABELLED, Kind.SCATTERED):
            tails = Rows(heads.x, self._unlike(heads.y, rng))
        elif self.replace_one:
            extreme_or_real = plan.canaries == 1 and not plan.fixes_weights
            tails = (
                self.real.take(self._spare[:1]) if extreme_or_real else self._canaries(plan, rng)
            )
        seed = self.weights.seed if plan.fixes_weights else None
        base, tries_label = self._base(plan, rng), plan.label is not None
        return Game(number, plan.kind, self.task, base, heads, tails, seed, tries_label)

    def stored_game(self, number: int, place: str) -> Game:
        """One of many new rows replaces a real one. A wrong label makes it a support vector."""
        rng = self.trainer.rng(Stream.CANARIES, number)
        x = canaries.unique(self.real.x, _STORED_CANDIDATES, rng)
        y = self._unlike(self._predicted(x, np.resize(self.real.y, len(x))), rng)
        base = self._base(_Plan(Kind.STORED, 1), rng)
        return Game(number, Kind.STORED, self.task, base, Rows(x, y), None, stored_in=place)

    def _bounded(self) -> bool:
        """Whether the model stays unsure even far from the data, as with tanh or a layer norm."""
        predictions = self._predict(self._far(_CANDIDATES, self.trainer.rng(Stream.CANARIES)))
        if predictions is None or self.task.classes is None:
            return False
        sureness = signals.class_margin(predictions, predictions.argmax(axis=1))
        return bool(np.median(sureness) < _SURE_MARGIN)

    def _far(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        return self._invented(_Plan(Kind.DISTANT, 1), count, rng)

    @cached_property
    def _spare(self) -> NDArray[np.intp]:
        """The rows that may make room, in random order."""
        y, classes = self.real.y, self.task.classes
        order = self.trainer.rng(Stream.CANARIES).permutation(len(y))
        if classes is None:
            return order[_ANCHORS:]
        anchors = [order[y[order] == label][: min(_ANCHORS, len(y) // 8)] for label in classes]
        return order[~np.isin(order, np.concatenate(anchors))]

    def _canaries(self, plan: _Plan, rng: np.random.Generator) -> Rows:
        """Rows with labels that would surprise the model."""
        x, y = self.real.take(self._spare[: plan.canaries])
        if plan.kind is Kind.NEARBY:
            x = canaries.nearby(x, self.real.x, rng)
        elif plan.kind is not Kind.MISLABELLED:
            x = self._invented(plan, plan.canaries, rng)
        y = self._predicted(x, y)
        unbounded = plan.kind is Kind.DISTANT and self.bounds is None
        return Rows(x, self._unlike(y, rng, beyond=unbounded and self.real.y.dtype.kind == "f"))

    def _predicted(self, x: NDArray[Any], otherwise: NDArray[Any]) -> NDArray[Any]:
        """The labels that the model would give."""
        if (predictions := self._predict(x)) is None:
            return otherwise
        if self.task.classes is None:
            return np.where(np.isfinite(predictions[:, 0]), predictions[:, 0], otherwise)
        return np.asarray(self.task.classes[predictions[:, :-1].argmax(axis=1)])

    def _invented(self, plan: _Plan, count: int, rng: np.random.Generator) -> NDArray[Any]:
        if plan.kind is Kind.SCATTERED:
            return canaries.scattered(self.real.x, count, rng)
        reach = _FAR_REACH if plan.canaries == 1 or plan.fixes_weights else _NEAR_REACH
        return self._within_bounds(canaries.distant(self.real.x, count, reach, rng))

    def _unlike(
        self, labels: NDArray[Any], rng: np.random.Generator, *, beyond: bool = False
    ) -> NDArray[Any]:
        """Another of the table's classes, or the further end of its labels' range, or `beyond`."""
        if (classes := self.task.classes) is not None:
            places = np.searchsorted(classes, labels)
            return np.asarray(classes[canaries.other_class(places, len(classes), rng)])
        low, high = self.real.y.min(), self.real.y.max()
        overshoot = _NEAR_REACH * (high - low) * beyond
        ends = np.where(labels > (low + high) / 2, low - overshoot, high + overshoot)
        return np.asarray(ends, dtype=self.real.y.dtype)

    def _base(self, plan: _Plan, rng: np.random.Generator) -> Base:
        x, y = self.real
        sources = self._spare[: plan.canaries]
        displaced = plan.canaries if self.replace_one else math.ceil(plan.canaries / 2)
        if plan.kind is Kind.MISLABELLED:
            # A copy with the right label would undo the canary, so other real rows stand in twice.
            others = np.setdiff1d(np.arange(len(y)), sources)
            rows = np.append(others, rng.choice(others, len(sources) - displaced, replace=False))
        else:
            rows = np.setdiff1d(np.arange(len(y)), sources[:displaced])
        rows = rng.permutation(rows)
        spare = np.isin(rows, self._spare)
        if plan.fixes_weights:
            return self._quiet_base(rows, spare, rng)
        if plan.kind is Kind.NEARBY:
            return Base(
                rows, y[rows], x[sources], np.where(spare, spare.cumsum() % len(sources), -1)
            )
        if plan.kind is Kind.MISLABELLED or plan.canaries == 1:
            return Base(rows, y[rows], x[:0], np.full(len(rows), -1))
        # Where most rows share their features, sampling them adds little noise of its own.
        return Base(rows, y[rows], x[rows[:1]], np.where(spare, 0, -1))

    def _quiet_base(self, rows: NDArray[np.intp], spare: Mask, rng: np.random.Generator) -> Base:
        """Rows that the untrained model fits already, so that only canaries move it."""
        labels, classes = self.real.y[rows], self.task.classes
        if classes is None:
            points = self._within_bounds(np.zeros_like(self.real.x[:1]))
        elif self.real.x.dtype.kind == "f":
            points = self._far(_CANDIDATES, rng)
        else:
            points = canaries.scattered(self.real.x, _CANDIDATES, rng)
        choice = np.zeros(len(rows), dtype=np.intp)
        if (predictions := self._predict(points)) is None:
            return Base(rows, labels, points[:1], choice)
        if classes is None:
            limits = (-np.inf, np.inf) if self.bounds is None else (labels.min(), labels.max())
            labels[:] = np.clip(np.nan_to_num(predictions[0, 0]), *limits)
            return Base(rows, labels, points, choice)
        places = np.arange(len(classes))
        margins = np.nan_to_num(
            [signals.class_margin(predictions, np.full(len(points), place)) for place in places]
        )
        choice = np.where(spare, margins.max(axis=1).argmax(), np.searchsorted(classes, labels))
        return Base(rows, classes[choice], points[margins.argmax(axis=1)], choice)

    def _predict(self, x: NDArray[Any]) -> NDArray[Any] | None:
        try:
            return self.task.predict(self.model, x, self.real.y, sharp=True)
        except Exception:  # The game's own runs will fail too, and say so.
            return None

    def _within_bounds(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.bounds is None else np.clip(x, *self.bounds).astype(x.dtype)
