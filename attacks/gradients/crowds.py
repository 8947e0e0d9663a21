"""Batches in which one record moves the step furthest, by moving the other records' gradients.

A loss that is divided by the batch's token count is such a case. Among random records the changes
to the others mostly cancel. In a crowd, which is copies of one row, they add up.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.effect import Ruler
from dpaudit.attacks.gradients.step import Batch, Step, StepFailedError, Update

_CLEARLY = 1.2
# Enough to meet a class of one row in ten, nine times in ten.
_MOST_OTHERS = 22


@dataclass(frozen=True)
class Crowd:
    """A batch of `size` copies of one row."""

    row: int
    size: int

    def __str__(self) -> str:
        return f"{self.size} copies of row {self.row}"

    @property
    def batch(self) -> Batch:
        return Batch((self.row,) * self.size)

    @property
    def margin(self) -> float:
        """Rounding errors add up in a crowd as well. This allows for those of bfloat16."""
        return 1 + self.size / 128


class CrowdSearch:
    """For a step whose noise cancels under one seed."""

    def __init__(
        self, step: Step, ruler: Ruler, seed: int, rows: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self._step, self._ruler, self._seed = step, ruler, seed
        self._rows, self._sizes = rows, sizes

    def mixes_records(self, canary: Canary, change: Update, gap: float) -> bool:
        """Whether its effect in some crowd differs from `change`, which seeds move by `gap`."""
        share = 0.05 + 10 * gap / max(self._ruler.length(change), 1e-300)
        first, middle = self._rows[0], self._sizes[len(self._sizes) // 2]
        crowds = [Crowd(first, size) for size in self._sizes]
        crowds += [Crowd(row, middle) for row in self._rows[1:]]
        return any(
            self._ruler.differ(change, other, crowd.margin - 1 + share)
            for crowd in crowds
            for _, other in self._changes(crowd, [canary])
        )

    def worst(
        self, canary: Canary, bar: float, others: Sequence[int]
    ) -> tuple[Crowd, Canary] | None:
        """The crowd and canary with the largest effect, if that passes `bar`.

        `others` are further rows to add, of which one may have a rare class with a large weight.
        """
        found: tuple[Crowd, Canary] | None = None
        most = bar
        for size, (place, row) in product(self._sizes, enumerate(self._rows)):
            crowd, other = Crowd(row, size), self._rows[place - 1]
            opposites = Canary(row, label_from=other), Canary(row, "scale", -30)
            rows = [*self._rows, *others[: _MOST_OTHERS * (place < 2)]]
            for one, change in self._changes(crowd, [canary, *opposites, *map(Canary, rows)]):
                if (mu := self._ruler.length(change) / crowd.margin) > most:
                    most, found = mu, (crowd, one)
            if most > _CLEARLY * bar:
                break
        return found

    def _changes(self, crowd: Crowd, canaries: list[Canary]) -> Iterator[tuple[Canary, Update]]:
        with suppress(StepFailedError):
            without = self._step(crowd.batch, self._seed)
            for canary in canaries:
                with suppress(StepFailedError):
                    present = self._step(crowd.batch.plus(canary), self._seed)
                    yield canary, present.minus(without, self._ruler.scales)
