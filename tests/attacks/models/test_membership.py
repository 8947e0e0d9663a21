import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from dpaudit.attacks.models import blind, canaries, signals
from dpaudit.attacks.models.membership import (
    Cut,
    Moments,
    Reference,
    ShadowPairs,
    complementary_halves,
)


def shadows(gap, pairs=8, records=2000, seed=0):
    """Records of very different difficulty, whose margin rises by `gap` in training."""
    rng = np.random.default_rng(seed)
    halves = np.array([complementary_halves(np.zeros(records, int), rng) for _ in range(pairs)])
    member = np.stack([halves, ~halves], axis=1)
    margins = rng.normal(0, 4, records) + gap * member + rng.normal(size=member.shape)
    return ShadowPairs(margins, halves)


def aucs(pairs):
    return {
        attack: roc_auc_score(np.arange(2 * len(ours)) < len(ours), np.r_[ours, theirs])
        for attack, ours, theirs in pairs.held_out(0)
    }


def side(*values):
    found = Moments.empty(1)
    for value in values:
        found = found.plus(np.array([value]))
    return found


def test_margin_is_the_log_odds_of_the_class():
    logits = np.array([[2.0, 0.0, -1.0], [900.0, 0.0, 0.0]])
    margins = signals.class_margin(logits, np.array([0, 0]))
    assert margins == pytest.approx([1.68674, 900 - np.log(2)], abs=1e-5)


@pytest.mark.parametrize("form", [lambda z: z, special.log_softmax, special.softmax])
def test_logits_log_probabilities_and_probabilities_agree(form):
    logits = np.random.default_rng(0).normal(0, 2, (50, 4))
    outputs = np.array([form(row) for row in logits])
    weights = signals.log_weights(outputs, probabilities=signals.are_probabilities(outputs))
    expected = special.logit(special.softmax(logits, axis=1)[:, 2])
    assert signals.class_margin(weights, np.full(50, 2)) == pytest.approx(expected)


def test_outputs_that_are_all_zero_are_logits():
    assert not signals.are_probabilities(np.zeros((5, 3)))


def test_certainty_lies_one_step_beyond_a_forests_other_votes():
    margins = special.logit(np.array([[0, 0.02, 0.5, 0.98, 1]]))
    signals.make_finite(margins)
    assert special.expit(margins[0]) == pytest.approx([0.01, 0.02, 0.5, 0.98, 0.99], abs=1e-3)


def test_lira_is_the_ratio_of_two_normal_densities():
    reference = Reference(side(3.0, 4.0, 5.0), side(-2.0, 0.0, 2.0))
    expected = stats.norm.logpdf(3, 4, 1) - stats.norm.logpdf(3, 0, 2)
    assert reference.lira_online(np.array([3.0])) == pytest.approx(expected)
    assert reference.lira_offline(np.array([3.0])) == pytest.approx(1.5)


def test_rmia_is_the_share_of_records_with_a_lower_ratio():
    pairs = shadows(1, records=101)
    target = pairs.margins[0, 0]
    ratio = special.expit(target) / special.expit(pairs.margins).mean(axis=(0, 1))
    expected = (ratio[:, None] > ratio).mean(axis=1) + 0.5 / 101
    assert pairs.reference.rmia(target) == pytest.approx(expected)


def test_lira_nears_the_best_possible_auc():
    found = aucs(shadows(1.5, pairs=32))
    assert found["LiRA online"] == pytest.approx(stats.norm.cdf(1.5 / 2**0.5), abs=0.02)
    assert found["LiRA offline"] == pytest.approx(stats.norm.cdf(1.5 / 2**0.5), abs=0.02)


def test_attacks_find_nothing_where_nothing_leaks_even_with_few_shadows():
    assert list(aucs(shadows(0, pairs=2)).values()) == pytest.approx([0.5] * 3, abs=0.025)


def test_exposure_singles_out_the_records_that_leak():
    gap = np.where(np.arange(2000) < 20, 4.0, 0.0)
    exposure = shadows(gap).reference.exposure()
    assert set(np.argsort(-exposure)[:20]) == set(range(20))
    assert exposure[20:].mean() == pytest.approx(0.5, abs=0.01)


def test_a_cut_through_tied_scores_keeps_its_fpr():
    cut = Cut.at(0.01, np.repeat([0.0, 1.0], [80, 20]))
    assert cut.share(np.ones(5)) == pytest.approx(0.05)


def test_halves_split_every_class():
    strata = np.repeat([0, 1, 2], [2, 7, 90])
    half = complementary_halves(strata, np.random.default_rng(0))
    assert np.abs(np.bincount(strata[half]) - [1, 3.5, 45]).max() <= 0.5


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_distant_canaries_stay_finite(dtype):
    x = np.array([[0, 1e3], [0, -1e3], [np.nan, 5]], dtype=dtype)
    far = canaries.distant(x, 100, 300, np.random.default_rng(0))
    assert far.dtype == dtype and np.isfinite(far).all() and np.abs(far[:, 0]).max() > 0


def test_blind_attack_sees_a_shift_and_nothing_else():
    rng = np.random.default_rng(0)
    x, member = rng.normal(size=(600, 5)), np.arange(600) < 300
    assert blind.on_features(x, member, rng).sigmas < 3
    assert blind.on_features(x + 0.5 * member[:, None], member, rng).sigmas > 4
