"""Which results are still noise. The rules are the same for every array library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.recording.log import SiteKind

_POINTS = 256
# Rounding in half precision is 0.4%, and any other change to noise is far larger.
_MISFIT = 0.01


class Operation(Enum):
    """What a function does with the noise that it is given."""

    ADD = auto()
    SCALE = auto()
    REARRANGE = auto()
    """Any other linear map that needs no further array, such as a slice, a cast or a sum."""
    PRODUCT = auto()
    """With a matrix."""
    COMPARE = auto()
    OTHER = auto()


@dataclass(eq=False)
class Source:
    """One call of a sampler, for as long as some array is made of it."""

    number: int
    site: int
    kind: SiteKind
    size: int
    points: Any
    """Some of its values, at a scale of 1."""
    values: Any
    """All or the first of them, until they are written down."""
    bounds: tuple[float, float] = (0.0, 1.0)
    key: int = 0
    multiplied: bool = False
    spent: bool = False
    """Whether the script computes with it, as with weights. It is then no noise."""


@dataclass(frozen=True, slots=True)
class Lineage:
    """The array is a linear map of the draws from `first` to `last`."""

    first: Source
    last: Source
    whole: bool = True
    """Whether it still has one value for each of a single draw."""
    product: bool = False

    @property
    def live(self) -> bool:
        return not (self.first.spent or self.last.spent)

    @property
    def is_noise(self) -> bool:
        """A draw that was multiplied with a matrix is weights, but the product may be noise."""
        weights = self.whole and self.first.multiplied
        return self.first.kind is not SiteKind.UNIFORM and not weights

    def gain(self, noise: Any) -> float:
        """By what `noise` is a multiple of the draw, with its sign, or NaN."""
        if not self.whole or not (total := float(self.first.points @ self.first.points)):
            return np.nan
        seen = points_of(noise)
        gain = float(seen @ self.first.points) / total
        misfit = np.linalg.norm(seen - gain * self.first.points)
        return gain if misfit <= _MISFIT * abs(gain) * total**0.5 else np.nan


def points_of(values: Any) -> Any:
    """A few, spread over a flat array."""
    return values[:: max(1, len(values) // _POINTS)].astype(np.float64)


def lineage_after(
    operation: Operation, lineages: Sequence[Lineage], others: Sequence[int], size: int
) -> Lineage | None:
    """That of a result with `size` values. `others` has the size of each operand that is no noise.

    An addition comes here only if it is of noise to noise, or spreads one draw over several values.
    """
    first = min((one.first for one in lineages), key=lambda source: source.number)
    last = max((one.last for one in lineages), key=lambda source: source.number)
    product, arrays = any(one.product for one in lineages), any(other > 1 for other in others)
    whole = first is last and size == first.size and all(one.whole for one in lineages)
    result = Lineage(first, last, whole, product)
    # Weighing each of several draws, as a buffer of earlier noise is, comes to a product.
    weighs = operation is Operation.SCALE and arrays and not whole
    if (operation is Operation.PRODUCT or weighs) and len(lineages) == 1:
        first.multiplied = True
        return replace(result, whole=False, product=True)
    if first.kind is SiteKind.UNIFORM and operation is not Operation.REARRANGE:
        first.bounds = (np.nan, np.nan)  # Perhaps weights, but no coins any more.
    if operation is Operation.PRODUCT and len({one.first for one in lineages}) > 1:
        for one in lineages:  # Weights that meet made-up inputs, or other weights.
            one.first.spent = one.last.spent = True
    if {one.first.kind for one in lineages} != {first.kind}:
        return None
    if operation is Operation.REARRANGE or (operation is Operation.ADD and not arrays):
        return result
    if operation is Operation.SCALE and len(lineages) == 1:
        return result
    if product or arrays:
        first.spent = last.spent = True
    return None
