"""Other records for the private file. They keep its size, its gaps and its persons.

Nothing here knows which column is the label. A script may reject a made-up value, so each change
comes in degrees, and the boldest that the script accepts is used.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.audit.training.pipeline.records import PrivateRecords

_MOST_CLASSES = 20
# Among so many columns of few numbers, those in the middle are pixels or counts.
_MANY_CLASS_COLUMNS = 12
# Far past any clip norm, and far from overflow.
_OUTLIER = 100
_SPLITS_EVENLY = 20
_GAPS = ("?", "-", "", "na", "n/a", "null", "none", "missing", "unknown")
_NEW_WORD = "zqxjv"
_WORD = re.compile(r"[^\W\d_]+")


class ColumnRole(Enum):
    """What a column's values are."""

    CLASS = auto()
    NUMBER = auto()
    TEXT = auto()
    NAME = auto()
    """Other values that have an order, such as dates."""


class Boldness(IntEnum):
    """Of a canary."""

    OUTLYING = 0
    OUTLYING_BUT_CLASSES = 1
    OUTLYING_BUT_WHOLE_NUMBERS = 2
    WITHIN_RANGE = 3


class Changes:
    """Each method returns a new table."""

    def __init__(self, records: PrivateRecords, seed: int) -> None:
        self.records, self.frame, self._seed = records, records.frame, seed

    @cached_property
    def roles(self) -> dict[str, ColumnRole]:
        """Of the columns that may change. Identifiers may not."""
        found = {name: _role(column) for name, column in self.frame.items()}
        found |= dict.fromkeys(self.records.texts, ColumnRole.TEXT)
        kept = {self.records.unit, *self.records.fixed}
        roles = {name: role for name, role in found.items() if role and name not in kept}
        few = [
            name
            for name, role in roles.items()
            if role is ColumnRole.CLASS and self.frame[name].dtype.kind in "iuf"
        ]
        if len(few) > _MANY_CLASS_COLUMNS:
            roles |= dict.fromkeys(
                set(few) - {self.frame.columns[0], self.frame.columns[-1]}, ColumnRole.NUMBER
            )
        return roles

    @cached_property
    def classes(self) -> list[str]:
        return [name for name, role in self.roles.items() if role is ColumnRole.CLASS]

    @cached_property
    def features(self) -> list[str]:
        """Those by which a script is unlikely to sort its records into groups."""
        others = [name for name in self.roles if name not in self.classes]
        return others or self.classes[1:-1] or self.classes[:1]

    @cached_property
    def labels(self) -> set[str]:
        """Those among which the label is likely to be."""
        return {*self.classes, *list(self.roles)[-1:]}

    def unlike(self) -> Iterator[pd.DataFrame]:
        """Tables in which every record differs. Each keeps more of the statistics than the last."""
        turned = self.turned(self.roles)
        yield self._with_new_words(turned)
        yield turned
        yield self._shuffled(self.turned(set(self.roles) - set(self.classes)), self.classes)
        yield self._shuffled(self.frame, self.roles)

    def one_sided(self) -> Iterator[pd.DataFrame]:
        """Two tables that differ in their labels. Of any two models, they favour opposite ones."""
        rows = np.flatnonzero(np.arange(len(self.frame)) % 10)  # The rest keep every class there.
        high = self._with(self.frame, self.roles, rows, lambda name: self._range(name)[1])
        yield high
        yield self._with(high, self.labels, rows, lambda name: self._range(name)[0])

    def _range(self, name: str) -> tuple[Any, Any]:
        return self._ends(name, Boldness.WITHIN_RANGE)

    def turned(self, columns: Iterable[str], rows: Any = slice(None)) -> pd.DataFrame:
        """With other values of the same columns, in other shares."""
        return self._with(self.frame, columns, rows, lambda name: self._turned[name][rows])

    def rolled(self) -> pd.DataFrame:
        """The same records, each in its neighbour's place."""
        rolled = self.frame.iloc[np.roll(np.arange(len(self.frame)), 1)].reset_index(drop=True)
        return rolled.assign(**{name: self.frame[name] for name in self.records.fixed})

    def shuffled_in_halves(self, columns: Collection[str]) -> pd.DataFrame:
        """In each half, records that agree in all other classes change places in these columns."""
        frame, rng = self.frame, np.random.default_rng([self._seed, 3])
        keys = [self.records.first_half, *(frame[n] for n in self.classes if n not in columns)]
        order = np.arange(len(frame))
        for rows in frame.groupby(keys, sort=False).indices.values():
            order[rows] = rng.permutation(rows)
        moved = frame.iloc[order].reset_index(drop=True)
        return frame.assign(**{name: moved[name] for name in columns})

    def of_two_kinds(self, first: Any) -> pd.DataFrame:
        """Copies of a usual record where that mask is true, and elsewhere of one unlike it."""

        def values(name: str) -> Any:
            column = _known(self.frame[name]).dropna()
            if name in self.classes:
                return np.where(first, *column.value_counts().index[:2])
            return np.where(first, *np.sort(column.to_numpy())[len(column) * np.array([1, 3]) // 4])

        return self._with(self.frame, self.roles, slice(None), values, fills_gaps=True)

    def in_two_shares(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Two such tables. In each half they differ by a number that splits evenly."""
        places, half = np.arange(len(self.frame)), len(self.frame) // 2
        more = places % half < 2 * _SPLITS_EVENLY * max(1, half // 10 // _SPLITS_EVENLY)
        return self.of_two_kinds((places % 2 == 0) | more), self.of_two_kinds(places % 2 == 0)

    def canaries(self, boldness: Boldness, share: float, turn: int) -> pd.DataFrame:
        """With that share of the units made outlying, and their classes drawn afresh."""
        rng = np.random.default_rng([self._seed, 1, turn])
        chosen = rng.random(len(self.records.units)) < share
        if self.records.unit:
            chosen[self.records.largest] = True
        rows = self.records.rows_of(np.flatnonzero(chosen))

        def values(name: str) -> Any:
            if name in self.classes:
                return rng.permutation(self._turned[name])[rows]
            low, high = self._ends(name, boldness)
            if low != self.frame[name].dropna().min() and self.roles[name] is ColumnRole.NUMBER:
                # Only clipping then gives two canaries moves of one size.
                low, high = (end * rng.integers(2, 200, len(rows)) for end in (low, high))
            return np.where(rng.random(len(rows)) < 0.5, low, high)

        return self._with(self.frame, self.roles, rows, values)

    def at_an_end(
        self, table: pd.DataFrame, rows: Any, columns: Iterable[str], boldness: Boldness, end: int
    ) -> pd.DataFrame:
        """With these rows at the low end of each column for 0, and at the high end for 1."""
        return self._with(table, columns, rows, lambda name: self._ends(name, boldness)[end], True)

    def ending_in_twins(self) -> tuple[pd.DataFrame, list[Any]]:
        """The table with its last two units made alike, and the rows of those."""
        frame, units, unit = self.frame, self.records.units, self.records.unit
        like = frame.iloc[max(units, key=len) if unit else units[-1]]
        twins = [
            like.assign(**{unit: frame[unit].iloc[own[0]]}) if unit else like for own in units[-2:]
        ]
        table = pd.concat([frame.drop(self.records.rows_of([-2, -1])), *twins], ignore_index=True)
        return table, np.split(np.arange(len(table) - 2 * len(like), len(table)), 2)

    @cached_property
    def _turned(self) -> dict[str, Any]:
        turn = {ColumnRole.CLASS: _next_class, ColumnRole.TEXT: _other_words}
        return {
            name: turn.get(role, _mirrored)(_known(self.frame[name])).to_numpy()
            for name, role in self.roles.items()
        }

    def _ends(self, name: str, boldness: Boldness) -> tuple[Any, Any]:
        column, role = _known(self.frame[name]).dropna(), self.roles[name]
        if role is ColumnRole.TEXT:
            longest = column.iloc[int(column.str.len().argmax())]
            words = " ".join(reversed(longest.split()))
            times = 1 if boldness is Boldness.WITHIN_RANGE else 4
            return " ".join([max(longest.split(), key=len)] * 20 * times), " ".join([words] * times)
        low, high = column.min(), column.max()
        whole, last = column.dtype.kind != "f", Boldness.OUTLYING_BUT_WHOLE_NUMBERS
        if whole:
            last = Boldness.OUTLYING_BUT_CLASSES
        if role is ColumnRole.CLASS:
            last = Boldness.OUTLYING
        if column.dtype.kind not in "iuf" or column.nunique() == 2 or boldness > last:
            return low, high
        far = _OUTLIER * max(abs(float(low)), abs(float(high)), 1.0)
        return (-int(far), 2 * int(far)) if whole else (-far, 2 * far)

    def _with_new_words(self, table: pd.DataFrame) -> pd.DataFrame:
        """In enough rows to pass a limit on rare ones."""
        named = [name for name in self.roles if self.frame[name].dtype.kind not in "biufMm"]
        named = [name for name in named if self.roles[name] is not ColumnRole.NAME]
        return self._with(table, named, slice(1, None, 7), lambda _: _NEW_WORD)

    def _shuffled(self, table: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
        rng = np.random.default_rng([self._seed, 2])

        def values(name: str) -> Any:
            own, present = table[name].to_numpy(copy=True), _known(table[name]).notna().to_numpy()
            own[present] = rng.permutation(own[present])
            return own

        return self._with(table, columns, slice(None), values)

    def _with(
        self,
        table: pd.DataFrame,
        columns: Iterable[str],
        rows: Any,
        values: Callable[[str], Any],
        fills_gaps: bool = False,
    ) -> pd.DataFrame:
        changed = {name: table[name] for name in table}
        for name in sorted(columns):
            own = table[name].to_numpy(dtype=object, copy=True)
            own[rows] = values(name)
            column = pd.Series(own).where(pd.notna(own), table[name])
            kept = column.where(_known(table[name]).notna(), table[name])
            changed[name] = (column if fills_gaps else kept).infer_objects()
        return pd.DataFrame(changed)


def _known(column: pd.Series) -> pd.Series:
    """Without the words that stand for a gap, whose rows a script may drop."""
    if column.dtype.kind in "biufMm":
        return column
    return column.mask(column.astype(str).str.strip().str.lower().isin(_GAPS))


def _role(column: pd.Series) -> ColumnRole | None:
    present = _known(column).dropna()
    if (distinct := present.nunique()) < 2:
        return None
    is_number = column.dtype.kind in "iuf"
    if distinct <= min(_MOST_CLASSES, len(present) // 2):
        return ColumnRole.CLASS
    if is_number:
        counts_up = column.dtype.kind != "f" and bool((np.diff(present) == 1).all())
        return None if counts_up else ColumnRole.NUMBER
    if present.astype(str).str.contains(r"[^\W\d] +[^\W\d]").mean() > 0.5:
        return ColumnRole.TEXT
    return None if distinct == len(present) else ColumnRole.NAME


def _next_class(column: pd.Series) -> pd.Series:
    values = column.value_counts().index.tolist()
    return column.map(dict(zip(values, [*values[1:], values[0]], strict=True)))


def _mirrored(column: pd.Series) -> pd.Series:
    """High for low, and squeezed, so that the mean, the spread and both ends change."""
    values, ranks = np.sort(column.dropna().to_numpy()), column.rank(pct=True).fillna(1).to_numpy()
    return pd.Series(values[((0.1 + 0.85 * (1 - ranks) ** 2) * len(values)).astype(int)])


def _other_words(column: pd.Series) -> pd.Series:
    """The commonest words change places with the rarest."""
    texts = column.fillna("").astype(str)
    words = [word for word, _ in Counter(_WORD.findall(" ".join(texts))).most_common()]
    others = dict(zip(words, reversed(words), strict=True))
    return texts.map(lambda text: _WORD.sub(lambda word: others[word[0]], text))
