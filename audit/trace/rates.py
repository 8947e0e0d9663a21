"""The best attack on a pair's model, with a lower bound on its TPR and an upper one on its FPR.

The attack gives each readout a whole score, adds them up and compares the sum with a threshold.
Scores are rounded likelihood ratios. Rounding makes the attack weaker, and never its rates wrong.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, product
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.trace.distributions import FAR, GAUSSIAN
from dpaudit.audit.trace.fitting import Readout
from dpaudit.audit.trace.laws import Affine, Law, Stepped
from dpaudit.audit.trace.outputs import apart
from dpaudit.audit.trace.pair_model import PairModel
from dpaudit.theory.checks import Floats

# They are evenly spaced for a Gaussian.
_CUT_LEVELS = FAR * np.sign(_even := np.linspace(-1, 1, 241)) * _even**2
_SCORES, _MOST_SCORES, _NEGLIGIBLE = 128, 1024, 1e-60
# Beyond this many unlike readouts the attack leaves out the rest, or pools Gaussian ones.
_MOST_KINDS = 300
_TIE = 1e-3
# Of an exact value: a little more than floating point may move it. Of a chance: its rounding error.
_ATOM, _EPSILON = 4e-9, 1e-15
# The log ratio of an output that the other table never gives, short of the model's grain.
_CONCLUSIVE = 30
# Of a readout's move. With more doubt in its offsets, finding no attack says too little.
_MOST_DOUBT = 0.025


class ScoredCells(NamedTuple):
    """One readout's values in order of suspicion. There is a row for each branch of each table."""

    tails: Floats
    """The chance of each cell or a later one: at least for members, and at most for others."""
    rates: Floats
    """The same for all branches together: the TPR, and then the FPR."""
    ratios: Floats
    """The log likelihood ratio of each cell."""
    top: int
    """The cell from which on the whole tail has the largest ratio."""
    gain: float
    """That ratio's logarithm."""
    merit: float


@dataclass
class ModelAttack:
    """For one of the tables as the member's."""

    tpr: Floats
    fpr: Floats
    """At each threshold, without the model's grain."""
    readouts: dict[Readout, list[Law]]
    cells: dict[Readout, ScoredCells]
    pure_epsilon: float
    """That of all readouts being in their tails at once, however rare that is."""
    is_best: bool


def attacks(
    model: PairModel, largest_score: float, *, noisy_only: bool = False
) -> Iterator[ModelAttack]:
    """One for each order of the tables, and another where thresholds may not be the best."""
    readouts = model.readouts()
    if noisy_only:
        readouts = {n: own for n, own in readouts.items() if any(law.draws for law in own)}
    is_sharp = all(map(_is_sharp, readouts.values()))
    readouts = _pooled({name: own for name, own in readouts.items() if _may_differ(own)})
    sides = np.repeat([0, 1], list(map(len, model.sides)))
    kinds = {name: _kind(laws) for name, laws in readouts.items()}
    for by_ratio, member in product({False, any(map(_is_uneven, readouts.values()))}, (1, 0)):
        is_member = sides == member
        weights = np.where(is_member, *np.array([(fit.least, fit.most) for fit in model.fits]).T)
        known: dict[Hashable, ScoredCells] = {}
        cells = {}
        for name, laws in readouts.items():
            if (kind := kinds[name]) not in known and len(known) < _MOST_KINDS:
                mix = np.array([weights * is_member, weights * ~is_member])
                tails = _tails(laws, is_member, mix, model.grain, by_ratio=by_ratio)
                known[kind] = _cells(tails, mix, model.grain, largest_score)
            if kind in known:
                cells[name] = known[kind]
        is_best = len(cells) == len(readouts) and is_sharp
        # A rare output that gives the record away may share its draw with a more telling one.
        rare = {name for name, one in cells.items() if one.gain > _CONCLUSIVE}
        for first in (set(), rare) if rare and len(rare) < len(cells) else (set(),):
            kept = _independent(cells, readouts, first)
            times = Counter(map(id, kept.values()))
            distinct = [(one, times[id(one)]) for one in known.values() if id(one) in times]
            rows = len(sides)
            alone = [one.tails for one in islice(kept.values(), 1)]
            tails = np.column_stack([_summed(distinct, rows), _all_at_top(distinct, rows), *alone])
            tpr, fpr = ((weights * own) @ tails for own in (is_member, ~is_member))
            gain = sum(one.gain * n for one, n in distinct) if rows == 2 else 0.0
            chosen = {name: readouts[name] for name in kept}
            yield ModelAttack(tpr, np.minimum(fpr, 1.0), chosen, kept, gain, is_best)


