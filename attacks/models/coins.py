"""Attacks that guess the coins of canaries. Their input has a row of numbers for each run.

They learn from search runs, which come in pairs: the second has every coin turned over.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.models.signals import Floats, Mask, make_finite
from dpaudit.attacks.outputs.events import wilson

# A canary's own variance is drawn towards that of all canaries, as if by this many more runs.
_PRIOR_RUNS = 8
# The mean of fewer canaries would carry their own coins.
_LEAST_PEERS = 20
# Gaps in standard deviations: one that is worth more runs, and one at which no run errs.
_WIDE, _PERFECT = 1.5, 8.0
_MOST_PAIRS = 16
# The shares of the highest and of the lowest scores in which right guesses are counted.
_ENDS = np.array([0.05, 0.1, 0.2, 0.3])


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
    """Ranks many canaries by their margins, each against its own in all the other runs.

    Args:
        searched: The search runs. Each has the margins of the rows of heads, then of any tails.
        labels: Those rows' labels, with a row for heads and any for tails.
    """

    words = "their margins in each run"

    def __init__(self, searched: Floats, coins: Mask, labels: NDArray[Any]) -> None:
        self._searched, self._labels = searched.reshape(-1, labels.size), labels
        if not len(coins):
            searched, coins = np.zeros((4, labels.size)), np.zeros((4, labels.shape[1]), dtype=bool)
        margins = self._margins(searched)
        gap = Gap.between(*by_coin(_standardised(margins), coins))
        # Heads raise a margin, unless the runs plainly deny it.
        self._sign = -1.0 if gap.estimate < 0 < gap.doubted(2) else 1.0
        self._gap = gap._replace(estimate=max(0.0, self._sign * gap.estimate))
        # Standardised on pairs, a margin would carry the coins of the other runs into these counts.
        sides = self._sign * np.array(by_coin(margins, coins)).reshape(2, -1, 1)
        high = np.sum(sides >= np.quantile(sides, 1 - _ENDS), axis=1)
        low = np.sum(sides <= np.quantile(sides, _ENDS), axis=1)
        self._extremes = np.concatenate([high, low[::-1]], axis=1)

    @property
    def unsettled(self) -> bool:
        """Few runs cannot show how sure the guesses are at an end that has had next to no error."""
        right, wrong = self._extremes
        return self._gap.pairs < _MOST_PAIRS / 2 and bool(np.any((right >= 10) & (wrong <= 1)))

    def scores(self, outputs: Floats) -> Floats:
        together = _standardised(self._margins(np.concatenate([self._searched, outputs])))
        return self._sign * together[len(self._searched) :]

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        """In the middle as if scores were normal, and at both ends as they were counted.

        Labels under randomized response leave a wide gap and no sure guess. Near copies leave the
        same gap, and many.
        """
        gap = self._gap.doubted(caution)
        cuts = np.linspace(0, max(gap, 1), 5)
        lower, upper = wilson(self._extremes, self._gap.pairs * self._gap.canaries, caution)
        return np.append(special.ndtr(gap - cuts), lower[0]), np.append(
            special.ndtr(-cuts), upper[1]
        )

    def _margins(self, outputs: Floats) -> Floats:
        sides = outputs.reshape(len(outputs), *self._labels.shape).copy()
        make_finite(sides)
        heads, *tails = map(_without_drift, map(filled, sides.swapaxes(0, 1)), self._labels)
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
        if np.sum(peers := labels == label) >= _LEAST_PEERS:
            margins[:, peers] -= margins[:, peers].mean(axis=1, keepdims=True)
    return margins


def _standardised(margins: Floats) -> Floats:
    """Each canary by its own mean and spread. It sees no coin, so it may pool the judged runs."""
    if len(margins) == 1:
        return margins
    centred = margins - margins.mean(axis=0)
    scatter = np.sum(centred**2, axis=0)
    prior = _PRIOR_RUNS * scatter.mean() / len(margins)
    variance = (scatter + prior) / (len(margins) + _PRIOR_RUNS)
    return np.asarray(centred / np.sqrt(np.maximum(variance, 1e-300)))
