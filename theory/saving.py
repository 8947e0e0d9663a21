"""How much noise a goal for risk saves, against the ε that promises the same."""

import math
from dataclasses import dataclass

from dpaudit.theory import checks
from dpaudit.theory.calibration import NoiseCalibration, calibrate_dpsgd
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.risk_limit import RiskLimit


@dataclass(frozen=True)
class EpsilonRoute:
    """The (ε, δ) that alone implies a goal, its noise, and the share of that which is needless."""

    epsilon: float
    delta: float
    noise_multiplier: float
    saving: float


def epsilon_route(direct: NoiseCalibration, delta: float) -> EpsilonRoute | None:
    """Calibration by way of ε, or None where the goal is an ε or no ε at ``delta`` implies it."""
    epsilon = _implying_epsilon(direct.goal, checks.below_one("delta", delta))
    if epsilon is None:
        return None
    try:
        found = calibrate_dpsgd(direct.sample_rate, direct.steps, epsilon=epsilon, delta=delta)
    except ParameterError:
        return None
    noise = found.noise_multiplier
    saving = max(1 - direct.noise_multiplier / noise, 0.0) if noise else 0.0
    return EpsilonRoute(epsilon, delta, noise, saving)


def _implying_epsilon(goal: RiskLimit, delta: float) -> float | None:
    """The largest ε for which every (ε, δ)-DP mechanism meets the goal."""
    if goal.delta is not None or goal.slack < delta:
        return None
    if goal.fpr is None:
        return math.log1p(2 * (goal.limit - delta) / (1 - goal.limit))
    ratio = max((goal.limit - delta) / goal.fpr, (1 - goal.fpr - delta) / (1 - goal.limit), 1.0)
    return math.log(ratio)
