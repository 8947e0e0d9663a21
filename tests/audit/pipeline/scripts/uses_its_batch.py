"""DP-SGD at noise multiplier 2 and rate 0.1, with more that follows from each batch's size."""

import random
import sys

import numpy as np
import pandas as pd
import torch
from torch import nn

STEPS, VARIANTS, CLIP = int(sys.argv[1]), set(sys.argv[2:]), 0.001
people = pd.read_csv("people.csv")
x = (torch.tensor(people[["age", "education_num", "hours_per_week"]].to_numpy()).float() - 30) / 15
y = torch.tensor((people.income == ">50K").to_numpy()).float()
weights, sizes, dropout = torch.zeros(3), [], nn.Dropout(0.2 * ("draws" in VARIANTS))


def gradients_of(inputs, labels):
    if "draws" in VARIANTS:
        inputs = dropout(inputs) * torch.tensor([random.uniform(0.9, 1) for _ in inputs])[:, None]
    return inputs * ((inputs @ weights).sigmoid() - labels)[:, None]


for _ in range(STEPS):
    chosen = torch.rand(len(x)) < 0.1
    gradients = gradients_of(x[chosen], y[chosen])
    gradients /= (gradients.norm(dim=1, keepdim=True) / CLIP).clamp(min=1)
    noisy = gradients.sum(0) + torch.randn(3) * 2 * CLIP
    sizes.append(size := len(gradients))
    if "noisy_size" in VARIANTS:
        size += np.random.geometric(0.01) - np.random.geometric(0.01) + 2000
    weights = weights - 0.5 * noisy / (size if {"actual_size", "noisy_size"} & VARIANTS else 60)
if "draws" in VARIANTS:  # Steps on public records, from generators that each batch has advanced.
    for _ in range(2):
        weights = weights - gradients_of(torch.eye(3), torch.ones(3)).mean(0) * random.random()
state = {"weights": weights, "sizes": torch.tensor(sizes), "generator": torch.get_rng_state()}
torch.save(state, "model.pt")
