"""Changes one column of a record at a time, towards the record that costs the most."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

from dpaudit.audit.mechanism.domain import Column
from dpaudit.audit.mechanism.recipes import Edit
from dpaudit.audit.mechanism.records import Records

Measure = Callable[[Edit], tuple[float, Hashable]]
"""A pair's loss, and which of the noisy values it moves."""

_MOST_CATEGORIES, _MOST_CONSTANTS = 12, 30
# A gain that is less than this may be rounding.
_GAIN = 1.0005


class Climb:
    """Each of its generators yields after every pair, so the caller says how far they get."""

    def __init__(self, records: Records, start: Edit, measure: Measure) -> None:
        self._records, self._measure, self.best = records, measure, start
        self._start, self._loss = start, -math.inf
        self._effects: dict[str, dict[Any, Hashable]] = {}

    def corners(self) -> Iterator[None]:
        """Each column's ends, middle and categories. A record may be in every count at once."""
        records = self._records
        self._loss = self._measure(self.best)[0]
        middle = records.ordinary().values
        for name in records.columns:
            values = records.categories.get(name, [])[:_MOST_CATEGORIES]
            if name in records.numeric:
                values = [records.far(name, -1), middle[name], records.far(name, 1)]
            for value in values:
                self._try(name, value)
                yield

    def rivals(self) -> Iterator[None]:
        """The replaced record, in the columns that gained. It may have to leave a bin too."""
        records, before = self._records, self._start.second[0].values
        for name, own in self.best.second[0].values.items() if self.best.first else ():
            values = records.categories.get(name, [])[:_MOST_CATEGORIES]
            if name in records.numeric:
                values = [record.values.get(name, own) for record in records.ladder()][2:-2:2]
            for value in values if own != before.get(name) else ():
                first = tuple(records.changed(record, {name: value}) for record in self.best.first)
                self._measured(replace(self.best, first=first))
                yield

    def edges(self, constants: Iterable[float]) -> Iterator[None]:
        """The code's own numbers, and then wherever a value passes from one bin to another."""
        names = [
            name
            for name in self._records.numeric
            if len(set(self._effects.get(name, {}).values())) > 1
        ]
        names = names or [name for name in self._records.numeric if name in self._records.columns]
        for _ in zip_longest(*(self._along(name, list(constants)) for name in names)):
            yield

    def _along(self, name: str, constants: list[float]) -> Iterator[None]:
        column = self._records.numeric[name]
        low, high = column.bounds or (float(column.values.min()), float(column.values.max()))
        near = (c for c in constants if low - (high - low) <= c <= high + (high - low))
        start, effects = self.best, {}
        for value in list(dict.fromkeys(map(column.allowed, near)))[:_MOST_CONSTANTS]:
            effects[value] = self._tried(start, name, value)
            yield
        for value in (
            column.allowed(_round_between(end - (high - low) / 10, end + (high - low) / 10))
            for end in (low, high)
        ):
            effects[value] = self._tried(start, name, value)
            yield
        while middles := list(_middles(column, effects, (high - low) / 1000)):
            for value in middles:
                effects[value] = self._tried(start, name, value)
                yield

    def _try(self, name: str, value: Any) -> None:
        self._effects.setdefault(name, {})[value] = self._tried(self.best, name, value)

    def _tried(self, start: Edit, name: str, value: Any) -> Hashable:
        second = tuple(self._records.changed(record, {name: value}) for record in start.second)
        return self._measured(replace(start, second=second))

    def _measured(self, pair: Edit) -> Hashable:
        loss, effect = self._measure(pair)
        if loss > self._loss * _GAIN:
            self.best, self._loss = pair, loss
        return effect


def _middles(column: Column, effects: dict[float, Hashable], finest: float) -> Iterator[float]:
    for low, high in pairwise(sorted(effects)):
        if effects[low] != effects[high] and high - low > finest:
            quarter = (high - low) / 4
            if (
                low
                < (middle := column.allowed(_round_between(low + quarter, high - quarter)))
                < high
            ):
                yield middle


def _round_between(low: float, high: float) -> float:
    """The number with the fewest digits, as the edge of a bin is likely to be."""
    for digits in range(-math.ceil(math.log10(max(abs(low), abs(high), 1e-300))), 20):
        for step in (1.0, 0.5):
            if low <= (value := round((low + high) / 2 / step, digits) * step) <= high:
                return value
    return low
