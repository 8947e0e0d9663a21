"""Puts a script back as it was before a step, and reads what a step changed."""

import ctypes
import math
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FrameType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from dpaudit.attacks.gradients.carry import KeptValue, KeptValues
from dpaudit.attacks.gradients.step import Array, ChannelKind, StepChannel, Update
from dpaudit.audit.training.arrays import to_numpy
from dpaudit.audit.training.watch.accountants import is_private_optimizer
from dpaudit.audit.training.watch.hooks import LoopCounter, is_users_file, script_frames
from dpaudit.audit.training.watch.inventory import Inventory
from dpaudit.audit.training.watch.tensors import as_tensor, is_dense, sample, to_floats

# Where the gradients carry the release, a sample of any larger tensor shows enough of it.
_MOST_COORDINATES = 2**16
# A larger array that needs no gradient is the data.
_LARGEST_VARIABLE = 2**21
# For weights that start at 0.
_LEAST_PUSH = 0.1
_LARGEST_KEPT, _MOST_ITEMS, _DEEPEST = 2**20, 256, 3


class Snapshot:
    """Tensors, containers, attributes and local variables.

    State inside compiled code is mostly beyond it, so callers check that a trial repeats.
    """

    def __init__(self, inventory: Inventory, temporaries: set[str]) -> None:
        self._inventory = inventory
        self._counters = [(counter, counter.count) for counter in LoopCounter.alive]
        self.ignored: set[Optimizer] = set()
        """Optimizers whose state and settings are no part of the release."""
        self.names = {id(parameter): name for name, parameter in inventory.parameters.items()}
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._readers: dict[StepChannel, tuple[Callable[[], Any], torch.Tensor]] = {}
        self._note_channels(temporaries)
        for tensor in inventory.tensors:
            if is_dense(tensor) and tensor.numel() <= _MOST_COORDINATES:
                self._keep(tensor)
        leaves = [*inventory.parameters.values(), *(t for t in inventory.tensors if _is_weight(t))]
        self._gradients = [(leaf, leaf.grad, leaf.requires_grad) for leaf in leaves]
        for _, gradient, _ in self._gradients:
            if gradient is not None and is_dense(gradient):
                self._keep(gradient)
        containers = [*inventory.containers, *map(vars, leaves)]
        self._containers = [(container, container.copy()) for container in containers]
        self._cells = [(cell, cell.cell_contents) for cell in inventory.cells]
        self._locals = {
            frame: dict(frame.f_locals)
            for frame in inventory.frames
            if is_users_file(frame.f_code.co_filename) and frame.f_locals is not frame.f_globals
        }
        self._clip_norms, self._settings = self._read_clip_norms(), self._read_settings()

    def restore(self) -> None:
        for container, saved in self._containers:
            if container or saved:
                _refill(container, saved)
        for cell, contents in self._cells:
            cell.cell_contents = contents
        for counter, count in self._counters:
            counter.count = count
        for frame in script_frames():
            if frame in self._locals:
                _set_locals(frame, self._locals[frame])
        for tensor, saved in self._values.values():
            # Expanded views cannot be written to, and so cannot have changed either.
            with suppress(RuntimeError):
                if tensor.requires_grad or _may_differ(tensor, saved):
                    tensor.data.copy_(saved)
        for leaf, gradient, requires_grad in self._gradients:
            leaf.requires_grad_(requires_grad).grad = gradient

    def rewind(self, channels: Collection[StepChannel]) -> None:
        """Set the weights and these channels back, and leave all else as the last step left it."""
        for channel, (read, saved) in self._readers.items():
            if channel.kind is ChannelKind.WEIGHT or channel in channels:
                now = as_tensor(read())
                if now is not None and now.shape == saved.shape and _may_differ(now, saved):
                    with suppress(RuntimeError):  # An expanded view.
                        now.data.copy_(saved)

    def disturb(self, names: Collection[str]) -> None:
        """Move these weights by about their own size, without drawing a random number."""
        for name in names:
            kind = (
                ChannelKind.WEIGHT
                if (ChannelKind.WEIGHT, name) in self._readers
                else ChannelKind.VARIABLE
            )
            weight = torch.as_tensor(self._readers[StepChannel(kind, name)][0]()).detach()
            push = torch.arange(1.0, weight.numel() + 1).sin().reshape(weight.shape).to(weight)
            weight.add_(push, alpha=max(float(weight.abs().max()), _LEAST_PUSH))

    def kept(self) -> KeptValues:
        """The plain values that differ from the snapshot's, by place."""
        found = {place: _kept_value(name, value) for place, name, value in self._changed()}
        return {place: one for place, one in found.items() if one is not None}

    def plant(self, kept: KeptValues) -> None:
        """Put values back in the places where `kept` found them."""
        places: Mapping[Any, Any] = kept
        for (kind, index, key), one in places.items():
            value = one.value
            if kind == "item":
                self._containers[index][0][key] = value
            elif kind == "contents":
                _refill(self._containers[index][0], value)
            elif kind == "cell":
                self._cells[index][0].cell_contents = value
            elif kind == "tensor":
                with suppress(RuntimeError):  # It had another shape.
                    self._values[index][0].data.copy_(value)
            elif (frame := list(self._locals)[index]) in script_frames():
                _set_locals(frame, {key: value})

    def _changed(self) -> Iterator[tuple[Hashable, str, Any]]:
        """What the script has since replaced, such as a finished sum, is no longer its state."""
        names, now = self._inventory.names, Inventory(script_frames()).names
        for index, (container, saved) in enumerate(self._containers):
            if (name := names.get(id(container), "")) != now.get(id(container), ""):
                continue
            if isinstance(container, dict):
                for key in _rebound(container, saved):
                    yield ("item", index, key), name or str(key), container[key]
            elif list(map(id, container)) != list(map(id, saved)):
                yield ("contents", index, None), name, container
        for index, (cell, contents) in enumerate(self._cells):
            if cell != CellType() and cell.cell_contents is not contents:
                yield ("cell", index, None), "a variable of a closure", cell.cell_contents
        for index, (frame, saved) in enumerate(self._locals.items()):
            variables = frame.f_locals
            for key in _rebound(variables, saved):
                yield ("local", index, key), str(key), variables[key]
        for index, (tensor, saved) in self._values.items():
            held = index in names and names[index] == now.get(index) and not tensor.requires_grad
            if held and _may_differ(tensor, saved) and not torch.equal(tensor, saved):
                yield ("tensor", index, None), names[index].partition("[")[0], tensor

    def changes(self, gradients: Mapping[str, Array], *, variables: bool) -> Update:
        """`gradients` reached an optimizer. If there are any, `variables` may be left out."""
        update = Update(
            {StepChannel(ChannelKind.GRADIENT, name): one for name, one in gradients.items()}
        )
        for channel, (read, saved) in self._readers.items():
            if gradients and channel.kind is ChannelKind.VARIABLE and not variables:
                continue
            now = read()
            now = now.detach() if isinstance(now, torch.Tensor) else as_tensor(now)
            if now is None or now.shape != saved.shape or not _may_differ(now, saved):
                continue
            view = _view if gradients else to_floats
            if (change := np.asarray(view(now) - view(saved))).any():
                update[channel] = change
        for optimizer in self._inventory.optimizers:
            if not is_private_optimizer(optimizer) and optimizer not in self.ignored:
                update |= self._optimizer_state(optimizer)
        for place, (now, before) in enumerate(
            zip(self._read_clip_norms(), self._clip_norms, strict=True)
        ):
            if now != before and min(now, before) > 0:
                name = "the adaptive clip norm" + "'" * place
                update[StepChannel(ChannelKind.CLIP_NORM, name)] = np.array(
                    [math.log(now / before)]
                )
        for name, value in self._read_settings().items():
            if value != (before := self._settings.get(name, value)):
                update[StepChannel(ChannelKind.SETTING, name)] = np.array([value - before])
        return update

    def _note_channels(self, temporaries: set[str]) -> None:
        inventory = self._inventory
        for name, parameter in inventory.parameters.items():
            self._readers[StepChannel(ChannelKind.WEIGHT, name)] = (
                parameter.detach,
                self._keep(parameter),
            )
        for name, read in inventory.buffers.items():
            if is_dense(read()):
                self._readers[StepChannel(ChannelKind.BUFFER, name)] = read, self._keep(read())
        for name, read in inventory.variables.items():
            value = read()
            tensor = value if isinstance(value, torch.Tensor) else as_tensor(value)
            if tensor is None or name in temporaries:
                continue
            if _is_weight(tensor):
                self._readers[StepChannel(ChannelKind.WEIGHT, name)] = read, self._keep(tensor)
            elif tensor.numel() <= _LARGEST_VARIABLE and not tensor.requires_grad:
                self._readers[StepChannel(ChannelKind.VARIABLE, name)] = read, self._keep(tensor)
        for optimizer in inventory.optimizers:
            for state in optimizer.state.values():
                for value in state.values() if isinstance(state, dict) else ():
                    if isinstance(value, torch.Tensor) and is_dense(value):
                        self._keep(value)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._values:
            if _is_weight(tensor) and tensor.is_cpu and tensor.untyped_storage().is_shared():
                # The real run sees shared memory too.
                tensor.data = tensor.data.clone()
            self._values[id(tensor)] = tensor, tensor.detach().clone()
        return self._values[id(tensor)][1]

    def _optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[StepChannel, Array]:
        return {
            StepChannel(ChannelKind.OPTIMIZER, f"{key} of {self.names[id(parameter)]}"): _view(
                value
            )
            for parameter, state in optimizer.state.items()
            if id(parameter) in self.names and isinstance(state, dict)
            for key, value in state.items()
            if key != "step" and isinstance(value, torch.Tensor) and is_dense(value)
        }

    def _read_clip_norms(self) -> list[float]:
        private: list[Any] = list(filter(is_private_optimizer, self._inventory.optimizers))
        return [float(optimizer.max_grad_norm) for optimizer in private]

    def _read_settings(self) -> dict[str, float]:
        inner = [one for one in self._inventory.optimizers if not is_private_optimizer(one)]
        return {
            f"the optimizer's {key}" + "'" * place: float(value)
            for place, (one, group) in enumerate((o, g) for o in inner for g in o.param_groups)
            for key, value in group.items()
            if one not in self.ignored and _is_number(value) and math.isfinite(value)
        }


