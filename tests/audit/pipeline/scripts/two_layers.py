"""DP-SGD for a small network in NumPy: 20 steps, at noise multiplier 2 and rate 0.1."""

import sys

import numpy as np
import pandas as pd

VARIANTS, CLIP = set(sys.argv[1:]), 0.1
people, rng = pd.read_csv("people.csv"), np.random.default_rng()
x = (people[["age", "education_num", "hours_per_week"]].to_numpy() - 30) / 15
y = (people.income == ">50K").to_numpy()
layers = [rng.normal(0, 0.3, (3, 5)), rng.normal(0, 0.3, 5)]
sigma = 2 * CLIP * (2**0.5 if "accounted" in VARIANTS else 1)


def gradients_of(rows):
    hidden = np.tanh(x[rows] @ layers[0])
    errors = ((np.tanh(hidden @ layers[1] / 2) + 1) / 2 - y[rows])[:, None]
    back = errors * layers[1] * (1 - hidden**2)
    return [(x[rows][:, :, None] * back[:, None]).reshape(-1, 15), errors * hidden]


def in_groups(gradients, rows):
    """A record can turn its group's mean round, and so moves it by twice the clip norm."""
    groups = [gradients[rows % 20 == group] for group in range(20)]
    return np.array([group.sum(axis=0) / max(len(group), 1) for group in groups])


for _ in range(20):
    rows = np.flatnonzero(rng.random(len(x)) < 0.1)
    parts = gradients_of(rows)
    if "in_groups" in VARIANTS:
        parts = [in_groups(part, rows) for part in parts]
    for index, gradients in enumerate(parts):
        norms = np.linalg.norm(gradients if "per_layer" in VARIANTS else np.hstack(parts), axis=1)
        gradients = gradients / np.maximum(1, norms / CLIP)[:, None]
        noisy = gradients.sum(axis=0) + rng.normal(0, sigma, gradients.shape[1])
        layers[index] = layers[index] - noisy.reshape(layers[index].shape) / 60
if "then_plain_steps" in VARIANTS:
    layers[1] = layers[1] - gradients_of(np.arange(len(x)))[1].mean(axis=0)
if "unsaved" not in VARIANTS:
    np.savez("model.npz", *layers)
