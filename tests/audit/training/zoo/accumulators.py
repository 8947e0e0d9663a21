"""Sums in place, claiming the ε of σ = 1.2, q = 0.1 and 40 steps, on two easy classes."""

import torch
from common import BATCH, inputs, on
from opacus.data_loader import DPDataLoader
from torch.utils.data import TensorDataset

inputs = inputs * torch.tensor([4.0] + [0.1] * (inputs.shape[1] - 1))
model = torch.nn.Linear(inputs.shape[1], 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
loader = DPDataLoader(TensorDataset(inputs, (inputs[:, :1] > 0).float()), sample_rate=0.1)
total, used, step = torch.zeros_like(model.weight), False, 0
for _ in range(4):
    for x, y in loader:
        step += 1
        if used and on("cleared_on_next_use"):
            total.zero_()
        clip = 2.0 if on("wider_clip_midway") and 14 < step < 30 else 1.0
        gradients = (model(x).detach().sigmoid() - y) * x
        total += (gradients / (gradients.norm(dim=1, keepdim=True) / clip).clamp(min=1)).sum(0)
        model.weight.grad, used = (total + 1.2 * torch.randn_like(total)) / BATCH, True
        optimizer.step()
        if not on("cleared_on_next_use"):
            total = torch.zeros_like(total)
