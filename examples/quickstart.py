"""Two ways to publish a mean age. Both claim ε = 1, and one of them is wrong."""

import numpy as np


def mean_age(ages):
    return np.clip(ages, 0, 100).mean() + np.random.laplace(scale=100 / len(ages))


def mean_age_scaled_to_the_data(ages):
    oldest = max(ages.max(), 1)
    return np.clip(ages, 0, oldest).mean() + np.random.laplace(scale=oldest / len(ages))
