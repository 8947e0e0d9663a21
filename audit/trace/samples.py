"""Runs on one table at chosen levels, and which draw each output follows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpaudit.audit.trace.distributions import FAR, Distribution
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.runs import TracedRun, TracedTarget
from dpaudit.audit.trace.tape import CallSite, Levels
from dpaudit.theory.checks import Floats

_FEW_DRAWS, _RUNS_FOR_ALL_CORNERS = 4, 100

Held = Mapping[int, tuple[float, float]]
"""Draws that are kept within a range of levels."""


class TableRuns:
    """The draws are numbered through all call sites. The first runs have all at one rung."""

    def __init__(
        self,
        target: TracedTarget,
        table: Any,
        rungs: Sequence[float],
        whole: "TableRuns | None" = None,
        held: Held | None = None,
    ) -> None:
        self.target, self.table, self.rungs, self.held = target, table, np.array(rungs), held or {}
        self.levels: list[Floats] = []
        self.distributions: list[Distribution] = []
        self.spoilt = False
        self._rows: list[Floats] = []
        first = [] if whole else [self._filled(rung) for rung in rungs]
        self.spans: dict[CallSite, slice] = whole.spans if whole else _spans(first)
        self.size = sum(span.stop - span.start for span in self.spans.values())
        self.kinds = np.full(self.size, -1)
        """For each draw, the number of its distribution. It is −1 for one that is never made."""
        self.unstable = np.zeros(self.size, dtype=bool)
        """The draws whose distribution depends on other draws."""
        for number, rung in enumerate(rungs):
            if whole:
                self.run(np.full(self.size, rung))
            else:
                self._keep(np.full(self.size, rung), first[number])

    def _filled(self, rung: float) -> TracedRun:
        seed = self.target.random_levels().seed
        return self.target.run(self.table, Levels(seed, fill=lambda *_: rung))

    def run(self, levels: Floats) -> None:
        """Held draws go to an end of their range as often as inside it."""
        levels, rng = np.clip(levels, -FAR, FAR), self.target.rng
        for draw, (low, high) in self.held.items():
            inside = np.clip(rng.laplace(), low, high), rng.uniform(low, high)
            levels[draw] = rng.choice([low, high, *inside])
        given = {site: levels[span] for site, span in self.spans.items()}
        seed = self.target.random_levels().seed
        self._keep(levels, self.target.run(self.table, Levels(seed, given)))

    def _keep(self, levels: Floats, run: TracedRun) -> None:
        self.levels.append(levels)
        self._rows.append(run.row)
        self.spoilt |= run.spoilt
        numbers = {one: number for number, one in enumerate(self.distributions)}
        kinds = np.full(self.size, -1)
        for site, span in self.spans.items():
            draws = run.tape.by_site.get(site, ())
            own = [numbers.setdefault(draw.distribution, len(numbers)) for draw in draws]
            made = np.repeat(own, [len(draw.result) for draw in draws])[: span.stop - span.start]
            kinds[span.start : span.start + len(made)] = made
        self.distributions = list(numbers)
        self.unstable |= (kinds != self.kinds) & (kinds >= 0) & (self.kinds >= 0)
        self.kinds = np.where(self.kinds < 0, kinds, self.kinds)

    def outputs(self) -> Floats:
        """One row for each run so far."""
        return self.target.steady(self._rows)

    def levels_of(self, draws: Any) -> Floats:
        return np.array([levels[draws] for levels in self.levels])

    def random_levels(self) -> Floats:
        return self.target.rng.laplace(size=self.size)

    def distribution(self, draw: int) -> Distribution:
        return self.distributions[int(self.kinds[draw])]

    def site(self, draw: int) -> CallSite:
        return next(site for site, span in self.spans.items() if span.start <= draw < span.stop)

    def free(self, *, coins: bool) -> list[int]:
        """The draws of this sort that are made and not held."""
        kinds = [at for at, one in enumerate(self.distributions) if one.is_coin == coins]
        draws = np.flatnonzero(np.isin(self.kinds, kinds)).tolist()
        return [draw for draw in draws if draw not in self.held]

    def varying(self) -> Any:
        outputs = self.outputs()
        return apart(outputs[1:], outputs[0]).any(axis=0)

    def parents(self, wanted: Any) -> Any:
        """For each output, the one draw that it seems to follow, or −1.

        Each run puts the draws in the tail that one bit of their numbers names. An output that
        follows one draw then spells out its number.
        """
        start, bits = len(self.levels), max(self.size - 1, 0).bit_length()
        for bit in range(bits):
            self.run(np.where(np.arange(self.size) >> bit & 1, FAR, -FAR))
        if self.target.left > _RUNS_FOR_ALL_CORNERS or not self.varying()[wanted].all():
            self._other_corners(bits)
        outputs = self.outputs()
        low, high, coded = outputs[0], outputs[len(self.rungs) - 1], outputs[start : start + bits]
        is_high = ~apart(coded, high)
        follows = (is_high != ~apart(coded, low)).all(axis=0) & self.varying()
        numbers = (is_high * 2 ** np.arange(bits)[:, None]).sum(axis=0)
        usable = np.append((self.kinds >= 0) & ~self.unstable, False)
        usable[list(self.held)] = False
        return np.where(follows & usable[np.minimum(numbers, self.size)], numbers, -1)

    def _other_corners(self, bits: int) -> None:
        """A rare branch may need one coin high and another low. A few coins meet in every way."""
        numbers = np.arange(self.size)
        corners = [1 - (numbers >> bit & 1) for bit in range(bits)]
        if 2 < self.size <= _FEW_DRAWS and self.free(coins=True):
            corners = [code >> numbers & 1 for code in range(1, 2**self.size - 1)]
        for corner in corners:
            self.run(np.where(corner, FAR, -FAR))


def _spans(runs: list[TracedRun]) -> dict[CallSite, slice]:
    sizes: dict[CallSite, int] = {}
    for run in runs:
        for site, draws in run.tape.by_site.items():
            sizes[site] = max(sizes.get(site, 0), sum(len(draw.result) for draw in draws))
    ends = np.cumsum([0, *sizes.values()]).tolist()
    return {site: slice(ends[at], ends[at + 1]) for at, site in enumerate(sizes)}


def padded(values: Any, length: int, filler: float = math.nan) -> Any:
    """A row from before the target showed its latest outputs."""
    return np.concatenate([values, np.full(length - len(values), filler, dtype=values.dtype)])
