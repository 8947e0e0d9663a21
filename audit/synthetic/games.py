"""Worst-case targets: outliers, rare combinations, tiny tables and the most exposed real rows.

Attacks on typical rows of a large table are very loose (Annamalai, Ganev and De Cristofaro,
"What do you want from theory alone?", 2024), so most tables here are small and made up.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.coding import occurrences, row_keys
from dpaudit.attacks.synthetic.columns import ColumnReader
from dpaudit.attacks.synthetic.marginals import MarginalProbe, Marginals
from dpaudit.attacks.synthetic.summary import Summary
from dpaudit.attacks.synthetic.text import letters, own_fragments
from dpaudit.audit.engine.game import Games
from dpaudit.audit.synthetic.domain import MadeUp, Record, Values

Reader = TypeVar("Reader", bound=Summary | MarginalProbe | Marginals)

SMALL = 8
"""Rows enough for a range and a few classes, and few enough for one of them to count."""
# Larger tables are slow to fit again and again, and hide one record better.
_MEDIUM, _LARGE = 50, 400
_MOST_MADE_UP = 1000
_EXPOSED = 3
_BALANCED_COPIES = 24
_MOST_BALANCED = 12
_IDEAS = {
    MadeUp.HIGH: "an outlier above every real value",
    MadeUp.NEW: "a record of categories that no real row has",
    MadeUp.LOW: "an outlier below every real value",
    MadeUp.MISSING: "a record of missing values",
}


@dataclass(frozen=True, eq=False)
class GameTable(Generic[Reader]):
    """One table of a game, and how the attacker reads what comes of it."""

    table: pd.DataFrame
    summary: Reader
    tries: int = 1
    """More than one only for the pilot, which a generator that fails at random must pass."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "GameTable[Reader]":
        """`Synthesizer` copies the table, and nothing else here can change."""
        return self


@dataclass(frozen=True)
class TargetGame:
    """Some other records with the target, and the same without it or with `rival` in its place.

    The target comes last, and both tables are numbered afresh, so no other row moves.
    """

    idea: str
    """The target, in words."""
    target: Record
    rival: Record | None
    crowd: tuple[tuple[Record, int], ...] = ()
    """Other records, and how many copies of each."""
    real_rows: int = 0
    """The most of the user's rows that join them, evenly spaced. The target's own never does."""
    relations: bool = False
    balanced: bool = False
    """Whether all pairs of columns are tied, so that the target decides any choice among them."""
    copies: int = 1
    """Of the target. With more than one, the tables are no neighbours."""

    def tables(self, values: Values, /) -> tuple[GameTable[Summary], GameTable[Summary]]:
        """With the target, then without."""
        if self not in values.built:
            values.built[self] = self._build(values)
        member, other = values.built[self]
        return member, other

    def frames(self, values: Values) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The tables themselves: without the target, then with it."""
        member, other = self.tables(values)
        return other.table, member.table

    def _build(self, values: Values) -> tuple[GameTable[Summary], GameTable[Summary]]:
        others = self._others(values)
        member = np.vstack([others, np.tile(self.target, (self.copies, 1))])
        other = others if self.rival is None else np.vstack([others, self.rival])
        columns = values.columns
        target = values.numbers(np.array([self.target]))[:, 0]
        first, second = values.table(member), values.table(other)
        wording = _own_wording(first.iloc[-1:], second, columns)
        summary = Summary(
            columns, values.numbers(other), target, bool(self.rival), self.relations, wording
        )
        return GameTable(first, summary), GameTable(second, summary)

    def witness(self, values: Values) -> dict[str, Any]:
        """The recipe as data. It names the user's rows by number, and not how many there are."""
        count = self.real_rows + sum(copies for _, copies in self.crowd)
        others = f"up to {count:,} real" if self.real_rows else f"{count:,} made-up"
        others += f" record{'s' * (count != 1)}"
        change = "alone" if self.rival is None else "with an ordinary record in its place"
        idea = self.idea
        if self.copies > 1:
            idea = f"{self.copies:,} copies of {idea}"
            change = "alone" if self.rival is None else "with ordinary records in their place"
        return {
            "summary": f"{others} with {idea}, against the same {change}",
            "pair": {
                "real_rows": self.real_rows,
                "filler": [{"values": values.describe(r), "copies": n} for r, n in self.crowd],
                "target": values.describe(self.target),
                "copies": self.copies,
                "replaces": self.rival and values.describe(self.rival),
            },
            "table_sizes": [count + self.copies, count + self.copies * (self.rival is not None)],
        }

    def _real_rows(self, values: Values) -> np.ndarray:
        rows = np.linspace(0, values.rows - 1, min(self.real_rows, values.rows)).round().astype(int)
        is_real = len(set(self.target)) == 1 and values.rows > 1
        return rows[rows != self.target[0]] if is_real and len(rows) > 1 else rows

    def _others(self, values: Values) -> np.ndarray:
        real = np.repeat(self._real_rows(values)[:, None], len(self.target), axis=1)
        return np.vstack([real, *(np.tile(record, (copies, 1)) for record, copies in self.crowd)])


