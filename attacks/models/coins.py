"""Attacks that guess the coins of canaries. Their input has a row of numbers for each run.

They learn from search runs, which come in pairs: the second has every coin turned over.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models.signals import Floats, Mask, finite_limit
from dpaudit.attacks.outputs.events import wilson

LEAST_PEERS = 20
"""The mean of fewer canaries would carry their own coins."""
# A canary's own variance is drawn towards that of all canaries, as if by this many more runs.
_PRIOR_RUNS = 8
# Gaps in standard deviations: one that is worth more runs, and one at which no run errs.
_WIDE, _PERFECT = 1.5, 8.0
_MOST_PAIRS = 16
# The shares of the highest and of the lowest scores in which right guesses are counted.
_ENDS = np.array([0.05, 0.1, 0.2, 0.3])
# With so many pairs of coins a gap is known to 0.04, which tells 15% too little noise at μ = 1.
_SETTLING_COINS = 1250
# In standard deviations: how far out the tails of Gaussian scores are of use.
_TAILS = np.arange(0, 5.1, 0.25)


class CoinAttack(Protocol):
    """An attack, frozen on the search runs of its game."""

    @property
    def words(self) -> str:
        """What makes it say heads. It follows the game's name in a report."""

    @property
    def unsettled(self) -> bool:
        """Whether more search runs could well change what it shows."""

    def scores(self, outputs: Floats) -> Floats:
        """By run and canary, higher for heads. A game with one canary takes above 0 for heads."""

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        """The TPRs and FPRs to expect of fresh runs, doubted by so many standard errors."""


class Gap(NamedTuple):
    """How far heads lie above tails, in standard deviations."""

    estimate: float
    pairs: int
    canaries: int

    @classmethod
    def between(cls, heads: Floats, tails: Floats) -> "Gap":
        """Both have a column for each canary, and a row for each of two or more pairs."""
        spread = math.sqrt(np.mean(heads.var(axis=0, ddof=1) + tails.var(axis=0, ddof=1)) / 2)
        rounding = 1e-9 * (float(np.mean(np.abs(heads))) + 1)
        return cls(float(np.mean(heads - tails)) / max(spread, rounding), *heads.shape)

    def doubted(self, caution: float) -> float:
        """Its size, if the spread is as large as the runs allow. Four values say little of that."""
        freedom = 2 * (self.pairs - 1) * self.canaries
        least = special.chdtri(freedom, 0.9 if freedom > 2 else 0.999)
        size = abs(self.estimate) * math.sqrt(least / freedom)
        return min(size - caution * math.sqrt(2 / (self.pairs * self.canaries)), _PERFECT)


@dataclass(frozen=True, eq=False)
class ThresholdAttack:
    """Says heads for one canary where one column of the outputs is high, or where it is low."""

    words: str
    column: int
    sign: float
    threshold: float
    gap: Gap

    @property
    def unsettled(self) -> bool:
        wide = abs(self.gap.estimate) > (_WIDE if self.gap.pairs > 2 else _PERFECT)
        return wide and self.gap.doubted(0) < _PERFECT and self.gap.pairs < _MOST_PAIRS

    def scores(self, outputs: Floats) -> Floats:
        return np.nan_to_num(self.sign * (outputs[:, [self.column]] - self.threshold))

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        right = special.ndtr([self.gap.doubted(caution) / 2])
        return right, 1 - right


def thresholds(
    outputs: Floats, coins: Mask, columns: Sequence[str | tuple[str, str]]
) -> Iterator[CoinAttack]:
    """An attack on each of the first columns, which have a name, or words for high and for low."""
    for column, name in enumerate(columns):
        heads, tails = by_coin(filled(outputs[:, [column]]), coins)
        gap = Gap.between(heads, tails)
        # The threshold keeps nearer to the side that varies less, but well off both.
        lean = np.clip((tails.std() + 1e-12) / (heads.std() + tails.std() + 2e-12), 0.25, 0.75)
        threshold = float(tails.mean() + lean * (heads.mean() - tails.mean()))
        high, low = (f"{name} is high", f"{name} is low") if isinstance(name, str) else name
        words, sign = (low, -1.0) if gap.estimate < 0 else (high, 1.0)
        yield ThresholdAttack(words, column, sign, threshold, gap)


