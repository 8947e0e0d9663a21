"""Finds the initial weights of a perceptron that draws them itself, as in NumPy or scikit-learn.

The same samplers draw noise, and to fix that would accuse correct code. So draws count as initial
weights only if all of this is seen:

- The lines that make them draw nothing more of that shape. Noise is drawn at each step.
- The model holds them, and answers as a network with a hidden layer that is made of them.
- Its first layer is trained. A linear model on random features may have a perturbed objective.
- Each decides which way the records move the weights. Noise that is added at the end does not.
- With its hidden units in another order, the records' effect takes that order too. A start that is
  a noisy statistic of the records, or a noisy step from pretrained weights, would stay behind.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import signal

from dpaudit.attacks.models.layers import Weights, as_array
from dpaudit.attacks.models.perceptron import ACTIVATIONS, Perceptron
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.model import stored
from dpaudit.audit.model.draws import DrawnLayer, Origin, draws_watched
from dpaudit.audit.model.games.game import Examples
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.model.games.planting import DISTANT, SCATTERED, Planter

Layers = tuple[DrawnLayer, ...]

# Initial weights are among the first draws.
_FIRST_DRAWS = 64
# Weights of this many times their size are plain to see in the model, and learn no record.
_LARGE = 1000.0
# The least correlation of a draw with the weights, and of a network's answers with the model's.
_HELD, _ALIKE = 0.95, 0.85
# Weights that moved by less than this part of their size were only rounded.
_ROUNDING = 1e-6
# The part, and the standard errors, by which another draw must turn the records' effect.
_TURN, _SURE = 0.2, 5.0
# The part of the records' effect that may stay behind, and so about the most that it adds to μ.
_LEFT_BEHIND = 0.02
# Where the noise does not cancel, two runs lie up to so much further apart than two others.
_BY_CHANCE = 1.1
_ASKED = 256


class _Place(NamedTuple):
    """Where a model keeps a draw, perhaps transposed or as a part of one long vector."""

    array: tuple[str, int]
    start: int
    transposed: bool

    def read(self, arrays: dict[tuple[str, int], NDArray[Any]], layer: DrawnLayer) -> Floats:
        shape = layer.origin.shape
        values = arrays[self.array][self.start : self.start + np.prod(shape)].astype(float)
        return layer.as_weights(values.reshape(shape[::-1]).T if self.transposed else values)


@dataclass(frozen=True)
class DrawnNetwork:
    """The `WeightReader` of such a perceptron."""

    layers: Layers
    places: tuple[_Place, ...]
    activation: str = "ReLU"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{number}.weight" for number in range(len(self.layers)))

    def weights(self, model: Any) -> Weights:
        arrays, parts = _arrays(model), zip(self.names, self.places, self.layers, strict=True)
        return {name: place.read(arrays, layer) for name, place, layer in parts}

    def network(self, model: Any, classes: NDArray[Any] | None) -> Perceptron:
        return Perceptron(self.names, self.activation, classes)


def drawn_network(planter: Planter) -> DrawnNetwork | None:
    """One run where nothing is drawn in the shape of a network, and else about a dozen."""
    first, counts = dict[DrawnLayer, Floats](), Counter[Origin]()
    seed = int(planter.rng.integers(2**31))

    def note(drawn: Any, sampler: str, frame: FrameType) -> None:
        origin = Origin.of(drawn, frame)
        counts[origin.innermost] += 1
        if len(first) < _FIRST_DRAWS and len(origin.shape) <= 2 and all(origin.shape):
            values = (drawn if isinstance(drawn, np.ndarray) else as_array(drawn)).astype(float)
            first[DrawnLayer(origin, values.mean(), values.std(), seed + len(first))] = values

    with draws_watched(note):
        model = planter.train(planter.real)
    for layers in _chains([*first], planter.real.x[0].size, planter.classes):
        uses = Counter(layer.origin.innermost for layer in layers)
        if all(counts[origin] == count for origin, count in uses.items()):
            drawn = layers[0].as_weights(first[replace(layers[0], by_input=True)])
            if found := _Trial(planter, layers).network(model, drawn):
                return found
    return None


def _chains(draws: Sequence[DrawnLayer], features: int, classes: int) -> Iterator[Layers]:
    """Draws whose shapes lead from the features through a hidden layer to the answers."""
    for by_input in (True, False):
        chain, width = list[DrawnLayer](), features
        for draw in (replace(one, by_input=by_input) for one in draws):
            if len(draw.origin.shape) == 2 and draw.shape[1] in (width, width + 1):
                chain.append(draw)
                if (width := draw.shape[0]) in (1, classes):
                    yield from [tuple(chain)] * (len(chain) > 1)
                    break
            elif draw.origin.shape == (width,) and chain and classes <= 2:
                # The weights of a single output, unless it is the bias before them.
                yield *chain, replace(draw, by_input=True)


class _Trial:
    """Trains from large weights on two tables, in each of which a label's rows are all equal."""

    def __init__(self, planter: Planter, layers: Layers) -> None:
        self._planter, self._layers, y = planter, layers, planter.real.y
        kinds = np.unique(y if planter.classes > 1 else y > y.mean(), return_inverse=True)[1]
        rows = (planter.invented(SCATTERED, kinds.max() + 1) for _ in range(2))
        self._tables = [Examples(x[kinds], y) for x in rows]
        self._seeds = planter.rng.integers(2**62, size=2).tolist()

    def network(self, usual: Any, drawn: Floats) -> DrawnNetwork | None:
        """`usual` is a model that training made undisturbed, with `drawn` for its first layer."""
        model = self._train(self._layers)
        arrays = _arrays(model)
        places = [place for layer in self._layers if (place := _place_of(layer, arrays))]
        if len(places) < len(self._layers):
            return None
        found = DrawnNetwork(self._layers, tuple(places))
        fits = {name: self._fit(replace(found, activation=name), model) for name in ACTIVATIONS}
        found = replace(found, activation=max(fits, key=fits.__getitem__))
        trained = found.weights(usual)[found.names[0]]
        is_trained = _besides(trained, drawn).std() > _ROUNDING * trained.std()
        if max(fits.values()) < _ALIKE or not is_trained or not self._is_start(found, model):
            return None
        layers = tuple(
            replace(layer, gain=_slope(weights, layer.as_weights(layer.stand_in())) / _LARGE)
            for layer, weights in zip(self._layers, found.weights(model).values(), strict=True)
        )
        return replace(found, layers=layers)

    def _train(self, layers: Layers, table: int = 0, seed: int = 0) -> Any:
        sequence = np.random.SeedSequence(self._seeds[seed])
        with InitialWeights(0, {layer.shape: _LARGE for layer in layers}, layers).fixed():
            return self._planter.trainer.train_on(*self._tables[table], sequence)

    def _effect(self, found: DrawnNetwork, seed: int = 0, model: Any = None) -> Floats:
        """How the weights differ between the tables, under the same noise if it can be seeded.

        NaN where the answers were those of a network only by chance.
        """
        model = self._train(found.layers, 0, seed) if model is None else model
        ends = (found.weights(one).values() for one in (model, self._train(found.layers, 1, seed)))
        parts = [
            one.reordered(a - b).ravel() for one, a, b in zip(found.layers, *ends, strict=True)
        ]
        effect: Floats = np.concatenate(parts)
        return effect if self._fit(found, model) >= _ALIKE else effect * np.nan

    def _fit(self, found: DrawnNetwork, model: Any) -> float:
        """How well that network foretells the model's answers."""
        planter, classes = replace(self._planter, model=model), self._planter.task.classes
        # The same rows for each activation.
        same = replace(planter, rng=np.random.default_rng(0))
        x = same.invented(DISTANT if planter.has_floats else SCATTERED, _ASKED)
        network, answers = found.network(model, classes), planter.predicted(x, np.zeros(_ASKED))
        logits = network.logits(found.weights(model), network.inputs(x))
        if classes is None:
            return _cosine(logits[:, 0] - logits.mean(), answers - answers.mean())
        logits = np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits
        return float(np.mean(classes[logits.argmax(axis=1)] == answers))

    def _is_start(self, found: DrawnNetwork, model: Any) -> bool:
        own, again = self._effect(found, model=model), self._effect(found, seed=1)
        widths = [0, *(layer.shape[0] for layer in self._layers[:-1]), 0]
        layers = (
            replace(one, reversed=(widths[at + 1], widths[at]))
            for at, one in enumerate(self._layers)
        )
        left = np.linalg.norm(self._effect(replace(found, layers=tuple(layers))) - own)
        most = _LEFT_BEHIND * np.linalg.norm(own) + _BY_CHANCE * np.linalg.norm(again - own)
        return bool(left <= most) and self._steers(found, own, _cosine(own, again))

    def _steers(self, found: DrawnNetwork, own: Floats, again: float) -> bool:
        """Whether each draw turns the records' effect further than other noise does."""

        def likeness(layers: Layers) -> float:
            other = self._effect(replace(found, layers=layers))
            return _cosine(own, other) if np.isfinite(other).all() else np.nan

        error = np.sqrt(max(2 - 2 * again, 0) / own.size)
        if not again > _SURE * error:
            return False
        most = again - max(_TURN * again, _SURE * error)
        for at, layer in enumerate(self._layers):
            # Turning the signs changes most, but for an odd activation it may change nothing.
            others = [replace(layer, spread=-layer.spread)]
            others += [replace(layer, seed=layer.seed + turn * 2**32) for turn in (1, 2)]
            changed = ((*self._layers[:at], one, *self._layers[at + 1 :]) for one in others)
            if not any(likeness(layers) < most for layers in changed):
                return False
        return True


