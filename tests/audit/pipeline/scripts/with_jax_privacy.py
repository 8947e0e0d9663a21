"""JAX Privacy's banded matrix factorisation, in 30 steps. The argument is the noise's scale."""

import sys

import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
import pandas as pd
from jax_privacy import batch_selection, noise_addition
from jax_privacy.matrix_factorization import toeplitz

SIGMA, VARIANTS, STEPS = float(sys.argv[1]), sys.argv[2:], 30
people = pd.read_csv("people.csv")
x = people[["age", "education_num", "hours_per_week"]].to_numpy(np.float32) / 50
y = (people.income == ">50K").to_numpy(np.float32)
params = {"w": np.zeros((3, 4), np.float32), "b": np.zeros(4, np.float32)}


def loss(params, inputs, labels):
    logits = (inputs @ params["w"] + params["b"]).sum(axis=1)
    return optax.sigmoid_binary_cross_entropy(logits, labels).sum()


bands = np.array([1, 0.5, 0.375]) / np.linalg.norm([1, 0.5, 0.375])
if "dense" in VARIANTS:
    noising = np.linalg.inv(sum(one * np.eye(STEPS, k=-at) for at, one in enumerate(bands)))
else:
    noising = toeplitz.inverse_as_streaming_matrix(jnp.asarray(bands), STEPS)
privatizer = noise_addition.matrix_factorization_privatizer(noising, stddev=SIGMA)
clipped = jax_privacy.clipped_grad(loss, l2_clip_norm=1.0, batch_argnums=(1, 2))


def step(carry, batch):
    (params, state), (inputs, labels, is_padding) = carry, batch
    total = clipped(params, inputs, labels, is_padding_example=is_padding)
    noisy, state = privatizer.update(total, state)
    return (jax.tree.map(lambda old, one: old - 0.1 * one / 40, params, noisy), state), None


carry = params, privatizer.init(params)
if "cyclic" in VARIANTS:
    sampler = batch_selection.CyclicPoissonSampling(0.25, STEPS, cycle_length=3)
    for chosen in sampler.batch_iterator(len(x)):
        rows = batch_selection.pad_to_multiple_of(chosen, 128)
        carry, _ = jax.jit(step)(carry, (x[rows], y[rows], rows < 0))
else:
    batches = x.reshape(15, 40, 3), y.reshape(15, 40), np.zeros((15, 40), bool)
    for _ in range(2):
        carry, _ = jax.lax.scan(step, carry, batches)
np.savez("model.npz", **carry[0])
