"""Fits outputs that jump between a few values as one draw rises: keys, choices and coins."""

from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.trace.distributions import FAR, Distribution, chance_between
from dpaudit.audit.trace.laws import Stepped
from dpaudit.audit.trace.outputs import apart
from dpaudit.theory.checks import Floats


class Interval(NamedTuple):
    """Levels at which the outputs were seen to be `row`."""

    low: float
    high: float
    row: Floats
    least: float
    most: float
    """Bounds on its chance, since its ends lie somewhere between two runs."""


def intervals(levels: Floats, rows: Floats, edges: Floats | None = None) -> list[Interval]:
    """With `edges` between a draw's outcomes, each of which was tried, the chances are exact."""
    order = np.argsort(levels, kind="stable")
    levels, rows = levels[order], rows[order].reshape(len(order), -1)
    jumps = np.flatnonzero(apart(rows[1:], rows[:-1]).any(axis=1))
    before, after = levels[jumps], levels[jumps + 1]
    lows, highs = np.append(levels[0], after), np.append(before, levels[-1])
    if edges is not None:
        before = after = np.append(edges, np.inf)[np.searchsorted(edges, before)]
    least = chance_between(np.append(-np.inf, after), np.append(before, np.inf))
    most = chance_between(np.append(-np.inf, before), np.append(after, np.inf))
    return list(map(Interval, lows, highs, rows[np.append(0, jumps + 1)], least, most))


def next_level(found: list[Interval], precision: float) -> float | None:
    """The middle of the widest gap, if one is wider than `precision`."""
    gaps = [(b.low - a.high, a.high) for a, b in pairwise(found)]
    width, start = max(gaps, default=(0.0, 0.0))
    return start + width / 2 if width > precision else None


def is_function(found: list[Interval], edges: Floats | None) -> bool:
    """Whether no level, and no outcome, gave two different rows."""
    before: Any = np.array([one.high for one in found[:-1]])
    after: Any = np.array([one.low for one in found[1:]])
    if edges is not None:
        before, after = np.searchsorted(edges, before), np.searchsorted(edges, after)
    return bool(np.all(before < after))


def comes_back(found: list[Interval]) -> bool:
    """Whether a row returns after another. So narrow a band could go unseen on the other table."""
    return any(not apart(one.row, other.row).any() for one, other in combinations(found, 2))


def outcome_levels(distribution: Distribution) -> Floats:
    """A level for each outcome that can be reached."""
    ends = np.unique(np.clip([-FAR, *distribution.edges(), FAR], -FAR, FAR))
    return np.asarray((ends[1:] + ends[:-1]) / 2)


def stepped(found: list[Interval], draw: int) -> Stepped:
    values = np.array([one.row[0] for one in found])
    least, most = np.array([(one.least, one.most) for one in found]).T
    return Stepped(values, least, most, (draw,))
