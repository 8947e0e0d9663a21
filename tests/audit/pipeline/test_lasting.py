"""A batch's size must not reach the weights, even where no later sum shows the weights."""

import pytest

from tests.audit.pipeline.window_cases import using_its_batch


@pytest.mark.parametrize("steps", [20, 3100], ids=["replayed whole", "replayed in part"])
def test_a_divisor_that_shows_only_in_the_saved_weights_is_found(steps):
    finding = using_its_batch(steps, "actual_size", "unprotected-state").check().findings[0]
    assert "its size" in finding.message


@pytest.mark.parametrize("variant", ["draws", "noisy_size"])
def test_other_things_that_follow_from_the_batch_are_not_accused(variant):
    using_its_batch(20, variant).check()
