"""Steps with equal noise need not have one clip norm."""

import pytest

from dpaudit import theory
from tests.audit.pipeline.cases import Pipeline
from tests.audit.pipeline.schedule_cases import scheduled


@pytest.mark.parametrize(
    "run",
    [
        (12, "drop"),
        (24, "restarts"),
        (12, "drop", "full_batch"),
        (12, "drop", "shuffled"),
    ],
)
@pytest.mark.parametrize("fault", [(), ("low",)])
def test_a_falling_clip_norm_is_judged_step_by_step(run, fault):
    scheduled(*run, *fault).check()


def test_steps_before_the_first_exact_move_are_not_given_its_norm():
    assert scheduled(12, "warm_up", "full_batch").audit().verdict != "violated"
    scheduled(12, "warm_up", "full_batch", "low").check()


def test_a_first_step_whose_gradients_are_small_is_measured_under_the_other_label():
    """On this seed, the initial weights nearly fit the outliers."""
    report = Pipeline("with_numpy.py full_batch a_little_low", theory.gdp(1)).audit(5)
    assert [finding.cause for finding in report.findings] == ["noise"]


def test_a_norm_that_falls_late_in_a_costly_run_is_not_taken_to_stay():
    pipeline = scheduled(3100, "drop")
    spent = pipeline.check().details["bill"]["epsilon"]
    assert spent == pytest.approx(pipeline.claim.epsilon(1e-5), 0.01)


def test_the_figure_of_a_finding_is_not_above_the_truth():
    (finding,) = scheduled(12, "drop", "shuffled", "low").check().findings
    truth = theory.gdp((3 + 0.2**2) ** 0.5 / 1.8).epsilon(1e-5)
    assert 0.97 * truth < finding.witness["supported_epsilon"] <= truth


def test_the_plot_has_no_move_of_a_record_under_the_norm():
    report = scheduled(12, "drop").check()
    (plot,) = (one for one in report.plots if one.title.startswith("Noise multiplier"))
    assert set(plot.series[0].y) == {2}
