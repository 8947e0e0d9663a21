"""Opacus on a table of patients. With --standardise, it scales by the table's own statistics."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("--standardise", action="store_true")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", default=Path(tempfile.gettempdir(), "diabetes.pt"))
options = parser.parse_args()

patients = pd.read_csv(options.table)
inputs = torch.tensor(patients[["age", "weight"]].to_numpy(), dtype=torch.float32)
labels = torch.tensor(patients["diabetes"].to_numpy(), dtype=torch.long)
centre, spread = torch.tensor([50.0, 75.0]), torch.tensor([20.0, 15.0])
if options.standardise:
    centre, spread = inputs.mean(dim=0), inputs.std(dim=0)

model, engine = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)), PrivacyEngine()
private, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.2),
    data_loader=DataLoader(TensorDataset((inputs - centre) / spread, labels), batch_size=50),
    noise_multiplier=2.0,
    max_grad_norm=1.0,
)
for _ in range(options.epochs):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(private(x), y).backward()
        optimizer.step()
torch.save({"weights": model.state_dict(), "centre": centre, "spread": spread}, options.out)
print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")
