"""Finds the steps that one record can enter, and with what chance, by swapping that record."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from dpaudit.audit.training.pipeline.changes import Boldness, Changes
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.coins import cycle_of
from dpaudit.audit.training.pipeline.recording.log import Rows, Toss
from dpaudit.audit.training.pipeline.replays import BaseRun, Replay

_MOST_PROBES, _MOST_FOR_COPIES = 4, 12
_ROUNDS_WATCHED = 2


@dataclass(frozen=True, eq=False)
class Participation:
    """For each step, the chance that one unit is in it."""

    least: Rows
    likely: Rows
    copies: int = 1
    """How many coins it has in one step."""
    moves: Rows | None = None
    """Half of what its swap moved each step by."""


@dataclass(frozen=True, eq=False)
class _CoinRun:
    """Steps whose batches come from one set of coins."""

    steps: Rows
    toss: Toss
    tosses: int
    """How many were made for each step."""

    @property
    def cycle(self) -> int:
        return cycle_of(self.toss.chance) if self.toss.even else 1


class ParticipationSearch:
    """With `spread`, a batch moves several steps, so a swap says nothing."""

    def __init__(self, run: NoisyRun, *, spread: bool) -> None:
        self._run, self._steps, self._changes = run, run.steps, None if spread else run.changes
        self.outlier_moves_all: Replay | None = None
        """A replay in which one outlying record moved steps that it is not in."""
        self.coins_pick_groups = False
        self._sizing: str | None = None
        """The column that decides how many rows are trained on, which a swap must keep."""
        groups: dict[tuple[int, int, float], list[int]] = defaultdict(list)
        for step, toss in enumerate(run.steps.batches if run.steps.coin_sites else ()):
            if toss is not None:
                groups[toss.site, toss.size, toss.chance].append(step)
        recorded = [(t.site, t.size, t.chance) for t in run.base.recording.ending.tosses]
        self._coin_runs = [
            _CoinRun(np.array(steps), run.steps.batches[steps[0]], recorded.count(key))  # type: ignore[arg-type]
            for key, steps in groups.items()
        ]
        self._has_coins = np.zeros(len(run.steps), bool)
        for coins in self._coin_runs:
            self._has_coins[coins.steps] = True
        self._spread = spread

    def found(self) -> list[Participation]:
        """Of a few units. Steps without coins that no unit was seen in stay at 0."""
        changes, found = self._changes, []
        if changes is None:
            return [self._assumed()]
        unseen, everywhere = set(self._coin_runs), 0
        chosen = list(self._units_by_class(changes))
        others = np.random.default_rng(self._run.base.plan.entropy).permutation(
            len(changes.records.units)
        )
        if changes.records.unit:
            others = np.append(changes.records.largest, others)
        if self.has_spare_coins:
            # Rows are copied from an end of the file, and shards overlap where they meet.
            border = len(others) // max(2, self._run.base.recording.ending.ranks.count)
            others = np.append([border, 0, len(others) - 1], others)
        most = _MOST_FOR_COPIES if self.has_spare_coins else _MOST_PROBES
        for number, unit in enumerate([*chosen, *others[:most]]):
            if (mus := self._swapped(changes, int(unit))) is None or not (mus > 0).any():
                if not self._can_be_seen:
                    break
                continue
            if turns := self._in_turns(changes, int(unit), mus):
                return [turns]
            found.append(own := self._of(mus))
            unseen -= {coins for coins in unseen if own.least[coins.steps].any()}
            is_partial = any(self._share(coins) <= 0.5 for coins in self._coin_runs)
            everywhere += is_partial and bool(own.least.all())
            is_settled = not is_partial or (own.least[self._quietest].any() and not own.least.all())
            is_settled &= not self.has_spare_coins or any(one.copies > 1 for one in found)
            if number + 1 >= len(chosen) and not unseen and is_settled:
                break
        self.coins_pick_groups = everywhere >= _MOST_PROBES and not changes.records.unit
        return found + [self._assumed(unseen)] * (bool(unseen) or not found)

    @cached_property
    def has_spare_coins(self) -> bool:
        """More than the file has records, so some are in it twice, or rows come from elsewhere."""
        if self._changes is None or self._changes.records.unit:
            return False
        base, rows = self._run.base, len(self._changes.frame)
        apart, ranks = base.plan.ranks.apart if base.plan.ranks else (), base.recording.ending.ranks
        # Shards of equal size may be filled up, by less than one row each.
        return any(
            (toss.size - 1) * ranks.count >= rows if toss.site in apart else toss.size > rows
            for toss in (coins.toss for coins in self._coin_runs)
        )

    @property
    def _quietest(self) -> Rows:
        """The steps with the least noise, where each client has its own."""
        scales = self._steps.step_scales
        return np.flatnonzero(np.isclose(scales, scales.min()))

    @property
    def _can_be_seen(self) -> bool:
        """Whether every record that trains is in some batch."""
        return not self._has_coins.all() or any(len(c.steps) >= c.cycle for c in self._coin_runs)

    def _share(self, coins: _CoinRun) -> float:
        """Of the units, those that have a coin."""
        if self._run.changes is None:
            return 1.0
        records = self._run.changes.records
        units = len(records.units)
        return min(
            1.0, coins.toss.size / (units if coins.toss.size <= units else len(records.frame))
        )

    def _assumed(self, among: set[_CoinRun] | None = None) -> Participation:
        """Some record has at least its share of the coins. Sets of over half cannot be disjoint."""
        least, likely = np.zeros((2, len(self._steps)))
        copies = ranks.copies if (ranks := self._run.base.plan.ranks) else 1
        for coins in self._coin_runs if among is None else among:
            own = copies if ranks and coins.toss.site in ranks.apart else 1
            chance = 1 - (1 - coins.toss.chance) ** own if own > 1 else coins.toss.chance
            share = self._share(coins) if self._share(coins) <= 0.5 else 1.0
            least[_spaced(coins.steps, int(share * len(coins.steps)))] = chance
            likely[coins.steps] = chance
        if not self._coin_runs:
            least = likely = np.array(
                [float(bool(toss and toss.holds)) for toss in self._steps.batches]
            )
        return Participation(least, likely)

    def _units_by_class(self, changes: Changes) -> Iterator[int]:
        """Where the size of the training set depends on a column: units with each of its values."""
        columns = list(changes.roles) if self._run.resizing and not changes.records.unit else []
        while len(columns) > 1:
            half = columns[len(columns) // 2 :]
            resized = self._run.base.replay(changes.turned(half), max_steps=2).resized
            columns = half if resized else columns[: len(columns) // 2]
        for name in columns:
            column, self._sizing = changes.frame[name], name
            rarest = column.value_counts(ascending=True).index[:_MOST_PROBES]
            for value in rarest if name in changes.classes else column.dropna().agg(["min", "max"]):
                yield from np.flatnonzero(column == value)[:2].tolist()

    def _in_turns(self, changes: Changes, unit: int, mus: Rows) -> Participation | None:
        """Groups of records may take turns to be sampled, as under cyclic Poisson sampling.

        With all coins as they fell in one step that the unit was in, it is in every step that it
        has a coin in. The first group has as many turns as any other.
        """
        runs, steps = self._coin_runs, self._steps
        if len(steps.coin_sites) != 1 or not self._has_coins.all():
            return None
        tosses = steps.recording.tosses_at(steps.coin_sites[0])
        # A run that is stopped has tossed for one more step.
        if len(tosses) > len(steps) + 1 or any(self._share(c) > 0.6 or c.cycle < 2 for c in runs):
            return None
        held = self._run.base.varied(held_toss=int(np.argmax(mus > 0)))
        own = None if held.failed else self._swapped(changes, unit, held)
        turns = np.flatnonzero(own > 0) if own is not None else np.zeros(0, int)
        if len(gaps := np.unique(np.diff(turns))) != 1 or (gap := int(gaps[0])) == 1:
            return None
        if turns[0] >= gap or turns[-1] + gap < len(steps):
            return None
        rates = np.zeros(len(steps))
        rates[::gap] = [toss.chance for toss in tosses[: len(steps) : gap]]
        return Participation(rates, rates)

    def _swapped(self, changes: Changes, unit: int, base: BaseRun | None = None) -> Rows | None:
        run, rows, max_steps = self._run, changes.records.units[unit], self._length()
        swamped = None
        for boldness in (Boldness.OUTLYING, Boldness.WITHIN_RANGE):
            columns = set(changes.features) - {self._sizing}
            table = changes.at_an_end(changes.frame, rows, columns, boldness, 1)
            replay = (base or run.base).replay(table, max_steps=max_steps)
            if replay.failed or replay.reordered:
                continue
            mus = run.steps.mus(replay.moves())
            if base or not self._moves_all(mus) or (changes.records.unit and len(rows) > 1):
                self.outlier_moves_all = self.outlier_moves_all or swamped
                return mus
            swamped = replay
        return None

    def _length(self) -> int | None:
        run = self._run
        whole = all(self._share(coins) > 0.5 for coins in self._coin_runs) and self._has_coins.all()
        if run.is_short or not whole or len(self._coin_runs) > 1:
            return run.base.plan.max_steps
        cycle = self._coin_runs[0].cycle
        return run.max_steps(_ROUNDS_WATCHED * cycle if cycle <= len(run.steps) else run.window)

    def _moves_all(self, mus: Rows) -> bool:
        """No number of copies that a script would make is in nearly every small batch."""
        dealt = [coins.steps for coins in self._coin_runs if coins.cycle > 5]
        known = mus[np.concatenate(dealt)] if dealt else mus[:0]
        known = known[~np.isnan(known)]
        return len(known) > 3 and bool((known > 0).mean() > 0.9)

    def _of(self, mus: Rows) -> Participation:
        least = ((mus > 0) & ~self._has_coins).astype(float)
        likely, most = least.copy(), 1
        for coins in self._coin_runs:
            count, cycle, chance = len(coins.steps), coins.cycle, coins.toss.chance
            watched, hits = (~np.isnan(mus[coins.steps])).sum(), (mus[coins.steps] > 0).sum()
            # One coin is on in one toss of each round.
            rounds = max(1, ceil(watched * coins.tosses / count / cycle))
            copies = max(1, int(hits / rounds + 0.25)) if cycle > 1 else 1
            perhaps = (
                max(copies, int(hits / max(1, ceil(watched / cycle)) + 0.25)) if cycle > 1 else 1
            )
            expected = (
                watched // cycle if cycle > 1 else int(watched * chance / 2) * coins.toss.even
            )
            steps = [coins.steps, coins.steps]
            if hits < expected or (not hits and self._share(coins) <= 0.5):
                steps = self._some_steps(coins, coins.steps[mus[coins.steps] > 0])
            for rates, own, each in zip((least, likely), steps, (copies, perhaps), strict=True):
                rates[own] = 1 - (1 - chance) ** each
            most = max(most, copies)
        return Participation(least, likely, most, mus / 2)

    def _some_steps(self, coins: _CoinRun, moved: Rows) -> list[Rows]:
        """The least and the likely steps of a unit whose coin is not in every toss.

        The first have noise like the steps that it moved. Another unit may be in the quietest.
        """
        scales, count = self._steps.step_scales[coins.steps], len(moved) * coins.cycle
        own = self._steps.step_scales[moved]
        if not count:
            return [moved, moved]
        alike = coins.steps[(scales > 0.999 * own.min()) & (scales < 1.001 * own.max())]
        least = _spaced(alike, min(count - coins.cycle + 1, len(alike)))
        if len(alike) == len(scales):
            return [least, _spaced(alike, count)]
        return [least, coins.steps[np.argsort(scales, kind="stable")[:count]]]


def _spaced(steps: Rows, count: int) -> Rows:
    return np.asarray(steps[np.arange(count) * len(steps) // max(count, 1)])
