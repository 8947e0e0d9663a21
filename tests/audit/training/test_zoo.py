"""Every script of the zoo gets its verdict, and one cause only."""

from pathlib import Path

import pytest

from dpaudit import audit_training
from tests.audit.training.variants import CASES, ZOO, audit_variant

pytestmark = pytest.mark.usefixtures("quick_start")

MENTIONS = {
    "batch_norm": "running_mean",
    "extra_head": "head.weight",
    "bias_without_noise": "2.bias",
    "weighted_after_clipping": "row 123",
    "long_records_split": "row 321",
    "shuffled": "This sampler supports ε",
    "actual_batch_size": "actual number of records",
    "adaptive": "adaptive clip norm",
    "detached_accountant": "holds only 0",
    "two_steps_a_batch": "train again on the batch",
    "skipped_by_loss": "the step is skipped",
    "batch_tokens": "copies of row",
    "rate_from_loss": "the optimizer's lr",
    "bias_recentred": "2.bias outside",
    "error_feedback": "momentum, which gets no noise",
    "rate_from_last_loss": "changes rate,",
    "uniform_noise": "not Gaussian",
    "skips_empty": "Empty batches are skipped",
}
LINES = {
    "low_noise": "optimizer.step()",
    "original_loader": "original = DataLoader(",
    "epsilon_read_early": "get_epsilon",
}
# What cannot be proved is a warning, or is listed as untested. The other scripts get neither.
CAVEATS = {
    "public_pretraining": ["train on other records"],
    "public_steps_between": ["train on other records"],
    "last_step_on_public": ["train on other records"],
    "nan_guard": ["What a skipped step gives away"],
    "every_fifth_held_out": ["no update of their own"],
    "read_ahead": ["no update of their own"],
    "skips_empty_with_noise_to_spare": ["Empty batches are skipped"],
}
ALL_CAVEATS = ["The probe of", *dict.fromkeys(words for one in CAVEATS.values() for words in one)]
# These scripts have a second fault, which is as real as the first.
ALSO = {
    "plain_step_on_augmented_batch": ["accounting"],
    "batch_norm": ["clipping"],
    "reseeded_each_epoch": ["sampling"],
}


@pytest.mark.parametrize(("script", "variant", "cause"), CASES)
def test_verdict_and_cause(script, variant, cause):
    report = audit_variant(script, variant)
    expected = [] if cause is None else [cause, *ALSO.get(variant, [])]
    assert [finding.cause for finding in report.findings] == expected, str(report)
    assert report.verdict == ("not_refuted" if cause is None else "violated"), str(report)
    assert report.epsilon_lower is None
    if variant in MENTIONS:
        assert MENTIONS[variant] in report.findings[0].message
    if cause is None:
        remarks = " ".join([*report.warnings, *report.untested, *report.notes])
        assert [words for words in ALL_CAVEATS if words in remarks] == CAVEATS.get(variant, [])
    if variant in LINES:
        location = report.findings[0].location
        assert (
            LINES[variant]
            in (ZOO / Path(location.file).name).read_text().split("\n")[location.line - 1]
        )
        assert not location.code, "a line of code could hold the secret seed"
    if variant == "ghost":
        assert report.measurements[0].members == 50, "restoring failed, and trials were forked"
    if variant in ("low_noise", "autocast_low_noise", "bfloat16_low_noise"):
        assert report.findings[0].witness["noise_multiplier"] == pytest.approx(1.08, rel=0.02)
    if variant == "hooks":
        measured = [probe["noise_multiplier"] for probe in report.details["probes"]]
        assert measured == pytest.approx([1.2] * len(measured), rel=0.03)
        assert report.details["steps"] == 30
        assert report.measurements[0].tpr > report.measurements[0].fpr


def test_a_step_whose_noise_was_loosely_measured_does_not_name_the_cause(monkeypatch):
    """With these seeds, one small tensor seems quieter than the rest at one step."""
    monkeypatch.setenv("ZOO_SEED", "4")
    (finding,) = audit_variant("by_hand", "low_noise", seed=4).findings
    assert finding.cause == "noise"
    assert finding.witness["noise_multiplier"] == pytest.approx(1.08, rel=0.02)


def test_token_models_in_turn_are_each_held_to_their_own_claim():
    report = audit_training(ZOO / "tokens.py", arguments=["1.0", "2.0"], seed=1, secret_seed=True)
    assert report.verdict == "not_refuted", str(report)
    assert report.claim.delta == 1e-5
    assert any("2 private fits" in line for line in report.untested)
