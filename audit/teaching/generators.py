"""Generators whose privacy is known, each with a broken twin. They are for tests and experiments.

Their noise is ordinary floating-point noise, so do not release real data with them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit import theory
from dpaudit.attacks.outputs.features import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError

Domain = Mapping[Hashable, list[Any] | tuple[float, float]]
"""Public knowledge: for each column a list of categories, or a range `(low, high)`."""

_BINS = 10


@dataclass(frozen=True)
class _Reference:
    domain: Domain
    epsilon: float = 1.0
    _: KW_ONLY
    neighbours: str = "add-remove"
    broken: bool = False

    def __post_init__(self) -> None:
        if not self.domain or not self.epsilon > 0:
            raise InputError("A reference generator needs a domain and an epsilon above 0.")
        if self.neighbours not in ("add-remove", "replace"):
            raise InputError(f"neighbours is {self.neighbours!r}. Use add-remove or replace.")
        for name, values in self.domain.items():
            is_range = isinstance(values, tuple) and len(values) == 2 and values[0] < values[1]
            if not is_range and not (isinstance(values, list) and values):
                raise InputError(
                    f"The domain of {name!r} is {values!r}. Give a list of categories, or a "
                    "tuple (low, high)."
                )

    def broken_twin(self) -> Self:
        """The same generator with one common mistake, and the same claim."""
        return replace(self, broken=True)

    def _cells(self, table: pd.DataFrame, name: Hashable) -> NDArray[np.intp]:
        """Each row's category or bin. Numbers are clipped, and -1 stands for anything unknown."""
        values = self.domain[name]
        if isinstance(values, list):
            codes = {value: code for code, value in enumerate(values)}
            places, seen = table[name].array.factorize()
            return np.asarray(
                np.take([*(codes.get(value, -1) for value in seen.tolist()), -1], places)
            )
        numbers = table[name].to_numpy(dtype=np.float64, na_value=np.nan)
        bins = np.floor((numbers - values[0]) / (values[1] - values[0]) * _BINS)
        return np.asarray(np.nan_to_num(np.clip(bins, 0, _BINS - 1), nan=-1).astype(np.intp))

    def _size(self, name: Hashable) -> int:
        return len(self.domain[name]) if isinstance(self.domain[name], list) else _BINS

    def _values(self, name: Hashable, cells: NDArray[np.intp], rng: np.random.Generator) -> Any:
        values = self.domain[name]
        if isinstance(values, list):
            return pd.Categorical.from_codes(cells, dtype=self._types[name], validate=False)
        return values[0] + (cells + rng.random(len(cells))) * (values[1] - values[0]) / _BINS

    @cached_property
    def _types(self) -> dict[Hashable, pd.CategoricalDtype]:
        return {n: pd.CategoricalDtype(v) for n, v in self.domain.items() if isinstance(v, list)}


