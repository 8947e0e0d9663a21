import numpy as np
import pytest

from dpaudit.attacks.outputs.distinguisher import Distinguisher
from dpaudit.attacks.outputs.features import Feature, Kind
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


def test_chance_in_the_tails_does_not_outbid_a_small_epsilon():
    def merit(seed):
        rng, distinguisher = np.random.default_rng(seed), Distinguisher()
        distinguisher.learn([(flatten(rng.laplace(size=RUNS)), flatten(rng.laplace(size=RUNS)))])
        return distinguisher.best(log_ratio, 1.3, rare=2 / 0.1**2).merit

    assert np.median(list(map(merit, range(9)))) < 0.05


def test_paired_runs_show_a_small_epsilon_that_independent_ones_leave_in_doubt():
    noise = np.random.default_rng(0).laplace(scale=20, size=(2, RUNS))
    paired, apart = Distinguisher(), Distinguisher()
    paired.learn([(flatten(noise[0]), flatten(noise[0] + 1))], paired=True)
    apart.learn([(flatten(noise[0]), flatten(noise[1] + 1))])
    assert apart.best(log_ratio, 3).merit < 0.025 < paired.best(log_ratio, 3).merit <= 0.05


def test_a_number_that_is_seldom_given_stays_in_the_search():
    rng = np.random.default_rng(0)

    def outputs(shift):
        values = rng.laplace(shift, 1, (RUNS, 12))
        values[rng.random(RUNS) > 0.02, -1] = np.nan
        return flatten(values)

    distinguisher = Distinguisher()
    distinguisher.learn([(outputs(0), outputs(0.3))])
    distinguisher.freeze(log_ratio)
    read = [binning.view.features for binning in distinguisher.binnings]
    assert (Feature((11,), Kind.NUMBER),) in read
