"""Publishes three statistics for each region. It claims ε = 6, and one line is wrong."""

import numpy as np
import pandas as pd

EPSILON = 6 / 3  # For each statistic. A record is in only one region.
rng = np.random.default_rng()
patients = pd.read_csv("data/patients.csv")

rows = []
for region in ("north", "east", "south", "west", "islands"):
    here = patients[patients["region"] == region]
    count = len(here) + rng.laplace(scale=1 / EPSILON)
    years = here["age"].clip(0, 100).sum() + rng.laplace(scale=100 / EPSILON)
    kilos = here["weight"].clip(0, 150).sum() + rng.laplace(scale=100 / EPSILON)
    rows.append((region, count, years, kilos))
pd.DataFrame(rows, columns=["region", "count", "years", "kilos"]).to_csv("totals.csv", index=False)
