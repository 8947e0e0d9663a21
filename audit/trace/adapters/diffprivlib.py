"""IBM's diffprivlib, whose tools and models all draw through `randomise` of a mechanism."""

import random
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from scipy.optimize import brentq

from dpaudit.audit.runtime.patching import replaced
from dpaudit.audit.trace.adapter import (
    Noise,
    account,
    add_laplace_within,
    add_noise,
    permute_and_flip,
    replaces,
    seeded_by,
    select,
    select_between,
    unseen,
    untraced,
)
from dpaudit.audit.trace.tape import generator_at

Randomise = Callable[[Any, Any], Any]

# They give the loss of a private axis to about 1%.
_DIRECTIONS = 4000


def _mechanisms(*names: str) -> Callable[[Randomise], Randomise]:
    """For a function of the mechanism and the checked value. `NotImplemented` leaves it unseen."""

    def register(randomise: Randomise) -> Randomise:
        def traced(original: Randomise, mechanism: Any, value: Any = None) -> Any:
            mechanism._check_all(value)
            sampler = getattr(mechanism, "_laplace_sampler", original)
            is_stock = sampler.__module__.startswith("diffprivlib.")
            _seeded(mechanism._rng)
            result = randomise(mechanism, value) if is_stock else NotImplemented
            if result is NotImplemented:
                unseen(f"diffprivlib's {original.__qualname__.partition('.')[0]}")
                return original(mechanism, value)
            return result

        for name in names:
            replaces("diffprivlib.mechanisms", f"{name}.randomise")(traced)
        return randomise

    return register


def _seeded(generator: Any) -> None:
    if not isinstance(generator, random.Random):
        seeded_by(generator)


def _noisy(value: Any, noise: Noise, scale: float) -> np.float64:
    """A sensitivity worked out from an empty table can be NaN."""
    return np.float64(add_noise(value, noise, scale) if scale >= 0 else np.nan)


@_mechanisms("Laplace")
def _laplace(mechanism: Any, value: Any) -> Any:
    epsilon = mechanism.epsilon - np.log(1 - mechanism.delta)
    return _noisy(value, "laplace", mechanism.sensitivity / epsilon)


@_mechanisms("Gaussian")
def _gaussian(mechanism: Any, value: Any) -> Any:
    return _noisy(value, "gaussian", mechanism._scale)


@_mechanisms("Geometric")
def _geometric(mechanism: Any, value: Any) -> int:
    return int(_noisy(value, "discrete laplace", -1 / mechanism._scale))


@_mechanisms("GaussianDiscrete")
def _discrete_gaussian(mechanism: Any, value: Any) -> int:
    return int(_noisy(value, "discrete gaussian", mechanism._scale))


# These call one of the above. Named here, their draws belong to the line that called them.
for _name in ("LaplaceTruncated", "LaplaceFolded", "GeometricTruncated", "GeometricFolded"):
    replaces("diffprivlib.mechanisms", f"{_name}.randomise")(
        lambda original, mechanism, value: original(mechanism, value)
    )


@_mechanisms("LaplaceBoundedDomain")
def _bounded_domain(mechanism: Any, value: Any) -> Any:
    if mechanism._scale is None:
        mechanism._scale = mechanism._find_scale()
    low, high, scale = mechanism.lower, mechanism.upper, mechanism._scale
    if np.isnan(value) or not (0 <= scale < np.inf and low < high):
        return NotImplemented
    return np.float64(add_laplace_within(max(min(value, high), low), scale, low, high))


@_mechanisms("Snapping")
def _snapping(mechanism: Any, value: Any) -> Any:
    if mechanism.sensitivity == 0:
        return mechanism._truncate(value)
    scale = 1 / mechanism.effective_epsilon()
    noisy = _noisy(mechanism._truncate(mechanism._scale_and_offset_value(value)), "laplace", scale)
    snapped = mechanism._round_to_nearest_power_of_2(
        noisy, mechanism._get_nearest_power_of_2(scale)
    )
    return mechanism._reverse_scale_and_offset_value(mechanism._truncate(snapped))


@_mechanisms("Binary")
def _binary(mechanism: Any, value: Any) -> Any:
    labels = mechanism.value0, mechanism.value1
    return labels[select([np.exp(mechanism.epsilon * (label == value)) for label in labels])]


@_mechanisms("ExponentialCategorical")
def _categorical(mechanism: Any, value: Any) -> Any:
    labels = list(mechanism._normalising_constant)
    return labels[select([mechanism._get_prob(value, label) for label in labels])]


def _weights(mechanism: Any) -> Any:
    held = np.diff(mechanism._probabilities, prepend=0)
    with np.errstate(all="ignore"):
        rate = np.divide(mechanism.epsilon, mechanism.sensitivity * (2 - mechanism.monotonic))
        exact = np.exp(rate * (np.array(mechanism.utility) - max(mechanism.utility)))
        exact *= mechanism.measure or 1
        # Its running totals round small chances to 0, which is a leak through floating point alone.
        return exact if np.allclose(exact / exact.sum(), held) else held


