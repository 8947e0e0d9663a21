"""DP-FedAvg in NumPy, with σ = 2, q = 0.2 and 10 rounds. Each argument changes one thing."""

import sys

import numpy as np
import pandas as pd

SIGMA, RATE, ROUNDS = 2.0, 0.2, 10
on, rng = set(sys.argv[1:]).__contains__, np.random.default_rng()

table = pd.read_csv("people.csv")
x = np.c_[table[["age", "education_num", "hours_per_week"]].to_numpy() / 30, np.ones(len(table))]
y = (table.income == ">50K").to_numpy().astype(float)
clients = list(table.groupby("client").indices.values())
sizes = np.array([*map(len, clients)])
if on("uneven"):  # The first client's weight is as if it had 16 rows.
    sizes[0] = 16
if on("row_by_row"):
    clients = list(np.arange(len(table))[:, None])
expected = len(clients) * (1 if on("everyone") else RATE)
sigma = SIGMA * (0.8 if on("too_little") else 1)


def cohort():
    if on("everyone"):
        return range(len(clients))
    if on("fixed_cohort"):
        return rng.choice(len(clients), int(expected), replace=False)
    return np.flatnonzero(rng.random(len(clients)) < RATE)


def update_of(rows, start):
    weights = start.copy()
    for _ in range(1 if on("one_gradient") or on("row_by_row") else 2):
        errors = 0.5 + 0.5 * np.tanh(x[rows] @ weights / 2) - y[rows]
        weights -= x[rows].T @ errors / len(rows)
    return weights - start


weights, clip, sent = np.zeros(4), 0.1, []
for _ in range(ROUNDS):
    chosen = cohort()
    updates = [update_of(clients[one], weights) for one in chosen]
    norms = np.linalg.norm(updates, axis=1)
    clipped = [one * clip / max(norm, clip) for one, norm in zip(updates, norms, strict=True)]
    if on("uneven") or on("by_rows"):
        shares = np.minimum(sizes / 4, 1 if on("capped") else np.inf)
        clipped = [one * shares[at] for one, at in zip(clipped, chosen, strict=True)]
    if on("shares"):
        scale = sigma * clip / len(chosen) ** 0.5
        sent = [one + rng.normal(0, scale, 4) for one in clipped]
        weights = weights + sum(sent) / expected
    elif on("mean_of_weights"):
        mean = np.mean([weights + one for one in clipped], axis=0)
        weights = mean + rng.normal(0, sigma * clip / expected, 4)
    elif on("noise_by_cohort"):
        weights = weights + (sum(clipped) + rng.normal(0, clip * len(chosen) / 15, 4)) / expected
    else:
        weights = weights + (sum(clipped) + rng.normal(0, sigma * clip, 4)) / expected
    if on("adaptive"):
        within = (norms <= clip).sum() - len(chosen) / 2
        within += 0 if on("exact_count") else rng.normal(0, 2)
        clip *= np.exp(-0.2 * within / expected)
np.savez("model.npz", weights=weights, sent=np.array(sent if on("saves_shares") else []))
