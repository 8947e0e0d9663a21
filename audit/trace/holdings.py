"""The numbers that a target's code spells out, and whether it holds any others."""

import ast
import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from dpaudit.audit.core.sources import is_users, syntax_nodes

_MOST_ITEMS, _MOST_OBJECTS = 200, 2000


@dataclass
class Holdings:
    """What a target could compare a record with, or make a scale from."""

    written: dict[float, None] = field(default_factory=dict)
    """Numbers in its source or its arguments."""
    held: dict[float, None] = field(default_factory=dict)
    """Numbers in its globals and closures, which may have been worked out from the data."""
    opaque: bool = False
    """Whether it holds an object that was not looked into."""
    _seen: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Any) -> "Holdings":
        holdings = cls()
        holdings._add(target, holdings.held)
        return holdings

    def shows(self, scale: float) -> bool:
        """Whether a scale that is the same on all tables must be the code's own."""
        only_written = not self.opaque and self.held.keys() <= self.written.keys()
        return only_written or scale == 0 or any(math.isclose(scale, n) for n in self.written)

    def _add(self, value: Any, numbers: dict[float, None]) -> None:
        if isinstance(value, int | float | np.integer | np.floating):
            numbers.update(dict.fromkeys([float(value)] if -1e15 < value < 1e15 else ()))
        elif id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
            self._seen[id(value)] = value
            self._enter(value, numbers)

    def _enter(self, value: Any, numbers: dict[float, None]) -> None:
        parts: Any = ()
        if isinstance(value, partial):
            self._add((value.args, value.keywords), self.written)
            parts = [value.func]
        elif isinstance(value, FunctionType):
            parts = self._of_function(value)
        elif isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | range):
            parts = value[: _MOST_ITEMS + 1] if isinstance(value, range) else list(value)
        elif isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
            parts = value.ravel().tolist()
        elif hasattr(type(value), "command"):
            for file in value.command:
                self._of_source(Path(file))
        else:
            inert = str | bytes | type | ModuleType | np.random.Generator | np.random.RandomState
            self.opaque |= not (
                value is None or isinstance(value, inert) or inspect.isroutine(value)
            )
        self.opaque |= len(parts) > _MOST_ITEMS
        for part in parts[:_MOST_ITEMS]:
            self._add(part, numbers)

    def _of_function(self, function: FunctionType) -> list[Any]:
        if not is_users(sys.modules.get(function.__module__)):
            return []
        codes = list(_codes(function.__code__))
        constants = [one for code in codes for one in code.co_consts if not inspect.iscode(one)]
        self._add(constants, self.written)
        self._of_source(Path(function.__code__.co_filename))
        names = [name for code in codes for name in code.co_names]
        cells = inspect.getclosurevars(function).nonlocals.values()
        named = (function.__globals__[name] for name in names if name in function.__globals__)
        return [*cells, *named, function.__defaults__, function.__kwdefaults__]

    def _of_source(self, file: Path) -> None:
        if file in self._seen:
            return
        self._seen[file] = None
        for node in syntax_nodes(file):
            if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
                self._add(node.value, self.written)
                self._add(-node.value, self.written)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
