"""Shares of noise that are added up, by ranks or by clients, are one noisy sum."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from dpaudit.audit.training.pipeline.recording.following import Lineage, Source, points_of
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.plan import SharePlan


class NoiseShare(NamedTuple):
    """A multiple of one whole Gaussian draw. The gain is NaN for any other noise."""

    number: int
    site: int
    key: int
    gain: float

    @classmethod
    def of(cls, lineage: Lineage, noise: Any) -> Self:
        source = lineage.first
        gain = lineage.gain(noise) if source.kind is SiteKind.GAUSSIAN else np.nan
        return cls(source.number, source.site, source.key, gain)


def total_scale(shares: Sequence[NoiseShare]) -> float:
    """Shares of one draw add up in full."""
    gains: dict[int, float] = Counter()  # type: ignore[assignment]
    for share in shares:
        gains[share.key] += share.gain
    return math.hypot(*gains.values())


def total_lineage(shares: Sequence[NoiseShare], noise: Any) -> Lineage:
    points = points_of(noise) / total_scale(shares)
    first, last = (
        Source(one.number, one.site, SiteKind.GAUSSIAN, len(noise), points, None)
        for one in (min(shares), max(shares))
    )
    return Lineage(first, last)


@dataclass
class RoundTotal:
    """One tensor's, over the clients of a round so far."""

    site: int
    value: Any
    pattern: Any
    """Stands for its noise, at a scale of 1."""
    shares: list[NoiseShare] = field(default_factory=list)


class ClientTotals:
    """For a script in which each client of a round adds a share of the noise.

    A noisy total may come out as any value. So the first client is given one that no record
    affects, and the others 0: how many clients follow is not known when the first one's turn comes.
    """

    def __init__(self, plan: SharePlan) -> None:
        self._plan = plan
        self._totals: list[RoundTotal] = []
        self._round = self._count = 0

    @property
    def is_complete(self) -> bool:
        return self._count == self._plan.clients * len(self._plan.scales)

    def add(self, site: int, share: NoiseShare, value: Any) -> Any:
        """Returns what the client gets in place of its noisy value. None if it fits no total."""
        client, place = divmod(self._count, len(self._plan.scales))
        self._count += 1
        if not client:
            pattern = np.random.Generator(np.random.PCG64([self._round, place]))
            self._totals.append(
                RoundTotal(site, np.zeros_like(value), pattern.standard_normal(len(value)))
            )
        if len((total := self._totals[place]).value) != len(value):
            return None
        total.value += value
        total.shares.append(share)
        # Twice the total less the total is exact, with any weight that the two have in common.
        split = self._plan.split
        second = split[self._round] if self._round < len(split) else 0
        factor = 1 + bool(second) if not client else -(client == second)
        return (total.pattern * self._plan.scales[place]).astype(value.dtype) * factor

    def end_round(self) -> list[RoundTotal]:
        totals, self._totals, self._count = self._totals, [], 0
        self._round += bool(totals)
        return totals
