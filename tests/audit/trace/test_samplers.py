"""A stand-in must draw from the distribution of the sampler that it stands for."""

import json
import pickle
import random
import secrets

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.alignment import moves_of
from dpaudit.audit.trace.owning import draws_owned
from dpaudit.audit.trace.tape import CallSites, Levels, Tape

N = 1500
_rng = np.random.default_rng(0)


def played(call, seed=0, recorded=None, sites=None):
    tape = Tape(sites or CallSites(), Levels(seed), recorded, follows_noise=True)
    with draws_owned(follows_noise=True):
        return tape.play(call), tape


def shuffled(shuffle):
    shuffle(items := list(range(5)))
    return items[0]


SAMPLERS = {
    "laplace": lambda: _rng.laplace(2, [1, 3], (N, 2))[:, 1],
    "normal": lambda: np.random.normal(1, 2, N),
    "float32": lambda: _rng.standard_normal(N, np.float32),
    "gumbel": lambda: _rng.gumbel(1, 2, N),
    "logistic": lambda: _rng.logistic(1, 2, N),
    "exponential": lambda: _rng.exponential(3, N),
    "uniform": lambda: np.random.uniform(-1, 4, N),
    "geometric": lambda: _rng.geometric(0.3, N),
    "binomial": lambda: _rng.binomial(1, 0.2, N),
    "binomial with many chances": lambda: _rng.binomial(1, np.full(N, 0.7)),
    "integers": lambda: _rng.integers(3, 9, N, endpoint=True),
    "choice": lambda: np.random.choice([5, 1, 9], N, p=[0.2, 0.5, 0.3]),
    "choice without replacement": lambda: _rng.choice(10 * N, N, replace=False),
    "shuffle": lambda: [shuffled(_rng.shuffle) for _ in range(N)],
    "gamma": lambda: _rng.gamma(0.3, 2, N),
    "gauss": lambda: [random.gauss(1, 2) for _ in range(N)],
    "expovariate": lambda: [random.expovariate(4) for _ in range(N)],
    "choices": lambda: random.choices([1, 2, 3], cum_weights=[1, 2, 6], k=N),
    "random.shuffle": lambda: [shuffled(random.shuffle) for _ in range(N)],
    "low bits": lambda: [secrets.randbits(80) % 7 for _ in range(N)],
    "scipy": lambda: stats.norm(1, 2).rvs(N),
    "dlaplace": lambda: stats.dlaplace(0.4, 3).rvs(N),
    "dlaplace with many scales": lambda: stats.dlaplace.rvs(np.full(N, 0.4)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_stand_in_has_its_sampler_s_distribution_and_type_and_repeats(name):
    real, (owned, tape) = np.asarray(SAMPLERS[name]()), played(SAMPLERS[name])
    assert tape.draws and np.asarray(owned).dtype == real.dtype
    assert stats.ks_2samp(real, owned, method="asymp").pvalue > 1e-6
    assert np.array_equal(owned, played(SAMPLERS[name])[0])


@pytest.mark.parametrize(
    ("distribution", "truth"),
    [
        (known.GAUSSIAN, stats.norm),
        (known.EXPONENTIAL, stats.expon),
        (known.GUMBEL, stats.gumbel_r),
        (known.LOGISTIC, stats.logistic),
        (known.geometric(0.4), stats.geom(0.4)),
        (known.discrete_laplace(2.5), stats.dlaplace(0.4)),
    ],
)
def test_the_far_tails_are_right(distribution, truth):
    values = np.array([1.5, 4.5, 9.5])
    chances = known.chance_above(distribution.level(values))
    assert chances == pytest.approx(truth.sf(values), rel=1e-6, abs=0)


def test_the_samplers_are_their_own_selves_afterwards():
    def own():
        return np.random.laplace, np.random.Generator.normal, random.gauss, np.array

    before = own()
    with pytest.raises(ValueError, match="scale"):
        played(lambda: _rng.laplace(0, -1))
    assert own() == before and "random" not in vars(random.Random)
    assert np.random.default_rng(5).laplace() == np.random.default_rng(5).laplace()


def in_place(value):
    counts = np.array([value, 0.0])
    counts += _rng.laplace(0, 2, 2)
    return counts[0]


ADDITIONS = {
    "int": lambda value: value + _rng.laplace(0, 2),
    "NumPy's int": lambda value: np.int64(value) - _rng.laplace(0, 2),
    "NumPy's float": lambda value: _rng.laplace(0, 2) + np.float64(value),
    "location": lambda value: _rng.laplace(value, 2),
    "scaled": lambda value: value + 4 * _rng.laplace() / 2,
    "in place": in_place,
    "an item": lambda value: value + _rng.laplace(0, 2, 3)[1],
    "Series": lambda value: (pd.Series([value, 0]) + _rng.laplace(0, 2, 2))[0],
    "DataFrame": lambda value: (pd.DataFrame([[value, 0]]) - _rng.laplace(0, 2, (1, 2)))[0][0],
    "a column": lambda value: (pd.Series(_rng.laplace(0, 2, 2)) + pd.Series([value, 0]))[0],
    "a table": lambda value: (
        pd.DataFrame([[value, 0]]) + pd.DataFrame(_rng.normal(0, 2, (1, 2)))
    ).iloc[0, 0],
    "gathered": lambda value: (np.array([_rng.laplace(0, 2) for _ in "ab"]) + np.array([value, 0]))[
        0
    ],
}


def replayed(add_noise):
    """Both outputs, and the tape of the replay on 13 of a run on 10."""
    sites, values = CallSites(), iter([10, 13])

    def call():
        return add_noise(next(values))

    first, recorded = played(call, sites=sites)
    second, tape = played(call, 1, recorded.by_site, sites)
    return first, second, tape


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_replay_hands_back_the_noisy_value_and_sees_the_move(name):
    first, second, tape = replayed(ADDITIONS[name])
    assert first == second and not tape.diverged
    assert max(np.abs(draw.move / draw.scale).max() for draw in tape.draws) == 1.5


def geometric(size=None):
    return _rng.geometric(-np.expm1(-1 / 2), size)


HALVES = {
    "a difference": lambda value: value + (geometric() - geometric()),
    "one after the other": lambda value: (np.array([value]) - geometric(1) + geometric(1))[0],
    "counted from 0": lambda value: value + ((geometric() - 1) - (geometric() - 1)),
    "exponential": lambda value: value + random.expovariate(0.5) - random.expovariate(0.5),
    "SciPy": lambda value: (pd.DataFrame([[value]]) + stats.dlaplace.rvs(0.5, size=(1, 1)))[0][0],
}


@pytest.mark.parametrize("name", HALVES)
def test_two_halves_of_laplace_noise_are_replayed_as_one(name):
    first, second, tape = replayed(HALVES[name])
    assert first == second and not tape.diverged
    assert sum(np.abs(moves_of(draw)).sum() for draw in tape.draws) == pytest.approx(1.5)


def test_followed_noise_passes_for_plain_numbers():
    noise, _ = played(lambda: [_rng.laplace(), _rng.normal(size=2), geometric()])
    assert json.loads(json.dumps(noise[0])) == noise[0]
    assert list(map(type, pickle.loads(pickle.dumps(noise)))) == [float, np.ndarray, int]


def test_a_place_keeps_its_identity_once_python_has_specialised_its_call():
    rng, sites = np.random.default_rng(0), CallSites()

    def release():
        return sum(rng.laplace() for _ in range(2))

    tapes = [Tape(sites, Levels(0)) for _ in range(40)]
    with draws_owned():
        for tape in tapes:
            tape.play(release)
    assert len({site for tape in tapes for site in tape.by_site}) == 1
