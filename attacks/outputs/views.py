"""Ways to read one number off each output, such that two neighbours may read differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.outputs.features import Feature, Floats, Sample


class View(Protocol):
    """A function of one output. NaN means that there is nothing to read."""

    @property
    def features(self) -> tuple[Feature, ...]: ...

    def __call__(self, sample: Sample) -> Floats: ...


@dataclass(frozen=True)
class Single:
    """One feature as it is."""

    feature: Feature

    @property
    def features(self) -> tuple[Feature, ...]:
        return (self.feature,)

    def __call__(self, sample: Sample) -> Floats:
        return sample.column(self.feature)


@dataclass(frozen=True)
class Remainder:
    """How far a feature lies from a grid, which noise on that grid cannot hide."""

    feature: Feature
    origin: float
    period: float

    @property
    def features(self) -> tuple[Feature, ...]:
        return (self.feature,)

    def __call__(self, sample: Sample) -> Floats:
        turns = (sample.column(self.feature) - self.origin) / self.period
        return np.asarray(np.round(np.abs(turns - np.round(turns)), 3))


@dataclass(frozen=True, eq=False)
class Standardised:
    """Several features, cleared of their rounding errors and brought to one scale."""

    features: tuple[Feature, ...]
    centre: Floats
    step: Floats
    scale: Floats

    def __call__(self, sample: Sample) -> Floats:
        values = sample.matrix(self.features)
        values -= self.centre
        values /= self.step
        np.rint(values, out=values)
        values *= self.step / self.scale
        return values

    def filled(self, sample: Sample) -> Floats:
        values = self(sample)
        values[np.isnan(values)] = 0.0
        return values

    def first(self, count: int) -> "Standardised":
        return Standardised(*(part[:count] for part in vars(self).values()))


@dataclass(frozen=True, eq=False)
class _Combined:
    inputs: Standardised

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.inputs.features


@dataclass(frozen=True, eq=False)
class Linear(_Combined):
    """Fisher's discriminant. It cancels noise that coordinates share."""

    weights: Floats

    def __call__(self, sample: Sample) -> Floats:
        return np.asarray(self.weights @ self.inputs.filled(sample))


@dataclass(frozen=True, eq=False)
class Quadratic(_Combined):
    """The likelihood ratio of two Gaussians. It sees a change in how coordinates move together."""

    weights: Floats
    form: Floats

    def __call__(self, sample: Sample) -> Floats:
        values = self.inputs.filled(sample)
        return np.asarray(self.weights @ values + ((self.form @ values) * values).sum(axis=0))


@dataclass(frozen=True, eq=False)
class Likelihood(_Combined):
    """The likelihood ratio under independent Laplace noise. It adds up many small leaks."""

    location: tuple[Floats, Floats]
    spread: tuple[Floats, Floats]
    absence: Floats

    def __call__(self, sample: Sample) -> Floats:
        values = self.inputs(sample)
        terms = np.abs(values - self.location[1]) / self.spread[1]
        terms -= np.abs(values - self.location[0]) / self.spread[0]
        return np.asarray(np.where(np.isnan(terms), self.absence, terms).sum(axis=0))


@dataclass(frozen=True, eq=False)
class Lookup:
    """The observed likelihood ratio of each cell of a grid. It sees any rule on a few values."""

    features: tuple[Feature, ...]
    cuts: tuple[Floats, ...]
    cells: NDArray[np.int64]
    scores: Floats

    def __call__(self, sample: Sample) -> Floats:
        cells = grid_cells(sample, self.features, self.cuts)
        at = np.minimum(np.searchsorted(self.cells, cells), len(self.cells) - 1)
        return np.where(self.cells[at] == cells, self.scores[at], 0.0)


@dataclass(frozen=True, eq=False)
class Increments:
    """Another view, of each number less the one before it. Running totals share their noise."""

    features: tuple[Feature, ...]
    view: View

    def __call__(self, sample: Sample) -> Floats:
        return self.view(differenced(sample, self.features))


def described(view: View, names: str) -> str:
    """A view in words, given those for its features."""
    if isinstance(view, Remainder):
        return f"the distance of {names} from a grid"
    return names if isinstance(view, Single) else f"a score of {names}"


def differenced(sample: Sample, features: Sequence[Feature]) -> Sample:
    columns = {b: sample.column(b) - sample.column(a) for a, b in pairwise(features)}
    return Sample(sample.runs, {features[0]: sample.column(features[0]), **columns})


def grid_cells(
    sample: Sample, features: Sequence[Feature], cuts: Sequence[Floats]
) -> NDArray[np.int64]:
    """The number of each output's cell, in the grid that these cuts make."""
    cells = np.zeros(sample.runs, dtype=np.int64)
    for feature, edges in zip(features, cuts, strict=True):
        # NaN sorts last, so the final edge gives an absent value a bin of its own.
        cells *= 2 * len(edges) + 3
        cells += np.searchsorted(np.append(edges, np.inf), sample.column(feature))
    return cells
