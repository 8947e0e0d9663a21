"""A first look at a pair of tables, in one to four runs, which says how much it seems to leak."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.trace.alignment import Alignment, Charge, is_shiftable, rough_epsilon
from dpaudit.audit.trace.distributions import FAR, Distribution, two_sided
from dpaudit.audit.trace.outputs import OutputPart, apart
from dpaudit.audit.trace.runs import TracedRun, TracedTarget
from dpaudit.audit.trace.tape import CallSite, Levels

_KEPT_RUNS, _MANY_OUTPUTS = 24, 100
# In scales of the noise. Each is tried only if the one before has not swollen the target's work.
_FAR_REACHES, _SWOLLEN = (500, 4000, 32_000, 250_000), 4


def _middle(site: CallSite, distribution: Distribution) -> float:
    return -FAR if distribution.is_coin else 0.7


def _one_tail(site: CallSite, distribution: Distribution) -> float:
    """Call sites alternate, so that a difference of two draws does not cancel."""
    return FAR if distribution.is_coin or site.number % 2 == 0 else -FAR


def _other_tail(site: CallSite, distribution: Distribution) -> float:
    return -_one_tail(site, distribution)


def _far(reach: float, site: CallSite, distribution: Distribution) -> float:
    if two_sided(distribution) and (site.number % 2 == 0) == (reach > 0):
        return abs(reach)  # The other half of the noise stays in the middle.
    if not is_shiftable(distribution):
        return _middle(site, distribution)
    return reach * abs(reach) / 2 if distribution.name.endswith("Gaussian") else reach


def _work(run: TracedRun) -> int:
    drawn = sum(len(draw.result) for draw in run.tape.draws)
    return _MANY_OUTPUTS + drawn + int(np.isfinite(run.row).sum())


@dataclass(frozen=True, eq=False)
class TablePair:
    """Two neighbours, as the caller describes them."""

    tables: Callable[[], tuple[Any, Any]]
    base: Hashable
    """Equal for pairs with the same first table, whose runs they then share."""
    rows: int
    game: Any = None
    """The caller's own account of the pair, for a witness."""
    made_up: bool = False
    """Whether neither table has one of the user's rows."""
    public_move: bool = False
    """Whether the records that differ hold no number of the user's."""
    own_rows: int = 1
    """Those of the person who differs."""
    steps: int = 1
    """It is 2 for a record that is replaced, under a claim about adding or removing one."""


class Difference(IntEnum):
    """What tells the tables apart, in the order in which it is looked into."""

    FIXED = 0
    """An output that noise seems not to reach, or a label."""
    KEYS = 1
    MOVES = 2
    CHARGES = 3
    """Only values under the noise, which were seen to move."""
    FAILURE = 4


@dataclass(eq=False)
class PairLead:
    """A screened pair."""

    pair: TablePair
    difference: Difference
    loss: float
    """Comparable among leads with the same sort of difference."""
    charges: Counter[Charge] = field(default_factory=Counter)
    """Where the replay gave the same outputs."""
    effect: Hashable = None
    """Equal for pairs that move the same values."""
    raised_at: Location | None = None
    is_sampled: bool = False
    """Whether its outputs are many, and drawn with coins from what the noise left."""
    has_coins: bool = False
    """Whether coins kept the replay from bounding its loss."""
    sites: frozenset[CallSite] = frozenset()
    """Those that drew."""

    @property
    def charged(self) -> frozenset[CallSite]:
        return frozenset(charge.site for charge in self.charges)

    @property
    def is_sized(self) -> bool:
        """Whether its loss says how far values moved."""
        return self.difference in (Difference.CHARGES, Difference.MOVES)


