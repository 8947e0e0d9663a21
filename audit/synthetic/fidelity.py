"""How closely a synthetic table follows the real one, overall and where rows are few."""

from typing import Any

import numpy as np

from dpaudit.attacks.synthetic.coding import MOST_CELLS, Coded
from dpaudit.attacks.synthetic.columns import UNKNOWN, Floats
from dpaudit.attacks.synthetic.membership import column_pairs, pair_cells
from dpaudit.audit.synthetic.comparison import Comparison

RARE = 0.01
_FEWEST_IN_GROUP = 5


def marginals(tables: Comparison) -> list[dict[str, Any]]:
    """Each column's total variation distance from the real table, numbers cut into deciles."""
    return [_distances(tables, (at, at)) for at in range(len(tables.names))]


def pairs(tables: Comparison, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The same for two-way tables."""
    return [_distances(tables, pair) for pair in column_pairs(len(tables.names), rng)]


def rare_categories(tables: Comparison) -> dict[str, Any]:
    """What became of the categories that hold under 1% of the real rows."""
    real, synthetic = [np.empty(0)], [np.empty(0)]
    invented = np.zeros(len(tables.synthetic), dtype=bool)
    for at in categorical(tables):
        count = len(tables.coding.columns[at].codes)
        shares = [
            _code_shares(table.values[at], count) for table in (tables.real, tables.synthetic)
        ]
        rare = (shares[0] > 0) & (shares[0] < RARE)
        real.append(shares[0][rare])
        synthetic.append(shares[1][rare])
        invented |= tables.synthetic.values[at] == UNKNOWN
    return _fate(real, synthetic) | {"invented_share": float(invented.mean())}


def small_groups(tables: Comparison, rng: np.random.Generator) -> dict[str, Any]:
    """What became of the groups that two values define: at least five real rows, and under 1%."""
    real, synthetic = [np.empty(0)], [np.empty(0)]
    for pair in column_pairs(len(tables.names), rng):
        shares = _shares(tables.real, pair)
        small = (shares * len(tables.real) > _FEWEST_IN_GROUP - 0.5) & (shares < RARE)
        real.append(shares[small])
        synthetic.append(_shares(tables.synthetic, pair)[small])
    return _fate(real, synthetic)


def categorical(tables: Comparison) -> list[int]:
    """The places of the columns of categories, without identifiers and free text."""
    return [
        at
        for at, column in enumerate(tables.coding.columns)
        if not column.ordered and len(np.unique(tables.real.values[at])) <= len(tables.real) / 2
    ]


def _fate(real_parts: list[Floats], synthetic_parts: list[Floats]) -> dict[str, Any]:
    real, synthetic = np.concatenate(real_parts), np.concatenate(synthetic_parts)
    return {
        "count": len(real),
        "lost": int(np.sum(synthetic == 0)),
        "halved": int(np.sum((synthetic > 0) & (synthetic <= real / 2))),
        "doubled": int(np.sum(synthetic >= 2 * real)),
        "size_ratio": float(synthetic.sum() / real.sum()) if len(real) else None,
    }


def _distances(tables: Comparison, pair: tuple[int, int]) -> dict[str, Any]:
    real = _shares(tables.real, pair)
    return {
        "columns": [tables.names[at] for at in dict.fromkeys(pair)],
        "distance": float(np.abs(_shares(tables.synthetic, pair) - real).sum() / 2),
        "holdout": float(np.abs(_shares(tables.holdout, pair) - real).sum() / 2),
    }


def _shares(table: Coded, pair: tuple[int, int]) -> Floats:
    return np.bincount(pair_cells(table, *pair), minlength=MOST_CELLS**2) / len(table)


def _code_shares(codes: Floats, count: int) -> Floats:
    return np.bincount(codes[codes >= 0].astype(np.intp), minlength=count) / len(codes)
