"""Joins members and non-members, less those on both sides, who would make a model look safer.

Equal rows may be different people. Leaving those out of one side alone would make the sides differ,
and the attacks would measure that. So rows are left out only where chance explains few of them.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.attacks.models.signals import Mask
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables.sheet import loose

Keys = NDArray[np.uint64]

# Of the rows that are left out, at most this share may be other people.
_MOST_BY_CHANCE = 0.2
# A table with more columns of distinct whole numbers has them as features.
_MOST_IDS = 5
_SIGMAS = 4
_UNLIKELY = 1e-4


def joined(members: Any, non_members: Any) -> tuple[Any, Mask]:
    """Two tables or arrays as one, and which rows are members."""
    if isinstance(members, pd.DataFrame) and isinstance(non_members, pd.DataFrame):
        if set(members.columns) != set(non_members.columns):
            spelling = {loose(name): name for name in members.columns}
            non_members = non_members.rename(columns=lambda name: spelling.get(loose(name), name))
        if differing := set(members.columns) ^ set(non_members.columns):
            raise InputError(
                "Members and non-members need the same columns, but only one side has: "
                f"{', '.join(sorted(map(str, differing)))}. Choose those to use with --column."
            )
        both: Any = pd.concat([members, non_members], ignore_index=True)
    else:
        members, non_members = (
            np.asarray(side.toarray() if hasattr(side, "toarray") else side)
            for side in (members, non_members)
        )
        if members.shape[1:] != non_members.shape[1:] or 0 in (members.ndim, non_members.ndim):
            raise InputError(
                f"Members have shape {members.shape} and non-members {non_members.shape}. "
                "Give both in the same form."
            )
        both = np.concatenate([members, non_members])
    if min(len(members), len(non_members)) == 0:
        raise InputError("An attack needs both members and non-members, but one side has no rows.")
    return both, np.arange(len(both)) < len(members)


def rows_within_sides(member: Mask) -> NDArray[np.intp]:
    """Each record's row in its own table, where the members come first."""
    return np.asarray(np.arange(len(member)) - np.where(member, 0, member.sum()))


def joined_groups(group: Any) -> Any:
    """The members' groups and then the non-members'. The name of a column stays as it is."""
    if group is None or isinstance(group, str):
        return group
    if not isinstance(group, tuple | list) or len(group) != 2:
        raise InputError("Give the groups as a pair: the members' and the non-members'.")
    return pd.concat(map(pd.Series, group), ignore_index=True)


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
