"""A game that starts a network from weights of the audit's choice, and reads its final weights.

Weights that are far larger than training moves them keep each canary's gradient as it was: clipped,
and never learnt. A layer's share of a gradient falls as its own weights grow, so the layer that is
left smallest takes nearly all of it. There the canaries are chosen to pull at right angles.

A proof of DP-SGD holds for any initial weights, because it clips. One that bounds gradients by the
size of the weights does not. So the weights grow only if training is seen not to move larger ones
further. Otherwise they are merely the same in every run.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import layers
from dpaudit.attacks.models.coins import LEAST_PEERS, CoinAttack, MarginAttack
from dpaudit.attacks.models.layers import Directions, Network, Weights
from dpaudit.attacks.models.signals import Floats, Mask, class_margin, log_weights
from dpaudit.audit.model.games.game import BaseTable, CanaryGame, Examples, ManyCanaries
from dpaudit.audit.model.games.initial_weights import InitialWeights, is_scaled
from dpaudit.audit.model.games.orthogonal import ORTHOGONAL, search_runs_for
from dpaudit.audit.model.games.planting import DISTANT, SCATTERED, Planter
from dpaudit.audit.model.trainer import Trainer

# The weights are this many times their movement. Single precision still holds five digits of it.
_OVER_MOVEMENT = 100.0
# The other layers grow so much more: enough to leave each 0.1% of a gradient, or less if deep.
_OTHERS = (30.0, 4.0)
# With gradients that are `_GROWTH` times as long, training that clips moves no further than this.
_GROWTH, _FURTHER = 30.0, 3.0
# Weight decay keeps this much of the initial weights. Less means that training undoes the choice.
_KEPT = 0.1
# Lengths of canaries: one that is clipped, and in rows' lengths one that dwarfs every bias.
_NEAR, _FAR = 4.0, 100.0
_LAYERS_TRIED, _LABELS_PER_AXIS = 3, 4
# Records to choose among, the numbers that they may hold, and those on which a design is tried.
_POOL, _POOL_VALUES, _SAMPLE, _WHOLE_GRADIENTS = 1536, 10**7, 64, 8
# Twice as many canaries make up for about 2% less of μ, near a claim that is nearly met.
_EFFICIENCY_POWER = 8


class WeightReader(Protocol):
    """Opens the models of one training function. It travels to workers."""

    def weights(self, model: Any) -> Weights:
        """In the order in which they are initialised."""

    def network(self, model: Any, classes: NDArray[Any] | None) -> Network:
        """One that answers as the model does."""


@dataclass(frozen=True, eq=False, kw_only=True)
class InOneLayer(ManyCanaries):
    """Reads how far the weights `layer` have moved from `offsets` in each canary's direction."""

    reader: WeightReader
    layer: str
    directions: Directions
    offsets: Floats
    is_tight = True

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        moved = self.directions.along(self.reader.weights(model)[self.layer]) - self.offsets
        if len(moved) >= LEAST_PEERS and self.offsets.any():
            # Weight decay takes a part of every offset, which depends on the number of steps.
            moved -= self.offsets * (moved @ self.offsets) / (self.offsets @ self.offsets)
        margins = super().read(trainer, model, seen)
        # Large weights round a model's probabilities to 0 and 1.
        return np.append(moved, np.where(np.isfinite(margins), margins, 0))

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.full(2 * len(self.offsets), np.nan)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        """With little noise, it pays to undo the crosstalk. Margins take in the other layers."""
        count, attack = len(self.offsets), partial(MarginAttack, outputs, coins, gaussian=True)
        undo = np.linalg.pinv(self.directions.cosines().astype(float), hermitian=True)
        words = "how far one layer's weights move along their gradients"
        return [
            attack(words=words, read=lambda runs: runs[:, :count]),
            attack(words=f"{words} alone", read=lambda runs: runs[:, :count] @ undo),
            attack(read=lambda runs: runs[:, count:]),
        ]


class _Pool(NamedTuple):
    """Records among which to choose canaries, in random order, and as the network gets them."""

    rows: Examples
    inputs: Any


class _Design(NamedTuple):
    layer: str
    pool: _Pool
    factors: dict[tuple[int, ...], float]


def in_one_layer(
    planter: Planter, weights: InitialWeights, reader: WeightReader
) -> CanaryGame | None:
    """None unless the model trains a linear layer."""
    designer = _Designer(planter, weights, reader)
    designs = sorted(designer.designs(), key=designer.merit, reverse=True)
    if designs and designs[0].factors:
        game = designer.game(designs[0])
        if game and designer.clips(game):
            return game
    plain = next((design for design in designs if not design.factors), None)
    return plain and designer.game(plain)


