"""The statistics of many fits on both tables of a pair."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Floats, Key, Kind, Sides, features_of, joined
from dpaudit.attacks.synthetic.summary import Of, Statistic, Summary
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.synthetic.neighbours import TargetPair
from dpaudit.audit.synthetic.stock import Stock

ROWS = Statistic(Of.ROWS)
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Readings:
    """Side 0 has the target. A statistic is NaN in the fits that did not give it."""

    pair: TargetPair
    stock: Stock
    sides: Sides

    @property
    def fits(self) -> int:
        """On each side."""
        return self.sides[0].runs

    @cached_property
    def summary(self) -> Summary:
        return self.pair.tables(self.stock)[0].summary

    @cached_property
    def statistics(self) -> list[Statistic]:
        return statistics_in(features_of(self.sides))

    @cached_property
    def is_constant(self) -> bool:
        """Whether each table gave the same output at every fit."""
        return self.fits > 1 and all(
            np.isnan(side).all() or np.ptp(side) <= _ROUNDING
            for statistic in self.statistics
            for side in self[statistic]
        )

    def __getitem__(self, statistic: Statistic) -> tuple[Floats, Floats]:
        feature = feature_of(statistic)
        return self.sides[0].column(feature), self.sides[1].column(feature)

    def __add__(self, other: "Readings") -> "Readings":
        first, second = (joined(both) for both in zip(self.sides, other.sides, strict=True))
        return Readings(self.pair, self.stock, (first, second))

    def seen(self, statistic: Statistic) -> tuple[float, float]:
        """The share of fits on each side in which a statistic is above 0."""
        first, second = (float(np.mean(side > 0)) for side in self[statistic])
        return first, second

    def mean(self, statistic: Statistic) -> tuple[float, float]:
        """On each side, counting what is absent as 0."""
        first, second = (float(np.nan_to_num(side).mean()) for side in self[statistic])
        return first, second

    def of(self, *kinds: Of) -> list[Statistic]:
        return [statistic for statistic in self.statistics if statistic.of in kinds]


def read(session: Sampler, pair: TargetPair, fits: int, stage: str) -> Readings:
    """Fresh, independent fits: this many on each table."""
    sides = session.outputs(pair, fits, session.budget, stage)
    return Readings(pair, session.pilot.subject.data, sides)


def feature_of(statistic: Statistic) -> Feature:
    """Where the mechanism search keeps a statistic."""
    return Feature((Key(statistic),), Kind.NUMBER)


def statistics_in(features: Iterable[Feature]) -> list[Statistic]:
    """The inverse of `feature_of`, without features such as the kind of exception."""
    steps = [f.path[0] for f in features if f.kind is Kind.NUMBER and len(f.path) == 1]
    return [Statistic(Of(step.value[0]), step.value[1]) for step in steps if isinstance(step, Key)]
