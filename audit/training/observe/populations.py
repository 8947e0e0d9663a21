"""Tells which records a data set holds, without reading one: that could draw random numbers."""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from dpaudit.attacks.sampler import Rows
from dpaudit.audit.training.observe.log import Population

_RECORDS_PER_SOURCE = 2**40
_MOST_COMPARED_BYTES, _FEWEST_COPIES = 2**28, 10


class Populations:
    """Gives equal data sets one `Population`, however often the script rebuilds them."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, int] = {}
        self._originals: dict[int, Rows] = {}
        self._by_content: dict[bytes, Population] = {}
        self._by_object: dict[int, Population] = {}
        self._kept: list[object] = []

    def of(self, dataset: Any) -> Population:
        if (known := self._by_object.get(id(dataset))) is not None:
            return known
        population = Population(None)
        # A data set that resists inspection must not break the user's run.
        with suppress(Exception):
            if not isinstance(dataset, IterableDataset):
                rows = self._identities(dataset)
                population = self._by_content.setdefault(rows.tobytes(), Population(rows))
        self._by_object[id(dataset)] = population
        try:
            weakref.finalize(dataset, self._by_object.pop, id(dataset), None)
        except TypeError:
            self._kept.append(dataset)
        return population

    def _identities(self, dataset: Any) -> Rows:
        if type(dataset) is Subset:
            return self._identities(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
        if type(dataset) is ConcatDataset:
            return np.concatenate([self._identities(part) for part in dataset.datasets])
        source = self._sources.setdefault(self._source_key(dataset), len(self._sources))
        if source not in self._originals:
            copied = _originals(dataset.tensors) if type(dataset) is TensorDataset else None
            self._originals[source] = np.arange(len(dataset)) if copied is None else copied
        return source * _RECORDS_PER_SOURCE + self._originals[source]

    def _source_key(self, dataset: Any) -> Hashable:
        if type(dataset) is TensorDataset:
            # Sums survive copying and reordering.
            return tuple(
                (t.shape, f"{float(t.detach().sum()):.5g}", _spread(t)) for t in dataset.tensors
            )
        self._kept.append(dataset)
        holdings = [v for v in getattr(dataset, "__dict__", {}).values() if hasattr(v, "__len__")]
        if not any(len(v) == len(dataset) for v in holdings if getattr(v, "ndim", 1)):
            return id(dataset)
        return type(dataset), len(dataset), *map(id, holdings)


def _originals(tensors: Sequence[torch.Tensor]) -> Rows | None:
    """For each row the first that equals it, if rows were copied on purpose.

    People may have equal records by chance. But chance neither doubles every row, nor ends a table
    of distinct rows with a run of copies.
    """
    if sum(tensor.nbytes for tensor in tensors) > _MOST_COMPARED_BYTES:
        return None
    columns = [t.detach().cpu().reshape(len(t), -1).contiguous().view(torch.uint8) for t in tensors]
    keys = [hash(row.tobytes()) for row in torch.cat(columns, dim=1).numpy()]
    _, first, inverse, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    head = int(first.max()) + 1
    appended = len(keys) - head >= _FEWEST_COPIES and len(first) >= 0.99 * head
    multiplied = np.gcd.reduce(counts) > 1
    return first[inverse] if len(first) >= 50 and (appended or multiplied) else None


def _spread(tensor: Any) -> tuple[str, ...]:
    """Tells apart shards that were standardised to the same sum."""
    if tensor.numel() == 0:
        return ()
    return repr(tensor.min().item()), repr(tensor.max().item())
