"""The risk of running several mechanisms on the same data."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dpaudit.theory import checks
from dpaudit.theory.accounting import Part, compose_parts
from dpaudit.theory.closed_forms import GaussianCurve, LaplaceCurve, gdp
from dpaudit.theory.compound import Composition, DirectedCurve, Members
from dpaudit.theory.curve import Curve
from dpaudit.theory.divergences import gdp_mu, renyi_epsilon, zcdp_rho
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.lattice import any_of
from dpaudit.theory.losses import AtomicLoss, LaplaceLoss, Loss
from dpaudit.theory.neighbours import shared
from dpaudit.theory.polygon import ApproximateCurve, PolygonCurve, approximate_dp, symmetric_hull
from dpaudit.theory.profile import Profile
from dpaudit.theory.renyi import LARGEST_DIVERGENCE, ConcentratedCurve, RenyiCurve, rdp, zcdp
from dpaudit.theory.schedule import Phase, checked_phases, merge_phases
from dpaudit.theory.sgd import SgdCurve, schedule_parts

Curves = Iterable[Curve | tuple[Curve, int]]

_ORDERS = 1 + np.geomspace(0.02, 2000, 60)
# A smaller ε is raised to this, and a larger one counts as no privacy at all.
_LEAST_EPSILON, _LARGEST_EPSILON = 1e-30, 1e9


def compose(curves: Curves) -> Curve:
    """The curve of releasing everything. An item is a curve, or ``(curve, times)``.

    A mechanism may depend on earlier answers, but its guarantee must be fixed beforehand. Where
    guarantees are chosen along the way, use ``dpaudit.Ledger``. The result holds for the neighbours
    that all the curves hold for.
    """
    items = _items(curves)
    neighbours = shared(curve.neighbours for curve, _ in items)
    whole = _composed(_members(items))
    return whole if whole.neighbours == neighbours else replace(whole, neighbours=neighbours)


def _composed(members: Members) -> Curve:
    if not members:
        return approximate_dp(0.0)
    if len(members) == 1 and members[0][1] == 1:
        return members[0][0]
    if all(isinstance(curve, GaussianCurve) for curve, _ in members):
        return gdp(math.hypot(*(math.sqrt(n) * gdp_mu(curve) for curve, n in members)))
    if all(isinstance(curve, ConcentratedCurve) for curve, _ in members):
        return zcdp(math.fsum(n * zcdp_rho(curve) for curve, n in members))
    bounds = [compose_parts(_parts(members)), *_summed_bound(members), *_renyi_bound(members)]
    return Composition(symmetric_hull(Profile.join(bounds)), members)


@dataclass(frozen=True)
class CompositionBounds:
    """The total ε at ``delta`` by three methods. Each is infinite where it gives no bound."""

    delta: float
    basic: float
    advanced: float
    exact: float


def compare_composition(curves: Curves, delta: float) -> CompositionBounds:
    """The total ε by summing, by the advanced composition theorem, and from ``compose``.

    The theorem gives √(2·ln(1/δ′)·Σε²) + Σε·(e^ε − 1), where δ′ is the δ that the mechanisms leave
    unused. Curves with no (ε, δ) of their own share the spare δ, or for the theorem half of it.
    """
    items, delta = _items(curves), checks.below_one("delta", delta)
    members, exact = _members(items), compose(items).epsilon(delta)
    stated = [(_stated_bound(curve), n) for curve, n in members]
    spare = delta - math.fsum(bound[1] * n for bound, n in stated if bound)
    if spare < -1e-12 * delta:
        return CompositionBounds(delta, math.inf, math.inf, exact)
    spare, sharers = max(spare, 0.0), sum(n for bound, n in stated if not bound)
    times = np.array([n for _, n in members], dtype=np.float64)

    def epsilons(common: float) -> checks.Floats:
        pairs = zip(stated, members, strict=True)
        return np.array([b[0] if b else c.epsilon(common / sharers) for (b, _), (c, _) in pairs])

    slack = spare / 2 if sharers else spare
    each, advanced = epsilons(spare - slack), math.inf
    with np.errstate(over="ignore"):
        if slack > 0:
            deviation = math.sqrt(-2 * math.log(slack) * float(times @ each**2))
            advanced = deviation + float(times @ (each * np.expm1(each)))
        return CompositionBounds(delta, float(times @ epsilons(spare)), advanced, exact)


def _items(curves: Curves) -> Members:
    """The curves that run at all, and how often."""
    items = []
    for item in curves if isinstance(curves, Iterable) else [None]:
        match item:
            case Curve():
                curve, times = item, 1
            case (Curve() as curve, times):
                times = checks.count("times", times)
            case _:
                raise ParameterError(
                    "Give a list of curves or of (curve, times), such as [(laplace(0.1), 50)]."
                )
        if times:
            items.append((curve, times))
    return tuple(items)


def _members(items: Members) -> Members:
    """The distinct curves that have any risk, and how often each runs."""
    totals: Counter[Curve] = Counter()
    for curve, times in items:
        for member, n in curve.members if isinstance(curve, Composition) else [(curve, 1)]:
            totals[member] += n * times
    return tuple((c, n) for c, n in totals.items() if n and _stated_bound(c) != (0.0, 0.0))


def _stated_bound(curve: Curve) -> tuple[float, float] | None:
    """The (ε, δ) by which a curve is usually quoted, if it has one."""
    if isinstance(curve, ApproximateCurve):
        return curve.bound
    if isinstance(curve, LaplaceCurve):
        return curve.shift, 0.0
    return (epsilon, 0.0) if math.isfinite(epsilon := curve.epsilon(0.0)) else None


def _parts(members: Members) -> list[Part]:
    """The members as privacy losses, with those of one family merged into few."""
    parts: list[Part] = []
    phases: list[tuple[float, float, int]] = []
    shifts: Counter[float] = Counter()
    epsilons: Counter[float] = Counter()
    failures: list[tuple[float, int]] = []
    rho = 0.0
    for curve, times in members:
        match curve:
            case GaussianCurve():
                phases.append((1 / max(curve.mu, _LEAST_EPSILON), 1.0, times))
            case SgdCurve():
                phases += [(sigma, rate, steps * times) for sigma, rate, steps in curve.phases]
            case ConcentratedCurve():
                rho += curve.rho * times
            case DirectedCurve() if curve.profile.epsilons[-1] <= _LARGEST_EPSILON:
                parts.append(curve.part._replace(copies=times))
            case LaplaceCurve() if curve.shift <= _LARGEST_EPSILON:
                shifts[curve.shift] += times
            case ApproximateCurve(bound=(epsilon, delta)) if epsilon <= _LARGEST_EPSILON:
                # (ε, δ) is exactly ε-DP composed with a chance δ of exposure.
                epsilons[epsilon] += times
                failures.append((delta, times))
            case PolygonCurve() if curve.profile.epsilons[-1] <= _LARGEST_EPSILON:
                parts.append(_symmetric(AtomicLoss.of(curve), times))
            case _:
                failures.append((1.0, 1))
    if isinstance(concentrated := zcdp(rho), ConcentratedCurve):
        parts.append(_symmetric(AtomicLoss.of(concentrated), 1))
    parts += [_symmetric(LaplaceLoss(shift), n) for shift, n in _rounded_up(shifts)]
    parts += [_symmetric(_pure_loss(epsilon), n) for epsilon, n in _rounded_up(epsilons)]
    if failure := any_of(failures):
        phases.append((0.0, failure, 1))
    return parts + schedule_parts(checked_phases(phases))


def _symmetric(loss: Loss, times: int) -> Part:
    return Part(loss, loss, times)


def _pure_loss(epsilon: float) -> AtomicLoss:
    odds = math.exp(-epsilon)
    return AtomicLoss(np.array([-epsilon, epsilon]), np.array([odds, 1.0]) / (1 + odds), 0.0)


def _rounded_up(epsilons: Counter[float]) -> list[tuple[float, int]]:
    """Few values of ε that are at least the given ones. They merge as Gaussians of μ = ε would."""
    phases = [Phase(1 / max(e, _LEAST_EPSILON), 1.0, n) for e, n in epsilons.items() if e]
    return [(1 / sigma, n) for sigma, _, n in merge_phases(phases, riskier=True)]


def _summed_bound(members: Members) -> list[Profile]:
    """Basic composition, which merging would otherwise blur."""
    stated = [(bound, n) for curve, n in members if (bound := _stated_bound(curve))]
    epsilon = sum(bound[0] * n for bound, n in stated)
    if len(stated) < len(members) or not math.isfinite(epsilon):
        return []
    epsilon = math.fsum(bound[0] * n for bound, n in stated)
    return [Profile.of(epsilon, any_of([(bound[1], n) for bound, n in stated]))]


def _renyi_bound(members: Members) -> list[Profile]:
    """Summed divergences. A Rényi guarantee says more than its curve does, so these may win."""
    given = [curve.orders for curve, _ in members if isinstance(curve, RenyiCurve)]
    if not given and not any(isinstance(curve, ConcentratedCurve) for curve, _ in members):
        return []
    orders = np.unique(np.concatenate([*given, _ORDERS]))
    orders = orders[np.isfinite(orders)]
    totals = [sum(n * renyi_epsilon(curve, order) for curve, n in members) for order in orders]
    if min(totals) > LARGEST_DIVERGENCE:
        return []
    curve = rdp(orders, totals)
    return [curve.profile] if isinstance(curve, PolygonCurve) else []
