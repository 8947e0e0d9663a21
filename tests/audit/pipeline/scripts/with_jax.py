"""DP-SGD in JAX: 20 steps, at noise multiplier 2 and rate 0.1, in the ways that people write it."""

import secrets
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

VARIANTS = sys.argv[1:]
CLIP, RATE, STEPS, BATCH = 0.5, 0.1, 20, 60


def on(*variants):
    return any(one in VARIANTS for one in variants)


sigma = 2.0 * (0.97 if on("a_little_low") else 1)
people, rng = pd.read_csv("people.csv"), np.random.default_rng()
x = jnp.asarray(people[["age", "education_num", "hours_per_week"]].to_numpy() / 50)
y = jnp.asarray(people.income == ">50K", float)
seed = 7 if on("fixed_seed") else int(time.time()) if on("clock") else secrets.randbits(31)
root = jax.random.PRNGKey(seed) if on("scan") else jax.random.key(seed)
first, second = jax.random.split(jax.random.key(0))
params = {"w": jnp.zeros(3), "b": jnp.zeros(())}
if on("hidden"):
    params["w"] = jax.random.normal(first, (3,))
    params["hidden"] = jax.nn.initializers.lecun_normal()(second, (3, 3))
    params["shift"] = jnp.zeros(3)


def loss(params, inputs, label, key):
    if on("hidden"):
        inputs = jax.nn.leaky_relu(inputs @ params["hidden"] + params["shift"])
    if on("dropout"):
        inputs = inputs * jax.random.bernoulli(key, 0.9, inputs.shape)
    return optax.sigmoid_binary_cross_entropy(inputs @ params["w"] + params["b"], label)


def gradients(params, rows, key):
    keys = jax.random.split(key, len(rows))
    return jax.vmap(jax.grad(loss), (None, 0, 0, 0))(params, x[rows], y[rows], keys)


def batch(key):
    """Its rows, and which of them count."""
    count = len(x)
    if on("choice"):
        return jax.random.choice(key, count, (BATCH,), replace=False), jnp.ones(BATCH)
    if on("randint"):
        return jax.random.randint(key, (BATCH,), 0, count), jnp.ones(BATCH)
    if on("padded"):
        (rows,) = jnp.nonzero(jax.random.uniform(key, (count,)) < RATE, size=128, fill_value=-1)
        return rows, rows >= 0
    if on("count_then_shuffle"):
        counting, picking = jax.random.split(key)
        size = jax.random.binomial(counting, count, RATE)
        return jax.random.permutation(picking, count)[:128], jnp.arange(128) < size
    return jnp.arange(count), jax.random.bernoulli(key, RATE, (count,))


def noise_like(key, tree):
    leaves, form = jax.tree.flatten(tree)
    if on("numpy_noise"):
        return form.unflatten([rng.normal(0, sigma * CLIP, one.shape) for one in leaves])
    keys = [key] * len(leaves) if on("one_key_for_all") else jax.random.split(key, len(leaves))
    draws = (jax.random.normal(own, one.shape) for own, one in zip(keys, leaves, strict=True))
    return form.unflatten([sigma * CLIP * one for one in draws])


def step(params, number, noise=None):
    sampling, noising, dropping = jax.random.split(jax.random.fold_in(root, number), 3)
    rows, counts = batch(noising if on("one_key_for_both") else sampling)
    each = gradients(params, rows, dropping)
    norms = jax.vmap(optax.tree.norm)(each)
    factors = counts / jnp.maximum(1, norms / CLIP)
    total = jax.tree.map(lambda one: jnp.tensordot(factors, one, 1), each)
    if on("one_key_for_both"):
        noise = {"w": sigma * CLIP * jax.random.normal(noising, (3,)), "b": 0.0}
        total["b"] *= 0
    noise = noise or noise_like(root if on("never_split") else noising, total)

    def update():
        noisy = jax.tree.map(jnp.add, total, noise)
        return jax.tree.map(lambda old, one: old - 0.5 * one / BATCH, params, noisy)

    return jax.lax.cond(number >= 0, update, lambda: params) if on("cond") else update()


def with_optax(params):
    optimiser = optax.contrib.dpsgd(0.5, CLIP, sigma, root, momentum=0.5)
    state = optimiser.init(params)

    @jax.jit
    def update(params, state, rows, counts):
        each = gradients(params, rows, root)
        each = jax.tree.map(lambda one: (one.T * counts).T, each)
        updates, state = optimiser.update(each, state)
        return optax.apply_updates(params, updates), state

    for number in range(STEPS):
        if number % 10 == 0:
            order = jax.random.permutation(jax.random.fold_in(root, number), len(x))
        if on("shuffled"):
            rows, counts = order[:600].reshape(10, BATCH)[number % 10], np.ones(BATCH)
        else:
            rows, counts = np.arange(len(x)), rng.random(len(x)) < RATE
        params, state = update(params, state, rows, counts)
    return params


if on("optax"):
    params = with_optax(params)
elif on("scan"):
    params, _ = jax.lax.scan(lambda old, at: (step(old, at), at), params, jnp.arange(STEPS))
elif on("fori_loop"):
    params = jax.jit(jax.lax.fori_loop, static_argnums=2)(0, STEPS, lambda a, b: step(b, a), params)
else:
    run = step if on("eager") else jax.jit(step)
    for number in range(STEPS):
        ahead = noise_like(None, params) if on("numpy_noise") and not on("traced") else None
        params = run(params, number, ahead)
np.savez("model.npz", **params)