def _is_number(value: Any) -> bool:
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return is_scalar_tensor or isinstance(value, int | float | np.number)


def _rebound(now: Mapping[Any, Any], saved: Mapping[Any, Any]) -> list[Any]:
    keys = [key for key in list(now) if type(key) in (str, int)]
    return [key for key in keys if key not in saved or now[key] is not saved[key]]


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and is_dense(tensor)


def _may_differ(now: torch.Tensor, saved: torch.Tensor) -> bool:
    """A sample spares copying a large frozen layer at every trial."""
    return now.numel() <= _MOST_COORDINATES or not np.array_equal(sample(now), sample(saved))


def _view(tensor: torch.Tensor) -> Array:
    return (
        sample(tensor, _MOST_COORDINATES)
        if tensor.numel() > _MOST_COORDINATES
        else to_floats(tensor)
    )


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(saved)
    else:
        container.extend(saved)


def _set_locals(frame: FrameType, saved: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in saved.items():
        variables[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _kept_value(name: str, value: Any) -> KeptValue | None:
    """None for anything but small numbers, arrays, and containers of them."""
    with suppress(TypeError):
        plain = _plain(value)
        return KeptValue(name, _digest(plain), plain)
    return None


def _plain(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float) or issubclass(kind, np.number):
        return value
    if kind is torch.Tensor and is_dense(value) and value.numel() <= _LARGEST_KEPT:
        return value.detach().clone()
    if kind is np.ndarray and value.dtype.kind in "biuf" and value.size <= _LARGEST_KEPT:
        return value
    if kind not in (dict, list, tuple, deque) or len(value) > _MOST_ITEMS or depth == _DEEPEST:
        raise TypeError("Not a plain value.")
    if kind is not dict:
        items = [_plain(item, depth + 1) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if not all(type(key) in (str, int) for key in value):
        raise TypeError("Not a plain value.")
    return {key: _plain(item, depth + 1) for key, item in value.items()}


def _digest(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        value = to_numpy(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, dict | list | tuple | deque):
        return tuple(map(_digest, value.values() if isinstance(value, dict) else value))
    return repr(value)
