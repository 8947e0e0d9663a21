"""Runs trials on a plain step(parameters, batch) function, in this process."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.gradients.dependence import Series
from dpaudit.attacks.gradients.step import Array, Batch, Channel, Kind, StepFailedError, Update
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.runtime.targets import failure
from dpaudit.audit.training.nesting import map_arrays, tensors_in, to_numpy
from dpaudit.audit.training.observe.inventory import Inventory
from dpaudit.audit.training.probe.batches import Sliced
from dpaudit.audit.training.probe.chance import Chance
from dpaudit.audit.training.probe.overflow import Overflows
from dpaudit.audit.training.tensors import to_floats


class StepFunction:
    """The user's function as a `Step`."""

    def __init__(self, step: Callable[..., Any], parameters: Any, records: Any) -> None:
        if not callable(step):
            raise InputError(f"The step is {step!r}. Give a function step(parameters, batch).")
        self._step, self.parameters, self.maker = step, parameters, Sliced(records)
        self.records, self.calls = self.maker.records, 0
        if self.records < 2:
            raise InputError(
                "The data must be arrays with the same length, of at least 2, along their "
                "first axis. Give an array, or a tuple or dict of arrays."
            )
        self.size = sum(array.size for _, array in _named(parameters))
        if not self.size:
            raise InputError("The parameters hold no array of floats. Give the model's weights.")
        inventory = Inventory(roots=[step])
        self.chance, self.models = Chance(inventory.generators), inventory.models
        self.types = {one.dtype for one in tensors_in(parameters)}
        self._takes = inspect.signature(step).parameters.keys() & {"rng", "seed"}
        self.takes_randomness = bool(self._takes)

    def __call__(self, batch: Batch, seed: int, /) -> Update:
        self.chance.reseed(seed)
        return self.run(batch, seed)[1]

    def excused(self, batch: Batch) -> bool | None:
        """Whether the canary makes the step overflow. None if it may, where that cannot be seen."""
        assert batch.canary is not None
        if self._overflows(batch) - self._overflows(Batch(batch.rows)):
            return True
        unseen = batch.canary.change != "none" and sys.modules.keys() & {"jax", "tensorflow"}
        return None if unseen else False

    def series(self, series: Series, /) -> Array:
        """Each step gets the parameters that the last one returned, but for those rewound."""
        start, rows, offered = self.parameters, [], 0
        names = {channel.name for channel in series.rewound}
        try:
            for batch, seed in series.steps:
                if seed is not None:
                    self.chance.reseed(seed)
                offered = _next_seed(offered) if seed is None else seed
                after, update = self.run(batch, offered)
                rows.append(series.read(update))
                self.parameters = _rewound(after, dict(_leaves(start)), names)
        finally:
            self.parameters = start
        return np.array(rows)

    def _overflows(self, batch: Batch) -> set[tuple[int, str]]:
        overflows = Overflows()
        self.run(batch, 0, overflows.noting())
        return overflows.places

    def run(
        self, batch: Batch, seed: int, watch: AbstractContextManager[Any] | None = None
    ) -> tuple[Any, Update]:
        self.calls += 1
        offers = {"rng": np.random.Generator(np.random.PCG64(seed)), "seed": seed % 2**31}
        given = map_arrays(_copy, self.parameters), self.maker.make(batch)
        try:
            with watch or np.errstate(all="ignore"):
                after = self._step(*given, **{name: offers[name] for name in self._takes})
        except Exception as error:
            raise StepFailedError(failure(error)) from error
        old, new = dict(_named(self.parameters)), dict(_named(after))
        if old.keys() != new.keys() or any(old[name].shape != new[name].shape for name in old):
            raise InputError(
                "The step must return the new parameters, in the form and shapes that it was given."
            )
        if not all(np.isfinite(values).all() for values in new.values()):
            raise StepFailedError("the new parameters are not finite")
        update = Update({Channel(Kind.WEIGHT, n): np.asarray(new[n] - old[n]) for n in old})
        counts = dict(_whole_numbers(self.parameters))
        for name, now in _whole_numbers(after):
            if name in counts and counts[name].shape == now.shape:
                update[Channel(Kind.BUFFER, name)] = np.asarray(now - counts[name])
        return after, update


def _leaves(tree: Any, name: str = "parameters") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(item, f"{name}[{key!r}]")
    else:
        yield name, tree


def _named(tree: Any) -> Iterator[tuple[str, Array]]:
    """Each array of floats, with the path to it."""
    for name, leaf in _leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield from [(name, to_floats(leaf))] if leaf.is_floating_point() else []
        elif (array := np.asarray(leaf)).dtype.kind == "f":
            yield name, array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _whole_numbers(tree: Any) -> Iterator[tuple[str, Array]]:
    """Counters, keys and flags. They are not trained, but may hold a statistic of the batch."""
    for name, leaf in _leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            continue
        if (array := to_numpy(leaf)).dtype.kind in "biu":
            yield name, array.astype(np.float64)


def _rewound(tree: Any, old: Mapping[str, Any], names: set[str], name: str = "parameters") -> Any:
    """`tree`, with the `old` leaves in the places that are named."""
    if isinstance(tree, Mapping):
        return {key: _rewound(item, old, names, f"{name}[{key!r}]") for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_rewound(item, old, names, f"{name}[{key}]") for key, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return old[name] if name in names else tree


def _next_seed(seed: int) -> int:
    """Not `seed + 1`, with which another series starts."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def _copy(array: Any) -> Any:
    """The step may work in place."""
    if isinstance(array, torch.Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy() if isinstance(array, np.ndarray) else array
