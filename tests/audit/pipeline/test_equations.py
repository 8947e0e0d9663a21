import numpy as np
import pytest
from scipy.linalg import toeplitz

from dpaudit.audit.training.pipeline.equations import MixEquations

STEPS = 60
BANDED = toeplitz(np.pad([1, 0.5, 0.375], (0, STEPS - 3)), np.zeros(STEPS))
DENSE = np.tril(np.random.default_rng(0).normal(size=(STEPS, STEPS)))
# The node that ends at each step has that step's number.
TREE = np.array(
    [
        [node <= step < node + (node & -node) for node in range(1, STEPS + 1)]
        for step in range(1, STEPS + 1)
    ],
    float,
)


def solved(weights, equations, change=lambda noises: noises):
    draws = np.random.default_rng(1).normal(size=(STEPS, equations)).astype(np.float32)
    noises = change(weights.astype(np.float32) @ draws).astype(float)
    steps = np.arange(STEPS)
    return MixEquations(noises, draws.astype(float), 0 * steps, steps + 1).solve()


@pytest.mark.parametrize(
    ("weights", "equations"),
    [(BANDED, 6), (np.linalg.inv(BANDED), 6), (TREE, 50), (DENSE, 70)],
    ids=["banded noise", "banded strategy", "tree", "dense"],
)
def test_a_mix_is_recovered_from_as_few_equations_as_its_form_needs(weights, equations):
    np.testing.assert_allclose(solved(weights, equations).toarray(), weights, atol=1e-4)


def test_no_mix_is_made_up_from_too_few_equations_or_for_noise_that_was_clamped():
    assert solved(DENSE, 40) is None
    assert solved(BANDED, 200, lambda noises: noises.clip(-2, 2)) is None
