"""Batches in which one record moves the step furthest, by moving the other records' gradients.

A loss that is divided by the batch's token count is such a case. Among random records the changes
to the others mostly cancel. In a crowd, which is copies of one row, they add up.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, product

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.effect import EffectSearch
from dpaudit.attacks.gradients.step import Batch, StepFailedError, Update
from dpaudit.attacks.gradients.trials import StepTrials

_CLEARLY = 1.2
# Enough to meet a class of one row in ten, nine times in ten. So many crowds meet them all.
_MOST_OTHERS, _CROWDS_WITH_OTHERS = 22, 4
# Clipping hides what a record does to gradients that stay above the clip norm. Faint inputs mostly
# have smaller ones.
_FAINT = 0.1


@dataclass(frozen=True)
class Crowd:
    """A batch of `size` copies of one row."""

    row: int
    scale: float
    size: int

    def __str__(self) -> str:
        row = Canary(self.row, "none" if self.scale == 1 else "scale", self.scale)
        return f"{self.size} copies of {row}"

    @property
    def batch(self) -> Batch:
        return Batch((self.row,) * self.size, scale=self.scale)

    @property
    def margin(self) -> float:
        """Rounding errors add up in a crowd as well. This allows for those of bfloat16."""
        return 1 + self.size / 128


class CrowdSearch:
    """For a step whose noise cancels under one seed."""

    def __init__(self, trials: StepTrials, found: EffectSearch) -> None:
        self._trials, self._found, self._sizes = trials, found, trials.effort.crowds
        own, plan = trials.base.rows, trials.plan
        rows = list(dict.fromkeys([*own[:2], *plan.unusual]))[: len(self._sizes) + 2]
        self._rows = list(zip(rows, cycle([1.0] if plan.tokens else [1.0, _FAINT]), strict=False))

    def mixes_records(self) -> bool:
        """Whether the canary's effect in some crowd differs from that in the base batch."""
        found, middle = self._found, self._sizes[len(self._sizes) // 2]
        share = 0.05 + 10 * found.gap / max(found.units.length(found.change), 1e-300)
        crowds = [Crowd(*self._rows[0], size) for size in self._sizes]
        crowds += [Crowd(*row, middle) for row in self._rows[1:]]
        return any(
            found.units.differ(found.change, other, crowd.margin - 1 + share)
            for crowd in crowds
            for _, other in self._changes(crowd, [found.canary])
        )

    def worst(self) -> tuple[Crowd, Canary] | None:
        """The crowd and canary with the largest effect, if that passes the bar."""
        worst: tuple[Crowd, Canary] | None = None
        most = bar = self._trials.plan.bar
        rows = [row for row, _ in self._rows]
        for size, (place, (row, scale)) in product(self._sizes, enumerate(self._rows)):
            crowd = Crowd(row, scale, size)
            # One of the others may have a rare class with a large weight.
            others = self._trials.base.rows[2:][: _MOST_OTHERS * (place < _CROWDS_WITH_OTHERS)]
            opposites = Canary(row, label_from=rows[place - 1]), Canary(row, "scale", -30)
            canaries = [self._found.canary, *opposites, *map(Canary, [*rows, *others])]
            for canary, change in self._changes(crowd, canaries):
                if (mu := self._found.units.length(change) / crowd.margin) > most:
                    most, worst = mu, (crowd, canary)
            if most > _CLEARLY * bar:
                break
        return worst

    def _changes(self, crowd: Crowd, canaries: list[Canary]) -> Iterator[tuple[Canary, Update]]:
        step, seed = self._trials.step, self._trials.pair[0]
        with suppress(StepFailedError):
            without = step(crowd.batch, seed)
            for canary in canaries:
                with suppress(StepFailedError):
                    present = step(crowd.batch.plus(canary), seed)
                    yield canary, present.minus(without, self._found.units.scales)
