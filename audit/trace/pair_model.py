"""The laws of a pair's outputs on both tables: lines and steps, then sums, then branches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.alignment import is_seed
from dpaudit.audit.trace.distributions import FAR
from dpaudit.audit.trace.fitting import Presence, Readout, TableFit, differing, settle, unlike_ends
from dpaudit.audit.trace.laws import Affine, Law
from dpaudit.audit.trace.outputs import OutputPart, apart
from dpaudit.audit.trace.runs import TracedTarget
from dpaudit.audit.trace.samples import TableRuns, padded
from dpaudit.audit.trace.steps import Interval, intervals, is_function, next_level, outcome_levels
from dpaudit.audit.trace.sums import SPARE_RUNS, Sums, combinations
from dpaudit.theory.checks import Floats

# Uneven and irrational, so that outputs lie on a line or on a grid only if the target puts them so.
_FEW_RUNGS = (-FAR, *np.sqrt([5.3, 0.17, 9.9]) * [-1, 1, 1], FAR)
_RUNGS = tuple(sorted([*_FEW_RUNGS, *-np.sqrt([470, 35, 0.47]), *np.sqrt([1.9, 69, 570])]))
_RUNS_FOR_ALL_RUNGS, _RUNS_FOR_A_BRANCH = 90, 70
# A coin's bias may hang on the data and show at no rung, so with coins all outputs are fitted.
_MOST_BESIDE_COINS = 2000
_MOST_SUMS, _DEEPEST, _MOST_BRANCHES, _MOST_SWITCHES = 400, 2, 4, 4
# Of the level at which a new key shows. It gives δ to 1%.
_KEY_PRECISION = 0.01


@dataclass
class PairModel:
    """Each table is a mixture of branches, in each of which the readouts have laws."""

    sides: tuple[list[TableFit], list[TableFit]]
    wanted: list[int]
    is_whole: bool = False
    """Whether the laws account for all that differs, so that no other attack can do better."""

    @property
    def fits(self) -> list[TableFit]:
        return [*self.sides[0], *self.sides[1]]

    def readouts(self) -> dict[Readout, list[Law]]:
        """Those that have a law in every branch, in the order of `fits`."""
        fits = self.fits
        known_somewhere = dict.fromkeys(readout for fit in fits for readout in fit.laws)
        laws: Any = {readout: [fit.law(readout) for fit in fits] for readout in known_somewhere}
        return {readout: own for readout, own in laws.items() if all(own)}

    @property
    def grain(self) -> float:
        """A bound on the chance that a draw lies where no run could put it."""
        grains = [one.grain for fit in self.fits for one in fit.runs.distributions]
        return 16 * max([np.exp(-FAR), *grains])

    def unexplained(self) -> list[int]:
        return [c for c in self.wanted if not all(_explains(fit, c) for fit in self.fits)]

    @property
    def is_usable(self) -> bool:
        """A coin with untried outcomes may drop a record now and then, or add to its noise."""
        untried = set().union(*(fit.untried() for fit in self.fits))
        seeds = self.fits[0].runs.target.derives_seeds
        known_all = all(seeds and is_seed(one) for one in untried)
        return known_all and not any(fit.runs.spoilt for fit in self.fits)


def fit_pair(target: TracedTarget, tables: Sequence[Any], precision: float) -> PairModel:
    """`precision` is the error allowed in the ε of all jumps together."""
    rungs = _RUNGS if target.left >= _RUNS_FOR_ALL_RUNGS else _FEW_RUNGS
    both = [TableRuns(target, table, rungs) for table in tables]
    differs, moves = differing(*both)
    parts = target.columns.parts
    is_key: Any = np.array([np.isnan(runs.outputs()).all(axis=0) for runs in both]).any(axis=0)
    only_keys = bool(differs.any() and is_key[differs].all())
    varies = both[0].varying() | both[1].varying()
    if any(runs.free(coins=True) for runs in both) and not only_keys:
        differs |= varies & (parts != OutputPart.LAYOUT) & (varies.sum() <= _MOST_BESIDE_COINS)
    if not only_keys:
        # So may the place of a threshold.
        few = varies & (parts != OutputPart.LAYOUT) & _takes_two_values(both[0].outputs())
        differs |= few & (few.sum() <= _MOST_SUMS)
    wanted = np.flatnonzero(differs)
    precision = _KEY_PRECISION if only_keys else precision / max(len(wanted), 1)
    fits = _fitted(both, wanted)
    settle(fits, moves, precision)
    model = PairModel(([fits[0]], [fits[1]]), wanted.tolist())
    parts, varies = target.columns.parts, both[0].varying() | both[1].varying()
    others = np.flatnonzero(varies & (parts != OutputPart.LAYOUT) & (not only_keys))
    separate = all(_has_own_draws(fit, others) for fit in fits)
    if not only_keys and (model.unexplained() or not separate):
        separate = _add_sums(fits, np.union1d(others, wanted))
    if model.unexplained() and target.left >= 2 * _RUNS_FOR_A_BRANCH:
        first, second = (_branches(fit, moves, precision, _DEEPEST) for fit in fits)
        model = PairModel((first, second), model.wanted)
        separate = all(_has_own_draws(fit, others) for fit in model.fits)
    for fit in model.fits:
        fit.keep_what_fits()
    model.is_whole = separate and not model.unexplained() and not any(map(_ends_unread, fits))
    return model


def _takes_two_values(ladder: Floats) -> Any:
    return (~apart(ladder, ladder[0]) | ~apart(ladder, ladder[-1])).all(axis=0) & ~np.isnan(
        ladder
    ).any(axis=0)


def _fitted(both: Sequence[TableRuns], wanted: Any) -> list[TableFit]:
    """Draws may cancel at every rung, so an output is constant only if `parents` finds it so."""
    parents = [both[0].parents(wanted)]
    for runs in both[1:]:
        varying = runs.varying()
        twin = runs.spans == both[0].spans and (varying == both[0].varying()).all()
        twin = twin and varying[wanted].all() and not runs.unstable.any()
        parents.append(parents[0] if twin else runs.parents(wanted))
    ends = unlike_ends(both, wanted) if len(both) == 2 else []
    return [TableFit(runs, wanted, own, ends) for runs, own in zip(both, parents, strict=True)]


def _ends_unread(fit: TableFit) -> bool:
    """Whether a line bends before a rung that did not show where it stops."""
    ladder = fit.runs.outputs()[: len(fit.runs.rungs)]
    for column, law in fit.laws.items():
        if isinstance(column, int) and isinstance(law, Affine) and column not in fit.sums:
            values, coin = ladder[:, column], fit.runs.distribution(law.draws[0]).is_coin
            # A cast to integers is another line below 0, and a uniform runs out of bits.
            bends = ((values < law.bottom) & (law.grid != 1)) | (values > law.top)
            bends &= apart(values, np.clip(values, law.bottom, law.top))
            stops = ~apart(values[[0, -1]], values[[1, -2]]) | (values[[0, -1]] == 0)
            if not coin and (bends[[0, -1]] & ~stops).any():
                return True
    return False


def _explains(fit: TableFit, column: int) -> bool:
    """Of an output that mostly stays away, such as a rare key, only the presence matters."""
    return column in fit.laws or Presence(column) in fit.laws


def _has_own_draws(fit: TableFit, others: Any) -> bool:
    """Whether no other output can give away the noise of a wanted one."""
    parts, varying = fit.runs.target.columns.parts, fit.runs.varying()
    others, parents = others[varying[others]], padded(fit.parents, len(parts), -1)
    numbers = others[parts[others] == OutputPart.NUMBER]
    followers = np.bincount(parents[numbers] + 1, minlength=fit.runs.size + 1)
    own = parents[fit.wanted]
    return bool((parents[others] >= 0).all() and (followers[own[own >= 0] + 1] < 2).all())


def _add_sums(fits: Sequence[TableFit], columns: Any) -> bool:
    """Whether all these outputs are sums, whose best combinations the attack then has."""
    target = fits[0].runs.target
    numbers = columns[target.columns.parts[columns] == OutputPart.NUMBER].tolist()
    more = [2 * fit.runs.size + SPARE_RUNS for fit in fits]
    # Whole noise is mostly 0, so few runs would clear a clamp at 0.
    if any(one.whole and not one.is_coin for one in fits[0].runs.distributions):
        more = [max(runs, min(3 * runs, target.left // 4)) for runs in more]
    if not 0 < len(numbers) <= _MOST_SUMS or sum(more) > target.left:
        return False
    if all(fit.runs.size < 2 for fit in fits) and len(numbers) < 2:
        return False
    both = [Sums(fit.runs, numbers, runs) for fit, runs in zip(fits, more, strict=True)]
    for fit, sums in zip(fits, both, strict=True):
        for column in set(fit.wanted.tolist()) & sums.fitted.keys():
            if law := sums.law(sums.fitted[column]):
                fit.sums[column] = law
    complete = True
    for number, (summed, factors) in enumerate(combinations(*both)):
        laws = [sums.law(sums.combined(summed, factors)) for sums in both]
        complete = all(laws)
        for fit, law in zip(fits, laws, strict=True):
            if law:
                fit.sums["sum", number] = law
    for fit in fits:
        fit.keep_what_fits()
    return complete and all(len(sums.fitted) == len(columns) for sums in both)


def _branches(fit: TableFit, moves: Floats, precision: float, depth: int) -> list[TableFit]:
    """Split on a draw that switches between a few behaviours, as the coin of a subsample does."""
    runs = fit.runs
    if not depth or all(_explains(fit, column) for column in fit.wanted.tolist()):
        return [fit]
    for draw in [*runs.free(coins=True), *runs.free(coins=False)][:_MOST_SWITCHES]:
        if runs.target.left < _RUNS_FOR_A_BRANCH:
            break
        if len(found := _switch(runs, draw, precision)) > 1:
            parts = (_within(fit, draw, one, moves, precision) for one in found)
            return [one for part in parts for one in _branches(part, moves, precision, depth - 1)]
    return [fit]


def _within(fit: TableFit, draw: int, one: Interval, moves: Floats, precision: float) -> TableFit:
    whole = fit.runs
    held = {**whole.held, draw: (one.low, one.high)}
    runs = TableRuns(whole.target, whole.table, _FEW_RUNGS, whole, held)
    (part,) = _fitted([runs], fit.wanted)
    part.least, part.most = fit.least * one.least, fit.most * one.most
    settle([part], moves, precision)
    return part


def _switch(runs: TableRuns, draw: int, precision: float) -> list[Interval]:
    """The ranges of a draw in which the outputs stay the same, with the others in either tail."""
    distribution, start = runs.distribution(draw), len(runs.levels)
    if runs.unstable[draw] or known.is_unsteered(distribution):
        return []
    edges = distribution.edges() if distribution.outcomes <= 3 * _MOST_BRANCHES else None
    waiting = list(_FEW_RUNGS if edges is None else outcome_levels(distribution))
    most = _MOST_BRANCHES if distribution.is_coin else 2
    while waiting:
        for level in waiting:
            for levels in _in_both_tails(runs.size, draw, level):
                runs.run(levels)
        outputs = runs.outputs()[start:]
        rows = np.hstack([outputs[::2], outputs[1::2]])
        found = intervals(runs.levels_of(draw)[start::2], rows, edges)
        if len(found) > most or not is_function(found, edges):
            return []
        level = next_level(found, precision) if edges is None else None
        waiting = [] if level is None else [level]
    return found


def _in_both_tails(size: int, draw: int, level: float) -> Iterator[Floats]:
    for tail in (FAR, -FAR):
        yield np.where(np.arange(size) == draw, level, tail)
