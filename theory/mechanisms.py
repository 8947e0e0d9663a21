"""Mechanisms whose privacy loss takes finitely many values, and Poisson sampling of any curve."""

import math
from dataclasses import replace

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.accounting import TAIL, Part
from dpaudit.theory.closed_forms import GaussianCurve, LaplaceCurve
from dpaudit.theory.compound import DirectedCurve
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.lattice import ladder
from dpaudit.theory.losses import AtomicLoss
from dpaudit.theory.neighbours import ADD_REMOVE, REPLACE, implied_by, shared
from dpaudit.theory.polygon import PolygonCurve, approximate_dp, no_privacy, symmetric_hull
from dpaudit.theory.profile import Profile
from dpaudit.theory.sgd import MOST_NOISE, dpsgd

_MOST_ATOMS = 5_000_000
_EVEN_KNOTS = 8192
# A discrete Gaussian has less than TAIL beyond this many standard deviations.
_REACH = 12


def randomized_response(noise: float, buckets: int = 2) -> Curve:
    """With chance ``noise``, a uniform draw from all buckets stands in for the true one.

    Neighbours replace one person's answer.
    """
    noise, buckets = checks.probability("noise", noise), checks.count("buckets", buckets, least=1)
    return _randomized_response(noise, buckets).for_neighbours(REPLACE)


def _randomized_response(noise: float, buckets: int) -> Curve:
    if noise == 1 or buckets == 1:
        return approximate_dp(0.0)
    if (other := noise / buckets) < TAIL**10:
        return no_privacy()
    epsilon = math.log1p((1 - noise) / other)
    masses = np.array([other, other * (buckets - 2), 1 - noise + other])
    return from_atoms(AtomicLoss(np.array([-epsilon, 0.0, epsilon]), masses, 0.0))


def discrete_gaussian(sigma: float, sensitivity: int = 1) -> Curve:
    """Noise with mass ∝ e^(−x²/2σ²) on one integer, which a record moves by ``sensitivity``."""
    sigma, shift = checks.number("sigma", sigma), checks.count("sensitivity", sensitivity)
    if shift == 0:
        return approximate_dp(0.0)
    if sigma < 1e-4:
        return no_privacy()
    if 2 * _REACH * sigma > _MOST_ATOMS:
        raise ParameterError(
            f"A discrete Gaussian with sigma {sigma:g} has too many values to list. "
            "Use zcdp(sensitivity**2 / (2 * sigma**2)), which covers it."
        )
    reach = math.ceil(_REACH * sigma)
    noise = np.arange(-reach, reach + 1.0)
    masses = np.exp(-((noise / sigma) ** 2) / 2)
    losses = shift * (shift / 2 + noise) / sigma**2
    curve = from_atoms(AtomicLoss(losses, masses / masses.sum(), TAIL))
    return replace(curve, rho=(shift / sigma) ** 2 / 2)


def discrete_laplace(decay: float, sensitivity: int = 1) -> Curve:
    """Noise with mass ∝ e^(−decay·|x|) on one integer, which a record moves by ``sensitivity``."""
    decay, shift = checks.number("decay", decay), checks.count("sensitivity", sensitivity)
    if shift <= 1 or shift > _MOST_ATOMS or decay * shift > 1e9:
        return approximate_dp(decay * shift)
    noise = np.arange(shift, -1, -1.0)
    masses = np.exp(-decay * noise) / (1 + math.exp(-decay))
    masses[1:-1] *= -math.expm1(-decay)
    return from_atoms(AtomicLoss(decay * (shift - 2 * noise), masses, 0.0))


def subsample(curve: Curve, sample_rate: float) -> Curve:
    """The mechanism run on a secret sample that takes each record independently with this chance.

    Neighbours add or remove a record. If (P, Q) has the given curve, then the worst pair becomes
    (1 − q)·Q + q·P against Q.
    """
    rate = checks.probability("sample_rate", sample_rate)
    if not isinstance(curve, Curve):
        raise ParameterError(f"Give a curve, such as laplace(1), not {curve!r}.")
    neighbours = shared([curve.neighbours, implied_by(ADD_REMOVE)])
    return replace(_sampled(curve, rate), neighbours=neighbours)


def _sampled(curve: Curve, rate: float) -> Curve:
    if rate in (0, 1):
        return curve if rate else approximate_dp(0.0)
    if isinstance(curve, GaussianCurve):
        return dpsgd(1 / max(curve.mu, 1 / MOST_NOISE), rate, 1)
    whole = AtomicLoss.of(_as_polygon(curve))
    small = np.log1p(rate * np.expm1(np.minimum(whole.losses, 700.0)))
    large = np.logaddexp(math.log1p(-rate), math.log(rate) + whole.losses)
    losses = np.append(math.log1p(-rate), np.where(whole.losses < 700, small, large))
    # The curve is symmetric, so Q's masses mirror P's.
    absent = np.append(whole.infinite, whole.masses[::-1])
    present = (1 - rate) * absent + rate * np.append(0.0, whole.masses)
    return from_atoms(
        AtomicLoss(losses, present, rate * whole.infinite),
        AtomicLoss(-losses[::-1], absent[::-1], 0.0),
    )


def from_atoms(remove: AtomicLoss, add: AtomicLoss | None = None) -> DirectedCurve:
    """The curve of a loss for each order of the neighbours, or of one loss that serves both."""
    profile = _profile(remove) if add is None else _profile(remove).worst(_profile(add))
    return DirectedCurve(symmetric_hull(profile), Part(remove, add or remove, 1))


def _profile(loss: AtomicLoss) -> Profile:
    """δ at 0 and at each positive loss. Negative losses, where errors gather, play no part."""
    positive = (loss.losses > 0) & (loss.masses > 0)
    epsilons = np.append(0.0, loss.losses[positive])
    # Each atom and all above it, discounted to its own loss: Σ mass·e^(ε − L).
    log_weights = np.log(loss.masses[positive]) - epsilons[1:]
    discounted = np.exp(np.logaddexp.accumulate(log_weights[::-1])[::-1] + epsilons[1:])
    drops = discounted * -np.expm1(-np.diff(epsilons))
    slack = 1 + 1e-14 * (100 + epsilons[-1] + len(drops))
    deltas = np.append(np.cumsum(drops[::-1])[::-1], 0.0) * slack + loss.infinite
    last = len(drops)
    evenly = np.arange(0, last, last // _EVEN_KNOTS + 1)
    chosen = np.union1d(np.minimum(ladder(0, last, 1024), last), evenly)
    return Profile.of(epsilons[chosen], deltas[chosen]).hull()


def _as_polygon(curve: Curve) -> PolygonCurve:
    """A polygon that is at least as risky, and close."""
    if isinstance(curve, PolygonCurve):
        return curve
    assert isinstance(curve, LaplaceCurve)
    epsilons = curve.shift - np.linspace(0, min(curve.shift, 40.0), 2048)
    return PolygonCurve(symmetric_hull(Profile.of(epsilons, curve.delta(epsilons))))