def _own_wording(
    target: pd.DataFrame, others: pd.DataFrame, columns: tuple[ColumnReader, ...]
) -> dict[int, tuple[str, ...]]:
    worded = [at for at, column in enumerate(columns) if not column.ordered]
    known = letters(" ".join(dict.fromkeys(map(str, others.iloc[:, worded].to_numpy().flat))))
    texts = {at: text for at in worded if isinstance(text := target.iloc[0, at], str)}
    return {at: found for at, text in texts.items() if (found := own_fragments(text, known))}


@dataclass(frozen=True)
class GameMaker:
    """Makes the games that a claim covers."""

    values: Values
    replaces: bool
    fewest: int
    """The size of the smallest table on which the generator was seen to work."""

    @cached_property
    def exposed(self) -> list[int]:
        """The real rows with the rarest values and the most extreme numbers, most exposed first."""
        values, rarity = self.values, np.zeros(self.values.rows)
        for one in values.by_column:
            numbers = one.numbers[: values.rows]
            keys = row_keys(numbers[None])
            company = occurrences(keys, keys)
            if one.column.ordered:
                known = np.sort(numbers[~np.isnan(numbers)])
                at_most = np.searchsorted(known, numbers, side="right")
                as_extreme = np.minimum(at_most, len(known) - np.searchsorted(known, numbers))
                company = np.where(np.isnan(numbers), company, as_extreme)
            rarity += np.log(values.rows / company) ** 2
        return [int(row) for row in np.argsort(-rarity, kind="stable")[:_EXPOSED]]

    @property
    def stranger(self) -> Record | None:
        """A record of made-up values, as far as the domain allows any."""
        return self.values.made_up(self.values.typical(1), MadeUp.NEW, MadeUp.HIGH)

    def odd_one(self, copies: int = 2 * SMALL) -> TargetGame:
        """Copies of one record, and a target that differs from it in every column."""
        return self._among_copies("a record that differs in every column", self.other, copies)

    def alone(self, target: Record) -> TargetGame:
        """The target beside a single other record."""
        return self._among_copies("a record that differs in every column", target, 1)

    def in_company(self, target: Record, copies: int) -> TargetGame:
        """A table that holds `copies` of the target already, for rules such as "at least five"."""
        crowd = (self._usual, max(_LARGE // 2, self.fewest)), (target, copies)
        idea = f"a record whose values {copies:,} others have"
        return TargetGame(idea, target, self._rival(self._usual), crowd[: 1 + bool(copies)])

    def own(self, rank: int = 0, rows: int = _LARGE) -> TargetGame:
        """Part of the user's table, and one of its most exposed rows."""
        row = self.exposed[rank % len(self.exposed)]
        idea = f"row {row}, one of the most exposed"
        return self._among_real(idea, self.values.row(row), rows)

    def huge(self) -> TargetGame | None:
        """A number that the claim covers, and that a cast to 32 bits cannot take."""
        target = self.values.made_up(self.other, MadeUp.HUGE)
        return self._among_real("a number of thirteen digits", target, SMALL) if target else None

    def quick(self) -> list[TargetGame]:
        """The games on which a gross leak shows within a few fits, the likeliest first."""
        games = [self.odd_one(), self.alone(self.other), *self._made_up(), self.own(rows=SMALL)]
        games += [*self._crossings(1, 1), *islice(self._balanced(), 1)]
        if self.stranger:
            games.append(self._among_real("a record of made-up values", self.stranger, _LARGE))
        return self._affordable(games)

    def traced(self, scale: float) -> list[TargetGame]:
        """Games in which noise of this scale neither empties a count nor vanishes in it.

        The target's values are the rarer ones, or as common as those that it replaces, since
        dividing counts by their sum would hide part of any other move.
        """
        least = SMALL / 4 if self.fewest <= SMALL else self.fewest / 2
        copies = math.ceil(max(min(4 * scale, _LARGE), least))
        crowd = (self._usual, copies * (1 if self.replaces else 3)), (self.other, copies)
        targets = {
            "a record that differs in every column": self.other,
            _IDEAS[MadeUp.HIGH]: self.values.made_up(self.other, MadeUp.HIGH),
            _IDEAS[MadeUp.LOW]: self.values.made_up(self.other, MadeUp.LOW),
        }
        rival = self._rival(self._usual)
        return [TargetGame(idea, one, rival, crowd) for idea, one in targets.items() if one]

    def for_search(self, first: list[TargetGame]) -> Games:
        """All games, beginning with those that have already shown something."""
        core = [*first, self.odd_one(), self.odd_one(2), *self._crossings(1, 1)]
        others = [
            *self._made_up(),
            *self._balanced(),
            self.own(rows=SMALL),
            self.own(),
            *self._crossings(SMALL, 3),
            self.alone(self.other),
            self._among_real("a record of high values", self.other, SMALL),
            self.odd_one(_LARGE),
            *(self.own(rank, _MEDIUM) for rank in range(1, _EXPOSED)),
        ]
        unique = list(dict.fromkeys([*core, *self._affordable(others)]))
        return Games(unique[: len(set(core))], unique[len(set(core)) :])

    @property
    def _usual(self) -> Record:
        return self.values.typical(0)

    @property
    def other(self) -> Record:
        """A record of real values that differs from the usual one wherever it can."""
        return self.values.typical(1)

    def _affordable(self, games: list[TargetGame]) -> list[TargetGame]:
        most = max(_MOST_MADE_UP, self.fewest + _MEDIUM)
        return [game for game in games if sum(copies for _, copies in game.crowd) <= most]

    def _rival(self, record: Record) -> Record | None:
        return record if self.replaces else None

    def _among_copies(self, idea: str, target: Record, copies: int) -> TargetGame:
        crowd = ((self._usual, copies if self.fewest <= SMALL else self.fewest + copies),)
        return TargetGame(idea, target, self._rival(self.values.typical(2)), crowd)

    def _among_real(self, idea: str, target: Record, rows: int) -> TargetGame:
        rows = max(rows, self.fewest)
        return TargetGame(idea, target, self._rival(self._usual), real_rows=rows, relations=True)

    def _made_up(self) -> Iterator[TargetGame]:
        """Each kind apart, so that a generator which refuses one kind still shows the others."""
        for kind, idea in _IDEAS.items():
            if target := self.values.made_up(self.other, kind):
                among = (
                    self._among_real if kind in (MadeUp.HIGH, MadeUp.LOW) else self._among_copies
                )
                yield among(idea, target, SMALL)

    def _varying(self) -> list[int]:
        return [at for at, (a, b) in enumerate(zip(self._usual, self.other, strict=True)) if a != b]

    def _crossed(self, columns: list[int], *, mirrored: bool = False) -> Record:
        """The usual record with the other's values in `columns`, or the reverse."""
        both = zip(self._usual, self.other, strict=True)
        return tuple(pair[(at in columns) != mirrored] for at, pair in enumerate(both))

    def _crossings(self, copies: int, count: int) -> Iterator[TargetGame]:
        """Two kinds of record, and a target that joins common values in a new way."""
        varying = self._varying()
        copies = copies if self.fewest <= SMALL else self.fewest
        crowd = (self._usual, copies), (self.other, copies)
        halves = [varying[::2], varying[: len(varying) // 2], varying[-1:]]
        for columns in halves[:count] if len(varying) > 1 else ():
            idea = "a record that combines common values in a new way"
            rival = self._rival(self._usual)
            yield TargetGame(idea, self._crossed(columns), rival, crowd, relations=True)

    def _balanced(self) -> Iterator[TargetGame]:
        """Every two columns are correlated alike, until the target breaks the tie."""
        varying = self._varying()[:_MOST_BALANCED]
        if len(varying) < 3:
            return
        copies = max(_BALANCED_COPIES, self.fewest // len(varying))
        plain = copies * max(1, 9 - len(varying))
        crowd = [(self._usual, plain), (self.other, plain)]
        crowd += [
            (self._crossed([at], mirrored=m), copies) for at in varying for m in (False, True)
        ]
        for at, instead in ((varying[0], varying[-1]), (varying[1], varying[0])):
            yield TargetGame(
                "a record that breaks a tie between pairs of columns",
                self._crossed([at]),
                self._rival(self._crossed([instead])),
                tuple(crowd),
                relations=True,
                balanced=True,
            )
