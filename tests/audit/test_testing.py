import re

import numpy as np
import pytest

import dpaudit

AGES = np.array([30.0, 40.0, 50.0])


def count(values, rng, size, scale=1.0):
    return len(values) + rng.laplace(scale=scale, size=size)


def check(epsilon=1, **options):
    claim = dpaudit.Claim(epsilon=epsilon)
    return dpaudit.assert_not_refuted(
        dpaudit.audit_mechanism, count, AGES, claim, runs=6000, workers=1, **options
    )


def test_a_correct_target_passes_with_a_fixed_seed_and_a_strict_confidence():
    report = check()
    assert (report.seed, report.confidence) == (0, 0.9999)


def test_a_failure_holds_the_finding_and_a_replay_that_works():
    with pytest.raises(AssertionError, match=r"(?s)VIOLATED.*Cause.*Fix") as failure:
        check(arguments={"scale": 0.2})
    line = re.search(r"dpaudit\.replay\(.*", str(failure.value))[0]
    for scale, verdict in ((0.2, "violated"), (1.0, "not_refuted")):
        release = lambda values, rng, size, scale=scale: count(values, rng, size, scale)  # noqa: E731
        assert eval(line, {"dpaudit": dpaudit, "release": release, "data": AGES}).verdict == verdict


def test_an_audit_that_could_not_have_failed_does_not_pass():
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        check(epsilon=20)
