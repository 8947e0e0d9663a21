import math
from statistics import NormalDist

import numpy as np
import pytest

from dpaudit import Claim, Report, audit_mechanism, audit_scores, theory
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Judge, Premise

APPROXIMATE = Claim(epsilon=1, delta=1e-5)
NORMAL = NormalDist()


def scored(noise, shift, runs, claim, seed=0, design="independent"):
    rng = np.random.default_rng(seed)
    member = rng.random(2 * runs) < 0.5
    scores = getattr(rng, noise)(size=2 * runs) + shift * member
    return audit_scores(scores, member, claim, design=design)


def words(report):
    return " ".join(str(report).split())


def judged(counts, claim, premise=None):
    judge = Judge(claim)
    judge.weigh(counts, share=1, attack="an attack", premise=premise)
    return judge.report("test", runs=0, untested=[])


@pytest.mark.parametrize(
    ("counts", "share", "reading"),
    [
        (Counts(7300, 10_000, 2700, 10_000), 0.46, "little or nothing to spare"),
        (Counts(5500, 10_000, 4500, 10_000), 0.1, "cautious or the attack is weak"),
        (Counts(55, 100, 45, 100), 0.1, "too few to say more"),
    ],
)
def test_the_share_is_of_the_advantage_that_the_claim_allows(counts, share, reading):
    report = judged(counts, Claim(epsilon=1))
    assert report.tightness.share == pytest.approx(share / math.tanh(0.5))
    assert reading in words(report)
    assert reading in " ".join(report.to_html().split())
    assert Report.from_dict(report.to_dict()).tightness == report.tightness


def test_a_share_past_the_limit_that_is_not_proved_is_said_to_be_so():
    report = scored("normal", 1.3, 2000, Claim(gdp=1), design="one-run")
    assert report.verdict != "violated" and report.tightness.share_interval[0] > 1
    assert "past the limit, though these trials do not prove it" in words(report)


def test_the_best_threshold_counts_and_not_the_one_that_bounds_epsilon():
    tightness = scored("normal", 1, 20_000, Claim(gdp=2)).tightness
    low, high = tightness.share_interval
    assert low < (2 * NORMAL.cdf(0.5) - 1) / (2 * NORMAL.cdf(1) - 1) < high < low + 0.05


def test_mu_is_bounded_under_a_gaussian_claim_alone():
    counts, claim = Counts(400, 1000, 100, 1000), Claim(gdp=1)
    expected = pytest.approx(NORMAL.inv_cdf(0.369469) - NORMAL.inv_cdf(0.120288), abs=1e-5)
    assert judged(counts, claim).tightness.mu_lower == expected
    assert "μ is at least 0.84," in words(judged(counts, claim))
    assert (
        judged(counts, claim, Premise(claim.curve, "known weights")).tightness.mu_lower == expected
    )
    assert judged(counts, claim, Premise(theory.gdp(3), "a step")).tightness.mu_lower is None
    assert judged(counts, APPROXIMATE).tightness.mu_lower is None


@pytest.mark.parametrize("design", ["independent", "one-run"])
def test_the_bound_on_mu_is_the_largest_claim_that_is_refuted(design):
    mu = scored("normal", 1, 2000, Claim(gdp=1), design=design).tightness.mu_lower
    assert 0.4 < mu < 1
    assert scored("normal", 1, 2000, Claim(gdp=mu - 0.01), design=design).verdict == "violated"
    assert scored("normal", 1, 2000, Claim(gdp=mu + 0.01), design=design).verdict != "violated"


@pytest.mark.parametrize(
    ("noise", "shift", "advised"),
    [("normal", 0.4, True), ("normal", 0.268, False), ("laplace", 1, False)],
)
def test_only_too_little_gaussian_noise_gets_advice(noise, shift, advised):
    reports = [scored(noise, shift, 5000, APPROXIMATE, seed) for seed in range(5)]
    assert {report.verdict for report in reports} == {"not_refuted"}
    assert ["--gdp 0.269" in words(report) for report in reports] == [advised] * 5


def test_the_advice_leads_to_a_refutation():
    def count(data, rng, size):
        return len(data) + rng.normal(0, 2.6, size)

    def audited(claim):
        return audit_mechanism(count, [1, 2], claim, black_box=True, runs=60_000, seed=0, workers=1)

    report = audited(APPROXIMATE)
    assert report.verdict == "not_refuted"
    assert audited(Claim(gdp=report.tightness.gdp_to_test)).verdict == "violated"


def test_a_trace_shows_that_the_mechanism_is_cautious():
    def count(data, rng):
        return len(data) + rng.laplace(0, 4)

    report = audit_mechanism(count, [1, 2], Claim(epsilon=1), seed=0, workers=1)
    share = (1 - math.exp(-1 / 8)) / math.tanh(0.5)
    assert report.tightness.traced_share == pytest.approx(share, abs=0.01)
    assert "out of any attack's reach" in words(report)


def test_a_claim_that_allows_nothing_has_no_share():
    assert judged(Counts(50, 100, 50, 100), Claim(epsilon=0)).tightness is None
