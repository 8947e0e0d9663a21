"""The `Network` of a multilayer perceptron whose weights are plain arrays.

It is asked with weights so large that the biases hardly change an answer, and takes them as zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models.layers import LONGEST_GRADIENT, Directions, Weights, pull_on
from dpaudit.attacks.models.signals import Floats

# Each with its slope as a function of its value. Under large weights, most others look like ReLU.
ACTIVATIONS: dict[str, tuple[Callable[[Floats], Any], Callable[[Floats], Any]]] = {
    "ReLU": (lambda z: np.maximum(z, 0), np.sign),
    "tanh": (np.tanh, lambda h: 1 - h**2),
    "sigmoid": (special.expit, lambda h: h * (1 - h)),
}


class _Gradient(NamedTuple):
    """Of one layer: that of its outputs, and its inputs."""

    outputs: Floats
    inputs: Floats


@dataclass(frozen=True, eq=False)
class Perceptron:
    """Linear `layers` in a row. One with a column too many has its bias there."""

    layers: tuple[str, ...]
    activation: str
    classes: NDArray[Any] | None

    def inputs(self, x: NDArray[Any]) -> Floats:
        return x.reshape(len(x), -1).astype(float)

    def linear_layers(self, inputs: Floats) -> list[str]:
        return list(self.layers)

    def logits(self, weights: Weights, inputs: Floats) -> Floats:
        return self._forward(weights, inputs)[0]

    def reaches(self, weights: Weights, layer: str, inputs: Floats) -> bool:
        """Biases give the later layers an input."""
        return layer != self.layers[0] or bool(inputs.any())

    def directions(
        self, weights: Weights, layer: str, inputs: Floats, labels: NDArray[Any]
    ) -> Directions:
        return Directions.of(*self._gradients(weights, inputs, labels)[layer])

    def efficiency(
        self, trained: Weights, layer: str, inputs: Floats, labels: NDArray[Any], aim: Directions
    ) -> float:
        found = self._gradients(trained, inputs, labels)
        squares = [(a**2).sum(axis=1) * ((b**2).sum(axis=1) + 1) for a, b in found.values()]
        length, own = np.sqrt(np.sum(squares, axis=0)), found[layer]
        moved = (own.outputs * aim.outputs).sum(axis=1) * (own.inputs * aim.inputs).sum(axis=1)
        return float(np.mean(np.where(length < LONGEST_GRADIENT, moved / np.maximum(length, 1), 0)))

    def _forward(self, weights: Weights, inputs: Floats) -> tuple[Floats, dict[str, Floats]]:
        """The logits, and each layer's inputs."""
        values, given = inputs, dict[str, Floats]()
        for name in self.layers:
            values = ACTIVATIONS[self.activation][0](values) if given else values
            ones = np.ones((len(values), weights[name].shape[1] - values.shape[1]))
            given[name] = np.hstack([values, ones])
            values = given[name] @ weights[name].T
        return values, given

    def _gradients(
        self, weights: Weights, inputs: Floats, labels: NDArray[Any]
    ) -> dict[str, _Gradient]:
        logits, given = self._forward(weights, inputs)
        slopes, found = pull_on(logits, labels, self.classes), {}
        for name in reversed(self.layers):
            slopes = slopes[:, : len(weights[name])]
            found[name] = _Gradient(slopes, given[name])
            slopes = (slopes @ weights[name]) * ACTIVATIONS[self.activation][1](given[name])
        return found
