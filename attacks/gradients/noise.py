"""The noise of a step: what varies when one batch is run under fresh seeds."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.attacks.gradients.step import (
    Array,
    ChannelKind,
    StepChannel,
    Update,
    cosine,
    dot,
    norm,
    sign_score,
)

_PREFIX, _MOST_SAMPLES = 256, 32
# Correlation is reported only far beyond chance, since thousands of pairs are compared.
SURE_SCORE = 7.0
_LEAST_FOR_SHAPE, _LIGHT = 1000, 2.85


class ChannelNoise:
    """Running statistics of one channel, in memory that does not grow with the trials."""

    def __init__(self, first: Array) -> None:
        self.mean = first.copy()
        self.constant = np.ones(first.shape, dtype=bool)
        self.samples: list[Array] = []
        """The first coordinates of independent draws of the noise."""
        self._drawn = [first.ravel()[:_PREFIX].copy()]
        self.dof = 0
        self._trials, self._squares, self._fourths = 1, 0.0, 0.0
        self._adjacent = np.zeros((first.ndim, 3))

    def add(self, values: Array) -> None:
        """Helmert's residuals, which are independent draws of the noise if that is Gaussian."""
        residual = values - self.mean
        self.constant &= residual == 0
        self._trials += 1
        self.mean += residual / self._trials
        residual *= math.sqrt(1 - 1 / self._trials)
        self.dof += residual.size
        self._squares += dot(residual, residual)
        flat = residual.ravel()
        self._fourths += float(np.einsum("i,i,i,i", flat, flat, flat, flat, dtype=np.float64))
        if len(self.samples) < _MOST_SAMPLES:
            self.samples.append(flat[:_PREFIX].copy())
            self._drawn.append(np.broadcast_to(values, residual.shape).ravel()[:_PREFIX].copy())
            for axis in range(residual.ndim):
                even, odd = adjacent_slices(residual, axis)
                self._adjacent[axis] += (
                    dot(even, odd),
                    (dot(even, even) + dot(odd, odd)) / 2,
                    even.size,
                )

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / self.dof) if self.dof else 0.0

    @property
    def grain(self) -> float:
        """The gap between the values that it can take, in deviations, or 0 if that is too fine.

        Rounding under a tiny learning rate makes it coarse, as does a step by the gradient's sign.
        Two Gaussian draws on such a grid are equal with chance grain / (2√π).
        """
        drawn = np.array(self._drawn)[:, ~self.constant.ravel()[:_PREFIX]]
        if not drawn.size:
            return 0.0
        ties = float(((drawn[:, None] == drawn).sum(axis=0) - 1).mean()) / (len(drawn) - 1)
        return 2 * math.sqrt(math.pi) * ties if ties > 0.01 else 0.0

    def adjacent_correlation(self) -> tuple[float, int, int]:
        """The strongest correlation between neighbouring slices, its axis, and its sample size."""
        found = [
            (product / square, axis, int(count))
            for axis, (product, square, count) in enumerate(self._adjacent.tolist())
            if square > 0
        ]
        return max(found, key=lambda one: abs(one[0]) * math.sqrt(one[2]), default=(0.0, 0, 0))

    @property
    def kurtosis(self) -> float:
        """3 for Gaussian noise, less for noise with lighter tails."""
        return self._fourths * self.dof / self._squares**2

    @property
    def white(self) -> bool:
        """Whether it looks independent, Gaussian and alike in all coordinates."""
        if self._squares == 0:
            return False
        correlation, _, count = self.adjacent_correlation()
        return (
            self.kurtosis < 3.2 + 6 * math.sqrt(24 / self.dof)
            and float(self.constant.mean()) < 0.02
            and abs(correlation) < 0.03 + 5 / math.sqrt(max(count, 1))
        )


