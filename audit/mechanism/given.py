"""Checks that a pair which the user gives is one that the claim covers."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.mechanism.domain import Domain, Sort, outside_bounds, values_of
from dpaudit.audit.mechanism.recipes import Given

Rows = tuple[tuple[int, ...], tuple[int, ...]]
_ROUNDING = 1e-9


def given_pair(
    domain: Domain, neighbour: Any, claim: Claim, *, may_be_equal: bool = False
) -> Given:
    """The user's data and `neighbour`, in the same types, refused unless they are neighbours."""
    first, second = _aligned(domain, neighbour)
    for name, column in domain.columns.items():
        for table, which in ((first, "data"), (second, "neighbour")):
            if column.bounds and outside_bounds(replace(column, values=table[name])).any():
                raise InputError(
                    f"The {which} has a value of {name!r} outside the bounds, so the claim does "
                    "not cover this pair. Widen --bounds, or change that value."
                )
    check = _moved if claim.neighbours.endswith(("answer", "answers")) else _changed
    rows = check(first, second, claim)
    if not any(rows) and not may_be_equal:
        raise InputError("The neighbour is the same as the data. Give a table that differs.")
    one, other = (
        domain.assemble([values_of(t[name]) for name in domain.columns]) for t in (first, second)
    )
    return Given(one, other, rows)


def _aligned(domain: Domain, neighbour: Any) -> tuple[Any, Any]:
    names = list(domain.columns)
    data = pd.DataFrame({name: column.values for name, column in domain.columns.items()})
    other = pd.DataFrame(neighbour).rename(columns=str)
    if not isinstance(neighbour, pd.DataFrame) and other.shape[1] in (0, len(names)):
        other = other.set_axis(names, axis=1) if other.shape[1] else data[:0]
    if sorted(other.columns) != sorted(names):
        raise InputError(
            f"The neighbour has the columns {', '.join(other.columns)}, but the data has "
            f"{', '.join(names)}. Give both the same columns."
        )
    both = pd.concat([data, other[names]], ignore_index=True) if len(other) else data
    for name, column in domain.columns.items():
        if column.sort is Sort.NUMBER and both[name].dtype.kind not in "iuf":
            raise InputError(f"{name!r} is numeric in the data but not in the neighbour. Fix that.")
    return both[: len(data)], both[len(data) :]


def _moved(first: Any, second: Any, claim: Claim) -> Rows:
    if first.shape != second.shape or first.shape[1] != 1:
        raise _not_neighbours(claim, f"they have shapes {first.shape} and {second.shape}")
    moves = np.abs(first.to_numpy(dtype=np.float64) - second.to_numpy(dtype=np.float64)).ravel()
    moved = tuple(np.flatnonzero(moves != 0).tolist())
    if not moves.max() <= 1 + _ROUNDING:
        raise _not_neighbours(claim, f"answer {np.argmax(moves)} moves by more than 1")
    if claim.neighbours == "one-answer" and len(moved) > 1:
        raise _not_neighbours(claim, f"{len(moved):,} answers move")
    return moved, moved


def _changed(first: Any, second: Any, claim: Claim) -> Rows:
    both = pd.concat([first, second])
    codes = [pd.factorize(column)[0] for _, column in both.items()]
    records = list(zip(*(column.tolist() for column in codes), strict=True))
    sides = records[: len(first)], records[len(first) :]
    rows = _unmatched(sides[0], sides[1]), _unmatched(sides[1], sides[0])
    if not any(rows):
        return rows
    if claim.unit is None:
        counts = sorted(map(len, rows))
        if counts != ([1, 1] if claim.neighbours == "replace" else [0, 1]):
            raise _not_neighbours(
                claim,
                f"the data has {len(rows[0]):,} rows that the neighbour lacks, and the neighbour "
                f"{len(rows[1]):,} that the data lacks",
            )
        return rows
    unit = list(both.columns).index(claim.unit)
    everyone = [{record[unit] for record in side} for side in sides]
    touched = [{side[row][unit] for row in own} for side, own in zip(sides, rows, strict=True)]
    people = touched[0] | touched[1]
    gone, new = len(everyone[0] - everyone[1]), len(everyone[1] - everyone[0])
    if claim.neighbours == "replace":
        fits = gone == new and len(people) == 1 + new <= 2
    else:
        fits = len(people) == gone + new == 1
    if not fits:
        raise _not_neighbours(
            claim, f"rows of {len(people):,} people differ, {gone:,} are gone and {new:,} are new"
        )
    return rows


def _unmatched(own: list[Any], other: list[Any]) -> tuple[int, ...]:
    spare = Counter(other)
    rows = []
    for row, record in enumerate(own):
        spare[record] -= 1
        if spare[record] < 0:
            rows.append(row)
    return tuple(rows)


def _not_neighbours(claim: Claim, reason: str) -> InputError:
    return InputError(
        f"The two tables are not {claim.neighbours} neighbours: {reason}. "
        "Change the neighbour, or name the relation that you mean with --neighbours."
    )
