"""Gives each task its own random state, wherever the target keeps its generators."""

import gc
import pickle
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dpaudit.audit.core.sources import is_users
from dpaudit.audit.runtime.targets import unwrapped

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 2_000
_LEAVES = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, set, frozenset)
_OPAQUE = frozenset({"pandas", "pyarrow", "logging", "typing", "threading", "_pytest"})
_Restorers = dict[int, Callable[[], object]]
_restorers: ContextVar[_Restorers | None] = ContextVar("restorers", default=None)


def reseed(target: object, seed: np.random.SeedSequence) -> np.random.Generator:
    """Seed the global generators and those that `target` keeps, and return one more for `rng`.

    Without this, workers that each start from a copy of the target would repeat one another.
    """
    saved = _restorers.get()
    for place, generator in generators(target):
        if saved is not None and id(generator) not in saved:
            saved[id(generator)] = partial(set_state, generator, state_of(generator))
        seed_with(generator, _child(seed, place))
    return np.random.default_rng(_child(seed, "rng"))


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Undo `reseed` afterwards. Noise drawn later must not follow from an audit's public seed."""
    saved: _Restorers = {}
    token = _restorers.set(saved)
    try:
        yield
    finally:
        _restorers.reset(token)
        for restore in saved.values():
            restore()


def _child(seed: np.random.SeedSequence, place: str) -> np.random.SeedSequence:
    key = (*seed.spawn_key, zlib.crc32(place.encode(errors="replace")), len(place))
    return np.random.SeedSequence(seed.entropy, spawn_key=key)


def seed_with(generator: Any, seed: np.random.SeedSequence) -> None:
    """Seed any generator that `generators` finds."""
    if isinstance(getattr(generator, "_bit_generator", None), np.random.MT19937):
        generator.seed(seed.generate_state(4))  # Far quicker than the general way below.
    elif isinstance(generator, np.random.RandomState):
        seed_with(generator._bit_generator, seed)
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
    elif isinstance(generator, np.random.BitGenerator):
        # The state includes the seed sequence, from which `spawn` draws.
        set_state(generator, type(generator)(seed).__getstate__())
    elif isinstance(generator, np.random.SeedSequence):
        type(generator).__init__(generator, seed.generate_state(4))
    elif isinstance(generator, random.Random):
        generator.seed(seed.generate_state(4).tobytes())
    else:
        generator.manual_seed(int(seed.generate_state(1, np.uint64)[0]))


def state_of(generator: Any) -> Any:
    """All that decides its next draws, and its record of how it was seeded."""
    if isinstance(generator, np.random.RandomState):
        return state_of(generator._bit_generator), generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.__getstate__()
    if isinstance(generator, np.random.SeedSequence):
        return generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    """The inverse of `state_of`."""
    if isinstance(generator, np.random.RandomState):
        set_state(generator._bit_generator, state[0])
        generator.set_state(state[1])
    elif isinstance(generator, np.random.BitGenerator):
        generator.__setstate__(state)  # type: ignore[attr-defined]
    elif isinstance(generator, np.random.SeedSequence):
        type(generator).__init__(generator, **state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))


def fingerprint(generator: Any) -> bytes:
    """Its state, as bytes that can be compared."""
    return pickle.dumps(state_of(generator))


def generators(target: object) -> Iterator[tuple[str, Any]]:
    """Each generator in reach, with a name for its place that is the same in every process."""
    waiting: deque[tuple[str, Any]] = deque(
        [("random", random._inst), ("numpy", np.random.mtrand._rand)]
    )
    kinds: tuple[type, ...] = (
        np.random.BitGenerator,
        np.random.RandomState,
        np.random.SeedSequence,
        random.Random,
    )
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        waiting.extend(_numbered("torch", [torch.default_generator, *devices]))
    waiting.append(("target", target))
    package = _package(target)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        place, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        # `issubclass` never runs the user's code, as `isinstance` may through a lazy proxy.
        if issubclass(type(value), kinds):
            if not isinstance(value, random.SystemRandom):
                yield place, value
        else:
            waiting.extend(
                (f"{place}.{name}", part)
                for name, part in _parts(value, package)
                if not issubclass(type(part), _LEAVES)
            )


def _parts(value: Any, package: str) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        yield "bits", value.bit_generator
    elif issubclass(kind, dict | types.MappingProxyType):
        yield from _named(value)
    elif issubclass(kind, list | tuple | deque):
        yield from _numbered("", value)
    elif issubclass(kind, types.ModuleType):
        if _is_searched(vars(value), package):
            yield from _named(vars(value))
    elif issubclass(kind, type):
        if _is_searched({"__name__": value.__module__}, package):
            yield from _named(vars(value))
            yield from _numbered("base", value.__bases__)
    elif kind is types.FunctionType:
        yield from _function_parts(value, package)
    elif str(kind.__module__).partition(".")[0] not in _OPAQUE:
        yield from _object_parts(value)


def _function_parts(function: Any, package: str) -> Iterator[tuple[str, Any]]:
    yield from _numbered("cell", function.__closure__ or ())
    yield from _numbered("default", function.__defaults__ or ())
    yield from _named(function.__kwdefaults__ or {})
    yield from _named(vars(function))
    namespace = function.__globals__
    if _is_searched(namespace, package):
        for name in _global_names(function.__code__):
            # A module imported inside the function is no global of it.
            yield name, namespace.get(name, sys.modules.get(name))


def _object_parts(value: Any) -> Iterator[tuple[str, Any]]:
    yield "type", type(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = None
    if attributes:
        yield from _named(attributes)
    if not attributes or issubclass(type(value), partial) or hasattr(type(value), "cache_clear"):
        # Cells, bound methods, slots, iterators, caches and suspended generator functions.
        parts = (part for part in gc.get_referents(value) if part is not attributes)
        yield from _numbered("", (part for part in parts if not _is_namespace(part)))


def _is_namespace(value: Any) -> bool:
    return type(value) is dict and ("__builtins__" in value or "__build_class__" in value)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_searched(namespace: Mapping[str, Any], package: str) -> bool:
    """The user's modules and the target's own package; other libraries would take too long."""
    name = str(namespace.get("__name__"))
    module = sys.modules.get(name)
    return module is None or is_users(module) or name.partition(".")[0] == package


def _package(target: object) -> str:
    package = str(getattr(unwrapped(target), "__module__", "")).partition(".")[0]
    return "" if package == "dpaudit" else package


def _named(values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for number, (name, value) in enumerate(list(islice(values.items(), _MOST_ITEMS))):
        if name not in ("__builtins__", "__spec__", "__loader__"):
            yield name if isinstance(name, str) else str(number), value


def _numbered(prefix: str, values: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{prefix}{n}", value) for n, value in enumerate(islice(values, _MOST_ITEMS)))
