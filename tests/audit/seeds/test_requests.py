import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from scipy import stats

from dpaudit.audit.runtime.seeding import preserved_random_state, reseed
from dpaudit.audit.runtime.seeds.requests import Requests, watching

DRAWS = {
    "numpy global": lambda: (np.random.seed(0), np.random.rand())[1],
    "python global": lambda: (random.seed("text"), random.random())[1],
    "python instance": lambda: random.Random(0).random(),
    "torch global": lambda: (torch.manual_seed(0), torch.rand(()).item())[1],
    "old numpy": lambda: np.random.RandomState(seed=0).rand(),
    "bit generator": lambda: np.random.Generator(np.random.Philox(0)).random(),
    "imported by name": lambda: default_rng([1, 2]).random(),
    "spawned": lambda: default_rng(np.random.SeedSequence(5).spawn(1)[0]).random(),
    "scipy": lambda: stats.laplace.rvs(random_state=3),
    "in a thread": lambda: ThreadPoolExecutor(1).submit(lambda: default_rng(0).random()).result(),
    "torch generator": lambda: torch.rand((), generator=torch.Generator().manual_seed(0)).item(),
    "torch's default seed": lambda: torch.rand((), generator=torch.Generator()).item(),
}


@pytest.fixture(autouse=True)
def _own_random_state():
    with preserved_random_state():
        reseed(None, np.random.SeedSequence(0))
        yield


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_is_seen_and_differs_between_secrets_but_repeats_under_one(name):
    draw = DRAWS[name]
    plain = draw()
    with watching(Requests()) as seen:
        assert draw() == plain
    assert seen.seeds
    with watching(Requests(1)):
        first = draw()
        assert draw() == first
    with watching(Requests(2)):
        assert len({plain, first, draw()}) == 3
    assert draw() == plain


def test_generators_keep_their_types_and_can_be_pickled_meanwhile():
    real = np.random.RandomState(), torch.Generator()
    with watching(Requests(1)):
        assert isinstance(real[0], np.random.RandomState) and isinstance(real[1], torch.Generator)
        for made in (np.random.RandomState(0), np.random.default_rng(0), random.Random(0)):
            assert pickle.loads(pickle.dumps(made)).random() == made.random()
