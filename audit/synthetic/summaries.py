"""The statistics of many fits on both tables of a game, and how far the target moves them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from dpaudit.attacks.outputs import features
from dpaudit.attacks.outputs.events import Choice, Event, best_event, binning_for
from dpaudit.attacks.outputs.features import (
    Feature,
    Floats,
    Key,
    Kind,
    Sides,
    features_of,
    joined_sides,
)
from dpaudit.attacks.outputs.views import Single, View
from dpaudit.attacks.synthetic.summary import Of, Statistic, Summary
from dpaudit.audit.core.ranks import rank_plot
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.render.figures import Grid, Plot
from dpaudit.audit.synthetic.domain import Values
from dpaudit.audit.synthetic.games import TargetGame

ROWS = Statistic(Of.ROWS)
ROUNDING = 1e-6
"""Statistics that differ by less are equal."""
FEWEST_FITS = 6
"""On each side, to measure sensitivity."""
_SHOWN = 3
_OF_COLUMNS = (Of.LIKE, Of.MISSING, Of.MEAN, Of.SPREAD, Of.LEAST, Of.GREATEST, Of.FOREIGN)


@dataclass(frozen=True, eq=False)
class Summaries:
    """Side 0 has the target. A statistic is NaN in the fits that did not give it."""

    game: TargetGame
    values: Values
    sides: Sides

    @property
    def fits(self) -> int:
        """On each side."""
        return self.sides[0].runs

    @cached_property
    def summary(self) -> Summary:
        return self.game.tables(self.values)[0].summary

    @cached_property
    def statistics(self) -> list[Statistic]:
        return statistics_in(features_of(self.sides))

    @cached_property
    def is_constant(self) -> bool:
        """Whether each table gave the same output at every fit."""
        return self.fits > 1 and all(
            np.isnan(side).all() or np.ptp(side) <= ROUNDING
            for statistic in self.statistics
            for side in self[statistic]
        )

    @property
    def has_failures(self) -> bool:
        """Whether any fit gave no table."""
        return bool(np.isnan(self[ROWS]).any())

    def __getitem__(self, statistic: Statistic) -> tuple[Floats, Floats]:
        feature = feature_of(statistic)
        return self.sides[0].column(feature), self.sides[1].column(feature)

    def __add__(self, other: "Summaries") -> "Summaries":
        return Summaries(self.game, self.values, joined_sides([self.sides, other.sides]))

    def best_event(self, feature: Feature, goal: Goal, caution: float) -> Choice:
        """The best attack that reads this feature alone."""
        return best_event_on(Single(feature), self.sides, goal, caution)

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


def best_event_on(view: View, sides: Sides, goal: Goal, caution: float) -> Choice:
    """The best attack that reads this view alone."""
    with np.errstate(all="ignore"):
        ordered = [np.sort(view(side)) for side in sides]
        binning = binning_for(view, ordered, {})
        tallies = np.array([binning.tally_sorted(side) for side in ordered])
        return best_event(binning, tallies, goal.merit, caution)


def feature_of(statistic: Statistic) -> Feature:
    """Where the engine keeps a statistic."""
    return Feature((Key(statistic),), Kind.NUMBER)


def statistics_in(read: Iterable[Feature]) -> list[Statistic]:
    """The inverse of `feature_of`, without features such as the kind of exception."""
    steps = [f.path[0] for f in read if f.kind is Kind.NUMBER and len(f.path) == 1]
    return [Statistic(Of(step.value[0]), step.value[1]) for step in steps if isinstance(step, Key)]


@dataclass(frozen=True)
class Shift:
    """One statistic on one pair of tables."""

    table: str
    statistic: str
    fits: int
    ratio: float | None
    """How far the target moves its mean, in standard deviations. None where there is no spread."""
    ratio_interval: tuple[float, float] | None
    """From Student's t, so it is rough for statistics that are far from normal."""
    shift: None = None
    spread: None = None
    """These two are withheld, since each is a statistic of the real values."""


def describe(event: Event, names: Sequence[Hashable]) -> str:
    """An attack in words, by the statistics that it reads. No threshold is told."""

    def words(feature: Feature) -> str:
        if feature.kind is Kind.SCORE:
            return feature.describe()
        whole = "what the generator returns" if feature.kind is Kind.LABEL else "the whole summary"
        return next((one.describe(names) for one in statistics_in([feature])), whole)

    read = event.binning.view.features
    if read == (feature_of(ROWS),) and event.is_absence:
        return f"the generator gives {'no' if event.inside else 'a'} table"
    name = features.listing(dict.fromkeys(map(words, read)), _SHOWN)
    return event.condition_on(name if event.binning.kind else f"a score of {name}", lambda _: None)


def sensitivity(games: dict[str, Summaries], level: float) -> Section:
    """For each named game, the statistics that the target moves most, against their spread."""
    shifts: list[Shift] = []
    plots: list[Plot] = []
    for table, outputs in games.items():
        moved = _most_moved(outputs) if outputs.fits >= FEWEST_FITS else []
        shifts += (s for one in moved for s in _measured(table, outputs, one, level))
        for statistic in moved[:1] if not plots else ():
            sides = dict(zip(("with the target", "without"), outputs[statistic], strict=True))
            name = statistic.describe(outputs.values.names)
            plots.append(rank_plot("The synthetic tables of both neighbours", name, sides))
    if not shifts:
        return Section({"sensitivity": []}, notes=("Too few fits varied to measure sensitivity.",))
    grid = Grid(
        "Sensitivity: how far one record moves the synthetic table",
        ("Table", "Statistic", "Shift / spread"),
        ((s.table, s.statistic, _ratio(s)) for s in shifts),
        "Spread is the standard deviation from fit to fit. Half of the fits chose the statistics, "
        "and the other half measured them.",
    )
    return Section({"sensitivity": list(map(asdict, shifts))}, (grid,), tuple(plots))


def _most_moved(outputs: Summaries) -> list[Statistic]:
    ratios = {}
    for statistic in outputs.of(*_OF_COLUMNS, Of.ROWS, Of.COPIES, Of.WORDING, Of.CORRELATION):
        shift, spread, _ = _moments(*(side[::2] for side in outputs[statistic]))
        if abs(shift) > ROUNDING:
            ratios[statistic] = abs(shift) / max(spread, ROUNDING)
    return sorted(ratios, key=ratios.__getitem__, reverse=True)[:_SHOWN]


def _measured(
    table: str, outputs: Summaries, statistic: Statistic, level: float
) -> Iterator[Shift]:
    shift, spread, fits = _moments(*(side[1::2] for side in outputs[statistic]))
    if not fits:
        return
    ratio, interval = None, None
    if spread > ROUNDING:
        ratio = shift / spread
        margin = stdtrit(2 * fits - 2, 1 - level / 2) * math.sqrt((2 + ratio**2 / 4) / fits)
        interval = ratio - float(margin), ratio + float(margin)
    name = statistic.describe(outputs.values.names)
    yield Shift(table, name, fits, ratio, interval)


def _moments(member: Floats, other: Floats) -> tuple[float, float, int]:
    member, other = member[~np.isnan(member)], other[~np.isnan(other)]
    if (fits := min(len(member), len(other))) < 2:
        return 0.0, 0.0, 0
    spread = math.sqrt((member.var(ddof=1) + other.var(ddof=1)) / 2)
    return float(member.mean() - other.mean()), spread, fits


def _ratio(shift: Shift) -> str:
    if shift.ratio is None or shift.ratio_interval is None:
        return "no spread"
    return "{:.2f} ({:.2f} to {:.2f})".format(shift.ratio, *shift.ratio_interval)
