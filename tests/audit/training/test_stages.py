"""What surrounds the private steps: other training, other data sets, other accountants."""

import pytest

from dpaudit import Claim, audit_training
from tests.audit.training.variants import AROUND, DELTA, RUNS, ZOO, audit_variant, epsilon_of

pytestmark = pytest.mark.usefixtures("quick_start")

# One of each way to a verdict. The zoo benchmark runs them all.
WORDS = {
    "rescaled_slice": "train the weights of the private model",
    "no_optimizer_or_loader": "train the weights of the private model",
    "head_from_a_checkpoint": "the private steps depend on their weights",
    "features_of_an_encoder": "the private steps depend on their weights",
    "temperature": "part of the finished model",
    "jittered_each_epoch": "The 15 steps spend",
    "epsilon_of_a_shorter_run": "another accountant",
    "no_noise_anywhere": "no noise at all",
    "baseline_that_stops_early": "train a baseline",
    "baseline_on_the_same_batches": "train a baseline",
    "baseline_ahead": "train a baseline",
    "bias": "changes model.bias, to which no noise is added",
    "baseline_by_hand": "also trains other.bias and other.weight",
    "private_by_hand": "also trains other.bias and other.weight",
    "in_one_module": "share its module",
    "in_one_module_by_hand": "also trains",
    "saved_in_one_module": "to which no noise is added",
    "loose_tensor": "also trains baseline.weight",
    "in_a_closure": "also trains baseline.weight",
    "in_one_dict": "also trains weights['baseline']",
    "taught_by_the_baseline": "changes baseline.weight",
    "noise_thrown_away": "no noise at all",
    "public_table_of_equal_shape": "train on other records",
    "blank_rows_last": "the number of records",
    "curve_accountant": "noisy steps read",
    "second_fit": "2 private models",
    "federated": "not DP-SGD",
    "noise_on_the_result": "not DP-SGD",
    "in_a_fork": "No Gaussian or Laplace noise was seen",
}


@pytest.mark.parametrize(("script", "variant", "verdict"), [c for c in AROUND if c[1] in WORDS])
def test_verdict_and_reason(script, variant, verdict):
    report = audit_variant(script, variant)
    assert report.verdict == verdict, str(report)
    assert WORDS[variant] in " ".join(str(report).split())
    assert len(report.findings) == (verdict == "violated")
    assert not report.warnings


def test_a_baseline_that_steps_first_hides_no_fixed_seed():
    claim = Claim(epsilon_of(*RUNS["beside"]), DELTA)
    arguments = ["opacus_with_seeded_noise"]
    report = audit_training(ZOO / "beside.py", claim, arguments=arguments, seed=1, confidence=0.999)
    assert [finding.cause for finding in report.findings] == ["randomness"], str(report)


def test_a_head_in_a_module_of_its_own_is_no_baseline():
    finding = audit_variant("beside", "head_by_hand").findings[0]
    assert finding.cause == "unprotected-state"
    assert "other.weight" in finding.message
