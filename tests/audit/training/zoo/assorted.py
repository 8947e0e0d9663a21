"""A tiny logistic regression whose loss rejects some canaries, resumed from a checkpoint."""

import io

import torch
from common import BATCH, inputs, labels, on
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader

records = list(zip(inputs[:200, :12].double(), (labels[:200] % 2).double(), strict=True))


def train(checkpoint):
    model, engine = (
        nn.Sequential(nn.Linear(12, 1), nn.Sigmoid()).double(),
        PrivacyEngine(accountant="rdp"),
    )
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(records, batch_size=BATCH),
        noise_multiplier=1.0,
        max_grad_norm=0.5,
    )
    if checkpoint is not None:
        saved = torch.load(checkpoint, weights_only=False)
        model.load_state_dict(saved["model"])
        if not on("resumed_without_accountant"):
            engine.accountant.load_state_dict(saved["accountant"])
    for number, (x, y) in enumerate(loader):
        optimizer.param_groups[0]["lr"] = 0.1 * number
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(model(x)[:, 0], y).backward()
        optimizer.step()
    checkpoint = io.BytesIO()
    torch.save(
        {"model": model.state_dict(), "accountant": engine.accountant.state_dict()}, checkpoint
    )
    checkpoint.seek(0)
    return checkpoint


train(train(train(None)))
