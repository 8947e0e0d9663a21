"""DP-SGD for a logistic regression in NumPy: 40 steps, at noise multiplier 2 and rate 0.1."""

import csv
import json
import random
import sys
import time
from pathlib import Path

import numpy as np

VARIANTS = sys.argv[1:]
CLIP, RATE, STEPS = 0.5, 0.1, 40


def on(*variants):
    return any(one in VARIANTS for one in variants)


rng = np.random.default_rng(7 if on("fixed_seed") else None)
sigma = 2.0 * (0.97 if on("a_little_low") else 1)
with Path("people.csv").open(newline="") as stream:
    rows = list(csv.DictReader(stream))
if on("only_adults"):
    rows = [row for row in rows if int(row["age"]) >= 25]
if on("oversampled"):
    rows += [row for row in rows if row["income"] == ">50K"] * 3
if on("oversampled_by_age"):
    rows += [row for row in rows if int(row["age"]) > 60] * 2
if on("filled_up"):
    rows += rows[:40]
if on("public_rows"):
    rows += [{"age": 30, "education_num": 9, "hours_per_week": 40, "income": ""}] * 40
if on("sorted_by_age"):
    rows.sort(key=lambda row: int(row["age"]))
x = np.array([[row["age"], row["education_num"], row["hours_per_week"]] for row in rows], float)
y = np.array([row["income"] == ">50K" for row in rows], float)
if on("split"):
    kept = np.random.default_rng(0).permutation(len(x))[120:]
    x, y = x[kept], y[kept]
if on("stratified"):
    parts = [rng.permutation(np.flatnonzero(y == label)) for label in (0, 1)]
    kept = np.concatenate([part[: round(0.8 * len(part))] for part in parts])
    x, y = x[kept], y[kept]

centre = np.array([40.0, 10, 40])
if on("centred_unsaved", "centred_saved"):
    centre = x.mean(axis=0)
if on("noisy_centre"):
    centre = (x.clip(0, 100).sum(axis=0) + rng.laplace(0, 300 / 0.5, 3)) / len(x)
features = np.c_[(x - centre) / 15, np.ones(len(x))]
if on("scaled_by_the_range"):
    features[:, 0] = x[:, 0] / x[:, 0].max()
if on("capped", "capped_at_a_quantile"):
    cap = 1.0 if on("capped") else np.quantile(features[:, 2], 0.98)
    features[:, 2] = np.minimum(features[:, 2], cap)
if on("categories_from_the_data"):
    jobs = sorted({row["occupation"] for row in rows})
    features = np.c_[features, [[row["occupation"] == job for job in jobs] for row in rows]]
class_weights = 0.1 / np.bincount(y.astype(int)) * len(y) if on("class_weights") else np.ones(2)


def batches():
    count = len(features)
    if on("shuffled", "honest_shuffle"):
        for _ in range(4):
            yield from np.split(rng.permutation(count), 10)
    elif on("full_batch"):
        yield from [np.arange(count)] * 4
    elif on("drawn_ahead"):
        yield from [np.flatnonzero(row) for row in rng.random((STEPS, count)) < RATE]
    else:
        yield from (batch(count) for _ in range(STEPS))


def batch(count):
    if on("count_then_choice"):
        return rng.choice(count, rng.binomial(count, RATE), replace=False)
    if on("single_coins"):
        return [row for row in range(count) if random.random() < RATE]
    if on("start_of_a_shuffle"):
        return rng.permutation(count)[:60]
    if on("skips_the_rest"):
        return np.flatnonzero(~(rng.random(count) >= RATE))
    if on("fixed_size"):
        return rng.choice(count, 60, replace=False)
    return np.flatnonzero(rng.random(count) < RATE)


def loss(weights):
    return np.logaddexp(0, (1 - 2 * y) * (features @ weights)).mean()


def noise(step, size):
    if on("same_noise_each_step"):
        return np.random.default_rng(secret).normal(0, sigma * CLIP, size)
    if on("noise_drawn_ahead"):
        return ahead[step]
    if on("two_draws"):
        return (rng.normal(size=size) + rng.normal(size=size)) * sigma * CLIP / 2**0.5
    if on("one_draw_for_all"):
        return rng.normal(0, sigma * CLIP)
    return rng.normal(0, sigma * CLIP * (not on("no_noise")), size)


def fit():
    weights = 0.01 * rng.standard_normal(features.shape[1])
    history = []
    for step, chosen in enumerate(batches()):
        inputs, labels = features[chosen], y[chosen]
        if on("augmented"):
            inputs = inputs + rng.normal(0, 0.05, inputs.shape)
        errors = (np.tanh(inputs @ weights / 2) + 1) / 2 - labels
        gradients = inputs * (errors * class_weights[labels.astype(int)])[:, None]
        if not on("unclipped"):
            gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True) / CLIP)
        total = gradients.sum(axis=0)
        if on("in_two_parts"):
            total += noise(step, len(total)) / 2**0.5
            total += noise(step, len(total)) / 2**0.5
        elif on("noise_only_where_there_is_a_gradient"):
            total = total + noise(step, len(total)) * (total > 0)
        else:
            total = total + noise(step, len(total))
        if on("taken_out_again"):
            total = total - ahead[step - 1]
        weights = weights - 0.5 * total / (len(chosen) if on("actual_batch_size") else 60)
        if on("taken_out_of_the_weights"):
            weights = weights + 0.5 * ahead[step - 1] / 60
        history.append(weights)
        if on("stops_early") and step > 5 and weights @ weights > 0 and loss(weights) < 0.66:
            break
    print(f"loss {loss(weights):.3f}")
    return history


secret, ahead = rng.integers(2**62), rng.normal(0, sigma * CLIP, (STEPS, 4))
started, history = time.time(), fit()
saved = {"weights": min(history, key=loss) if on("best_checkpoint") else history[-1]}
if on("two_fits"):
    saved["second"] = fit()[-1]
if on("better_of_two"):
    saved["weights"] = min([history[-1], fit()[-1]], key=loss)
if on("centred_saved", "noisy_centre"):
    saved["centre"] = centre
np.savez("model.npz", **saved)
with Path("log.json").open("w") as stream:
    log = {"seconds": time.time() - started, "steps": len(history)}
    json.dump(log | ({"loss": loss(history[-1])} if on("logs_the_loss") else {}), stream)