class _Designer:
    """Learns from two runs which weights are trained and how far, and tries designs without any."""

    def __init__(self, planter: Planter, weights: InitialWeights, reader: WeightReader) -> None:
        self._planter, self._weights, self._reader = planter, weights, reader
        x, y = planter.real
        _, _, other = self._train(weights, Examples(x, planter.rng.permutation(y)))
        model, self._first, self._final = self._train(weights, planter.real)
        self._network = reader.network(model, planter.task.classes)
        moves = {name: _size(value - other[name]) for name, value in self._final.items()}
        self._moves = {name: move for name, move in moves.items() if move > 0}

    def designs(self) -> Iterator[_Design]:
        pools = [*self._pools()]
        trained = set(self._network.linear_layers(pools[0].inputs[:2])) & set(self._moves)
        scaled = {name for name in self._moves if is_scaled(name) and name in self._first}
        largest = sorted(trained, key=lambda name: (-self._final[name].size, name))
        for layer in largest[:_LAYERS_TRIED]:
            choices: list[dict[tuple[int, ...], float]] = [{}]
            if layer in scaled:
                own = max(2.0, _OVER_MOVEMENT * self._moves[layer] / _size(self._first[layer]))
                for more in _OTHERS[: None if len(scaled) > 1 else 1]:
                    others = {tuple(self._final[name].shape): own * more for name in sorted(scaled)}
                    choices.append(others | {tuple(self._final[layer].shape): own})
            yield from (_Design(layer, pool, factors) for factors in choices for pool in pools)

    def merit(self, design: _Design) -> float:
        """From a sample: how fully canaries pull their own way, and how many would fit."""
        layer, (rows, inputs), start = design.layer, design.pool, self._start(design)
        directions = self._network.directions(start, layer, inputs[:_SAMPLE], rows.y[:_SAMPLE])
        pulling = np.flatnonzero(directions.agreement(directions) > 0.5)
        if not len(pulling):
            return 0.0
        few = pulling[:_WHOLE_GRADIENTS]
        efficiency = self._network.efficiency(
            self._shaken(start), layer, inputs[few], rows.y[few], directions.take(few)
        )
        squares = directions.take(pulling).cosines() ** 2
        crosstalk = (squares.sum() - squares.trace() + 1e-3) / len(pulling) ** 2
        usable = len(rows.y) * len(pulling) / len(directions.inputs)
        count = min(1 + layers.CROSSTALK / crosstalk, usable, self._planter.many)
        return round(float(max(efficiency, 0) ** _EFFICIENCY_POWER * np.log(2 + count)), 4)

    def game(self, design: _Design) -> InOneLayer | None:
        planter, layer, (rows, inputs) = self._planter, design.layer, design.pool
        start, sides = self._start(design), 1 + planter.replaces
        directions = self._network.directions(start, layer, inputs, rows.y)
        later = self._network.directions(self._shaken(start), layer, inputs, rows.y)
        agreement = directions.agreement(later)
        steady = np.flatnonzero(agreement >= 0.97 * np.quantile(agreement, 0.9))
        chosen = steady[layers.nearly_orthogonal(directions.take(steady), sides * planter.many)]
        if not (count := planter.rounded(len(chosen) // sides)):
            return None
        chosen = chosen[: sides * count]
        directions, tails = directions.take(chosen), rows.take(chosen[count:])
        return InOneLayer(
            ORTHOGONAL,
            planter.task,
            self._quiet_base(design, count),
            rows.take(chosen[:count]),
            tails if planter.replaces else None,
            search_runs_for(count),
            # Pretrained weights are the same in every run anyway.
            weights=replace(self._weights, factors=design.factors) if self._first else None,
            reader=self._reader,
            layer=layer,
            directions=directions,
            offsets=directions.along(self._first.get(layer, start[layer]))
            * design.factors.get(tuple(start[layer].shape), 1.0),
        )

    def clips(self, game: InOneLayer) -> bool:
        """Whether a table full of the canaries moves far larger weights no further than these."""
        assert game.weights is not None
        real, factors = self._planter.real, game.weights.factors
        rows = game.heads.take(np.resize(np.arange(len(game)), len(self._planter.spare)))
        table = Examples.joined(
            real.take(np.setdiff1d(range(len(real.y)), self._planter.spare)), rows
        )
        # A layer's gradient grows with the product of the other layers' weights.
        growth = _GROWTH ** (1 / max(1, sum(map(is_scaled, self._moves)) - 1))
        larger = replace(game.weights, factors={s: f * growth for s, f in factors.items()})
        try:
            chosen, far = (self._movement(one, table) for one in (game.weights, larger))
        except (Exception, SystemExit):  # Without clipping, such weights overflow.
            return False
        return bool(far <= _FURTHER * chosen < np.inf)

    def _movement(self, weights: InitialWeights, table: Examples) -> float:
        """The length of what training adds to the scaled weights, beyond any decay."""
        (_, first, final), total = self._train(weights, table), 0.0
        for name in filter(is_scaled, self._moves.keys() & first.keys()):
            start, end = first[name].astype(float), final[name].astype(float)
            kept = float((start * end).sum() / (start**2).sum())
            total += float(((end - kept * start) ** 2).sum()) if kept > _KEPT else np.inf
        return float(np.sqrt(total))

    def _train(self, weights: InitialWeights, table: Examples) -> tuple[Any, Weights, Weights]:
        """A model, and its weights as they were drawn and as they ended.

        They are matched by shape and order, since a network may have been copied in between.
        """
        with weights.fixed() as drawn:
            model = self._planter.train(table)
        final = self._reader.weights(model)
        by_shape = defaultdict(list)
        for value in drawn.values():
            by_shape[value.shape].append(value)
        first = {
            name: by_shape[value.shape].pop().astype(value.dtype)
            for name, value in reversed([*final.items()])
            if by_shape[value.shape]
        }
        return model, first, {name: value.copy() for name, value in final.items()}

    def _start(self, design: _Design) -> Weights:
        """The trained weights as a run would have them. Weights that are not chosen move on."""
        start = {name: self._final[name] for name in self._moves}
        for name in start.keys() & self._first.keys() if design.factors else ():
            factor = design.factors.get(tuple(start[name].shape), 1.0) if is_scaled(name) else 1.0
            start[name] = self._first[name] * factor
        return start

    def _shaken(self, start: Weights) -> Weights:
        return {name: value + self._shake[name] for name, value in start.items()}

    @cached_property
    def _shake(self) -> Weights:
        """A move as large as that of training, and the same for every design."""
        rng, final = self._planter.rng, self._final
        return {
            name: rng.normal(0, move, final[name].shape).astype(final[name].dtype)
            for name, move in self._moves.items()
        }

    def _pools(self) -> Iterator[_Pool]:
        """Axes suit a first layer and a convolution. Records that fill all features suit others."""
        planter = self._planter
        size = int(np.clip(_POOL_VALUES // planter.real.x[0].size, _SAMPLE, _POOL))
        far = _FAR * max(planter.row_length, 1.0)
        # Within bounds, a longer canary takes more features.
        lengths = (far, _NEAR) if planter.is_unbounded else (_NEAR,)
        families = [planter.on_axes(length, both_ways=True) for length in lengths]
        dense = DISTANT if planter.has_floats else SCATTERED
        for x in (*families, planter.invented(dense, size // _LABELS_PER_AXIS)):
            turns = min(max(planter.classes, 2), _LABELS_PER_AXIS)
            turn, point = np.divmod(planter.rng.permutation(turns * len(x))[:size], len(x))
            if (classes := planter.task.classes) is None:
                ends = np.array([planter.real.y.min(), planter.real.y.max()])
                y = planter.unlike(ends[turn], beyond=planter.is_unbounded)
            else:
                y = classes[(point + turn) % len(classes)]
            yield _Pool(Examples(x[point], y), self._network.inputs(x[point]))

    def _quiet_base(self, design: _Design, count: int) -> BaseTable:
        """Blank rows, unless those move the layer too. Then rows that it fits from the start."""
        planter, network, start = self._planter, self._network, self._start(design)
        base, blank = planter.blank_base(count), network.inputs(planter.blank)
        if not network.reaches(start, design.layer, blank):
            return base
        if (classes := planter.task.classes) is None:
            labels = planter.real.y
            limits = (-np.inf, np.inf) if planter.is_unbounded else (labels.min(), labels.max())
            fitted = np.clip(np.nan_to_num(network.logits(start, blank)[0, 0]), *limits)
            return replace(base, labels=np.full_like(base.labels, fitted))
        logits = log_weights(network.logits(start, design.pool.inputs), probabilities=False)
        columns = range(len(classes)) if logits.shape[1] == len(classes) else classes
        margins = np.nan_to_num([class_margin(logits, np.full(len(logits), c)) for c in columns])
        own, surest = np.searchsorted(classes, base.labels), margins.max(axis=1).argmax()
        choice = np.where(np.isin(base.rows, planter.spare), surest, own)
        points = design.pool.rows.x[margins.argmax(axis=1)]
        return BaseTable(base.rows, classes[choice], points, choice)


def _size(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))
