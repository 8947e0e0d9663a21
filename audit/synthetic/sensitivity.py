"""Empirical sensitivity: how far one record moves each statistic, against its spread over fits."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
from scipy.special import stdtrit

from dpaudit.attacks.outputs.features import Floats
from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.core.ranks import rank_plot
from dpaudit.audit.core.section import Section
from dpaudit.audit.render.figures import Grid, Plot
from dpaudit.audit.synthetic.readings import Readings

FEWEST_FITS = 6
_SHOWN = 3
_ROUNDING = 1e-9
_OF_COLUMNS = (Of.LIKE, Of.MISSING, Of.MEAN, Of.SPREAD, Of.LEAST, Of.GREATEST, Of.FOREIGN)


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


def sensitivity(pairs: dict[str, Readings], level: float) -> Section:
    """For each named pair, the statistics that the target moves most."""
    shifts: list[Shift] = []
    plots: list[Plot] = []
    for table, readings in pairs.items():
        moved = _most_moved(readings) if readings.fits >= FEWEST_FITS else []
        shifts += (s for one in moved for s in _measured(table, readings, one, level))
        for statistic in moved[:1] if not plots else ():
            sides = dict(zip(("with the target", "without"), readings[statistic], strict=True))
            name = statistic.describe(readings.stock.names)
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


def _most_moved(readings: Readings) -> list[Statistic]:
    ratios = {}
    for statistic in readings.of(*_OF_COLUMNS, Of.ROWS, Of.COPIES, Of.WORDING, Of.CORRELATION):
        shift, spread, _ = _moments(*(side[::2] for side in readings[statistic]))
        if abs(shift) > _ROUNDING:
            ratios[statistic] = abs(shift) / max(spread, _ROUNDING)
    return sorted(ratios, key=ratios.__getitem__, reverse=True)[:_SHOWN]


def _measured(
    table: str, readings: Readings, statistic: Statistic, level: float
) -> Iterator[Shift]:
    shift, spread, fits = _moments(*(side[1::2] for side in readings[statistic]))
    if not fits:
        return
    ratio, interval = None, None
    if spread > _ROUNDING:
        ratio = shift / spread
        margin = stdtrit(2 * fits - 2, 1 - level / 2) * math.sqrt((2 + ratio**2 / 4) / fits)
        interval = ratio - float(margin), ratio + float(margin)
    name = statistic.describe(readings.stock.names)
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
