import math

import pytest

from dpaudit import Claim
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.engine.goal import goal_for, trials_to_clear, trials_to_refute


@pytest.mark.parametrize("epsilon", [0.5, 1, 6])
def test_the_trials_for_a_perfect_attack_match_the_closed_form(epsilon):
    def fewest(bound):
        return math.log(0.0005) / -math.log1p(math.exp(-bound))

    claim = Claim(epsilon=epsilon)
    assert 1 <= trials_to_refute(claim.curve, 0.001) / fewest(epsilon) < 1.15
    assert 1 <= trials_to_clear(Judge(claim, confidence=0.99), 0.1) / fewest(epsilon + 0.5) < 1.1


def test_rates_within_the_claim_never_refute_it():
    assert trials_to_refute(Claim(epsilon=1).curve, 0.05, tpr=0.5, fpr=0.2) is None


@pytest.mark.parametrize("claim", [Claim(epsilon=1), Claim(gdp=0.5), Claim(epsilon=1).curve])
def test_the_excess_is_above_zero_only_beyond_the_claim_and_beyond_doubt(claim):
    goal = goal_for(claim)
    assert goal.excess(Counts(500, 1000, 50, 1000), 2) > 0
    assert goal.excess(Counts(950, 1000, 500, 1000), 2) > 0
    assert goal.excess(Counts(5, 10, 0, 10), 2) < 0
    assert goal.excess(Counts(500, 1000, 400, 1000), 0) < 0