def _arrays(model: Any) -> dict[tuple[str, int], NDArray[Any]]:
    dense = (one for one in stored.arrays_in(model) if isinstance(one[1], np.ndarray))
    return {(name, array.shape[1]): array.ravel() for name, array in dense}


def _place_of(layer: DrawnLayer, arrays: dict[tuple[str, int], NDArray[Any]]) -> _Place | None:
    """Of several, the one that moved most, since a model may keep a copy of its start."""
    drawn, found = layer.stand_in(), {}
    for key, array in arrays.items():
        if array.size < drawn.size or not np.isfinite(array).all() or not array.any():
            continue
        values = array.astype(float)
        sums = np.append(0, np.cumsum(values**2))
        # The floor keeps rounding from passing for a match among zeros.
        lengths = np.sqrt(np.maximum(sums[drawn.size :] - sums[: -drawn.size], 1e-12 * sums[-1]))
        for transposed, wanted in ((False, drawn.ravel()), (True, drawn.T.ravel())):
            fits = signal.correlate(values, wanted, "valid") / lengths / np.linalg.norm(drawn)
            if fits.max() > _HELD:
                found[_Place(key, int(fits.argmax()), transposed)] = fits.max()
    return min(found, key=found.__getitem__, default=None)


def _besides(weights: Floats, drawn: Floats) -> Floats:
    """What is left of the weights without any multiple of the draw."""
    return np.ravel(weights - weights.mean() - _slope(weights, drawn) * (drawn - drawn.mean()))


def _slope(weights: Floats, drawn: Floats) -> float:
    return float(np.mean(weights * (drawn - drawn.mean())) / drawn.var())


def _cosine(one: Floats, other: Floats) -> float:
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    return float(one @ other / lengths) if 0 < lengths < np.inf else 0.0
