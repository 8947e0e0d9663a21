"""One update after each pass over all records, claiming the ε of σ = 3, q = 1 and 4 steps."""

import torch
from common import BATCH, RECORDS, inputs
from torch.utils.data import DataLoader

model = torch.nn.Linear(inputs.shape[1] * 50, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    total = torch.zeros_like(model.weight)
    for x in DataLoader(inputs, BATCH):
        gradients = x.repeat(1, 50) - model.weight.detach()
        total += (gradients / gradients.norm(dim=1, keepdim=True).clamp(min=1)).sum(dim=0)
    model.weight.grad = (total + 3.0 * torch.randn_like(total)) / RECORDS
    optimizer.step()
