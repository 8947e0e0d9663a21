"""A noisy mean from a library, at ε = 2, and then 20 steps at noise multiplier 2 and rate 0.1."""

import sys

import numpy as np
import pandas as pd

VARIANTS = set(sys.argv[1:])
people = pd.read_csv("people.csv")
ages = people.age.to_numpy(float).clip(0, 100)
if "diffprivlib" in VARIANTS:
    from diffprivlib import tools

    tool = tools.std if "spread" in VARIANTS else tools.mean
    centre = tool(ages, 2, (0, 100), random_state=0 if "seeded" in VARIANTS else None)
    if "median" in VARIANTS:
        centre = tools.median(ages, 2, (0, 100))
elif "opendp" in VARIANTS:
    import opendp.prelude as dp

    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T=int)), dp.symmetric_distance()
    total = space >> dp.t.then_clamp((0, 100)) >> dp.t.then_sum() >> dp.m.then_laplace(50.0)
    centre = total(ages.astype(int).tolist()) / len(ages)
else:
    from pydp.algorithms.laplacian import BoundedSum

    total = BoundedSum(2, lower_bound=0, upper_bound=100, dtype="float")
    centre = total.quick_result(ages.tolist()) / len(ages)

rng, weights = np.random.default_rng(), np.zeros(2)
x, y = np.c_[(people.age - centre) / 15, np.ones(len(ages))], (people.income == ">50K").to_numpy()
for _ in range(20):
    chosen = rng.random(len(x)) < 0.1
    gradients = x[chosen] * ((np.tanh(x[chosen] @ weights / 2) + 1) / 2 - y[chosen])[:, None]
    gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True) / 0.5)
    weights = weights - (gradients.sum(axis=0) + rng.normal(0, 1, 2)) / 120
np.savez("model.npz", weights=weights, centre=centre)
