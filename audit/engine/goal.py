"""How the search ranks attacks: by how far they would go beyond the claim."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from dpaudit.attacks.outputs.events import Merit
from dpaudit.attacks.outputs.features import Floats
from dpaudit.audit.core.claim import Claim

_PROBITS = np.linspace(-6.5, 0.0, 40)


@dataclass(frozen=True)
class Goal:
    """A measure of attacks, and the value above which one beats the claim."""

    merit: Merit
    bar: float


def goal_for(claim: Claim) -> Goal:
    """The ε that an attack shows, or for a whole curve, its separation over the allowed one."""
    if claim.epsilon is not None:
        return Goal(partial(_epsilon, claim.delta), claim.epsilon)
    allowed = ndtri(np.clip(claim.curve.tpr(ndtr(_PROBITS)), 1e-300, 1 - 1e-16)) - _PROBITS
    return Goal(partial(_separation, np.maximum(allowed, 1e-9)), 1.0)


def _epsilon(delta: float, tpr: Floats, fpr: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(tpr - delta, 1e-300) / fpr))


def _separation(allowed: Floats, tpr: Floats, fpr: Floats) -> Floats:
    # The curve is symmetric and complements are tried too, so FPRs up to a half suffice.
    start = ndtri(fpr)
    ratio = (ndtri(np.maximum(tpr, 1e-300)) - start) / np.interp(start, _PROBITS, allowed)
    return np.asarray(np.where(start <= 0, ratio, np.minimum(ratio, 0.0)))
