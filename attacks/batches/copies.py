"""Tells whether two tables hold the same records: sliced, shuffled, rescaled or jittered.

Different people may have equal rows, so matches count only where there are far more of them than a
table has with itself.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpaudit.attacks.batches.sampler import Rows

Values = NDArray[np.float32]

# A run makes thousands of comparisons at most, so these leave the audit's confidence as it is.
_CERTAIN, _SUSPECT = 1e-9, 1e-3
# The likeliest pattern of rises and falls has chance (2/π)^n, which is 2^-52 at this many.
_FEWEST_TURNS = 80
_WINDOW, _COLUMNS_TRIED = 256, 3
_SAMPLED, _MOST_PAIRED, _MOST_SEARCHED = 200, 8192, 2**16
# With fewer rows, a scale and a shift for each column could be fitted to any.
_FEWEST_TO_ALIGN = 24
# Beyond this many, single precision blurs the steps between a column's values.
_MOST_LEVELS = 500
_NO_ROWS = np.zeros(0, dtype=np.int64)


class Overlap(IntEnum):
    """Whether two sets of records have any in common."""

    NONE = 0
    UNKNOWN = 1
    SOME = 2


@dataclass(frozen=True, eq=False)
class FieldView:
    """One field of some records, such as their features or their labels, with a row for each."""

    values: Values
    positions: Rows | None
    """In their data set, rising. None for rows that came from none, and may repeat."""

    @cached_property
    def places(self) -> Rows:
        return np.arange(len(self.values)) if self.positions is None else self.positions

    @cached_property
    def in_order(self) -> bool:
        return int(self.places[-1]) == len(self.values) - 1

    @cached_property
    def distinct(self) -> tuple[NDArray[np.void], Rows, Rows]:
        """Each different row, with its first place and its count."""
        return np.unique(_keys(self.values), return_index=True, return_counts=True)

    @cached_property
    def turns(self) -> NDArray[np.int8]:
        """Where each column rises and falls, which no rescaling changes."""
        return np.ascontiguousarray(np.sign(np.diff(self.values, axis=0)).astype(np.int8).T)


@dataclass(frozen=True)
class Copies:
    """Record `first[i]` of one table is record `second[i]` of the other."""

    overlap: Overlap
    first: Rows = field(default_factory=lambda: _NO_ROWS)
    second: Rows = field(default_factory=lambda: _NO_ROWS)
    complete: bool = False
    """Whether these are all the records that the tables share."""

    def swapped(self) -> "Copies":
        return Copies(self.overlap, self.second, self.first, self.complete)


def find_copies(first: Sequence[FieldView], second: Sequence[FieldView]) -> Copies:
    """Each table is a list of views. Positions in the result may lie past a table's end."""
    pairs = [(one, other) for one in first for other in second]
    for one, other in pairs:
        if (found := _in_order(one, other) or _swap(_in_order(other, one))) is not None:
            return found
    alike = [pair for pair in pairs if _comparable(*pair)]
    alike.sort(key=lambda pair: -min(len(view.distinct[0]) for view in pair))
    results = []
    for one, other in alike:
        fewer = len(one.distinct[0]) <= len(other.distinct[0])
        results.append(_by_rows(one, other) if fewer else _by_rows(other, one).swapped())
        if results[-1].overlap is Overlap.SOME:
            return results[-1]
    # Masks and one-hot labels always match, so only the richest field may leave a doubt.
    return results[0] if results else Copies(Overlap.NONE)


def is_sparse(values: Values) -> bool:
    """Whether these different rows are so few of all that their columns allow, that none recurs."""
    bits = 0.0
    for column in values[:_MOST_PAIRED].T:
        bits += special.entr(np.unique(column, return_counts=True)[1] / len(column)).sum()
    # The birthday bound, and a margin of a million for columns that depend on each other.
    return bool(bits / math.log(2) > 2 * math.log2(len(values)) + 20)


def _swap(found: Copies | None) -> Copies | None:
    return None if found is None else found.swapped()


def _keys(values: Values) -> NDArray[np.void]:
    return np.ascontiguousarray(values + np.float32(0)).view(f"V{4 * values.shape[1]}").ravel()


def _comparable(one: FieldView, other: FieldView) -> bool:
    """A lone column of whole numbers is a label or an index."""
    width = one.values.shape[1]
    return width == other.values.shape[1] and (width > 1 or bool((one.values % 1).any()))


