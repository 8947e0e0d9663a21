"""Puts stand-ins in the place of libraries' functions while the target runs."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Site = tuple[Any, str, Callable[[Any], Any]]
"""A module or class, a name in it, and what makes the stand-in from the original."""
Method = tuple[type, str, Any]
_ABSENT = object()


@contextmanager
def replaced(home: Any, name: str, value: Any) -> Iterator[None]:
    """One attribute has another value meanwhile."""
    before = getattr(home, name)
    try:
        setattr(home, name, value)
        yield
    finally:
        setattr(home, name, before)


def write_methods(methods: list[Method]) -> None:
    """NumPy's generators are C types, which refuse `setattr`.

    Swapping the instances would miss any that the audit cannot reach, and a missed draw can make
    correct code look as if it had no noise. So write to the type's dictionary, and tell Python.
    """
    spaces = {kind: gc.get_referents(vars(kind))[0] for kind in {kind for kind, _, _ in methods}}
    for kind, name, value in methods:
        if value is _ABSENT:
            spaces[kind].pop(name, None)
        else:
            spaces[kind][name] = value
    for kind in spaces:
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


@contextmanager
def replaced_methods(methods: list[Method]) -> Iterator[None]:
    originals = [(kind, name, vars(kind).get(name, _ABSENT)) for kind, name, _ in methods]
    try:
        write_methods(methods)
        yield
    finally:
        write_methods(originals)


@cache
def looked_up_afresh(bound: Any) -> Callable[..., Any]:
    """For a function such as `np.random.laplace`, a method that was bound before any stand-in."""

    @wraps(bound)
    def method(*args: Any, **keywords: Any) -> Any:
        return getattr(bound.__self__, bound.__name__)(*args, **keywords)

    return method


class ImportHook:
    """In `sys.meta_path`, it calls a module's actions as soon as that has been imported."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.actions else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            for action in self.actions.pop(name, []):
                action()

        loader.exec_module = execute_then_act
        return spec


class Patch:
    """Also covers each module where `from library import name` has put an original."""

    def __init__(self, sites: Callable[[], Iterable[Site]]) -> None:
        self._sites = sites
        self._modules = 0
        self._places: list[tuple[Any, str, Any, Any]] = []
        self._depth = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The places are looked up again only once more modules have been imported."""
        if not self._depth and self._modules != len(sys.modules):
            self._places, self._modules = _places(list(self._sites())), len(sys.modules)
        places = [] if self._depth else self._places
        places = [place for place in places if vars(place[0]).get(place[1]) is place[2]]
        self._depth += 1
        try:
            for home, name, _, stand_in in places:
                setattr(home, name, stand_in)
            yield
        finally:
            self._depth -= 1
            for home, name, original, _ in places:
                setattr(home, name, original)


def _places(sites: list[Site]) -> list[tuple[Any, str, Any, Any]]:
    stand_ins = {id(getattr(home, name)): make(getattr(home, name)) for home, name, make in sites}
    # A library's own modules keep the originals, by which it tests types and pickles.
    owners = {"dpaudit", "numpy", "torch", "jax", *sys.stdlib_module_names}
    importers = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name.partition(".")[0] not in owners
    ]
    homes = {id(home): home for home in (*(home for home, _, _ in sites), *importers)}
    return [
        (home, name, value, stand_ins[id(value)])
        for home in (homes.values() if sites else ())
        for name, value in list(vars(home).items())
        if id(value) in stand_ins
    ]
