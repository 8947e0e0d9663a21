"""Made-up records: at and beyond each bound, in each category, and in none."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dpaudit.audit.mechanism.domain import Column, Domain, Sort, outside_bounds
from dpaudit.audit.mechanism.recipes import Own, Record, Row

NEW_CATEGORY = "a new value"
_MOST_CATEGORIES = 48
_DATES = "1900-01-01", "2100-01-01"
# Beyond this, a square no longer fits in 64 bits, and a sum starts to lose its small terms.
_FARTHEST = 1e9
_STEPS = 12
# Just past the signed integers of 8, 16 and 32 bits, where a cast fails or changes the sign.
_PAST_A_CAST = (130, 33_000, 2_200_000_000)
# In double precision, its rounding error is still far below any likely noise.
_VAST = 1e12


class Records:
    """The records worth trying. Their numbers are round, so that they give away no real value."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.columns = {n: c for n, c in domain.attacked.items() if not c.identifies}
        self.numeric = {n: c for n, c in domain.attacked.items() if c.sort is Sort.NUMBER}
        self.categories = {
            name: _examples(column)
            for name, column in self.columns.items()
            if column.sort in (Sort.TEXT, Sort.CLOSED)
        }
        self._scales = {name: _scale(column) for name, column in self.numeric.items()}

    def far(self, name: str, sign: int, reach: float = 1e3) -> Any:
        """The bound in this direction. With none, `reach` times the size of the data."""
        column = self.domain.columns[name]
        if column.sort is Sort.DATE:
            return _DATES[sign > 0]
        if column.bounds is not None:
            return column.allowed(column.bounds[sign > 0])
        top = self._scales[name]
        limit = _FARTHEST
        if column.is_whole:
            limit = min(limit, 10.0 ** math.floor(math.log10(column.allowed(1e300)) / 2))
        distance = top * reach if reach <= 1e3 else max(top, 100) * reach
        return column.allowed(sign * min(distance, max(limit, top * min(reach, 10))))

    def extreme(self, sign: int, kind: int = 0, reach: float = 1e3) -> Record:
        """Every number and date far out, in the `kind`-th category of each other column."""
        ordered = (n for n, c in self.columns.items() if c.sort in (Sort.NUMBER, Sort.DATE))
        return self.of_kind(kind, {name: self.far(name, sign, reach) for name in ordered})

    def nearer(self, record: Record) -> Record:
        """The same record, with each far-out number brought in to the size of the data."""
        values = dict(record.values)
        for name, value in record.values.items():
            if name in self.numeric and isinstance(value, int | float) and math.isfinite(value):
                values[name] = min(max(value, self.far(name, -1, 1)), self.far(name, 1, 1))
        return replace(record, values=values)

    def ordinary(self, kind: int = 0) -> Record:
        """Every number near the middle of the data."""
        return self.of_kind(kind, self._numbers(_middle))

    def constant(self, value: float) -> Record:
        return self.of_kind(0, self._numbers(lambda column: value))

    def novel(self) -> Record | None:
        """In a category that nobody has, wherever one can be made up."""
        new = {n: new_category(c) for n, c in self.columns.items() if c.sort is Sort.TEXT}
        return self.of_kind(0, {**self.ordinary().values, **new}) if new else None

    def of_kind(self, kind: int, values: dict[str, Any]) -> Record:
        """Together the kinds cover every category of every column."""
        chosen = {name: found[kind % len(found)] for name, found in self.categories.items()}
        own = {name: value for name, value in chosen.items() if value != Row(0)}
        return Record(0, values | {n: v for n, v in own.items() if n not in values})

    @property
    def kinds(self) -> int:
        return max(map(len, self.categories.values()), default=1)

    def ladder(self) -> Iterator[Record]:
        """Round numbers across the range, where bins have their edges."""
        for step in range(_STEPS + 1):
            yield self.of_kind(step, self._numbers(lambda c, step=step: _rung(c, step)))

    def fractional(self) -> Record:
        """Not whole, where the type allows that."""
        return self.of_kind(0, self._numbers(_fraction))

    def mixed(self, rng: np.random.Generator) -> Record:
        """A random corner, and a random combination of categories."""
        values = {
            n: self.far(n, int(rng.choice([-1, 1]))) for n in self.columns if n in self.numeric
        }
        chosen = {name: found[rng.integers(len(found))] for name, found in self.categories.items()}
        return Record(0, values | chosen)

    def missing(self) -> Iterator[dict[str, Any]]:
        """Missing and infinite values: in all columns at once, then in each."""
        gaps = {
            name: math.nan if name in self.numeric and isinstance(c.values, np.ndarray) else None
            for name, c in self.columns.items()
        }
        for infinity in (math.inf, -math.inf):
            yield gaps
            yield {name: infinity for name in self.columns if name in self.numeric}
        for name, gap in gaps.items():
            for value in (gap, math.inf, -math.inf) if name in self.numeric else (gap,):
                yield {name: value}

    def held(self) -> Iterator[dict[str, Any]]:
        """What the user's own table holds beyond the usual: gaps, and numbers past the bounds."""
        for name, column in self.domain.attacked.items():
            for gap in column.gaps:
                is_float = name in self.numeric and isinstance(gap, float | np.floating)
                yield {name: float(gap) if is_float else None}
            if name in self.numeric:
                numbers = np.asarray(column.values, dtype=np.float64)
                ends = int(numbers.argmax()), int(numbers.argmin())
                yield from ({name: Row(row)} for row in ends if outside_bounds(column)[row])

    def past_casts(self) -> Iterator[Record]:
        """Numbers that an integer of up to 32 bits cannot hold, in both signs."""
        for size in (_VAST, *reversed(_PAST_A_CAST)):
            for value in (size, -size):
                if size != _PAST_A_CAST[-1] and (record := self.floats_at(value)):
                    yield record
                # One whole column at a time, so that a sum of squares does not wrap round.
                for name, column in self.numeric.items():
                    fits = column.is_whole and size**2 < column.largest and not column.identifies
                    if fits and column.allowed(value) == value:
                        yield self.changed(self.ordinary(), {name: int(value)})

    def floats_at(self, value: float) -> Record | None:
        """With this value in every column of floats whose type and bounds allow it."""
        values = {
            name: float(value)
            for name, column in self.numeric.items()
            if not column.is_whole and value**2 < column.largest
            if column.bounds is None or column.allowed(value) == value
        }
        return self.changed(self.ordinary(), values) if values else None

    def varied(self, *, new: bool) -> Iterator[Record]:
        """Each copy differs from the others: in all columns, then in one at a time."""
        every = dict.fromkeys(self.columns, Own(new))
        for values in (every, *({name: Own(new)} for name in every)):
            yield self.changed(self.ordinary(), values)

    @staticmethod
    def changed(record: Record, values: dict[str, Any]) -> Record:
        return replace(record, values={**record.values, **values})

    def _numbers(self, value_of: Any) -> dict[str, Any]:
        numeric = {name: column for name, column in self.columns.items() if name in self.numeric}
        return {name: column.allowed(value_of(column)) for name, column in numeric.items()}


