"""Tells whose records the model was run on before an update, without changing what it does."""

from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from dpaudit.audit.training.nesting import tensors_in
from dpaudit.audit.training.observe.log import Population, Reach
from dpaudit.audit.training.tensors import is_dense

_MOST_REMEMBERED, _MOST_COMPARED, _VALUES = 512, 4096, 64
_FEWEST_MATCHES, _DISTINCT = 3, 0.9


class Inputs:
    """Compares what modules were given with rows that the loaders handed out."""

    def __init__(self) -> None:
        self._given: deque[torch.Tensor] = deque(maxlen=4)
        self._rows: dict[Population, list[int]] = {}
        self._storages: dict[int, Population] = {}

    def attach(self) -> None:
        register_module_forward_pre_hook(self._note)

    def batch_handed(self, population: Population, batch: Any) -> None:
        self._given.clear()
        tensors = tensors_in(batch)
        with suppress(Exception):  # An unusual tensor must not break the user's run.
            self._storages = {one.untyped_storage().data_ptr(): population for one in tensors}
            if len(rows := self._rows.setdefault(population, [])) < _MOST_REMEMBERED:
                rows += _row_hashes(max(tensors, key=torch.numel))

    def since_last_update(self) -> Reach | None:
        """None if no module was run, or its input cannot be read."""
        given = list(self._given)
        self._given.clear()
        with suppress(Exception):
            if given:
                known = next(filter(None, map(self._population_of, given)), None)
                return Reach(known, len(given[-1]))
        return None

    def _note(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and not torch.compiler.is_compiling() and torch.is_grad_enabled():
            first = arguments[0]
            if type(first) is torch.Tensor and not first.requires_grad and first.ndim:
                self._given.append(first)

    def _population_of(self, given: torch.Tensor) -> Population | None:
        if (population := self._storages.get(given.untyped_storage().data_ptr())) is not None:
            return population
        hashes = set(_row_hashes(given))
        for population, rows in self._rows.items():
            # In a table of few distinct rows, other people have the same ones.
            telling = len(set(rows)) > _DISTINCT * min(len(rows), _size(population) / 2)
            if telling and len(hashes.intersection(rows)) >= _FEWEST_MATCHES:
                return population
        return None


def _size(population: Population) -> int:
    return _MOST_REMEMBERED if population.identities is None else len(population.identities)


def _row_hashes(tensor: torch.Tensor) -> list[int]:
    if not is_dense(tensor) or not tensor.numel() or not tensor.ndim:
        return []
    rows = tensor.detach()[:_MOST_COMPARED].reshape(min(len(tensor), _MOST_COMPARED), -1)
    values = rows[:, :: max(1, rows.shape[1] // _VALUES) | 1].to("cpu", torch.float32).numpy()
    return [hash(row.tobytes()) for row in values]
