"""Releases as people write them. With its default arguments, each of the last five is correct."""

import numpy as np

LOW, HIGH = 0.0, 100.0


def clipped_mean(values):
    return np.clip(values, LOW, HIGH).mean() + np.random.laplace(scale=(HIGH - LOW) / len(values))


def upper_bound_from_data(values):
    high = values.max()
    return np.clip(values, LOW, high).mean() + np.random.laplace(scale=(high - LOW) / len(values))


def sensitivity_one_over_n(values):
    return values.mean() + np.random.laplace(scale=1 / len(values))


def two_statistics_one_budget(values):
    total = np.clip(values, LOW, HIGH).sum() + np.random.laplace(scale=HIGH)
    return {"count": len(values) + np.random.laplace(), "total": total}


def histogram_of_seen_values(values):
    decades, counts = np.unique(values // 10, return_counts=True)
    return {float(d): c + np.random.laplace() for d, c in zip(decades, counts, strict=True)}


def gaussian_sum(ages, rng, share=1.0):
    return np.clip(ages, 0, 100).sum() + rng.normal(0, share * 422.47)


def distinct_occupations(table, rng, capped=True):
    pairs = table[["person", "occupation"]].drop_duplicates().sort_values("occupation")
    kept = pairs.groupby("person").head(3) if capped else pairs
    return kept["occupation"].nunique() + rng.laplace(0, 3)


def thirty_counts(ages, rng, exact=None):
    noise = rng.laplace(0, 30 / 8, 30)
    if exact is not None:
        noise[exact] = 0
    return (ages[:, None] >= np.arange(20, 80, 2)).sum(axis=0) + noise


def sum_with_gaps(ages, rng, fill=True):
    return np.clip(np.nan_to_num(ages) if fill else ages, 0, 100).sum() + rng.laplace(0, 100)


def row_count(table, rng):
    return len(table) + rng.laplace(0, 1)