@dataclass(frozen=True, kw_only=True)
class _Marginals(_Reference, ABC):
    rows: int = 500

    def __call__(self, table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        """Each column on its own, sampled from its noisy histogram."""
        columns = {}
        for name in self.domain:
            counts = np.bincount(self._cells(table, name) + 1, minlength=self._size(name) + 1)[1:]
            weights = np.cumsum(np.maximum(self._noisy(counts, rng), 1e-9))
            cells = np.searchsorted(weights, rng.random(self.rows) * weights[-1])
            columns[name] = self._values(name, cells, rng)
        return pd.DataFrame(columns, copy=False)

    @property
    def _moved(self) -> int:
        """How many counts one record moves, each by 1."""
        return len(self.domain) * (2 if self.neighbours == "replace" else 1)

    @abstractmethod
    def _noisy(self, counts: NDArray[np.intp], rng: np.random.Generator) -> Floats: ...


@dataclass(frozen=True, kw_only=True)
class LaplaceMarginals(_Marginals):
    """Histograms with Laplace noise. The broken twin spends the whole ε on each column.

    Call it as `generator(table, rng)`. It has a `claim`, its exact `curve` and a `broken_twin()`.

    Args:
        domain: For each column a list of categories, or `(low, high)`, which is cut into ten bins.
            Other categories are ignored, and numbers clipped.
        epsilon: For all columns together.
        neighbours: `add-remove` or `replace`.
        broken: Whether this is the twin.
        rows: How many synthetic rows to sample.
    """

    @property
    def scale(self) -> float:
        return self._moved / self.epsilon

    @property
    def curve(self) -> theory.Curve:
        return theory.compose([(theory.laplace(1 / self.scale), self._moved)])

    @property
    def claim(self) -> Claim:
        return Claim(self.epsilon, neighbours=self.neighbours)

    def _noisy(self, counts: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        scale = self.scale / len(self.domain) if self.broken else self.scale
        return counts + rng.laplace(scale=scale, size=len(counts))


@dataclass(frozen=True, kw_only=True)
class GaussianMarginals(_Marginals):
    """Histograms with Gaussian noise. The broken twin adds none to empty cells.

    It is used as `LaplaceMarginals` is, and takes the claim's `delta` too.
    """

    delta: float = 1e-5

    @cached_property
    def sigma(self) -> float:
        return _sigma(math.sqrt(self._moved), self.epsilon, self.delta)

    @property
    def curve(self) -> theory.Curve:
        return theory.gdp(math.sqrt(self._moved) / self.sigma)

    @property
    def claim(self) -> Claim:
        return Claim(self.epsilon, self.delta, self.neighbours)

    def _noisy(self, counts: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        noise = rng.normal(scale=self.sigma, size=len(counts))
        return counts + (noise * (counts > 0) if self.broken else noise)


@dataclass(frozen=True, kw_only=True)
class PateLabels(_Reference):
    """Public rows, labelled by the noisy vote of teachers (Papernot et al., 2018).

    Each real row goes to one teacher, chosen at random, so it moves at most two vote counts by 1
    at each query. In the broken twin the teachers share rows: each gets a random half of them.

    Args:
        domain, epsilon, delta, neighbours, broken: As for `GaussianMarginals`.
        label: The column to release. Its domain is a list of classes.
        teachers: How many vote.
        queries: How many public rows to label. They are drawn from the domain.
    """

    label: Hashable
    delta: float = 1e-5
    teachers: int = 100
    queries: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.domain.get(self.label), list) or len(self.domain) < 2:
            raise InputError("PATE needs a label with a list of classes, and one more column.")

    @cached_property
    def sigma(self) -> float:
        return _sigma(math.sqrt(2 * self.queries), self.epsilon, self.delta)

    @property
    def curve(self) -> theory.Curve:
        return theory.gdp(math.sqrt(2 * self.queries) / self.sigma)

    @property
    def claim(self) -> Claim:
        return Claim(self.epsilon, self.delta, self.neighbours)

    def __call__(self, table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        """The public rows with their labels."""
        if self.broken:
            taught = rng.random((self.teachers, len(table))) < 0.5
        else:
            teacher = rng.integers(self.teachers, size=len(table))
            taught = np.arange(self.teachers)[:, None] == teacher
        votes = self._votes(table, taught)
        winners = np.argmax(votes + rng.normal(scale=self.sigma, size=votes.shape), axis=1)
        labels = {self.label: self._values(self.label, winners, rng)}
        return pd.DataFrame(self._public[0] | labels)

    def _votes(self, table: pd.DataFrame, taught: NDArray[np.bool_]) -> Floats:
        """Each teacher takes the class with the nearest mean. One without rows abstains."""
        points, classes = self._points(table), self._cells(table, self.label)
        distances = np.full((self._size(self.label), self.teachers, self.queries), np.inf)
        for one, distance in enumerate(distances):
            rows = taught[:, classes == one].astype(np.float64)
            knows = rows.any(axis=1)
            means = rows[knows] @ points[classes == one] / rows[knows].sum(axis=1, keepdims=True)
            distance[knows] = (means**2).sum(axis=1, keepdims=True) - 2 * means @ self._public[1].T
        chosen = distances.argmin(axis=0)[np.isfinite(distances).any(axis=(0, 2))]
        return np.array([(chosen == one).sum(axis=0) for one in range(len(distances))], float).T

    def _points(self, table: pd.DataFrame) -> Floats:
        parts = []
        for name, values in self.domain.items():
            if name != self.label:
                cells = self._cells(table, name)[:, None]
                is_list = isinstance(values, list)
                parts.append(cells == np.arange(len(values)) if is_list else cells / _BINS)
        return np.hstack(parts).astype(np.float64)

    @cached_property
    def _public(self) -> tuple[dict[Hashable, Any], Floats]:
        """The rows to label. They come from the domain alone, so their seed is no secret."""
        rng = np.random.default_rng(0)
        columns = {
            name: self._values(name, rng.integers(self._size(name), size=self.queries), rng)
            for name in self.domain
            if name != self.label
        }
        return columns, self._points(pd.DataFrame(columns))


def _sigma(sensitivity: float, epsilon: float, delta: float) -> float:
    found = theory.calibrate(theory.gdp, 1e-4, 1e3, epsilon=epsilon, delta=delta)
    return sensitivity / found.parameter
