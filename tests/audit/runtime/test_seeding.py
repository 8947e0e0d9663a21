import copy
import functools
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy import stats

from dpaudit.audit.runtime.seeding import preserved_random_state, reseed

GLOBAL = np.random.default_rng(1)
DRAW = random.Random(1).random
NESTED = {"generators": [np.random.RandomState(1)]}
SPAWNER = np.random.SeedSequence(1)


def through_a_helper():
    return GLOBAL.random()


def closure():
    rng = np.random.default_rng(1)
    return lambda: rng.normal()


def endless():
    rng = np.random.default_rng(1)
    while True:
        yield rng.random()


@dataclass(slots=True)
class Slotted:
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))

    def release(self):
        return self.rng.random()


class Shared:
    rng = np.random.Generator(np.random.Philox(1))

    def __call__(self):
        return self.rng.random()


TARGETS = {
    "python": random.random,
    "numpy": lambda: np.random.normal(),
    "scipy": lambda: stats.laplace.rvs(),
    "module global": lambda: through_a_helper(),
    "bound method": lambda: DRAW(),
    "container": lambda: NESTED["generators"][0].normal(),
    "spawned": lambda: GLOBAL.spawn(1)[0].random(),
    "seed sequence": lambda: np.random.default_rng(SPAWNER.spawn(1)[0]).random(),
    "closure": closure(),
    "default": lambda rng=np.random.default_rng(1): rng.random(),  # noqa: B008
    "partial": functools.partial(lambda rng: rng.random(), rng=np.random.default_rng(1)),
    "slots": Slotted().release,
    "class attribute": Shared(),
    "generator function": endless().__next__,
    "frozen distribution": copy.deepcopy(stats.norm()).rvs,
}


def after(target, seed):
    with preserved_random_state():
        reseed(target, np.random.SeedSequence(seed))
        return target()


@pytest.mark.parametrize("place", TARGETS)
def test_a_generator_is_found_wherever_the_target_keeps_it(place):
    target = TARGETS[place]
    target()
    first = after(target, 0)
    target()
    assert after(target, 0) == first != after(target, 1)


def test_two_generators_get_different_streams():
    one, two = np.random.default_rng(1), np.random.default_rng(1)
    assert after(lambda: one.random() - two.random(), 0) != 0


def test_the_users_generators_are_left_as_they_were():
    def target():
        return random.random(), np.random.normal(), GLOBAL.random(), DRAW()

    np.random.normal()  # Leaves the second value of a pair waiting.
    python, numpy, own = copy.deepcopy((random._inst, np.random.mtrand._rand, GLOBAL))
    after(target, 0)
    assert target()[:3] == (python.random(), numpy.normal(), own.random())
