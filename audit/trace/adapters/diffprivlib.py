"""IBM's diffprivlib, whose tools and models all draw through `randomise` of a mechanism."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dpaudit.audit.trace.adapter import (
    Noise,
    add_laplace_within,
    add_noise,
    permute_and_flip,
    replaces,
    seeded_by,
    select,
    unseen,
)

Randomise = Callable[[Any, Any], Any]


def _mechanisms(*names: str) -> Callable[[Randomise], Randomise]:
    """For a function of the mechanism and the checked value. `NotImplemented` leaves it unseen."""

    def register(randomise: Randomise) -> Randomise:
        def traced(original: Randomise, mechanism: Any, value: Any = None) -> Any:
            mechanism._check_all(value)
            sampler = getattr(mechanism, "_laplace_sampler", original)
            is_stock = sampler.__module__.startswith("diffprivlib.")
            result = randomise(mechanism, value) if is_stock else NotImplemented
            if result is NotImplemented:
                unseen(f"diffprivlib's {original.__qualname__.partition('.')[0]}")
                return original(mechanism, value)
            if not isinstance(mechanism._rng, random.Random):
                seeded_by(mechanism._rng)
            return result

        for name in names:
            replaces("diffprivlib.mechanisms", f"{name}.randomise")(traced)
        return randomise

    return register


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


@_mechanisms("Exponential")
def _exponential(mechanism: Any, value: None) -> Any:
    # A quantile is drawn within the chosen gap between records, so the index alone tells nothing.
    if mechanism.measure:
        return NotImplemented
    held = np.diff(mechanism._probabilities, prepend=0)
    with np.errstate(all="ignore"):
        rate = np.divide(mechanism.epsilon, mechanism.sensitivity * (2 - mechanism.monotonic))
        exact = np.exp(rate * (np.array(mechanism.utility) - max(mechanism.utility)))
    # Its running totals round small chances to 0, which is a leak through floating point alone.
    index = select(exact if np.allclose(exact / exact.sum(), held) else held)
    return mechanism.candidates[index] if mechanism.candidates else np.int64(index)


@_mechanisms("PermuteAndFlip")
def _flipping(mechanism: Any, value: None) -> Any:
    index = permute_and_flip(mechanism._probabilities)
    return mechanism.candidates[index] if mechanism.candidates else index


@_mechanisms("Bingham", "LaplaceBoundedNoise", "Staircase", "Uniform", "Vector")
def _of_another_shape(mechanism: Any, value: Any) -> Any:
    return NotImplemented
