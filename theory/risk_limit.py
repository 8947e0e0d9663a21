"""A limit on one measure of risk."""

import math
from dataclasses import dataclass

from dpaudit.theory import checks
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError


@dataclass(frozen=True)
class RiskLimit:
    """A limit on the TPR at ``fpr``, on ε at ``delta``, or, with neither, on the advantage."""

    limit: float
    fpr: float | None = None
    delta: float | None = None

    @classmethod
    def of(
        cls,
        advantage: float | None,
        fpr: float | None,
        tpr: float | None,
        epsilon: float | None,
        delta: float | None,
    ) -> "RiskLimit":
        """The one goal that these arguments state."""
        match advantage, fpr, tpr, epsilon, delta:
            case limit, None, None, None, None if limit is not None:
                return cls(checks.below_one("advantage", limit))
            case None, at, limit, None, None if at is not None and limit is not None:
                at, limit = checks.probability("fpr", at), checks.below_one("tpr", limit)
                if limit < at:
                    raise ParameterError(
                        f"No mechanism keeps the TPR below the FPR: guessing at random gives a "
                        f"TPR of {at:g} at an FPR of {at:g}. Ask for a TPR above it, not {limit:g}."
                    )
                return cls(limit, fpr=at)
            case None, None, None, limit, at if limit is not None:
                at = checks.below_one("delta", 0.0 if at is None else at)
                return cls(checks.number("epsilon", limit), delta=at)
        raise ParameterError(
            "Give exactly one goal: an advantage, an fpr with a tpr, or an epsilon with a delta."
        )

    def __str__(self) -> str:
        if self.fpr is not None:
            return f"TPR ≤ {self.limit:g} at FPR {self.fpr:g}"
        if self.delta is not None:
            return f"ε ≤ {self.limit:g} at δ = {self.delta:g}"
        return f"advantage ≤ {self.limit:g}"

    @property
    def slack(self) -> float:
        """The largest chance of exposing a record outright that the goal allows."""
        return self.limit - (self.fpr or 0.0) if self.delta is None else self.delta

    @property
    def remedy(self) -> str:
        """How to give some slack to a goal that has none."""
        if self.delta is not None:
            return "Give a delta above 0, well below 1 / (number of records)."
        return (
            "Allow a TPR above the FPR." if self.fpr is not None else "Allow an advantage above 0."
        )

    def measure(self, curve: Curve) -> float:
        """The curve's value of what the goal limits."""
        if self.fpr is not None:
            return curve.tpr(self.fpr)
        return curve.advantage() if self.delta is None else curve.epsilon(self.delta)

    def met_by(self, curve: Curve) -> bool:
        """Whether the curve is within the limit."""
        return self.measure(curve) <= self.limit

    def ranking(self, curve: Curve) -> tuple[float, float]:
        """A key that orders curves from safe to risky."""
        return self.measure(curve), curve.advantage()

    def excess(self, curve: Curve) -> float:
        """The log of how far the curve exceeds the goal. It is positive only if the goal fails."""
        value, floor = self.measure(curve), self.fpr or 0.0
        if min(value, self.limit) <= floor:
            return -math.inf if value <= self.limit else math.inf
        excess = math.log(value - floor) - math.log(self.limit - floor)
        return min(excess, 0.0) if value <= self.limit else max(excess, math.ulp(1.0))
