"""Privacy filters: sums that stay valid when each spend is chosen after seeing earlier answers.

The kind of a ledger's total fixes its filter: summed ε and δ, summed ρ, summed μ², or summed Rényi
ε at one order. Composing privacy loss distributions is tighter, but is not valid for such spends.
"""

import math
from fractions import Fraction

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.theory import Curve, divergences
from dpaudit.theory.polygon import ApproximateCurve

Exact = dict[str, Fraction]


def exact(value: float) -> Fraction:
    """The decimal that a number prints as, so that ten spends of 0.1 make exactly 1."""
    return Fraction(repr(float(value)))


def limits(total: Claim) -> Exact:
    """The total in the units that its filter adds up."""
    if total.epsilon is not None:
        return {"epsilon": exact(total.epsilon), "delta": exact(total.delta)}
    if total.zcdp is not None:
        return {"rho": exact(total.zcdp)}
    if total.gdp is not None:
        return {"mu_squared": exact(total.gdp) ** 2}
    if total.rdp is not None and len(total.rdp) == 1:
        return {"renyi_epsilon": exact(total.rdp[0][1])}
    raise InputError(
        f"A ledger cannot keep a budget of {total.guarantee}. Give its total as epsilon and delta, "
        "as zcdp, as gdp, or as rdp at one order."
    )


def cost(total: Claim, spend: Claim | Curve, delta: float) -> Exact:
    """What a guarantee costs in the units of this total. A curve's ε is read at `delta`."""
    if total.epsilon is not None:
        return _epsilon_and_delta(spend, delta)
    if total.gdp is not None:
        mu = _finite(divergences.gdp_mu(_curve(spend)), total, spend)
        return {"mu_squared": mu**2}
    rho = spend.zcdp if isinstance(spend, Claim) else None
    if total.rdp is None:
        rho = divergences.zcdp_rho(_curve(spend)) if rho is None else rho
        return {"rho": _finite(rho, total, spend)}
    order = total.rdp[0][0]
    divergence = divergences.renyi_epsilon(_curve(spend), order) if rho is None else rho * order
    return {"renyi_epsilon": _finite(divergence, total, spend)}


def fits(price: Fraction, spent: Fraction, limit: Fraction) -> bool:
    """Whether a spend stays within a limit.

    Eleven spends of 1/11 exceed 1 in the 17th digit. That much is forgiven, but once only: an empty
    budget refuses any spend, however small.
    """
    excess = spent + price - limit
    return price == 0 or excess <= 0 or excess <= min(limit / 10**15, price / 10**9)


def _curve(spend: Claim | Curve) -> Curve:
    return spend.curve if isinstance(spend, Claim) else spend


def _epsilon_and_delta(spend: Claim | Curve, delta: float) -> Exact:
    if isinstance(spend, Claim) and spend.epsilon is not None:
        return {"epsilon": exact(spend.epsilon), "delta": exact(spend.delta)}
    curve = _curve(spend)
    if delta == 0 and isinstance(curve, ApproximateCurve):
        epsilon, delta = curve.bound
    elif math.isinf(epsilon := curve.epsilon(delta)):
        raise InputError(
            f"This guarantee has no finite ε at δ = {delta:g}. Give the δ to spend on it "
            "(--delta), as a part of the ledger's total δ."
        )
    return {"epsilon": exact(epsilon), "delta": exact(delta)}


def _finite(amount: float, total: Claim, spend: Claim | Curve) -> Fraction:
    if math.isinf(amount):
        name = spend.guarantee if isinstance(spend, Claim) else "this curve"
        raise InputError(
            f"This ledger keeps {total.guarantee}, and no finite amount of that is known to cover "
            f"{name}. State the mechanism's own guarantee, such as gdp for Gaussian noise. A "
            "ledger whose total is an epsilon and a delta takes every guarantee."
        )
    return exact(amount)
