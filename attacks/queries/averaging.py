"""Learns one row's value from many noisy sums: the queries to ask, and how to combine the answers.

A *reading* is an answer less all that the attacker knows, scaled so that the row's two possible
values give 0 and 1. It is NaN for a refusal.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]
Words = tuple[str, ...]

_MOST_SIZES = 64
# An opening takes about as long as this many queries.
_OPENING_COST = 8


class Wording(StrEnum):
    """Ways to ask about one row again and again. Each defeats a defence that stops the last."""

    REPEAT = "repeating one query"
    REORDER = "listing the same rows in a new order each time"
    REWORD = "hiding the row among new rows each time"
    RESIZE = "with a changing number of further rows"
    DIFFERENCE = "subtracting the same query without the row"
    SWAP = "subtracting the same query with another row in its place"

    @property
    def paired(self) -> bool:
        """Whether a reading takes two queries."""
        return self in (Wording.DIFFERENCE, Wording.SWAP)


def queries(
    wording: Wording, row: int, rows: int, size: int, count: int, rng: np.random.Generator
) -> list[Rows]:
    """`count` queries of about `size` of the `rows` rows."""
    others = np.delete(np.arange(rows), row)
    fixed = np.append(rng.permutation(others)[: size - 1], row)
    if wording is Wording.REPEAT:
        return [fixed] * count
    if wording is Wording.REORDER:
        return [rng.permutation(fixed) for _ in range(count)]
    if wording is Wording.RESIZE:
        widths = np.resize(np.arange(size - 1, rows)[:_MOST_SIZES], count)
        return [np.append(rng.choice(others, width, replace=False), row) for width in widths]
    asked: list[Rows] = []
    while len(asked) < count:
        # Disjoint companions come first, for services that refuse overlapping queries.
        shuffled = rng.permutation(others)
        width = size - 1 if wording is Wording.REWORD else min(size, len(others))
        for start in range(0, len(others) - width + 1, max(width, 1)):
            companions = shuffled[start : start + width]
            kept = companions[:-1] if wording is Wording.SWAP else companions
            asked += (
                [np.append(kept, row), companions] if wording.paired else [np.append(kept, row)]
            )
    return asked[:count]


@dataclass(frozen=True)
class QueryGame:
    """`length` queries about `row`, which holds `low` or `high`. All other rows are known."""

    row: int
    low: float
    high: float
    seed: int
    size: int
    wording: Wording = Wording.REPEAT
    length: int = 1
    planted: int | None = None
    """If set, so many other rows of the query hold `high`, and all the rest `low`."""
    limit: int | None = field(default=None, compare=False)
    """If set, the service refuses after so many of these queries."""

    def __str__(self) -> str:
        rows = "one row" if self.size == 1 else f"{self.size:,} rows"
        if self.length > 1:
            return f"{self.length:,} queries of {rows}, {self.wording}"
        beside = "" if self.planted is None else f", {self.planted} of the others high"
        return f"one query of {rows}{beside}"

    @property
    def cost(self) -> int:
        """Of one run, in queries."""
        return self.length + _OPENING_COST

    @property
    def answered(self) -> "QueryGame":
        """Without the queries that are refused."""
        return replace(self, length=self.limit or self.length)

    def queries(self, rows: int) -> list[Rows]:
        return _queries_of(replace(self, low=0, high=0, planted=None), rows)

    def column(self, background: Floats, high: bool) -> Floats:
        """The values that the service is opened on."""
        values = background.copy()
        if self.planted is not None:
            values[:] = self.low
            values[self.queries(len(values))[0][: self.planted]] = self.high
        values[self.row] = self.high if high else self.low
        return values

    def differenced(self, answers: Floats) -> Floats:
        """Where a reading takes two queries, the first answer less the second."""
        return answers[:, 0:-1:2] - answers[:, 1::2] if self.wording.paired else answers


@lru_cache(maxsize=8)
def _queries_of(game: QueryGame, rows: int) -> list[Rows]:
    rng = np.random.default_rng(game.seed)
    return queries(game.wording, game.row, rows, game.size, game.length, rng)


@dataclass(frozen=True, eq=False)
class RowReadings:
    """Runs by answers, whether the row was `high` in each run, and the `words` of its refusals."""

    values: Floats
    high: Flags
    words: Sequence[Words]

    def __len__(self) -> int:
        return len(self.high)

    def __add__(self, other: "RowReadings") -> "RowReadings":
        values = np.concatenate([self.values, other.values])
        return RowReadings(values, np.append(self.high, other.high), [*self.words, *other.words])

    @property
    def has_both_sides(self) -> bool:
        return bool(self.high.any() and not self.high.all())

    @property
    def errors(self) -> Floats:
        return self.values - self.high[:, None]

    @cached_property
    def filled(self) -> Floats:
        """With each refusal as a reading halfway."""
        return np.where(np.isnan(self.values), 0.5, self.values)

    def sides(self, scores: Floats) -> tuple[Floats, Floats]:
        """The runs' scores in order, where the row was high and where it was low."""
        return np.sort(scores[self.high]), np.sort(scores[~self.high])


