"""Noise that is shared, linked between steps or seeded, and what a report may say of records."""

import numpy as np
import pytest

from dpaudit import Claim, audit_step
from dpaudit.attacks.gradients.noise import ChannelNoise, noise_scales, scale_along
from dpaudit.attacks.gradients.step import ChannelKind, StepChannel
from tests.audit.training import noise_cases, steps
from tests.audit.training.variants import audit_variant


def causes(report):
    return [finding.cause for finding in report.findings]


def why(report):
    assert report.verdict == "inconclusive", str(report)
    return " ".join(report.details["inconclusive"])


def test_bounds_hold_for_a_small_tensor_whose_noise_might_be_that_of_a_large_one():
    rng, misses = np.random.default_rng(0), np.zeros(2)
    weight, bias = (
        StepChannel(ChannelKind.WEIGHT, "weight"),
        StepChannel(ChannelKind.WEIGHT, "bias"),
    )
    direction = {weight: np.full(200, 0.05), bias: np.full(4, 0.5)}
    for _ in range(100):
        noise = {}
        for channel, deviation in (weight, 1), (bias, 1.15):
            first, *rest = rng.normal(0, deviation, (20, direction[channel].size))
            noise[channel] = ChannelNoise(first)
            for draw in rest:
                noise[channel].add(draw)
        misses += (
            noise_scales(noise, 0.05)[bias].upper < 1.15,
            scale_along(direction, noise, 0.05).upper < (0.5 + 1.15**2) ** 0.5,
        )
    assert misses.max() <= 5


def test_layers_with_their_own_clip_norms_need_their_own_noise():
    assert [steps.per_layer(seed).verdict for seed in range(3)] == ["not_refuted"] * 3
    assert steps.per_layer(0, bias_noise=0.8).verdict == "violated"


@pytest.mark.parametrize(
    ("shared", "layout"),
    [
        ("one draw", "two tensors"),
        ("one draw", "one tensor"),
        ("one draw", "reversed"),
        ("most of a draw", "two tensors"),
        ("nothing", "two tensors"),
    ],
)
def test_shared_noise_is_found_where_gradients_are_alike(shared, layout):
    report = steps.alike_gradients(1, shared, layout)
    assert causes(report) == ["randomness"] * (shared != "nothing"), str(report)
    assert report.verdict != "inconclusive"


def test_a_step_that_takes_its_noise_back_is_told_from_momentum():
    assert steps.with_memory(1, "momentum").verdict == "not_refuted"
    for kept in "noise", "noise in a closure":
        assert "back 1 step later" in why(steps.with_memory(1, kept))


def test_tree_noise_is_judged_by_a_replay():
    report = noise_cases.audit_script("as_written/dp_ftrl.py --broken", 1, 1, max_steps=4)
    assert causes(report) == ["noise"], str(report)
    assert report.details["method"] == "replay"
    assert not any("Poisson" in note for note in report.notes)


@pytest.mark.parametrize(("variant", "lag"), [("drawn_again", 1), ("cancels_a_little_later", 7)])
def test_noise_that_comes_back_cannot_be_cleared(variant, lag):
    assert f"back {lag} step" in why(noise_cases.linked_noise(variant, 1, most_steps=8))


def test_momentum_in_the_gradient_is_cleared():
    report = noise_cases.linked_noise("smoothed_gradient", 1, most_steps=4)
    assert report.verdict == "not_refuted", str(report)


def test_records_that_affect_each_others_gradients_cannot_be_cleared(quick_start):
    report = audit_variant("language", "batch_tokens_under_a_loose_clip")
    assert "depends on the other records" in why(report)


def test_noise_that_is_10_percent_low_is_found_in_a_small_loop():
    assert causes(noise_cases.small_loop("low_noise", 1)) == ["noise"]


def test_a_fixed_seed_is_listed_after_the_faults_of_the_algorithm():
    report = noise_cases.seeded("constant low_noise", 1)
    assert causes(report) == ["noise", "randomness"]
    assert "the same noise and the same batch" in report.findings[1].message
    assert [finding.location.code for finding in report.findings] == [
        "optimizer.step()",
        "torch.manual_seed(SEEDS[name])",
    ]


def test_the_default_seed_of_hugging_faces_trainer():
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers.trainer")
    public, secret = (
        noise_cases.audit_script("trainer.py", None, 1, max_steps=1, secret_seed=secret)
        for secret in (False, True)
    )
    assert causes(public) == ["randomness"], str(public)
    assert "PrivateTrainer(" in public.findings[0].location.code
    assert secret.verdict == "not_refuted", str(secret)


def test_a_seed_from_the_clock_is_no_finding():
    assert noise_cases.seeded("clock", 1).verdict == "not_refuted"


def test_a_secret_seed_is_no_finding_and_one_distributed_process_is_probed():
    report = noise_cases.seeded("constant distributed", 1, secret_seed=True)
    assert report.verdict == "not_refuted", str(report)
    assert report.details["probes"][0]["noise_multiplier"] == pytest.approx(1.2, rel=0.03)


def test_a_step_with_a_fixed_seed():
    assert causes(steps.with_generator(1, np.random.default_rng(42))) == ["randomness"]
    assert causes(steps.with_generator(1, np.random.RandomState(42), 0.6)) == [
        "noise",
        "randomness",
    ]
    assert causes(steps.seeded_by_count(1)) == ["randomness"]
    assert steps.seeded_by_count(1, secret_seed=True).verdict == "not_refuted"
    from_system = np.random.default_rng(3**80)
    assert steps.with_generator(1, from_system).verdict == "not_refuted"


def test_a_report_does_not_give_the_size_of_an_unclipped_gradient():
    def step(weights, batch, rng):
        return weights - batch.sum(axis=0) - rng.normal(0, 1, 100)

    records = np.random.default_rng(0).normal(size=(50, 100))
    first, second = (
        audit_step(step, np.zeros(100), scale * records, Claim(gdp=1), seed=1)
        for scale in (1, 1.03)
    )
    assert causes(first) == ["clipping"]
    assert first.findings[0].message == second.findings[0].message
    assert first.findings[0].witness == second.findings[0].witness
    assert first.details["probes"] == second.details["probes"]
    assert [plot.title for plot in first.plots if "neighbours" in plot.title] == []
