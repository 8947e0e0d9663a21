"""A first look at a service: what it answers, and what it makes of a value. None is judged."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from dpaudit.attacks.queries.averaging import Flags, Floats, Wording, queries
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.queries.conversation import PROTOCOL, Persistence
from dpaudit.audit.queries.session import Session

SCOUTED_QUERIES = 4096
_REPEATS = 8


class Noise(Enum):
    FRESH = auto()
    REPEATED = auto()
    """Every opening draws the same noise."""
    ABSENT = auto()


@dataclass(frozen=True)
class Survey:
    """What every attack needs to know."""

    sizes: tuple[int, ...]
    """The sizes of query that were answered, in order."""
    obstacle: str | None = None
    """Why the service cannot be audited, if so."""
    noise: Noise = Noise.FRESH
    answers: int | None = None
    """How many queries about one row it answers, where it then refuses for good."""

    def size_near(self, wanted: int) -> int:
        return min(self.sizes, key=lambda size: abs(np.log(size / wanted)))


def survey(session: Session, row: int) -> Survey:
    """Also sets how the session meets a refusal."""
    session.progress("Surveying the service", 0, None)
    values = session.service.values
    order = session.rng.permutation(len(values))
    ladder = np.unique([*np.geomspace(1, len(values), 12).round(), 1, 2, len(values) // 2])
    sizes = tuple(n for n in map(int, ladder) if _answers(session.ask(values, [order[:n]])))
    if not sizes:
        if session.complaint and not session.spent:
            raise TargetError(f"The service answered no query: {session.complaint}\n{PROTOCOL}")
        return Survey((), "The service answered no query, so nothing could be tested.")
    size = Survey(sizes).size_near(8)
    asked = queries(Wording.REWORD, row, len(values), size, SCOUTED_QUERIES, session.rng)
    answered = ~np.isnan(session.ask(values, asked)[0])
    if not still_answers(session, sizes):
        return Survey(sizes, None if session.spent else STAYS_SHUT)
    if retries := _longest_closure(answered):
        session.persistence = Persistence(retries)
    elif not answered[-1]:
        session.persistence = Persistence(1, waits=True)
        if _answers(session.ask(values, asked[: 3 * answered.sum() + 8])) < 2 * answered.sum() + 4:
            session.persistence = Persistence()
    limited = not answered[-1] and not session.persistence.retries
    noise = _noise(session, row, Survey(sizes).size_near(32))
    return Survey(sizes, None, noise, max(int(answered.sum()), 1) if limited else None)


STAYS_SHUT = (
    "The service stopped answering, even when opened afresh, so its budget outlives `open`. That "
    "is right in production, but each trial needs its own budget: have the target create one."
)


def still_answers(session: Session, sizes: tuple[int, ...]) -> bool:
    """Whether a new opening still answers the kind of query that the first ones did."""
    values = session.service.values
    return any(
        _answers(session.ask(values, [session.rng.permutation(len(values))[:size]], 2))
        for size in sizes[::-1]
    )


def effect(session: Session, found: Survey, level: float) -> float | None:
    """What a row that holds `level` adds to a sum, after any clipping; None if it is refused.

    Every row gets that value, so that the noise is shared out among them.
    """
    size = found.sizes[-1]
    answers = session.ask(np.full(len(session.service.values), level), [np.arange(size)], _REPEATS)
    shares = answers[~np.isnan(answers)] / size
    if len(shares) < 2:
        return None
    if abs(shares.mean() - level) <= 5 * shares.std() / np.sqrt(len(shares)):
        return level
    return float(shares.mean())


def _answers(answers: Floats) -> int:
    return int((~np.isnan(answers)).sum())


def _longest_closure(answered: Flags) -> int:
    """The most refusals in a row that an answer followed."""
    return int(np.diff(np.flatnonzero(answered), prepend=-1).max(initial=1)) - 1


def _noise(session: Session, row: int, size: int) -> Noise:
    values = session.service.values
    asked = queries(Wording.REWORD, row, len(values), size, _REPEATS, session.rng)
    answers = session.ask(values, asked, _REPEATS)
    given = ~np.isnan(answers).any(axis=0)
    if not given.any() or np.ptp(answers[:, given], axis=0).any():
        return Noise.FRESH
    first, sums = answers[0, given], np.array([values[rows].sum() for rows in asked])[given]
    if not np.array_equal(first, first.round()):
        return Noise.ABSENT if np.allclose(first, sums) else Noise.REPEATED
    # Whole answers that keep the order of the true sums are exact, rounded or clipped.
    crossed = (sums[:, None] <= sums) & (first[:, None] > first)
    return Noise.REPEATED if crossed.any() else Noise.ABSENT
