import numpy as np
from scipy.spatial.distance import cdist

from dpaudit.attacks.synthetic.nearest import nearest


def rows(count, rng):
    return np.vstack([rng.random((4, count)), 2 * rng.integers(5, size=(4, count))]).astype("f4")


def test_small_tables_are_searched_in_full():
    rng = np.random.default_rng(0)
    queries, table = rows(200, rng), rows(300, rng)
    truth = cdist(queries[:4].T, table[:4].T, "cityblock")
    truth += 4 * cdist(queries[4:].T, table[4:].T, "hamming")
    np.testing.assert_allclose(nearest(queries, table, rng)[1], truth.min(axis=1), atol=1e-5)


def test_large_tables_give_up_their_near_copies():
    rng = np.random.default_rng(0)
    table = rows(10_000, rng)
    queries = table.copy()
    queries[:4] = np.clip(queries[:4] + rng.normal(0, 0.005, (4, 10_000)), 0, 1)
    assert np.mean(nearest(queries, table, rng)[0] == np.arange(10_000)) > 0.99


def test_a_row_is_not_its_own_neighbour():
    rng = np.random.default_rng(0)
    for count in (50, 4000):
        table = rows(count, rng)
        assert not np.any(nearest(table, table, rng, skip_own=True)[0] == np.arange(count))
