"""What the outputs on a pair show of the noise: its scale, its shape, and what it fails to hide."""

import math
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Floats, Kind, Sides, features_of, resolution
from dpaudit.audit.core.claim import Claim
from dpaudit.theory.intervals import mu_from_rates

_MOST_RUNS, _EARLY_RUNS = 20_000, 200
_SIGNIFICANT = 4.0
_MOST_RELATED = 64


@dataclass(frozen=True)
class MeasuredNoise:
    """One number of the output, on both tables."""

    feature: Feature
    shift: float
    """How far the pair moves it: a lower bound on its sensitivity."""
    scales: tuple[float, float]
    """Mean absolute deviations. For Laplace noise this is its scale."""
    deviation: float
    shape: str
    """`one-sided`, `bounded`, `Gaussian`, or empty for anything else."""
    moved: bool
    """Whether the shift is more than chance."""
    rescaled: bool
    """Whether the difference in scale is."""
    grid: float
    """The least distance between two of its values."""
    distinct: int
    """How many different values the first few runs gave."""
    is_continuous: bool

    @property
    def scale(self) -> float:
        """That of Laplace noise, or of geometric noise on the grid, with these deviations."""
        deviation = sum(self.scales) / 2
        if not 0 < self.grid < math.inf or not 0 < deviation < 100 * self.grid:
            return deviation
        return self.grid / math.asinh(self.grid / deviation)

    @property
    def is_exact(self) -> bool:
        return self.scale == 0

    @property
    def loss(self) -> float:
        """The ε that Laplace noise of this scale would give for this shift."""
        if not self.moved:
            return 0.0
        return math.inf if self.is_exact else abs(self.shift) / self.scale

    def strain(self, claim: Claim) -> float:
        """The noise that the claim needs for this shift, over the noise that there is."""
        if claim.epsilon is not None and self.shape != "Gaussian":
            return abs(self.shift) / self.scale / max(claim.epsilon, 1e-12)
        return abs(self.shift) / self.deviation / max(_gaussian_separation(claim), 1e-12)


def noises(sides: Sides, shifts: dict[Feature, float]) -> list[MeasuredNoise]:
    """Each number that both sides have, most exposed first. `shifts` are those known exactly."""
    found = []
    for feature in features_of(sides):
        values = [side.present(feature)[:_MOST_RUNS] for side in sides]
        if feature.kind is Kind.NUMBER and min(map(len, values)) >= 2:
            with np.errstate(all="ignore"):
                found.append(_noise(feature, values, shifts.get(feature)))
    return sorted(found, key=lambda noise: -noise.loss)


def _noise(feature: Feature, values: list[Floats], known: float | None) -> MeasuredNoise:
    step = resolution(*values)
    centres = [float(np.median(side)) for side in values]
    centred = [side - centre for side, centre in zip(values, centres, strict=True)]
    first, second = (float(np.abs(side).mean() * (np.ptp(side) > 2 * step)) for side in centred)
    error = math.sqrt(1 / len(values[0]) + 1 / len(values[1]))
    deviation = float(np.mean([side.std() for side in values]))
    shift = float(values[0].mean() - values[1].mean()) if known is None else known
    margin = 0.0 if known is not None else _SIGNIFICANT * deviation * error
    ratio = abs(math.log(first + step) - math.log(second + step))
    early = np.concatenate([side[:_EARLY_RUNS] for side in values])
    distinct = len(np.unique(early))
    return MeasuredNoise(
        feature,
        shift,
        (first, second),
        deviation,
        _shape(np.concatenate(centred)),
        moved=abs(shift) > margin + 2 * step,
        rescaled=ratio > max(0.1, 1.5 * _SIGNIFICANT * error),
        grid=_grid(values, step),
        distinct=distinct,
        is_continuous=distinct > len(early) / 10,
    )


def _grid(values: list[Floats], step: float) -> float:
    gaps = np.concatenate([np.diff(np.unique(side)) for side in values])
    return float(gaps[gaps > 2 * step].min(initial=math.inf))


def _shape(centred: Floats) -> str:
    if len(centred) < 400 or len(np.unique(centred[:400])) < 20:
        return ""
    low, high = np.abs(np.quantile(centred, [0.002, 0.998]))
    if min(low, high) < 0.3 * max(low, high):
        return "one-sided"
    kurtosis = np.mean(centred**4) / np.mean(centred**2) ** 2
    # An unbounded tail thins out, so its last few values lie far apart.
    ends = np.sort(np.abs(centred))[[-12, -1]]
    if kurtosis < 2.2 or ends[1] - ends[0] < 0.28 * np.abs(centred).mean():
        return "bounded"
    return "Gaussian" if abs(kurtosis - 3) < 0.15 + 12 / math.sqrt(len(centred)) else ""


