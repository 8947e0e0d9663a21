"""A first look at a service: what it answers, how it refuses, and what noise it has."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from dpaudit.attacks.queries.averaging import Flags, Floats, Wording, queries
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.queries.client import REPEATS, Client
from dpaudit.audit.queries.service import PROTOCOL, Persistence

# Finds any budget of fewer answers, and takes 12 s at 3 ms a query.
SURVEYED_QUERIES = 4096
STAYS_SHUT = (
    "The service stopped answering, even when opened afresh, so its budget outlives `open`. That "
    "is right in production, but each trial needs its own budget: have the target create one."
)


class Freshness(Enum):
    """Of the noise."""

    FRESH = auto()
    REPEATED = auto()
    """Every opening draws the same."""
    ABSENT = auto()


@dataclass(frozen=True)
class Survey:
    """It steers the attacks and the diagnosis, and is no evidence."""

    obstacle: str | None = None
    """Why the service cannot be audited, if so."""
    noise: Freshness = Freshness.FRESH
    answers: int | None = None
    """How many queries about one row it answers, where it then refuses for good."""


def survey(client: Client, row: int) -> Survey:
    """Also tells the client which sizes of query to ask, and how to meet a refusal."""
    values, order = client.values, client.rng.permutation(len(client.values))
    ladder = np.unique([*np.geomspace(1, len(values), 12).round(), 1, 2, len(values) // 2])
    client.sizes = tuple(n for n in map(int, ladder) if _given(client.ask(values, [order[:n]])))
    if not client.sizes:
        if client.complaint and not client.out_of_runs:
            raise TargetError(f"The service answered no query: {client.complaint}\n{PROTOCOL}")
        return Survey("The service answered no query, so nothing could be tested.")
    size = client.size_near(8)
    asked = queries(Wording.REWORD, row, len(values), size, SURVEYED_QUERIES, client.rng)
    answered = ~np.isnan(client.ask(values, asked)[0])
    if stays_shut(client):
        return Survey(STAYS_SHUT)
    if retries := _longest_closure(answered):
        client.persistence = Persistence(retries)
    elif not answered[-1]:
        client.persistence = Persistence(1, waits=True)
        if _given(client.ask(values, asked[: 3 * answered.sum() + 8])) < 2 * answered.sum() + 4:
            client.persistence = Persistence()
    limited = not answered[-1] and not client.persistence.retries
    return Survey(None, _noise(client, row), max(int(answered.sum()), 1) if limited else None)


def stays_shut(client: Client) -> bool:
    """Whether a new opening no longer answers the kinds of query that the first ones did."""
    order = client.rng.permutation(len(client.values))
    tries = (client.ask(client.values, [order[:size]], 2) for size in client.sizes[::-1])
    return not any(map(_given, tries)) and not client.out_of_runs


def _given(answers: Floats) -> int:
    return int((~np.isnan(answers)).sum())


def _longest_closure(answered: Flags) -> int:
    """The most refusals in a row that an answer followed."""
    return int(np.diff(np.flatnonzero(answered), prepend=-1).max(initial=1)) - 1


def _noise(client: Client, row: int) -> Freshness:
    values = client.values
    asked = queries(Wording.REWORD, row, len(values), client.size_near(32), REPEATS, client.rng)
    answers = client.ask(values, asked, REPEATS)
    given = ~np.isnan(answers).any(axis=0)
    if not given.any() or np.ptp(answers[:, given], axis=0).any():
        return Freshness.FRESH
    first, sums = answers[0, given], np.array([values[rows].sum() for rows in asked])[given]
    if not np.array_equal(first, first.round()):
        return Freshness.ABSENT if np.allclose(first, sums) else Freshness.REPEATED
    # Whole answers that keep the order of the true sums are exact, rounded or clipped.
    crossed = (sums[:, None] <= sums) & (first[:, None] > first)
    return Freshness.REPEATED if crossed.any() else Freshness.ABSENT
