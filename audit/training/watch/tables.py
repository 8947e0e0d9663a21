"""Tells which records a data set holds, and keeps a short form of rows to know them again by.

No record is read for it, since that could draw random numbers.
"""

import hashlib
import weakref
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from dpaudit.attacks.batches.copies import FieldView, Values, is_sparse
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.arrays import tensors_in
from dpaudit.audit.training.watch.log import RECORDS_PER_SOURCE, Population
from dpaudit.audit.training.watch.tensors import is_dense

_WIDEST, _TOKENS = 128, 32
# In numbers of four bytes. Once the run's allowance is spent, tables keep their first rows only.
_PER_RUN, _PER_TABLE, _AT_LEAST = 2**25, 2**23, 2**16
_MOST_COMPARED_BYTES, _FEWEST_COPIES = 2**28, 10


def shortened(tensor: torch.Tensor, *, padded: bool = False) -> Values | None:
    """A row for each record. With `padded`, rows of tokens agree however long the batch's are."""
    if not is_dense(tensor) or not tensor.numel() or not tensor.ndim or tensor.is_complex():
        return None
    rows = tensor.detach()[: _PER_TABLE // min(tensor[0].numel(), _WIDEST)]
    rows = rows.reshape(len(rows), -1)
    if (
        padded
        and tensor.ndim == 2
        and rows.shape[1] > 1
        and tensor.dtype in (torch.int32, torch.int64)
    ):
        rows = rows[:, torch.arange(_TOKENS).clamp(max=rows.shape[1] - 1)]
    parts = []
    for part in torch.split(rows, max(1, 2**22 // rows.shape[1])):
        wide = part.shape[1] > _WIDEST
        part = part.float()
        parts.append(functional.adaptive_avg_pool1d(part, _WIDEST) if wide else part)
    return torch.cat(parts).nan_to_num(0, 0, 0).cpu().contiguous().numpy()


def _of_field(held: Any) -> Values | None:
    """An array, a data frame, or a list of numbers, texts or file names."""
    if isinstance(held, torch.Tensor):
        return shortened(held)
    first = held[0] if isinstance(held, list | tuple) else None
    if isinstance(first, str) or (isinstance(first, tuple) and isinstance(first[0], str)):
        digests = (hashlib.blake2s(ascii(one).encode(), digest_size=16).digest() for one in held)
        return np.frombuffer(b"".join(digests), np.uint16).reshape(-1, 8).astype(np.float32)
    if isinstance(first, int | float) or hasattr(held, "iloc") or type(held) is np.ndarray:
        array = np.asarray(held)
        return shortened(torch.tensor(array[: _PER_TABLE * 8 // array[0].size]))
    return None


class Allowance:
    """Bounds the memory that all the tables of a run take."""

    def __init__(self) -> None:
        self._left = _PER_RUN

    def has_room(self, held: int) -> bool:
        return self._room(held) > _WIDEST

    def _room(self, held: int) -> int:
        return max(min(self._left, _PER_TABLE - held), _AT_LEAST - held, 0)

    def take(self, values: Values, held: int) -> Values:
        """As many of the first rows as a table that holds `held` numbers may keep."""
        if values.size > (room := self._room(held)):
            values = values[: room // values.shape[1]].copy()
        self._left -= values.size
        return values


class SeenRows:
    """What is known of one data set's records: the arrays in it, and the rows it handed out."""

    def __init__(self, allowance: Allowance, fields: Iterable[Any] = (), size: int = 0) -> None:
        self.size, self._allowance = size, allowance
        self._fields: list[FieldView] = []
        self._parts: list[tuple[Values, Rows | None]] = []
        self._seen, self._held = np.zeros(size, dtype=bool), 0
        self.full = False
        for held in fields:
            with suppress(Exception):  # An unusual field must not break the user's run.
                if (values := _of_field(held)) is not None:
                    values = allowance.take(values, 0)
                    self._fields.append(FieldView(values, np.arange(len(values))))

    def add(self, tensor: torch.Tensor, positions: Rows | None) -> None:
        """Rows of a batch. Those that it has had before are left out."""
        if positions is not None:
            positions, new = np.unique(positions, return_index=True)
            unseen = ~self._seen[positions]
            positions, tensor = positions[unseen], tensor[new[unseen].tolist()]
            self._seen[positions] = True
        if (values := shortened(tensor, padded=True)) is not None:
            kept = self._allowance.take(values, self._held)
            self._held, self.full = self._held + kept.size, len(kept) < len(values)
            self._parts.append((kept, None if positions is None else positions[: len(kept)]))

    def views(self) -> list[FieldView]:
        handed = views_of(self._parts)
        # Rows that were handed out as they are held add nothing.
        return [*self._fields, *(view for view in handed if not any(_repeats(view, self._fields)))]


def _repeats(view: FieldView, fields: list[FieldView]) -> Iterator[bool]:
    for held in fields:
        covered = view.positions is not None and view.positions[-1] < len(held.values)
        yield covered and np.array_equal(held.values[view.positions], view.values)


def views_of(parts: Iterable[tuple[Values, Rows | None]]) -> list[FieldView]:
    """Joins the parts that have one width. A part that comes again is left out."""
    groups: defaultdict[object, dict[object, Any]] = defaultdict(dict)
    for values, positions in parts:
        if len(values):
            key = zlib.crc32(values.tobytes()) if positions is None else int(positions[0])
            whole_numbers = positions is None and values.shape[1] == 1 and not (values % 1).any()
            groups[values.shape[1], positions is None, whole_numbers][key] = values, positions
    views = []
    for group in groups.values():
        blocks, places = zip(*group.values(), strict=True)
        if places[0] is None:
            views.append(FieldView(np.concatenate(blocks), None))
        else:
            order = np.argsort(joined := np.concatenate(places))
            views.append(FieldView(np.concatenate(blocks)[order], joined[order]))
    return views


class Populations:
    """Gives equal data sets one `Population`, however often the script rebuilds them.

    Each data set that is not made of others is a source, and has a table in `tables`.
    """

    def __init__(self, allowance: Allowance) -> None:
        self.tables: list[SeenRows] = []
        self._allowance = allowance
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
            population = Population(None, source=len(self.tables))
            self.tables.append(SeenRows(self._allowance))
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
                if not (table := self.tables[population.source]).full:
                    table.add(features, None)
            elif len(features) == len(positions):
                sources, places = np.divmod(population.identities[positions], RECORDS_PER_SOURCE)
                for source in np.unique(sources):
                    if not (table := self.tables[source]).full:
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
            self._sources[key] = len(self.tables) * RECORDS_PER_SOURCE + places
            self.tables.append(SeenRows(self._allowance, fields, size))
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
