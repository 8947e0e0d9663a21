"""What one pair spends, in all and at each call site, from its charges or from its best attack."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import RateLimits, Rates
from dpaudit.audit.core.judge import tolerated
from dpaudit.audit.trace.alignment import Charge, composed
from dpaudit.audit.trace.laws import Affine, Law
from dpaudit.audit.trace.pair_model import PairModel
from dpaudit.audit.trace.rates import ModelAttack
from dpaudit.audit.trace.tape import CallSite
from dpaudit.theory import Curve
from dpaudit.theory.checks import Floats

_USUAL_DELTA = 1e-6
_FPRS = np.concatenate([[0], np.geomspace(1e-300, 1e-26, 30), np.geomspace(1e-25, 0.9, 1500)])
# An attack that succeeds this often is shown in preference to a rarer one.
_MATERIAL = 1e-6
_NO_PRIVACY = 700.0


def quoted_delta(claim: Claim) -> float:
    """The δ at which ε is added up. A claim such as zCDP has no finite ε without one."""
    return claim.delta or (0.0 if math.isfinite(claim.curve.epsilon(0.0)) else _USUAL_DELTA)


@dataclass
class Spending:
    """No attack on the pair does better than these rates."""

    limits: RateLimits
    epsilon: float
    weights: dict[CallSite, float] = field(default_factory=lambda: defaultdict(float))
    """In proportion to each call site's part of ε."""
    moves: dict[CallSite, float] = field(default_factory=lambda: defaultdict(float))
    """The largest at each call site, in scales."""

    @classmethod
    def of_charges(cls, charges: Counter[Charge], claim: Claim) -> "Spending":
        curve, delta = composed(charges), quoted_delta(claim)
        spending = cls(RateLimits(curve.tpr(_FPRS), _FPRS), curve.epsilon(delta))
        for charge, times in charges.items():
            spending.weights[charge.site] += times * charge.move ** (2 if delta else 1)
            spending.moves[charge.site] = max(spending.moves[charge.site], charge.move)
        return spending

    @classmethod
    def of_attacks(cls, found: Sequence[ModelAttack], model: PairModel, claim: Claim) -> "Spending":
        delta, grain = quoted_delta(claim), model.grain
        rates = [_beyond_grain(attack, grain) for attack in found]
        epsilons = [_epsilon(attack, grain, claim) for attack in found]
        tpr, fpr = map(np.concatenate, zip(*rates, strict=True))
        spending, attack = cls(RateLimits(tpr, fpr), max(epsilons)), found[int(np.argmax(epsilons))]
        for name, laws in attack.readouts.items():
            if site := site_of(model, laws):
                cells = attack.cells[name]
                spending.weights[site] += cells.merit if delta else cells.gain
                spending.moves[site] = max(spending.moves[site], move_of(laws))
        return spending

    def exceeds(self, claim: Claim, steps: int = 1) -> bool:
        """For tables that are so many neighbours apart."""
        beyond = self.limits.tpr > tolerated(claim.curve.group(steps), self.limits.fpr)
        return bool(beyond.any()) or (math.isinf(self.epsilon) and not quoted_delta(claim))

    def delta(self, epsilon: float) -> float:
        gaps = self.limits.tpr - math.exp(min(epsilon, _NO_PRIVACY)) * self.limits.fpr
        return float(gaps.max(initial=0.0))

    def best_rates(self, claim: Claim, steps: int) -> Rates | None:
        return _best(self.limits.tpr, self.limits.fpr, claim.curve.group(steps), claim.delta, 1e-25)


def _beyond_grain(attack: ModelAttack, grain: float) -> tuple[Floats, Floats]:
    return np.maximum(attack.tpr - grain, 0.0), np.minimum(attack.fpr + grain, 1.0)


def _epsilon(attack: ModelAttack, grain: float, claim: Claim) -> float:
    """Infinite where an event that the other table never gives is too likely for the claim."""
    delta = quoted_delta(claim)
    allowed = max(1.05 * delta + 1e6 * grain, 3 * claim.curve.tpr(grain) * (not delta))
    if np.any((attack.tpr > allowed) & (attack.fpr < grain)):
        return math.inf
    tpr, fpr = _beyond_grain(attack, grain)
    with np.errstate(all="ignore"):
        rare = np.log(np.fmax((tpr - delta) / fpr, 1.0))
    return max(float(rare.max(initial=0.0)), 0.0 if delta else attack.pure_epsilon)


def refuting_rates(attack: ModelAttack, grain: float, claim: Claim) -> Rates | None:
    """At the threshold that shows the largest ε, if any beats the claim."""
    return _best(*_beyond_grain(attack, grain), claim.curve, claim.delta, grain)


def _best(tpr: Floats, fpr: Floats, curve: Curve, delta: float, least: float) -> Rates | None:
    fpr = np.maximum(fpr, least)
    tpr = np.minimum(tpr, 1 - least)
    beats = tpr > tolerated(curve, fpr) * (1 + 2e-4)  # The judge rounds both rates.
    if not beats.any():
        return None
    beats &= (tpr > _MATERIAL) | ~(beats & (tpr > _MATERIAL)).any()
    with np.errstate(all="ignore"):
        shown = np.where(beats, np.log(np.fmax((tpr - delta) / fpr, 1.0)), -1.0)
    at = int(np.argmax(np.where(shown >= 0.998 * shown.max(), tpr, -1.0)))
    return Rates(float(tpr[at]), float(fpr[at]), least, float((tpr - fpr).max()))


def site_of(model: PairModel, laws: list[Law]) -> CallSite | None:
    """Where a readout's noise is drawn. Without noise, it is the coin that chose the branch."""
    pairs = list(zip(model.fits, laws, strict=True))
    own = [fit.runs.site(law.draws[0]) for fit, law in pairs if law.draws]
    held = [fit.runs.site(draw) for fit in model.fits for draw in fit.runs.held]
    return next(iter([*own, *held]), None)


def move_of(laws: list[Law]) -> float:
    """In scales of the noise, or 0 where the readout is no line."""
    lines = [law for law in laws if isinstance(law, Affine) and law.slope]
    if len(lines) < len(laws):
        return 0.0
    first, offsets = lines[0], [line.offset for line in lines]
    own = first.distribution.parameters[0] if first.distribution.name.startswith("discrete") else 1
    return float((max(offsets) - min(offsets)) / abs(first.slope * own))
