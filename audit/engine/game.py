"""What differs between the two worlds that an attack must tell apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol


class Game(Protocol):
    """Two tables to compare. It travels to workers, so it should be a small recipe."""

    def tables(self, data: Any, /) -> tuple[Any, Any]:
        """Both tables, made from the audit's data."""


class Channel(StrEnum):
    """The way by which a record may show."""

    VALUES = "values"
    FLOATING_POINT = "floating-point"
    MISSING_VALUES = "missing-values"
    TIMING = "timing"

    @property
    def reads_values(self) -> bool:
        """Whether the attack sees the output as it is, and nothing else."""
        return self in (Channel.VALUES, Channel.MISSING_VALUES)


@dataclass(frozen=True)
class Chain:
    """Tables that each differ from the next by one step. `link(k)` pairs table k with k + 1."""

    link: Callable[[int], Game]
    links: int


@dataclass(frozen=True)
class Limit:
    """A game with a number so large that it counts only if an integer type ends there.

    Otherwise it would find leaks through rounding. A cast shows as a jump `across` the limit, after
    next to no change `below` it.
    """

    game: Game
    below: Game
    across: Game


@dataclass(frozen=True)
class Games:
    """The games of one search, in order of promise. A small budget leaves out the last ones."""

    core: Sequence[Game]
    """These get more runs even if the first few show nothing, as with a rare leak."""
    others: Sequence[Game] = ()
    reserve: Sequence[Game] = ()
    """Far-out games, which might exhaust memory or never return."""
    gauges: Sequence[Game] = ()
    """If the work or the output swells on one of these, the reserve and the limits stay untried."""
    limits: Sequence[Limit] = ()
    chains: Sequence[Chain] = ()
    """Searched for a step at which the output changes its nature."""
    lone: Sequence[tuple[Game, Game]] = ()
    """A game whose record has a key of its own, and one that shows that key in a crowd."""
    simpler: Callable[[Game], Iterable[Game]] = lambda game: ()
    """Smaller forms of a game, smallest first."""
    channel: Channel = Channel.VALUES
