"""Holds the noise that published counts are said to carry against the claim, and the data."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np
from scipy import special, stats

from dpaudit import theory
from dpaudit.attacks.queries.reconstruction.release import Flags, Indices
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.queries.published import Published

# People round the noise that they state, and composing rounds up.
_TOLERANCE = 1.01
_FPRS = np.geomspace(1e-9, 0.5, 200)
# The chance that counts with the stated noise are doubted.
_LEVEL = 1e-6


def doubts(published: Published, claim: Claim, truth: Indices | None) -> Iterator[str]:
    """Why the claim cannot stand. Counts may share their noise, so none of it is a refutation."""
    settle = "Check the noise that you stated, or audit the code behind the counts."
    # The claim may be meant for adding a person, which moves fewer counts than replacing one.
    adding = _worst_curve(published, published.counted.T)
    if _exceeds(adding, claim) and exceeds_for_replacing(published, claim):
        yield f"With independent noise of the stated size, the counts exceed the claim. {settle}"
    elif truth is not None and _too_accurate(published, truth):
        yield f"The counts lie much closer to the true ones than the stated noise allows. {settle}"


def exceeds_for_replacing(published: Published, claim: Claim) -> bool:
    """Whether the counts that a replaced value moves have too little noise between them."""
    moved = (one != other for one, other in combinations(published.counted.T, 2))
    return _exceeds(_worst_curve(published, moved), claim)


def _worst_curve(published: Published, changes: Iterable[Flags]) -> theory.Curve | None:
    """For the worst row, where each change moves some of its counts. None if one is exact."""
    exact, noise = published.noise_sd == 0, published.noise_sd
    weights = np.where(exact, 1, noise) ** (-2.0 if published.gaussian else -1.0)
    worst, deviations = 0.0, noise[:0]
    for moved in changes:
        if (moved & exact).any():
            return None
        losses = published.members.T @ (moved * weights)
        if losses[row := int(losses.argmax())] > worst:
            holds_row = published.members[:, [row]].toarray().ravel() > 0
            worst, deviations = float(losses[row]), noise[moved & holds_row]
    if published.gaussian:
        return theory.gdp(math.sqrt(worst) / _TOLERANCE)
    epsilons = Counter((math.sqrt(2) / deviations / _TOLERANCE).tolist())
    return theory.compose((theory.laplace(epsilon), n) for epsilon, n in epsilons.items())


def _exceeds(curve: theory.Curve | None, claim: Claim) -> bool:
    if curve is None:
        return True
    if claim.epsilon is not None:
        return curve.epsilon(claim.delta) > claim.epsilon
    return bool((curve.tpr(_FPRS) > claim.curve.tpr(_FPRS)).any())


def _too_accurate(published: Published, truth: Indices) -> bool:
    holders = published.members @ np.eye(published.counted.shape[1])[truth]
    true = (holders * published.counted).sum(axis=1)
    # Clamping and suppression make many a true 0 exact.
    kept = (true > 0) & (published.noise_sd > 0)
    if not kept.any():
        return False
    noise = published.noise_sd[kept]
    reach = np.maximum(noise / 5, 0.5)  # At least what rounding makes exact.
    if published.gaussian:
        chances = special.erf(reach / noise / math.sqrt(2))
    else:
        chances = -np.expm1(-reach / noise * math.sqrt(2))
    close = int((np.abs(published.answers - true)[kept] < reach).sum())
    # The root leaves room for post-processing, which can halve the error.
    return bool(stats.binom.sf(close - 1, len(noise), math.sqrt(chances.mean())) < _LEVEL)
