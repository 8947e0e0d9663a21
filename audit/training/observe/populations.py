"""Tells which records a data set holds, without reading one: that could draw random numbers."""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from dpaudit.attacks.batches.copies import is_sparse
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.nesting import tensors_in
from dpaudit.audit.training.observe.log import RECORDS_PER_SOURCE, Population
from dpaudit.audit.training.observe.rows import Allowance, Table, shortened

_MOST_COMPARED_BYTES, _FEWEST_COPIES = 2**28, 10


class Populations:
    """Gives equal data sets one `Population`, however often the script rebuilds them.

    Each data set that is not made of others is a source, and has a table in `tables`.
    """

    def __init__(self, tables: list[Table], allowance: Allowance) -> None:
        self._tables, self._allowance = tables, allowance
        self._sources: dict[Hashable, Rows] = {}
        self._by_content: dict[bytes, Population] = {}
        self._by_object: dict[int, Population] = {}
        self._kept: list[object] = []

    def of(self, dataset: Any) -> Population:
        if (known := self._by_object.get(id(dataset))) is not None:
            return known
        population = None
        # A data set that resists inspection must not break the user's run.
        with suppress(Exception):
            if not isinstance(dataset, IterableDataset):
                rows = self._identities(dataset)
                population = self._by_content.setdefault(rows.tobytes(), Population(rows))
        if population is None:
            population = Population(None, source=len(self._tables))
            self._tables.append(Table(self._allowance))
        self._by_object[id(dataset)] = population
        try:
            weakref.finalize(dataset, self._by_object.pop, id(dataset), None)
        except TypeError:
            self._kept.append(dataset)
        return population

    def batch_handed(self, population: Population, batch: Any, positions: Rows) -> None:
        with suppress(Exception):  # Nor must an unusual batch.
            features = max(tensors_in(batch), key=torch.numel)
            if population.identities is None:
                if not (table := self._tables[population.source]).full:
                    table.add(features, None)
            elif len(features) == len(positions):
                sources, places = np.divmod(population.identities[positions], RECORDS_PER_SOURCE)
                for source in np.unique(sources):
                    if not (table := self._tables[source]).full:
                        own = np.flatnonzero(sources == source)
                        table.add(features[own.tolist()], places[own])

    def _identities(self, dataset: Any) -> Rows:
        if type(dataset) is Subset:
            return self._identities(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
        if type(dataset) is ConcatDataset:
            return np.concatenate([self._identities(part) for part in dataset.datasets])
        fields, size, keys = _fields(dataset), len(dataset), None
        if type(dataset) is TensorDataset and sum(t.nbytes for t in fields) < _MOST_COMPARED_BYTES:
            keys = _row_keys(fields)
            key: Hashable = hash(keys.tobytes())
        else:
            self._kept.append(dataset)
            key = (type(dataset), size, *map(id, fields or [dataset]))
        if key not in self._sources:
            places = np.arange(size) if keys is None else _originals(keys, fields)
            self._sources[key] = len(self._tables) * RECORDS_PER_SOURCE + places
            self._tables.append(Table(self._allowance, fields, size))
        return self._sources[key]


def _fields(dataset: Any) -> list[Any]:
    """The arrays and lists in it that have an entry for each record."""
    if isinstance(dataset, TensorDataset):
        return list(dataset.tensors)
    if isinstance(dataset, torch.Tensor | np.ndarray):
        return [dataset]
    held = getattr(dataset, "__dict__", {}).values()
    sized = [one for one in held if hasattr(one, "__len__") and getattr(one, "ndim", 1) > 0]
    return [one for one in sized if not isinstance(one, str | type) and len(one) == len(dataset)]


def _row_keys(tensors: Sequence[torch.Tensor]) -> Rows:
    columns = [t.detach().cpu().reshape(len(t), -1).contiguous().view(torch.uint8) for t in tensors]
    return np.array([hash(row.tobytes()) for row in torch.cat(columns, dim=1).numpy()])


def _originals(keys: Rows, tensors: Sequence[torch.Tensor]) -> Rows:
    """The record in each row. Equal rows are different people, unless chance is ruled out.

    Where rows are too detailed to recur, chance neither doubles every one, nor ends a table of
    distinct rows with copies of many of them.
    """
    _, first, inverse, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    head = int(first.max()) + 1
    appended = len(np.unique(keys[head:])) >= _FEWEST_COPIES and len(first) >= 0.99 * head
    multiplied = np.gcd.reduce(counts) > 1
    if len(first) >= 50 and (appended or multiplied):
        values = shortened(max(tensors, key=torch.numel)[first.tolist()])
        if values is not None and is_sparse(values):
            return first[inverse]
    return np.arange(len(keys))
