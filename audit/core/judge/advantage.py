"""Works out a report's tightness from the rulings and their ROC curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Evidence, RateLimits, Rates
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.report import Basis
from dpaudit.audit.core.tightness import Tightness
from dpaudit.audit.render.figures import Series
from dpaudit.theory import calibrate, gdp, laplace
from dpaudit.theory.checks import Floats
from dpaudit.theory.intervals import mu_from_rates, rate_lower, rate_upper

# Beyond these no audit resolves an advantage.
_LEAST_MU, _MOST_MU = 1e-6, 100.0
# The shape of a ROC shows only in this many points, each with this many errors of both kinds.
_FEWEST_POINTS, _FEWEST_ERRORS = 4, 3
# A ROC looks Gaussian if that curve fits it this many times better than a Laplace one.
_BETTER_FIT = 1.5


@dataclass
class Weighed:
    """A ruling, what it was held against, and the attack's whole ROC where that is known."""

    ruling: Ruling
    standard: Standard
    roc: Series | None
    advantage: float | None = None
    """That of the best attack, where a trace has computed it."""


def computed_advantage(evidence: Evidence) -> float | None:
    if isinstance(evidence, RateLimits):
        return float((evidence.tpr - evidence.fpr).max(initial=0.0))
    if isinstance(evidence, Rates):
        return max(evidence.advantage, evidence.tpr - evidence.fpr)
    return None


def tightness_of(weighed: Sequence[Weighed], claim: Claim | None, level: float) -> Tightness | None:
    """That of the attack which is surest to come near its curve, the claim's own if possible."""
    if claim is None:
        return None
    judged = [_per_record(one, claim) for one in weighed if one.standard.curve is not None]
    attacks = [one for one in judged if one.ruling.measurement]
    refuted = any(one.ruling.refuted for one in weighed)
    if on_claim := [one for one in attacks if one.standard.curve is claim.curve]:
        attacks = on_claim + [one for one in attacks if one.ruling.refuted]
    limits = [one for one in judged if one.advantage is not None and not one.ruling.measurement]
    traced = limits and not refuted and all(one.ruling.can_clear for one in limits)
    reached = [(found, one) for one in attacks if (found := _reached(one, level))]
    allowed = claim.curve.advantage() if traced else 0.0
    if reached:
        found, best = max(reached, key=lambda pair: (pair[0].share_interval or (0,))[0])
    elif allowed:
        found, best = Tightness(allowed_by="the claim", allowed_advantage=allowed), limits[0]
    else:
        return None
    if allowed:
        # Whole percents tell no more of a record's value than the bill does.
        most = max(one.advantage or 0.0 for one in limits)
        found = replace(found, traced_share=math.ceil(100 * most / allowed - 1e-6) / 100)
    if best.standard.curve is not claim.curve:
        return found
    alike = [one.ruling.mu_lower for one in attacks if one.standard.description == found.allowed_by]
    found = replace(found, mu_lower=max((mu for mu in alike if mu is not None), default=None))
    if not claim.epsilon:
        return found
    usual = {"Laplace": laplace(claim.epsilon).advantage() / found.allowed_advantage}
    if claim.delta and (mu := _allowed_mu(claim.epsilon, claim.delta)):
        usual["Gaussian"] = gdp(mu).advantage() / found.allowed_advantage
        # The strongest attack may clip its score, and so hide the shape of the noise.
        exceeding = (
            one
            for own, one in reached
            if one.standard.curve is claim.curve
            and (own.share_interval or (0,))[0] > usual["Gaussian"]
        )
        if not refuted and not traced and any(map(_looks_gaussian, exceeding)):
            found = replace(found, gdp_to_test=mu)
    return replace(found, usual_shares=usual)


def _per_record(one: Weighed, claim: Claim) -> Weighed:
    """A large group's curve allows nearly any advantage, so its attack is set beside the claim."""
    if one.standard.group == 1 or one.standard.basis is Basis.PREMISE:
        return one
    return replace(one, standard=replace(one.standard, curve=claim.curve, description="the claim"))


def _reached(one: Weighed, level: float) -> Tightness | None:
    """At the best threshold. Its interval is that of one point, so it only describes."""
    seen, curve = one.ruling.measurement, one.standard.curve
    assert seen is not None and curve is not None and one.standard.description
    if not (allowed := curve.advantage()):
        return None
    if one.advantage is not None:
        share = low = high = round(one.advantage / allowed, 2)
    else:
        fpr, tpr = _points(one)
        at, trials = np.argmax(tpr - fpr), np.array([seen.members, seen.non_members])
        hits = np.rint(np.array([tpr[at], fpr[at]]) * trials)
        lower, upper = rate_lower(hits, trials, level / 2), rate_upper(hits, trials, level / 2)
        rates = np.array([[tpr[at], lower[0], upper[0]], [fpr[at], upper[1], lower[1]]])
        gaps = rates[0] - rates[1]
        if one.standard.basis is Basis.CLAIM and one.standard.group > 1:
            # What one record would show, if the group's separation is that of Gaussian noise.
            rates = np.clip(rates, 0.5 / trials[:, None], 1 - 0.5 / trials[:, None])
            gaps = 2 * ndtr(mu_from_rates(*rates) / one.standard.group / 2) - 1
        share, low, high = (max(float(gap), 0.0) / allowed for gap in gaps)
    return Tightness(
        allowed_by=one.standard.description,
        allowed_advantage=allowed,
        share=share,
        share_interval=(low, high),
    )


def _points(one: Weighed) -> tuple[Floats, Floats]:
    seen = one.ruling.measurement
    assert seen is not None
    fpr, tpr = (one.roc.x, one.roc.y) if one.roc else ((), ())
    return np.array([seen.fpr, *fpr]), np.array([seen.tpr, *tpr])


@cache
def _allowed_mu(epsilon: float, delta: float) -> float | None:
    """Rounded up to three digits, so that correct Gaussian noise meets it."""
    if gdp(_LEAST_MU).delta(epsilon) > delta:
        return None
    mu = calibrate(gdp, _LEAST_MU, _MOST_MU, epsilon=epsilon, delta=delta).parameter
    unit = 10.0 ** (math.floor(math.log10(mu)) - 2)
    return float(f"{math.ceil(mu / unit) * unit:.3g}")


def _looks_gaussian(one: Weighed) -> bool:
    """Whether the ROC keeps its height in the tails, where that of Laplace noise falls away."""
    seen, (fpr, tpr) = one.ruling.measurement, _points(one)
    assert seen is not None
    inner = np.minimum(fpr * seen.non_members, (1 - tpr) * seen.members) >= _FEWEST_ERRORS
    inner &= (tpr > 0) & (fpr < 1)
    fpr, tpr = fpr[inner], tpr[inner]
    if len(np.unique(fpr)) < _FEWEST_POINTS or (advantage := (tpr - fpr).max()) <= 0:
        return False
    variance = tpr * (1 - tpr) / seen.members + fpr * (1 - fpr) / seen.non_members
    # Each family's best curve, among those whose advantage is near the measured one.
    advantages = np.minimum(advantage * np.linspace(0.7, 1.1, 21), 1 - 1e-9)
    gaussian, laplacian = (
        min(float(np.sum((family(size).tpr(fpr) - tpr) ** 2 / variance)) for size in sizes)
        for family, sizes in (
            (gdp, 2 * ndtri((1 + advantages) / 2)),
            (laplace, -2 * np.log1p(-advantages)),
        )
    )
    return _BETTER_FIT * gaussian < laplacian
