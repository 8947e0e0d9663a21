"""A pair of neighbours as a report may hold it, and the way back for a replay.

A recipe holds no record. But it can count the user's rows, and some of its made-up values are
worked out from the data. A report gives both by name, and a replay works them out again.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.mechanism.domain import Domain, Sort
from dpaudit.audit.mechanism.neighbours import BEYOND
from dpaudit.audit.mechanism.recipes import Derived, Edit, Given, Moves, Own, Recipe, Record, Row
from dpaudit.audit.mechanism.records import Records, new_category

Values = Mapping[str, Any]

_DISTANCES = {1: "", 10: "well ", 1e3: "far ", BEYOND: "very far "}
_SIDES = {1: "above your values", -1: "below your values"}
_MEDIAN = Derived("near your median")
_NEW_TEXT = Derived("unlike any of yours")
_CONSTANTS = (0, 1, -1)
_LAST = -1
_GROUPS = ("filler", "first", "second")


@dataclass(frozen=True)
class Witnesses:
    """Writes and reads the pairs of one audit."""

    domain: Domain
    claim: Claim

    def to_dict(self, recipe: Recipe) -> dict[str, Any]:
        """The recipe as JSON data. No count of rows means all, and -1 counts from the end."""
        pair = self._named(recipe).to_dict()
        if isinstance(recipe, Edit):
            rows = {len(self.domain): None, len(self.domain) - 1: _LAST, 0: 0}
            pair["real_rows"] = rows.get(recipe.rows, recipe.rows)
            for record in (record for group in _GROUPS for record in pair[group]):
                if 0 < record["like_row"] == len(self.domain) - 1:
                    record["like_row"] = _LAST
        return pair

    def from_dict(self, pair: Mapping[str, Any]) -> Edit | Moves:
        """The inverse of `to_dict`, for any pair but a given one."""
        if pair["kind"] != "records":
            return self._converted(Moves.from_dict(pair), self._restored)
        size = len(self.domain)
        counts = {None: size, _LAST: size - 1}
        edit = {**pair, "real_rows": counts.get(pair["real_rows"], pair["real_rows"])}
        for group in _GROUPS:
            edit[group] = [{**one, "like_row": range(size)[one["like_row"]]} for one in pair[group]]
        return self._converted(Edit.from_dict(edit), self._restored)

    def describe(self, recipe: Recipe) -> str:
        """The pair in words."""
        return self._named(recipe).describe(self.domain)

    def table_sizes(self, recipe: Recipe) -> list[int] | None:
        """None where they would give away a number of rows that the claim hides."""
        public = self.claim.neighbours != "add-remove" and self.claim.unit is None
        if public or (isinstance(recipe, Edit) and recipe.rows < max(len(self.domain) - 1, 1)):
            return [len(table) for table in recipe.tables(self.domain)]
        return None

    def moves_a_real_number(self, recipe: Recipe) -> bool:
        """Whether how far the pair moves an output may be one of the user's numbers."""
        if not isinstance(recipe, Edit):
            return isinstance(recipe, Given)
        values = self._values(recipe.first + recipe.second)
        return any(_is_real(v) for sort, v in values if sort in (Sort.NUMBER, Sort.DATE))

    def differs_in_public(self, recipe: Recipe) -> bool:
        """Whether the bin or category of what differs says nothing of the data."""
        named = self._named(recipe)
        if not isinstance(named, Edit):
            return isinstance(named, Moves)
        return self._are_public(named.first + named.second)

    def is_made_up(self, recipe: Recipe) -> bool:
        """Whether that holds for every record of both tables."""
        named = self._named(recipe)
        if not isinstance(named, Edit):
            return isinstance(named, Moves) and named.level in _CONSTANTS
        return not named.rows and self._are_public(named.filler + named.first + named.second)

    def _are_public(self, records: tuple[Record, ...]) -> bool:
        beyond = (*_SIDES.values(), _NEW_TEXT.name)
        return all(
            value.name.endswith(beyond) if isinstance(value, Derived) else not _is_real(value)
            for _, value in self._values(records)
        )

    def _values(self, records: tuple[Record, ...]) -> Iterator[tuple[Sort, Any]]:
        for record in records:
            for name, column in self._records.columns.items():
                yield column.sort, record.values.get(name, Row(record.like))

    def _named(self, recipe: Recipe) -> Recipe:
        if isinstance(recipe, Moves) and recipe.level not in (None, *_CONSTANTS):
            return replace(recipe, level=_MEDIAN)
        return recipe if isinstance(recipe, Given) else self._converted(recipe, self._by_name)

    def _converted(self, recipe: Edit | Moves, convert: Callable[[Values], Values]) -> Edit | Moves:
        if isinstance(recipe, Moves):
            column = next(iter(self.domain.columns))
            return replace(recipe, level=convert({column: recipe.level})[column])
        first, second, filler = (
            tuple(replace(record, values=convert(record.values)) for record in records)
            for records in (recipe.first, recipe.second, recipe.filler)
        )
        return replace(recipe, first=first, second=second, filler=filler)

    def _by_name(self, values: Values) -> Values:
        fitting = {
            column: [name for name, own in self._derived.get(column, {}).items() if own == value]
            for column, value in values.items()
            if value not in (*_CONSTANTS, *(self.domain.columns[column].bounds or ()))
        }
        # Several names can fit one value. A column that took another would show how large it is.
        votes = Counter(name for names in fitting.values() for name in names)
        return {
            column: max(fitting.get(column, ()), key=votes.__getitem__, default=value)
            for column, value in values.items()
        }

    def _restored(self, values: Values) -> Values:
        return {c: self._derived[c][v] if isinstance(v, Derived) else v for c, v in values.items()}

    @cached_property
    def _records(self) -> Records:
        return Records(self.domain)

    @cached_property
    def _derived(self) -> dict[str, dict[Derived, Any]]:
        """For each column, the made-up values that depend on the data."""
        records = self._records
        within = {_MEDIAN: records.ordinary()}
        within[Derived("near your median, plus a fraction")] = records.fractional()
        ladder = {
            Derived(f"at step {step} through your range"): record
            for step, record in enumerate(records.ladder())
        }
        found: dict[str, dict[Derived, Any]] = {}
        for name, column in self.domain.attacked.items():
            own = found[name] = {}
            if column.sort is Sort.TEXT and column.like_its_texts() is not None:
                own[_NEW_TEXT] = new_category(column)
            if column.sort is not Sort.NUMBER:
                continue
            if column.bounds is None:
                for reach, distance in _DISTANCES.items():
                    for sign, side in _SIDES.items():
                        own[Derived(distance + side)] = records.far(name, sign, reach)
            chosen = within if column.bounds else within | ladder
            own |= {words: r.values[name] for words, r in chosen.items() if name in r.values}
        return found


def _is_real(value: Any) -> bool:
    return isinstance(value, Row) or value == Own(new=False)
