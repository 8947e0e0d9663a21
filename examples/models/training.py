"""Training functions for `dpaudit model`, on examples/data/patients.csv."""

import torch
from opacus import PrivacyEngine
from sklearn.ensemble import RandomForestClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpaudit import BatchedDpsgd


def forest(x, y, trees=50):
    """No privacy at all."""
    return RandomForestClassifier(trees).fit(x, y)


class Network(nn.Module):
    """The scaling is part of the model, and takes nothing from the data."""

    def __init__(self, features=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.layers(torch.asinh(x) - 3)


def private(x, y, epsilon=1.0):
    """Opacus, at δ = 1e-5."""
    model = Network(x.shape[1])
    rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
    model, optimizer, loader = PrivacyEngine(accountant="rdp").make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(rows, batch_size=250),
        target_epsilon=epsilon,
        target_delta=1e-5,
        epochs=3,
        max_grad_norm=1.0,
    )
    for _ in range(3):
        for features, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
    return model


# DP-SGD on three features, whose shadow models all train at once.
recipe = BatchedDpsgd(
    Network, noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.1, steps=100, learning_rate=0.5
)
