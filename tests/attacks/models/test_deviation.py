import numpy as np
import pytest
from scipy import stats

from dpaudit.attacks.models import deviation


def runs(count, rng, effect):
    """The canary's margin follows two others, and moves by `effect` each time it is sampled."""
    others = rng.normal(size=(count, 2))
    sampled = rng.poisson(1, count)
    return np.c_[5 + others @ [3, -2] + effect * sampled, others], sampled > 0


@pytest.mark.parametrize("effect", [0.01, -0.01])
def test_every_sampled_canary_is_found_under_far_larger_drift(effect):
    rng = np.random.default_rng(0)
    (heads, seen), (tails, _) = runs(8, rng, effect), runs(8, rng, 0)
    fitted = deviation.fit(heads, tails)
    table = [[seen.sum(), 8 - seen.sum()], [0, 8]]
    assert fitted.chance == pytest.approx(stats.fisher_exact(table, "greater").pvalue)
    fresh, sampled = runs(500, rng, effect)
    assert np.array_equal(fitted.scores(fresh)[:, 0] > 0, sampled)


def test_runs_that_are_alike_seldom_look_promising():
    rng = np.random.default_rng(0)
    chances = [deviation.fit(*rng.normal(size=(2, 8, 3))).chance for _ in range(100)]
    assert np.mean(np.array(chances) <= 0.02) <= 0.05
