import pytest

from tests.audit.pipeline.cases import USUAL, Pipeline
from tests.audit.pipeline.jax_cases import PIPELINES

QUICK = ("with_jax.py optax", "with_jax.py never_split", "correlated.py banded 1.94 2 cyclic")


@pytest.mark.parametrize("name", QUICK)
def test_each_pipeline_gets_its_verdict_and_cause(name):
    {one.name: one for one in PIPELINES}[name].check()


def test_noise_that_a_later_step_takes_out_is_not_cleared():
    # Each draw is added once and subtracted once, so the sum of all steps has no noise.
    Pipeline("with_numpy.py noise_drawn_ahead taken_out_again", USUAL, "randomness").check()
    report = Pipeline("with_numpy.py noise_drawn_ahead taken_out_of_the_weights", USUAL).audit()
    assert report.verdict == "inconclusive"
    assert "Mix the draws first" in report.details["inconclusive"][0]
