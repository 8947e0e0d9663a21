"""A simulated census in the shape of the Adult file, for studies that must need no download."""

import numpy as np
import pandas as pd

ADULT_ROWS = 16_281
_CATEGORIES = {
    "workclass": 8,
    "education": 16,
    "marital_status": 7,
    "occupation": 14,
    "relationship": 6,
    "race": 5,
    "native_country": 40,
}


def census(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Fifteen columns that hang together through one hidden trait, with rare categories."""
    trait = rng.normal(size=rows)
    columns = {"age": np.clip(39 + 6 * trait + rng.normal(0, 12, rows), 17, 90).astype(int)}
    for name, count in _CATEGORIES.items():
        ranks = rng.exponential(count / 8, rows) + np.maximum(trait, 0)
        columns[name] = np.array([f"{name} {n}" for n in range(count)])[ranks.astype(int) % count]
    columns |= {
        "fnlwgt": rng.lognormal(12, 0.5, rows).astype(int),
        "education_num": np.clip(10 + 2 * trait + rng.normal(0, 1.5, rows), 1, 16).astype(int),
        "capital_gain": (rng.lognormal(8, 1, rows) * (rng.random(rows) < 0.08)).astype(int),
        "capital_loss": (rng.lognormal(7, 0.3, rows) * (rng.random(rows) < 0.05)).astype(int),
        "hours_per_week": np.clip(40 + 4 * trait + rng.normal(0, 11, rows), 1, 99).astype(int),
        "sex": np.where(rng.random(rows) < 1 / 3, "Female", "Male"),
        "income": np.where(trait + rng.normal(0, 0.6, rows) > 0.85, ">50K", "<=50K"),
    }
    return pd.DataFrame(columns)
