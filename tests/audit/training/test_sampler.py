import numpy as np
import pytest

from dpaudit.attacks.batches.sampler import Flaw, departures, sample_rate


def poisson(rng, chances, steps):
    return [np.flatnonzero(rng.random(len(chances)) < chances) for _ in range(steps)]


def flaws(batches, records):
    return {one.flaw for one in departures(batches, records) if one.p_value < 1e-4}


@pytest.mark.parametrize(
    ("records", "rate", "steps"),
    [(200, 0.1, 40), (200, 0.005, 100), (30, 0.9, 30), (30, 1.0, 10), (1000, 0.05, 3)],
)
@pytest.mark.parametrize("drop_empty", [False, True])
def test_poisson_samples_keep_to_the_level(records, rate, steps, drop_empty):
    rng, alarms, too_high = np.random.default_rng(0), 0, 0
    for _ in range(100):
        batches = poisson(rng, np.full(records, rate), steps)
        batches = [batch for batch in batches if len(batch) or not drop_empty]
        alarms += min(one.p_value for one in departures(batches, records)) <= 0.05
        too_high += sample_rate(batches, records, 0.05).lower > rate
    assert alarms <= 5
    assert too_high <= 5


def test_poisson_samples_of_a_subset_have_its_rate_and_no_flaw():
    batches = poisson(np.random.default_rng(1), np.repeat([0.2, 0], 200), 200)
    assert flaws(batches, 400) == set()
    assert 0.18 < sample_rate(batches, 400, 0.01).lower <= 0.2


def test_a_record_in_every_batch_has_a_rate_near_1():
    batches = poisson(np.random.default_rng(2), np.append(1, np.full(999, 0.02)), 200)
    rate = sample_rate(batches, 1000, 0.01)
    assert (rate.records, rate.lower > 0.9) == (1, True)


def test_each_flaw_is_told_from_the_others():
    rng = np.random.default_rng(3)
    fixed = [rng.choice(1000, 50, replace=False) for _ in range(40)]
    ragged = np.split(rng.permutation(1000), np.sort(rng.choice(1000, 30, replace=False)))
    assert flaws(fixed, 1000) == {Flaw.FIXED_SIZE}
    assert flaws(ragged, 1000) == {Flaw.SHUFFLED}
    assert flaws(poisson(rng, np.full(1000, 0.05), 20) * 2, 1000) == {Flaw.REPLAYED}
    assert flaws([rng.integers(1000, size=rng.poisson(50)) for _ in range(40)], 1000) == {
        Flaw.DUPLICATES
    }


@pytest.mark.parametrize(("records", "rate", "steps"), [(1800, 0.9, 60), (300, 0.97, 120)])
def test_a_record_in_every_batch_by_chance_does_not_raise_the_rate(records, rate, steps):
    batches = poisson(np.random.default_rng(4), np.full(records, rate), steps)
    assert np.bincount(np.concatenate(batches)).max() == steps
    assert rate - 0.02 < sample_rate(batches, records, 0.001).lower <= rate
