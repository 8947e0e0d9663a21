"""Releases that each claim ε = 1, some rightly and some not. See docs/mechanism.md."""

import numpy as np

LOW, HIGH = 0, 100
REGIONS = ["north", "south", "east", "west", "islands"]


def total(ages):
    """Correct."""
    return np.clip(ages, LOW, HIGH).sum() + np.random.laplace(scale=HIGH)


def count_and_total(ages):
    """Each statistic spends the whole budget."""
    return {"count": len(ages) + np.random.laplace(), "total": total(ages)}


def count_and_total_fixed(ages):
    """Correct: each spends half."""
    return {
        "count": len(ages) + np.random.laplace(scale=2),
        "total": np.clip(ages, LOW, HIGH).sum() + np.random.laplace(scale=2 * HIGH),
    }


def mean(ages, size, rng):
    """Correct where the number of records is public. `size` makes its audit far quicker."""
    scale = (HIGH - LOW) / len(ages)
    return np.clip(ages, LOW, HIGH).mean() + rng.laplace(scale=scale, size=size)


def mean_with_bound_from_data(ages):
    """The largest age sets the scale of the noise."""
    return ages.mean() + np.random.laplace(scale=np.abs(ages).max() / len(ages))


def patients_by_region(table):
    """Correct for one row. A patient with several rows counts several times."""
    regions = table["region"].to_numpy()
    return {region: (regions == region).sum() + np.random.laplace() for region in REGIONS}
