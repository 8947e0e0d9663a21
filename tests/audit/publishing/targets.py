"""Correct and leaking code for a table with the columns `pay`, `town` and `ill`."""

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

MOST = 1e8


def noisy_sum(pay, rng, scale=1.0):
    return np.clip(np.nan_to_num(pay), 0, MOST).sum() + rng.laplace(scale=scale * MOST)


def exact_statistics(table):
    pay = pd.to_numeric(table.pay, errors="coerce")
    return {"mean": pay.mean(), "most": pay.max(), **table.town.value_counts().to_dict()}


def complains(table, rng):
    if len(table) % 2:
        raise ValueError(f"unknown town {table.town.iloc[-1]} with pay {table.pay.iloc[-1]}")
    return len(table) + rng.laplace()


def fails(table):
    raise ValueError(f"cannot use {table.iloc[0].to_dict()}")


def resamples(table, rng):
    return table.sample(len(table), replace=True, random_state=rng)


def ignores_its_data(table, rng):
    return pd.DataFrame({"pay": rng.random(50), "town": "A", "ill": rng.integers(2, size=50)})


def nearest(x, y):
    return KNeighborsClassifier(1).fit(x, y)


def endless_service(values, rng):
    return lambda rows: values[rows].sum() + rng.laplace(scale=values.max() / 10)


def short_service(values, rng):
    noise = list(rng.laplace(scale=3 * MOST, size=3))

    def ask(rows):
        if not noise:
            raise RuntimeError(f"no budget left for {values[rows].sum()}")
        return np.clip(values[rows], 0, MOST).sum() + noise.pop()

    return ask
