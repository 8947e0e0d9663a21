"""Unclipped steps on `pay`. It saves and prints what it should not, under the towns' names."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

table, rng, weight = pd.read_csv(sys.argv[1]), np.random.default_rng(), np.zeros(3)
print(table.town[0], table.pay.sum())
for _ in range(12):
    weight += table.pay[rng.random(len(table)) < 0.25].sum() + rng.normal(size=3)
np.save("weight.npy", weight)
Path(f"{table.town[0]}.json").write_text(json.dumps(table.groupby("town").pay.mean().to_dict()))
