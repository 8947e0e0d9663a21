import numpy as np
import pytest

from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import RowReadings, Wording


def test_fifty_answers_leave_the_known_share_of_the_noise():
    noise = np.random.default_rng(0).laplace(size=(20_000, 50))
    errors = averaging.error_by_count(noise, np.array([50]))
    assert errors["mean"][0] / np.sqrt(2) == pytest.approx(0.141, abs=0.002)
    assert errors["median"][0] / np.sqrt(2) == pytest.approx(0.110, abs=0.002)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 11, 50])
def test_the_theory_of_the_median_matches_simulation(count):
    medians = np.median(np.random.default_rng(1).laplace(size=(40_000, count)), axis=1)
    expected = medians.std() / np.sqrt(2)
    assert averaging.laplace_median_error(count) == pytest.approx(expected, rel=0.025)


@pytest.mark.parametrize("wording", Wording)
@pytest.mark.parametrize("size", [1, 2, 9])
def test_queries_hold_distinct_rows_and_the_target_where_due(wording, size):
    if wording is Wording.REWORD and size == 1:
        size = 3
    asked = averaging.queries(wording, 4, 10, size, 30, np.random.default_rng(0))
    assert len(asked) == 30
    for number, rows in enumerate(asked):
        assert len(set(rows.tolist())) == len(rows) > 0
        assert (4 in rows) == (not wording.paired or number % 2 == 0)


def test_the_likelihood_reaches_the_composed_bound_and_the_mean_does_not():
    """50 answers at ε = 0.1 allow 63.6% on a fair bit."""
    rng = np.random.default_rng(2)
    truth = rng.random(40_000) < 0.5
    readings = truth[:, None] + rng.laplace(scale=10, size=(len(truth), 50))
    runs = RowReadings(readings, truth, [()] * len(truth))
    statistics = averaging.statistics(runs)
    likelihood, mean = statistics["Laplace likelihood"](runs), statistics["mean"](runs)
    assert np.mean((likelihood > 25) == truth) == pytest.approx(0.636, abs=0.007)
    assert np.mean((mean > 0.5) == truth) == pytest.approx(0.600, abs=0.007)
