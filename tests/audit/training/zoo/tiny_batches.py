"""A private mean in which most batches are empty, claiming the ε of σ = 1, q = 0.01, 500 steps."""

import torch
from common import inputs, on
from torch.utils.data import DataLoader

records = inputs[:50].repeat(1, 100)
mean = torch.zeros(records.shape[1])
draws = [(torch.rand(len(records)) < 0.01).nonzero()[:, 0].tolist() for _ in range(500)]
if on("sampler_drops_empty"):
    draws = [rows for rows in draws if rows]


def stack(rows):
    return torch.stack(rows) if rows else records[:0]


for x in DataLoader(records, batch_sampler=draws, collate_fn=stack):
    if not len(x) and not on("noise_on_empty"):
        continue
    total = (x / x.norm(dim=1, keepdim=True).clamp(min=1)).sum(dim=0)
    sigma = 2.0 if on("skips_empty_with_noise_to_spare") else 1.0
    mean += (total + sigma * torch.randn_like(mean)) / 250
