"""One audit's access to the service: its seeds, its workers, and what it may still spend."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from statistics import median
from time import time as real_time

import numpy as np

from dpaudit.attacks.averaging import Floats, Rows
from dpaudit.attacks.reconstruction.designs import QueryDesign
from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import InputError
from dpaudit.audit.execution import Pool, open_pool
from dpaudit.audit.progress import Progress
from dpaudit.audit.queries.conversation import Cost, Persistence, Service, Transcripts, converse
from dpaudit.audit.targets import Target

TIME_LIMIT = 120.0


class Session:
    """Effort is counted in queries, so a seed fixes the result unless the time limit bites."""

    def __init__(
        self, service: Service, pool: Pool[Service], seed: int, runs: int | None, progress: Progress
    ) -> None:
        self.service, self.pool, self.progress = service, pool, progress
        self.cost = Cost()
        self.persistence = Persistence()
        self.hurried = False
        """Whether the time limit cut any work short."""
        self.complaint: str | None = None
        self._paces: list[float] = []
        self._seeds = np.random.SeedSequence(seed)
        self._runs = math.inf if runs is None else runs
        self._last_run, self._last_moment = self._runs, service.deadline
        self.rng = np.random.default_rng(self.next_seed())

    def next_seed(self) -> np.random.SeedSequence:
        return self._seeds.spawn(1)[0]

    def ask(
        self, values: Floats, queries: Sequence[Rows] | QueryDesign, openings: int = 1
    ) -> Floats:
        """The answers (openings by queries), in this process. Those cut short are NaN."""
        possible = int(min(openings, self._runs - self.cost.openings))
        transcripts = converse(
            self.service, [(values, queries)] * possible, self.persistence, self.next_seed()
        )
        self.record(transcripts, possible)
        missing = [np.full(len(queries), np.nan)] * (openings - len(transcripts.answers))
        return np.array([*transcripts.answers, *missing])

    def overhear(self, columns: Sequence[Floats], queries: Sequence[Rows]) -> list[set[str]]:
        """The words of the refusals in one opening on each column, in this process."""
        openings = [(values, queries) for values in columns]
        transcripts = converse(
            self.service, openings, self.persistence, self.next_seed(), listens=True
        )
        self.record(transcripts, len(openings))
        return transcripts.words

    def record(self, transcripts: Transcripts, planned: int) -> None:
        self.cost.add(cost := transcripts.cost)
        if cost.queries:
            self._paces.append(cost.query_seconds / cost.queries)
        self.hurried |= len(transcripts.answers) < planned
        self.complaint = self.complaint or transcripts.complaint

    @contextmanager
    def rationed(self, part: float) -> Iterator[None]:
        """Plan with `part` of the time and runs that are left, keeping some for later tests."""
        whole = self._last_run, self._last_moment
        self._last_run = self.cost.openings + part * (self._last_run - self.cost.openings)
        self._last_moment = real_time() + part * (self._last_moment - real_time())
        try:
            yield
        finally:
            self._last_run, self._last_moment = whole

    @property
    def spent(self) -> bool:
        """Whether no further opening is possible."""
        return self.cost.openings >= self._runs or real_time() > self.service.deadline

    def affordable_openings(self, wanted: int, queries: int, part: float) -> int:
        """At most `wanted` openings of so many queries, within `part` of what is left."""
        wanted = int(min(wanted, part * max(self._last_run - self.cost.openings, 0)))
        opening = self.cost.opening_seconds / max(self.cost.openings, 1)
        return self._within(wanted, opening + queries * self._query_seconds(), part)

    def affordable_queries(self, wanted: int, part: float) -> int:
        """At most `wanted` queries, and at least 1, within `part` of the time that is left."""
        return max(self._within(wanted, self._query_seconds(), part), 1)

    def _query_seconds(self) -> float:
        mean = self.cost.query_seconds / max(self.cost.queries, 1)
        # Early on, one pause of a busy machine would make a quick service look slow.
        return min(mean, median(self._paces or [0.0])) if self.cost.query_seconds < 1 else mean

    def _within(self, wanted: int, seconds_each: float, part: float) -> int:
        seconds = part * max(self._last_moment - real_time(), 0.0)
        if wanted * seconds_each <= seconds:
            return wanted
        self.hurried = True
        return int(seconds / seconds_each)


@contextmanager
def open_session(
    target: Target,
    values: Floats,
    *,
    own_values: Floats,
    seed: int,
    runs: int | None,
    time_limit: float,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Iterator[Session]:
    """A session on a service that has been seen to open on the user's data."""
    if runs is not None and (not isinstance(runs, Integral) or runs < 1):
        raise InputError(f"runs must be a whole number of at least 1, but is {runs!r}.")
    checked_positive("time_limit", time_limit)
    service = Service(target, values, real_time() + time_limit)
    replace(service, values=own_values).rehearse()
    with open_pool(
        service, workers=workers, scheduler=scheduler, rehearse=Service.rehearse
    ) as pool:
        yield Session(service, pool, seed, runs, progress)


def checked_positive(name: str, value: object) -> None:
    """Refuse what is given and is no finite number above 0."""
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a finite number above 0, but is {value!r}.")


def service_claim(claim: Claim | None) -> Claim | None:
    """A service's rows are public and fixed, so its neighbours replace one value."""
    if not isinstance(claim, Claim):
        return claim
    if claim.unit is not None or claim.neighbours not in ("add-remove", "replace"):
        raise InputError(
            f"A query service is tested by replacing one value, but the claim is {claim}. "
            "Leave out its unit and its neighbours."
        )
    return replace(claim, neighbours="replace")
