"""A batch's size must not reach the weights, even where no later sum shows the weights."""

import pytest

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline


def audit(steps, variant, cause=None):
    """Every gradient is clipped along its input, and so is the same under other weights."""
    command = f"uses_its_batch.py {steps} 0.001 {variant}"
    return Pipeline(command, theory.dpsgd(2, 0.1, steps), cause).check()


@pytest.mark.parametrize("steps", [20, 3100], ids=["replayed whole", "replayed in part"])
def test_a_divisor_that_shows_only_in_the_saved_weights_is_found(steps):
    finding = audit(steps, "actual_size", "unprotected-state").findings[0]
    assert "its size" in finding.message


@pytest.mark.parametrize("variant", ["draws", "noisy_size"])
def test_other_things_that_follow_from_the_batch_are_not_accused(variant):
    audit(20, variant)
