"""The curve of DP-SGD: Poisson sampling and Gaussian noise, with add-remove neighbours."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dpaudit.theory.accounting import TAIL, Part, compose_parts
from dpaudit.theory.closed_forms import gdp
from dpaudit.theory.curve import Curve
from dpaudit.theory.lattice import any_of
from dpaudit.theory.losses import AtomicLoss, SampledGaussianLoss, SwappedGaussianLoss
from dpaudit.theory.neighbours import ADD_REMOVE
from dpaudit.theory.polygon import PolygonCurve
from dpaudit.theory.profile import Profile
from dpaudit.theory.schedule import Phase, checked_phases, merge_phases

# Parameters beyond these are moved to them, or to no noise at all, which only adds risk.
LEAST_NOISE = 1e-5
MOST_NOISE = 1e7
LEAST_RATE = 1e-20


@dataclass(frozen=True, eq=False, repr=False)
class SgdCurve(PolygonCurve):
    """A curve that remembers its phases, so that composing it again loses nothing."""

    phases: tuple[Phase, ...]


def dpsgd(noise_multiplier: float, sample_rate: float, steps: int) -> Curve:
    """DP-SGD in which each step takes each record independently with chance ``sample_rate``.

    The curve does not hold for shuffled batches of fixed size.
    """
    return dpsgd_schedule([(noise_multiplier, sample_rate, steps)])


def dpsgd_schedule(phases: Iterable[tuple[float, float, int]]) -> Curve:
    """DP-SGD in phases of (noise multiplier, sample rate, steps), as in Opacus's ``history``.

    The schedule must not depend on the private data or on the run's own outputs.
    """
    return schedule_curve(checked_phases(phases), TAIL).for_neighbours(ADD_REMOVE)


def schedule_curve(phases: list[Phase], tail: float) -> Curve:
    """The curve of checked phases, accurate where δ is well above ``tail``."""
    if all(phase.noise_multiplier < LEAST_NOISE for phase in phases):
        return PolygonCurve(Profile.of(0.0, exposure(phases)))
    if all(phase.sample_rate == 1 and phase.noise_multiplier >= LEAST_NOISE for phase in phases):
        return gdp(math.hypot(*(math.sqrt(steps) / sigma for sigma, _, steps in phases)))
    return SgdCurve(compose_parts(schedule_parts(phases), tail), tuple(phases))


def schedule_parts(phases: list[Phase]) -> list[Part]:
    """The phases as parts of a composition."""
    noisy = [
        Phase(min(sigma, MOST_NOISE), max(rate, LEAST_RATE), steps)
        for sigma, rate, steps in phases
        if sigma >= LEAST_NOISE
    ]
    parts = [gaussian_part(*phase) for phase in merge_phases(noisy, riskier=True)]
    if chance := exposure(phases):
        exposed = AtomicLoss(np.zeros(1), np.array([1 - chance]), chance)
        parts.append(Part(exposed, exposed, 1))
    return parts


def gaussian_part(sigma: float, rate: float, copies: int) -> Part:
    """A sampled Gaussian mechanism as a part of a composition."""
    if rate == 1:
        whole = SampledGaussianLoss(sigma / math.sqrt(copies), 1.0)
        return Part(whole, whole, 1)
    step = SampledGaussianLoss(sigma, rate)
    return Part(step, SwappedGaussianLoss(step), copies)


def exposure(phases: list[Phase]) -> float:
    """The chance that a record is sampled in a step without noise."""
    return any_of([(rate, steps) for sigma, rate, steps in phases if sigma < LEAST_NOISE])
