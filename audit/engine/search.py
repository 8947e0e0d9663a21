"""Finds the most promising game by successive halving. Nothing seen here is evidence."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.runtime.clock import Stopped

HOPEFUL, CAREFUL, SURE = 1.3, 2.6, 3.6
"""Standard errors by which rates are doubted: to survive a round, to lead, to end the search."""
_HALVING = 2.2
# A round's first step is at least this long, and each later one doubles the runs.
_FIRST_STEP = 16


class Candidate(Protocol):
    """A game, with the best attack that its search runs have shown."""

    def merit(self, caution: float) -> float:
        """How far that attack goes beyond the claim, with its rates doubted by `caution`.

        It is above 0 where the attack would beat the claim.
        """


C = TypeVar("C", bound=Candidate)


def search(
    candidates: Sequence[C],
    advance: Callable[[Sequence[C], int], None],
    budget: Budget,
    *,
    keep: int = 2,
    to_the_end: bool = False,
) -> list[C]:
    """The `keep` best candidates, best first. Each round has an equal part of the runs.

    Unless the runs are capped, the search ends once a candidate is sure to beat the claim.

    Args:
        advance: Gives each of these candidates so many more runs, or fewer, and spends them.
        to_the_end: Use all runs anyway, since the fault that shows first may hide a graver one.
    """
    field, given, to_the_end = list(candidates), 0, to_the_end or budget.capped
    rounds = max(1, math.ceil(math.log(max(len(field), 1), _HALVING)))
    with suppress(Stopped):
        for number in range(rounds if field else 0):
            goal = given + budget.left // (rounds - number) // len(field)
            while given < goal:
                step = goal - given if to_the_end else max(given, _FIRST_STEP)
                step = step if given + 1.5 * step < goal else goal - given
                advance(field, step)
                given += step
                if not to_the_end and any(map(is_sure, field)):
                    return ranked(field, CAREFUL)[:keep]
            field = ranked(field, HOPEFUL)[: max(keep, math.ceil(len(field) / _HALVING))]
    return ranked(field, CAREFUL)[:keep]


def ranked(candidates: Sequence[C], caution: float) -> list[C]:
    """Best first. Merits are rounded, so that the last digits of a sum decide no tie."""
    return sorted(candidates, key=lambda one: -round(one.merit(caution), 6))


def is_sure(candidate: Candidate) -> bool:
    return candidate.merit(SURE) > 0
