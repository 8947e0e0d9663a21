"""Records built to leave a mark on a model."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A near copy goes this part of the way to another record, so its original stays the nearest.
_NEAR = 0.01
# Canaries stay short before they become fewer than this, and together hold at most so many values.
_FEWEST_AXES, _MOST_VALUES = 8, 4_000_000


def scattered(x: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[Any]:
    """Each feature takes a value that it has in `x`, mostly an extreme one, regardless of the rest.

    Such records lie where real ones do not, so that little else moves the model there.
    """
    flat = x.reshape(len(x), -1)
    canaries = np.empty((count, flat.shape[1]), dtype=x.dtype)
    for feature, column in enumerate(flat.T):
        values = np.unique(column)
        canaries[:, feature] = values[
            (rng.beta(0.3, 0.3, count) * (len(values) - 1) + 0.5).astype(int)
        ]
    return canaries.reshape(count, *x.shape[1:])


def unique(x: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[Any]:
    """Scattered records that equal no other: the most varied feature is drawn from its range."""
    canaries = scattered(x, count, rng).reshape(count, -1)
    if x.dtype.kind == "f":
        columns = [np.unique(column[np.isfinite(column)]) for column in x.reshape(len(x), -1).T]
        feature = int(np.argmax([len(values) for values in columns]))
        if len(values := columns[feature]):
            canaries[:, feature] = rng.uniform(values[0], values[-1], count)
    return canaries.reshape(count, *x.shape[1:])


def distant(x: NDArray[Any], count: int, reach: float, rng: np.random.Generator) -> NDArray[Any]:
    """Records in random directions, about `reach` times each feature's range from the data.

    Their gradients are nearly orthogonal, and always as long as clipping allows.
    """
    known = np.where(np.isfinite(x), x, 0).astype(np.float64)
    span = np.ptp(known, axis=0)
    span = np.where(span > 0, span, np.median(span[span > 0]) if span.any() else 1.0)
    ways = rng.standard_normal((count, x[0].size))
    # With few features, a record would otherwise lie near the data now and then.
    ways /= np.sqrt(np.mean(ways**2, axis=1, keepdims=True))
    offsets = reach * span * ways.reshape(count, *x.shape[1:])
    # Even a square of these must fit the data's type, or the audit would test overflow.
    limit = max(math.sqrt(np.finfo(x.dtype).max) / 100, float(np.abs(known).max()))
    return np.asarray(np.clip(known.mean(axis=0) + offsets, -limit, limit), dtype=x.dtype)


def on_axes(
    blank: NDArray[Any], length: float, limits: tuple[float, float], rng: np.random.Generator
) -> NDArray[Any]:
    """Records that each light features of their own in the one row of `blank`, at this distance.

    Within `limits`, each takes as many features as that needs.
    """
    flat = blank.ravel().astype(np.float64)
    reach = max((limit - flat[0] for limit in limits[::-1]), key=abs)
    wanted = math.ceil((length / reach) ** 2) if reach else 1
    width = int(np.clip(wanted, 1, max(1, flat.size // _FEWEST_AXES)))
    count = min(flat.size // width, max(_FEWEST_AXES, _MOST_VALUES // flat.size))
    step = math.copysign(min(length / math.sqrt(width), abs(reach)), reach)
    points = np.tile(flat, (count, 1))
    features = rng.permutation(flat.size)[: count * width].reshape(count, width)
    points[np.arange(count)[:, None], features] += step if blank.dtype.kind == "f" else reach
    return points.reshape(count, *blank.shape[1:]).astype(blank.dtype)


def nearby(originals: NDArray[Any], x: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Each original, moved a little way towards a random record of `x`."""
    towards = x[rng.integers(len(x), size=len(originals))]
    return np.asarray(originals + _NEAR * (towards - originals), dtype=x.dtype)
