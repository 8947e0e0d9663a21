"""One training step as the gradient attacks see it: a batch and a seed in, tensors out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.gradients.canaries import Canary

Array = NDArray[Any]


class ChannelKind(StrEnum):
    """Where a tensor was read."""

    GRADIENT = "gradient"
    """What reached the optimizer."""
    WEIGHT = "parameter"
    BUFFER = "buffer"
    OPTIMIZER = "optimizer state"
    VARIABLE = "variable"
    """An array outside any module, which may be a weight or a mere metric."""
    CLIP_NORM = "clip norm"
    SETTING = "setting"
    """A number that steers an optimizer, such as its learning rate."""


class StepChannel(NamedTuple):
    """One tensor that a step may change."""

    kind: ChannelKind
    name: str


class Update(dict[StepChannel, Array]):
    """What one step changed. A channel that did not change reads as 0."""

    def __missing__(self, channel: StepChannel) -> Array:
        return np.zeros((), dtype=np.float32)

    def minus(
        self, other: "Update", channels: Iterable[StepChannel], scale: float = 1.0
    ) -> "Update":
        """`self / scale - other`, on `channels`."""
        if scale == 1:
            return Update({channel: self[channel] - other[channel] for channel in channels})
        return Update({channel: self[channel] / scale - other[channel] for channel in channels})

    def along(self, direction: Mapping[StepChannel, Array]) -> float:
        """The inner product with `direction`."""
        return sum(dot(self[channel], weights) for channel, weights in direction.items())


@dataclass(frozen=True)
class Batch:
    """Rows of the user's data by number, and perhaps copies of a canary."""

    rows: tuple[int, ...]
    canary: Canary | None = None
    copies: int = 1
    scale: float = 1.0
    """What the inputs of the rows are multiplied by."""

    def plus(self, canary: Canary, copies: int = 1) -> "Batch":
        return Batch(self.rows, canary, copies, self.scale)

    def without_canary(self) -> "Batch":
        return Batch(self.rows, scale=self.scale)


class StepFailedError(Exception):
    """The step crashed on this batch, or gave numbers that are not finite."""


class StepSkippedError(StepFailedError):
    """The loop did not make its update from this batch."""


class Step(Protocol):
    """Runs from the same state at every call. Equal seeds give equal noise where that can be."""

    def __call__(self, batch: Batch, seed: int, /) -> Update: ...


def dot(first: Array, second: Array) -> float:
    """An inner product that neither overflows nor loses digits over millions of terms."""
    if first.shape != second.shape:
        first, second = np.broadcast_arrays(first, second)
    return float(np.einsum("i,i", first.ravel(), second.ravel(), dtype=np.float64))


def norm(values: Array) -> float:
    return float(np.sqrt(dot(values, values)))


def cosine(first: Array, second: Array) -> float:
    """0 where either has no length."""
    lengths = norm(first) * norm(second)
    return dot(first, second) / lengths if lengths else 0.0


def sign_score(first: Array, second: Array) -> float:
    """A self-normalised inner product z, with P(|z| > t) ≤ 2·exp(−t²/2) by Hoeffding's bound.

    That holds whatever `second` is, if the signs of `first` are fair and independent of it.
    """
    products = first.astype(np.float64) * second
    return float(products.sum()) / norm(products) if products.any() else 0.0
