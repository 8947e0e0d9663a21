"""DP-SGD by hand on two ranks, with σ = 2, q = 0.2 and 10 steps. Each argument changes one thing.

It spawns its ranks, unless torchrun has started it.
"""

import os
import sys
import tempfile

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

SIGMA, RATE, STEPS, RANKS = 2.0, 0.2, 10, 2
on = set(sys.argv[1:]).__contains__


class Records(Dataset):
    def __init__(self, rank):
        table = np.genfromtxt("people.csv", delimiter=",", names=True, dtype=None, encoding=None)
        x = np.stack([table[name] for name in ("age", "education_num", "hours_per_week")], 1) / 10
        own = slice(rank, None, RANKS)
        if on("no_shards") or on("one_batch"):
            own = slice(None)
        elif on("shards_overlap"):
            own = slice(290 * rank, 290 * rank + 310)
        self.x = torch.tensor(x[own]).float()
        self.y = torch.tensor(table["income"][own] == ">50K").long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, rows):
        x = self.x[rows]
        return x + 0.1 * torch.randn(3) if on("workers") else x, self.y[rows]


def batches(records, rank, coins):
    for _ in range(STEPS):
        rows = (torch.rand(len(records), generator=coins) < RATE).nonzero().flatten()
        yield rows[rank::RANKS] if on("one_batch") else rows


def clipped_sums(weight, bias, x, y):
    errors = (x @ weight.T + bias).softmax(1) - torch.eye(2)[y]
    errors = errors / (errors.norm(dim=1) * (x.square().sum(1) + 1).sqrt()).clamp(min=1)[:, None]
    return [errors.T @ x, errors.sum(0)]


def noisy_totals(sums, rank, common):
    if on("noise_after"):
        for total in sums:
            distributed.all_reduce(total)
        return [total + SIGMA * torch.randn(total.shape, generator=common) for total in sums]
    scale = SIGMA * (rank == 0 and not on("no_noise"))
    if on("shares"):
        scale = SIGMA / RANKS**0.5 * (0.9 if on("too_little") else 1)
    own = [(total + scale * torch.randn_like(total) if scale else total) / 3 for total in sums]
    if on("gathered"):
        parts = [[torch.empty_like(one) for _ in range(RANKS)] for one in own]
        for one, into in zip(own, parts, strict=True):
            distributed.all_gather(into, one)
        return [3 * sum(into) for into in parts]
    distributed.all_reduce(flat := torch.cat([one.flatten() for one in own]))
    return [3 * flat[:6].view(2, 3), 3 * flat[6:]]


def train(rank, **meeting):
    distributed.init_process_group("gloo", rank=rank, world_size=RANKS, **meeting)
    distributed.broadcast(seed := torch.randint(2**62, ()), 0)
    common = torch.Generator().manual_seed(int(seed))
    if on("same_seed"):
        torch.manual_seed(int(seed))
    if on("seeded"):
        torch.manual_seed(rank)
    records, weights = Records(rank), [torch.zeros(2, 3), torch.zeros(2)]
    sampler = batches(records, rank, common if on("one_batch") else None)
    for x, y in DataLoader(records, None, sampler=sampler, num_workers=int(on("workers"))):
        totals = noisy_totals(clipped_sums(*weights, x, y), rank, common)
        weights = [one - 0.001 * total for one, total in zip(weights, totals, strict=True)]
    if rank == 0:
        torch.save(weights, "model.pt")
    distributed.destroy_process_group()


def spawned(rank, store):
    train(rank, init_method=f"file://{store}")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if on("spawn"):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned, (f"{folder}/store",), RANKS)
    else:
        train(int(os.environ["RANK"]))
