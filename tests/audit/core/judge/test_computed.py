import math

import numpy as np
import pytest

from dpaudit import Claim, Verdict
from dpaudit.audit.core.evidence import Counts, RateLimits, Rates
from dpaudit.audit.core.judge import Judge
from dpaudit.theory import laplace


def refutes(claim, tpr, fpr):
    return Judge(claim).weigh(Rates(tpr, fpr, 1e-25), share=0, attack="a test").refuted


@pytest.mark.parametrize("epsilon", [0.1, 1, 20])
def test_computed_rates_must_pass_epsilon_by_one_percent(epsilon):
    verdicts = [refutes(Claim(epsilon), 0.1, 0.1 / math.exp(epsilon * k)) for k in (1.005, 1.02)]
    assert verdicts == [False, True]


def test_computed_rates_must_pass_delta_by_five_percent():
    assert [refutes(Claim(1, 1e-9), k * 1e-9, 1e-25) for k in (1.04, 1.1)] == [False, True]


@pytest.mark.parametrize(("spent", "verdict"), [(8, "not_refuted"), (8.3, "inconclusive")])
def test_limits_clear_a_claim_that_few_trials_cannot_and_refute_none(spent, verdict):
    judge, fpr = Judge(Claim(epsilon=8)), np.geomspace(1e-20, 1, 200)
    judge.weigh(Counts(50, 50, 0, 50), share=1, attack="a test")
    judge.weigh(RateLimits(laplace(spent).tpr(fpr), fpr), share=0, attack="any test")
    assert judge.report("mechanism", runs=100, untested=()).verdict == verdict
    judge.cannot_clear("Something is unknown.")
    assert judge.report("mechanism", runs=100, untested=()).verdict is Verdict.INCONCLUSIVE
