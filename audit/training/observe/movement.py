"""Notices updates by their effect, for loops that have no optimizer object."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dpaudit.audit.training.observe.inventory import Inventory, Read, as_tensor, is_dense

_SAMPLE, _SKETCHED_TENSORS = 512, 12


def sample(tensor: torch.Tensor, size: int = _SAMPLE) -> NDArray[Any]:
    """A copy of at most `size` coordinates, spread over the tensor."""
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    return to_array(flat[:: max(1, len(flat) // size) | 1][:size])


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A copy on the CPU, in single precision at least."""
    kind = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return tensor.detach().to("cpu", kind, copy=True).numpy()


def sketch(samples: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """One short vector that stands for a whole update."""
    parts = [part for part, _ in zip(samples, range(_SKETCHED_TENSORS), strict=False)]
    return np.concatenate(parts).astype(np.float32) if parts else np.zeros(0, dtype=np.float32)


def _may_be_weights(tensor: torch.Tensor | None) -> bool:
    """Not a running total, nor a large view of the data, which sampling would copy."""
    if tensor is None or tensor.ndim == 0 or tensor.numel() == 0:
        return False
    return tensor.is_contiguous() or tensor.numel() < 2**16


def _views_of_parameters(inventory: Inventory) -> set[str]:
    """A torch.func loop trains a dict of detached parameters, whatever optimizers lie about."""
    memory = {p.data_ptr() for p in inventory.parameters.values() if is_dense(p)}
    items = ((name, read()) for name, read in inventory.variables.items() if name.endswith("]"))
    return {
        name
        for name, item in items
        if type(item) is torch.Tensor and is_dense(item) and item.data_ptr() in memory
    }


@dataclass(frozen=True)
class Move:
    """A tensor that changed. Its `owner` is a parameter, or the name of a variable."""

    owner: Any
    before: NDArray[Any]
    after: NDArray[Any]


class Movement:
    """Compares samples of the script's weights between one batch and the next.

    A variable is a weight only if it was there before the loop: the loop's own `x` and `grads` also
    change at every batch.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Any, Read]] = []
        self._samples: list[NDArray[Any] | None] = []
        self._variables: set[str] = set()
        self._views: set[str] = set()
        self.temporaries: set[str] = set()

    def follow(self, inventory: Inventory) -> None:
        """Start from here, at the first batch of a pass."""
        self._variables = set(inventory.variables)
        self._watched = [(p, partial(torch.detach, p)) for p in inventory.parameters.values()]
        self._views |= _views_of_parameters(inventory)
        for name, read in inventory.variables.items():
            eligible = name in self._views or not inventory.optimizers
            if eligible and name not in self.temporaries and _may_be_weights(as_tensor(read())):
                self._watched.append((name, read))
        self.reset()

    def note_temporaries(self, inventory: Inventory) -> None:
        """At the second batch of a pass, whatever is new belongs to the loop's body."""
        self.temporaries |= inventory.variables.keys() - self._variables

    def reset(self) -> None:
        self._samples = [self._sample(read) for _, read in self._watched]

    def moves(self) -> list[Move]:
        """What has changed since the last call: the parameters, or else the variables."""
        earlier = self._samples
        self.reset()
        moves = [
            Move(owner, before, after)
            for (owner, _), before, after in zip(self._watched, earlier, self._samples, strict=True)
            if before is not None
            and after is not None
            and before.shape == after.shape
            and before.tobytes() != after.tobytes()
        ]
        return [move for move in moves if not isinstance(move.owner, str)] or moves

    @staticmethod
    def _sample(read: Read) -> NDArray[Any] | None:
        tensor = as_tensor(read())
        return None if tensor is None else sample(tensor)
