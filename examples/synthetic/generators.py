"""Two small generators for the columns sex and region. Each claims ε = 1."""

import numpy as np
import pandas as pd

CATEGORIES = {"sex": ["female", "male"], "region": ["north", "south", "east", "west", "islands"]}


def _sample(column, categories, epsilon, rng):
    values = column.to_numpy()
    counts = np.array([np.sum(values == category) for category in categories])
    weights = np.maximum(counts + rng.laplace(scale=1 / epsilon, size=len(counts)), 1e-9)
    return rng.choice(categories, size=500, p=weights / weights.sum())


def public_categories(table, rng):
    """Correct: half of the budget for each column, over categories that are known in advance."""
    return pd.DataFrame({c: _sample(table[c], v, 0.5, rng) for c, v in CATEGORIES.items()})


def categories_from_data(table, rng):
    """Broken: a category can only come out if a real row has it."""
    return pd.DataFrame({c: _sample(table[c], sorted(set(table[c])), 0.5, rng) for c in CATEGORIES})
