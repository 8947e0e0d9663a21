"""Every script of the zoo gets its verdict, and one cause only."""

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
}
# These scripts have a second fault, which is as real as the first.
ALSO = {"batch_norm": ["clipping"], "reseeded_each_epoch": ["sampling"]}


@pytest.mark.parametrize(("script", "variant", "cause"), CASES)
def test_verdict_and_cause(script, variant, cause):
    report = audit_variant(script, variant)
    expected = [] if cause is None else [cause, *ALSO.get(variant, [])]
    assert [finding.cause for finding in report.findings] == expected, str(report)
    assert report.verdict == ("not_refuted" if cause is None else "violated"), str(report)
    assert report.epsilon_lower is None
    if variant in MENTIONS:
        assert MENTIONS[variant] in report.findings[0].message
    if variant == "low_noise":
        assert report.findings[0].witness["noise_multiplier"] == pytest.approx(1.08, rel=0.02)
    if variant == "hooks":
        measured = [probe["noise_multiplier"] for probe in report.details["probes"]]
        assert measured == pytest.approx([1.2] * len(measured), rel=0.03)
        assert report.details["steps"] == 30
        assert report.measurements[0].tpr > report.measurements[0].fpr
        assert any("seeds" in warning for warning in report.warnings)


def test_token_models_in_turn_are_each_held_to_their_own_claim():
    report = audit_training(ZOO / "tokens.py", arguments=["1.0", "2.0"], seed=1)
    assert report.verdict == "not_refuted", str(report)
    assert report.claim.delta == 1e-5
    assert any("2 private fits" in line for line in report.untested)
