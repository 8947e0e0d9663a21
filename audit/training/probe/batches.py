"""Builds the batches that trials feed, in the form that the script's own loader gives them."""

from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader

from dpaudit.attacks.gradients.canaries import Canary, has_only_tokens
from dpaudit.attacks.gradients.step import Batch
from dpaudit.audit.training.nesting import arrays_in, like, map_arrays, to_numpy

_PLAIN = {torch.Tensor, np.ndarray, int, float, str}


class Maker(Protocol):
    """Turns row numbers and a canary into what the loop expects."""

    records: int

    def make(self, batch: Batch) -> Any: ...
    def read(self, row: int) -> Any: ...


class Collated:
    """Alters records before the loader's `collate_fn`, which may itself mix them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset: Any = loader.dataset
        self._dataset = dataset
        self._collate = loader.collate_fn
        self.records = len(self._dataset)
        self._fetched: dict[int, Any] = {}

    def make(self, batch: Batch) -> Any:
        records = [self._record(row) for row in batch.rows]
        if (canary := batch.canary) is not None:
            donor = None if canary.label_from is None else self._record(canary.label_from)
            added = [_altered(self._record(canary.row), donor, canary)] * batch.copies
            records = added + records if canary.first else records + added
        return self._collate(list(map(_own_containers, records)))

    def read(self, row: int) -> Any:
        if not (many := getattr(self._dataset, "__getitems__", None)):
            return self._dataset[row]
        records = many([row])
        if type(records) is not list or len(records) != 1:
            raise TypeError("The data set gives whole batches.")
        return records[0]

    def _record(self, row: int) -> Any:
        """Read once, so that random augmentation gives every trial the same record."""
        if row not in self._fetched:
            self._fetched[row] = self.read(row)
        return self._fetched[row]


class Sliced:
    """Takes rows from arrays that are already stacked along their first axis."""

    def __init__(self, stacked: Any) -> None:
        self._stacked = stacked
        lengths = [len(array) for array in arrays_in(stacked) if np.ndim(array)]
        self.records = lengths[0] if len(set(lengths)) == 1 else 0

    def make(self, batch: Batch) -> Any:
        canary, rows = batch.canary, list(batch.rows)
        if canary is None:
            return self._take(rows)
        donor = None if canary.label_from is None else self._take(canary.label_from)
        record = iter(arrays_in(_altered(self._take(canary.row), donor, canary)))

        def join(array: Any) -> Any:
            added = next(record)
            if not np.ndim(array):
                return array
            parts = [array, *[added[None]] * batch.copies]
            parts = parts[::-1] if canary.first else parts
            return torch.cat(parts) if isinstance(array, torch.Tensor) else np.concatenate(parts)

        return map_arrays(join, self._take(rows))

    def read(self, row: int) -> Any:
        return self._take(row)

    def _take(self, rows: int | list[int]) -> Any:
        index = rows if isinstance(rows, int) else np.array(rows, dtype=np.int64)
        return map_arrays(lambda one: one[index] if np.ndim(one) else one, self._stacked)


def maker_for(loader: DataLoader[Any], real_batch: Any) -> Maker:
    """The data set's records where they can be read singly, else the rows of the real batch."""
    try:
        if loader.batch_sampler is not None:
            collated = Collated(loader)
            collated.make(Batch((0, collated.records - 1)))
            return collated
    except Exception:
        return Sliced(real_batch)
    return Sliced(real_batch)


def takes_tokens(maker: Maker) -> bool:
    return has_only_tokens(list(map(to_numpy, arrays_in(maker.read(0)))))


def _altered(record: Any, donor: Any, canary: Canary) -> Any:
    own, donated = (list(map(to_numpy, arrays_in(one))) for one in (record, donor))
    changed = iter(canary.alter(own, donated if len(donated) == len(own) else []))
    return map_arrays(lambda original: like(original, next(changed)), record)


def _own_containers(record: Any) -> Any:
    """Some collate functions change their records in place."""
    if type(record) is tuple and _PLAIN.issuperset(map(type, record)):
        return record
    return map_arrays(lambda array: array, record)
