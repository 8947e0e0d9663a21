"""The reference service's defences, and their switches."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.teaching.service.query import KINDS, Floats, Query

# The overlap from which two queries are near-duplicates.
_NEAR = 0.9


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


@dataclass(frozen=True)
class Flag:
    """Query number `query` is a `repeat`, `differencing` pair or `near-duplicate` of `earlier`."""

    query: int
    earlier: int
    reason: str


class Trail:
    """Remembers queries, and flags those that look like an attack. It never reads the data.

    It compares rows only, since a sum, a mean and a count of the same rows say much the same.
    """

    def __init__(self) -> None:
        self.flags: list[Flag] = []
        self._seen: list[tuple[int, tuple[str, float | None], int]] = []
        self._asked = 0

    def note(self, query: Query) -> bool:
        """Whether the query is flagged."""
        number, self._asked = self._asked, self._asked + 1
        question, rows = (query.kind, query.value), sum(1 << row for row in query.rows.tolist())
        for earlier, its_question, its_rows in self._seen:
            if reason := _resemblance(rows, its_rows, question == its_question):
                self.flags.append(Flag(number, earlier, reason))
                return True
        self._seen.append((number, question, rows))
        return False


def _resemblance(rows: int, others: int, same_question: bool) -> str | None:
    """Sets of rows are the bits of whole numbers."""
    apart = (rows ^ others).bit_count()
    if not apart:
        return "repeat" if same_question else None
    if apart == 1:
        return "differencing"
    return "near-duplicate" if apart <= (1 - _NEAR) * (rows | others).bit_count() else None


class LaplaceNoise:
    """Draws that are each exactly Laplace, and tied in a row by an autoregressive Gaussian."""

    def __init__(self, correlation: float, rng: np.random.Generator) -> None:
        self._correlation, self._rng = correlation, rng
        self._latent = rng.standard_normal()

    def draw(self, scale: float, count: int) -> Floats:
        if not self._correlation:
            return self._rng.laplace(scale=scale, size=count)
        return np.array([scale * self._next() for _ in range(count)])

    def _next(self) -> float:
        fresh = math.sqrt(1 - self._correlation**2) * self._rng.standard_normal()
        self._latent = self._correlation * self._latent + fresh
        size = -math.log(2) - float(special.log_ndtr(-abs(self._latent)))
        return math.copysign(size, self._latent)


def randomized_response(
    codes: NDArray[np.intp], values: int, epsilon: float, rng: np.random.Generator
) -> tuple[NDArray[np.intp], float]:
    """An ε-DP copy, and the chance that a row was kept and not drawn anew from all `values`."""
    kept = -math.expm1(-epsilon) / (1 + (values - 1) * math.exp(-epsilon))
    return np.where(
        rng.random(len(codes)) < kept, codes, rng.integers(values, size=len(codes))
    ), kept
