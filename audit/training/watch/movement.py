"""Notices updates by their effect, for loops that have no optimizer object."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dpaudit.attacks.gradients.step import Array
from dpaudit.audit.training.watch.inventory import Inventory, Read
from dpaudit.audit.training.watch.tensors import as_tensor, is_dense, sample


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
class WeightChange:
    """A tensor that changed. Its `owner` is a parameter, or the name of a variable."""

    owner: Any
    before: Array
    after: Array
    tensor: torch.Tensor


class Movement:
    """Compares samples of the script's weights between one batch and the next.

    A variable is a weight only if it was there before the loop: the loop's own `x` and `grads` also
    change at every batch.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Any, Read]] = []
        self._samples: list[Array | None] = []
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

    def rest(self) -> None:
        """Follow nothing, as an optimizer will report its own steps."""
        self._watched, self._samples, self._variables = [], [], set()

    def note_temporaries(self, inventory: Inventory) -> None:
        """At the second batch of a pass, whatever is new belongs to the loop's body."""
        self.temporaries |= inventory.variables.keys() - self._variables

    def reset(self) -> None:
        self._samples = [self._sample(read) for _, read in self._watched]

    def moves(self) -> list[WeightChange]:
        """What has changed since the last call: the parameters, or else the variables."""
        earlier = self._samples
        self.reset()
        moves = [
            WeightChange(owner, before, after, tensor)
            for (owner, read), before, after in zip(
                self._watched, earlier, self._samples, strict=True
            )
            if before is not None
            and after is not None
            and before.shape == after.shape
            and before.tobytes() != after.tobytes()
            and (tensor := as_tensor(read())) is not None
        ]
        return [move for move in moves if not isinstance(move.owner, str)] or moves

    @staticmethod
    def _sample(read: Read) -> Array | None:
        tensor = as_tensor(read())
        return None if tensor is None else sample(tensor)
