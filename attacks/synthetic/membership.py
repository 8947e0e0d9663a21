"""Membership scores from one synthetic table.

The attacker holds the whole population, members and controls mixed, and does not know which is
which. So where the synthetic table owes nothing to its members, both groups score alike.
"""

from itertools import combinations

import numpy as np

from dpaudit.attacks.synthetic.coding import MOST_CELLS, Cells, Coded
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.nearest import nearest

_MOST_PAIRS = 300
_NEGLIGIBLE_DISTANCE = 0.01
_PRIOR_ROWS = 2.0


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
