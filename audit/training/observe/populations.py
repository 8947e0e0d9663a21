"""Tells which records a data set holds, without reading one: that could draw random numbers."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from dpaudit.audit.training.observe.log import Population, Rows

_RECORDS_PER_SOURCE = 2**40


class Populations:
    """Gives equal data sets one `Population`, however often the script rebuilds them."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, int] = {}
        self._by_content: dict[bytes, Population] = {}
        self._by_object: dict[int, Population] = {}
        self._kept: list[object] = []

    def of(self, dataset: Any) -> Population:
        if (known := self._by_object.get(id(dataset))) is not None:
            return known
        population = Population(None)
        if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"):
            identities = self._identities(dataset)
            population = self._by_content.setdefault(identities.tobytes(), Population(identities))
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
        return source * _RECORDS_PER_SOURCE + np.arange(len(dataset), dtype=np.int64)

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


def _spread(tensor: Any) -> tuple[str, ...]:
    """Tells apart shards that were standardised to the same sum."""
    if tensor.numel() == 0:
        return ()
    return repr(tensor.min().item()), repr(tensor.max().item())
