"""How far an attack's rates go beyond a claim, and how many trials a verdict takes."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from scipy.special import ndtr, ndtri

from dpaudit.attacks.outputs.events import Merit, wilson
from dpaudit.attacks.outputs.features import Floats
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Counts, Design, PooledScores, Scores
from dpaudit.audit.core.judge import Judge
from dpaudit.theory import Curve
from dpaudit.theory.intervals import rate_lower, rate_upper

_PROBITS = np.linspace(-6.5, 0.0, 40)
# Where a whole curve's ε is read off, and an ε too small for any audit to resolve.
_TYPICAL_FPR, _LEAST_EPSILON = 0.01, 1e-3
# Each at first, and then 10% apart, up to more than any audit draws.
_TRIALS = np.unique(np.append(np.arange(4, 40), np.geomspace(40, 1e9, 180)).astype(np.int64))
# On each side: more canaries than one run holds.
_MOST_COINS = 50_000


@dataclass(frozen=True)
class Goal:
    """A measure of attacks, and the value above which one beats the claim."""

    merit: Merit
    bar: float
    rare: float = 0.0
    """The hits below which chance moves an event's log ratio by more than the claim's ε."""

    def excess(self, counts: Counts, caution: float) -> float:
        """The merit beyond the bar, with both rates `caution` standard errors less favourable.

        This is a `Candidate`'s merit. The attack's complement counts too.
        """
        hits = np.array([counts.true_positives, counts.false_positives], dtype=np.float64)
        trials = np.array([counts.members, counts.non_members])
        lower, upper = wilson(hits, trials, caution)
        tpr, fpr = np.array([[lower[0], 1 - upper[1]], [upper[1], 1 - lower[0]]])
        return float(self.merit(tpr, np.maximum(fpr, 1e-300)).max()) - self.bar


def goal_for(claim: Claim | Curve) -> Goal:
    """The ε that an attack shows, or for a whole curve, its separation over the allowed one."""
    curve = claim.curve if isinstance(claim, Claim) else claim
    rare = 2 / max(math.log(curve.tpr(_TYPICAL_FPR) / _TYPICAL_FPR), _LEAST_EPSILON) ** 2
    if isinstance(claim, Claim) and claim.epsilon is not None:
        return Goal(partial(_epsilon, claim.delta), claim.epsilon, rare)
    allowed = ndtri(np.clip(curve.tpr(ndtr(_PROBITS)), 1e-300, 1 - 1e-16)) - _PROBITS
    return Goal(partial(_separation, np.maximum(allowed, 1e-9)), 1.0, rare)


def trials_to_clear(judge: Judge, share: float) -> int:
    """On each side: the fewest with which a look on this `share` can clear the claim."""
    scratch, trials = Judge(judge.claim, confidence=judge.confidence, seed=0), 4
    perfect = scratch.weigh(Counts(trials, trials, 0, trials), share=share, attack="")
    return math.ceil(min(trials * perfect.shortfall, 1e18))


def runs_to_clear(judge: Judge, share: float, canaries: int) -> float:
    """The same for pooled runs of so many canaries each. Infinite if no number is enough."""
    scratch = Judge(judge.claim, confidence=judge.confidence, seed=0)
    coins = (np.arange(2)[:, None] + np.arange(canaries)) % 2 == 0
    perfect = scratch.weigh(PooledScores(2.0 * coins - 1, coins), share=share, attack="")
    return float(np.ceil(len(coins) * perfect.shortfall))


@lru_cache
def coins_to_clear(claim: Claim, confidence: float, share: float, fewest: int) -> float:
    """The same for the canaries of a single run, and at least `fewest`."""
    half = fewest / 2
    while half <= max(_MOST_COINS, fewest / 2):
        perfect = Scores(np.ones(math.ceil(half)), np.zeros(math.ceil(half)), Design.ONE_RUN)
        ruling = Judge(claim, confidence=confidence, seed=0).weigh(perfect, share=share, attack="")
        if ruling.can_clear:
            return 2 * half
        # For a whole curve the judge gives no factor.
        half *= 1.3 * ruling.shortfall if math.isfinite(ruling.shortfall) else 1.7
    return 2 * half if claim.epsilon is not None else math.inf


def trials_to_refute(curve: Curve, level: float, tpr: float = 1.0, fpr: float = 0.0) -> int | None:
    """On each side: the fewest with which these rates beat `curve`. None if no audit has them."""
    hits, alarms = np.floor(tpr * _TRIALS), np.ceil(fpr * _TRIALS)
    enough = refutes(curve, level, hits.astype(np.int64), alarms.astype(np.int64), _TRIALS)
    return int(_TRIALS[enough.argmax()]) if enough.any() else None


def refutes(
    curve: Curve, level: float, hits: np.ndarray, alarms: np.ndarray, trials: np.ndarray
) -> np.ndarray:
    """Whether the judge would take each of these counts, on that many trials a side, to refute."""
    allowed = curve.tpr(rate_upper(alarms, trials, level / 2))
    return np.asarray(rate_lower(hits, trials, level / 2) > allowed)


def _epsilon(delta: float, tpr: Floats, fpr: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(tpr - delta, 1e-300) / fpr))


def _separation(allowed: Floats, tpr: Floats, fpr: Floats) -> Floats:
    # The curve is symmetric and complements are tried too, so FPRs up to a half suffice.
    start = ndtri(fpr)
    ratio = (ndtri(np.maximum(tpr, 1e-300)) - start) / np.interp(start, _PROBITS, allowed)
    return np.asarray(np.where(start <= 0, ratio, np.minimum(ratio, 0.0)))
