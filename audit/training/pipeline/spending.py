"""Composes what was measured into the curve of the whole run."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from dpaudit.audit.training.pipeline.mixing import NoiseMixes
from dpaudit.audit.training.pipeline.recording.log import Rows
from dpaudit.audit.training.pipeline.steps import NoisySteps
from dpaudit.theory import Curve, compose, dpsgd_schedule, gdp, laplace

Phases = list[tuple[float, float, int]]
# Below this a correlation is rounding, and so is an eigenvalue of the correlations.
_UNCORRELATED, _SINGULAR = 1e-4, 1e-9
# Inverting the correlations magnifies their rounding.
_APART = 2e-3
_LARGEST_MU = 1e3


@dataclass(frozen=True, eq=False)
class Covariance:
    """How the noise of the sums hangs together."""

    precision: Rows | None = None
    """The inverse of the steps' correlations, unless they have none."""
    repeated: tuple[int, int] | None = None
    """Two sums of a set whose noise cancels."""
    tangled: int | None = None
    """A sum whose noise is correlated in a way that is not alike for all tensors of a step."""

    @classmethod
    def of(cls, mixes: NoiseMixes, steps: NoisySteps, moves: Rows) -> Self:
        """Noise that is added twice to one value is no fault, so `moves` tells values apart."""
        sums = np.concatenate([steps.sums, steps.statistics])
        sums = sums[mixes.patterns[sums] == sums]
        weights = mixes.weights[sums].multiply(1 / mixes.scales[sums, None]).tocsr()
        firsts = weights.indices[weights.indptr[:-1]]
        plain = np.flatnonzero(np.diff(weights.indptr) == 1)
        seen: dict[int, int] = {}
        copies = np.zeros(len(sums), bool)
        for later in plain.tolist():
            if (earlier := seen.setdefault(int(firsts[later]), later)) != later:
                pair = moves[sums[[earlier, later]]]
                copies[later] = pair[0] == pair[1] or not pair.all()
                if not copies[later]:
                    return cls(repeated=(int(sums[earlier]), int(sums[later])))
        sums, weights = sums[~copies], weights[~copies]
        correlations = weights @ weights.T
        _, parts = connected_components(abs(correlations) > _UNCORRELATED, directed=False)
        precision = None
        for part in np.flatnonzero(np.bincount(parts) > 1):
            own = np.flatnonzero(parts == part)
            block = correlations[own][:, own].toarray()
            if np.linalg.eigvalsh(block)[0] < _SINGULAR:
                return cls(repeated=(int(sums[own[0]]), int(sums[own[-1]])))
            at = steps.sums[steps.starts].searchsorted(sums[own], "right") - 1
            inverse, places = np.linalg.inv(block), np.ix_(at, at)
            precision = np.diag(np.full(len(steps), np.nan)) if precision is None else precision
            is_new = np.isnan(precision[at, at]).all()
            if not np.isin(sums[own], steps.sums).all() or len(set(at)) < len(at):
                return cls(tangled=int(sums[own[0]]))
            if not is_new and not np.allclose(
                precision[places], inverse, 1e-2, 1e-3 * inverse.max()
            ):
                return cls(tangled=int(sums[own[0]]))
            precision[places] = inverse
        if precision is None:
            return cls()
        alone = sums[(np.bincount(parts)[parts] == 1) & np.isin(sums, steps.sums)]
        at = steps.sums[steps.starts].searchsorted(alone, "right") - 1
        if len(unlike := alone[precision[at, at] > 1.01]):
            return cls(tangled=int(unlike[0]))
        return cls(np.nan_to_num(precision, nan=1.0))


@dataclass(frozen=True)
class Cost:
    """What one unit loses. Gaussian parts are phases of (noise multiplier, rate, count)."""

    phases: Phases
    laplace: tuple[float, ...] = ()
    complete: bool = True
    """False where some steps had to be left out."""

    @classmethod
    def of_steps(cls, mus: Rows, rates: Rows, precision: Rows | None) -> Self:
        """Correlated noise is undone, so that a record's move is spread over the draws."""
        mus = np.minimum(mus, _LARGEST_MU)
        if precision is None:
            return cls(phases_of(mus, rates))
        if np.isin(rates, (0, 1)).all():
            return cls(phases_of([_worst_place(mus, np.flatnonzero(rates), precision)], [1.0]))
        # Steps whose moves share no draw compose as independent steps do.
        lengths, apart = np.sqrt(precision.diagonal()), list[int]()
        for step in np.flatnonzero(rates).tolist():
            if (np.abs(precision[step, apart]) <= _APART * lengths[step] * lengths[apart]).all():
                apart.append(step)
        own = phases_of((mus * lengths)[apart], rates[apart])
        return cls(own, complete=len(apart) == int(np.count_nonzero(rates)))

    def plus(self, gaussian: Iterable[float] = (), laplace: Iterable[float] = ()) -> "Cost":
        """With single statistics, each given by its move in units of its noise."""
        more = phases_of([min(math.hypot(*gaussian), _LARGEST_MU)], [1.0])
        own = (min(epsilon, _LARGEST_MU) for epsilon in laplace if epsilon > 0)
        return Cost(self.phases + more, (*self.laplace, *own), self.complete)

    def scaled(self, factor: float) -> "Cost":
        """With that many times the moves."""
        phases = [(sigma / factor, rate, count) for sigma, rate, count in self.phases]
        return Cost(phases, tuple(factor * one for one in self.laplace), self.complete)

    def curve(self) -> Curve:
        steps = dpsgd_schedule(self.phases) if self.phases else gdp(0.0)
        return compose([steps, *map(laplace, self.laplace)]) if self.laplace else steps

    def epsilon(self, delta: float) -> float:
        return self.curve().epsilon(delta)


def phases_of(mus: Iterable[float], rates: Iterable[float]) -> Phases:
    """Rounded towards more noise, since the curve is rounded the other way."""
    pairs = zip(mus, rates, strict=True)
    counts = Counter(
        (float(f"{1.001 / mu:.4g}"), float(rate)) for mu, rate in pairs if mu * rate > 0
    )
    return [(sigma, rate, count) for (sigma, rate), count in counts.items()]


def _worst_place(mus: Rows, steps: Rows, precision: Rows) -> float:
    """Other records enter at the same intervals, but earlier or later."""
    squares = [0.0]
    for shift in range(-steps[0], len(mus) - steps[-1]) if len(steps) else ():
        own = steps + shift
        block = precision[np.ix_(own, own)] * np.outer(mus[own], mus[own])
        # Gradients may all point one way, or each its own.
        squares += [block.sum(), block.trace()]
    return math.sqrt(max(squares))
