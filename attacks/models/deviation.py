"""Finds one canary in runs that start alike, by how far a run departs from those without it.

Without noise, such runs differ only in the batches that they drew. Those without the canary are
equal, or differ in a few ways that the margins of other rows reveal. Those with it depart by as
many steps as sampled it, which may be none. So the two sides are far from normal, and the gap
between their means understates the attack.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from dpaudit.attacks.models.signals import Floats

# A relative change below this may be the rounding of single precision.
_ROUNDING = 1e-6
# To beat an ε near 1, a false positive must be paid for with about so many true ones.
_PRICE = 5.0
# A few runs understate the extremes of many, so those without the canary get Student's tails.
_FREEDOM = 5
# A later run with the canary may depart this much more or less than an earlier one did.
_BLUR = 0.3
_RUNS_PER_DIRECTION = 3
# Chances of a result by luck: a reason to search on (3 hits of 8, and no error), and one to stop.
_HINT, _SETTLED = 0.11, 1e-4
# A canary that is seldom sampled may show in none of fewer pairs of runs.
_FEWEST_PAIRS = 8


@dataclass(frozen=True, eq=False)
class DeviationAttack:
    """Says heads where the canary's margin, less what the others predict of it, departs.

    Attributes:
        chance: Fisher's p-value on the search runs. It was chosen to do well, so this is a guide.
    """

    centre: Floats
    weights: Floats
    either_way: bool
    threshold: float
    tpr: float
    fpr: float
    chance: float
    unsettled: bool

    @property
    def words(self) -> str:
        beside = ", given those of other rows," if self.weights[1:].any() else ""
        return f"the canary's margin{beside} is {'unusual' if self.either_way else 'high'}"

    def scores(self, outputs: Floats) -> Floats:
        departures = (outputs[:, -len(self.centre) :] - self.centre) @ self.weights[:, None]
        return np.nan_to_num(
            (np.abs(departures) if self.either_way else departures) - self.threshold
        )

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        tpr, fpr = (self.tpr, self.fpr) if self.chance <= special.ndtr(-caution) else (0.5, 0.5)
        return np.array([tpr]), np.array([fpr])


def fit(heads: Floats, tails: Floats, first: int = 0) -> DeviationAttack:
    """The best attack on runs with the canary and as many without it.

    From column `first` on, a run holds the canary's margin and then those of other rows.
    """
    return max(_attacks(heads[:, first:], tails[:, first:]), key=lambda pair: pair[0])[1]


def _attacks(heads: Floats, tails: Floats) -> Iterator[tuple[float, DeviationAttack]]:
    pairs, floor = len(tails), _ROUNDING * (float(np.abs(tails[:, 0]).mean()) + 1)
    most = min(tails.shape[1] - 1, (pairs - 1) // _RUNS_PER_DIRECTION)
    residuals = {directions: _unseen(tails, directions) for directions in (0, most)}
    # Where chance has few sources, a longer fit may account for all of them.
    explained = np.linalg.norm(residuals[most]) <= np.linalg.norm(residuals[0]) / 2
    open_anyway = pairs < _FEWEST_PAIRS + explained or _gap_chance(heads, tails) <= _HINT
    for directions, unseen in residuals.items():
        centre, weights = _regression(tails, directions)
        spread = max(float(np.sqrt(np.mean(unseen**2))), floor)
        for either_way in (False, True):
            high, low = (heads - centre) @ weights, unseen
            high, low = (np.abs(high), np.abs(low)) if either_way else (high, low)
            cuts = np.geomspace(spread, max(high.max(), 10 * spread), 200)
            tprs = special.ndtr((1 - cuts[:, None] / np.maximum(high, floor / 10)) / _BLUR).mean(1)
            modelled = (1 + either_way) * special.stdtr(_FREEDOM, -cuts / spread)
            fprs = np.maximum(modelled, (low > cuts[:, None]).mean(axis=1))
            best = int(np.argmax(merit := tprs - _PRICE * fprs))
            hits, errors = (int(np.sum(side > cuts[best])) for side in (high, low))
            chance = float(stats.hypergeom.sf(hits - 1, 2 * pairs, pairs, hits + errors))
            chance = chance if hits else 1.0
            outlier = hits > 0 and fprs[best] < 5 * _SETTLED
            hinted = open_anyway or spread == floor or chance <= _HINT or outlier
            cut, rates = float(cuts[best]), (hits / (pairs + 1), float(fprs[best]))
            unsettled = bool(hinted and chance > _SETTLED)
            attack = DeviationAttack(centre, weights, either_way, cut, *rates, chance, unsettled)
            yield float(merit[best]), attack


def _gap_chance(heads: Floats, tails: Floats) -> float:
    """Roughly the chance that the canary's mean margin leads by so much, if the sides are alike."""
    gap = heads[:, 0].mean() - tails[:, 0].mean()
    error = np.sqrt((heads[:, 0].var(ddof=1) + tails[:, 0].var(ddof=1)) / len(tails))
    return float(special.ndtr(-gap / error)) if error else 1.0


def _unseen(tails: Floats, directions: int) -> Floats:
    """Each run's departure from a fit to the others, as a fresh run would be scored."""
    fits = (_regression(np.delete(tails, n, axis=0), directions) for n in range(len(tails)))
    return np.array([(run - fit[0]) @ fit[1] for fit, run in zip(fits, tails, strict=True)])


def _regression(tails: Floats, directions: int) -> tuple[Floats, Floats]:
    """The centre, and weights that take from the canary's margin what the others predict of it."""
    centre = tails.mean(axis=0)
    own, others = (tails - centre)[:, 0], (tails - centre)[:, 1:]
    left, sizes, right = np.linalg.svd(others, full_matrices=False)
    kept = np.flatnonzero(sizes > _ROUNDING * np.linalg.norm(tails[:, 1:]))[:directions]
    return centre, np.append(1.0, -(own @ left[:, kept] / sizes[kept]) @ right[kept])
