"""What one audit sets out to try: the checked data, and a search for each channel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.drawing import Lens
from dpaudit.audit.engine.screening import Candidates
from dpaudit.audit.mechanism.answers import answer_candidates, answers_near_zero
from dpaudit.audit.mechanism.diagnosis import Diagnosis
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

VALUES = "values"
SIDE_CHANNELS = {
    "floating-point": "Leaks through rounding and low bits (add --floating-point).",
    "missing-values": "NaN, infinite or null values in a column that has none of that kind (add "
    "--missing-values).",
    "timing": "The running time (add --timing).",
}
_LENSES = {"floating-point": Lens.BITS, "timing": Lens.TIME}
_DIAGNOSES = {
    "floating-point": Diagnosis(
        Cause.FLOATING_POINT,
        "The low bits of the output tell the two tables apart: noise added in floating point "
        "reaches different sets of numbers from different true values.",
        "Use a sampler that is safe in floating point, such as OpenDP's or the snapping mechanism.",
    ),
    "missing-values": Diagnosis(
        Cause.MISSING_VALUES,
        "With missing or infinite values in the table, one record shows in the output.",
        "Drop such values, or fill them with a public constant. NaN survives a clip.",
    ),
    "timing": Diagnosis(
        Cause.TIMING,
        "The running time, with the output, tells the two tables apart.",
        "Hide the time from whoever receives the output, or pad each call to a fixed duration.",
    ),
}
LONE_KEY = Diagnosis(
    Cause.DOMAIN,
    "A key or a value that one record alone has shows more often than δ allows, and never shows "
    "without that record.",
    "Raise the threshold on noisy counts until a count of 1 passes it with a chance of at most δ, "
    "for all of a person's keys together. Or take the keys from a public list.",
)


@dataclass(frozen=True)
class Track:
    """One search: of the output's values, or of a side channel."""

    channel: str
    candidates: Candidates

    @property
    def lens(self) -> Lens:
        return _LENSES.get(self.channel, Lens.VALUES)

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The cause, where the channel settles it."""
        return _DIAGNOSES.get(self.channel)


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

    def track(self, channel: str) -> Track:
        """The pairs that suit a channel."""
        neighbours = self.neighbours
        if channel == "missing-values":
            if neighbours is None or self.given is not None:
                raise InputError(
                    "--missing-values makes up records of its own, so it goes with neither "
                    "--neighbour nor a vector of answers. Leave it out."
                )
            return Track(channel, neighbours.with_missing_values())
        if self.given is not None:
            return Track(channel, Candidates([self.given]))
        if channel == "floating-point":
            near_zero = neighbours.near_zero() if neighbours else answers_near_zero(self.domain)
            return Track(channel, near_zero)
        if neighbours is None:
            return Track(channel, answer_candidates(self.domain, self.claim.neighbours))
        candidates = neighbours.candidates()
        return Track(
            channel,
            replace(candidates, chains=(), limits=(), lone=())
            if channel == "timing"
            else candidates,
        )

    def untested(self, channels: list[str]) -> Iterator[str]:
        """What an audit of these channels leaves out."""
        if self.given is not None:
            yield "Any pair of neighbours but the given one."
        else:
            yield "Neighbours and attacks that the search did not try, and leaks too rare to see."
        if self.bounds is not None:
            yield "Numbers outside the bounds, other than any that your table holds."
        if self.neighbours is not None and self.claim.unit is None:
            yield "People who have several rows (add --unit COLUMN)."
        yield from (words for channel, words in SIDE_CHANNELS.items() if channel not in channels)
