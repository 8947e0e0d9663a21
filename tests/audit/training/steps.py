"""Step functions whose noise is right or wrong in ways that one update hardly shows."""

import numpy as np

from dpaudit import Claim, audit_step

SIGMA = 1.2
CLAIM = Claim(dpsgd=(SIGMA, 0.04, 300), delta=1e-5)


def clipped_sum(gradients, norm=1.0):
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    return (gradients / np.maximum(1, lengths / norm)).sum(axis=0)


def audit(step, parameters, width, seed, **options):
    records = np.random.default_rng(seed).normal(size=(200, width))
    return audit_step(step, parameters, records, CLAIM, seed=seed, confidence=0.999, **options)


def per_layer(seed, bias_noise=1.15):
    """The bias has a clip norm of 1.15, so its noise might pass for the weights'."""

    def step(weights, batch, rng):
        noise = SIGMA * 2**0.5 * rng.normal(size=2004)
        return (
            weights[0] + clipped_sum(batch[:, :2000]) + noise[:2000],
            weights[1] + clipped_sum(batch[:, 2000:], 1.15) + bias_noise * noise[2000:],
        )

    return audit(step, (np.zeros(2000), np.zeros(4)), 2004, seed)


SHARED = {
    "nothing": lambda one, other: other,
    "one draw": lambda one, other: one,
    "its negative": lambda one, other: -one,
    "most of a draw": lambda one, other: 0.99 * one + (1 - 0.99**2) ** 0.5 * other,
}


def alike_gradients(seed, shared, layout="two tensors"):
    """Two halves of the weights have nearly the same gradient."""

    def step(weights, batch, rng):
        total = clipped_sum(np.c_[batch[:, :20], batch[:, :20] + 0.3 * batch[:, 20:]])
        one, other = rng.normal(0, SIGMA, (2, 20))
        noisy = total + np.r_[one, SHARED[shared](one, other)]
        if layout == "one tensor":
            return weights + noisy
        second = noisy[:19:-1] if layout == "reversed" else noisy[20:]
        return weights[0] + noisy[:20], weights[1] + second

    return audit(step, np.zeros(40) if layout == "one tensor" else (np.zeros(20),) * 2, 40, seed)


def with_memory(seed, kept):
    """`kept` names what the step takes into the next: the noisy gradient, or the noise alone."""
    hidden = [np.zeros(50)]

    def step(state, batch, rng):
        noise = rng.normal(0, SIGMA, 50)
        noisy = clipped_sum(batch) + noise
        if kept == "momentum":
            momentum = noisy - 0.5 * state[1]
            return state[0] - 0.1 * momentum, momentum
        if kept == "noise":
            return state[0] - 0.1 * (noisy - state[1]), noise
        last, hidden[0] = hidden[0], noise
        return state[0] - 0.1 * (noisy - last), state[1]

    return audit(step, (np.zeros(50), np.zeros(50)), 50, seed)


def with_generator(seed, generator, sigma=SIGMA, **options):
    def step(weights, batch):
        return weights - clipped_sum(batch) - generator.normal(0, sigma, 500)

    return audit(step, np.zeros(500), 500, seed, **options)


def seeded_by_count(seed, **options):
    def step(state, batch):
        weights, count = state
        noise = np.random.default_rng([42, count]).normal(0, SIGMA, 500)
        return weights - clipped_sum(batch) - noise, count + 1

    return audit(step, (np.zeros(500), 0), 500, seed, **options)
