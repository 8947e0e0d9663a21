"""Puts the stand-ins and the adapters in place for the length of one run."""

import ctypes
import gc
import importlib
import pkgutil
import random
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce, wraps
from typing import Any

import numpy as np

from dpaudit.audit.runtime.patching import Patch, Site, replaced
from dpaudit.audit.trace import adapters, samplers
from dpaudit.audit.trace.adapter import REPLACEMENTS
from dpaudit.audit.trace.additions import gathering

Method = tuple[type, str, Any]
_ABSENT = object()


@contextmanager
def draws_owned(*, follows_noise: bool = False) -> Iterator[None]:
    """Meanwhile every generator, wherever the target keeps it, draws from the playing tape."""
    _load_adapters()
    methods, functions = _places(len(sys.modules), tuple(REPLACEMENTS.values()))
    with ExitStack() as stack:
        stack.enter_context(functions.applied())
        stack.enter_context(_replaced(methods))
        if follows_noise:
            stack.enter_context(replaced(np, "array", gathering(np.array)))
        if "torch" in sys.modules:
            from dpaudit.audit.trace.torch_samplers import OwnedDraws

            stack.enter_context(OwnedDraws())  # type: ignore[no-untyped-call]
        yield


@cache
def _load_adapters() -> None:
    for module in pkgutil.iter_modules(adapters.__path__):
        importlib.import_module(f"{adapters.__name__}.{module.name}")


@cache
def _generator_methods() -> list[Method]:
    return list(samplers.stand_ins())


def _places(modules: int, replacements: tuple[Any, ...]) -> tuple[list[Method], Patch]:
    """They are looked up again once the target has imported more, or has added an adapter."""
    if (modules, replacements) in _last:
        return _last[modules, replacements]
    wanted = dict(REPLACEMENTS)
    wanted["scipy.stats._distn_infrastructure", "rv_generic.rvs"] = samplers.scipy_stand_in
    if "torch" in sys.modules:
        from dpaudit.audit.trace.torch_samplers import laplace_stand_in

        wanted["torch.distributions.laplace", "Laplace.rsample"] = laplace_stand_in
    methods, functions = list(_generator_methods()), list(_bound_samplers())
    for (module, name), make in wanted.items():
        *path, last = name.split(".")
        home = reduce(lambda at, step: getattr(at, step, None), path, sys.modules.get(module))
        if isinstance(home, type) and hasattr(home, last):
            methods.append((home, last, make(getattr(home, last))))
        elif home is not None and hasattr(home, last):
            functions.append((home, last, make))
    _last.clear()
    return _last.setdefault((modules, replacements), (methods, Patch(lambda: functions)))


_last: dict[tuple[Any, ...], tuple[list[Method], Patch]] = {}


def _bound_samplers() -> Iterator[Site]:
    """Functions such as `np.random.laplace` are methods that were bound before any stand-in."""
    names = {name for _, name, _ in _generator_methods()}
    for module in (np.random, random, secrets):
        for name, value in vars(module).items():
            if hasattr(value, "__self__") and getattr(value, "__name__", None) in names:
                yield module, name, _looked_up_afresh


@cache
def _looked_up_afresh(bound: Any) -> Callable[..., Any]:
    @wraps(bound)
    def sampler(*args: Any, **keywords: Any) -> Any:
        return getattr(bound.__self__, bound.__name__)(*args, **keywords)

    return sampler


@contextmanager
def _replaced(methods: list[Method]) -> Iterator[None]:
    """NumPy's generators are C types, which refuse `setattr`.

    Swapping the instances would miss any that the audit cannot reach, and a missed draw can make
    correct code look as if it had no noise. So write to the type's dictionary, and tell Python.
    """
    spaces = {kind: gc.get_referents(vars(kind))[0] for kind in {kind for kind, _, _ in methods}}

    def write(entries: list[Method]) -> None:
        for kind, name, value in entries:
            if value is _ABSENT:
                spaces[kind].pop(name, None)
            else:
                spaces[kind][name] = value
        for kind in spaces:
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    originals = [(kind, name, spaces[kind].get(name, _ABSENT)) for kind, name, _ in methods]
    try:
        write(methods)
        yield
    finally:
        write(originals)
