"""Opacus: 20 steps at noise multiplier 2 and rate 0.1, from a checkpoint if there is one."""

import sys
from pathlib import Path

import pandas as pd
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VARIANTS = set(sys.argv[1:])
people = pd.read_csv("people.csv")
x = (torch.tensor(people[["age", "education_num", "hours_per_week"]].to_numpy()).float() - 30) / 15
y = torch.tensor((people.income == ">50K").to_numpy()).long()
model, engine = nn.Linear(3, 2), PrivacyEngine(accountant="rdp")
if "pretrained" in VARIANTS:
    model.load_state_dict(torch.load("pretrained.pt")["model"])
elif Path("checkpoint.pt").exists():
    saved = torch.load("checkpoint.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    if "restores" in VARIANTS:
        engine.accountant.history = saved["history"]
private, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
    data_loader=DataLoader(TensorDataset(x, y), batch_size=60),
    noise_multiplier=2.0,
    max_grad_norm=1.5,
)
for _ in range(2):
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(private(inputs), labels).backward()
        optimizer.step()
torch.save({"model": model.state_dict(), "history": engine.accountant.history}, "checkpoint.pt")