def _may_differ(laws: list[Law]) -> bool:
    first = laws[0]
    if isinstance(first, Stepped):
        return not all(
            isinstance(law, Stepped)
            and np.array_equal(law.low, first.low)
            and not apart(law.values, first.values).any()
            for law in laws
        )
    return not all(
        isinstance(law, Affine)
        and law.distribution == first.distribution
        and math.isclose(law.slope, first.slope, rel_tol=1e-3)
        and law.low <= first.high
        and first.low <= law.high
        for law in laws
    )


def _is_sharp(laws: list[Law]) -> bool:
    """Whether thresholds can read all that there is, and the fit has left little of it in doubt."""
    lines = [law for law in laws if isinstance(law, Affine)]
    offsets = [law.offset for law in lines]
    for law in lines:
        # Whole noise that is shifted by a fraction shows in the fraction.
        shift = (law.offset - offsets[0]) / law.slope if law.slope and law.distribution.whole else 0
        room = max(_MOST_DOUBT * (max(offsets) - min(offsets)), _TIE * abs(law.slope))
        if abs(shift - round(shift)) > _TIE or law.high - law.low > room:
            return False
    return True


def _pooled(readouts: dict[Readout, list[Law]]) -> dict[Readout, list[Law]]:
    """Very many Gaussian readouts as their best weighted sum."""
    plain: dict[Readout, Any] = {
        name: laws
        for name, laws in readouts.items()
        if len(laws) == 2
        if all(
            isinstance(law, Affine)
            and law.distribution is GAUSSIAN
            and len(law.draws) == 1
            and law.top - law.bottom > 20 * abs(law.slope)
            for law in laws
        )
    }
    draws = [{laws[side].draws for laws in plain.values()} for side in (0, 1)]
    if len(plain) <= _MOST_KINDS or any(len(own) < len(plain) for own in draws):
        return readouts
    slopes, lows, highs, grids = np.array([[law[1:5] for law in own] for own in plain.values()]).T
    middles, errors = (lows + highs - grids) / 2, (highs - lows + grids) / 2
    factors = (middles[1] - middles[0]) / slopes[0] ** 2
    sums: list[Law] = []
    for side, own in enumerate(draws):
        offset, error = factors @ middles[side], np.abs(factors) @ errors[side]
        slope, used = float(np.linalg.norm(factors * slopes[side])), tuple(draw for (draw,) in own)
        sums.append(
            Affine(GAUSSIAN, slope, offset - error, offset + error, 0, -np.inf, np.inf, used)
        )
    rest = {name: laws for name, laws in readouts.items() if name not in plain}
    return {("sum", -1): sums, **rest}


