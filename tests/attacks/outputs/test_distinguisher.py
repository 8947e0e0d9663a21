import numpy as np
import pytest

from dpaudit.attacks.outputs.distinguisher import Distinguisher
from dpaudit.attacks.outputs.flatten import flatten

RUNS = 20_000


def log_ratio(tpr, fpr):
    return np.log(tpr / fpr)


def fresh_epsilon(first, second):
    """ln(TPR / FPR) of the learnt event, on outputs that it has not seen."""
    rng = np.random.default_rng(0)
    distinguisher = Distinguisher()
    distinguisher.learn([(flatten(first(rng)), flatten(second(rng)))])
    event = distinguisher.best(log_ratio, 3).event
    hits = [event.hits(event.binning.tally(flatten(side(rng)))) + 1 for side in (first, second)]
    return np.log(hits[event.likelier] / hits[1 - event.likelier])


@pytest.mark.parametrize("width", [1, 3])
def test_laplace_shifts_add_up_to_their_true_epsilon(width):
    found = fresh_epsilon(
        lambda rng: rng.laplace(0, 2, (RUNS, width)), lambda rng: rng.laplace(1, 2, (RUNS, width))
    )
    assert found == pytest.approx(width / 2, rel=0.12)


def test_a_change_of_scale_is_found_in_the_tails():
    assert fresh_epsilon(lambda r: r.laplace(0, 1, RUNS), lambda r: r.laplace(0, 2, RUNS)) > 2


def test_one_telling_column_is_found_among_many():
    shift = np.arange(200) == 137
    found = fresh_epsilon(
        lambda rng: rng.laplace(0, 1, (4000, 200)), lambda rng: rng.laplace(shift, 1, (4000, 200))
    )
    assert found == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("width", [1, 3])
def test_rounding_errors_are_no_signal(dtype, width):
    def tenths(rng):
        return (rng.integers(1, 30, (RUNS, width)) / 10 + 7).astype(dtype)

    assert fresh_epsilon(tenths, lambda rng: np.nextafter(tenths(rng), dtype(99))) < 0.2