class PairScreen:
    """All pairs meet the same draws, so their losses can be compared."""

    def __init__(self, target: TracedTarget, *, pure: bool, sampled: bool) -> None:
        self.sampled = sampled
        self._target, self._pure, self._seed = target, pure, target.random_levels().seed
        self._kept: OrderedDict[Hashable, TracedRun] = OrderedDict()

    def lead(self, pair: TablePair, *, thorough: bool) -> tuple[PairLead | None, Alignment]:
        """None where floats overflowed. A `thorough` look also replays with the draws far out."""
        tables = pair.tables()
        usual = self._aligned(pair, tables, None)
        self._target.check_independent(usual.second)
        lead = PairLead(pair, Difference.CHARGES, 0.0, usual.charges if usual.holds else Counter())
        alignments = [usual]
        has_coins = any(draw.distribution.is_coin for draw in usual.second.tape.draws)
        many = len(usual.second.row) > _MANY_OUTPUTS + pair.rows
        lead.is_sampled = self.sampled or (has_coins and many)
        thorough |= has_coins and not self._target.is_slow
        if usual.is_bound and thorough:
            alignments += [self._aligned(pair, tables, fill) for fill in (_one_tail, _other_tail)]
        if usual.first.spoilt or usual.second.spoilt:
            return None, usual
        sound = [one for one in alignments if not (one.first.spoilt or one.second.spoilt)]
        runs = [run for one in sound for run in (one.first, one.second)]
        lead.sites = frozenset(site for run in runs for site in run.tape.by_site)
        if usual.is_bound and all(one.is_bound for one in sound):
            losses = [rough_epsilon(one.charges, pure=self._pure) for one in sound]
            lead.loss, lead.charges = max(losses), sound[int(np.argmax(losses))].charges
            moved = ((at, draw.move) for at, draw in enumerate(usual.second.tape.draws))
            lead.effect = hash(
                tuple((at, (m != 0).tobytes()) for at, m in moved if m is not None and m.any())
            )
        else:
            lead.has_coins = has_coins
            if self.sampled:  # Any change of the draws changes all rows, so a look tells nothing.
                lead.difference, lead.loss = Difference.MOVES, self.replayed_loss(lead)
            else:
                self._compare(lead, tables, usual, brief=usual.has_same_draws and not thorough)
        return lead, usual

    def replayed_loss(self, lead: PairLead) -> float:
        """Of its charges alone."""
        return rough_epsilon(lead.charges, pure=self._pure)

    def far_out(self, pair: TablePair) -> Iterator[Alignment]:
        """Replays with the noisy values ever farther out, as a much larger table would put them."""
        target, tables = self._target, pair.tables()
        usual = self._first(pair, tables[0], None)
        if not any(is_shiftable(draw.distribution) for draw in usual.tape.draws):
            return
        both = [[sign * reach for reach in _FAR_REACHES] for sign in (1, -1)]
        sides = [[_FAR_REACHES[1]]] if target.is_slow else both
        for reaches in sides:
            for reach in reaches:
                far = Alignment.replayed(
                    target, tables, Levels(self._seed, fill=partial(_far, reach))
                )
                if not (far.first.spoilt or far.second.spoilt):
                    yield far
                if _work(far.first) > _SWOLLEN * _work(usual):
                    break

    def nature(self, table: Any) -> Hashable:
        """Which outputs are there and noisy. A cut at a true count changes that."""
        runs = [self._target.run(table, Levels(self._seed, fill=f)) for f in (_middle, _one_tail)]
        rows = self._target.rows(*runs)
        return runs[0].failed, len(runs[0].tape.draws), tuple(np.flatnonzero(apart(*rows)).tolist())

    def _first(self, pair: TablePair, table: Any, fill: Any) -> TracedRun:
        if (key := (pair.base, fill)) not in self._kept:
            self._kept[key] = self._target.run(table, Levels(self._seed, fill=fill), follow=True)
            if len(self._kept) > _KEPT_RUNS:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        return self._kept[key]

    def _aligned(self, pair: TablePair, tables: tuple[Any, Any], fill: Any) -> Alignment:
        first = self._first(pair, tables[0], fill)
        return Alignment.replayed(self._target, tables, Levels(self._seed, fill=fill), first)

    def _compare(
        self, lead: PairLead, tables: tuple[Any, Any], usual: Alignment, *, brief: bool
    ) -> None:
        """By the outputs alone. With all draws at one level, it matters not which is whose."""
        target, fills = self._target, (_middle, _one_tail, _other_tail)
        runs = [self._first(lead.pair, tables[0], fill) for fill in fills]
        runs += [
            target.run(tables[1], Levels(self._seed, fill=f)) for f in fills[: 1 if brief else 3]
        ]
        runs += runs[1:3] * brief
        first, second, (random,) = np.split(target.rows(*runs, usual.first), [3, 6])
        differs, parts = apart(first, second), target.columns.parts
        lacking = np.isnan(first) != np.isnan(second)
        with np.errstate(all="ignore"):
            reach = (
                np.fmax(*(np.fmax.reduce(r) - np.fmin.reduce(r) for r in (first, second))) / 2 / FAR
            )
            reach = np.where(reach > 0, reach, np.abs(random - first[0]))
            moves = np.fmax.reduce(np.where(differs, np.abs(first - second), 0.0)) / reach
        moved = differs.any(axis=0)
        lead.effect = hash(np.flatnonzero(moved).tobytes())
        fixed = moved & ((parts != OutputPart.NUMBER) | ~np.isfinite(moves))
        # Whole noise does not hide a fraction.
        fixed |= moved & ((first % 1 == 0).all(axis=0) != (second % 1 == 0).all(axis=0))
        lead.raised_at = next((run.raised_at for run in runs if run.raised_at), None)
        if any(run.spoilt for run in runs[::3]):
            lead.difference, lead.loss = Difference.MOVES, 0.0
        elif moved[parts == OutputPart.ERROR].any():
            lead.difference, lead.loss = (
                Difference.FAILURE,
                float(differs[:, parts == OutputPart.ERROR].sum()),
            )
        elif (
            lacking[:, parts != OutputPart.GAP].any()
            and not lacking[:, parts == OutputPart.GAP].any()
        ):
            lead.difference, lead.loss = Difference.KEYS, float(lacking.sum())
            # Of two new keys, that with the larger count shows more often.
            values = np.abs(np.fmax(first, second))[lacking & (parts == OutputPart.NUMBER)]
            lead.loss += np.log1p(values.max(initial=0.0)) / 100
        elif fixed.any():
            lead.difference, lead.loss = Difference.FIXED, float(differs[:, fixed].sum())
        else:
            lead.difference = Difference.MOVES
            lead.loss = float(np.linalg.norm(moves[moved], 1 if self._pure else 2))
            lead.loss = max(lead.loss, self.replayed_loss(lead))
