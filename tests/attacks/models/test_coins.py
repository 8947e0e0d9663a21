import numpy as np
import pytest

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.coins import MarginAttack


def margins(coins, rng, offsets=0.0):
    return offsets + coins + rng.normal(size=coins.shape)


def fitted(rng, offsets=0.0, count=200):
    coins = np.repeat(rng.random((2, count)) < 0.5, 2, axis=0) ^ (np.arange(4)[:, None] % 2 == 1)
    return MarginAttack(margins(coins, rng, offsets), coins, labels=np.zeros((1, count)))


def test_no_score_rests_on_a_later_run():
    rng = np.random.default_rng(0)
    attack, runs = fitted(rng), margins(rng.random((12, 200)) < 0.5, rng)
    runs[2, 5], runs[3] = np.inf, np.nan
    runs[8:] *= 1000
    assert np.array_equal(attack.scores(runs)[:8], attack.scores(runs[:8]))
    assert not attack.scores(runs)[3].any()


@pytest.mark.parametrize(("scatter", "least"), [(0, 0.97), (1e6, 0.92)])
def test_the_canaries_own_offsets_cost_little_of_a_gap(scatter, least):
    rng = np.random.default_rng(0)
    offsets, coins = rng.normal(0, scatter, 200), rng.random((60, 200)) < 0.5
    scores = fitted(rng, offsets).scores(margins(coins, rng, offsets))
    assert (scores[coins].mean() - scores[~coins].mean()) / scores[coins].std() > least


@pytest.mark.parametrize(
    ("limits", "dtype", "count"),
    [((-np.inf, np.inf), float, 96), ((0, 1), float, 10), ((-2, 0), float, 32), ((0, 9), "u1", 96)],
)
def test_canaries_on_axes_are_orthogonal_long_enough_and_within_limits(limits, dtype, count):
    points = canaries.on_axes(np.zeros((1, 8, 12), dtype), 3.0, limits, np.random.default_rng(0))
    products = points.reshape(count, -1) @ points.reshape(count, -1).T.astype(float)
    assert np.array_equal(products != 0, np.eye(count)) and products.diagonal().min() > 8.99
    assert limits[0] <= points.min() and points.max() <= limits[1] and points.dtype == dtype
