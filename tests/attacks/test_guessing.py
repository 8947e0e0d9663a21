import numpy as np
import pytest
from sklearn.metrics import roc_curve

from dpaudit.attacks import roc
from dpaudit.attacks.guessing import members_in_extremes

MEMBERS, NON_MEMBERS = np.array([0.0, 1, 1, 1, 2, 3]), np.array([-1.0, 0, 1, 1, 1, 2])


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (5, 5), (6, 6), (4, 0), (0, 12)])
def test_ties_fall_as_a_shuffle_would_have_them(sizes):
    rng, (highest, lowest) = np.random.default_rng(0), sizes
    scores, shuffled = np.concatenate([MEMBERS, NON_MEMBERS]), []
    for _ in range(3000):
        is_member = np.lexsort((rng.random(12), scores)) < 6
        shuffled.append((is_member[12 - highest :].sum(), is_member[:lowest].sum()))
    found = members_in_extremes(MEMBERS, NON_MEMBERS, [sizes] * 3000, rng)
    assert set(found) == set(shuffled)
    for pair in set(found):
        assert found.count(pair) == pytest.approx(shuffled.count(pair), abs=130)


def test_the_advantage_agrees_with_scikit_learn_despite_ties():
    fpr, tpr, _ = roc_curve(np.repeat([1, 0], 6), np.concatenate([MEMBERS, NON_MEMBERS]))
    assert roc.advantage(MEMBERS, NON_MEMBERS) == pytest.approx(max(tpr - fpr))
