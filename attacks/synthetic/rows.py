"""Attacks on the rows of one synthetic table: membership, attribute inference and singling out.

The attacker holds the whole population, members and controls mixed, and does not know which is
which. So where the synthetic table owes nothing to its members, both groups fare alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.coding import MOST_CELLS, Cells, Coded, occurrences, row_keys
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.nearest import nearest

Flags = NDArray[np.bool_]

# Each costs a pass over the tables, so a wide table gets a sample of them.
_MOST_PAIRS, _MOST_SINGLE_COLUMNS, _SUBSETS_OF_EACH_SIZE = 300, 20, 3
# These keep a ratio finite where a distance or a count is 0.
_NEGLIGIBLE_DISTANCE = 0.01
_PRIOR_ROWS = 2.0
# A guess at a number is right within this share of the column's scale.
_TOLERANCE = 0.025
_STEPS = 16


def membership_scores(
    population: Coded, synthetic: Coded, rng: np.random.Generator
) -> dict[str, Floats]:
    """Each attack's score for each row of the population, higher meaning "member"."""
    to_synthetic = nearest(population.positions, synthetic.positions, rng)[1].astype(np.float64)
    to_others = nearest(population.positions, population.positions, rng, skip_own=True)[1]
    return {
        "closeness to a synthetic row": -to_synthetic,
        "closeness, for how unusual the row is": np.log(
            (to_others + _NEGLIGIBLE_DISTANCE) / (to_synthetic + _NEGLIGIBLE_DISTANCE)
        ),
        "excess of the row's values and pairs of values": _excess(population, synthetic, rng),
    }


def column_pairs(columns: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """All pairs of columns, or a sample of them in a wide table."""
    pairs = list(combinations(range(columns), 2))
    return [pairs[at] for at in np.sort(rng.permutation(len(pairs))[:_MOST_PAIRS])]


def pair_cells(table: Coded, first: int, second: int) -> Cells:
    """Each row's cell in the two-way table of these columns."""
    return np.asarray(table.cells[first] * MOST_CELLS + table.cells[second])


def _excess(population: Coded, synthetic: Coded, rng: np.random.Generator) -> Floats:
    """The log ratio of synthetic to population counts in a row's cells, which marginals leak."""
    columns = len(population.cells)
    scores = np.zeros(len(population))
    for pair in [*((at, at) for at in range(columns)), *column_pairs(columns, rng)]:
        cells = pair_cells(population, *pair)
        seen = np.bincount(pair_cells(synthetic, *pair), minlength=MOST_CELLS**2)
        expected = np.bincount(cells, minlength=MOST_CELLS**2) * len(synthetic) / len(population)
        scores += np.log((seen + _PRIOR_ROWS) / (expected + _PRIOR_ROWS))[cells]
    return scores


def guessed_right(
    people: Coded, synthetic: Coded, secret: int, discrete: bool, rng: np.random.Generator
) -> Flags:
    """For each person, whether an attacker who knows their other columns guesses `secret`."""
    known = np.arange(len(people.positions)) != secret
    rows, _ = nearest(people.positions[known], synthetic.positions[known], rng)
    gap = np.abs(synthetic.positions[secret, rows] - people.positions[secret])
    if not discrete:
        return np.asarray(gap <= _TOLERANCE)
    # Rare categories share a cell, but lie further apart than any two numbers.
    return np.asarray((synthetic.cells[secret, rows] == people.cells[secret]) & (gap <= 1))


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
