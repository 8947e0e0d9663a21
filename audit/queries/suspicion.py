"""What the answers suggest if each has noise of its own. It never refutes a claim."""

import math

import numpy as np
from scipy import special

from dpaudit import theory
from dpaudit.attacks import roc
from dpaudit.attacks.queries import averaging
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.evidence import Scores
from dpaudit.audit.queries.game import Trials

_FEWEST_PASSES, _FEWEST_ALIKE = 5, 20
# Estimates are lowered by so many standard errors, which chance passes 1 time in 700.
_ERRORS = 3


def look_independent(trials: Trials) -> bool:
    """False where the answers share noise, as those from one noisy copy of the data do."""
    chance = math.sqrt(2 / len(trials))
    return averaging.dependence(trials.readings, trials.truth) < 1.05 + 2 * chance


def noise_cancels(trials: Trials) -> bool:
    """Whether the noise of the answers adds up to clearly less than independent noise does."""
    errors = averaging.within_class(np.nan_to_num(trials.readings, nan=0.5), trials.truth)
    apart, chance = float(np.sum(errors**2)), math.sqrt(2 / len(trials))
    return float(np.sum(errors.sum(axis=1) ** 2)) < apart * (0.85 - 3 * chance)


def noise_on_one_side(trials: Trials) -> bool:
    """Whether one of the row's values always gives one first answer, and the other gives many."""
    first, given = trials.readings[:, 0], ~np.isnan(trials.readings[:, 0])
    sides = [first[given & side] for side in (trials.truth, ~trials.truth)]
    if min(map(len, sides)) < _FEWEST_ALIKE:
        return False
    commonest = [np.unique(side, return_counts=True)[1].max() / len(side) for side in sides]
    return bool(max(commonest) == 1 and min(commonest) < 0.75)


def suggested_epsilon(trials: Trials, scores: Scores, delta: float) -> float:
    """The answers' summed ε, read from how often they pass the higher value; less at δ > 0."""
    passed = trials.readings >= 1
    # Each answer counts for itself, since some may be refused or may leave the row out.
    passes = passed.sum(axis=0)
    passed = passed[:, passes >= max(_FEWEST_PASSES, passes.max() / 10)]
    high, low = passed[trials.truth], passed[~trials.truth]
    if not (high.any() and low.any()):
        return 0.0
    rates = passed.mean(axis=0)
    # Unlike the log of a ratio, this has no bias to add up over many answers. It is tanh(ε / 2).
    contrasts = (high.mean(axis=0) - low.mean(axis=0)) / (2 * rates)
    error = math.sqrt(np.sum((1 - rates) / rates) * (1 / len(high) + 1 / len(low))) / 2
    each = np.clip((contrasts.sum() - _ERRORS * error) / len(rates), 0, 1 - 1e-9)
    total = 2 * math.atanh(each) * len(rates)
    error = math.sqrt(1 / len(scores.members) + 1 / len(scores.non_members))
    return min(total, theory.gdp(max(_separation(scores) - _ERRORS * error, 0)).epsilon(delta))


def trials_to_refute(scores: Scores, claim: Claim) -> float:
    """How many trials a refutation would take if the scores were Gaussian."""
    fpr = np.geomspace(1e-6, 0.4, 100)
    tpr = special.ndtr(special.ndtri(fpr) + _separation(scores))
    for trials in np.geomspace(1e3, 1e7, 30).tolist():
        margin = 4.5 / math.sqrt(trials / 2)
        allowed = claim.curve.tpr(np.minimum(fpr + margin * np.sqrt(fpr), 1.0))
        if np.any(tpr - margin * np.sqrt(tpr) > allowed):
            return float(trials)
    return math.inf


def _separation(scores: Scores) -> float:
    """The μ of two Gaussians with the same AUC."""
    auc = np.clip(roc.auc(scores.members, scores.non_members), 0.5, 1 - 1e-9)
    return float(math.sqrt(2) * special.ndtri(auc))
