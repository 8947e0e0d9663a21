"""Programs whose noise is shared, linked between steps, seeded or a little low, for the zoo."""

import os
from functools import partial
from unittest import mock

import numpy as np

from dpaudit import Claim, audit_training
from experiments.zoo import Case
from tests.audit.training import steps
from tests.audit.training.variants import DELTA, ZOO, epsilon_of

AFTER_THE_NOISE = "plain momentum adam noise_buffer smoothed_gradient"
LINKED = (
    "cancels_under_momentum drawn_again bias_cancels cancels_a_little_later cancels_in_pairs "
    "returns_shifted"
)
# The flags of seeded.py.
HARMLESS_SEEDS = [
    "clock",
    "secret",
    "constant then_unseeded",
    "constant own_noise own_coins",
    "distributed",
]
FIXED_SEEDS = [
    "constant",
    "long_constant own_coins workers",
    "constant own_noise",
    "constant own_coins python_noise",
    "default_generator",
    "second_epoch",
]


def audit_script(command, epsilon, seed, **options):
    from experiments.benchmarks._forked_child import ForkedChild

    script, *arguments = command.split()
    options = {"secret_seed": True, "confidence": 0.999, "delta": DELTA} | options
    claim = epsilon and Claim(epsilon, DELTA)
    with (
        mock.patch("dpaudit.audit.training.process.start", ForkedChild),
        mock.patch.dict(os.environ, ZOO_SEED=str(seed)),
    ):
        return audit_training(ZOO / script, claim, arguments=arguments, seed=seed, **options)


def linked_noise(variant, seed, most_steps=10):
    epsilon = epsilon_of(1.2, 0.1, most_steps)
    return audit_script(f"linked_noise.py {variant}", epsilon, seed, max_steps=most_steps)


def small_loop(variant, seed):
    return audit_script(f"small_loop.py {variant}", epsilon_of(1.2, 0.05, 150), seed)


def seeded(flags, seed, *, secret_seed=False):
    most = 12 if "second_epoch" in flags else 2
    return audit_script(f"seeded.py {flags}", None, seed, max_steps=most, secret_seed=secret_seed)


def _as_written(command, epsilon, *, broken):
    return Case(command, broken, partial(audit_script, f"as_written/{command}", epsilon))


CASES = [
    Case("step: a clip norm for each layer", False, steps.per_layer),
    Case("step: too little noise on a bias", True, partial(steps.per_layer, bias_noise=0.8)),
    *(
        Case(
            f"step: alike gradients in {layout} share {shared}",
            shared != "nothing",
            partial(steps.alike_gradients, shared=shared, layout=layout),
        )
        for shared in steps.SHARED
        for layout in ["two tensors", *["one tensor"] * (shared != "most of a draw")]
    ),
    Case("step: momentum", False, partial(steps.with_memory, kept="momentum")),
    Case("step: takes noise back", True, partial(steps.with_memory, kept="noise"), True),
    Case(
        "step: default_rng(42)", True, lambda n: steps.with_generator(n, np.random.default_rng(42))
    ),
    Case("step: default_rng()", False, lambda n: steps.with_generator(n, np.random.default_rng())),
    Case("step: a seed from its count", True, steps.seeded_by_count),
    _as_written("dp_ftrl.py", 1, broken=False),
    _as_written("dp_ftrl.py --broken", 1, broken=True),
    _as_written("noise_cancels.py", 1.5, broken=True),
    *(
        Case(f"linked_noise.py {one}", linked, partial(linked_noise, one), linked)
        for linked, names in [(False, AFTER_THE_NOISE), (True, LINKED)]
        for one in names.split()
    ),
    Case("small_loop.py correct", False, partial(small_loop, "correct")),
    Case("small_loop.py low_noise", True, partial(small_loop, "low_noise")),
    *(Case(f"seeded.py {flags}", False, partial(seeded, flags)) for flags in HARMLESS_SEEDS),
    *(Case(f"seeded.py {flags}", True, partial(seeded, flags)) for flags in FIXED_SEEDS),
]