def new_category(column: Column) -> str:
    """A text that no row has. Where the texts are dates or numbers, it is one too."""
    return column.like_its_texts() or NEW_CATEGORY


def _scale(column: Column) -> float:
    """The least power of ten above every value."""
    largest = max(abs(float(column.values.min())), abs(float(column.values.max())))
    return 10 * _power_of_ten(largest) if largest else 1.0


def _power_of_ten(value: float) -> float:
    """The greatest that is not above `value`, short of underflow and overflow."""
    return 10.0 ** math.floor(math.log10(min(max(value, 1e-300), 1e300)))


def _middle(column: Column) -> float:
    return float(f"{np.median(np.asarray(column.values[:1000], dtype=np.float64)):.1g}")


def _fraction(column: Column) -> float:
    low, high = column.bounds or (-math.inf, math.inf)
    middle = _middle(column)
    return middle + 0.37 if middle + 0.37 < high else max(low, middle - 0.37)


def _rung(column: Column, step: int) -> float:
    low, high = column.bounds or (float(column.values.min()), float(column.values.max()))
    rough = (high - low or 1.0) / (_STEPS - 2)
    power = _power_of_ten(rough)
    unit = power * next((factor for factor in (1, 2, 5) if power * factor >= rough), 10)
    return float(f"{(math.floor(low / unit) + step) * unit:.12g}")


def _examples(column: Column) -> list[Any]:
    """A row for each category: the most common, the rarest, and so on inwards."""
    if column.values.dtype.kind == "b":
        return [True, False]
    rows, counts = column.first_rows()
    ranked = rows[np.argsort(-counts, kind="stable")].tolist()
    inwards = [row for ends in zip(ranked, reversed(ranked), strict=True) for row in ends]
    return [Row(row) for row in list(dict.fromkeys(inwards))[:_MOST_CATEGORIES]]
