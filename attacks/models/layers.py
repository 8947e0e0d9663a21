"""Canaries whose gradients fall in one linear layer of a network, each in a direction of its own.

There a record's gradient is the outer product of the layer's input and its output's gradient. So
two thin matrices hold the directions of many records, and the angles between them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models.signals import Floats

Weights = Mapping[str, NDArray[Any]]
"""By name. Those of a linear layer have a row for each output."""

# The sum of a canary's squared cosines with all others. At μ = 1 it costs the attack 2% of μ.
CROSSTALK = 0.15
# A record whose output's gradient is shorter than this is nearly learnt.
_LEAST_ERROR = 0.3
# Longer gradients are near overflow in single precision, once they are squared.
LONGEST_GRADIENT = 1e15


class Directions(NamedTuple):
    """The way in which each record moves a layer's weights. Rows have length 1, or else 0."""

    outputs: NDArray[np.float32]
    inputs: NDArray[np.float32]

    @classmethod
    def of(cls, outputs: NDArray[Any], inputs: NDArray[Any]) -> "Directions":
        """From the gradients of the layer's outputs, and its inputs."""
        return cls(_unit_rows(outputs), _unit_rows(inputs))

    def take(self, which: NDArray[Any]) -> "Directions":
        return Directions(self.outputs[which], self.inputs[which])

    def along(self, weights: NDArray[Any]) -> Floats:
        """How far the layer's weights reach in each direction."""
        matrix = weights.astype(float)
        return np.asarray(np.sum((self.outputs @ matrix) * self.inputs, axis=1))

    def cosines(self) -> NDArray[np.float32]:
        """Between every two of them."""
        return (self.outputs @ self.outputs.T) * (self.inputs @ self.inputs.T)

    def agreement(self, other: "Directions") -> NDArray[np.float32]:
        """The cosine of each with its counterpart."""
        outputs, inputs = (np.sum(a * b, axis=1) for a, b in zip(self, other, strict=True))
        return np.asarray(outputs * inputs)


def nearly_orthogonal(directions: Directions, most: int) -> NDArray[np.intp]:
    """Greedily, as many of them as disturb one another little."""
    squares = directions.cosines() ** 2
    crosstalk, chosen = np.where(squares.diagonal() > 0.5, 0.0, np.inf), list[int]()
    while len(chosen) < most and crosstalk.min(initial=np.inf) <= CROSSTALK:
        # Rounded, so that the last digits of a product decide no tie.
        chosen.append(int(crosstalk.round(4).argmin()))
        crosstalk += squares[chosen[-1]]
    return np.array(chosen, dtype=np.intp)


class Network(Protocol):
    """A model that can be asked with other weights than its own."""

    def inputs(self, x: NDArray[Any]) -> Any:
        """What its first layer gets when the model is asked about `x`."""

    def linear_layers(self, inputs: Any) -> list[str]:
        """The names of the weights of those that are used once, on a row for each record."""

    def logits(self, weights: Weights, inputs: Any) -> Floats:
        """From before any softmax."""

    def reaches(self, weights: Weights, layer: str, inputs: Any) -> bool:
        """Whether these records give the layer any input, without which it has no gradient."""

    def directions(
        self, weights: Weights, layer: str, inputs: Any, labels: NDArray[Any]
    ) -> Directions:
        """Those in which these records move the layer."""

    def efficiency(
        self, trained: Weights, layer: str, inputs: Any, labels: NDArray[Any], aim: Directions
    ) -> float:
        """The mean part of a clip norm of 1 by which these records move the layer along `aim`."""


def pull_on(logits: Floats, labels: NDArray[Any], classes: NDArray[Any] | None) -> Floats:
    """The way in which the usual losses move each record's logits, unless it is learnt."""
    values = np.nan_to_num(logits)
    if classes is None:
        pull = np.sign(labels[:, None] - values)
    elif (width := values.shape[1]) == 1:
        pull = (labels == classes[-1])[:, None] - special.expit(values)
    else:
        columns = classes if width == len(classes) else np.arange(width)
        pull = (labels[:, None] == columns) - special.softmax(values, axis=1)
    pull[np.linalg.norm(pull, axis=1) < _LEAST_ERROR] = 0
    return np.asarray(pull)


def as_array(tensor: Any) -> NDArray[Any]:
    """A torch tensor's values, without a copy where NumPy has its type."""
    tensor = tensor.detach().cpu()
    return np.asarray((tensor.float() if tensor.element_size() < 4 else tensor).numpy())


def _unit_rows(values: NDArray[Any]) -> NDArray[np.float32]:
    rows = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return np.asarray(rows / lengths, dtype=np.float32)
