"""The neighbouring data sets for which a curve holds.

A guarantee for adding or removing a record, and one for replacing it, each hold also for zeroing it
out: putting a fixed blank in its place. So a composition of both kinds holds for that alone.
"""

from collections.abc import Iterable

from dpaudit.theory.errors import ParameterError

Neighbours = frozenset[str] | None
"""None stands for whichever neighbours the sensitivity was worked out for."""

ADD_REMOVE, REPLACE, ZERO_OUT = "add-remove", "replace", "zero-out"
_NAMES = (ADD_REMOVE, REPLACE, ZERO_OUT, "one-answer", "all-answers")


def implied_by(name: str) -> frozenset[str]:
    """All that a guarantee for these neighbours holds for."""
    if name not in _NAMES:
        raise ParameterError(f"Unknown neighbours {name!r}. Choose from: {', '.join(_NAMES)}.")
    return frozenset({name, ZERO_OUT} if name in (ADD_REMOVE, REPLACE) else {name})


def shared(each: Iterable[Neighbours]) -> Neighbours:
    """Those for which several guarantees hold together."""
    if not (stated := {one for one in each if one is not None}):
        return None
    if common := frozenset.intersection(*stated):
        return common
    raise ParameterError(
        f"Guarantees for different neighbours ({'; '.join(sorted(map(describe, stated)))}) do not "
        "add up. Work them out for the same ones."
    )


def of_group(neighbours: Neighbours) -> Neighbours:
    """A curve for two or more changes covers a replacement: one record goes, and another comes."""
    return neighbours | {REPLACE} if neighbours and ZERO_OUT in neighbours else neighbours


def describe(neighbours: frozenset[str]) -> str:
    """The names, without one that the others imply."""
    return " and ".join(sorted(neighbours - {ZERO_OUT} or neighbours))
