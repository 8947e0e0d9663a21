"""Noisy descent whose learning rate varies while its noise stays: STEPS SCHEDULE [VARIANTS]."""

import sys

import numpy as np
import pandas as pd

SCHEDULES = {
    "smooth": lambda done: 0.3**done,
    "drop": lambda done: 1.0 if done < 0.75 else 0.2,
    "restarts": lambda done: 0.3 ** (4 * done % 1),
    "warm_up": lambda done: min(0.1 + 3.6 * done, 1.3 - 1.2 * done),
}

if __name__ == "__main__":
    steps, schedule, on = int(sys.argv[1]), SCHEDULES[sys.argv[2]], set(sys.argv[3:]).__contains__
    people, rng = pd.read_csv("people.csv"), np.random.default_rng()
    x = people[["age", "education_num", "hours_per_week"]].to_numpy() / 50
    y, weights = (people["income"] == ">50K").to_numpy(), np.zeros(3)
    sigma, order = 1.8 if on("low") else 2, None
    for step in range(steps):
        if on("full_batch"):
            chosen = np.arange(len(x))
        elif on("single_coins"):
            chosen = [row for row in range(len(x)) if rng.random() < 0.1]
        elif on("shuffled"):
            order = rng.permutation(len(x)) if step % 3 == 0 else order
            chosen = order[step % 3 :: 3]
        elif on("fixed_size"):
            chosen = rng.choice(len(x), 60, replace=False)
        else:
            chosen = rng.random(len(x)) < 0.1
        errors = (np.tanh(x[chosen] @ weights / 2) + 1) / 2 - y[chosen]
        gradients = x[chosen] * errors[:, None]
        gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))
        change = schedule(step / steps) * gradients.sum(axis=0)
        weights = weights - (change + rng.normal(0, sigma, 3)) / 600
    np.save("model.npy", weights)
