"""Neighbours for a vector of query answers.

The patterns extend those of Ding et al., "Detecting Violations of Differential Privacy" (2018).
"""

import math
from collections.abc import Iterator

import numpy as np

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.engine.game import Games
from dpaudit.audit.mechanism.domain import Domain, Sort
from dpaudit.audit.mechanism.recipes import Move, Moves

_MOST_PLACES = 64
_CORE = 10


def answer_games(domain: Domain, relation: str) -> Games:
    """Moves from the user's answers, and from a tie between all of them."""
    values = _answers(domain)
    patterns = list((_one if relation == "one-answer" else _all)(len(values)))
    pairs = [Moves(first, second) for first, second in patterns]
    if (values % 1).any():
        # Whole answers are counts, which no record moves by a fraction.
        pairs.append(Moves((), (Move(0, 1, 1, 0.37),)))
    levels = [float(f"{np.median(values):.1g}")] * bool(np.ptp(values))
    levels += [1.0] * bool(np.abs(values).max() > 1)
    pairs += [Moves(*pattern, level) for level in levels for pattern in patterns[: 2 * _CORE]]
    return Games(pairs[:_CORE], pairs[_CORE:])


def answers_near_zero(domain: Domain) -> Games:
    """An answer of 0, where doubles are densest, against one of 1."""
    ends = {0, len(_answers(domain)) - 1}
    return Games([Moves((), (Move(at, at + 1, 1, 1.0),), 0.0) for at in sorted(ends)])


def _answers(domain: Domain) -> np.ndarray:
    (column, *others) = domain.columns.values()
    if others or column.sort is not Sort.NUMBER:
        raise InputError(
            "For one-answer and all-answers neighbours, the data must be one numeric column of "
            "query answers. Choose it with --column."
        )
    return np.asarray(column.values, dtype=np.float64)


Pattern = tuple[tuple[Move, ...], tuple[Move, ...]]


def _places(length: int) -> list[int]:
    spaced = range(0, length, math.ceil(length / _MOST_PLACES))
    return list(dict.fromkeys([0, length - 1, *spaced]))


def _one(length: int) -> Iterator[Pattern]:
    for at in _places(length):
        for sign in (1.0, -1.0):
            yield (), (Move(at, at + 1, 1, sign),)


def _all(length: int) -> Iterator[Pattern]:
    for sign in (1.0, -1.0):
        yield (), (Move(0, length, 1, sign),)
    if length == 1:
        return
    half = length // 2
    cuts = (1, length - 1, half, length // 4, length - length // 4)
    for cut in dict.fromkeys(cut for cut in cuts if 0 < cut < length):
        for sign in (1.0, -1.0):
            yield (), (Move(0, cut, 1, sign), Move(cut, length, 1, -sign))
    for sign in (1.0, -1.0):
        yield (Move(half, length, 1, sign),), (Move(0, half, 1, sign),)
    yield (), (Move(0, length, 2, 1.0), Move(1, length, 2, -1.0))
    for sign in (1.0, -1.0):
        yield (), (Move(0, 1, 1, sign),)