def one_sided_feature(sides: Sides, suspects: tuple[Feature, ...]) -> Feature | None:
    """A part of the output, or a label, that one table gives and the other never does."""
    # Labels and tallies that are merely rare differ by chance, so each must be seen often.
    for feature in (*suspects[:4], *features_of(sides)):
        if feature.is_key_order or feature.kind is Kind.SCORE:
            continue
        often = 8 if feature in suspects[:4] else max(8, sides[0].runs // 4)
        often = min(often, sides[0].runs)
        values = [side.present(feature) for side in sides]
        if min(map(len, values)) == 0 and max(map(len, values)) >= often:
            return feature
        if feature.kind in (Kind.LABEL, Kind.LENGTH) and _has_own_value(
            values, often, feature.kind
        ):
            return feature
    return None


def is_reordered(sides: Sides, feature: Feature) -> bool:
    """Whether a label that tells the tables apart stands elsewhere in the other's list."""
    places = [at for at, step in enumerate(feature.path) if isinstance(step, int)]
    if feature.kind is not Kind.LABEL or not places:
        return False
    before, after = feature.path[: places[0]], feature.path[places[0] + 1 :]
    listed = [
        other
        for other in features_of(sides)
        if other.kind is Kind.LABEL
        and (other.path[: places[0]], other.path[places[0] + 1 :]) == (before, after)
    ]
    first, second = ({x for one in listed for x in side.present(one).tolist()} for side in sides)
    return first == second


def _has_own_value(values: list[Floats], often: int, kind: Kind) -> bool:
    if kind is Kind.LENGTH:
        return (
            all(len(side) and not np.ptp(side) for side in values) and values[0][0] != values[1][0]
        )
    for own, other in (values, values[::-1]):
        counts = np.unique(own[~np.isin(own, other)], return_counts=True)[1]
        if counts.max(initial=0) >= often:
            return True
    return False


def is_clamped(sides: Sides, feature: Feature) -> bool:
    """Whether one side's values pile up at an edge that the other side's pass."""
    values = [side.present(feature) for side in sides]
    step = 2 * resolution(*values)
    for sign in (1, -1):
        inner, outer = sorted((sign * side for side in values), key=np.max)
        if (
            0.03 < (inner > inner.max() - step).mean() < 1
            and len(inner) > 60
            and (outer > inner.max() + step).mean() > 0.02
        ):
            return True
    return False


def is_constant(sides: Sides) -> bool:
    """Whether every call on a table gave the same output."""
    return all(side.runs > 1 and side.is_constant for side in sides)


def cancelling_features(sides: Sides, found: list[MeasuredNoise]) -> list[Feature]:
    """Noisy numbers of which some combination has no noise left, and differs between the sides."""
    features = [noise.feature for noise in found if min(noise.scales) > 0][:_MOST_RELATED]
    values = [side.take(slice(_MOST_RUNS)).matrix(features) for side in sides]
    values = [side[:, ~np.isnan(side).any(axis=0)] for side in values]
    if len(features) < 2 or min(side.shape[1] for side in values) < 4 * len(features):
        return []
    scale = values[0].std(axis=1, keepdims=True)
    if not (np.isfinite(scale).all() and scale.all()):
        return []
    first, second = (side / scale for side in values)
    variances, directions = np.linalg.eigh(np.cov(first) + np.cov(second))
    quiet = directions[:, variances < 1e-9]
    exposed = np.abs(quiet @ (quiet.T @ (first.mean(axis=1) - second.mean(axis=1))))
    if exposed.max(initial=0) < 1e-3:
        return []
    return [f for f, weight in zip(features, exposed, strict=True) if weight > 0.01 * exposed.max()]


def is_irregular(value: float) -> bool:
    """Whether it is neither a short decimal nor a simple fraction."""
    multiples = value * np.arange(1, 2001)
    short = float(f"{value:.7g}") == value
    return not short and not (np.abs(multiples - np.round(multiples)) < 1e-7).any()


def is_transfer(moved: list[MeasuredNoise]) -> bool:
    """Whether one cell of a histogram loses what another gains."""
    return (
        len(moved) == 2
        and moved[0].shift * moved[1].shift < 0
        and moved[0].feature.path[:-1] == moved[1].feature.path[:-1]
        and math.isclose(moved[0].shift, -moved[1].shift, rel_tol=0.1)
    )


def _gaussian_separation(claim: Claim) -> float:
    """The largest shift, in standard deviations, that Gaussian noise may have under the claim."""
    fpr = np.geomspace(1e-9, 0.5, 60)
    return float(mu_from_rates(claim.curve.tpr(fpr), fpr).min())