def adjacent_slices(values: Array, axis: int) -> tuple[Array, Array]:
    """Disjoint pairs of neighbouring slices along `axis`, from a corner of a large tensor."""
    corner = np.moveaxis(values[tuple(slice(256) for _ in values.shape)], axis, 0)
    end = len(corner) // 2 * 2
    return corner[0:end:2], corner[1:end:2]


@dataclass(frozen=True)
class Scale:
    """The noise's standard deviation in one channel, and an upper confidence bound on it."""

    estimate: float
    upper: float


class NoiseUnits:
    """Measures changes of the update against its noise."""

    def __init__(self, scales: Mapping[StepChannel, Scale]) -> None:
        self.scales = scales

    def profile(self, change: Update) -> Array:
        """The length of `change` in each channel, in standard deviations of the noise."""
        return np.array([norm(change[c]) / scale.estimate for c, scale in self.scales.items()])

    def length(self, change: Update) -> float:
        return norm(self.profile(change))

    def differ(self, first: Update, second: Update, share: float) -> bool:
        return self.length(first.minus(second, self.scales)) > share * self.length(first)

    def direction(self, change: Update, *, cautious: bool = True) -> dict[StepChannel, Array]:
        """The matched filter for `change`, scaled so that the noise along it has deviation 1.

        With `cautious`, tensors whose noise is known only loosely count for less.
        """
        weights = {c: (s.upper if cautious else s.estimate) ** -2 for c, s in self.scales.items()}
        spread = math.hypot(
            *(norm(change[c]) * weights[c] * scale.estimate for c, scale in self.scales.items())
        )
        return {c: change[c] * (weight / max(spread, 1e-300)) for c, weight in weights.items()}

    def most_noise(self, direction: Mapping[StepChannel, Array]) -> float:
        """The upper confidence bound on the noise's deviation along `direction`."""
        return math.hypot(*(norm(direction[c]) * scale.upper for c, scale in self.scales.items()))

    def least(self, change: Update) -> float:
        """A lower confidence bound on the length of a change that the seeds do not move."""
        direction = self.direction(change)
        return change.along(direction) / max(self.most_noise(direction), 1e-300)


def upper_deviation(deviation: float, dof: int, level: float) -> float:
    """The chi-square bound on a Gaussian's standard deviation, which fails with chance `level`."""
    return deviation * math.sqrt(dof / (2 * float(special.gammaincinv(dof / 2, level))))


def noise_scales(
    noise: Mapping[StepChannel, ChannelNoise], level: float
) -> dict[StepChannel, Scale]:
    """Bounds that all hold with chance 1 − `level`, for white Gaussian noise.

    Tensors whose noise may agree with that of the largest share an estimate, which only steers the
    search. Each bound rests on the tensor's own draws.
    """
    largest = max(noise.values(), key=lambda one: one.dof)
    alike = {
        channel: one
        for channel, one in noise.items()
        if channel.kind is not ChannelKind.CLIP_NORM
        and abs(math.log(one.deviation / largest.deviation))
        <= 3.5 * math.sqrt(0.5 / one.dof + 0.5 / largest.dof)
    }
    dof = sum(one.dof for one in alike.values())
    pooled = math.sqrt(sum(one.deviation**2 * one.dof / dof for one in alike.values()))
    scales = {}
    for channel, one in noise.items():
        estimate = pooled if channel in alike else one.deviation
        upper = upper_deviation(one.deviation, one.dof, level / len(noise))
        scales[channel] = Scale(estimate, max(estimate, upper))
    return scales


def scale_along(
    direction: Mapping[StepChannel, Array], noise: Mapping[StepChannel, ChannelNoise], level: float
) -> Scale:
    """The noise along a direction that was chosen before these draws.

    Errors in different tensors average out, which bounds for single tensors cannot use. This is
    Laurent and Massart's bound on a weighted sum of chi-squares, with those bounds in its margin.
    """
    variance = most = scatter = 0.0
    for channel, weights in direction.items():
        one, weight = noise[channel], dot(weights, weights)
        upper = weight * upper_deviation(one.deviation, one.dof, level / 2 / len(direction)) ** 2
        variance += weight * one.deviation**2
        most += upper
        scatter += upper**2 / one.dof
    margin = 2 * math.sqrt(math.log(2 / level) * scatter)
    return Scale(math.sqrt(variance), math.sqrt(min(variance + margin, most)))


