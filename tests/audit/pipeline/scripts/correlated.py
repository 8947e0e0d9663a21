"""One or two passes in a fixed order, with noise that is correlated between the steps."""

import sys

import numpy as np
import pandas as pd

KIND, SIGMA, EPOCHS = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
BATCH, STEPS = 40, 15 * EPOCHS
people, rng = pd.read_csv("people.csv"), np.random.default_rng()
x = np.c_[people[["age", "education_num", "hours_per_week"]] / 50, np.ones(len(people))]
y = (people.income == ">50K").to_numpy(float)
BANDS = np.array([1, 0.5, 0.375]) / np.linalg.norm([1, 0.5, 0.375])
strategy = sum(weight * np.eye(STEPS, k=-band) for band, weight in enumerate(BANDS))
nodes, earlier = {}, []
if KIND == "matrix":
    ahead = np.linalg.solve(strategy, rng.normal(0, SIGMA, (STEPS, 4)))


def prefix(step):
    keys = [(level, step >> level) for level in range(6) if step >> level & 1]
    for key in keys:
        if key not in nodes:
            nodes[key] = rng.normal(0, SIGMA, 4)
    return sum(nodes[key] for key in keys)


def noise(step):
    if KIND == "tree":
        return prefix(step + 1) - prefix(step)
    if KIND == "matrix":
        return ahead[step]
    past = sum(weight * one for weight, one in zip(BANDS[1:], earlier[::-1], strict=False))
    earlier.append((rng.normal(0, SIGMA, 4) - past) / BANDS[0])
    return earlier[-1]


weights = np.zeros(4)
for step in range(STEPS):
    rows = slice(step % 15 * BATCH, (step % 15 + 1) * BATCH)
    gradients = x[rows] * ((np.tanh(x[rows] @ weights / 2) + 1) / 2 - y[rows])[:, None]
    gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))
    weights -= 0.1 * (gradients.sum(axis=0) + noise(step)) / BATCH
np.save("model.npy", weights)
