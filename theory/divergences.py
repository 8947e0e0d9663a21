"""What a curve costs in the measures that add up under composition: Rényi ε, ρ and μ².

Each function gives an upper bound, and infinity where it knows no finite one.
"""

import math

import numpy as np
from scipy import special

from dpaudit.theory import checks
from dpaudit.theory.closed_forms import GaussianCurve, LaplaceCurve
from dpaudit.theory.compound import Composition, DirectedCurve
from dpaudit.theory.curve import Curve
from dpaudit.theory.lattice import ROUNDING
from dpaudit.theory.losses import AtomicLoss
from dpaudit.theory.polygon import PolygonCurve
from dpaudit.theory.renyi import ConcentratedCurve, RenyiCurve
from dpaudit.theory.schedule import Phase
from dpaudit.theory.sgd import LEAST_NOISE, SgdCurve

_LARGEST_SUMMED_ORDER = 10_000


def renyi_epsilon(curve: Curve, order: float) -> float:
    """A bound on the Rényi divergence of this order, in both directions."""
    order = checks.number("order", order, low=math.nextafter(1, 2))
    match curve:
        case Composition():
            return math.fsum(n * renyi_epsilon(member, order) for member, n in curve.members)
        case GaussianCurve() | ConcentratedCurve():
            return order * zcdp_rho(curve)
        case DirectedCurve() if math.isfinite(curve.rho):
            return order * curve.rho
        case RenyiCurve():
            return float(curve.divergences[curve.orders >= order].min(initial=math.inf))
        case SgdCurve():
            return math.fsum(phase.steps * _step_divergence(phase, order) for phase in curve.phases)
        case LaplaceCurve():
            losses = np.array([curve.shift, -curve.shift * order / (order - 1)])
            loss = AtomicLoss(losses, np.array([order, order - 1]) / (2 * order - 1), 0.0)
        case PolygonCurve() if curve.profile.deltas[-1] == 0:
            loss = AtomicLoss.of(curve)
        case _:
            return math.inf
    log_moment = float(special.logsumexp((order - 1) * loss.losses, b=loss.masses))
    # The sum is only good to a few roundings, which is all of it where the losses are tiny.
    summed = (log_moment * (1 + 1e-12) + 16 * ROUNDING) / (order - 1)
    return min(summed, order * zcdp_rho(curve), curve.epsilon(0.0))


def zcdp_rho(curve: Curve) -> float:
    """A ρ for which the curve is ρ-zCDP.

    For the Laplace mechanism and for ε-DP it is the Kullback-Leibler divergence of the worst
    case, since their Rényi divergence over its order falls as the order grows.
    """
    match curve:
        case Composition():
            return math.fsum(n * zcdp_rho(member) for member, n in curve.members)
        case ConcentratedCurve():
            return curve.rho
        case DirectedCurve() if math.isfinite(curve.rho):
            return curve.rho
        case GaussianCurve() | SgdCurve():
            return gdp_mu(curve) ** 2 / 2
        case LaplaceCurve():
            shift = curve.shift
            return shift**2 / 2 if shift < 1e-3 else (shift + math.expm1(-shift)) * (1 + 1e-12)
    epsilon = curve.epsilon(0.0)
    return epsilon * math.tanh(epsilon / 2)


def gdp_mu(curve: Curve) -> float:
    """A μ for which the curve is μ-GDP at every FPR.

    Sampling earns DP-SGD no credit here: the rarest outputs come from sampling a record every time.
    """
    match curve:
        case Composition():
            return math.hypot(*(math.sqrt(n) * gdp_mu(member) for member, n in curve.members))
        case GaussianCurve():
            return curve.mu
        case SgdCurve() if all(sigma >= LEAST_NOISE for sigma, _, _ in curve.phases):
            return math.hypot(*(math.sqrt(steps) / sigma for sigma, _, steps in curve.phases))
        case LaplaceCurve():
            return _mu_at_middle(curve.advantage(), math.log(0.5) - curve.shift / 2)
    if math.isinf(epsilon := curve.epsilon(0.0)):
        return math.inf
    return _mu_at_middle(math.tanh(epsilon / 2), float(special.log_expit(-epsilon)))


def _mu_at_middle(advantage: float, log_error: float) -> float:
    """The μ whose curve has the same point FPR = FNR, given in both forms for precision."""
    if advantage < 0.5:
        return 2 * math.sqrt(2) * float(special.erfinv(advantage))
    return -2 * float(special.ndtri_exp(log_error))


def _step_divergence(phase: Phase, order: float) -> float:
    """The Rényi divergence of one sampled Gaussian step, in its larger direction.

    The log moment is convex in the order, so a chord between whole orders bounds it.
    """
    if phase.noise_multiplier < LEAST_NOISE:
        return math.inf
    below = math.floor(order)
    moments = [_log_moment(phase, whole) for whole in (below, below + 1)]
    chord = moments[0] + (order - below) * (moments[1] - moments[0])
    return min(chord / (order - 1) * (1 + 1e-9), order / 2 / phase.noise_multiplier**2)


def _log_moment(phase: Phase, order: int) -> float:
    """log E[(P/Q)^order] under Q: a binomial sum over how many of the factors hold the record."""
    sigma, rate, _ = phase
    if order == 1:
        return 0.0
    if order > _LARGEST_SUMMED_ORDER:
        return order * (order - 1) / 2 / sigma**2
    held = np.arange(2, order + 1)
    log_chances = -special.betaln(held + 1, order - held + 1) - math.log(order + 1)
    log_chances += held * math.log(rate) + special.xlog1py(order - held, -rate)
    exponents = held * (held - 1) / 2 / min(sigma, 1e100) ** 2
    log_gains = exponents + np.log(-np.expm1(-exponents))
    return float(np.logaddexp(0.0, special.logsumexp(log_chances + log_gains)))
