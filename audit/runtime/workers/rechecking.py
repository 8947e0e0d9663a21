"""Shows by behaviour that saved results still hold: some of their tasks are run again.

A target can change in ways that no hash of its files shows, such as through a database.
"""

import pickle
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

# Going on then costs about a tenth of the saved work.
_ONE_IN = 10


class StaleWork(BaseException):
    """A task no longer gives its saved result. No audit may take this for the target's error."""


class Recheck:
    """Chooses among the saved tasks of one batch."""

    def __init__(self) -> None:
        self._seen: Counter[str | None] = Counter()

    def is_due(self, game: str | None) -> bool:
        """True first for each game, since a change may show on one pair of tables alone."""
        self._seen[game] += 1
        return game is None or self._seen[game] % _ONE_IN == 1


def game_of(task: Any) -> list[Any]:
    """The parts of a task that say what is played, unlike its seed, coins and number of runs."""
    parts = _fields(task) if _has_fields(task) else task if isinstance(task, tuple) else ()
    return [part for part in parts if _has_fields(part)]


def same_result(first: Any, second: Any) -> bool:
    """Whether two unpickled results are equal, but for the time that they took."""
    if type(first) is not type(second):
        return False
    if _has_fields(first):
        return same_result(_fields(first), _fields(second))
    if isinstance(first, Mapping):
        return same_result(list(first.items()), list(second.items()))
    if isinstance(first, np.ndarray) and first.dtype.hasobject:
        return same_result(first.tolist(), second.tolist())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same_result, first, second))
    if isinstance(first, set | frozenset):
        return bool(first == second)
    return pickle.dumps(first) == pickle.dumps(second)


def _fields(value: Any) -> list[Any]:
    names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
    return [getattr(value, name) for name in names if "seconds" not in name]


def _has_fields(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or (is_dataclass(value) and not isinstance(value, type))
