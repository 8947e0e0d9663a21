"""Finds how the outputs that tell two tables apart follow from the draws, and checks it.

A law is kept only if it foretells its output in every run on its table, and some of those runs
are made where a wrong law would have to fail.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, product, zip_longest
from typing import Any, cast

import numpy as np

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.distributions import FAR
from dpaudit.audit.trace.laws import Law, Stepped
from dpaudit.audit.trace.lines import Lines, fit_lines
from dpaudit.audit.trace.outputs import OutputPart, apart
from dpaudit.audit.trace.samples import TableRuns, padded
from dpaudit.audit.trace.steps import (
    Interval,
    comes_back,
    intervals,
    is_function,
    next_level,
    outcome_levels,
    stepped,
)
from dpaudit.theory.checks import Floats

_MOST_JUMPS, _MOST_OUTCOMES, _BANDS = 10, 200, 21


@dataclass(frozen=True)
class Presence:
    """Whether an output is there at all, and not below `cut`."""

    column: int
    cut: float = -np.inf


Readout = Hashable
"""What an attack reads: the number of a column, a `Presence`, or a combination of columns."""


@dataclass
class TableFit:
    """The laws of the wanted outputs on one table."""

    runs: TableRuns
    wanted: Any
    parents: Any
    ends: Sequence[Presence] = ()
    """Past the value at which one of the tables' outputs stops."""
    laws: dict[Readout, Law] = field(default_factory=dict)
    sums: dict[Readout, Law] = field(default_factory=dict)
    """Laws in several draws, which have been checked in their own way."""
    least: float = 1.0
    most: float = 1.0
    """Bounds on the chance that the held draws are in their ranges."""

    def __post_init__(self) -> None:
        runs = self.runs
        outputs, parts = runs.outputs(), runs.target.columns.parts
        self.parents = padded(self.parents, len(parts), -1)
        self._limit = min(_MOST_OUTCOMES, runs.target.left // 6)
        self._listed, self._swept = self._outcomes(), set[int]()
        followers = self.wanted[self.parents[self.wanted] >= 0]
        draws = self.parents[followers]
        is_number = (parts[followers] == OutputPart.NUMBER) & ~np.isin(draws, list(self._listed))
        self._lines: list[Lines] = []
        for kind in np.unique(runs.kinds[draws[is_number]]):
            own = is_number & (runs.kinds[draws] == kind)
            self._lines += fit_lines(runs, followers[own], draws[own])
        lined = np.isin(followers, [column for one in self._lines for column in one.columns])
        gaps: Any = np.isnan(outputs[:, followers]).any(axis=0)
        self._steps: dict[Readout, int] = {}
        for at in np.flatnonzero(~lined | gaps):
            column, draw = int(followers[at]), int(draws[at])
            ladder = outputs[: len(runs.rungs), column]
            repeats = np.any(ladder[1:] == ladder[:-1]) or draw in self._listed
            if not lined[at] and (repeats or parts[column] != OutputPart.NUMBER):
                self._steps[column] = draw
            if gaps[at]:
                self._steps[Presence(column)] = draw
        for end in self.ends:
            if self.parents[end.column] >= 0:
                self._steps[end] = int(self.parents[end.column])

    def _outcomes(self) -> dict[int, Floats]:
        """For each coin with few outcomes, a level for each. A shuffle turns place by place."""
        runs, listed = self.runs, dict[int, Floats]()
        for kind, distribution in enumerate(runs.distributions):
            draws = [d for d in np.flatnonzero(runs.kinds == kind).tolist() if d not in runs.held]
            if distribution is known.SHUFFLE and len(draws) <= self._limit:
                turns = np.linspace(-1, 1, len(draws))
                listed |= {draw: np.roll(turns, at) for at, draw in enumerate(draws)}
            elif distribution.outcomes <= self._limit:
                listed |= dict.fromkeys(draws, outcome_levels(distribution))
        return listed

    def _edges(self, draw: int) -> Floats | None:
        return self.runs.distribution(draw).edges() if draw in self._listed else None

    def _intervals(self) -> dict[Readout, list[Interval]]:
        outputs, found = self.runs.outputs() if self._steps else np.empty(0), {}
        for readout, draw in self._steps.items():
            levels, edges = self.runs.levels_of(draw), self._edges(draw)
            own = intervals(levels, _read(outputs, readout), edges)
            few = edges is not None or (len(own) <= _MOST_JUMPS and not comes_back(own))
            if (
                few
                and is_function(own, edges)
                and self.runs.distribution(draw) is not known.SHUFFLE
            ):
                found[readout] = own
        self._steps = {readout: self._steps[readout] for readout in found}
        return found

    def listing(self) -> Iterator[None]:
        """Try every outcome of every coin that has few."""
        for turn in range(max(map(len, self._listed.values()), default=0)):
            levels = self.runs.random_levels()
            for draw, own in self._listed.items():
                levels[draw] = own[turn % len(own)]
            self.runs.run(levels)
            yield

    def narrowing(self, moves: Floats, precision: float) -> Iterator[None]:
        """Lines to a part of each output's move, and the levels of jumps to `precision`."""
        for lines in self._lines:
            own = padded(moves, len(self.parents), 0.0)[lines.columns]
            yield from lines.narrowing(np.maximum(own, lines.grid / 10) / 500)
        while wanted := {
            self._steps[readout]: level
            for readout, found in self._intervals().items()
            if self._steps[readout] not in self._listed
            if (level := next_level(found, precision)) is not None
        }:
            levels = self.runs.random_levels()
            levels[list(wanted)] = list(wanted.values())
            self.runs.run(levels)
            yield

    def checking(self) -> Iterator[None]:
        """The fit ends with these runs. A jump must stay put wherever the other draws go."""
        rng, runs, before = self.runs.target.rng, self.runs, self._intervals()
        jumps = {self._steps[readout]: found for readout, found in before.items() if found[1:]}
        bits = max(len(jumps) - 1, 0).bit_length()
        groups = [
            [draw for at, draw in enumerate(jumps) if not bits or at >> bit & 1 == side]
            for bit, side in (product(range(bits), (0, 1)) if bits else [(0, 0)] * bool(jumps))
        ]
        for group, below, tail in product(groups, (True, False), (FAR, -FAR)):
            levels = np.full(runs.size, tail)
            for draw in group:
                at = int(rng.integers(len(jumps[draw]) - 1))
                levels[draw] = jumps[draw][at].high if below else jumps[draw][at + 1].low
            runs.run(levels)
            yield
        yield from chain.from_iterable(lines.checking() for lines in self._lines)
        for turn in range(1 + min(runs.target.left // 30, 3)):
            runs.run(rng.choice([-FAR, FAR], runs.size) if turn % 2 else runs.random_levels())
            yield
        for _ in range(self._wary_runs):
            runs.run(runs.random_levels())
            yield
        yield from self._across_uniforms()
        self._jumps = {readout: len(found) for readout, found in before.items()}
        self.keep_what_fits()

    def _across_uniforms(self) -> Iterator[None]:
        """A uniform that seems to do nothing may act in a band, as `int(10 * u) == 3` does."""
        runs, followed = self.runs, set(self.parents.tolist())
        idle = [draw for draw in runs.free(coins=True) if draw not in followed]
        idle = [draw for draw in idle if runs.distribution(draw).name == "uniform"]
        if idle and runs.target.left > 3 * _BANDS:
            for level in outcome_levels(known.integers(_BANDS)):
                levels = runs.random_levels()
                levels[idle] = level
                runs.run(levels)
                yield
            self._swept = set(idle)

    @property
    def _wary_runs(self) -> int:
        """An output that wraps round may pass for a single jump on a few rungs."""
        steps = self._steps.items()
        return 4 * any(isinstance(r, int) and draw not in self._listed for r, draw in steps)

    @property
    def runs_to_check(self) -> int:
        bits = max(len(set(self._steps.values())) - 1, 0).bit_length()
        return 1 + self._wary_runs + 2 * len(self._lines) + (8 * bits or 4 * bool(self._steps))

    def keep_what_fits(self) -> None:
        """Hold the laws against all the runs so far."""
        outputs, varying = self.runs.outputs(), self.runs.varying()
        self.laws = dict(self.sums)
        for column in self.wanted[~varying[self.wanted]].tolist():
            self.laws[column] = Stepped.constant(outputs[0, column])
        gaps = np.isnan(outputs[:, self.wanted])
        steady = (gaps == gaps[0]).all(axis=0)
        self._absent = dict(
            zip(self.wanted[steady].tolist(), gaps[0, steady].tolist(), strict=True)
        )
        for lines in self._lines:
            self.laws.update(lines.laws().items())
        for readout, found in self._intervals().items():
            if len(found) == self._jumps[readout] and not self.runs.unstable[self._steps[readout]]:
                self.laws[readout] = stepped(found, self._steps[readout])

    def law(self, readout: Readout) -> Law | None:
        plain = isinstance(readout, Presence) and readout.cut == -np.inf
        if plain and (column := cast(Presence, readout).column) in self._absent:
            return Stepped.constant(float(not self._absent[column]))
        return self.laws.get(readout)

    def untried(self) -> set[known.Distribution]:
        """Of the coins that no law follows, and that have outcomes which no run was given."""
        followed = {draw for law in self.laws.values() for draw in law.draws}
        followed |= {
            d
            for d in self.parents.tolist()
            if d >= 0 and self.runs.distribution(d).name == "uniform"
        }
        left = set(self.runs.free(coins=True)) - self._listed.keys() - self._swept - followed
        return set(map(self.runs.distribution, left))


def _read(outputs: Floats, readout: Any) -> Floats:
    if isinstance(readout, Presence):
        return (outputs[:, readout.column] >= readout.cut).astype(float)
    return outputs[:, readout]


def settle(fits: Sequence[TableFit], moves: Floats, precision: float) -> None:
    """The tables take turns, so that neither a clock nor the last run favours one."""
    target = fits[0].runs.target
    for _ in zip_longest(*(fit.listing() for fit in fits)):
        pass
    kept = sum(fit.runs_to_check for fit in fits)
    for _ in zip_longest(*(fit.narrowing(moves, precision) for fit in fits)):
        if target.left < kept + len(fits):
            break
    for _ in zip_longest(*(fit.checking() for fit in fits)):
        pass


def unlike_ends(both: Sequence[TableRuns], wanted: Any) -> list[Presence]:
    """Noise that is cut off ends at another value on each table."""
    ladders = np.array([runs.outputs()[: len(runs.rungs), wanted] for runs in both])
    is_number = both[0].target.columns.parts[wanted] == OutputPart.NUMBER
    found: list[Presence] = []
    for end, inner in ((0, 1), (-1, -2)):
        stops = ~apart(ladders[:, end], ladders[:, inner]).all(axis=0)
        cuts = ladders[:, end].mean(axis=0)
        own = is_number & stops & apart(*ladders[:, end]) & ~np.isnan(cuts)
        found += map(Presence, wanted[own].tolist(), cuts[own].tolist())
    return found


def differing(first: TableRuns, second: TableRuns) -> tuple[Any, Floats]:
    """The outputs that differ at some rung, and by how much on average."""
    rungs = len(first.rungs)
    one, other = first.outputs()[:rungs], second.outputs()[:rungs]
    differs = apart(one, other)
    # Where the keys differ, so must their order.
    layout = first.target.columns.parts == OutputPart.LAYOUT
    differs[np.ix_((np.isnan(one) != np.isnan(other)).any(axis=1), layout)] = False
    gaps = np.where(differs, np.nan_to_num(np.abs(one - other)), 0.0)
    return differs.any(axis=0), gaps.sum(axis=0) / np.maximum(differs.sum(axis=0), 1)
