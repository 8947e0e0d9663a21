"""The nearest row of another table, in time and memory that grow with the rows, not their square.

The distance adds up, over the columns, the gap between two positions, capped at 1 (Gower's).
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.coding import Positions

Rows = NDArray[np.intp]

_EXACT_COMPARISONS = 60_000_000
_BLOCK = 1 << 17
_ORDERS = 14
_WINDOW = 3
_KEY_BITS, _FINE_BITS, _CATEGORY_BITS = 62, 12, 8


def nearest(
    queries: Positions, table: Positions, rng: np.random.Generator, *, skip_own: bool = False
) -> tuple[Rows, Positions]:
    """For each query, a row of `table` and the distance to it. Arrays have a row for each column.

    Small tables are searched in full. Large ones are sorted in several random orders of their
    columns, and a query meets only its neighbours in each order. That finds copies and near
    copies, and otherwise a row that is close but may not be the closest.

    `skip_own` is for a table searched against itself.
    """
    if queries.size * table.shape[1] <= _EXACT_COMPARISONS:
        return _in_full(queries, table, skip_own)
    count = queries.shape[1]
    rows, distances = np.zeros(count, np.intp), np.full(count, np.inf, np.float32)
    asked, known = np.ascontiguousarray(queries.T), np.ascontiguousarray(table.T)
    ones = np.ones(len(queries), np.float32)
    for candidates in _candidates(queries, table, rng):
        gaps = known.take(candidates, axis=0)
        gaps -= asked
        found = np.minimum(np.abs(gaps, out=gaps), 1, out=gaps) @ ones
        closer = found < distances
        if skip_own:
            closer &= candidates != np.arange(count)
        np.copyto(rows, candidates, where=closer)
        np.copyto(distances, found, where=closer)
    return rows, distances


def _in_full(queries: Positions, table: Positions, skip_own: bool) -> tuple[Rows, Positions]:
    rows, distances = [], []
    step = max(1, _BLOCK // table.shape[1])
    for start in range(0, queries.shape[1], step):
        block = queries[:, start : start + step]
        total = np.zeros((block.shape[1], table.shape[1]), np.float32)
        for asked, known in zip(block, table, strict=True):
            total += np.minimum(np.abs(asked[:, None] - known), 1)
        if skip_own:
            np.fill_diagonal(total[:, start:], len(table))
        rows.append(total.argmin(axis=1))
        distances.append(total.min(axis=1))
    return np.concatenate(rows), np.concatenate(distances)


def _candidates(queries: Positions, table: Positions, rng: np.random.Generator) -> Iterator[Rows]:
    both = np.hstack([queries, table])
    codes = {
        int(at): (both[at] / 2 + 2).astype(np.int64) & (2**_CATEGORY_BITS - 1)
        for at in np.flatnonzero(both.max(axis=1) > 1)
    }
    places = np.empty(queries.shape[1], np.intp)
    for _ in range(_ORDERS):
        asked, known = np.split(_sort_keys(both, codes, rng), [queries.shape[1]])
        order, ascending = np.argsort(known), np.argsort(asked)
        # Keys that come in order are found several times faster.
        places[ascending] = np.searchsorted(known[order], asked[ascending])
        for offset in range(-_WINDOW, _WINDOW):
            yield order.take(places + offset, mode="clip")


def _sort_keys(
    positions: Positions, codes: dict[int, NDArray[np.int64]], rng: np.random.Generator
) -> NDArray[np.int64]:
    """Categories and coarse bins of the columns in a random order, then one number finely.

    `codes` has the digits of each column of categories.
    """
    keys, room = np.zeros(positions.shape[1], np.int64), _KEY_BITS - _FINE_BITS
    order = rng.permutation(len(positions)).tolist()
    for at in order:
        if (digits := codes.get(at)) is None:
            stretched = np.maximum(positions[at] * rng.uniform(2, 6), -1)
            digits = (stretched + 1 + rng.random()).astype(np.int64)
        bits = int(digits.max()).bit_length()
        if (room := room - bits) < 0:
            break
        keys <<= bits
        keys |= digits
    for at in [at for at in order if at not in codes][:1]:
        fine = np.maximum(positions[at], 0) * (2**_FINE_BITS - 1)
        keys = keys << _FINE_BITS | fine.astype(np.int64)
    return keys
