"""Attacks that need next to no learning: one statistic against one cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.core.evidence import Counts, Scores
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.synthetic.diagnosis import COPIES, travels_whole
from dpaudit.audit.synthetic.readings import ROWS, Readings
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

HOPELESS = 10**8
"""What `fits_to_refute` gives where no audit could draw enough."""

_ROUNDING, _SEPARATE = 1e-6, 1e-4
_ONE_SIGMA = 0.16
# On both rates, so that a generator right at its claim is doubted in about 1 audit of 300.
_TWO_SIGMAS = 0.025
_QUANTILES = np.array([0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.94, 0.97, 0.99])
_LADDER = np.unique(np.geomspace(2, HOPELESS, 200).round().astype(np.int64))


@dataclass(frozen=True)
class Sign:
    """What an attacker looks for in a synthetic table."""

    kind: str
    """Signs of one kind would only find the same fault again."""
    statistic: Statistic
    cut: float = 0.0
    above: bool = True
    """Otherwise the sign is a statistic at most `cut`, or absent."""
    side: int = 0
    """The table on which it shows."""

    def counts(self, readings: Readings) -> Counts:
        hits = [int(np.sum((side > self.cut) == self.above)) for side in readings[self.statistic]]
        return Counts(hits[self.side], readings.fits, hits[1 - self.side], readings.fits)

    def scores(self, readings: Readings) -> Scores:
        """The statistic at every cut, for a picture."""
        sides = [np.nan_to_num(side, nan=self.cut) for side in readings[self.statistic]]
        first, second = (side if self.above else -side for side in sides)
        return Scores(second, first) if self.side else Scores(first, second)

    def describe(self, readings: Readings) -> str:
        if self.kind == "failure":
            return "the generator gives no table"
        name = self.statistic.describe(readings.stock.names)
        # Any other cut was learnt from outputs, and may tell of the real values behind them.
        cut = "0" if self.kind == "value" else "a threshold"
        return f"{name} is {'above' if self.above else 'at most'} {cut}"


def gross_signs(readings: Readings) -> Iterator[Sign]:
    """Whatever has so far shown on one table and never on the other."""
    failed = [np.isnan(side).any() for side in readings[ROWS]]
    if failed[0] != failed[1]:
        yield Sign("failure", ROWS, -1, above=False, side=int(failed[1]))
        return
    yield from _apart(readings, "size", [ROWS])
    yield from _apart(readings, "header", [Statistic(Of.HEADER)])
    unknown = readings.stock.undeclared(readings.pair.target)
    appearing = [
        statistic
        for statistic in (*readings.of(Of.LIKE), COPIES, *readings.of(Of.EQUAL, Of.WORDING))
        if readings.seen(statistic)[0] >= 1 / 8 and not readings.seen(statistic)[1]
    ]
    if readings.is_constant and not travels_whole(readings):
        appearing = [s for s in appearing if s.columns and s.columns[0] in unknown]
    if appearing:
        yield Sign("value", max(appearing, key=lambda statistic: readings.seen(statistic)[0]))
    if readings.is_constant:
        yield from _apart(readings, "seed", [s for s in readings.statistics if s != ROWS])
        return
    for statistic in readings.of(Of.PILED):
        # Bins that are cut at quantiles collapse on a constant table, until the target comes.
        if not readings.seen(statistic)[0] and readings.mean(statistic)[1] > 0.1:
            yield Sign("value", statistic, side=1)
    yield from _parted(readings)


def counting_sign(readings: Readings, goal: Goal) -> Sign | None:
    """A cut on the target's estimated count, if one looks as if it could beat the claim."""
    signs = []
    for statistic in readings.of(Of.COUNTED, Of.COUNTED_WIDELY, Of.COUNTED_FREELY):
        cuts = np.nanquantile(np.hstack(readings[statistic]), _QUANTILES).round(2)
        # Between two hundredths, so that no cut lies on a value that many fits share.
        for cut in np.unique([cuts - 0.005, cuts + 0.005]).round(3).tolist():
            signs += [Sign("count", statistic, cut), Sign("count", statistic, cut, False, 1)]
    if not signs:
        return None
    counts = [sign.counts(readings) for sign in signs]
    merits = goal.merit(
        rate_lower([one.true_positives for one in counts], readings.fits, _ONE_SIGMA),
        rate_upper([one.false_positives for one in counts], readings.fits, _ONE_SIGMA),
    )
    return signs[merits.argmax()] if merits.max() > 0.9 * goal.bar else None


def fits_to_refute(curve: Curve, rate: float, level: float) -> int:
    """Fits on each side, for a sign at this rate on one table that never shows on the other."""
    tpr = rate_lower(np.floor(rate * _LADDER), _LADDER, level / 2)
    enough = tpr > curve.tpr(rate_upper(0, _LADDER, level / 2))
    return int(_LADDER[enough.argmax()]) if enough.any() else HOPELESS


def seems_beyond(curve: Curve, tpr: float, fpr: float, fits: int) -> bool:
    """Whether rates that refuted nothing are still too far past the claim to clear it."""
    most = curve.tpr(float(rate_upper(round(fpr * fits), fits, _TWO_SIGMAS)))
    return bool(rate_lower(round(tpr * fits), fits, _TWO_SIGMAS) > most)


def _apart(readings: Readings, kind: str, statistics: list[Statistic]) -> Iterator[Sign]:
    """The first statistic that keeps one value on one table, and another on the other."""
    for statistic in statistics:
        member, other = readings[statistic]
        if np.ptp(member) + np.ptp(other) <= _ROUNDING and abs(member[0] - other[0]) > _SEPARATE:
            cut = float(f"{(member[0] + other[0]) / 2:.10g}")
            yield Sign(kind, statistic, cut, above=bool(member[0] > cut))
            return


def _parted(readings: Readings) -> Iterator[Sign]:
    """The statistic that most often lies beyond all that it is on the other table, if mostly."""
    found = []
    for statistic in [s for s in readings.statistics if s.columns or s == ROWS]:
        sides = readings[statistic]
        for side, sign in product((0, 1), (1, -1)):
            own, edge = sign * sides[side], np.fmax.reduce(sign * sides[1 - side])
            beyond = own[own > edge + _SEPARATE]
            if len(beyond) >= 0.75 * readings.fits:
                clearance = (np.median(beyond) - edge) / (np.nanstd(sides[1 - side]) + _SEPARATE)
                cut = float(f"{sign * (edge + beyond.min()) / 2:.10g}")
                found.append(
                    (len(beyond), clearance, Sign("shift", statistic, cut, sign > 0, side))
                )
    if found:
        yield max(found, key=lambda one: one[:2])[2]
