"""Records built to leave a mark on a model, and scores that say whether they were used."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

_PRIOR_RUNS = 8
_LEAST_PEERS = 20
_NEAR = 0.01
# In standard errors. A search over several designs would otherwise pick a lucky one.
_CAUTION = 2.0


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
    offsets = reach * span * rng.standard_normal((count, *x.shape[1:]))
    # Even a square of these must fit the data's type, or the audit would test overflow.
    limit = max(math.sqrt(np.finfo(x.dtype).max) / 100, float(np.abs(known).max()))
    return np.asarray(np.clip(known.mean(axis=0) + offsets, -limit, limit), dtype=x.dtype)


def nearby(originals: NDArray[Any], x: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Each original, moved a little way towards a random record of `x`."""
    towards = x[rng.integers(len(x), size=len(originals))]
    return np.asarray(originals + _NEAR * (towards - originals), dtype=x.dtype)


def disagreement(predictions: Floats, others: Floats) -> Floats:
    """How far apart two predictions are: numbers in one column, or else log-weights of classes.

    A tree or a vote of neighbours tells a near copy from its original only if it trained on it.
    That shows whatever noise the labels bear.
    """
    if predictions.shape[1] > 1:
        predictions, others = (
            special.softmax(np.clip(side, -1e300, 1e300), axis=1) for side in (predictions, others)
        )
    return np.asarray(np.abs(predictions - others).sum(axis=1))


def other_class(avoided: NDArray[np.intp], classes: int, rng: np.random.Generator) -> NDArray[Any]:
    """For each class in `avoided`, one of the others at random."""
    return np.asarray((avoided + rng.integers(1, max(classes, 2), len(avoided))) % classes)


def without_drift(margins: Floats, labels: NDArray[Any]) -> Floats:
    """Margins by run and canary, less what a run adds to all canaries of one label."""
    margins = margins.copy()
    for label in np.unique(labels):
        if np.sum(peers := labels == label) >= _LEAST_PEERS:
            margins[:, peers] -= margins[:, peers].mean(axis=1, keepdims=True)
    return margins


def calibrated(margins: Floats) -> Floats:
    """Each canary's margin in each run, against its own mean and spread over all the runs.

    It never sees the coins, so it may pool the very runs that are judged.
    """
    if len(margins) == 1:
        return margins
    centred = margins - margins.mean(axis=0)
    scatter = np.sum(centred**2, axis=0)
    variance = (scatter + _PRIOR_RUNS * scatter.mean() / len(margins)) / (
        len(margins) + _PRIOR_RUNS
    )
    return np.asarray(centred / np.sqrt(np.maximum(variance, 1e-300)))


def separation(heads: Floats, tails: Floats) -> tuple[float, float]:
    """The gap between heads and tails in standard deviations, and a cautious value of its size.

    Both arrays hold one row per run, of which there are at least two, and a column per canary.
    """
    runs, canaries = heads.shape
    gap = float(np.mean(heads - tails))
    spread = math.sqrt(float(np.mean(heads.var(axis=0, ddof=1) + tails.var(axis=0, ddof=1))) / 2)
    noise_floor = 1e-9 * (float(np.mean(np.abs(heads))) + 1)
    estimate = gap / max(spread, noise_floor)
    freedom = 2 * (runs - 1) * canaries
    shrink = math.sqrt(special.chdtri(freedom, 0.9) / freedom)
    return estimate, max(0.0, abs(estimate) * shrink - _CAUTION * math.sqrt(2 / (runs * canaries)))