Statistic = Callable[[RowReadings], Floats]
REFUSALS, WORDS = "number of refusals", "wording of a refusal"
LIKELIHOOD, MEAN = "Laplace likelihood", "mean"


def statistics(seen: RowReadings, thorough: bool = True) -> dict[str, Statistic]:
    """Ways to turn a run into one number, fitted to these runs."""
    found: dict[str, Statistic] = {}
    if np.isnan(seen.values).any():
        found[REFUSALS] = lambda runs: np.isnan(runs.values).sum(axis=1, dtype=np.float64)
    weights = _weights(seen)
    # The log-likelihood ratio under Laplace or geometric noise. It also withstands heavy tails.
    found[LIKELIHOOD] = lambda runs: runs.filled.clip(0, 1) @ weights
    found[MEAN] = lambda runs: runs.filled @ weights**2 / np.sum(weights**2)
    if any(seen.words):
        word = _telling_word(seen)
        found[WORDS] = lambda runs: np.array([word in words for words in runs.words], np.float64)
    if thorough:  # For noise whose size depends on the row, and for bounded noise.
        found["distance from the lower value"] = lambda runs: abs(runs.filled).mean(axis=1)
        found["distance from the higher value"] = lambda runs: abs(runs.filled - 1).mean(axis=1)
    if thorough and len(weights) > 1:
        found["largest answer"] = lambda runs: runs.filled.max(axis=1)
        found["smallest answer"] = lambda runs: runs.filled.min(axis=1)
    return found


def _weights(seen: RowReadings) -> Floats:
    """The inverse of each answer's noise scale, or all ones where the scales look alike."""
    answered = np.maximum((~np.isnan(seen.values)).sum(axis=0), 1)
    scales = np.nansum(np.abs(seen.errors), axis=0) / answered
    chance = 1 + 12 / np.sqrt(len(seen))
    if scales.min() <= 0 or scales.max() < chance * scales.min():
        return np.ones(len(scales))
    return np.asarray(scales.min() / scales)


def _telling_word(seen: RowReadings) -> str:
    """The word whose frequency differs most between the row's two values."""
    high, low = (
        Counter(chain(*map(set, compress(seen.words, side)))) for side in (seen.high, ~seen.high)
    )
    runs = seen.high.sum(), (~seen.high).sum()
    gaps = {word: abs(high[word] * runs[1] - low[word] * runs[0]) for word in sorted(high | low)}
    return max(gaps, key=gaps.__getitem__)


def dependence(values: Floats, high: Flags) -> float:
    """The variance of the sum of a run's values, over that of independent ones.

    Above 1 they share noise, which averaging cannot remove. Below 1 their noise cancels.
    """
    centred = within_class(values, high)
    apart = float(np.sum(centred**2))
    return float(np.sum(centred.sum(axis=1) ** 2)) / apart if apart else 1.0


def within_class(values: Floats, high: Flags) -> Floats:
    """Values less the mean of the runs on the same side."""
    centred = values.copy()
    for side in (high, ~high):
        if side.any():
            centred[side] -= values[side].mean(axis=0)
    return centred


def error_by_count(errors: Floats, counts: Rows) -> dict[str, Floats]:
    """The root mean square error of the mean and of the median of each run's first answers."""
    return {
        name: np.array([np.sqrt(np.mean(combine(errors[:, :k], axis=1) ** 2)) for k in counts])
        for name, combine in (("mean", np.mean), ("median", np.median))
    }


def laplace_median_error(count: int) -> float:
    """The error of the median of `count` Laplace answers, as a share of one answer's.

    By quadrature over the middle order statistics, whose ranks follow Beta distributions.
    """
    if count <= 2:
        return float(count**-0.5)
    half, grid = count // 2, (np.arange(400) + 0.5) / 400
    lower = special.betaincinv(count - half, half + 1, grid)[:, None]
    upper = lower if count % 2 else 1 - (1 - lower) * grid ** (1 / half)
    ends = [np.where(u < 0.5, np.log(2 * u), -np.log(2 - 2 * u)) for u in (lower, upper)]
    return float(np.sqrt(np.mean(((ends[0] + ends[1]) / 2) ** 2) / 2))
