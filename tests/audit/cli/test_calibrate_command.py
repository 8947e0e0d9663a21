import re

import pytest

from dpaudit import theory


@pytest.fixture
def calibrate(cli):
    return lambda goal: cli("calibrate", "--sample-rate", 0.002, "--steps", 10_000, *goal.split())


def test_a_risk_goal_saves_noise(calibrate):
    found = calibrate("--fpr 0.01 --tpr 0.1 --json").json
    assert 0.5453179 <= found["noise_multiplier"] <= 0.546 and found["tpr"] <= 0.1
    assert found["epsilon_route"]["noise_multiplier"] > 1.2 * found["noise_multiplier"]


def test_an_epsilon_goal(calibrate):
    found = calibrate("--epsilon 1 --delta 1e-5 --json").json
    assert 1.008066 <= found["noise_multiplier"] <= 1.01 and found["epsilon"] <= 1
    assert found["epsilon_route"] is None


def test_the_printed_noise_meets_the_goal_too(calibrate):
    text = calibrate("--advantage 0.1").out
    printed = float(re.search(r"noise multiplier of ([\d.]+) gives", text)[1])
    assert theory.dpsgd(printed, 0.002, 10_000).advantage() <= 0.1
    assert re.search(r"Saves +\d+% of the noise", text)


@pytest.mark.parametrize(
    ("goal", "message"),
    [("", "exactly one goal"), ("--fpr 0.1 --tpr 0.01", "guessing"), ("--epsilon 1", "delta")],
)
def test_an_unreachable_goal_exits_2(calibrate, goal, message):
    outcome = calibrate(goal)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(("goal", "kinds"), [(0.015, ["certainty"]), (1e-3, [])])
def test_noise_that_leaves_a_few_members_exposed_comes_with_a_warning(cli, goal, kinds):
    flags = "calibrate", "--sample-rate", 0.002, "--steps", 10, "--advantage", goal
    assert [warning["kind"] for warning in cli(*flags, "--json").json["warnings"]] == kinds
    assert ("Warning" in cli(*flags).out) == bool(kinds)
