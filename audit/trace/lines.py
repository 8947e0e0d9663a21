"""Fits outputs that are a straight line in one draw, perhaps rounded and clamped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.distributions import Distribution
from dpaudit.audit.trace.laws import ON_GRID, Affine
from dpaudit.audit.trace.outputs import rounding
from dpaudit.audit.trace.samples import TableRuns
from dpaudit.theory.checks import Floats

# What code makes of a uniform draw, by inverting a distribution function.
_FROM_UNIFORM = known.LAPLACE, known.GAUSSIAN, known.EXPONENTIAL, known.LOG_UNIFORM, known.GUMBEL
_POWERS = range(-8, 7)
# Among fewer values, all may lie on a coarser step by chance.
_FEWEST_FOR_FIVES = 9
_FEWEST_STEPS = 4
# In slopes: what cancelling sums lose, and what a uniform's 53 bits lose 24 scales out.
_SLACK, _UNIFORM_SLACK = 1e-7, 1e-5


def bases(distribution: Distribution) -> tuple[Distribution, ...]:
    """The distributions in which an output may be a line, given that of its draw."""
    if known.is_unsteered(distribution):
        return ()
    if distribution.name == "uniform" or 2**24 <= distribution.outcomes < np.inf:
        return known.UNIFORM, *_FROM_UNIFORM
    return (distribution,)


def grids(outputs: Floats) -> Floats:
    """For each column, the coarsest decimal step that all its values are on, or 0."""
    found, error = np.zeros(outputs.shape[1]), 4 * rounding(outputs)
    largest = np.fmax.reduce(np.abs(outputs), initial=0.0)
    factors = (1, 5) if len(outputs) >= _FEWEST_FOR_FIVES else (1,)
    for step in (factor * 10.0**power for power in _POWERS for factor in factors):
        off = np.abs(outputs - np.rint(outputs / step) * step) > ON_GRID * step + error
        found[~off.any(axis=0) & (step > 100 * error) & (step <= largest)] = step
    return found


@dataclass
class Lines:
    """Several outputs, each a line in its own draw. The arrays have one column for each."""

    runs: TableRuns
    basis: Distribution
    columns: Any
    draws: Any
    grid: Floats
    error: Floats
    cuts: Floats
    """Two values of each output, the lower first."""
    reached: Floats
    missed: Floats
    """The nearest draws at which an output was seen to reach each cut, and to miss it."""

    @property
    def slope(self) -> Floats:
        middle = (self.reached + self.missed) / 2
        span = middle[1] - middle[0]  # It is 0 until a rounded output has been narrowed down.
        return np.asarray((self.cuts[1] - self.cuts[0]) / np.where(span, span, np.nan))

    def narrowing(self, precision: Floats) -> Iterator[None]:
        """Halve the doubt that rounding leaves, to this in the output's units. One run a step."""
        ends = self.basis.value(np.array([-known.FAR, known.FAR]))
        # The edge lies within one step of the grid from the rung, which is tried first.
        span, rise = np.abs(self.reached[1] - self.missed[0]), self.cuts[1] - self.cuts[0]
        step, wanted = 1.1 * self.grid * span / rise, precision * span / rise
        while (wide := np.abs(self.reached - self.missed) > wanted).any():
            end = int(np.argmax(np.abs(self.reached - self.missed).sum(axis=1, where=wide)))
            near, far = (
                (self.reached[1], self.missed[1]) if end else (self.missed[0], self.reached[0])
            )
            tried = near + np.sign(far - near) * np.minimum(np.abs(far - near) / 2, step)
            chosen = self._first_of_each_draw(wide[end])
            self._run_at(np.clip(tried, *ends), chosen)
            value = self.runs.outputs()[-1, self.columns]
            reaches = value >= self.cuts[end] - self.grid / 2
            self.reached[end] = np.where(chosen & reaches, tried, self.reached[end])
            self.missed[end] = np.where(chosen & ~reaches, tried, self.missed[end])
            yield

    def _first_of_each_draw(self, wanted: Any) -> Any:
        first = np.zeros(len(wanted), dtype=bool)
        first[np.flatnonzero(wanted)[np.unique(self.draws[wanted], return_index=True)[1]]] = True
        return first

    def _run_at(self, values: Floats, chosen: Any) -> None:
        levels = self.runs.random_levels()
        levels[self.draws[chosen]] = self.basis.level(values[chosen])
        self.runs.run(levels)

    def _offsets(self) -> tuple[Floats, Floats]:
        slope = self.slope
        offset = self.cuts[0] - slope * (self.reached[0] + self.missed[0]) / 2
        doubt = np.abs((self.reached - self.missed) * slope).max(axis=0) / 2 + self.error
        return offset - doubt, offset + doubt

    def checking(self) -> Iterator[None]:
        """Run on both sides of a step of each rounded output, where a wrong line must show."""
        if (rounded := (self.grid > 0) & np.isfinite(self.slope)).any():
            low, high = self._offsets()
            step = np.where(self.grid, self.grid, 1.0)
            usual = self.slope * self.basis.value(self.runs.random_levels()[self.draws]) + low
            cut = np.clip(np.rint(usual / step) * step, *self.cuts)
            for offset in (low - self.error, high + self.error):
                self._run_at((cut - offset) / self.slope, self._first_of_each_draw(rounded))
                yield

    def laws(self) -> dict[int, Affine]:
        """Those that foretell the output of every run."""
        (low, high), slope = self._offsets(), self.slope
        # A line that holds out to the end of its draw has no outputs beyond that.
        ends = self.basis.value(np.array([-known.FAR, known.FAR]))
        beyond = 4 * self.error * np.isin(self.reached, ends) * (self.grid == 0)
        bottom, top = self.cuts[0] - self.grid - beyond[0], self.cuts[1] + beyond[1]
        line = slope * self.basis.value(self.runs.levels_of(self.draws))
        seen = np.clip(
            np.nan_to_num(self.runs.outputs()[:, self.columns], nan=-np.inf), bottom, top
        )
        slack = np.where(self.grid, self.grid * (1 - ON_GRID), 0.0)
        fits = (seen <= np.maximum(line + high, bottom + self.error)).all(axis=0)
        fits &= (seen + slack >= np.minimum(line + low, top - self.error)).all(axis=0)
        fits &= ~self.runs.unstable[self.draws] & np.isfinite(slope)
        numbers = np.array([slope, low, high, self.grid, bottom, top]).T[fits].tolist()
        places = self.columns[fits].tolist(), self.draws[fits].tolist()
        return {
            column: Affine._make([self.basis, *own, (draw,)])
            for column, draw, own in zip(*places, numbers, strict=True)
        }


