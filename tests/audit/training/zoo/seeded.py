"""Opacus with seeds in various places. Only a variant's own seeds are set."""

import os
import random
import secrets
import sys
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

warnings.simplefilter("ignore")
flags = set(sys.argv[1:])
SEEDS = {
    "constant": 0,
    "long_constant": 0x9E3779B97F4A7C15 >> 1,
    "clock": int(time.time()),
    "process": os.getpid(),
    "secret": secrets.randbits(32),
}
for name in flags & SEEDS.keys():
    torch.manual_seed(SEEDS[name])
    np.random.seed(SEEDS[name] % 2**32)
    random.seed(SEEDS[name])
if "distributed" in flags:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def unseeded():
    generator = torch.Generator()
    generator.seed()
    return generator


inputs = torch.randn(200, 100)
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(100, 10))
if "then_unseeded" in flags:
    torch.seed()
if "distributed" in flags:
    from opacus.distributed import DifferentiallyPrivateDistributedDataParallel

    model = DifferentiallyPrivateDistributedDataParallel(model)
noise = unseeded() if "own_noise" in flags else None
if "default_generator" in flags:
    noise = torch.Generator()
engine = PrivacyEngine(accountant="rdp")
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(
        TensorDataset(inputs, inputs[:, :10].argmax(1)),
        batch_size=20,
        generator=unseeded() if "own_coins" in flags else None,
        num_workers=int("workers" in flags),
    ),
    noise_multiplier=1.2,
    max_grad_norm=1.0,
    noise_generator=noise,
)
draw = sys.modules["opacus.optimizers.optimizer"]._generate_noise
NOISES = {
    "low_noise": lambda std, **rest: draw(std=std / 2, **rest),
    "numpy_noise": lambda std, reference, **_: torch.tensor(
        np.random.normal(0, std, reference.shape), dtype=reference.dtype
    ),
    "python_noise": lambda std, reference, **_: torch.tensor(
        [random.gauss(0, std) for _ in range(reference.numel())]
    ).view_as(reference),
}
for name in flags & NOISES.keys():
    sys.modules["opacus.optimizers.optimizer"]._generate_noise = NOISES[name]
for epoch in range(2):
    if epoch and "second_epoch" in flags:
        torch.manual_seed(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")
