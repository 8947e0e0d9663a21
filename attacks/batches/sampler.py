"""Tests of whether batches are Poisson samples, and a lower bound on the rate at which they are.

Under Poisson sampling every record enters every batch by a coin of its own. The tests allow the
coins' chances to differ between records, and leave it to the rate to report the likeliest ones.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray
from scipy import special

Rows = NDArray[np.int64]

_TILTS = np.geomspace(0.02, 8, 12)
_TOP_SHARES = (0.5, 0.1, 0.01)
_BOUNDS = len(_TOP_SHARES) + 2


class Flaw(StrEnum):
    """How batches differ from Poisson samples."""

    DUPLICATES = "duplicates"
    REPLAYED = "replayed"
    SHUFFLED = "shuffled"
    FIXED_SIZE = "fixed size"


@dataclass(frozen=True)
class Departure:
    """One test's result, with the count that it saw and the one that Poisson samples give."""

    flaw: Flaw
    p_value: float
    seen: int
    expected: float


@dataclass(frozen=True)
class Rate:
    """The chance per step that a record is drawn, for the records likeliest to be."""

    estimate: float
    lower: float
    records: int
    """How many records that is."""


def departures(batches: Sequence[Rows], records: int) -> list[Departure]:
    """Each p-value already allows for all the tests. The most specific flaw comes first."""
    filled = [batch for batch in batches if len(batch)]
    if not filled:
        return []
    drawn = len(np.unique(np.concatenate(filled)))
    found = [
        _duplicates(filled),
        _replayed(filled, drawn),
        _shuffled(filled, records),
        _fixed_size(batches, drawn),
    ]
    return [
        Departure(one.flaw, min(1.0, one.p_value * len(found)), one.seen, one.expected)
        for one in found
    ]


def _duplicates(batches: Sequence[Rows]) -> Departure:
    seen = sum(len(np.unique(batch)) < len(batch) for batch in batches)
    return Departure(Flaw.DUPLICATES, float(seen == 0), seen, 0)


def _replayed(batches: Sequence[Rows], records: int) -> Departure:
    """Two samples of n records are the same with chance 1/C(records, n)."""
    counts = Counter(np.unique(batch).tobytes() for batch in batches)
    sizes = {len(key) // 8 for key, count in counts.items() if count > 1}
    # Half the records stand in for all, in case some are likelier than others.
    ways = [_log_choose(records // 2, size) for size in sizes if 4 * size <= records]
    log_p = 2 * math.log(len(batches)) - max(ways, default=-math.inf)
    return Departure(Flaw.REPLAYED, math.exp(min(log_p, 0)), len(batches) - len(counts), 0)


def _shuffled(batches: Sequence[Rows], records: int) -> Departure:
    """Poisson samples draw again some of the records drawn lately; an epoch of shuffling never."""
    lately = np.zeros(records, dtype=bool)
    marked, draws, seen, expected = 0, 0, 0, 0.0
    for batch in map(np.unique, batches):
        if draws >= records / 2:
            lately[:], marked, draws = False, 0, 0
        again = int(lately[batch].sum())
        seen, expected = seen + again, expected + len(batch) * marked / records
        lately[batch] = True
        marked, draws = marked + len(batch) - again, draws + len(batch)
    # exp(−t·seen − (e^−t − 1)·expected) is a supermartingale, for each tilt t.
    log_p = float(np.min(_TILTS * seen + np.expm1(-_TILTS) * expected)) + math.log(len(_TILTS))
    clear = seen < 0.8 * expected
    return Departure(Flaw.SHUFFLED, math.exp(min(log_p, 0)) if clear else 1.0, seen, expected)


def _fixed_size(batches: Sequence[Rows], records: int) -> Departure:
    """Too many batches of the commonest size. Empty ones are left out, as some loops drop them."""
    sizes = np.array([len(batch) for batch in batches if len(batch)])
    size, seen = Counter(sizes.tolist()).most_common(1)[0]
    if size >= records:
        return Departure(Flaw.FIXED_SIZE, 1.0, seen, seen)
    # No rate makes this size likelier than the one that gives it on average.
    rate = size / records
    log_chance = _log_choose(records, size) + size * math.log(rate)
    chance = math.exp(log_chance + (records - size) * math.log1p(-rate))
    chance = 1.0 if size == 1 else min(1.0, 1.2 * chance / (1 - (1 - rate) ** records))
    p_value = min(1.0, float(special.bdtrc(seen - 1, len(sizes), chance)) * 2 / chance)
    return Departure(Flaw.FIXED_SIZE, p_value, seen, chance * len(sizes))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def sample_rate(batches: Sequence[Rows], records: int, level: float) -> Rate:
    """`inclusion_rate`, lowered where the sampler may have dropped its empty batches unseen."""
    rate = inclusion_rate(batches, records, level)
    if not all(map(len, batches)):
        return rate
    overall = _rate(sum(map(len, batches)), records, len(batches), level / _BOUNDS)
    return replace(rate, lower=rate.lower * _share_not_empty(overall.lower * records))


def inclusion_rate(batches: Sequence[Rows], records: int, level: float) -> Rate:
    """The highest rate that some set of records is shown to reach, wrong with chance `level`.

    The even steps choose the likeliest records, and the odd ones measure them.
    """
    level /= _BOUNDS
    steps = len(batches)
    even, odd = (_draw_counts(batches[start::2], records) for start in (0, 1))
    counts = even + odd
    rates = [_rate(int(counts.sum()), records, steps, level)]
    rates.append(_rate(int(counts.max()), 1, steps, level / records))
    ranked = np.argsort(-even, kind="stable")
    for share in _TOP_SHARES if steps > 1 else ():
        top = ranked[: max(1, round(share * records))]
        rates.append(_rate(int(odd[top].sum()), len(top), steps // 2, level))
    return max(rates, key=lambda rate: rate.lower / (1 if rate is rates[0] else 1.02))


def usual_rate(batches: Sequence[Rows], records: int) -> float:
    """An estimate for the less likely half of the records, which the even steps choose."""
    even, odd = (_draw_counts(batches[start::2], records) for start in (0, 1))
    rest = np.argsort(even, kind="stable")[: max(1, records // 2)]
    return float(odd[rest].mean()) / max(len(batches) // 2, 1)


def _draw_counts(batches: Sequence[Rows], records: int) -> Rows:
    """How often each record was drawn."""
    drawn = np.concatenate([np.zeros(0, dtype=np.int64), *batches])
    return np.bincount(drawn, minlength=records)


def _rate(draws: int, records: int, steps: int, level: float) -> Rate:
    """Chernoff's bound, which holds for any sum of independent coins."""
    estimate = min(1.0, draws / (records * steps))
    if draws == 0:
        return Rate(0.0, 0.0, records)

    def excess(rate: float) -> float:
        divergence = special.rel_entr(estimate, rate) + special.rel_entr(1 - estimate, 1 - rate)
        return float(records * steps * divergence + math.log(level))

    least = estimate * 1e-12
    from scipy.optimize import brentq  # It takes as long to import as a small audit to run.

    lower = brentq(excess, least, estimate) if excess(least) > 0 else 0.0
    return Rate(estimate, float(lower), records)


def _share_not_empty(mean_size: float) -> float:
    """The share of Poisson batches that are not empty, if those have this mean size."""
    if mean_size <= 1:
        return 0.0
    if mean_size > 30:
        return 1.0
    true_mean = mean_size + float(special.lambertw(-mean_size * math.exp(-mean_size)).real)
    return true_mean / mean_size
