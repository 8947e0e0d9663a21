"""Outputs of any shape, as named columns of numbers."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MOST_FEATURES = 2048
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
KEY_ORDER = ".keys()"
"""The last step of the place whose label says in what order a mapping has its keys."""


class Kind(StrEnum):
    """What a column says about one place in the output."""

    NUMBER = auto()
    FLAG = auto()
    LABEL = auto()
    """Text, None, NaN, infinity or an exception, as a code that has no order."""
    LENGTH = auto()
    TALLY = auto()
    TOTAL = auto()
    LEAST = auto()
    GREATEST = auto()
    LOWEST_BIT = auto()
    TRAILING_ZEROS = auto()
    EXPONENT = auto()
    MICROSECONDS = auto()
    SCORE = auto()
    """That of a user's attack, whose name is the path."""


_WORDS = {
    Kind.LENGTH: "the length of {}",
    Kind.TALLY: "the count of {}",
    Kind.TOTAL: "the sum of {}",
    Kind.LEAST: "the least of {}",
    Kind.GREATEST: "the greatest of {}",
    Kind.LOWEST_BIT: "the exponent of the lowest set bit of {}",
    Kind.TRAILING_ZEROS: "the number of trailing zero bits of {}",
    Kind.EXPONENT: "the binary exponent of {}",
    Kind.MICROSECONDS: "the running time in µs",
}


class Unread(Enum):
    """A part of an output that no feature covers."""

    ORDER = "order"
    LATE_ITEMS = "late items"
    PRIVATE = "private"


class Key(NamedTuple):
    """A step into a mapping. In a path, an int is a position and a str is shown as it is."""

    value: Any


Path = tuple[Key | int | str, ...]


class Feature(NamedTuple):
    """One column: a place in the output, and what is read there."""

    path: Path
    kind: Kind

    @property
    def place(self) -> str:
        """Such as `output['total']`. Its keys may come from records, so it is for no report."""
        return "output" + "".join(map(step_words, self.path))

    def describe(self, place: str | None = None) -> str:
        """What is read there, with the place in full or by another name."""
        if self.kind is Kind.SCORE:
            return f"the score of the attack {self.path[0]}"
        return _WORDS.get(self.kind, "{}").format(place or self.place)

    @property
    def is_key_order(self) -> bool:
        return self.path[-1:] == (KEY_ORDER,)


def step_words(step: Key | int | str) -> str:
    if isinstance(step, Key):
        return f"[{shortened(step.value)}]"
    return step if isinstance(step, str) else f"[{step}]"


def shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listing(names: Iterable[str], most: int) -> str:
    """At most this many names, as in "a, b and 7 more"."""
    few = list(names)
    if len(few) > most:
        few[most - 1 :] = [f"{len(few) - most + 1:,} more"]
    return " and ".join(filter(None, (", ".join(few[:-1]), few[-1])))


class Special(NamedTuple):
    """An output that is neither a number nor text, such as "None" or "NaN"."""

    words: str
    failed: bool = True
    """False for a proper value, such as a member of an enum."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Many outputs. A column is NaN in the runs whose output has nothing at that place."""

    runs: int
    columns: dict[Feature, Floats]
    labels: dict[float, str | Special] = field(default_factory=dict)
    """What the codes in label columns stand for."""
    size: float = 1.0
    """How many values an output holds on average, including those that were left out."""
    unread: frozenset[Unread] = frozenset()

    def column(self, feature: Feature) -> Floats:
        found = self.columns.get(feature)
        return np.full(self.runs, np.nan) if found is None else found

    def present(self, feature: Feature) -> Floats:
        """The column without its gaps."""
        column = self.column(feature)
        gaps = np.isnan(column)
        return column[~gaps] if gaps.any() else column

    def matrix(self, features: Sequence[Feature]) -> Floats:
        """One row per feature."""
        return np.array([self.column(feature) for feature in features]).reshape(-1, self.runs)

    def take(self, runs: slice | NDArray[Any]) -> "Sample":
        count = len(range(self.runs)[runs]) if isinstance(runs, slice) else len(runs)
        columns = {feature: column[runs] for feature, column in self.columns.items()}
        return Sample(count, columns, self.labels, self.size)

    def same_as(self, other: "Sample") -> bool:
        return self.columns.keys() == other.columns.keys() and all(
            np.array_equal(column, other.columns[feature], equal_nan=True)
            for feature, column in self.columns.items()
        )

    @property
    def is_constant(self) -> bool:
        """Whether every run gave the same output."""
        return self.take(slice(1, None)).same_as(self.take(slice(-1)))

    @property
    def failure(self) -> tuple[str, float]:
        """The commonest of the outputs that are no value, in words, and its share of the runs."""
        shares = (
            (label.words, float(np.mean(column == code)))
            for code, label in self.labels.items()
            if isinstance(label, Special) and label.failed
            for feature, column in self.columns.items()
            if feature.kind is Kind.LABEL
        )
        return max((("", 0.0), *shares), key=lambda one: one[1])

    def without(self, features: Collection[Feature]) -> "Sample":
        kept = {
            feature: column for feature, column in self.columns.items() if feature not in features
        }
        return replace(self, columns=kept)


