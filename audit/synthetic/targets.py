"""Worst-case targets: outliers, rare combinations, tiny tables and the most exposed real rows.

Attacks on typical rows of a large table are very loose (Annamalai, Ganev and De Cristofaro,
"What do you want from theory alone?", 2024), so most tables here are small and made up.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from dpaudit.attacks.synthetic.coding import occurrences, row_keys
from dpaudit.audit.engine.game import Games
from dpaudit.audit.synthetic.neighbours import TargetPair
from dpaudit.audit.synthetic.stock import MadeUp, Record, Stock

SMALL = 8
"""Rows enough for a range and a few classes, and few enough for one of them to count."""
# Larger tables are slow to fit again and again, and hide one record better.
_MEDIUM, _LARGE = 50, 400
_MOST_MADE_UP = 1000
_EXPOSED = 3
_BALANCED_COPIES = 24
_MOST_BALANCED = 12


@dataclass(frozen=True)
class Targets:
    """Makes the pairs that a claim covers."""

    stock: Stock
    replace: bool
    fewest: int
    """The size of the smallest table on which the generator was seen to work."""

    @cached_property
    def exposed(self) -> list[int]:
        """The real rows with the rarest values and the most extreme numbers, most exposed first."""
        stock, rarity = self.stock, np.zeros(self.stock.rows)
        for shelf in stock.shelves:
            numbers = shelf.numbers[: stock.rows]
            keys = row_keys(numbers[None])
            company = occurrences(keys, keys)
            if shelf.column.ordered:
                known = np.sort(numbers[~np.isnan(numbers)])
                at_most = np.searchsorted(known, numbers, side="right")
                as_extreme = np.minimum(at_most, len(known) - np.searchsorted(known, numbers))
                company = np.where(np.isnan(numbers), company, as_extreme)
            rarity += np.log(stock.rows / company) ** 2
        return [int(row) for row in np.argsort(-rarity, kind="stable")[:_EXPOSED]]

    @property
    def stranger(self) -> Record | None:
        """A record of made-up values, as far as the domain allows any."""
        return self.stock.made_up(self.stock.typical(1), MadeUp.NEW, MadeUp.HIGH)

    def odd_one(self, copies: int = 2 * SMALL) -> TargetPair:
        """Copies of one record, and a target that differs from it in every column."""
        return self._among_copies("a record that differs in every column", self._other, copies)

    def alone(self, target: Record) -> TargetPair:
        """The target beside a single other record."""
        return self._among_copies("a record that differs in every column", target, 1)

    def dose(self, target: Record, copies: int) -> TargetPair:
        """A table that holds `copies` of the target already, for rules such as "at least five"."""
        crowd = (self._usual, max(_LARGE // 2, self.fewest)), (target, copies)
        idea = f"a record whose values {copies:,} others have"
        return TargetPair(idea, target, self._rival(self._usual), crowd[: 1 + bool(copies)])

    def own(self, rank: int = 0, rows: int = _LARGE) -> TargetPair:
        """Part of the user's table, and one of its most exposed rows."""
        row = self.exposed[rank % len(self.exposed)]
        idea = f"row {row}, one of the most exposed"
        return self._among_real(idea, self.stock.row(row), rows)

    def huge(self) -> TargetPair | None:
        """A number that the claim covers, and that a cast to 32 bits cannot take."""
        target = self.stock.made_up(self._other, MadeUp.HUGE)
        return self._among_real("a number of thirteen digits", target, SMALL) if target else None

    def probes(self) -> list[TargetPair]:
        """The pairs on which a gross leak shows within a few fits, the likeliest first."""
        pairs = [self.odd_one(), self.alone(self._other), *self._made_up(), self.own(rows=SMALL)]
        pairs += [*self._crossings(1, 1), *islice(self._balanced(), 1)]
        if self.stranger:
            pairs.append(self._among_real("a record of made-up values", self.stranger, _LARGE))
        return self._affordable(pairs)

    def candidates(self, first: list[TargetPair]) -> Games:
        """All pairs for the search. `first` are those that the probes made interesting."""
        core = [*first, self.odd_one(), self.odd_one(2), *self._crossings(1, 1)]
        others = [
            *self._made_up(),
            *self._balanced(),
            self.odd_one(_MEDIUM),
            self.own(rows=SMALL),
            self.own(),
            *self._crossings(SMALL, 3),
            self.alone(self._other),
            self._among_copies("a common record among rare ones", self._usual, SMALL, self._other),
            self._among_real("a record of high values", self._other, SMALL),
            self.odd_one(_LARGE),
            *(self.own(rank, _MEDIUM) for rank in range(1, _EXPOSED)),
        ]
        unique = list(dict.fromkeys([*core, *self._affordable(others)]))
        return Games(unique[: len(set(core))], unique[len(set(core)) :])

    @property
    def _usual(self) -> Record:
        return self.stock.typical(0)

    @property
    def _other(self) -> Record:
        return self.stock.typical(1)

    def _affordable(self, pairs: list[TargetPair]) -> list[TargetPair]:
        most = max(_MOST_MADE_UP, self.fewest + _MEDIUM)
        return [pair for pair in pairs if sum(copies for _, copies in pair.crowd) <= most]

    def _rival(self, record: Record) -> Record | None:
        return record if self.replace else None

    def _among_copies(
        self, idea: str, target: Record, copies: int, usual: Record | None = None
    ) -> TargetPair:
        crowd = ((usual or self._usual, copies if self.fewest <= SMALL else self.fewest + copies),)
        return TargetPair(idea, target, self._rival(usual or self.stock.typical(2)), crowd)

    def _among_real(self, idea: str, target: Record, rows: int) -> TargetPair:
        rows = max(rows, self.fewest)
        return TargetPair(idea, target, self._rival(self._usual), real_rows=rows, relations=True)

    def _made_up(self) -> Iterator[TargetPair]:
        """Each kind apart, so that a generator which refuses one kind still shows the others."""
        for kind, idea in (
            (MadeUp.HIGH, "an outlier above every real value"),
            (MadeUp.NEW, "a record of categories that no real row has"),
            (MadeUp.LOW, "an outlier below every real value"),
            (MadeUp.MISSING, "a record of missing values"),
        ):
            if target := self.stock.made_up(self._other, kind):
                among = (
                    self._among_real if kind in (MadeUp.HIGH, MadeUp.LOW) else self._among_copies
                )
                yield among(idea, target, SMALL)

    def _varying(self) -> list[int]:
        return [
            at for at, (a, b) in enumerate(zip(self._usual, self._other, strict=True)) if a != b
        ]

    def _crossed(self, columns: list[int], *, mirrored: bool = False) -> Record:
        """The usual record with the other's values in `columns`, or the reverse."""
        both = zip(self._usual, self._other, strict=True)
        return tuple(pair[(at in columns) != mirrored] for at, pair in enumerate(both))

    def _crossings(self, copies: int, count: int) -> Iterator[TargetPair]:
        """Two kinds of record, and a target that joins common values in a new way."""
        varying = self._varying()
        copies = copies if self.fewest <= SMALL else self.fewest
        crowd = (self._usual, copies), (self._other, copies)
        halves = [varying[::2], varying[: len(varying) // 2], varying[-1:]]
        for columns in halves[:count] if len(varying) > 1 else ():
            idea = "a record that combines common values in a new way"
            rival = self._rival(self._usual)
            yield TargetPair(idea, self._crossed(columns), rival, crowd, relations=True)

    def _balanced(self) -> Iterator[TargetPair]:
        """Every two columns are correlated alike, until the target breaks the tie."""
        varying = self._varying()[:_MOST_BALANCED]
        if len(varying) < 3:
            return
        copies = max(_BALANCED_COPIES, self.fewest // len(varying))
        plain = copies * max(1, 9 - len(varying))
        crowd = [(self._usual, plain), (self._other, plain)]
        crowd += [
            (self._crossed([at], mirrored=m), copies) for at in varying for m in (False, True)
        ]
        for at, instead in ((varying[0], varying[-1]), (varying[1], varying[0])):
            yield TargetPair(
                "a record that breaks a tie between pairs of columns",
                self._crossed([at]),
                self._rival(self._crossed([instead])),
                tuple(crowd),
                relations=True,
                balanced=True,
            )
