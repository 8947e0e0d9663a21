"""Sorts the noisy sums of a run into training steps and single statistics."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from dpaudit.audit.training.pipeline.recording.log import (
    Recording,
    Rows,
    SiteKind,
    Toss,
    among,
    by_site,
)

# A step may join several batches. Dropout by hand tosses far more often.
_MOST_TOSSES_A_STEP = 8
# Half precision leaves these bits of a float32 empty, and can overstate a move by several percent.
_LOW_BITS, _HALF_PRECISION = 0x1FFF, 0.95


@dataclass(frozen=True, eq=False)
class NoisySteps:
    """`scales` has the noise's standard deviation, or its Laplace scale, for each sum."""

    recording: Recording
    scales: Rows
    training_sites: frozenset[int]
    statistic_sites: frozenset[int]
    stride: int = 0
    """The sums in each step, where another run has shown that."""

    @classmethod
    def of(cls, recording: Recording, scales: Rows, sites: set[int]) -> Self:
        """A site trains if its Gaussian noise comes in most steps, from its first to its last."""
        sums, rows = recording.sums, by_site(recording.sums)
        gaussian = {
            site for site in sites if kind_of(recording, rows[site][0]) is SiteKind.GAUSSIAN
        }
        marks = np.unique(sums["marks"][among(sums["site"], gaussian)])
        training = set()
        for site in gaussian:
            own = np.unique(sums["marks"][rows[site]])
            if len(own) > 1 and 2 * len(own) > ((marks >= own[0]) & (marks <= own[-1])).sum():
                training.add(site)
        if gaussian and not training:
            main = rows[max(gaussian, key=lambda site: sums["size"][rows[site]].sum())]
            training = {s for s in gaussian if rows[s][0] <= main[-1] and rows[s][-1] >= main[0]}
        return cls(recording, scales, frozenset(training), frozenset(sites - training))

    def in_run(self, other: Recording) -> "NoisySteps":
        """The same sites in another run of the script."""
        scales, theirs = other.sums["gain"].copy(), by_site(other.sums)
        for site, rows in by_site(self.recording.sums).items():
            own = theirs.get(site, rows[:0])[: len(rows)]
            ratios = scales[own] / self.recording.sums["gain"][rows[: len(own)]]
            scales[own] = self.scales[rows[: len(own)]] * np.where(np.isfinite(ratios), ratios, 1)
        lengths = np.unique(np.diff(self.starts, append=len(self.sums)))
        stride = int(lengths[0]) if len(lengths) == 1 < len(self) else 0
        return replace(self, recording=other, scales=scales, stride=stride)

    @cached_property
    def sums(self) -> Rows:
        """The numbers of those that train."""
        return np.flatnonzero(among(self.recording.sums["site"], self.training_sites))

    @cached_property
    def statistics(self) -> Rows:
        return np.flatnonzero(among(self.recording.sums["site"], self.statistic_sites))

    @cached_property
    def starts(self) -> Rows:
        """Where in `sums` each step begins."""
        rows = self.recording.sums[self.sums]
        if self.stride or not len(rows):
            return np.arange(0, len(rows), self.stride or 1)
        starts = np.flatnonzero(np.diff(rows["marks"], prepend=-1))
        lengths = np.diff(starts, append=len(rows))
        if len(starts) > 1 and 2 * (usual := int(np.median(lengths))) <= len(rows):
            # Batches that were drawn ahead leave the last steps without a mark between them.
            strides = np.where(lengths % usual, lengths, usual)
            parts = map(np.arange, starts, starts + lengths, strides)
            return np.concatenate(list(parts))
        tosses = int(rows["tosses"][0])
        if tosses > 1 and len(rows) % tosses == 0:
            return np.arange(0, len(rows), len(rows) // tosses)
        starts = np.flatnonzero(np.diff(rows["step"], prepend=-1))
        # The run's own count is misled by tensors of one size, and by loops that were unrolled.
        length = period_of(rows["site"] + rows["size"].astype(np.uint64))
        if length and (len(starts) == 1 < length or length * len(starts) > len(rows)):
            return np.arange(0, len(rows), length)
        return starts

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def firsts(self) -> Rows:
        """The first sum of each step."""
        return np.asarray(self.recording.sums[self.sums[self.starts]])

    def mus(self, moves: Rows) -> Rows:
        """For each step, how far these moves of the sums take it, in deviations of its noise."""
        if not len(self):
            return np.zeros(0)
        with np.errstate(all="ignore"):
            squares = (moves[self.sums] / self.scales[self.sums]) ** 2
        return np.asarray(np.sqrt(np.add.reduceat(squares, self.starts)) * self._precision)

    def tensors(self, chosen: Rows) -> set[int]:
        """The places within their steps of the sums that this mask picks."""
        firsts = np.repeat(self.starts, np.diff(self.starts, append=len(self.sums)))
        return set((np.arange(len(self.sums)) - firsts)[chosen[self.sums]].tolist())

    @cached_property
    def step_scales(self) -> Rows:
        return np.asarray(np.maximum.reduceat(self.scales[self.sums], self.starts))

    @cached_property
    def _precision(self) -> float:
        value = self.recording.value(int(self.sums[-1 if len(self) == 1 else self.starts[1] - 1]))
        coarse = value.dtype == np.float32 and not (value.view(np.uint32) & _LOW_BITS).any()
        return _HALF_PRECISION if coarse and (value % 1).any() else 1.0

    @cached_property
    def coin_sites(self) -> list[int]:
        """Those that toss a coin for each of a fixed number of records, about once a step."""
        return [site for site in self.recording.sites(SiteKind.COINS) if self._picks_batches(site)]

    @cached_property
    def batch_sites(self) -> list[int]:
        """The coin sites, or else those that pick each batch in another way."""
        loaders, indices = (
            sorted(filter(self._picks_batches, self.recording.sites(kind)))
            for kind in (SiteKind.LOADER, SiteKind.INDICES)
        )
        return sorted(self.coin_sites) or indices or loaders

    def _picks_batches(self, site: int) -> bool:
        tosses = self.recording.tosses_at(site)
        if not len(self) or not min(len(self), 2) <= len(tosses) <= _MOST_TOSSES_A_STEP * len(self):
            return False
        changes = sum(one.size != last.size for last, one in pairwise(tosses))
        return 2 * changes < len(tosses) or bool(period_of(np.array([t.size for t in tosses])))

    @cached_property
    def sample_sites(self) -> list[int]:
        """Those that draw a fresh sample for most steps, in a shape that cannot change."""
        sites = self.recording.ending.sites
        return [site for site in sites if 2 * len(sites[site].samples) > max(len(self), 2)]

    @cached_property
    def sample_rates(self) -> Rows | None:
        """Of each step, where batches are fresh samples of a fixed size."""
        sites = self.recording.ending.sites
        if {sites[site].kind for site in self.batch_sites} == {SiteKind.INDICES}:
            return np.array([min(toss.chance, 1.0) if toss else 1.0 for toss in self.batches])
        if self.coin_sites or not self.sample_sites:
            return None
        shares = [sites[site].samples for site in self.sample_sites]
        rate = max(sum(own) / min(len(own), len(self)) for own in shares)
        return np.full(len(self), min(rate, 1.0))

    @cached_property
    def batches(self) -> list[Toss | None]:
        """The toss behind each step. They are used in turn, since a loader may draw ahead."""
        tosses = deque(
            toss for toss in self.recording.ending.tosses if toss.site in self.batch_sites
        )
        waiting: deque[Toss] = deque()
        found: list[Toss | None] = []
        for first in self.sums[self.starts]:
            while tosses and tosses[0].sums <= first:
                if waiting and (waiting[0].site, waiting[0].size) != (
                    tosses[0].site,
                    tosses[0].size,
                ):
                    waiting.clear()
                waiting.append(tosses.popleft())
            found.append(waiting.popleft() if waiting else None)
        return found

    def counted(self, steps: int) -> int | None:
        """The `max_steps` that ends a run after so many steps, by its own count. None for all."""
        return int(self.firsts["step"][steps]) - 1 or 1 if steps < len(self) else None


def period_of(values: Rows) -> int | None:
    """The shortest after which they repeat to the end, if they come round at least twice."""
    for length in np.flatnonzero(values[1 : len(values) // 2 + 1] == values[:1]).tolist():
        if np.array_equal(values[length + 1 :], values[: -length - 1]):
            return int(length + 1)
    return None


def kind_of(recording: Recording, index: int) -> SiteKind:
    """Of the noise in a sum."""
    return recording.ending.sites[int(recording.draws["site"][recording.sums["last"][index]])].kind
