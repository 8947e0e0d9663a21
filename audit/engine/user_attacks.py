"""A user's own `score(output) -> float`, which competes with the built-in attacks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Floats, Kind, Special
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.runtime.targets import failure, unwrapped

Score = Callable[[Any], float]
# An infinite score keeps its rank, and can still be squared.
_LARGEST = 1e150


@dataclass(frozen=True)
class Summarised:
    """A target's output for the user's attacks, and a summary of it for the built-in ones."""

    summary: Any
    output: Any


@dataclass(frozen=True)
class UserAttack:
    """A score, and the name by which a report knows it."""

    name: str
    score: Score

    @property
    def feature(self) -> Feature:
        return Feature((self.name,), Kind.SCORE)

    def scores(self, outputs: Iterable[Any]) -> Floats:
        """NaN where the target raised, or the attack found nothing to read."""
        return np.clip([self._score(output) for output in outputs], -_LARGEST, _LARGEST)

    def _score(self, output: Any) -> float:
        if isinstance(output, Special):
            return math.nan
        output = output.output if isinstance(output, Summarised) else output
        try:
            score: Any = self.score(output)
            if isinstance(score, SupportsFloat) and np.ndim(score) == 0:  # type: ignore[arg-type]
                return float(score)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The attack {self.name} fails on an output of type {type(output).__name__} with "
                f"{failure(error)}\nIt must score the output on any table, even an empty one."
            ) from error
        raise InputError(
            f"The attack {self.name} returns a {type(score).__name__}. Return one number."
        )


def checked_attacks(scores: Sequence[Score]) -> tuple[UserAttack, ...]:
    """Each score under a name of its own."""
    if not isinstance(scores, Sequence) or not all(map(callable, scores)):
        raise InputError("attacks must be a list of functions, each `score(output) -> float`.")
    names = [getattr(one, "__name__", type(one).__name__) for one in map(unwrapped, scores)]
    return tuple(
        UserAttack(name if names.count(name) == 1 else f"{name} (number {at + 1})", score)
        for at, (name, score) in enumerate(zip(names, scores, strict=True))
    )
