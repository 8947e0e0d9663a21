"""Builds the batches that trials feed, in the form that the script's own loader gives them."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary, has_only_tokens
from dpaudit.attacks.gradients.step import Batch
from dpaudit.audit.training.arrays import arrays_in, is_tensor, like, map_arrays, to_numpy

_MOST_READ, _MOST_NUMBERS, _MOST_ROWS, _MOST_CLASSES = 2000, 20_000_000, 8, 200


class BatchMaker(Protocol):
    """Turns row numbers and a canary into what the loop expects."""

    records: int

    def make(self, batch: Batch) -> Any: ...
    def read(self, row: int) -> Any: ...


class Collated:
    """Alters records before the loader's `collate_fn`, which may itself mix them."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self.records = len(self._dataset)
        self._fetched: dict[int, Any] = {}

    def make(self, batch: Batch) -> Any:
        own = {row: _scaled(self._record(row), batch.scale) for row in dict.fromkeys(batch.rows)}
        records = [own[row] for row in batch.rows]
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
        canary, rows = batch.canary, _scaled(self._take(list(batch.rows)), batch.scale)
        if canary is None:
            return rows
        donor = None if canary.label_from is None else self._take(canary.label_from)
        record = iter(arrays_in(_altered(self._take(canary.row), donor, canary)))

        def join(array: Any) -> Any:
            added = next(record)
            if not np.ndim(array):
                return array
            parts = [array, *[added[None]] * batch.copies]
            parts = parts[::-1] if canary.first else parts
            return (sys.modules["torch"] if is_tensor(array) else np).concatenate(parts)

        return map_arrays(join, rows)

    def read(self, row: int) -> Any:
        return self._take(row)

    def _take(self, rows: int | list[int]) -> Any:
        index = rows if isinstance(rows, int) else np.array(rows, dtype=np.int64)
        return map_arrays(lambda one: one[index] if np.ndim(one) else one, self._stacked)


def maker_for(loader: Any, real_batch: Any) -> BatchMaker:
    """The data set's records where they can be read singly, else the rows of the real batch."""
    with suppress(Exception):
        if loader.batch_sampler is not None:
            collated = Collated(loader)
            collated.make(Batch((0, collated.records - 1)))
            return collated
    return Sliced(real_batch)


def takes_tokens(maker: BatchMaker) -> bool:
    return has_only_tokens(list(map(to_numpy, arrays_in(maker.read(0)))))


def _scaled(records: Any, scale: float) -> Any:
    return records if scale == 1 else _altered(records, None, Canary(0, "scale", scale))


def _altered(record: Any, donor: Any, canary: Canary) -> Any:
    own, donated = (list(map(to_numpy, arrays_in(one))) for one in (record, donor))
    changed = iter(canary.alter(own, donated if len(donated) == len(own) else []))
    return map_arrays(lambda original: like(original, next(changed)), record)


def _own_containers(record: Any) -> Any:
    """Some collate functions change their records in place."""
    if type(record) is tuple and all(is_tensor(one) or np.isscalar(one) for one in record):
        return record
    return map_arrays(lambda array: array, record)


def unusual_rows(maker: BatchMaker) -> tuple[int, ...]:
    """Those that code is likeliest to treat apart: the rare, the long and the large."""
    traits: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    numbers = 0.0
    rows = np.random.Generator(np.random.PCG64(0)).permutation(maker.records)[:_MOST_READ]
    for row in rows.tolist():
        # A record that cannot be read is no canary, and must not cost the probe.
        with suppress(Exception):
            for trait, value in _traits(maker.read(row)):
                traits[trait][row] = value
                numbers += value if trait[0] == "length" else 0
        if numbers > _MOST_NUMBERS:
            break
    found = [row for trait in sorted(traits) for row in _outliers(trait[0], traits[trait])]
    return tuple(dict.fromkeys(found))[:_MOST_ROWS]


def _traits(record: Any) -> Iterator[tuple[tuple[str, int], float]]:
    for place, text in enumerate(_texts(record)):
        yield ("length of text", place), len(text)
    for place, field in enumerate(map(to_numpy, arrays_in(record))):
        yield ("length", place), field.size
        if field.size == 1:
            yield ("class", place), float(field.item())
        elif field.size:
            yield ("length without padding", place), int(np.count_nonzero(field))
            yield ("size", place), float(np.abs(field.astype(np.float64)).max())


def _texts(record: Any) -> Iterator[str]:
    if isinstance(record, str):
        yield record
    elif isinstance(record, Mapping | tuple):
        for item in record.values() if isinstance(record, Mapping) else record:
            yield from _texts(item)


def _outliers(trait: str, values: dict[int, float]) -> list[int]:
    counts = Counter(values.values())
    if len(counts) < 2:
        return []
    if trait == "class" and len(counts) <= min(_MOST_CLASSES, len(values) / 2):
        return [min(values, key=lambda row: counts[values[row]])]
    return [max(values, key=values.__getitem__), min(values, key=values.__getitem__)]
