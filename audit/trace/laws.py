"""How one output is distributed on one table, with bounds for all that the fit left open."""

from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.trace.distributions import Distribution, chance_above
from dpaudit.audit.trace.outputs import apart
from dpaudit.theory.checks import Floats

ON_GRID = 1e-6
"""Of a step. A value this near a multiple of the step is that multiple."""


class Affine(NamedTuple):
    """The output is `slope` × draw + offset, rounded down to `grid`, from `bottom` to `top`.

    Beyond that range it is known only to stay beyond. An absent output counts as the lowest.
    """

    distribution: Distribution
    slope: float
    low: float
    high: float
    """The offset lies from `low` to `high`."""
    grid: float
    bottom: float
    top: float
    draws: tuple[int, ...]

    @property
    def offset(self) -> float:
        return (self.low + self.high) / 2

    def beyond(self, cuts: Floats, sign: int, *, at_most: bool) -> Floats:
        """A bound on the chance of an output from each cut upwards, or below it for sign −1."""
        if self.grid:
            cuts = np.ceil(cuts / self.grid - ON_GRID) * self.grid
        if (sign > 0) == at_most:
            needed = np.where(cuts <= self.bottom, -np.inf, np.minimum(cuts, self.top) - self.high)
        else:
            least = np.maximum(cuts, self.bottom + (self.grid or self.high - self.low))
            needed = np.where(cuts > self.top, np.inf, least - self.low)
        levels = np.where(needed > 0, np.inf, -np.inf)
        if self.slope:
            inside = np.isfinite(needed)
            levels[inside] = np.sign(self.slope) * self.distribution.level(
                needed[inside] / self.slope
            )
        return chance_above(sign * levels)


class Stepped(NamedTuple):
    """The output takes a few values, each with a chance from `low` to `high`. NaN is absent."""

    values: Floats
    low: Floats
    high: Floats
    draws: tuple[int, ...]

    @classmethod
    def constant(cls, value: float) -> "Stepped":
        return cls(np.array([value]), np.ones(1), np.ones(1), ())

    def chances(self, values: Floats, *, at_most: bool) -> Floats:
        """A bound on the chance of each of these values."""
        same = ~apart(values[:, None], self.values)
        # A value that no run showed may lie between two runs that differ.
        unseen = at_most * (self.high - self.low).sum() / 2
        return np.asarray(np.where(same.any(axis=1), same @ self._bound(at_most), unseen))

    def beyond(self, cuts: Floats, sign: int, *, at_most: bool) -> Floats:
        """As for `Affine`. A value that only rounding parts from a cut may be on either side."""
        on_cut = ~apart(cuts[:, None], self.values)
        passes = (self.values >= cuts[:, None]) == (sign > 0)
        return np.asarray(np.where(on_cut, at_most, passes) @ self._bound(at_most))

    def _bound(self, at_most: bool) -> Any:
        return self.high if at_most else self.low


Law = Affine | Stepped
