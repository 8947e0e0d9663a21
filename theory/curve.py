"""The trade-off curve: the one object from which every measure of risk is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpaudit.theory import checks
from dpaudit.theory.checks import Floats
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.neighbours import Neighbours, describe, implied_by, of_group

Numbers = Sequence[float] | NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Curve(ABC):
    """The best that any attacker can do in telling two neighbouring data sets apart.

    A curve covers both orders of the neighbours, so it is symmetric and its TPR is concave (Dong,
    Roth and Su, "Gaussian Differential Privacy"). Where it is computed numerically, it errs towards
    more risk. Each method maps a number to a float, and an array to an array of the same shape.

    ``neighbours`` names those for which it holds. It is None for a curve such as ``gdp(1)``, which
    holds for whichever its sensitivity was worked out for.
    """

    neighbours: Neighbours = field(default=None, kw_only=True, repr=False)

    def holds_for(self, neighbours: str) -> bool:
        """Whether the curve may stand for a guarantee with these neighbours."""
        wanted = implied_by(neighbours)
        return self.neighbours is None or wanted <= self.neighbours

    def for_neighbours(self, neighbours: str) -> Self:
        """The same curve, marked as worked out for these neighbours."""
        if self.neighbours is not None and not self.holds_for(neighbours):
            raise ParameterError(
                f"This curve holds for {describe(self.neighbours)} neighbours, not {neighbours}."
            )
        return replace(self, neighbours=implied_by(neighbours))

    @overload
    def tpr(self, fpr: float) -> float: ...
    @overload
    def tpr(self, fpr: Numbers) -> Floats: ...
    def tpr(self, fpr: float | Numbers) -> float | Floats:
        """The largest true positive rate of any attack with this false positive rate."""
        return _answer(self._tpr, "fpr", fpr)

    @overload
    def fnr(self, fpr: float) -> float: ...
    @overload
    def fnr(self, fpr: Numbers) -> Floats: ...
    def fnr(self, fpr: float | Numbers) -> float | Floats:
        """The least false negative rate: ``1 - tpr(fpr)``, with small values kept exact."""
        return _answer(self._fnr, "fpr", fpr)

    @overload
    def delta(self, epsilon: float) -> float: ...
    @overload
    def delta(self, epsilon: Numbers) -> Floats: ...
    def delta(self, epsilon: float | Numbers) -> float | Floats:
        """The least δ for which the curve implies (ε, δ)-DP."""
        return _answer(self._delta, "epsilon", epsilon, high=math.inf)

    @overload
    def epsilon(self, delta: float) -> float: ...
    @overload
    def epsilon(self, delta: Numbers) -> Floats: ...
    def epsilon(self, delta: float | Numbers) -> float | Floats:
        """The least ε ≥ 0 for which the curve implies (ε, δ)-DP; infinite if there is none."""
        return _answer(self._epsilon, "delta", delta)

    def advantage(self) -> float:
        """The largest TPR − FPR of any attack."""
        return self.delta(0.0)

    @overload
    def bayes_risk(self, prior: float) -> float: ...
    @overload
    def bayes_risk(self, prior: Numbers) -> Floats: ...
    def bayes_risk(self, prior: float | Numbers) -> float | Floats:
        """The least probability of *error* in guessing membership, from this prior."""
        return _answer(self._bayes_risk, "prior", prior)

    @overload
    def attack_success(self, baseline: float) -> float: ...
    @overload
    def attack_success(self, baseline: Numbers) -> Floats: ...
    def attack_success(self, baseline: float | Numbers) -> float | Floats:
        """The most that reconstruction, attribute inference or singling out can succeed.

        ``baseline`` is the best chance, without the release, of an attacker who knows all other
        records. An attack that beat the bound would be a membership test above the curve.
        """
        return _answer(self._tpr, "baseline", baseline)

    @overload
    def posterior(self, prior: float, fpr: float = 0.0) -> float: ...
    @overload
    def posterior(self, prior: Numbers, fpr: float = 0.0) -> Floats: ...
    def posterior(self, prior: float | Numbers, fpr: float = 0.0) -> float | Floats:
        """The most that an attacker can come to believe in membership, from this prior.

        With ``fpr`` 0 the bound covers every output, and the odds grow by at most e^ε. That needs
        δ = 0: otherwise a rare output may be conclusive, and the answer is 1. With ``fpr`` above 0
        it bounds the precision of any attack that flags at least that share of non-members.
        """
        fpr = checks.probability("fpr", fpr)
        evidence = math.log(self.tpr(fpr)) - math.log(fpr) if fpr else self.epsilon(0.0)

        def update(belief: Floats) -> Floats:
            doubt = (1 - belief) * math.exp(-evidence)
            return np.divide(belief, belief + doubt, out=np.zeros_like(belief), where=belief > 0)

        return _answer(update, "prior", prior)

    def group(self, k: int) -> "Curve":
        """The curve for ``k`` records at once: one person's, or those of ``k`` relatives.

        It applies the TPR function ``k`` times, which holds however the records are correlated.
        It also covers replacing ``k // 2`` records, where this curve adds or removes one.
        """
        k = checks.count("k", k, least=1)
        return self if k == 1 else replace(self._group(k), neighbours=of_group(self.neighbours))

    def _bayes_risk(self, prior: Floats) -> Floats:
        # The best test is the tangent whose slope is the prior odds.
        rarer = np.minimum(prior, 1 - prior)
        log_odds = np.log1p(-rarer) - np.log(np.maximum(rarer, math.ulp(0.0)))
        return rarer * self._overlap(np.maximum(log_odds, 0.0))

    @abstractmethod
    def _tpr(self, fpr: Floats) -> Floats: ...

    @abstractmethod
    def _fnr(self, fpr: Floats) -> Floats: ...

    @abstractmethod
    def _delta(self, epsilon: Floats) -> Floats: ...

    @abstractmethod
    def _overlap(self, epsilon: Floats) -> Floats:
        """1 − δ(ε), computed on its own because the difference loses small values."""

    @abstractmethod
    def _epsilon(self, delta: Floats) -> Floats: ...

    @abstractmethod
    def _group(self, k: int) -> "Curve": ...


def _answer(
    function: Callable[[Floats], Floats], name: str, values: ArrayLike, high: float = 1.0
) -> float | Floats:
    if isinstance(values, float) and 0 <= values <= high:
        return float(function(np.array([values]))[0])
    array = checks.within(name, values, 0.0, high)
    answers = function(array.ravel())
    return answers.reshape(array.shape) if array.ndim else float(answers[0])
