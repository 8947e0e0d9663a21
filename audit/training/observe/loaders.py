"""Routes every request for a batch, of any DataLoader, through one function."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.observe.draws import LaterDraws
from dpaudit.audit.training.observe.log import Population
from dpaudit.audit.training.observe.populations import Populations

Fetch = Callable[[], tuple[Any, Rows]]
_UNKNOWN = np.zeros(0, dtype=np.int64)


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: DataLoader[Any]
    population: Population
    iterator: Callable[[], object]
    """A weak reference, which tells whether the script has let go of it."""
    handed: int = 0
    opening: int = 0
    exhausted: bool = False
    pending: list[Rows] = field(default_factory=list)
    """Batches handed out since the last update."""


def wrap_loaders(
    request: Callable[[Pass, Fetch], Any], populations: Populations, draws: LaterDraws
) -> None:
    """`request` returns the batch. Its second argument fetches the real one with its positions."""
    loader, base = DataLoader, _BaseDataLoaderIter
    start, advance, draw, reset = loader.__iter__, base.__next__, base._next_index, base._reset

    def wrapped_start(self: Any) -> Any:
        with draws.excused():
            iterator: Any = start(self)
        iterator._dpaudit_pass = Pass(self, populations.of(self.dataset), weakref.ref(iterator))
        return iterator

    def wrapped_draw(self: Any) -> Any:
        # With worker processes, positions are drawn several batches ahead.
        index = draw(self)  # type: ignore[no-untyped-call]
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
