"""Passes in a fixed order, or cyclic Poisson samples, with noise that is correlated between steps.

Arguments: the kind of noise, its scale, the number of passes, and then any variants.
"""

import sys

import numpy as np
import pandas as pd

KIND, SIGMA, EPOCHS, VARIANTS = sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
BATCH = 4 if "long" in VARIANTS else 40
people, rng = pd.read_csv("people.csv"), np.random.default_rng()
x = np.c_[people[["age", "education_num", "hours_per_week"]] / 50, np.ones(len(people))]
y = (people.income == ">50K").to_numpy(float)
PASS = len(x) // BATCH if "drop_last" in VARIANTS else 600 // BATCH
STEPS = PASS * EPOCHS
# Further tensors, which get noise but no gradient to speak of.
SHAPES = [(4,), *([(300, 400), (400,), (400,), (1,)] if "large" in VARIANTS else [])]
SIZES = [int(np.prod(shape)) for shape in SHAPES]
BANDS = np.array([1, 0.5, 0.375]) / np.linalg.norm([1, 0.5, 0.375])
strategy = sum(weight * np.eye(STEPS, k=-band) for band, weight in enumerate(BANDS))

if "torch" in VARIANTS:
    import torch

    array, normal, stack, solve = torch.tensor, torch.randn, torch.stack, torch.linalg.solve
else:
    array, normal, stack, solve = np.array, rng.standard_normal, np.stack, np.linalg.solve


def tree(size):
    nodes = {}
    for step in range(1, STEPS + 1):
        keys = [(level, step >> level) for level in range(10) if step >> level & 1]
        nodes = {key: nodes[key] if key in nodes else SIGMA * normal(size) for key in keys}
        yield sum(nodes.values())


def differences(totals):
    last = 0
    for total in totals:
        yield total - last
        last = total


def banded(size):
    earlier = []
    for _ in range(STEPS):
        past = sum(weight * one for weight, one in zip(BANDS[1:], earlier[::-1], strict=False))
        earlier = [*earlier[-1:], (SIGMA * normal(size) - past) / BANDS[0]]
        yield earlier[-1]


def buffered(size):
    earlier = [array(np.zeros(size, np.float32))] * 2
    for _ in range(STEPS):
        past = (array(BANDS[:0:-1, None].astype(np.float32)) * stack(earlier)).sum(0)
        earlier = [earlier[1], (SIGMA * normal(size) - past) / BANDS[0]]
        yield earlier[1]


def matrix(size):
    yield from solve(array(strategy.astype(np.float32)), SIGMA * normal((STEPS, size)))


def cut_up(whole):
    ends = np.cumsum([0, *SIZES])
    for one in whole:
        yield [one[ends[at] : ends[at + 1]] for at in range(len(SIZES))]


def batch(step):
    if "cyclic" in VARIANTS:
        group = np.arange(step % 3, len(x), 3)
        return group[rng.random(len(group)) < 1 / 3]
    return slice(step % PASS * BATCH, (step % PASS + 1) * BATCH)


kinds = {"totals": tree, "banded": banded, "buffered": buffered, "matrix": matrix}
noise_of = kinds.get(KIND, lambda size: differences(tree(size)))
noises = (
    cut_up(noise_of(sum(SIZES))) if "flat" in VARIANTS else zip(*map(noise_of, SIZES), strict=True)
)
weights, totals = [np.zeros(size) for size in SIZES], [0] * len(SIZES)
for step, noise in enumerate(noises):
    rows = batch(step)
    gradients = x[rows] * ((np.tanh(x[rows] @ weights[0] / 2) + 1) / 2 - y[rows])[:, None]
    gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))
    first = gradients.sum(axis=0)
    for at, size in enumerate(SIZES):
        own = np.resize(first, size) * (1e-5 if at else 1)
        totals[at] = own + totals[at] * (KIND == "totals")
        update = np.asarray(array(totals[at]) + noise[at])
        weights[at] = weights[at] * (KIND != "totals") - 0.1 * update / 40
np.savez("model.npz", *weights)
