"""Finds what a running script can reach: modules, optimizers, arrays, generators, containers."""

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from dpaudit.audit.training.watch.hooks import is_users_file
from dpaudit.audit.training.watch.tensors import as_tensor

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
Read = Callable[[], Any]
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
_MOST_OBJECTS, _LONGEST = 60_000, 2_000
_ATOMS = {str, int, float, bool, bytes, type(None), torch.dtype, torch.device, range}
# These hold locks, threads or files, and nothing of training.
_OFF_LIMITS = ("dpaudit", "logging", "threading", "queue", "multiprocessing", "rich", "_io", "io")


class Inventory:
    """A bounded walk from some frames or objects. The shortest path to a thing names it."""

    def __init__(self, frames: Iterable[FrameType] = (), roots: Iterable[object] = ()) -> None:
        self.frames = list(frames)
        self.optimizers: list[Optimizer] = []
        self.generators: list[Any] = []
        self.containers: list[Any] = []
        self.names: dict[int, str] = {}
        """The path to each container and tensor, by its id."""
        self.cells: list[CellType] = []
        self.variables: dict[str, Read] = {}
        """Arrays of floats outside any module. They are read by path, as loops rebind them."""
        self.tensors: list[torch.Tensor] = []
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, Read] = {}
        self.models: list[nn.Module] = []
        self._modules: dict[nn.Module, str] = {}
        self._seen: set[int] = set()
        self._queue: deque[tuple[str, Any, Read | None]] = deque()
        for frame in self.frames:
            self._add_frame(frame)
        self._queue.extend(("step", root, None) for root in roots)
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            # An object that resists inspection must not break the user's run.
            with suppress(Exception):
                self._visit(*self._queue.popleft())
        self._name_models()

    @property
    def wrapped(self) -> list[nn.Module]:
        """The modules that the script has given Opacus, and so declared to be private."""
        return [one for one in self._modules if "autograd_grad_sample_hooks" in vars(one)]

    def _add_frame(self, frame: FrameType) -> None:
        users = is_users_file(frame.f_code.co_filename)
        if users:
            self._queue.append(("", frame.f_globals, partial(_same, frame.f_globals)))
        if frame.f_locals is not frame.f_globals:
            for name, value in list(frame.f_locals.items()):
                self._queue.append((name, value, partial(_local, frame, name) if users else None))

    def _visit(self, name: str, value: Any, read: Read | None) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.names[id(value)] = name
        if issubclass(kind, torch.Tensor | np.ndarray):
            self._visit_array(name, value, read)
        elif issubclass(kind, _GENERATORS):
            if not issubclass(kind, random.SystemRandom):
                self.generators.append(getattr(value, "bit_generator", value))
        elif issubclass(kind, dict | list | tuple | set | deque):
            self._visit_container(name, value, read)
        elif issubclass(kind, FunctionType | MethodType | partial | ModuleType | type):
            self._queue.extend((name, part, None) for part in self._parts_of_code(value))
        elif str(kind.__module__).partition(".")[0] not in _OFF_LIMITS:
            self._visit_object(name, value, read)

    def _visit_array(self, name: str, value: Any, read: Read | None) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        if read is not None and as_tensor(value) is not None:
            self.variables.setdefault(name, read)

    def _visit_container(self, name: str, value: Any, read: Read | None) -> None:
        if len(value) > _LONGEST:
            return
        if type(value) in _CONTAINERS:
            self.containers.append(value)
        for key, item in list(dict.items(value) if isinstance(value, dict) else enumerate(value)):
            if type(item) in _ATOMS or (type(key) is str and key.startswith("__")):
                continue
            named = type(key) in (str, int) and not isinstance(value, set)
            path = (f"{name}[{key!r}]" if name else str(key)) if named else name
            self._queue.append((path, item, partial(_item, read, key) if read and named else None))

    def _visit_object(self, name: str, value: Any, read: Read | None) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            self._modules[value] = name
        elif issubclass(kind, Optimizer):
            self.optimizers.append(value)
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        if type(attributes) is not dict or id(attributes) in self._seen:
            return
        self._seen.add(id(attributes))
        self.containers.append(attributes)
        self.names[id(attributes)] = name
        self._queue.append((name, kind, None))
        if issubclass(kind, nn.Module | Optimizer | Dataset):
            read = None
        for key, item in list(attributes.items()):
            if type(item) in _ATOMS:
                continue
            if not issubclass(kind, Dataset) or issubclass(type(item), (*_GENERATORS, Dataset)):
                self._queue.append((f"{name}.{key}", item, read and partial(_attribute, read, key)))

    def _parts_of_code(self, value: Any) -> Iterator[Any]:
        if isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, ModuleType):
            yield vars(value) if is_users_file(vars(value).get("__file__")) else None
        elif isinstance(value, type):
            yield dict(vars(value)) if _defined_by_user(value) else None
        elif is_users_file(value.__code__.co_filename):
            yield from (value.__globals__, value.__defaults__, value.__kwdefaults__)
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if cell != CellType():
                    self.cells.append(cell)
                    label = f"{value.__name__}.{name}"
                    self._queue.append((label, cell.cell_contents, partial(_contents, cell)))

    def _name_models(self) -> None:
        inner = {child for module in self._modules for child in module.children()}
        self.models = [module for module in self._modules if module not in inner]
        owned: set[int] = set()
        for model in self.models:
            prefix = self._modules[model].rpartition(".")[2] or "model"
            for path, module in model.named_modules(prefix=prefix):
                for key, parameter in module.named_parameters(path, recurse=False):
                    if id(parameter) not in owned and not nn.parameter.is_lazy(parameter):
                        self.parameters[_unused(key, self.parameters)] = parameter
                    owned.add(id(parameter))
                for key, buffer in module.named_buffers(recurse=False):
                    if id(buffer) not in owned:
                        label = _unused(f"{path}.{key}", self.buffers)
                        self.buffers[label] = partial(getattr, module, key, None)
                    owned.add(id(buffer))
        self._name_loose_parameters(owned)

    def _name_loose_parameters(self, owned: set[int]) -> None:
        """An optimizer may hold tensors that belong to no module."""
        names = {id(read()): name for name, read in self.variables.items()}
        for optimizer in self.optimizers:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if id(parameter) not in owned:
                    label = _unused(names.get(id(parameter), "parameter"), self.parameters)
                    self.parameters[label] = parameter
                    owned.add(id(parameter))
        self.variables = {n: read for n, read in self.variables.items() if id(read()) not in owned}


def _defined_by_user(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return kind.__module__ == "types" or is_users_file(
        getattr(module, "__dict__", {}).get("__file__")
    )


def _unused(name: str, taken: dict[str, Any]) -> str:
    name = name.replace("._module", "")
    while name in taken:
        name += "'"
    return name


def _same(value: Any) -> Any:
    return value


def _contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _local(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name)


def _attribute(read: Read, key: str) -> Any:
    return getattr(read(), key, None)


def _item(read: Read, key: Any) -> Any:
    container = read()
    if isinstance(container, dict):
        return dict.get(container, key)
    fits = isinstance(container, list | tuple | deque) and type(key) is int and key < len(container)
    return container[key] if fits else None
