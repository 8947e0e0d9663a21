"""The switches of the reference service."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.teaching.service.query import KINDS, Floats, Query


@dataclass(frozen=True)
class Consistency:
    """Rules applied before release. They see noisy answers only, so they cost no privacy.

    Attributes:
        impossible: Pairs of rows and a value that is publicly known not to occur in them. An answer
            is moved into the range that these and the number of rows leave.
        largest_change: Withhold an answer that is further than this from the query's last one.
        rules: Withhold an answer unless each `rule(query, answer)` is true.
    """

    impossible: Sequence[tuple[ArrayLike, float]] = ()
    largest_change: float = np.inf
    rules: Sequence[Callable[[Query, Floats], bool]] = ()

    def review(
        self, query: Query, domain: Floats, noisy: Floats, last: Floats | None
    ) -> Floats | None:
        """The answer to release, or None to withhold it."""
        possible = np.ones((len(query.rows), 1, len(domain)), dtype=bool)
        for rows, value in self.impossible:
            possible[np.isin(query.rows, rows)] &= domain != value
        weights = query.weights(domain)
        least = np.where(possible, weights, np.inf).min(axis=2).sum(axis=0)
        most = np.where(possible, weights, -np.inf).max(axis=2).sum(axis=0)
        answer = np.clip(noisy, least, most)
        if last is not None and np.abs(answer - last).max() > self.largest_change:
            return None
        return answer if all(rule(query, answer) for rule in self.rules) else None


@dataclass(frozen=True, kw_only=True)
class Defences:
    """Each can be switched on alone. With none, the service answers for ever.

    Attributes:
        budget: Charge every answer to a ledger, and refuse once the total is spent.
        tiers: Each kind of query's share of that budget. Other kinds share what is left.
        reserve: The share that only urgent queries can spend.
        by_sensitivity: Share a batch's ε in proportion to sensitivity, and not equally.
        consistency: Rules that read the noisy answer before it is released.
        trail: `flag` notes repeats, differencing pairs and near-duplicates; `refuse` refuses them.
        noise_correlation: The correlation of successive noise. The ledger assumes 0, so any other
            value voids the guarantee.
        input_noise: Spend half of ε on randomized response to the data, and half on the answers.
    """

    budget: bool = False
    tiers: Mapping[str, float] | None = None
    reserve: float = 0.0
    by_sensitivity: bool = False
    consistency: Consistency | None = None
    trail: str | None = None
    noise_correlation: float = 0.0
    input_noise: bool = False

    def __post_init__(self) -> None:
        if (self.tiers or self.reserve) and not self.budget:
            raise InputError("Tiers and a reserve divide a budget. Add budget=True.")
        if not set(self.tiers or ()) <= set(KINDS):
            raise InputError(f"Tiers are named after kinds of query: {', '.join(KINDS)}.")
        if self.trail not in (None, "flag", "refuse"):
            raise InputError(f"trail is 'flag', 'refuse' or None, but is {self.trail!r}.")
        if not -1 < self.noise_correlation < 1:
            raise InputError("noise_correlation must lie strictly between -1 and 1.")
