"""What one audit sets out to try: the checked data, and the games of each channel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.engine.game import Channel, Games
from dpaudit.audit.mechanism.answers import answer_games, answers_near_zero
from dpaudit.audit.mechanism.domain import (
    Bounds,
    Domain,
    outside_bounds,
    read_domain,
    starting_table,
)
from dpaudit.audit.mechanism.given import given_pair
from dpaudit.audit.mechanism.neighbours import Neighbours
from dpaudit.audit.mechanism.recipes import Given

_SIDE_CHANNELS = {
    Channel.FLOATING_POINT: "Leaks through rounding and low bits",
    Channel.MISSING_VALUES: "NaN, infinite or null values in a column that has none of that kind",
    Channel.TIMING: "The running time",
}


@dataclass(frozen=True)
class Setting:
    """The user's data and claim, checked."""

    claim: Claim
    data: Any
    """As the target receives it."""
    domain: Domain
    bounds: Bounds | None
    given: Given | None
    neighbours: Neighbours | None
    """None for a vector of answers."""
    seen: tuple[Domain, ...]
    """The user's tables as they are, whose texts no report may repeat."""

    @classmethod
    def checked(
        cls, data: Any, claim: Claim, bounds: Bounds | None = None, neighbour: Any = None
    ) -> "Setting":
        if not isinstance(claim, Claim):
            raise InputError(f"The claim is {claim!r}. Give a Claim, such as Claim(epsilon=1).")
        own = read_domain(data, claim.unit, bounds)
        domain = starting_table(own)
        given = None if neighbour is None else given_pair(own, neighbour, claim)
        seen = (own, read_domain(given.second)) if given and len(given.second) else (own,)
        of_records = claim.neighbours in ("add-remove", "replace")
        neighbours = Neighbours(domain, claim.neighbours) if of_records else None
        return cls(claim, own.table(), domain, bounds, given, neighbours, seen)

    @property
    def short_table(self) -> Any:
        """The rows that most pairs start from, where the data has many more."""
        if self.given or not self.neighbours or len(self.domain) < 2 * self.neighbours.rows + 2:
            return None
        return self.domain.table()[: self.neighbours.rows + 1]

    @property
    def exceeded(self) -> list[str]:
        """The columns in which the user's own table passes the bounds."""
        columns = read_domain(self.data, self.claim.unit, self.bounds).columns
        return [name for name, c in columns.items() if c.bounds and outside_bounds(c).any()]

    @property
    def covered_bounds(self) -> Bounds | None:
        """The bounds that every table of the search keeps to."""
        exceeded, columns = self.exceeded, self.domain.columns
        return {n: c.bounds for n, c in columns.items() if c.bounds and n not in exceeded} or None

    def games(self, channel: Channel = Channel.VALUES) -> Games:
        """The pairs that suit a channel."""
        neighbours = self.neighbours
        if channel is Channel.MISSING_VALUES:
            if neighbours is None or self.given is not None:
                raise InputError(
                    "--missing-values makes up records of its own, so it goes with neither "
                    "--neighbour nor a vector of answers. Leave it out."
                )
            games = neighbours.with_missing_values()
        elif self.given is not None:
            games = Games([self.given])
        elif channel is Channel.FLOATING_POINT:
            games = neighbours.near_zero() if neighbours else answers_near_zero(self.domain)
        elif neighbours is None:
            games = answer_games(self.domain, self.claim.neighbours)
        else:
            games = neighbours.candidates()
        if channel is Channel.TIMING:
            games = replace(games, chains=(), limits=(), lone=())
        return replace(games, channel=channel)

    def untested(self, channels: list[Channel]) -> Iterator[str]:
        """What an audit of these channels leaves out."""
        if self.given is not None:
            yield "Any pair of neighbours but the given one."
        else:
            yield "Neighbours and attacks that the search did not try, and leaks too rare to see."
        if self.bounds is not None:
            yield "Numbers outside the bounds, other than any that your table holds."
        if self.neighbours is not None and self.claim.unit is None:
            yield "People who have several rows (add --unit COLUMN)."
        for channel, words in _SIDE_CHANNELS.items():
            if channel not in channels:
                yield f"{words} (add --{channel})."