class MarginAttack:
    """Ranks many canaries by one number each, against its own in the earlier runs.

    Args:
        searched: The search runs.
        read: Takes from each run the numbers of the rows of heads, then those of any tails.
        labels: Those rows' labels, with a row for heads and any for tails. What a run adds to all
            canaries of a label is then taken off.
        gaussian: Whether noise alone spreads the numbers, so that a gap foretells their tails.
    """

    def __init__(
        self,
        searched: Floats,
        coins: Mask,
        *,
        read: Callable[[Floats], Floats] = np.asarray,
        labels: NDArray[Any] | None = None,
        gaussian: bool = False,
        words: str = "their margins in each run",
    ) -> None:
        self.words, self._searched, self._canaries = words, searched, coins.shape[1]
        self._read, self._labels, self._gaussian = read, labels, gaussian
        if len(coins):
            margins = filled(self._margins(searched))
        else:
            margins, coins = np.zeros((4, self._canaries)), np.zeros((4, self._canaries), bool)
        centres, spreads = _usual(margins)
        gap = Gap.between(*by_coin((margins - centres[-1]) / spreads[-1], coins))
        # Heads raise a margin, unless the runs plainly deny it.
        self._sign = -1.0 if gap.estimate < 0 < gap.doubted(2) else 1.0
        self._gap = gap._replace(estimate=max(0.0, self._sign * gap.estimate))
        # Centred on few pairs, a margin would carry the coins of the other runs into these counts.
        margins -= centres[-1] * (gaussian and gap.pairs >= 4)
        sides = self._sign * np.array(by_coin(margins, coins)).reshape(2, -1, 1)
        high = np.sum(sides >= np.quantile(sides, 1 - _ENDS), axis=1)
        low = np.sum(sides <= np.quantile(sides, _ENDS), axis=1)
        self._extremes = np.concatenate([high, low[::-1]], axis=1)

    @property
    def unsettled(self) -> bool:
        """Few runs show neither how wide a gap is, nor how sure an end with next to no error is."""
        gap, (right, wrong) = self._gap, self._extremes
        if self._gaussian and gap.pairs * gap.canaries < _SETTLING_COINS and gap.doubted(1) > 0:
            return gap.pairs < _MOST_PAIRS / 2
        return gap.pairs < _MOST_PAIRS / 2 and bool(np.any((right >= 10) & (wrong <= 1)))

    def scores(self, outputs: Floats) -> Floats:
        """No run's scores rest on a later run, or on any coin. A failed run's are 0."""
        done = len(self._searched)
        margins = self._margins(np.concatenate([self._searched, outputs]) if done else outputs)
        centres, spreads = _usual(margins)
        return self._sign * np.nan_to_num((margins - centres[:-1]) / spreads[:-1])[done:]

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        """In the middle as if scores were normal, and at both ends as they were counted.

        Labels under randomized response leave a wide gap and no sure guess. Near copies leave the
        same gap, and many.
        """
        gap, trials = self._gap.doubted(caution), self._gap.pairs * self._gap.canaries
        cuts = _TAILS if self._gaussian else np.linspace(0, max(gap, 1), 5)
        tpr, fpr = special.ndtr(gap - cuts), special.ndtr(-cuts)
        if not self._gaussian:  # Errors that are too rare for these runs may still occur.
            fpr = np.maximum(fpr, wilson(np.zeros(1), trials, caution)[1])
        lower, upper = wilson(self._extremes, trials, caution)
        return np.append(tpr, lower[0]), np.append(fpr, upper[1])

    def _margins(self, outputs: Floats) -> Floats:
        sides = self._read(outputs).reshape(len(outputs), -1, self._canaries)
        first = sides[: max(1, len(self._searched))]
        limit = finite_limit(first)
        sides = np.nan_to_num(sides, nan=np.nan, posinf=limit, neginf=-limit).swapaxes(0, 1)
        if np.isinf(first).any():
            sides = np.clip(sides, -limit, limit)
        heads, *tails = sides if self._labels is None else map(_without_drift, sides, self._labels)
        return np.asarray(heads - sum(tails))


def by_coin(values: Floats, coins: Mask) -> tuple[Floats, Floats]:
    """For each pair of runs and each canary, the value under heads and that under tails."""
    first, second = values[::2], values[1::2]
    return np.where(coins[::2], first, second), np.where(coins[::2], second, first)


def filled(values: Floats) -> Floats:
    """A failed run gets the mean of the others, and so says nothing."""
    known = ~np.isnan(values)
    means = np.where(known, values, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, values, means)


def _without_drift(margins: Floats, labels: NDArray[Any]) -> Floats:
    """Margins by run and canary, less what a run adds to all canaries of one label."""
    for label in np.unique(labels):
        if np.sum(peers := labels == label) >= LEAST_PEERS:
            margins[:, peers] -= margins[:, peers].mean(axis=1, keepdims=True)
    return margins


def _usual(margins: Floats) -> tuple[Floats, Floats]:
    """Each canary's mean and spread in the runs before each run, and lastly in all of them.

    Both are drawn towards those of all canaries, as far as chance explains how these differ. Until
    two runs have passed, a run's other canaries stand in for them.
    """
    known = ~np.isnan(margins)
    # Sums of squares would lose a small spread beside a large mean.
    origin = np.nan_to_num(margins[0])
    values = np.where(known, margins - origin, 0)
    count, total, squares = (
        np.pad(each, ((1, 0), (0, 0))).cumsum(axis=0) for each in (known, values, values**2)
    )
    runs, freedom = np.maximum(count, 1), np.maximum(count - 1, 1)
    variance = np.maximum(squares - total**2 / runs, 0) / freedom
    pooled = variance.mean(axis=1, keepdims=True)
    centres = _shrunk(origin + total / runs, pooled / runs, 1.0)
    variance = _shrunk(variance, 2 * pooled**2 / freedom, freedom / (freedom + _PRIOR_RUNS))
    own = np.nan_to_num(np.vstack([margins, margins[-1:]]))
    centres = np.where(count < 2, own.mean(axis=1, keepdims=True), centres)
    variance = np.where(count < 2, own.var(axis=1, keepdims=True), variance)
    return centres, np.sqrt(np.maximum(variance, 1e-200))


def _shrunk(estimates: Floats, noise: Floats, most: Floats | float) -> Floats:
    """Each row towards its mean, after James and Stein. `noise` is an estimate's variance."""
    mean, scatter = estimates.mean(axis=1, keepdims=True), estimates.var(axis=1, keepdims=True)
    real = np.maximum(scatter - noise, 0) / np.maximum(scatter, 1e-300)
    return np.asarray(mean + np.minimum(real, most) * (estimates - mean))
