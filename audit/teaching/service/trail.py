"""Remembers queries, and flags those that look like an attack. It never reads the data."""

from dataclasses import dataclass

from dpaudit.audit.teaching.service.query import Query

_NEAR = 0.9


@dataclass(frozen=True)
class Flag:
    """Query number `query` is a `repeat`, `differencing` pair or `near-duplicate` of `earlier`."""

    query: int
    earlier: int
    reason: str


class Trail:
    """Compares rows only, since a sum, a mean and a count of the same rows say much the same."""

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
