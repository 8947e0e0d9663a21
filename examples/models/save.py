"""Trains on half of the patients, and saves what `dpaudit model` reads of a finished model.

Run it as: python examples/models/save.py FOLDER
"""

import sys
from pathlib import Path

import joblib
import pandas as pd
import torch
from training import forest, recipe

FEATURES = ["age", "weight", "smoker"]

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
patients = pd.read_csv(Path(__file__).parents[1] / "data" / "patients.csv")
patients = patients.drop_duplicates("patient")[[*FEATURES, "diabetes"]]
members = patients.sample(frac=0.5, random_state=0)
x, y = members[FEATURES].to_numpy(), members["diabetes"].to_numpy(copy=True)

trees, network = forest(x, y), recipe(x, y)
joblib.dump(trees, folder / "forest.joblib")
torch.save(network.state_dict(), folder / "network.pt")
torch.export.save(torch.export.export(network, (torch.zeros(8, 3),)), folder / "network.pt2")

for name, rows in {"members": members, "others": patients.drop(members.index)}.items():
    rows.to_csv(folder / f"{name}.csv", index=False)
    predicted = pd.DataFrame(trees.predict_proba(rows[FEATURES].to_numpy()), columns=["p_0", "p_1"])
    predicted["diabetes"] = rows["diabetes"].to_numpy()
    predicted.to_csv(folder / f"{name}-predicted.csv", index=False)
