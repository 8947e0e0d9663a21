"""Laplace counts, sums, means and histograms of one secret column."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.audit.accounting.ledger import BudgetExceededError, Ledger
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.teaching.service.defences import (
    Defences,
    LaplaceNoise,
    Trail,
    randomized_response,
)
from dpaudit.audit.teaching.service.query import Floats, Query

Answer = float | Floats | None


class ReleaseService:
    """Which rows exist is public, and neighbours replace one value.

    Args:
        values: The secret column. Each value counts as the nearest one in `domain`.
        domain: The values that a row may hold, which must not be read from the data.
        epsilon: The total.
        query_epsilon: What a query spends, on average over a batch.
        defences: Without any, the service answers for ever.
        rng: The source of its noise.

    Attributes:
        ledger: The budget for answers, if there is one.
        trail: Its `flags` list the queries that resembled earlier ones.
    """

    def __init__(
        self,
        values: ArrayLike,
        domain: ArrayLike = (0, 1),
        *,
        epsilon: float = 1.0,
        query_epsilon: float = 0.1,
        defences: Defences | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.domain = np.unique(np.asarray(domain, dtype=np.float64))
        if len(self.domain) < 2 or not np.isfinite(self.domain).all():
            raise InputError("The domain needs at least two finite values.")
        if not (0 < epsilon < math.inf and 0 < query_epsilon < math.inf):
            raise InputError("epsilon and query_epsilon must be finite and above 0.")
        self.defences = defences = defences or Defences()
        rng = rng or np.random.default_rng()
        between = (self.domain[1:] + self.domain[:-1]) / 2
        self._codes, self._kept = np.searchsorted(between, np.asarray(values, dtype=float)), 1.0
        if defences.input_noise:
            epsilon, query_epsilon = epsilon / 2, query_epsilon / 2
            self._codes, self._kept = randomized_response(
                self._codes, len(self.domain), epsilon, rng
            )
        self.ledger = None
        if defences.budget:
            total = Claim(epsilon, neighbours="replace")
            self.ledger = Ledger.create(
                None, total, budgets=defences.tiers, reserve=defences.reserve
            )
        self.trail = Trail()
        self._query_epsilon = query_epsilon
        self._noise = LaplaceNoise(defences.noise_correlation, rng)
        self._last: dict[object, Floats] = {}

    def count(self, rows: ArrayLike, value: float) -> Answer:
        """How many of these rows hold `value`. Like every answer, it is None if refused."""
        return self.answer([Query("count", rows, value)])[0]

    def sum(self, rows: ArrayLike) -> Answer:
        """The sum over these rows. This method is the `ask` that the audits expect."""
        return self.answer([Query("sum", rows)])[0]

    def mean(self, rows: ArrayLike) -> Answer:
        """The mean over these rows."""
        return self.answer([Query("mean", rows)])[0]

    def histogram(self, rows: ArrayLike) -> Answer:
        """How many of these rows hold each value of the sorted domain."""
        return self.answer([Query("histogram", rows)])[0]

    def answer(self, batch: Sequence[Query], *, urgent: bool = False) -> list[Answer]:
        """One answer per query, None where it is refused. An `urgent` batch spends the reserve."""
        for query in batch:
            if query.rows[0] < 0 or query.rows[-1] >= len(self._codes):
                raise InputError(f"Rows are numbered from 0 to {len(self._codes) - 1}.")
        weights = [
            query.sensitivity(self.domain) if self.defences.by_sensitivity else 1.0
            for query in batch
        ]
        total = self._query_epsilon * len(batch)
        return [
            self._answer(query, total * weight / math.fsum(weights), urgent)
            for query, weight in zip(batch, weights, strict=True)
        ]

    def _answer(self, query: Query, epsilon: float, urgent: bool) -> Answer:
        weights, defences = query.weights(self.domain), self.defences
        if defences.trail and self.trail.note(query) and defences.trail == "refuse":
            return None
        # An answer that a rule then withholds was still drawn, so it is paid for.
        if not self._charge(query, epsilon, urgent):
            return None
        exact = weights @ np.bincount(self._codes[query.rows], minlength=len(self.domain))
        noisy = exact + self._noise.draw(query.sensitivity(self.domain) / epsilon, len(exact))
        if defences.input_noise:
            noisy = (noisy - (1 - self._kept) * len(query.rows) * weights.mean(axis=1)) / self._kept
        if defences.consistency:
            last = self._last.get(query.key)
            if (reviewed := defences.consistency.review(query, self.domain, noisy, last)) is None:
                return None
            noisy, self._last[query.key] = reviewed, reviewed.copy()
        return noisy if query.kind == "histogram" else float(noisy[0])

    def _charge(self, query: Query, epsilon: float, urgent: bool) -> bool:
        if self.ledger is None:
            return True
        tier = query.kind if query.kind in (self.defences.tiers or ()) else "general"
        budget = "reserve" if urgent and self.defences.reserve else tier
        try:
            self.ledger.spend(Claim(epsilon, neighbours="replace"), budget, note=query.kind)
        except BudgetExceededError:
            return False
        return True
