"""Targets that meet their claim exactly, judged hundreds of times, and their broken twins."""

import math

import numpy as np
import pytest

from dpaudit import Claim, Verdict, audit_scores
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge

CONFIDENCE = 0.8
REPEATS = 200


def laplace(member, rng, strength=1.0):
    return strength * member + rng.laplace(size=len(member))


def gaussian(member, rng, strength=1.0):
    return strength * member + rng.normal(size=len(member))


def randomized_response(member, rng, strength=1.0):
    return np.where(rng.random(len(member)) < 1 / (1 + math.exp(strength)), 1 - member, member)


def each_may_be_published(member, rng, strength=1.0):
    published = rng.random(len(member)) < 0.002 * strength**5
    return np.where(published, 10 * member - 5, randomized_response(member, rng))


def all_may_be_published(member, rng):
    return member if rng.random() < 0.1 else rng.random(len(member))


EXACT = [
    (laplace, Claim(laplace=1)),
    (gaussian, Claim(gdp=1)),
    (randomized_response, Claim(epsilon=1)),
    (each_may_be_published, Claim(epsilon=1, delta=0.002)),
]


def verdict(mechanism, claim, design, seed, trials=600, **changes):
    rng = np.random.default_rng(seed)
    member = rng.integers(0, 2, trials)
    scores = mechanism(member, rng, **changes)
    return audit_scores(scores, member, claim, design=design, confidence=CONFIDENCE).verdict


@pytest.mark.parametrize("design", ["independent", "one-run"])
@pytest.mark.parametrize(("mechanism", "claim"), EXACT)
def test_an_exact_target_is_rarely_accused(mechanism, claim, design):
    verdicts = [verdict(mechanism, claim, design, seed) for seed in range(REPEATS)]
    assert verdicts.count(Verdict.VIOLATED) <= (1 - CONFIDENCE) * REPEATS


@pytest.mark.parametrize("design", ["independent", "one-run"])
@pytest.mark.parametrize(("mechanism", "claim"), EXACT)
def test_its_broken_twin_is_caught(mechanism, claim, design):
    assert verdict(mechanism, claim, design, 0, trials=4000, strength=3.0) is Verdict.VIOLATED


def test_records_that_share_a_run_are_not_counted_as_independent():
    claim = Claim(epsilon=0, delta=0.1)

    def alarms(design):
        judged = []
        for seed in range(REPEATS):
            rng = np.random.default_rng(seed)
            member = rng.integers(0, 2, 200)
            scores = all_may_be_published(member, rng)
            judged.append(audit_scores(scores, member, claim, design=design).verdict)
        return judged.count(Verdict.VIOLATED)

    assert alarms("one-run") <= 0.05 * REPEATS < alarms("independent")


def test_repeated_looks_at_several_attacks_stay_within_the_budget():
    rng, alarms = np.random.default_rng(0), 0
    tpr, fpr = math.e / (1 + math.e), 1 / (1 + math.e)
    for _ in range(REPEATS):
        judge = Judge(Claim(epsilon=1), confidence=CONFIDENCE)
        for attack in "ab":
            counts = None
            for look in range(1, 5):
                n = 50 * 2**look
                fresh = Counts(rng.binomial(n, tpr), n, rng.binomial(n, fpr), n)
                counts = fresh if counts is None else counts + fresh
                judge.weigh(counts, share=3 / (np.pi * look) ** 2, attack=attack)
        alarms += judge.report("test", runs=0, untested=[]).verdict is Verdict.VIOLATED
    assert alarms <= (1 - CONFIDENCE) * REPEATS
