"""Finds the records that code is likeliest to treat apart: the rare, the long and the large."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dpaudit.audit.training.nesting import arrays_in, to_numpy
from dpaudit.audit.training.probe.batches import Maker

_MOST_READ, _MOST_NUMBERS, _MOST_ROWS, _MOST_CLASSES = 2000, 20_000_000, 8, 200


def unusual_rows(maker: Maker) -> tuple[int, ...]:
    """A row of each field's rarest class, then those at the extremes of length and of size."""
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