Sides = tuple[Sample, Sample]
"""The outputs on each table of a pair."""


def features_of(samples: Iterable[Sample]) -> list[Feature]:
    """Every feature that any of the samples has, in a fixed order."""
    return list(dict.fromkeys(feature for sample in samples for feature in sample.columns))


def joined(samples: Sequence[Sample]) -> Sample:
    """The samples, one after another. Of too many features, the rarest are left out."""
    if len(samples) == 1:
        return samples[0]
    shared = Counter(feature for sample in samples for feature in sample.columns)
    features = list(shared)
    if len(features) > MOST_FEATURES:
        features = [feature for feature, _ in shared.most_common(MOST_FEATURES)]
    return Sample(
        sum(sample.runs for sample in samples),
        {f: np.concatenate([sample.column(f) for sample in samples]) for f in features},
        {code: label for sample in samples for code, label in sample.labels.items()},
        max(sample.size for sample in samples),
    )


def joined_sides(parts: Iterable[Sides]) -> Sides:
    """The same, for each table of a pair."""
    first, second = zip(*parts, strict=True)
    return joined(first), joined(second)


def one_side_fails(sides: Sides) -> bool:
    """Whether one side mostly gives an exception, None or NaN, and the other never does."""
    rates = sorted(side.failure[1] for side in sides)
    return rates[0] == 0 and rates[1] > 0.5


def resolution(*columns: Floats) -> float:
    """The difference below which two values of a feature may differ by rounding alone.

    Two correct sums of the same numbers can differ in their last bits. An ordinary attack never
    separates values this close, so it cannot become a floating-point attack by accident.
    """
    step, spreads = 1e-9, []
    for column in columns:
        values = np.sort(column[:: max(1, len(column) // 256)])
        values = values[: np.searchsorted(values, np.inf)]
        if not len(values):
            continue
        low, high = values[len(values) // 10], values[-1 - len(values) // 10]
        fits = max(-values[0], values[-1]) <= _LARGEST_SINGLE
        single = fits and (values.astype(np.float32) == values).all() and (values * 64 % 1).any()
        step = max(step, (1e-5 if single else 1e-12) * max(abs(low), abs(high)))
        spreads.append(high - low)
    # The odd factor keeps a cut that is moved by one step off every round number.
    return float(max(step, 1e-6 * min(spreads, default=0.0))) * 0.7310585786


def low_bits(sample: Sample) -> Sample:
    """Where the bits of each number end, which shows the grid on which noise was added.

    Haney et al., "Precision-based attacks and interval refining" (2022): 1 + noise is always a
    multiple of 2^-53, while 0 + noise need not be.
    """
    columns = {}
    for (path, kind), column in sample.columns.items():
        if kind is not Kind.NUMBER:
            continue
        usable = np.abs(column) > 0
        fraction, exponent = np.frexp(np.where(usable, column, 1.0))
        mantissa = (np.abs(fraction) * 2.0**53).astype(np.int64)
        zeros = np.frexp((mantissa & -mantissa).astype(np.float64))[1] - 1
        for reading, values in (
            (Kind.LOWEST_BIT, exponent - 53 + zeros),
            (Kind.TRAILING_ZEROS, zeros),
            (Kind.EXPONENT, exponent),
        ):
            columns[Feature(path, reading)] = np.where(usable, values, np.nan)
    return Sample(sample.runs, columns, size=sample.size)
