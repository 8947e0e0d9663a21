"""Learns, from the outputs on two neighbours, views that combine several features."""

from collections.abc import Iterator, Sequence

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Floats, Kind, Sides, resolution
from dpaudit.attacks.outputs.views import (
    Increments,
    Likelihood,
    Linear,
    Lookup,
    Quadratic,
    Remainder,
    Standardised,
    View,
    differenced,
    grid_cells,
)

_FEW_VALUES = 24
_MOST_LINEAR, _MOST_QUADRATIC, _MOST_CELLS = 256, 16, 48
_FITTING_VALUES = 1 << 20
_SIGNIFICANT = 3.0


def fit_views(
    sides: Sides, features: Sequence[Feature], shifts: dict[Feature, float]
) -> Iterator[View]:
    """Views learnt from `sides`. `features` come strongest first.

    `shifts` holds the differences between the two sides that are known exactly.
    """
    if not features:
        return
    yield from _lookups(sides, features[:_MOST_CELLS])
    yield from _remainders(sides, features[0])
    summaries = (Kind.LABEL, Kind.TOTAL, Kind.LEAST, Kind.GREATEST)
    numeric = [feature for feature in features if feature.kind not in summaries]
    if len(numeric) < 2:
        return
    runs = slice(max(64, _FITTING_VALUES // len(numeric)))
    sides = sides[0].take(runs), sides[1].take(runs)
    inputs = _inputs(sides, numeric)
    yield from _likelihoods(inputs, sides, shifts)
    enough = max(2, min(sides[0].runs, sides[1].runs) // 4)
    yield _linear(inputs.first(min(_MOST_LINEAR, enough)), sides)
    yield _quadratic(inputs.first(min(_MOST_QUADRATIC, enough)), sides)


def increment_views(sides: Sides, features: Sequence[Feature]) -> Iterator[View]:
    """Likelihoods of the increments, if they vary less than the numbers do."""
    numbers = tuple(feature for feature in features if feature.kind is Kind.NUMBER)
    if len(numbers) < 3:
        return
    last, before = (sides[0].column(feature) for feature in numbers[:-3:-1])
    if (last - before).std() < 0.9 * last.std():
        steps = differenced(sides[0], numbers), differenced(sides[1], numbers)
        views = fit_views(steps, numbers, {})
        yield from (Increments(numbers, view) for view in views if isinstance(view, Likelihood))


def _inputs(sides: Sides, features: Sequence[Feature]) -> Standardised:
    rows = []
    for feature in features:
        seen = [side.present(feature)[:2048] for side in sides]
        step = resolution(*seen)
        pooled = np.concatenate(seen) if len(seen[0]) + len(seen[1]) else np.zeros(1)
        rows.append((pooled.mean(), step, max(pooled.std(), 1000 * step)))
    centre, steps, scale = np.array(rows).T[:, :, None]
    return Standardised(tuple(features), centre, steps, scale)


def _covariance(inputs: Standardised, values: Floats) -> Floats:
    floor = 1e-10 + (inputs.step / inputs.scale).ravel() ** 2
    return np.asarray(np.cov(values, bias=True) + np.diag(floor))


def _linear(inputs: Standardised, sides: Sides) -> Linear:
    first, second = map(inputs.filled, sides)
    covariance = _covariance(inputs, first) + _covariance(inputs, second)
    weights = np.linalg.solve(covariance, first.mean(axis=1) - second.mean(axis=1))
    return Linear(inputs, weights / max(np.abs(weights).max(), 1e-300))


def _quadratic(inputs: Standardised, sides: Sides) -> Quadratic:
    values = [inputs.filled(side) for side in sides]
    ridge = 1e-6 * np.eye(len(inputs.features))
    first, second = (np.linalg.inv(_covariance(inputs, side) + ridge) for side in values)
    weights = first @ values[0].mean(axis=1) - second @ values[1].mean(axis=1)
    return Quadratic(inputs, weights, (second - first) / 2)


def _likelihoods(
    inputs: Standardised, sides: Sides, shifts: dict[Feature, float]
) -> Iterator[View]:
    """One that trusts every difference, for a leak spread thin, and one for the clear ones."""
    moments = [_moments(inputs(side)) for side in sides]
    (seen, mean, spread), (other_seen, other_mean, other_spread) = moments
    error = np.sqrt(1 / seen + 1 / other_seen)
    pooled = (spread + other_spread) / 2
    known = np.array([[shifts.get(f, np.nan)] for f in inputs.features]) / inputs.scale
    shift = np.where(np.isnan(known), mean - other_mean, known)
    clear = ~np.isnan(known) | (np.abs(shift) > _SIGNIFICANT * 1.4 * pooled * error)
    wider = np.abs(np.log(spread / other_spread)) > _SIGNIFICANT * error
    spreads = np.where(wider, spread, pooled), np.where(wider, other_spread, pooled)
    absent = [
        (side.runs - m[0] + 2) / (side.runs + 2) for side, m in zip(sides, moments, strict=True)
    ]
    middle, absence = (mean + other_mean) / 2, np.log(absent[0] / absent[1])
    for trusted in (shift, shift * clear)[: 1 if clear.all() or not clear.any() else 2]:
        yield Likelihood(inputs, (middle + trusted / 2, middle - trusted / 2), spreads, absence)


def _moments(values: Floats) -> tuple[Floats, Floats, Floats]:
    """For each row: how many values there are, their mean, and their mean absolute deviation."""
    present = ~np.isnan(values)
    seen = np.maximum(present.sum(axis=1, keepdims=True), 1).astype(np.float64)
    mean = np.where(present, values, 0.0).sum(axis=1, keepdims=True) / seen
    deviation = np.where(present, np.abs(values - mean), 0.0).sum(axis=1, keepdims=True) / seen
    return seen, mean, np.maximum(deviation, 1e-3)


def _lookups(sides: Sides, features: Sequence[Feature]) -> Iterator[View]:
    """One on the pattern of discrete values and gaps, and grids on the strongest features."""
    runs = sides[0].runs + sides[1].runs
    values = {f: np.sort(np.concatenate([s.present(f)[:4096] for s in sides])) for f in features}
    atoms = {f: _tops(values[f]) for f in features}
    few = {f for f in features if len(atoms[f]) <= min(_FEW_VALUES, len(values[f]) / 2)}
    pattern = [f for f in features if f in few or any(len(s.present(f)) < s.runs for s in sides)]
    if len(pattern) > 1:
        yield _lookup(sides, pattern, [atoms[f] if f in few else np.empty(0) for f in pattern])
    strongest = features[0]
    if 2 < len(atoms[strongest]) < 0.7 * len(values[strongest]):
        yield _lookup(sides, [strongest], [atoms[strongest]])
    for count in (2, 3):
        chosen = features[:count]
        if len(chosen) == count and not few.issuperset(chosen):
            bins = int(np.clip((runs / 100) ** (1 / count), 2, _FEW_VALUES))
            cuts = [atoms[f] if f in few else _quantiles(values[f], bins) for f in chosen]
            yield _lookup(sides, chosen, cuts)


def _tops(ordered: Floats) -> Floats:
    """A cut just above each distinct value."""
    step = resolution(ordered)
    return np.asarray(ordered[np.diff(ordered, append=np.inf) > 2 * step] + step)


def _quantiles(ordered: Floats, bins: int) -> Floats:
    if not len(ordered):
        return ordered
    return np.unique(ordered[np.arange(1, bins) * len(ordered) // bins]) + resolution(ordered)


def _lookup(sides: Sides, features: Sequence[Feature], cuts: Sequence[Floats]) -> Lookup:
    found = [grid_cells(side, features, cuts) for side in sides]
    cells, at = np.unique(np.concatenate(found), return_inverse=True)
    first, second = (
        np.bincount(part, minlength=len(cells)) for part in np.split(at, [sides[0].runs])
    )
    # Rare cells are drawn towards 0, so that the ends of the scale hold the cells that matter.
    prior = 1 + np.sqrt(len(at) / len(cells))
    return Lookup(tuple(features), tuple(cuts), cells, np.log((first + prior) / (second + prior)))


def _remainders(sides: Sides, feature: Feature) -> Iterator[View]:
    if feature.kind is not Kind.NUMBER:
        return
    values = np.unique(sides[1].present(feature)[:2048])
    if len(values) < 8:
        return
    step = max(resolution(values[:1]), resolution(values[-1:]))
    gaps = np.diff(values)
    for period in (2.0, 1.0, gaps[gaps > step].min(initial=np.inf)):
        turns = (values - values[0]) / period
        if 2000 * step < period < np.inf and np.abs(turns - np.round(turns)).max() < 1e-4:
            yield Remainder(feature, float(values[0]), float(period))
            return