def draws_for_margin(direction: Mapping[StepChannel, Array], margin: float, level: float) -> int:
    """With about so many, `scale_along` lies within this share of its estimate."""
    weights = [(dot(one, one), one.size) for one in direction.values()]
    total = sum(weight for weight, _ in weights)
    scatter = sum((weight / total) ** 2 / size for weight, size in weights)
    return 2 + math.ceil(math.log(2 / level) * scatter / margin**2)


def correlation_between(first: ChannelNoise, second: ChannelNoise) -> tuple[float, float]:
    """The correlation of two tensors' noise, and its p-value if they are independent."""
    length = min(len(first.samples[0]), len(second.samples[0]))
    one, other = (np.array(noise.samples)[:, :length] for noise in (first, second))
    correlation = cosine(one, other)
    if abs(correlation) > 1 - 1e-8 and one.size >= 6:
        return correlation, 0.0
    return correlation, min(1.0, 2 * math.exp(-(sign_score(one, other) ** 2) / 2))


def noise_ratio(without: Update, with_canary: Update) -> float | None:
    """λ ≠ 1, if the canary multiplies the very same noise by λ. Each is a gap between two seeds."""
    ratio = with_canary.along(without) / max(without.along(without), 1e-300)
    if ratio <= 0 or abs(ratio - 1) < 1e-5:
        return None
    rest = with_canary.minus(without, without, ratio)
    unexplained = math.sqrt(rest.along(rest) / without.along(without))
    return ratio if unexplained < 0.02 * min(abs(1 - 1 / ratio), 1) else None


@dataclass(frozen=True)
class LightTails:
    """Noise whose tails are too light for it to be Gaussian, such as uniform noise."""

    kurtosis: float
    """An upper confidence bound, which holds with chance 1 − `p_value`."""
    p_value: float

    @property
    def gaussian_share(self) -> float:
        """The most of its deviation that an independent Gaussian part can have.

        Cumulants add, and no distribution has an excess kurtosis below −2.
        """
        return math.sqrt(max(1 - math.sqrt((3 - self.kurtosis) / 2), 1e-6))


def find_light_tails(noise: Iterable[ChannelNoise], score: float = SURE_SCORE) -> LightTails | None:
    """The residuals mix draws, which only brings their kurtosis nearer to 3."""
    large = [one for one in noise if one.dof >= _LEAST_FOR_SHAPE]
    if not (dof := sum(one.dof for one in large)):
        return None
    mean = sum(one.kurtosis * one.dof for one in large) / dof
    upper = mean + score * math.sqrt(24 / dof)
    return LightTails(upper, float(special.ndtr(-score))) if upper < _LIGHT else None


@dataclass(frozen=True)
class Echo:
    """The earlier step whose update best matches a step's own noise."""

    step: int
    correlation: float
    p_value: float


def find_echo(draw: Array, earlier: Mapping[int, Array]) -> Echo | None:
    """`draw` is a step's own noise minus a fresh draw, which nothing earlier can foretell."""
    scores = {
        step: abs(sign_score(draw, update))
        for step, update in earlier.items()
        if update.shape == draw.shape
    }
    if not scores:
        return None
    step = max(scores, key=scores.__getitem__)
    p_value = min(1.0, 2 * len(scores) * math.exp(-(scores[step] ** 2) / 2))
    # Half of the draw's variance is the fresh noise, which hides that much of the correlation.
    correlation = float(np.clip(math.sqrt(2) * cosine(draw, earlier[step]), -1, 1))
    return Echo(step, correlation, p_value)
