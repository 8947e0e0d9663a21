"""The pairs of tables that the search tries. Each differs in exactly what the claim protects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise, zip_longest
from typing import Any

import numpy as np

from dpaudit.audit.engine.game import Chain, Game, Games, Limit
from dpaudit.audit.mechanism.domain import Domain, Sort
from dpaudit.audit.mechanism.recipes import Between, Edit, Record
from dpaudit.audit.mechanism.records import Records, new_category

# A short table is quicker to run, and any two neighbours count.
_USUAL_ROWS = 256
_LONGEST_CHAIN = 5000
_CONSTANT_SIZES = (1, 2, 4, 9, 3, 19, 5, 10, 49, 99, 20, 100)
_ROWS_OF_A_PERSON = (50, 2, 5, 1000)
_CHAIN_LINKS = 1024
_RANDOM_CORNERS = 12
_GAPPED_ROWS = 20
_GAUGE = 1e5
_VARIED_ROWS = 200
# Above the threshold on a key's count down to ε = 0.06, at δ = 1e-6.
_CROWD = 250
# Far short of 2⁶³, just short of it, and just past it.
_AROUND_64_BITS = 1e14, 9.2e18, 9.3e18
BEYOND = 1e5
"""Times the size of the data: past any bound that code is likely to clip to."""


class Neighbours:
    """Makes pairs under one neighbouring relation."""

    def __init__(self, domain: Domain, relation: str) -> None:
        self.domain, self.replacing = domain, relation == "replace"
        self.records = records = Records(domain)
        self.all_rows = len(domain) - self.replacing
        self.rows = min(self.all_rows, _USUAL_ROWS - self.replacing)
        self.high, self.low = records.extreme(1), records.extreme(-1, kind=1)
        self.ordinary = records.ordinary()

    def pair(
        self,
        record: Record | tuple[Record, ...],
        rival: Record,
        rows: int | None = None,
        filler: tuple[Record, ...] = (),
    ) -> Edit:
        """`record` added to a table, or put in place of `rival`."""
        second = record if isinstance(record, tuple) else (record,)
        first = (rival,) if self.replacing else ()
        return self.padded(Edit(self.rows if rows is None else rows, first, second, filler))

    def padded(self, pair: Edit) -> Edit:
        """With ordinary records added to both tables, where one is too short for the domain."""
        own = min(sum(record.copies for record in side) for side in (pair.first, pair.second))
        if (missing := self.domain.fewest_rows - pair.shared - own) <= 0:
            return pair
        return replace(pair, filler=(*pair.filler, self.ordinary.times(missing)))

    def candidates(self) -> Games:
        """Everything that the ordinary search tries."""
        whole = self._extremes(self.all_rows)
        held = self._with_values(list(self.records.held()))
        core = _distinct([*held[:2], *self._core(), *whole[:1]])
        groups = [held, self._columns(), self._small(), self._kinds(), self._ladder()]
        groups += [self._people(), self._varied()]
        mixed = (pair for pairs in zip_longest(*groups) for pair in pairs if pair)
        return Games(
            core=core,
            others=_distinct([*core, *whole, *mixed])[len(core) :],
            reserve=self._farthest(),
            gauges=self._gauges(),
            limits=list(self._limits()),
            chains=self._chains(),
            lone=list(self._lone()),
            simpler=self.simpler,
        )

    def with_missing_values(self) -> Games:
        """One record has a missing or an infinite value, or joins many that have gaps."""
        pairs = self._with_values(list(self.records.missing()))
        return Games(pairs[:3], pairs[3:], simpler=self.simpler)

    def _with_values(self, changes: list[dict[str, Any]]) -> list[Edit]:
        """A record with each change, and an extreme record that joins many such."""
        changes = [values for values in changes if values]
        records = [self.records.changed(self.ordinary, values) for values in changes]
        pairs = _distinct(self.pair(record, self.ordinary) for record in records)
        # Gaps that are filled from the other records multiply the effect of each.
        crowded = [
            self.pair(self.high, self.low, 0, (self.low, record.times(_GAPPED_ROWS)))
            for record in records
        ]
        # A gap in one column may switch off the clipping of the others.
        extreme = [self.pair(self.records.changed(self.high, v), self.low) for v in changes]
        return _distinct([*pairs[:3], *crowded[:1], *pairs[3:], *crowded[1:], *extreme])

    def near_zero(self) -> Games:
        """Tables whose true answer is 0 or close to it, where doubles are densest."""
        zero, one = self.records.constant(0), self.records.constant(1)
        pairs = [
            self.pair(record, zero, 0, filler)
            for filler in ((), (zero,))
            for record in (self.high, one, self.low, self.ordinary, self.records.extreme(1, kind=1))
        ]
        return Games(_distinct([*pairs, *self._extremes(self.rows)]))

    def _extremes(self, rows: int, filler: tuple[Record, ...] = ()) -> list[Edit]:
        pairs = [self.pair(self.high, self.low, rows, filler)]
        return pairs if self.replacing else [*pairs, self.pair(self.low, self.high, rows, filler)]

    def _core(self) -> Iterator[Edit]:
        if self.domain.unit is not None:
            yield self.pair(self.high.times(_ROWS_OF_A_PERSON[0]), self.low)
            yield next(self._varied())
        yield from self._extremes(self.rows)
        if novel := self.records.novel():
            yield self.pair(novel, self.ordinary)
        yield from self._extremes(0)
        yield self.pair(self.high, self.low, 0, (self.low,))
        yield self.pair(self.records.fractional(), self.ordinary, 0)
        yield self.pair(self.records.extreme(1, kind=1, reach=1), self.ordinary)

    def _columns(self) -> Iterator[Edit]:
        """One column at a time, in case an extreme in another makes the code drop the record."""

        def changed(name: str, value: object) -> Record:
            return Record(0, {name: value})

        for rows in (self.rows, 0)[: 2 * (len(self.domain.attacked) > 1)]:
            for name, column in self.domain.attacked.items():
                if column.sort in (Sort.NUMBER, Sort.DATE):
                    high, low = (changed(name, self.records.far(name, sign)) for sign in (1, -1))
                    yield self.pair(high, low, rows)
                    yield self.pair(low, Record(0), rows)
                elif column.sort is Sort.TEXT and not column.identifies:
                    yield self.pair(changed(name, new_category(column)), Record(0), rows)

    def _small(self) -> Iterator[Edit]:
        """Tiny, constant and evenly split tables, where one record counts most."""
        high, low = self.high, self.low
        near_high, near_low = (self.records.extreme(sign, reach=1) for sign in (1, -1))
        yield self.pair(self.ordinary, self.records.constant(0), 0)
        for size in _CONSTANT_SIZES:
            yield self.pair(high, low, 0, (low.times(size),))
            yield self.pair(low, high, 0, (high.times(size),))
            yield self.pair(near_high, self.ordinary, 0, (self.ordinary.times(size),))
            yield self.pair(near_low, near_high, min(size, self.rows))
            yield self.pair(high, low, 0, (low.times(size), high.times(size)))
        if self.replacing:
            yield replace(self.pair(high, low), in_front=True)

    def _kinds(self) -> Iterator[Edit]:
        """Each category, random corners, and real rows."""
        records = self.records
        rng = np.random.default_rng(0)
        corners = _RANDOM_CORNERS * (len(records.columns) > 1)
        for kind in range(max(records.kinds, corners)):
            if kind < records.kinds:
                yield self.pair(records.extreme(1, kind), records.extreme(-1, kind))
                yield self.pair(records.extreme(1, kind), records.extreme(1, kind + 1))
                yield self.pair(records.extreme(-1, kind), records.extreme(-1, kind + 1))
            if kind < corners:
                yield self.pair(records.mixed(rng), records.mixed(rng))
                yield self.pair(Record(int(rng.integers(len(self.domain)))), Record(0))

    def _ladder(self) -> Iterator[Edit]:
        records = self.records
        steps = [records.constant(value) for value in (0, 1, -1)]
        steps += [records.extreme(sign, reach=reach) for reach in (1, 10) for sign in (1, -1)]
        for record in (*steps, *records.ladder()):
            yield self.pair(record, self.low)
            yield self.pair(record, self.ordinary)

    def _people(self) -> Iterator[Edit]:
        """One person with many rows: all alike, or spread over the categories and the range."""
        if self.domain.unit is None:
            return
        spread = (*self.records.ladder(), *map(self.records.ordinary, range(self.records.kinds)))
        highs = tuple(self.records.extreme(1, kind) for kind in range(self.records.kinds))
        for copies in _ROWS_OF_A_PERSON:
            for rows in (self.rows, 0):
                yield self.pair(self.high.times(copies), self.low.times(copies), rows)
                yield self.pair(self.low.times(copies), self.high, rows)
            yield self.pair(self.ordinary.times(copies), self.ordinary)
            if copies <= _ROWS_OF_A_PERSON[0]:
                for person in (spread, highs):
                    yield self.pair(tuple(record.times(copies) for record in person), self.low)

    def _varied(self) -> Iterator[Edit]:
        """One person with many values of their own, which a cap on each key does not limit."""
        if self.domain.unit is None:
            return
        for new, seen in zip(*(self.records.varied(new=new) for new in (True, False)), strict=True):
            yield self.pair(new.times(_VARIED_ROWS), self.ordinary)
            yield self.pair(seen.times(_VARIED_ROWS), self.ordinary, 0)

    def _farthest(self) -> list[Edit]:
        high, low = (self.records.extreme(s, kind=s < 0, reach=BEYOND) for s in (1, -1))
        pairs = [] if high == self.high else [self.pair(high, low), self.pair(low, high)]
        return [*pairs, *(self.pair(record, self.ordinary) for record in self.records.past_casts())]

    def _gauges(self) -> list[Edit]:
        """Large enough that work over the range of the values shows, and can still be done."""
        far = (self.records.constant(sign * _GAUGE) for sign in (1, -1))
        return [Edit(self.rows, (self.ordinary,), (r,)) for r in far if r != self.ordinary]

    def _limits(self) -> Iterator[Limit]:
        """A number that a 64-bit integer cannot hold, in both signs."""
        for sign in (1, -1):
            far, short, past = (self.records.floats_at(sign * size) for size in _AROUND_64_BITS)
            if far and short and past:
                below, across = (
                    Edit(self.rows, (a,), (b,)) for a, b in pairwise((far, short, past))
                )
                yield Limit(self.pair(past, self.ordinary), below, across)

    def _lone(self) -> Iterator[tuple[Game, Game]]:
        """A record unlike all the others, and beside it the same table with a crowd of those."""
        records, usual = self.records, (self.ordinary.times(_CROWD),)
        unlike = records.novel(), records.extreme(1, kind=1), records.ordinary(1), self.low
        for number, record in enumerate(r for r in unlike if r and r != self.ordinary):
            crowd = self.pair(record, self.ordinary, 0, (*usual, record.times(_CROWD)))
            lone = record
            if self.domain.unit is not None and not number:
                # Each of a person's keys is another chance.
                lone = next(records.varied(new=True)).times(_VARIED_ROWS)
            pair = self.pair(lone, self.ordinary, 0, usual)
            yield pair, Between((replace(crowd, filler=usual * 2), crowd))

    def _chains(self) -> list[Chain]:
        """A table that grows, or turns, one record at a time: any true count passes each value."""
        if self.replacing:
            ends = ((self.low, self.high), (self.records.constant(0), self.ordinary))
            size = min(max(len(self.domain), _USUAL_ROWS), _CHAIN_LINKS)
            return [Chain(partial(self._turning, size, *pair), size) for pair in ends]
        records = (self.high, self.low, self.ordinary)
        chains = [Chain(partial(self._growing, record), _CHAIN_LINKS) for record in records]
        rows = min(len(self.domain), _LONGEST_CHAIN)
        return [Chain(lambda k: self.pair(Record(k), self.low, k), rows), *chains]

    def _growing(self, record: Record, size: int) -> Edit:
        return self.pair(record, record, 0, (record.times(size),))

    def _turning(self, size: int, old: Record, new: Record, turned: int) -> Edit:
        return self.pair(new, old, 0, (new.times(turned), old.times(size - turned - 1)))

    def simpler(self, pair: Game) -> Iterator[Edit]:
        """The same difference on fewer rows, in fewer columns, or with less extreme values."""
        assert isinstance(pair, Edit)
        for size in (0, 1, 10):
            filler = (self.ordinary.times(size),) * (size > 0)
            if (short := self.padded(replace(pair, rows=0, filler=filler))).shared < pair.shared:
                yield short
        names = list(dict.fromkeys(n for r in chain(pair.first, pair.second) for n in r.values))
        if len(names) > 1:
            for kept in (names[: len(names) // 2], names[len(names) // 2 :]):
                first, second = (_only(side, kept) for side in (pair.first, pair.second))
                yield replace(pair, first=first, second=second)
        first, second, filler = map(self._nearer, (pair.first, pair.second, pair.filler))
        if repr(nearer := replace(pair, first=first, second=second, filler=filler)) != repr(pair):
            yield nearer

    def _nearer(self, records: tuple[Record, ...]) -> tuple[Record, ...]:
        return tuple(map(self.records.nearer, records))


def _only(records: tuple[Record, ...], names: list[str]) -> tuple[Record, ...]:
    return tuple(
        replace(record, values={n: v for n, v in record.values.items() if n in names})
        for record in records
    )


def _distinct(pairs: Iterable[Edit]) -> list[Edit]:
    """Without repeats, and without pairs of one table. The first always stays."""
    found = {repr(pair): pair for pair in pairs}
    return [p for p in found.values() if p.first != p.second] or list(found.values())[:1]
