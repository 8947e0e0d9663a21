"""The first look at every candidate pair, which decides who gets more runs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpaudit.attacks.outputs.distinguisher import contrast
from dpaudit.attacks.outputs.features import Sample
from dpaudit.audit.engine.contender import Contender
from dpaudit.audit.engine.drawing import Lens, Pair
from dpaudit.audit.engine.session import Budget, Session

GROSS = 3.0
"""A strength that hardly any noise at all could explain."""
LONG_TABLE = 2000
_FEWEST_RUNS = 4
_RUNS_WORTH_A_RESERVE = 2000
_MOST_CONTENDERS = 32
# Where the ranks are mostly chance, the extremes on the full and on the empty table all go on.
_CORE_BY_CHANCE = 5
_CHAIN_RUNS = 12
# Rounding moves the output on both sides of a limit, by amounts that seldom differ this much.
_JUMP = 50


@dataclass(frozen=True)
class Chain:
    """Tables that each differ from the next by one step. `link(k)` pairs table k with k + 1."""

    link: Callable[[int], Pair]
    links: int


@dataclass(frozen=True)
class Limit:
    """A pair with a number so large that it counts only if an integer type ends there.

    Otherwise it would find leaks through rounding. A cast shows as a jump `across` the limit, after
    next to no change `below` it.
    """

    pair: Pair
    below: Pair
    across: Pair


@dataclass(frozen=True)
class Candidates:
    """The pairs to search, in order of promise. A small budget leaves out the last ones."""

    core: Sequence[Pair]
    """These get more runs even if the first few show nothing, as with a rare leak."""
    others: Sequence[Pair] = ()
    reserve: Sequence[Pair] = ()
    """Far-out pairs, which might exhaust memory or never return."""
    gauges: Sequence[Pair] = ()
    """If the work or the output swells on one of these, the reserve and the limits stay untried."""
    limits: Sequence[Limit] = ()
    chains: Sequence[Chain] = ()
    """Searched for a step at which the output changes its nature."""
    lone: Sequence[tuple[Pair, Pair]] = ()
    """A pair whose record has a key of its own, and one that shows that key in a crowd."""
    simpler: Callable[[Pair], Iterable[Pair]] = lambda pair: ()
    """Smaller forms of a pair, smallest first."""
    may_overflow: bool = False
    """Whether a pair on which the target's arithmetic overflows is a fair attack."""


