"""DP-SGD in a class, after scikit-learn: 40 steps, at noise multiplier 2 and rate 0.1."""

import copy
import csv
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

VARIANTS = set(sys.argv[1:])
JOBS = ["clerk", "cook", "nurse", "welder"]
rng = np.random.default_rng()


def prepare(people):
    numbers = people[["age", "education_num", "hours_per_week"]].to_numpy(float)
    labels, kept = (people.income == ">50K").to_numpy(float), {}
    if "scaler" in VARIANTS:
        from sklearn.model_selection import train_test_split
        from sklearn.preprocessing import StandardScaler

        numbers, _, labels, _ = train_test_split(numbers, labels, stratify=labels, random_state=0)
        kept["scaler"] = scaler = StandardScaler()
        scaler.fit(numbers)
        return scaler.transform(numbers), labels, kept
    vocabulary = {job: place for place, job in enumerate(JOBS)}
    if "vocabulary" in VARIANTS:
        vocabulary = {}
        for job in people.occupation:
            vocabulary.setdefault(job, len(vocabulary))
    jobs = np.eye(len(vocabulary))[[vocabulary.get(job, 0) for job in people.occupation]]
    return np.c_[(numbers - [40, 10, 40]) / 15, jobs], labels, kept


class Trainer:
    def __init__(self, x, y):
        self.x, self.y, self.weights = x, y, np.zeros(x.shape[1])
        self.best, self.lowest, self.losses = None, np.inf, []
        self.momentum = np.zeros(x.shape[1])

    def step(self):
        chosen = rng.random(len(self.x)) < 0.1
        x, y = self.x[chosen], self.y[chosen]
        errors = (np.tanh(x @ self.weights / 2) + 1) / 2 - y
        self.last_error = np.abs(errors).mean()
        gradients = x * errors[:, None]
        sizes = np.linalg.norm(gradients, axis=1, keepdims=True)
        if "clips_by_the_mean" in VARIANTS:
            gradients = gradients / np.maximum(1, np.median(sizes) / 0.5)
        else:
            gradients = gradients * np.minimum(1, 0.5 / (sizes + 1e-9))
        total = gradients.sum(axis=0)
        if "raw_momentum" in VARIANTS:
            self.momentum = 0.9 * self.momentum + total
            total = self.momentum
        self.weights = self.weights - (total + rng.normal(0, 1, len(total))) / 120

    def fit(self):
        for _ in range(4):
            for _ in range(10):
                self.step()
            margins = (1 - 2 * self.y) * (self.x @ self.weights)
            loss = np.logaddexp(0, margins).mean()
            self.losses.append(loss)
            if loss < self.lowest:
                self.lowest, self.best = loss, copy.copy(self.weights)
        return self.best if "keeps_the_best" in VARIANTS else self.weights


def main():
    people = pd.read_csv("people.csv")
    x, y, kept = prepare(people)
    fits = []
    for name in ("first", "second") if "two_fits" in VARIANTS else ("first",):
        trainer = Trainer(x, y)
        weights = trainer.fit()
        np.save(f"{name}.npy", weights)
        fits.append(weights)
    if "picks_a_fit" in VARIANTS:
        np.save("picked.npy", min(fits, key=np.linalg.norm))
    if "logs_losses" in VARIANTS:
        with Path("losses.csv").open("w") as stream:
            writer = csv.writer(stream)
            writer.writerows(enumerate(trainer.losses))
    if "named_by_a_record" in VARIANTS:
        kept[people.occupation[1]] = people.age[1]
        np.save(f"{people.occupation[1]}-{people.age[1]}.npy", weights)
    Path("preprocessing.pkl").write_bytes(pickle.dumps(kept))


main()
