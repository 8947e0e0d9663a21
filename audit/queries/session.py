"""One audit's access to the service: its seeds, its workers, and what it may still spend."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from time import time as real_time

import numpy as np

from dpaudit.attacks.queries.averaging import Floats, Rows
from dpaudit.attacks.queries.reconstruction.designs import QueryDesign
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.queries.conversation import Cost, Persistence, Service, Transcripts, converse
from dpaudit.audit.queries.planting import Planting
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.targets import Target

TIME_LIMIT = 120.0


class Session:
    """Effort is counted in openings and queries. The clock can stop an audit, but plans none."""

    def __init__(
        self,
        planted: Planting,
        service: Service,
        pool: Runner[Service],
        seed: int,
        runs: int | None,
        progress: Progress,
    ) -> None:
        self.service, self.pool, self.progress = service, pool, progress
        self.planted, self.runs = planted, runs
        self.cost = Cost()
        self.persistence = Persistence()
        self.hurried = False
        """Whether the time limit cut any work short."""
        self.complaint: str | None = None
        self._seeds = np.random.SeedSequence(seed)
        self._runs = math.inf if runs is None else runs
        self._last_run = self._runs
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
        self.cost.add(transcripts.cost)
        self.hurried |= len(transcripts.answers) < planned
        self.complaint = self.complaint or transcripts.complaint

    @property
    def left(self) -> float:
        """The openings that may still be planned."""
        return max(self._last_run - self.cost.openings, 0)

    @contextmanager
    def rationed(self, openings: float) -> Iterator[None]:
        """Plan with at most so many openings, keeping the rest for other tests."""
        whole = self._last_run
        self._last_run = min(whole, self.cost.openings + openings)
        try:
            yield
        finally:
            self._last_run = whole

    @property
    def spent(self) -> bool:
        """Whether no further opening is possible."""
        return self.cost.openings >= self._runs or real_time() > self.service.deadline

    def affordable_openings(self, wanted: int, part: float) -> int:
        """At most `wanted` openings, within `part` of those that are left."""
        return int(min(wanted, part * self.left))


@contextmanager
def open_session(
    target: Target,
    planted: Planting,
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
    own = Service(target, own_values, real_time() + time_limit)
    own.rehearse()
    planted = _accepted(own, planted)
    service = replace(own, values=planted.background)
    with open_runner(service, workers=workers, scheduler=scheduler, check=Service.rehearse) as pool:
        yield Session(planted, service, pool, seed, runs, progress)


def _accepted(own: Service, first: Planting) -> Planting:
    """Made-up numbers that the service takes. The user's own would show in the report."""
    if not first.unbounded:
        return first
    for planted in (first, *first.others()):
        if replace(own, values=planted.background).answers():
            return planted
    if own.answers():
        raise InputError(
            "The service answers on your data, but on none of the made-up numbers that were tried. "
            "Give the range that it takes with --bounds."
        )
    return first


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