def screen(session: Session, candidates: Candidates, lens: Lens, budget: Budget) -> list[Contender]:
    """The pairs that deserve more runs, most promising first."""
    total = session.left(budget)
    pairs = [*candidates.core, *candidates.others]
    if len(pairs) == 1 and total >= 100 * _FEWEST_RUNS:
        return _screened(session, pairs, _FEWEST_RUNS, lens)
    if len(pairs) == 1:
        size = session.pilot.size
        return [Contender(pairs[0], lens, size, features=math.ceil(size))]
    repeatable = session.pilot.repeatable and lens is Lens.VALUES
    allowed = total * (0.08 if repeatable and total > 20_000 else 0.15)
    pairs = pairs[: max(2 if total >= 60 else 1, int(allowed / 2 / _FEWEST_RUNS))]
    most = 512 if session.batched else 32 if repeatable else 256
    count = len(pairs) + len(candidates.reserve)
    runs = min(int(np.clip(allowed / 2 / count, _FEWEST_RUNS, most)), max(1, total // 8))
    field = _screened(session, pairs, runs, lens)
    swollen = max(c.size for c in field) > 20 * session.pilot.size + 200
    # Where noise does not cancel, a few runs rank mostly by chance, and more pairs bury the best.
    has_room = repeatable or len(pairs) == len(candidates.core) + len(candidates.others)
    if not swollen and has_room and total >= _RUNS_WORTH_A_RESERVE:
        chains = session.part(0.05, budget)
        later = list(filter(None, (_break_in(session, c, chains) for c in candidates.chains)))
        if session.work_grows(candidates.gauges):
            session.untested.add(
                "Very large numbers, since the target's work grows with the value in a record."
            )
        else:
            later[:0] = candidates.reserve[: int(allowed / 4 / runs)]
            later += [limit.pair for limit in candidates.limits if _jumps(session, limit, runs)]
        field += _screened(session, later, runs, lens)
    if not candidates.may_overflow:
        field = [contender for contender in field if not contender.overflowed] or field
    # A long table slows every later round, so it stays only if it shows what no short one does.
    short = max((c.strength for c in field if c.rows <= LONG_TABLE), default=-1.0)
    field = [c for c in field if c.rows <= LONG_TABLE or c.strength > min(1.05 * short, GROSS)]
    places = int(np.clip(math.sqrt(total) / 14, 2, _MOST_CONTENDERS))
    core = min(len(candidates.core), places // 3)
    if not has_room and lens is Lens.VALUES and total >= _RUNS_WORTH_A_RESERVE:
        core = min(len(candidates.core), max(core, _CORE_BY_CHANCE))
    return _chosen(field, core, max(places, core + 1))


def _screened(session: Session, pairs: Sequence[Pair], runs: int, lens: Lens) -> list[Contender]:
    results = session.compare("screening", pairs, runs, lens)
    return [Contender.screened(p, lens, drawn) for p, drawn in zip(pairs, results, strict=True)]


def _jumps(session: Session, limit: Limit, runs: int) -> bool:
    below, across = _screened(session, [limit.below, limit.across], runs, Lens.VALUES)
    return across.failed_at_first or across.strength > max(1, _JUMP * below.strength)


def _chosen(field: list[Contender], core: int, places: int) -> list[Contender]:
    """The strongest, and the core. Pairs with one and the same effect would crowd others out."""
    seen: set[str] = set()
    repeated = set()
    for contender in field:
        signature = "failure" if contender.failed_at_first else f"{contender.strength:.6g}"
        if signature in seen:
            repeated.add(contender)
        seen.add(signature)
    ranked = sorted(field, key=lambda c: (c in repeated, -min(c.strength, 10 * GROSS)))
    # Gross leaks are all found at once, so they leave room for faults of other kinds.
    gross = [contender for contender in ranked if contender.strength > GROSS]
    surplus = gross[max(2, places // 2) :]
    ranked = [contender for contender in ranked if contender not in surplus] + surplus
    chosen = set(list(dict.fromkeys([*field[:core], *ranked]))[:places])
    chosen.update([contender for contender in field if contender.failed_at_first][:1])
    return [contender for contender in field if contender in chosen]


def _break_in(session: Session, chain: Chain, budget: Budget) -> Pair | None:
    """Narrow down, by quarters, on the step that is least like the others."""
    seen: dict[int, Sample] = {}
    low, high = 0, chain.links
    while high - low > 1:
        points = sorted({low + (high - low) * quarter // 4 for quarter in range(5)})
        new = [point for point in points if point not in seen]
        if session.left(budget) < 2 * _CHAIN_RUNS * len(new):
            return None
        links = [chain.link(min(point, chain.links - 1)) for point in new]
        results = session.compare("screening", links, _CHAIN_RUNS, Lens.VALUES)
        for point, drawn in zip(new, results, strict=True):
            assert drawn.sides is not None
            seen[point] = drawn.sides[point == chain.links]
        odd = _oddest([seen[point] for point in points], np.diff(points))
        low, high = points[odd : odd + 2]
    return chain.link(low)


def _oddest(samples: list[Sample], lengths: np.ndarray) -> int:
    found = [contrast(step) for step in pairwise(samples)]
    nature = [
        np.abs(step.spread).max(initial=0) + 2 * np.abs(step.presence).max(initial=0)
        for step in found
    ]
    # A total drifts at each step. Only a jump in that drift is of interest.
    drift = np.array([step.shift.sum() for step in found])
    usual = np.median(drift / lengths) * lengths
    jump = np.abs(drift - usual) / (2 + np.abs(usual))
    # No jump outweighs an output that comes or goes at every run, which counts 2π.
    return int(np.argmax(nature + jump / (1 + jump / (2 * np.pi))))