def _in_order(part: FieldView, whole: FieldView) -> Copies | None:
    """Finds a column of `whole` that, from some row on, rises and falls as one of `part` does."""
    if not (part.in_order and whole.in_order) or len(part.values) <= _FEWEST_TURNS:
        return None
    heads, text = part.turns[:, :_WINDOW], whole.turns.tobytes()
    changes = np.count_nonzero(np.diff(heads), axis=1)
    for own in np.argsort(-changes, kind="stable")[:_COLUMNS_TRIED]:
        if np.count_nonzero(heads[own]) < _FEWEST_TURNS:
            continue
        if (start := text.find(heads[own].tobytes())) < 0:
            continue
        column, offset = divmod(start, whole.turns.shape[1])
        size = min(part.turns.shape[1], whole.turns.shape[1] - offset)
        agreed = np.mean(part.turns[own, :size] == whole.turns[column, offset : offset + size])
        same_size = offset == 0 and len(part.values) == len(whole.values)
        long_enough = size >= heads.shape[1]
        if long_enough and agreed > 0.99 and _is_telling(whole.values[:, column], same_size):
            return Copies(Overlap.SOME, np.arange(size + 1), np.arange(size + 1) + offset, True)
    return None


def _is_telling(column: Values, matched_whole: bool) -> bool:
    """Sorted and cyclic columns match between unrelated tables. They compress, unlike the rest."""

    def size(values: Values) -> int:
        return len(zlib.compress(np.sign(np.diff(values)).astype(np.int8).tobytes()))

    if size(column) > 0.9 * size(np.random.Generator(np.random.PCG64(0)).permutation(column)):
        return True
    # A cycle takes under 60 bytes, and a further one for every few hundred rows.
    return matched_whole and size(column) > 60 + len(column) / 100


def _by_rows(few: FieldView, many: FieldView) -> Copies:
    exact = _equal_rows(few, many)
    if exact.overlap is not Overlap.NONE and len(exact.first) > len(few.distinct[0]) / 2:
        return exact
    found = [exact, _near_rows(few, many)]
    if (rescaled := _on_the_scale_of(many, few)) is not None:
        found.append(_equal_rows(rescaled, many))
    return max(found, key=lambda one: one.overlap)


def _on_the_scale_of(many: FieldView, few: FieldView) -> FieldView | None:
    """Undoes a rescaling exactly, if each column's values are evenly spaced, as ages are."""
    if len(few.values) < _FEWEST_TO_ALIGN:
        return None
    columns = []
    for own, other in zip(few.values.T, many.values.T, strict=True):
        levels, places = np.unique(own, return_inverse=True)
        targets, counts = np.unique(other, return_counts=True)
        steps, known = _in_steps(levels), _in_steps(targets)
        if steps is None or known is None or steps[-1] > known[-1]:
            return None
        frequency = np.zeros(known[-1] + 1)
        frequency[known] = counts
        # The shift under which the values are likeliest. None fits if some value is new.
        weights = np.bincount(steps[places])
        shift = int(np.argmax(np.correlate(np.log(frequency + 1e-300), weights)))
        if not frequency[steps + shift].all():
            return None
        columns.append(targets[np.searchsorted(known, steps + shift)][places])
    return FieldView(np.stack(columns, axis=1), few.positions)


def _in_steps(levels: Values) -> Rows | None:
    """Sorted values as whole multiples of their least gap, counted from the first."""
    steps = (levels - levels[0]) / np.diff(levels).min(initial=np.inf)
    even = steps[-1] < _MOST_LEVELS and np.allclose(steps, steps.round(), rtol=0, atol=0.05)
    return steps.round().astype(np.int64) if even else None


def _chance(matched: int, tried: int, own_matched: int, own_tried: int) -> float:
    """Of so many matches, if other rows match a table no more often than its own do."""
    # Rows match in pairs, which doubles the variance.
    rate = min(1.0, (own_matched + 3 * math.sqrt(2 * own_matched) + 6) / own_tried)
    return float(special.bdtrc(matched - 1, tried, rate)) if matched else 1.0


def _equal_rows(few: FieldView, many: FieldView) -> Copies:
    (keys, first, counts), (other_keys, other_first, other_counts) = few.distinct, many.distinct
    _, here, there = np.intersect1d(keys, other_keys, assume_unique=True, return_indices=True)
    recurring = int(other_counts[other_counts > 1].sum())
    chance = _chance(len(here), len(keys), recurring, len(many.values))
    numbered = few.positions is not None and many.positions is not None
    contained = len(here) == len(keys) and not (numbered and (counts > other_counts[there]).any())
    # Even in a small domain, two samples of many values do not agree in every count.
    irregular = len(keys) >= _FEWEST_TO_ALIGN and len(np.unique(counts)) > 2
    if contained and numbered and irregular and len(few.values) == len(many.values):
        orders = [view.places[np.argsort(_keys(view.values))] for view in (few, many)]
        return Copies(Overlap.SOME, orders[0], orders[1], True)
    if chance < _CERTAIN and (contained or is_sparse(many.values[other_first])):
        alone = (other_counts[there] == 1) & ((counts[here] == 1) | (few.positions is None))
        pairs = first[here[alone]], other_first[there[alone]]
        return _paired(few, many, *pairs, tried=first[counts == 1], complete=True)
    return Copies(Overlap.UNKNOWN if contained or chance < _SUSPECT else Overlap.NONE)


