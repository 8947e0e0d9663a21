"""Finds the non-members that are members too, which would make a model look safer.

Equal rows may be different people. Leaving those out of one side alone would make the sides differ,
and the attacks would measure that. So rows are left out only where chance explains few of them.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks.models.membership import Mask
from dpaudit.audit.core.errors import InputError

Keys = NDArray[np.uint64]

# Of the rows that are left out, at most this share may be other people.
_MOST_BY_CHANCE = 0.2
# A table with more columns of distinct whole numbers has them as features.
_MOST_IDS = 5
_SIGMAS = 4
_UNLIKELY = 1e-4


def id_columns(table: pd.DataFrame, member: Mask) -> list[Hashable]:
    """The columns that may name the rows: whole numbers or text, mostly distinct on each side."""

    def may_name(column: pd.Series) -> bool:
        if pd.api.types.is_float_dtype(column) and (column.dropna() % 1 != 0).any():
            return False
        return all(column[side].nunique() > max(2, side.sum() / 2) for side in (member, ~member))

    found = [name for name, column in table.items() if may_name(column)]
    return found if len(found) <= _MOST_IDS else []


def without_overlap(
    table: pd.DataFrame, member: Mask, warnings: list[str], ids: Sequence[Hashable] = ()
) -> Mask:
    """The rows to keep. The columns `ids` may name people, or count the rows of each side."""
    ids = list(ids) if len(ids) < table.shape[1] else []
    keys = _keys(table.drop(columns=ids))
    twice = _in_both(keys, member, 0)
    if ids:
        twice |= _in_both(_keys(table), member, _agreeing_by_chance(table, member, ids))

    same_table = np.array_equal(keys[member], keys[~member]) and len(set(keys)) > 1
    equal = np.isin(keys[~member], keys[member])
    if same_table or (twice.any() and equal.all() and twice[~member].mean() > 0.5):
        raise InputError(
            "Every non-member is also among the members. Give records that the model was not "
            "trained on."
        )
    if twice.any():
        warnings.append(
            f"{twice.sum():,} of {len(equal):,} non-members are equal to a member, so the two sets "
            "overlap. Those non-members were left out."
        )
    elif _is_excess(equal, pd.Series(keys[member]).duplicated(keep=False).mean()):
        warnings.append(
            "Non-members equal a member more often than members repeat. They may be other people, "
            "so all were kept. If the two sets overlap, these figures understate the risk."
        )
    return ~twice


def _keys(table: pd.DataFrame) -> Keys:
    return np.asarray(pd.util.hash_pandas_object(table, index=False))


def _agreeing_by_chance(table: pd.DataFrame, member: Mask, ids: list[Hashable]) -> int:
    """Where each side counts from 0, a row agrees as often under the next id as under its own."""
    moved = table.copy()
    for name in ids:
        moved[name] = table[name].iloc[np.roll(np.arange(len(table)), 1)].set_axis(table.index)
    named, agreeing, by_chance = (
        int(np.isin(_keys(theirs)[~member], _keys(ours)[member]).sum())
        for ours, theirs in ((table[ids], table[ids]), (table, table), (table, moved))
    )
    # Ids name people if every one that is on both sides has the same row on both.
    name_people = agreeing == named > by_chance and (by_chance / named) ** named < _UNLIKELY
    return 0 if name_people else by_chance


def _in_both(keys: Keys, member: Mask, by_chance: int) -> Mask:
    """The non-members whose row is on each side once, unless chance makes many such pairs."""
    _, kind = np.unique(keys, return_inverse=True)
    ours, theirs = (np.bincount(kind, side)[kind] for side in (member, ~member))
    paired: Mask = ~member & (ours == 1) & (theirs == 1)
    # Chance pairs rows across the sides about as often as within one (Good, 1953).
    ratio = np.sum(~member) / member.sum()
    within = np.sum(member & (ours == 2)) * ratio, np.sum(~member & (theirs == 2)) / ratio
    return paired & bool(max(by_chance, *within) <= _MOST_BY_CHANCE * paired.sum())


def _is_excess(equal: Mask, repeated: float) -> bool:
    spread = np.sqrt(2 * repeated * (1 - repeated) / len(equal))
    return bool(equal.mean() > repeated + _SIGMAS * spread)