@_mechanisms("Exponential")
def _exponential(mechanism: Any, value: None) -> Any:
    # A number is then drawn within the chosen gap, so the index alone tells nothing.
    if mechanism.measure:
        return NotImplemented
    index = select(_weights(mechanism))
    return mechanism.candidates[index] if mechanism.candidates else np.int64(index)


@replaces("diffprivlib.tools.quantiles", "quantile")
def _quantile(original: Any, *args: Any, **keywords: Any) -> Any:
    """The library weighs the gaps between the records, and the trace draws the number."""
    given = signature(original).bind(*args, **keywords).arguments
    several = np.size(given["quant"]) > 1 or given.get("axis") is not None or given.get("keepdims")
    if several or given.get("bounds") is None:
        return original(*args, **keywords)
    module, built = sys.modules[original.__module__], []
    kind = module.Exponential

    def build(**settings: Any) -> Any:
        built.append(kind(**settings))
        return built[-1]

    with replaced(module, "Exponential", build):
        result = untraced(original, *args, **keywords)
    if not built or not np.isfinite(weights := _weights(built[0])).all():
        return result
    _seeded(built[0]._rng)
    low, high = map(float, np.ravel(given["bounds"]))
    ends = np.sort(np.append(np.clip(given["array"], low, high), [low, high]))
    return np.float64(select_between(ends, weights)) if low < high else result


@_mechanisms("PermuteAndFlip")
def _flipping(mechanism: Any, value: None) -> Any:
    index = permute_and_flip(mechanism._probabilities)
    return mechanism.candidates[index] if mechanism.candidates else index


@_mechanisms("Bingham")
def _bingham(mechanism: Any, value: Any) -> Any:
    if len(value) < 2 or not mechanism.sensitivity / mechanism.epsilon:
        return NotImplemented

    def sample(generator: Any) -> Any:
        with replaced(mechanism, "_rng", generator):
            return mechanism.randomise(value)

    spread = np.linalg.eigvalsh(value)[-1] * np.eye(len(value)) - value
    spread *= mechanism.epsilon / 4 / mechanism.sensitivity
    return account("Bingham", spread, sample, partial(_bingham_loss, spread))


def _bingham_loss(first: Any, second: Any) -> float:
    """For the density that the sampler has: its proposal's, times its chance to accept."""
    dimensions = len(first)

    def precision(spread: Any) -> Any:
        values = np.linalg.eigvalsh(spread).clip(min=0)
        root = brentq(lambda b: (1 / (b + 2 * values)).sum() - 1, 0.5, dimensions + 1)
        return np.eye(dimensions) + 2 * spread / root

    def log_density(spread: Any, power: float) -> Any:
        exponent, form = (((axes @ one) * axes).sum(axis=1) for one in (spread, precision(spread)))
        return -exponent - power * np.log(form)

    rng, covariance = generator_at(np.zeros(1)), np.linalg.inv(precision(first))
    axes = rng.multivariate_normal(np.zeros(dimensions), covariance, _DIRECTIONS)
    axes = np.vstack([axes, np.linalg.eigh(first - second)[1].T])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    ratios = log_density(second, dimensions) - log_density(first, dimensions)
    accepted = np.exp(log_density(first, dimensions / 2))[:_DIRECTIONS]
    normaliser = np.log(np.average(np.exp(ratios[:_DIRECTIONS]), weights=accepted))
    return float(np.abs(ratios - normaliser).max())


@replaces("diffprivlib.models.logistic_regression", "_logistic_regression_path")
def _logistic_regression(original: Any, x: Any, y: Any, **settings: Any) -> Any:
    """Objective perturbation, by the analysis of Chaudhuri et al. on the records that differ."""
    if np.shape(settings.get("Cs", ())) != (1,):
        return original(x, y, **settings)
    extra, epsilon, (inverse,) = settings["fit_intercept"], settings["epsilon"], settings["Cs"]
    norm, strength = np.sqrt(settings["data_norm"] ** 2 + extra), 1 / inverse
    if (rest := epsilon - 2 * np.log1p(norm / 4 / strength)) <= 0:
        rest, strength = epsilon / 2, norm / 4 / np.expm1(epsilon / 4)
    records = Counter(map(tuple, np.column_stack([x, y == settings["pos_class"]]).tolist()))

    def loss(others: Any) -> float:
        changed = (records - others) + (others - records)
        norms = np.array([np.hypot(np.linalg.norm(row[:-1]), extra) for row in changed.elements()])
        return float(
            norms.sum() * rest / 2 / norm + np.log1p(norms.max(initial=0) ** 2 / 4 / strength)
        )

    def sample(generator: Any) -> Any:
        return original(x, y, **{**settings, "random_state": int(generator.integers(2**32))})

    _seeded(settings["random_state"])
    return account("objective perturbation", records, sample, loss)


@_mechanisms("LaplaceBoundedNoise", "Staircase", "Uniform", "Vector")
def _of_another_shape(mechanism: Any, value: Any) -> Any:
    return NotImplemented
