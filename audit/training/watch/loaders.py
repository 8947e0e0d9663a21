"""Routes every request for a batch through one function, and follows the script's randomness."""

import os
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.runtime import seeding
from dpaudit.audit.training.watch.hooks import Line, users_line
from dpaudit.audit.training.watch.log import Population, RunLog
from dpaudit.audit.training.watch.tables import Populations

Fetch = Callable[[], tuple[Any, Rows]]
_UNKNOWN = np.zeros(0, dtype=np.int64)


class DefaultGenerator:
    """Made as soon as torch is imported, before the script can have seeded it.

    Randomness from this generator, still as the system seeded it, is the usual case. It is the
    only one that is known without a second run of the script.
    """

    def __init__(self, log: RunLog) -> None:
        self.from_system, self._lines = torch.initial_seed(), log.seed_lines

    def attach(self) -> None:
        real = torch.manual_seed

        @wraps(real)
        def manual_seed(seed: Any) -> torch.Generator:
            generator = real(seed)
            self._lines[torch.initial_seed()] = users_line()
            return generator

        torch.manual_seed = torch.random.manual_seed = manual_seed


class LaterDraws:
    """Follows the generators that the script holds, and any that it makes from now on."""

    def __init__(self) -> None:
        self._generators = [generator for _, generator in seeding.generators(None)]
        self._global = list(self._generators)
        self._state: bytes | None = None
        self._drawn = False

    def attach(self) -> None:
        for owner, name in [(os, "urandom"), (random, "_urandom"), (np.random, "default_rng")]:
            setattr(owner, name, self._noting(getattr(owner, name)))

    def follow(self, generators: Sequence[Any]) -> None:
        self._generators = [*self._global, *generators]

    def restart(self, *, needed: bool) -> None:
        """After a step. One that is known to be noisy makes the question needless."""
        self._state, self._drawn = self._fingerprint() if needed else None, False

    @property
    def seen(self) -> bool:
        return self._drawn or (self._state is not None and self._state != self._fingerprint())

    @contextmanager
    def excused(self) -> Iterator[None]:
        """A loader's shuffling and seeding is not noise."""
        drawn = self.seen
        try:
            yield
        finally:
            self.restart(needed=self._state is not None)
            self._drawn = drawn

    def _noting(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*arguments: Any, **keywords: Any) -> Any:
            self._drawn = True
            return real(*arguments, **keywords)

        return noting

    def _fingerprint(self) -> bytes:
        return b"".join(map(seeding.fingerprint, self._generators))


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: DataLoader[Any]
    population: Population
    iterator: Callable[[], object]
    """A weak reference, which tells whether the script has let go of it."""
    line: Line | None
    """Where the loader was made."""
    handed: int = 0
    opening: int = 0
    exhausted: bool = False
    pending: list[Rows] = field(default_factory=list)
    """Batches handed out since the last update."""

    @property
    def coin_seed(self) -> int | None:
        """The seed of torch's default generator when the sampler last drew from it, if it did."""
        return getattr(self.iterator(), "_dpaudit_coin_seed", None)


def wrap_loaders(
    request: Callable[[Pass, Fetch], Any], populations: Populations, draws: LaterDraws
) -> None:
    """`request` returns the batch. Its second argument fetches the real one with its positions."""
    loader, base = DataLoader, _BaseDataLoaderIter
    start, advance, draw, reset = loader.__iter__, base.__next__, base._next_index, base._reset

    create = loader.__init__
    lines: Any = WeakIdKeyDictionary()

    @wraps(create)
    def wrapped_create(self: Any, *arguments: Any, **keywords: Any) -> None:
        create(self, *arguments, **keywords)
        lines[self] = users_line()

    def wrapped_start(self: Any) -> Any:
        with draws.excused():
            iterator: Any = start(self)
        population = populations.of(self.dataset)
        iterator._dpaudit_pass = Pass(self, population, weakref.ref(iterator), lines.get(self))
        return iterator

    def wrapped_draw(self: Any) -> Any:
        before = torch.get_rng_state()
        index = draw(self)  # type: ignore[no-untyped-call]
        if not torch.equal(before, torch.get_rng_state()):
            self._dpaudit_coin_seed = torch.initial_seed()
        # With worker processes, positions are drawn several batches ahead.
        vars(self).setdefault("_dpaudit_drawn", deque()).append(_positions(index))
        return index

    def wrapped_reset(self: Any, *arguments: Any, **keywords: Any) -> None:
        self._dpaudit_drawn = deque()
        reset(self, *arguments, **keywords)

    def fetch(self: Any) -> tuple[Any, Rows]:
        with draws.excused():
            batch = advance(self)
        drawn = vars(self).get("_dpaudit_drawn")
        return batch, drawn.popleft() if drawn else _UNKNOWN

    def wrapped_advance(self: Any) -> Any:
        current = vars(self).get("_dpaudit_pass")
        return advance(self) if current is None else request(current, partial(fetch, self))

    for owner, name, method in [
        (loader, "__init__", wrapped_create),
        (loader, "__iter__", wrapped_start),
        (base, "__next__", wrapped_advance),
        (base, "_next_index", wrapped_draw),
        (base, "_reset", wrapped_reset),
    ]:
        setattr(owner, name, method)


def forgo_workers() -> None:
    """In a copy of the process: leave the real run's workers alone, and start none."""
    from torch.utils.data import dataloader

    def single_process(self: DataLoader[Any]) -> Any:
        vars(self).update(num_workers=0, timeout=0, pin_memory=False, persistent_workers=False)
        return dataloader._SingleProcessDataLoaderIter(self)

    workers: Any = dataloader._MultiProcessingDataLoaderIter
    workers._shutdown_workers = lambda self: None
    setattr(DataLoader, "_get_iterator", single_process)  # noqa: B010


def _positions(index: Any) -> Rows:
    """Positions as numbers. Keys, and the placeholders of an iterable data set, give none."""
    try:
        positions = np.asarray(index.cpu() if hasattr(index, "cpu") else index)
    except (TypeError, ValueError, RuntimeError):
        return _UNKNOWN
    if positions.dtype.kind == "b":
        return np.flatnonzero(positions)
    return positions.astype(np.int64).ravel() if positions.dtype.kind in "iu" else _UNKNOWN
