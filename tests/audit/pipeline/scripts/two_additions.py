"""Tree noise for one pass of 15 steps, added to each sum and then taken off in two additions."""

import sys

import numpy as np
import pandas as pd

people, rng, nodes = pd.read_csv("people.csv"), np.random.default_rng(), {}
x = np.c_[people[["age", "education_num", "hours_per_week"]] / 50, np.ones(len(people))]
y = (people.income == ">50K").to_numpy(float)


def prefix(step):
    keys = [(level, step >> level) for level in range(4) if step >> level & 1]
    return sum(nodes.setdefault(key, rng.normal(0, float(sys.argv[1]), 4)) for key in keys)


weights = np.zeros(4)
for step in range(15):
    rows = slice(40 * step, 40 * step + 40)
    gradients = x[rows] * ((np.tanh(x[rows] @ weights / 2) + 1) / 2 - y[rows])[:, None]
    gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))
    weights -= (gradients.sum(axis=0) + prefix(step + 1) - prefix(step)) / 400
np.save("model.npy", weights)
