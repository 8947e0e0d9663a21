"""Sees the seeds that a target sets while it runs, and can replace them with secret ones.

Equal seeds stay equal under one secret, so noise that repeats from step to step still does.
"""

import hashlib
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from numbers import Number
from typing import Any

import numpy as np

from dpaudit.audit.core.sources import is_users
from dpaudit.audit.runtime.patching import Patch, Site

_NUMPY_KINDS = ("RandomState", "SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SEED_NAMES = ("seed", "a", "entropy", "key")


@dataclass
class Requests:
    """What one call asked for."""

    secret: int | None = None
    """Mixed into each seed. Without it the seeds stay as they are."""
    before_seeding: Callable[[], object] = lambda: None
    seeds: set[str] = field(default_factory=set)
    lines: set[tuple[str, str, int]] = field(default_factory=set)
    """Each seed that stayed as it was, with the user's file and line that led to it."""
    from_system: bool = False
    """Whether it read the operating system's randomness."""
    torch_generators: list[Any] = field(default_factory=list)


# Not a context variable, since the target's own threads must see it.
_current: list[Requests] = []


@contextmanager
def watching(requests: Requests) -> Iterator[Requests]:
    """Meanwhile, seeds pass through `requests`."""
    _current.append(requests)
    try:
        with _PATCH.applied():
            yield requests
    finally:
        _current.pop()
    # A new torch.Generator has a fixed seed until it is given another.
    for generator in requests.torch_generators:
        if generator.initial_seed() == sys.modules["torch"]._C.Generator().initial_seed():
            requests.seeds.add("torch's default")


def _sites() -> list[Site]:
    """Where a seed can enter."""
    sites: list[Site] = [
        (random, "seed", _function),
        (random.Random, "seed", _method),
        (np.random, "seed", _function),
        (np.random, "default_rng", _function),
        *((np.random, name, _constructor) for name in _NUMPY_KINDS),
        (os, "urandom", _entropy),
        (random, "_urandom", _entropy),
    ]
    if torch := sys.modules.get("torch"):
        sites += [
            (torch, "manual_seed", _function),
            (torch.random, "manual_seed", _function),
            (torch.cuda, "manual_seed", _function),
            (torch.cuda, "manual_seed_all", _function),
            (torch, "Generator", _torch_generator),
        ]
    if jax := sys.modules.get("jax.random"):
        sites += [(jax, "PRNGKey", _function), (jax, "key", _function)]
    return sites


_PATCH = Patch(_sites)


def _mixed(seed: Any) -> Any:
    """Generators and seed sequences pass as they are: their own seeds were seen before."""
    if not _current or not isinstance(seed, Number | str | bytes | list | tuple | np.ndarray):
        return seed
    requests, text = _current[-1], repr(np.asarray(seed, dtype=object).tolist())
    requests.before_seeding()
    requests.seeds.add(text)
    if requests.secret is None:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if is_users(sys.modules.get(frame.f_globals.get("__name__", ""))):
                requests.lines.add((text, frame.f_code.co_filename, line))
                break
        return seed
    digest = hashlib.blake2b(f"{requests.secret} {text}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1  # Every library takes 31 bits.


@cache
def _entropy(original: Callable[[int], bytes]) -> Callable[[int], bytes]:
    def noted(size: int, /) -> bytes:
        if _current:
            _current[-1].from_system = True
        return original(size)

    return noted


@cache
def _method(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def seeded(self: Any, a: Any = None, version: int = 2) -> None:
        if a is None and _current:
            _current[-1].from_system = True
        original(self, _mixed(a), version)

    return seeded


@cache
def _function(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _mixed(v) if name in _SEED_NAMES else v for name, v in kwargs.items()}
        return original(*map(_mixed, args[:1]), *args[1:], **kwargs)

    return seeded


@cache
def _constructor(original: type) -> type:
    return _lookalike(original, _function(original))


@cache
def _torch_generator(original: Any) -> type:
    class Generator(original):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if _current and _current[-1].secret is None:
                _current[-1].torch_generators.append(self)
            elif _current:
                self.manual_seed(self.initial_seed())

        def manual_seed(self, seed: int) -> Any:
            return super().manual_seed(_mixed(seed))

        def seed(self) -> Any:
            if _current:
                _current[-1].from_system = True
            return super().seed()

    return _lookalike(original, Generator)


def _lookalike(original: type, construct: Callable[..., Any]) -> type:
    """A class that passes for `original`, for a library that keeps it from an import meanwhile."""

    class Kind(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (construct if cls is made else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return (original if cls is made else cls) in other.__mro__

    made: type = Kind(original.__name__, (original,), {"__module__": original.__module__})
    return made
