"""A costly run of few steps is replayed in part, and judged as if it had been replayed whole."""

import pytest

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline
from tests.audit.pipeline.window_cases import WIDE


def test_a_correct_run_is_told_how_far_it_was_measured():
    report = Pipeline("wide.py", WIDE).check()
    assert report.details["bill"]["places"][0]["noise_multiplier"] == 2
    assert any("changes after step 5 " in line for line in report.untested)


@pytest.mark.parametrize(
    ("variant", "cause"), [("a_little_low", "noise"), ("centred", "unprotected-state")]
)
def test_faults_show_in_the_first_steps(variant, cause):
    Pipeline(f"wide.py {variant}", WIDE, cause).check()


def test_a_batch_that_enters_a_few_steps_is_not_taken_to_last():
    Pipeline("wide.py smoothed", theory.gdp(20**0.5 / 2)).check()
