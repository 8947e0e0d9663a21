"""What follows if each answer spends the ε that the user declares for it."""

import bisect
import math

import numpy as np

from dpaudit import theory
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Premise


def composition(epsilon: float, delta: float, answers: int, remark: str = "") -> Premise:
    """Any noise for which each answer is (ε, δ)-DP; never Laplace noise alone."""
    curve = theory.compose([(theory.approximate_dp(epsilon, delta), answers)])
    words = "one answer" if answers == 1 else f"the composition of {answers:,} answers"
    return Premise(curve, f"{words} at ε = {epsilon:g}{remark}")


def paid_answers(claim: Claim, epsilon: float, most: int) -> int:
    """The most answers whose composition keeps to the claim. No search goes beyond `most`."""
    if claim.epsilon is not None and claim.delta == 0:
        return math.floor(claim.epsilon / epsilon + 1e-9)
    fpr = np.geomspace(1e-9, 0.5, 200)

    def too_many(answers: int) -> bool:
        composed = composition(epsilon, 0.0, answers).curve
        return bool(np.any(composed.tpr(fpr) > claim.curve.tpr(fpr) * (1 + 1e-6)))

    return bisect.bisect_left(range(1, most + 1), True, key=too_many)