def _kind(laws: list[Law]) -> Hashable:
    """Equal for readouts that are the same but for a shift of all, to 1 part in 10⁴ of the move."""
    lines = [law for law in laws if isinstance(law, Affine)]
    if len(lines) < len(laws):
        if lines:
            return id(laws)
        return tuple(one.tobytes() for law in laws for one in map(np.asarray, law[:3]))
    first = lines[0]
    origin = round(first.low / first.grid) * first.grid if first.grid else first.low
    unit = 2.0 ** math.frexp((abs(lines[-1].low - first.low) or abs(first.slope)) / 2e4)[1]
    offsets = [(end - origin + unit / 2) // unit for law in lines for end in (law.low, law.high)]
    ends = [f"{end - origin:.5g}" for law in lines for end in (law.bottom, law.top)]
    return (
        unit,
        *offsets,
        *ends,
        *((one.distribution, f"{one.slope:.7g}", one.grid) for one in lines),
    )


def _is_uneven(laws: list[Law]) -> bool:
    """Whether its ratio may rise and fall, as that of one line that is shifted never does."""
    lines = [law for law in laws if isinstance(law, Affine)]
    shapes = {(law.distribution, f"{law.slope:.3g}") for law in lines}
    return bool(lines) and (len(laws) > 2 or len(lines) < 2 or len(shapes) > 1)


def _tails(laws: list[Law], is_member: Any, mix: Floats, grain: float, *, by_ratio: bool) -> Floats:
    if not any(isinstance(law, Affine) for law in laws):
        return _by_value(laws, is_member, mix, grain)
    if by_ratio and _is_uneven(laws):
        return _by_ratio(laws, is_member, mix, grain)
    return _by_size(laws, is_member, mix)


def _cells(tails: Floats, mix: Floats, grain: float, largest: float) -> ScoredCells:
    members, others = mix @ -np.diff(tails, append=0.0).clip(max=0.0)
    ratios = np.log(members + grain) - np.log(others + grain)
    above = mix @ tails
    # Past its peak a ratio falls only because the chances near the grain.
    upper = np.flatnonzero(above[0] <= 0.5)
    if len(upper):
        peak = upper[np.argmax(ratios[upper])]
        ratios[peak:] = ratios[peak]
    # The score must rise with the cell, or bounds on tails would not bound the sum's.
    # A cell without members takes the next one's score, unless it lies before all that have some.
    filled = members > 1e3 * grain
    ratios = np.where(filled | ~filled.cumsum().astype(bool), ratios, np.inf)
    ratios = np.minimum.accumulate(ratios[::-1])[::-1]
    ratios = np.minimum(ratios, np.max(ratios, where=np.isfinite(ratios), initial=0.0))
    reach = min(max(ratios[-1], 1e-12), largest)
    with np.errstate(divide="ignore"):
        gains = np.log(np.maximum(above[0] - grain, 0.0)) - np.log(above[1] + 1e3 * grain)
    top = int(np.argmax(gains >= gains.max() - _TIE * abs(gains.max())))
    merit = float(((np.sqrt(members) - np.sqrt(others)) ** 2).sum())
    return ScoredCells(
        tails, above, ratios.clip(-reach, reach), top, max(float(gains[top]), 0.0), merit
    )


def _by_value(laws: Sequence[Any], is_member: Any, mix: Floats, grain: float) -> Floats:
    values = np.concatenate([law.values for law in laws])
    values = values[~np.tril(~apart(values[:, None], values), -1).any(axis=1)]
    chances = np.array(
        [law.chances(values, at_most=not own) for law, own in zip(laws, is_member, strict=True)]
    )
    members, others = mix @ chances
    ordered = chances[:, np.argsort((members + grain) / (others + grain), kind="stable")]
    return _from_certainty(np.cumsum(ordered[:, ::-1], axis=1)[:, ::-1])


def _cuts(laws: list[Law]) -> tuple[Floats, list[float]]:
    """Values that part a readout into cells, and the middle of each law."""
    marks, middles = [], []
    for law in laws:
        if isinstance(law, Affine):
            values = law.distribution.value(_CUT_LEVELS) + 0.5 * law.distribution.whole
            marks.append(np.clip(law.offset + law.slope * values, law.bottom, law.top))
            middles.append(law.offset + law.slope * law.distribution.value(np.zeros(1))[0])
        else:
            middles.append(np.nan_to_num(law.values, nan=-1e300) @ law.low)
    between = np.linspace(max(min(middles), -1e299), max(middles), 18)
    return np.unique(np.concatenate([*marks, between])), middles


def _by_ratio(laws: list[Law], is_member: Any, mix: Floats, grain: float) -> Floats:
    """Cells from anywhere on the line. An exact value among noisy ones has a cell of its own."""
    cuts = _cuts(laws)[0]
    cuts = cuts[:: 1 + len(cuts) // _MOST_SCORES]
    for value in (v for law in laws if isinstance(law, Stepped) for v in law.values):
        if np.isfinite(value):
            room = _ATOM * max(abs(value), 1.0)
            cuts = np.union1d(cuts[np.abs(cuts - value) > room], [value - room, value + room])
    least, most = (
        np.array([[1.0, *law.beyond(cuts, 1, at_most=at_most), 0.0] for law in laws])
        for at_most in (False, True)
    )
    members, others = mix @ -np.diff(least + most).clip(max=0.0)
    ranks = np.argsort(np.argsort((members + grain) / (others + grain), kind="stable"))
    # The cells from each rank on form stretches, whose chances are differences of tails.
    edges = np.diff(
        (ranks >= np.arange(len(ranks))[:, None]).astype(float), prepend=0.0, append=0.0
    )
    starts, ends, rounding = (
        edges.clip(min=0.0).T,
        edges.clip(max=0.0).T,
        _EPSILON * np.abs(edges).T,
    )
    lower = np.maximum.accumulate((least @ (starts - rounding) + most @ ends)[:, ::-1], axis=1)
    upper = np.minimum.accumulate(most @ (starts + rounding) + least @ ends, axis=1)
    return _from_certainty(np.where(is_member[:, None], lower[:, ::-1], upper).clip(min=0.0))


def _by_size(laws: list[Law], is_member: Any, mix: Floats) -> Floats:
    cuts, middles = _cuts(laws)
    sign = -1 if (mix[0] / mix[0].sum() - mix[1] / mix[1].sum()) @ middles < 0 else 1
    tails = [
        law.beyond(cuts[::sign], sign, at_most=not own)
        for law, own in zip(laws, is_member, strict=True)
    ]
    return _from_certainty(np.column_stack([np.ones(len(laws)), tails]))


def _from_certainty(tails: Floats) -> Floats:
    tails[:, 0] = 1.0
    return np.minimum(tails, 1.0)


def _independent(
    cells: dict[Readout, ScoredCells], readouts: dict[Readout, list[Law]], first: set[Readout]
) -> dict[Readout, ScoredCells]:
    """The most telling readouts of which no two share a draw."""
    used: list[set[int]] = [set() for _ in next(iter(readouts.values()), ())]
    kept = {}
    for name in sorted(cells, key=lambda name: (name not in first, -cells[name].merit)):
        pairs = list(zip(used, readouts[name], strict=True))
        if all(own.isdisjoint(law.draws) for own, law in pairs):
            kept[name] = cells[name]
            for own, law in pairs:
                own.update(law.draws)
    return kept


def _all_at_top(distinct: list[tuple[ScoredCells, int]], rows: int) -> Floats:
    chances = [one.tails[:, one.top] ** times for one, times in distinct]
    return np.asarray(np.prod([np.ones(rows), *chances], axis=0))


class _Scores(NamedTuple):
    """The chance of each whole score, in units of 2^`power`, on each row."""

    power: int
    chances: Floats

    def coarser(self, power: int) -> "_Scores":
        starts = np.arange(0, self.chances.shape[1], 2 ** min(power - self.power, 30))
        return _Scores(power, np.add.reduceat(self.chances, starts, axis=1))

    def __add__(self, other: Any) -> Any:
        power = max(self.power, other.power)
        pairs = zip(self.coarser(power).chances, other.coarser(power).chances, strict=True)
        chances = np.array([np.convolve(*pair) for pair in pairs])
        kept = np.flatnonzero(chances.max(axis=0) > _NEGLIGIBLE)
        starts = np.append(0, np.arange(kept[0] + 1, kept[-1] + 1))
        total = _Scores(power, np.add.reduceat(chances, starts, axis=1))
        return total.coarser(power + 1) if len(starts) > _MOST_SCORES else total


def _summed(distinct: list[tuple[ScoredCells, int]], rows: int) -> Floats:
    """The chance that the sum of the scores reaches each threshold."""
    order, waiting = count(), []
    for cells, times in distinct:
        power = math.ceil(math.log2(max(cells.ratios[-1], 1e-12) / _SCORES))
        scores = np.rint((cells.ratios - cells.ratios[0]) / 2.0**power).astype(int)
        masses = -np.diff(cells.tails, append=0.0).clip(max=0.0)
        one = _Scores(power, np.array([np.bincount(scores, row) for row in masses]))
        while times:
            if times & 1:
                waiting.append((one.power, next(order), one))
            if times := times >> 1:
                one += one
    heapq.heapify(waiting)
    while len(waiting) > 1:
        one = heapq.heappop(waiting)[2] + heapq.heappop(waiting)[2]
        heapq.heappush(waiting, (one.power, next(order), one))
    chances = waiting[0][2].chances if waiting else np.ones((rows, 1))
    return np.cumsum(chances[:, ::-1], axis=1)[:, ::-1]
