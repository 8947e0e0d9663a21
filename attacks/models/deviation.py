"""Finds one canary in runs that start alike, by how far a run departs from those without it.

Without noise, such runs differ only in the batches that they drew. Those without the canary are
equal, or differ in a few ways that the margins of other rows reveal. Those with it depart by as
many steps as sampled it, which may be none. So the two sides are far from normal, and the gap
between their means understates the attack.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from dpaudit.attacks.models.canaries import Floats

# A relative change below this may be the rounding of single precision.
_ROUNDING = 1e-6
# To beat an ε near 1, a false positive must be paid for with about so many true ones.
_PRICE = 5.0
# A few runs understate the extremes of many, so those without the canary get Student's tails.
_FREEDOM = 5
# A later run with the canary may depart this much more or less than an earlier one did.
_BLUR = 0.3
_RUNS_PER_DIRECTION = 3


@dataclass(frozen=True, eq=False)
class Deviation:
    """A frozen attack. A run is a row of margins: the canary's, then those of other rows."""

    centre: Floats
    weights: Floats
    either_way: bool = False
    threshold: float = 0.0

    def scores(self, runs: Floats) -> Floats:
        departures = (runs - self.centre) @ self.weights
        return np.abs(departures) if self.either_way else departures

    def __str__(self) -> str:
        beside = ", given those of other rows," if self.weights[1:].any() else ""
        return f"the canary's margin{beside} is {'unusual' if self.either_way else 'high'}"


class Fitted(NamedTuple):
    """An attack, and how it did on the runs that chose it."""

    attack: Deviation
    tpr: float
    fpr: float
    chance: float
    """Fisher's p-value. The attack was chosen to do well, so this is only a guide."""
    exact: bool
    """Whether the runs without the canary left nothing to chance."""


def fit(heads: Floats, tails: Floats) -> Fitted:
    """The best attack on runs with the canary and runs without it, of which there are some each."""
    floor = _ROUNDING * (float(np.abs(tails[:, 0]).mean()) + 1)
    return max(_candidates(heads, tails, floor), key=lambda pair: pair[0])[1]


def unexplained(tails: Floats) -> float:
    """The part of the spread of the canary's margin that the other margins do not predict."""
    whole, left = (np.linalg.norm(_unseen(tails, count)) for count in (0, _directions(tails)))
    return float(left / whole) if whole else 0.0


def chance_of_gap(heads: Floats, tails: Floats) -> float:
    """Roughly the chance that the mean of `heads` leads by so much, if the two are alike."""
    error = np.sqrt(heads.var(ddof=1) / len(heads) + tails.var(ddof=1) / len(tails))
    return float(special.ndtr((tails.mean() - heads.mean()) / error)) if error else 1.0


def _candidates(heads: Floats, tails: Floats, floor: float) -> Iterator[tuple[float, Fitted]]:
    for directions in sorted({0, _directions(tails)}):
        attack, unseen = _regression(tails, directions), _unseen(tails, directions)
        spread = max(float(np.sqrt(np.mean(unseen**2))), floor)
        for either_way in (False, True):
            attack = replace(attack, either_way=either_way)
            high, low = attack.scores(heads), np.abs(unseen) if either_way else unseen
            cuts = np.geomspace(spread, max(high.max(), 10 * spread), 200)
            tpr = special.ndtr((1 - cuts[:, None] / np.maximum(high, floor / 10)) / _BLUR).mean(1)
            modelled = (1 + either_way) * special.stdtr(_FREEDOM, -cuts / spread)
            fpr = np.maximum(modelled, (low > cuts[:, None]).mean(axis=1))
            best = int(np.argmax(merit := tpr - _PRICE * fpr))
            hits, errors = (int(np.sum(side > cuts[best])) for side in (high, low))
            chance = _fisher(hits, len(heads), errors, len(tails))
            rates = hits / (len(heads) + 1), float(fpr[best])
            frozen = replace(attack, threshold=float(cuts[best]))
            yield float(merit[best]), Fitted(frozen, *rates, chance, spread == floor)


def _directions(tails: Floats) -> int:
    return min(int(tails.shape[1]) - 1, (len(tails) - 1) // _RUNS_PER_DIRECTION)


def _unseen(tails: Floats, directions: int) -> Floats:
    """Each run's score by a fit to the others, as a fresh run would be scored."""
    fits = (_regression(np.delete(tails, n, axis=0), directions) for n in range(len(tails)))
    return np.array([attack.scores(run) for attack, run in zip(fits, tails, strict=True)])


def _regression(tails: Floats, directions: int) -> Deviation:
    """The canary's margin, less what the main `directions` of the other margins predict of it."""
    centre = tails.mean(axis=0)
    own, others = (tails - centre)[:, 0], (tails - centre)[:, 1:]
    left, sizes, right = np.linalg.svd(others, full_matrices=False)
    kept = np.flatnonzero(sizes > _ROUNDING * np.linalg.norm(tails[:, 1:]))[:directions]
    slopes = (own @ left[:, kept] / sizes[kept]) @ right[kept]
    return Deviation(centre, np.append(1.0, -slopes))


def _fisher(hits: int, heads: int, errors: int, tails: int) -> float:
    """The chance that so many of the runs that fired have the canary, if it makes no difference."""
    fired = hits + errors
    counts = np.arange(hits, fired + 1)
    ways = special.comb(heads, counts) * special.comb(tails, fired - counts)
    return float(ways.sum() / special.comb(heads + tails, fired))
