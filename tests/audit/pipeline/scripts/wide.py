"""DP-SGD with many weights and few steps: 20, at noise multiplier 2 and rate 0.25."""

import sys

import numpy as np
import pandas as pd

people, variants = pd.read_csv("people.csv"), sys.argv[1:]
x = people[["age", "education_num", "hours_per_week"]].to_numpy() / 50
x = x - x.mean(axis=0) if "centred" in variants else x
y, rng = (people["income"] == ">50K").to_numpy(), np.random.default_rng()
sigma, weights = 1.94 if "a_little_low" in variants else 2, np.zeros(110_000)
span, sums = 5 if "smoothed" in variants else 1, []
for _ in range(20):
    chosen = rng.random(len(x)) < 0.25
    errors = (np.tanh(x[chosen] @ weights[:3] / 2) + 1) / 2 - y[chosen]
    gradients = x[chosen] * errors[:, None]
    gradients /= np.maximum(0.8, np.linalg.norm(gradients, axis=1, keepdims=True))
    sums.append(gradients.sum(axis=0))
    total = np.pad(sum(sums[-span:]) / span, (0, len(weights) - 3))
    weights -= (total + sigma * rng.standard_normal(len(weights))) / 600
np.save("model.npy", weights)
