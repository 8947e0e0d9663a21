"""A first look at a pair of tables, in one to four runs, which says how much it seems to leak."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.trace.alignment import Alignment, Charge, rough_epsilon
from dpaudit.audit.trace.distributions import FAR, Distribution
from dpaudit.audit.trace.outputs import OutputPart, apart
from dpaudit.audit.trace.runs import TracedRun, TracedTarget, check_independent
from dpaudit.audit.trace.tape import CallSite, Levels

_KEPT_RUNS, _MANY_OUTPUTS = 24, 100


def _middle(site: CallSite, distribution: Distribution) -> float:
    return -FAR if distribution.is_coin else 0.7


def _one_tail(site: CallSite, distribution: Distribution) -> float:
    """Call sites alternate, so that a difference of two draws does not cancel."""
    return FAR if distribution.is_coin or site.number % 2 == 0 else -FAR


def _other_tail(site: CallSite, distribution: Distribution) -> float:
    return -_one_tail(site, distribution)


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


class PairScreen:
    """All pairs meet the same draws, so their losses can be compared."""

    def __init__(self, target: TracedTarget, *, pure: bool) -> None:
        self._target, self._pure, self._seed = target, pure, target.random_levels().seed
        self._kept: OrderedDict[Hashable, TracedRun] = OrderedDict()

    def lead(self, pair: TablePair, *, thorough: bool) -> tuple[PairLead | None, Alignment]:
        """None where floats overflowed. A `thorough` look also replays with the draws far out."""
        tables = pair.tables()
        usual = self._aligned(pair, tables, None)
        check_independent(usual.second)
        lead = PairLead(pair, Difference.CHARGES, 0.0, usual.charges if usual.holds else Counter())
        alignments = [usual]
        has_coins = any(draw.distribution.is_coin for draw in usual.second.tape.draws)
        lead.is_sampled = has_coins and len(usual.second.row) > _MANY_OUTPUTS + pair.rows
        if usual.is_bound and (thorough or has_coins):
            alignments += [self._aligned(pair, tables, fill) for fill in (_one_tail, _other_tail)]
        if usual.first.spoilt or usual.second.spoilt:
            return None, usual
        sound = [one for one in alignments if not (one.first.spoilt or one.second.spoilt)]
        if usual.is_bound and all(one.is_bound for one in sound):
            losses = [rough_epsilon(one.charges, pure=self._pure) for one in sound]
            lead.loss, lead.charges = max(losses), sound[int(np.argmax(losses))].charges
            moved = ((at, draw.move) for at, draw in enumerate(usual.second.tape.draws))
            lead.effect = hash(
                tuple((at, (m != 0).tobytes()) for at, m in moved if m is not None and m.any())
            )
        else:
            lead.has_coins = has_coins
            same_draws = not usual.second.tape.diverged and len(usual.first.tape.draws) == len(
                usual.second.tape.draws
            )
            self._compare(lead, tables, usual, brief=same_draws and not (thorough or has_coins))
        return lead, usual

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
        second = self._target.run(tables[1], Levels(self._seed, fill=fill), first, follow=True)
        return Alignment.of(self._target, first, second)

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
            lead.loss = max(lead.loss, rough_epsilon(lead.charges, pure=self._pure))
