"""Puts the stand-ins and the adapters in place for the length of one run."""

import importlib
import pkgutil
import random
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import Any

import numpy as np

from dpaudit.audit.runtime.patching import (
    Method,
    Patch,
    Site,
    looked_up_afresh,
    replaced,
    replaced_methods,
)
from dpaudit.audit.trace import adapters, columns, samplers
from dpaudit.audit.trace.adapter import REPLACEMENTS
from dpaudit.audit.trace.additions import gathering


@contextmanager
def draws_owned(*, follows_noise: bool = False) -> Iterator[None]:
    """Meanwhile every generator, wherever the target keeps it, draws from the playing tape."""
    _load_adapters()
    methods, functions = _places(len(sys.modules), tuple(REPLACEMENTS.values()))
    with ExitStack() as stack:
        stack.enter_context(functions.applied())
        stack.enter_context(replaced_methods(methods))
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
    wanted.update(columns.stand_ins())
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
    names = {name for _, name, _ in _generator_methods()}
    for module in (np.random, random, secrets):
        for name, value in vars(module).items():
            if hasattr(value, "__self__") and getattr(value, "__name__", None) in names:
                yield module, name, looked_up_afresh
