"""Gives a training function that seeds itself a different seed in each run.

`torch.manual_seed(0)` or `random_state=0` would give every run the same noise. Shadows would then
learn that noise, and runs would not be independent. A guarantee that holds for a secret seed is
tested by mixing each seed with a secret of the run. Equal seeds stay equal within a run, so code
that repeats its noise from step to step still does.
"""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from numbers import Integral
from typing import Any

import numpy as np

from dpaudit.audit.model.patching import Site, patched


@dataclass
class _Run:
    secret: int | None
    asked: set[int] = field(default_factory=set)


_run: ContextVar[_Run | None] = ContextVar("run", default=None)


@contextmanager
def varied_seeds(target: Any, secret: int | None) -> Iterator[set[int]]:
    """Meanwhile, mix each seed with `secret` (if any), and collect the seeds asked for."""
    token = _run.set(run := _Run(secret))
    try:
        with patched(target, _sites()):
            yield run.asked
    finally:
        _run.reset(token)


def _sites() -> list[Site]:
    """Where a seed can enter."""
    sites: list[Site] = [
        (random, "seed", _function),
        (np.random, "seed", _function),
        (np.random, "default_rng", _function),
        *((np.random, name, _constructor) for name in ("RandomState", "PCG64", "MT19937")),
    ]
    if torch := sys.modules.get("torch"):
        sites += [
            (torch, "manual_seed", _function),
            (torch.random, "manual_seed", _function),
            (torch.cuda, "manual_seed", _function),
            (torch.cuda, "manual_seed_all", _function),
            (torch, "Generator", _torch_generator),
        ]
    return sites


def _mixed(seed: Any) -> Any:
    run = _run.get()
    if run is None or not isinstance(seed, Integral):
        return seed
    run.asked.add(int(seed))
    if run.secret is None:
        return seed
    digest = hashlib.blake2b(f"{run.secret} {int(seed)}".encode(), digest_size=4).digest()
    return int.from_bytes(digest)


@cache
def _function(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        return original(
            *map(_mixed, args[:1]), *args[1:], **{k: _mixed(v) for k, v in kwargs.items()}
        )

    return seeded


@cache
def _constructor(original: type) -> type:
    return _lookalike(original, _function(original))


@cache
def _torch_generator(original: Any) -> type:
    class Generator(original):  # type: ignore[misc]
        def manual_seed(self, seed: int) -> Any:
            return super().manual_seed(_mixed(seed))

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
