"""Curves from the objects of the dp-accounting library."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.closed_forms import gdp, laplace
from dpaudit.theory.composition import compose
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.losses import AtomicLoss
from dpaudit.theory.mechanisms import (
    discrete_laplace,
    from_atoms,
    randomized_response,
    subsample,
)
from dpaudit.theory.neighbours import ADD_REMOVE
from dpaudit.theory.polygon import no_privacy
from dpaudit.theory.renyi import rdp, zcdp
from dpaudit.theory.sgd import dpsgd_schedule

# Events with less noise than this are taken to have none.
_LEAST_NOISE = 1e-50


def from_pld(pld: Any, neighbours: str = ADD_REMOVE) -> Curve:
    """The curve of a pessimistic ``PrivacyLossDistribution``, the worse of its two directions.

    It can be no more accurate than the distribution, which after composition is unreliable for δ
    below about 1e-10. ``from_event`` has no such limit. A distribution does not record its
    ``neighbours``, so state them unless they are dp-accounting's default.
    """
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    if not isinstance(pld, PrivacyLossDistribution):
        raise ParameterError(f"Give a dp-accounting PrivacyLossDistribution, not {pld!r}.")
    # The library offers no public view of the masses, and its own queries overflow at ε = 710.
    remove, add = pld._pmf_remove, pld._pmf_add
    return from_atoms(_atoms(remove), None if add is remove else _atoms(add)).for_neighbours(
        neighbours
    )


def from_event(event: Any) -> Curve:
    """The curve of a ``DpEvent``, for add-remove neighbours.

    Randomized response has no such neighbours, and counts as replacing one answer.
    """
    import dp_accounting as events

    curves, phases = [], []
    for leaf, times in _leaves(event, 1):
        match leaf:
            case events.PoissonSampledDpEvent(event=events.GaussianDpEvent() as noise):
                phases.append((noise.noise_multiplier, leaf.sampling_probability, times))
            case events.NoOpDpEvent():
                pass
            case _:
                if (curve := _leaf_curve(leaf)).neighbours is None:
                    curve = curve.for_neighbours(ADD_REMOVE)
                curves.append((curve, times))
    return compose([*curves, (dpsgd_schedule(phases), 1 if phases else 0)])


def _atoms(pmf: Any) -> AtomicLoss:
    if not pmf._pessimistic_estimate:
        raise ParameterError(
            "This distribution is an optimistic estimate, which understates risk. "
            "Build it with pessimistic_estimate=True."
        )
    dense = pmf.to_dense_pmf()
    masses = np.asarray(dense._probs, dtype=np.float64)
    if not np.isfinite(masses).all() or math.isnan(dense._infinity_mass):
        raise ParameterError("This distribution holds NaN or infinity. Use from_event instead.")
    # A negative mass shows the size of the FFT's rounding error, which may have lowered any other.
    masses = masses - 2 * masses.min(initial=0.0)
    losses = (dense._lower_loss + np.arange(len(masses))) * float(dense._discretization)
    return AtomicLoss(losses, masses, min(max(float(dense._infinity_mass), 0.0), 1.0))


def _leaves(event: Any, times: int) -> Iterator[tuple[Any, int]]:
    """The events that are no composition, and how often each runs."""
    import dp_accounting as events

    match event:
        case events.ComposedDpEvent():
            for inner in event.events:
                yield from _leaves(inner, times)
        case events.SelfComposedDpEvent():
            yield from _leaves(event.event, times * checks.count("count", event.count))
        case _:
            yield event, times


def _leaf_curve(event: Any) -> Curve:
    from dp_accounting import dp_event as events

    match event:
        case events.NonPrivateDpEvent():
            return no_privacy()
        case events.GaussianDpEvent() | events.LaplaceDpEvent():
            noise = checks.number("noise_multiplier", event.noise_multiplier)
            family = gdp if isinstance(event, events.GaussianDpEvent) else laplace
            return family(1 / noise) if noise > _LEAST_NOISE else no_privacy()
        case events.DiscreteLaplaceDpEvent():
            # dp-accounting reads a parameter of 0 as no noise at all.
            decay = event.noise_parameter
            return discrete_laplace(decay, event.sensitivity) if decay else no_privacy()
        case events.RandomizedResponseDpEvent():
            return randomized_response(event.noise_parameter, event.num_buckets)
        case events.ZCDpEvent():
            orders = 1 + np.geomspace(1e-3, 1e6, 200)
            return rdp(orders, event.xi + event.rho * orders) if event.xi else zcdp(event.rho)
        case events.PoissonSampledDpEvent():
            return subsample(from_event(event.event), event.sampling_probability)
    raise ParameterError(
        f"Cannot make a curve from {type(event).__name__}. Account for it with dp-accounting, "
        "then pass its privacy loss distribution to from_pld, or its Rényi bounds to rdp."
    )