def _near_rows(few: FieldView, many: FieldView) -> Copies:
    """A copy lies much nearer to its original than to any other row."""
    rng = np.random.Generator(np.random.PCG64(0))
    tried = rng.permutation(few.distinct[1])[:_MOST_PAIRED]
    searched = np.sort(many.distinct[1])[:_MOST_SEARCHED]
    if len(searched) < _FEWEST_TO_ALIGN:
        return Copies(Overlap.NONE)
    rows, table = few.values[tried].astype(float), many.values[searched].astype(float)
    centre, spread = table.mean(axis=0), table.std(axis=0)
    # Nearly constant columns would otherwise blow up whatever was added to them.
    unit = np.maximum(spread, np.median(spread)) + 1e-30
    table = (table - centre) / unit
    own = rng.permutation(len(table))[:_SAMPLED]
    own_close = int(_nearest(table[own], table, skip=1)[1].sum())
    candidates = [(rows - centre) / unit]
    if len(rows) >= _FEWEST_TO_ALIGN:
        candidates.append(_aligned(rows, table))
    # A row that recurs is as close to its twin as can be.
    counts = many.distinct[2]
    own_close += round(len(own) * counts[counts > 1].sum() / counts.sum())
    closes = [int(_nearest(one[:_SAMPLED], table)[1].sum()) for one in candidates]
    sampled = min(len(rows), _SAMPLED)
    chance = _chance(max(closes), sampled, own_close, len(own))
    if chance >= _CERTAIN or not (2 * max(closes) > sampled or is_sparse(many.values[searched])):
        return Copies(Overlap.UNKNOWN if chance < _SUSPECT else Overlap.NONE)
    nearest, close = _nearest(candidates[int(np.argmax(closes))], table)
    # Once there are copies, nearest rows that keep their order, or that pair off, are copies too.
    offsets = many.places[searched[nearest]] - few.places[tried]
    usual, often = np.unique(offsets[close], return_counts=True)
    alone = np.bincount(nearest, minlength=len(table))[nearest] == 1
    close |= (offsets == usual[often.argmax()]) | (alone.sum() > 0.95 * len(table))
    if few.positions is not None:
        close &= np.bincount(nearest[close], minlength=len(table))[nearest] == 1
    complete = close.sum() > 0.95 * len(few.values)
    return _paired(
        few, many, tried[close], searched[nearest[close]], tried=tried, complete=complete
    )


def _nearest(
    rows: NDArray[np.float64], table: NDArray[np.float64], skip: int = 0
) -> tuple[Rows, NDArray[np.bool_]]:
    """Each row's nearest in the table, and whether the next is over twice as far."""
    norms, nearest, close = np.square(table).sum(axis=1), [], []
    for part in np.array_split(rows, math.ceil(len(rows) * len(table) / 2**22)):
        distances = np.square(part).sum(axis=1, keepdims=True) - 2 * part @ table.T + norms
        two = np.argpartition(distances, (skip, skip + 1), axis=1)[:, skip : skip + 2]
        squares = np.take_along_axis(distances, two, axis=1)
        nearest.append(two[:, 0])
        close.append(4 * squares[:, 0] < squares[:, 1])
    return np.concatenate(nearest), np.concatenate(close)


def _aligned(rows: NDArray[np.float64], table: NDArray[np.float64]) -> NDArray[np.float64]:
    """The rows on the table's scale: column by column, that of the rows nearest to them."""
    sample, target = rows, table
    for _ in range(4):
        spread = sample.std(axis=0)
        scale = np.divide(target.std(axis=0), spread, out=np.zeros_like(spread), where=spread > 0)
        moved = (rows - sample.mean(axis=0)) * scale + target.mean(axis=0)
        sample, target = rows[:_SAMPLED], table[_nearest(moved[:_SAMPLED], table)[0]]
    return np.asarray(moved)


def _paired(
    few: FieldView, many: FieldView, here: Rows, there: Rows, *, tried: Rows, complete: bool
) -> Copies:
    """Where the matches lie at one offset, the rows between them are taken to match as well."""
    first, second = few.places[here], many.places[there]
    if len(first):
        offsets, counts = np.unique(second - first, return_counts=True)
        offset = int(offsets[counts.argmax()])
        possible = np.isin(few.places[tried] + offset, many.places).sum()
        if counts.max() > 0.9 * len(first) and counts.max() > 0.8 * possible:
            span = np.arange(max(0, -offset), max(few.places[-1], many.places[-1] - offset) + 1)
            span = span if few.positions is not None else span[span < len(few.values)]
            return Copies(Overlap.SOME, span, span + offset, True)
    return Copies(Overlap.SOME, first, second, complete and few.in_order and many.in_order)
