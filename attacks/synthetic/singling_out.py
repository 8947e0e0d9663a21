"""Singling out: a description, taken from the synthetic table, that fits one real person alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.coding import Coded, occurrences, row_keys

Flags = NDArray[np.bool_]

_MOST_SINGLE_COLUMNS = 20
_SUBSETS_OF_EACH_SIZE = 3
_STEPS = 16


@dataclass(frozen=True)
class Descriptions:
    """One family: the values in `columns` of each synthetic row that is alone in having them."""

    columns: tuple[int, ...]
    exact: bool
    """Otherwise a number stands for its sixteenth of the column's scale."""

    def keys(self, table: Coded) -> NDArray[np.uint64]:
        chosen = list(self.columns)
        return row_keys(
            table.values[chosen] if self.exact else np.floor(table.positions[chosen] * _STEPS)
        )


def families(ordered: list[bool], rng: np.random.Generator) -> list[Descriptions]:
    """Single columns, a few sets of each size, and whole rows. `ordered` marks the numbers."""
    count = len(ordered)
    subsets = [(int(at),) for at in rng.permutation(count)[:_MOST_SINGLE_COLUMNS]]
    for size in sorted({2, 3, 4, count // 2, count - 1, count} & set(range(2, count + 1))):
        subsets += [
            tuple(sorted(rng.permutation(count)[:size].tolist()))
            for _ in range(_SUBSETS_OF_EACH_SIZE)
        ]
    return [
        Descriptions(subset, exact)
        for subset in dict.fromkeys(subsets)
        for exact in ((True, False) if any(ordered[at] for at in subset) else (True,))
    ]


def singled_out(
    family: Descriptions, groups: tuple[Coded, ...], synthetic: Coded
) -> Iterator[Flags]:
    """For each person of each group, whether a description fits them and nobody beside them.

    It is easier to be alone among few, so each group is cut into crowds as large as the smallest.
    """
    released, crowd = family.keys(synthetic), min(map(len, groups))
    for group in groups:
        keys = family.keys(group)
        yield (occurrences(keys, released) == 1) & _alone(keys, crowd)


def _alone(keys: NDArray[np.uint64], crowd: int) -> Flags:
    # The last crowd is filled up with people from the first.
    padded = np.resize(keys, -(-len(keys) // crowd) * crowd)
    marked = row_keys(np.array([padded, np.arange(len(padded), dtype=np.uint64) // crowd]))
    return np.asarray(occurrences(marked[: len(keys)], marked) == 1)
