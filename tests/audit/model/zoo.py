"""Small, quick training functions, correct and broken."""

import numpy as np
from scipy import special


def blobs(rows=300, features=6, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return rng.normal(size=(rows, features)) + np.eye(classes, features)[y] * 1.5, y


class Linear:
    def __init__(self, weights):
        self.weights = weights

    def predict_proba(self, x):
        return special.softmax(self.decision_function(x), axis=1)

    def decision_function(self, x):
        return x @ self.weights


def class_sums(x, y, mu=0.5, rng=None, clip=True):
    """Exactly μ-GDP under add-remove, and 2μ-GDP under replace."""
    if clip:
        x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)
    sums = x.T @ np.eye(y.max() + 1)[y]
    return Linear(sums + (rng or np.random).normal(0, 1 / mu, sums.shape))


def seeded_class_sums(x, y, mu=0.5):
    return class_sums(x, y, mu, np.random.default_rng(0))


def ignores_its_data(x, y):
    return Linear(np.random.normal(size=(x.shape[1], y.max() + 1)))


def constant(x, y):
    return Linear(np.zeros((x.shape[1], y.max() + 1)))


def tree(x, y, depth=None):
    from sklearn.tree import ExtraTreeClassifier

    return ExtraTreeClassifier(max_depth=depth).fit(x, y)


def network(features=6):
    from torch import nn

    return nn.Sequential(nn.Linear(features, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3))


def opacus(x, y, noise_multiplier):
    """Four steps at a sample rate of 1/2, returned wrapped and in train mode."""
    import torch
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    model = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
    rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=10.0),
        data_loader=DataLoader(rows, batch_size=(len(y) + 1) // 2),
        noise_multiplier=noise_multiplier,
        max_grad_norm=1.0,
    )
    for _ in range(2):
        for features, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
    return model