def fit_lines(runs: TableRuns, columns: Any, draws: Any) -> Iterator[Lines]:
    """Through the most rungs that lie on one line. The draws all have one distribution."""
    outputs, rungs = runs.outputs()[:, columns], runs.rungs
    distribution = runs.distribution(draws[0])
    options = bases(distribution)
    discrete = len(options) == 1 and distribution.whole
    grid = np.zeros(len(columns)) if discrete else grids(outputs[: len(rungs)])
    slack, error = _SLACK if len(options) == 1 else _UNIFORM_SLACK, 4 * rounding(outputs)
    # A cast to integers rounds towards 0, so it is another line on each side of it.
    negative = (grid == 1) & (outputs < 0) & (outputs > 0).any(axis=0)
    outputs = np.where(negative, np.nan, outputs)
    windows = np.full((3, len(columns)), -1)
    for first, last in sorted(
        np.transpose(np.triu_indices(len(rungs), 2)), key=lambda w: w[0] - w[1]
    ):
        for number, basis in enumerate(options):
            values, open_ = basis.value(rungs[first : last + 1]), np.flatnonzero(windows[0] < 0)
            if len(open_) and len(set(values)) > 2:
                part = outputs[first : last + 1, open_]
                slope = (rise := part[-1] - part[0]) / (values[-1] - values[0])
                spread = np.ptp(part - slope * values[:, None], axis=0)
                fits = spread <= 2 * grid[open_] + error[open_] + slack * np.abs(slope)
                fits &= np.abs(rise) > (_FEWEST_STEPS - 0.5) * grid[open_] + 1e3 * error[open_]
                windows[:, open_[fits]] = np.array([[number], [first], [last]])
    for number, basis in enumerate(options):
        if len(own := np.flatnonzero(windows[0] == number)):
            ends = windows[1:, own]
            ends = np.where(outputs[ends[0], own] < outputs[ends[1], own], ends, ends[::-1])
            values, cuts, step = basis.value(rungs)[ends], outputs[ends, own], grid[own]
            slope = (cuts[1] - cuts[0]) / (values[1] - values[0])
            cuts[0] += step
            reached, missed = (np.where(step > 0, values[end], values) for end in (1, 0))
            margin = error[own] + slack * np.abs(slope)
            yield Lines(runs, basis, columns[own], draws[own], step, margin, cuts, reached, missed)
