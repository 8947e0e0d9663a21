"""Puts stand-ins in the place of libraries' functions while the target trains."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

from dpaudit.audit.sources import is_users

Site = tuple[Any, str, Callable[[Any], Any]]
"""A module, a name in it, and what makes the stand-in from the original."""


@contextmanager
def patched(target: Any, sites: Iterable[Site]) -> Iterator[None]:
    """Also covers the target's own file, where `from library import name` has put the originals."""
    stand_ins, namespaces = {}, _own_namespaces(target)
    for home, name, make in sites:
        original = getattr(home, name)
        stand_ins[id(original)] = make(original)
        namespaces.append(home.__dict__)
    replaced = [
        (namespace, name, value)
        for namespace in {id(namespace): namespace for namespace in namespaces}.values()
        for name, value in list(namespace.items())
        if id(value) in stand_ins
    ]
    try:
        for namespace, name, value in replaced:
            namespace[name] = stand_ins[id(value)]
        yield
    finally:
        for namespace, name, value in replaced:
            namespace[name] = value


def calibration_sites() -> list[Site]:
    """Opacus searches for seconds for a noise multiplier, and each run would ask the same again."""
    homes = map(sys.modules.get, ("opacus.privacy_engine", "opacus.accountants.utils"))
    return [(home, "get_noise_multiplier", _remembering) for home in homes if home]


@cache
def _remembering(original: Callable[..., float]) -> Callable[..., float]:
    answers: dict[str, float] = {}

    @wraps(original)
    def remembered(**arguments: Any) -> float:
        if not all(isinstance(value, float | int | str | None) for value in arguments.values()):
            return original(**arguments)
        if (key := repr(arguments)) not in answers:
            answers[key] = original(**arguments)
        return answers[key]

    return remembered


def _own_namespaces(target: Any) -> list[dict[str, Any]]:
    while isinstance(target, partial):
        target = target.func
    namespace = getattr(target, "__globals__", {})
    module = sys.modules.get(namespace.get("__name__", ""))
    return [namespace] if module is None or is_users(module) else []
