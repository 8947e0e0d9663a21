"""The distributions that a draw can have, each as a rising function of the draw's level.

A level is a standard Laplace number. So level x has e^−|x|/2 of the chance beyond it in every
distribution, and both tails keep their precision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from dpaudit.theory.checks import Floats

FAR = 60.0
"""The farthest level tried. It is 10.6 deviations of a Gaussian: past the best attack on ε = 20."""

_LN2 = math.log(2)
# Beyond this σ, a discrete Gaussian's variance is that of a rounded one to 1 part in 10⁵.
_WIDEST_LISTED = 100
_HALVINGS = 60


def chance_above(levels: Any) -> Floats:
    """The chance of a higher level."""
    tail = np.exp(-np.abs(levels)) / 2
    return np.asarray(np.where(np.asarray(levels) > 0, tail, 1 - tail))


def chance_between(low: Any, high: Any) -> Floats:
    """The chance of a level in this range, taken from the nearer tail."""
    from_above = chance_above(low) - chance_above(high)
    from_below = chance_above(np.negative(high)) - chance_above(np.negative(low))
    return np.asarray(np.where(np.asarray(low) > 0, from_above, from_below))


def _level(below: Floats, above: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.where(below < above, np.log(2 * below), -np.log(2 * above)))


@dataclass(frozen=True)
class Distribution:
    """Draws at scale 1. Two distributions are equal if their names and parameters are."""

    name: str
    value: Callable[[Floats], Floats] = field(compare=False)
    parameters: tuple[Any, ...] = ()
    whole: bool = False
    is_coin: bool = False
    """Whether code mostly decides or samples with it, where it would add noise."""
    outcomes: float = math.inf
    grain: float = math.exp(-FAR)
    """The chance of a draw beyond the farthest that can be tried."""

    def level(self, values: Floats) -> Floats:
        """The least level at which a draw reaches each value."""
        if self is LAPLACE:
            return values
        if self is GAUSSIAN:
            return _level(special.ndtr(values), special.ndtr(-values))
        low, high = np.full(len(values), -2 * FAR), np.full(len(values), 2 * FAR)
        for _ in range(_HALVINGS):
            reached = self.value(middle := (low + high) / 2) >= values
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return high

    def edges(self) -> Floats:
        """The levels between its outcomes, if they are few enough to list."""
        return self.level(np.arange(1.0, self.outcomes))


@dataclass(frozen=True)
class Weighted(Distribution):
    """An index, drawn with given probabilities."""

    @cached_property
    def probabilities(self) -> Floats:
        return np.frombuffer(self.parameters[0])

    def edges(self) -> Floats:
        chances = self.probabilities
        return _level(np.cumsum(chances)[:-1], np.cumsum(chances[::-1])[-2::-1])

    def beside(self, other: "Weighted") -> "Weighted":
        """The same, over outcomes that it has in common with `other`."""
        return self


@dataclass(frozen=True)
class Piecewise(Weighted):
    """A number that is uniform within a gap, which is drawn with given probabilities."""

    @cached_property
    def ends(self) -> Floats:
        return np.frombuffer(self.parameters[1])

    def beside(self, other: Weighted) -> Weighted:
        assert isinstance(other, Piecewise)
        ends = np.union1d(self.ends, other.ends)
        densities = np.concatenate([[0.0], self.probabilities / np.diff(self.ends), [0.0]])
        return choice(densities[np.searchsorted(self.ends, ends[:-1], "right")] * np.diff(ends))


def _gaussian(levels: Floats) -> Floats:
    return np.asarray(np.copysign(special.ndtri_exp(-np.abs(levels) - _LN2), levels))


def _exponential(levels: Floats) -> Floats:
    return np.asarray(np.where(levels > 0, levels + _LN2, -np.log1p(-np.exp(-np.abs(levels)) / 2)))


def _uniform(bits: int) -> Distribution:
    grain = 2.0**-bits

    def value(levels: Floats) -> Floats:
        return np.clip(chance_above(-levels), grain, 1 - grain)

    return Distribution("uniform", value, (bits,), is_coin=True, grain=grain)


LAPLACE = Distribution("Laplace", lambda levels: levels)
GAUSSIAN = Distribution("Gaussian", _gaussian)
EXPONENTIAL = Distribution("exponential", _exponential)
LOG_UNIFORM = Distribution("logarithm of a uniform", lambda levels: -_exponential(-levels))
GUMBEL = Distribution("Gumbel", lambda levels: -np.log(_exponential(-levels)))
LOGISTIC = Distribution("logistic", lambda levels: _exponential(levels) - _exponential(-levels))
UNIFORM, SINGLE_UNIFORM = _uniform(53), _uniform(24)
SHUFFLE = Distribution("shuffle", lambda levels: levels, is_coin=True)
"""One sort key for each item."""


def geometric(success: float) -> Distribution:
    """The trials up to the first success."""
    decay = -math.log1p(-success) if success < 1 else math.inf
    return Distribution(
        "geometric", lambda levels: np.floor(_exponential(levels) / decay) + 1, (decay,), True
    )


def discrete_laplace(scale: float) -> Distribution:
    """Whole numbers with mass ∝ e^(−|x|/scale)."""
    head = _LN2 - math.log1p(math.exp(-1 / scale))

    def value(levels: Floats) -> Floats:
        return np.asarray(np.sign(levels) * np.floor((np.abs(levels) + head) * scale))

    return Distribution("discrete Laplace", value, (scale,), True)


def two_sided(half: Distribution) -> Distribution | None:
    """That of the difference of two draws, where it is a kind of Laplace noise."""
    if half.name == "geometric" and math.isfinite(decay := half.parameters[0]):
        return discrete_laplace(1 / decay)
    return LAPLACE if half is EXPONENTIAL else None


def discrete_gaussian(sigma: float) -> Distribution:
    """Whole numbers with mass ∝ e^(−x²/2σ²)."""
    if sigma > _WIDEST_LISTED:
        return Distribution(
            "discrete Gaussian", lambda levels: np.rint(sigma * _gaussian(levels)), (sigma,), True
        )
    reach = math.ceil(math.sqrt(4 * FAR) * sigma)
    index = choice(np.exp(-((np.arange(-reach, reach + 1) / sigma) ** 2) / 2)).value
    return Distribution("discrete Gaussian", lambda levels: index(levels) - reach, (sigma,), True)


def choice(weights: Any) -> Weighted:
    """An index, with a chance in proportion to its weight."""
    chances = np.asarray(weights, dtype=np.float64).ravel()
    chances = chances / chances.sum()
    below, above = np.cumsum(chances), np.cumsum(chances[::-1])

    def value(levels: Floats) -> Floats:
        tail = np.exp(-np.abs(levels)) / 2
        from_above = len(chances) - 1.0 - np.searchsorted(above, tail)
        return np.asarray(np.where(levels > 0, from_above, np.searchsorted(below, tail)))

    return Weighted("choice", value, (chances.tobytes(),), True, True, len(chances), UNIFORM.grain)


def piecewise(ends: Floats, weights: Floats) -> Piecewise:
    """A number between two of the rising `ends`. Each gap has a weight."""
    wide = np.diff(ends) > 0
    ends, chances = np.append(ends[0], ends[1:][wide]), weights[wide] / weights[wide].sum()
    below, above = np.cumsum([0, *chances]), np.cumsum([0, *chances[::-1]])

    def value(levels: Floats) -> Floats:
        tail = np.exp(-np.abs(levels)) / 2
        return np.where(
            levels > 0, np.interp(tail, above, ends[::-1]), np.interp(tail, below, ends)
        )

    parameters = chances.tobytes(), ends.tobytes()
    return Piecewise("choice", value, parameters, is_coin=True, grain=UNIFORM.grain)


def integers(count: int) -> Distribution:
    """A whole number below `count`, each as likely as the next."""

    # Code that turns a wide integer into a float may round the very last ones to 1.
    uniform = _uniform(51)

    def value(levels: Floats) -> Floats:
        return np.asarray(np.floor(uniform.value(levels) * float(count)))

    return Distribution("integers", value, (count,), True, True, count, uniform.grain)


@dataclass(frozen=True)
class Opaque(Distribution):
    """Any other sampler. Its level is only its seed, so it can be repeated and not steered."""


def opaque(name: str, arguments: int) -> Opaque:
    """`arguments` is a checksum of those that the sampler was given."""
    return Opaque(name, lambda levels: levels, (arguments,), is_coin=True)


@dataclass(frozen=True)
class Accounted(Opaque):
    """A library's mechanism, whose adapter works out the pure ε between two inputs."""


def is_unsteered(distribution: Distribution) -> bool:
    """Whether the levels of its draws fail to order its outcomes."""
    return distribution is SHUFFLE or isinstance(distribution, Opaque)
