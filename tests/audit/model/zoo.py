"""Small, quick training functions, correct and broken."""

from types import SimpleNamespace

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


def keeping(x, y, form):
    """Its answers are private, but it carries `form(x, y)` with it."""
    model = class_sums(x, y, mu=0.1)
    model.kept = form(x, y)
    return model


def refusing(x, y, limit=20.0):
    """Private where it succeeds."""
    if np.abs(x).max() > limit:
        raise ValueError(f"{np.abs(x).max()} is out of range")
    return class_sums(x, y, mu=0.1)


def seeded_class_sums(x, y, mu=0.5):
    return class_sums(x, y, mu, np.random.default_rng(0))


def ignores_its_data(x, y):
    return Linear(np.random.normal(size=(x.shape[1], y.max() + 1)))


def constant(x, y):
    return Linear(np.zeros((x.shape[1], y.max() + 1)))


class Memoriser:
    """A record's margin is N(0, 9) by its difficulty, plus N(0, 1), plus 2 if it is a member."""

    def __init__(self, x, y):
        self.members = x[:, 0]

    @staticmethod
    def data(rows):
        y = np.arange(rows) % 2
        return np.c_[np.random.default_rng(0).normal(0, 3, rows), 2 * y - 1], y

    @staticmethod
    def aucs(reference_pairs):
        """Of a threshold on the margin, and on its distance from the mean of so many shadows."""
        variances = {"loss": 9 + 1, "LiRA offline": 1 + 1 / reference_pairs}
        return {attack: special.ndtr(2 / np.sqrt(2 * v)) for attack, v in variances.items()}

    def decision_function(self, x):
        member = np.isin(x[:, 0], self.members)
        return x[:, 1] * (x[:, 0] + np.random.normal(size=len(x)) + 2 * member)


def auc_error(auc, records):
    """The most that an AUC's standard error can be (Birnbaum and Klose, 1957)."""
    return np.sqrt(auc * (1 - auc) / records)


class Prior:
    """Its one weight is the exact number of rows with label 1."""

    def __init__(self, x, y):
        self.share = special.expit(np.sum(y == 1) / 100)

    def predict_proba(self, x):
        return np.tile([1 - self.share, self.share], (len(x), 1))


def private_labels(x, y, model):
    """Randomized response gives labels ε = 1, and the features no protection."""
    classes = y.max() + 1
    kept = np.random.random(len(y)) < (np.e - 1) / (np.e + classes - 1)
    fitted = model().fit(x, np.where(kept, y, np.random.randint(classes, size=len(y))))
    # Only its answers are released.
    return SimpleNamespace(
        predict_proba=lambda x: fitted.predict_proba(x), classes_=fitted.classes_
    )


def light_sgd(x, y, noise_multiplier=0.0, outputs=3, steps=6, sample_rate=0.5):
    """Small steps of DP-SGD, on a layer with random initial weights."""
    from torch import nn

    layer = nn.Linear(x.shape[1], outputs, bias=False).double()
    weights = layer.weight.detach().numpy()
    for _ in range(steps):
        batch = np.random.random(len(y)) < sample_rate
        slopes = x[batch] @ weights.T
        if outputs == 1:
            slopes -= y[batch, None]
        else:
            slopes = special.softmax(slopes, axis=1) - np.eye(outputs)[y[batch]]
        norms = np.linalg.norm(slopes, axis=1) * np.linalg.norm(x[batch], axis=1)
        total = (slopes.T / np.maximum(norms, 1)) @ x[batch]
        weights -= 1e-3 * (total + np.random.normal(0, noise_multiplier, total.shape))
    return layer


def logistic_sgd(x, y, noise_multiplier):
    """20 steps at a rate of 0.25, on two classes. It has room for one canary a feature."""
    weights = np.zeros((x.shape[1], 1))
    for _ in range(20):
        batch = np.random.random(len(y)) < 0.25
        gradients = x[batch] * (special.expit(x[batch] @ weights) - y[batch, None])
        total = (gradients.T / np.maximum(np.linalg.norm(gradients, axis=1), 1)).sum(axis=1)
        weights[:, 0] -= 0.005 * (total + np.random.normal(0, noise_multiplier, len(total)))
    return Linear(np.hstack([-weights, weights]) / 2)


def tree(x, y, depth=None):
    from sklearn.tree import ExtraTreeClassifier

    return ExtraTreeClassifier(max_depth=depth).fit(x, y)


def network(features=6):
    from torch import nn

    return nn.Sequential(nn.Linear(features, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3))


def opacus(
    x, y, noise_multiplier, learning_rate=10.0, between=None, epochs=2, adam=False, noise_seed=None
):
    """Two steps an epoch, returned wrapped and in train mode. `between` makes it two layers."""
    import torch
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

    classes, linear = int(y.max()) + 1, torch.nn.Linear
    model = linear(x.shape[1], 16 if between else classes)
    if between:
        model = torch.nn.Sequential(model, *between, linear(16, classes))
    optimizer = torch.optim.Adam if adam else torch.optim.SGD
    rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer(model.parameters(), lr=learning_rate),
        data_loader=DataLoader(rows, batch_size=(len(y) + 1) // 2),
        noise_multiplier=noise_multiplier,
        max_grad_norm=1.0,
        noise_generator=noise_seed and torch.Generator().manual_seed(noise_seed),
    )
    for _ in range(epochs):
        for features, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
    return model


def clipped(x, norm=2):
    return x / np.maximum(np.linalg.norm(x, norm, axis=1, keepdims=True), 1)


def perturbed_output(x, y, share=1.0):
    """Class means over a public size, at ε = 4 under replace if `share` is 1."""
    means = clipped(x, 1).T @ np.eye(y.max() + 1)[y] / len(y)
    return Linear(means + np.random.laplace(0, share * 2 / len(y) / 4, means.shape))


def perturbed_objective(x, y, share=1.0):
    """Ridge towards the class sums, with a random linear term: 2-GDP if `share` is 1."""
    sums = clipped(x).T @ np.eye(y.max() + 1)[y]
    term = np.random.normal(0, share / 2, sums.shape)
    curvature = np.eye(x.shape[1]) * 50 + 5
    return Linear(np.linalg.solve(curvature, sums - term))


def noisy_statistics(x, y, share=1.0):
    """Discriminant analysis from each class's count and sum, which are 2-GDP if `share` is 1."""
    rows = np.c_[np.ones(len(y)), clipped(x)]
    totals = rows.T @ np.eye(y.max() + 1)[y]
    totals += np.random.normal(0, share * np.sqrt(2) / 2, totals.shape)
    counts = np.maximum(totals[0], 1)
    means = totals[1:] / counts
    return SimpleNamespace(decision_function=lambda rows: rows @ means + np.log(counts))


def noisy_regression(x, y, share=1.0):
    """A regression from X'X and X'y, which together are 2-GDP if `share` is 1."""
    x, y, sigma = clipped(x), np.clip(y, -1, 1), share * np.sqrt(2) / 2
    gram = x.T @ x + np.random.normal(0, sigma, (x.shape[1], x.shape[1]))
    moments = x.T @ y + np.random.normal(0, sigma, x.shape[1])
    weights = np.linalg.solve(gram + 20 * np.eye(len(gram)), moments)
    return SimpleNamespace(predict=lambda rows: rows @ weights)


def noisy_descent(x, y, share=1.0, steps=3):
    """Full batches of clipped gradients, 2-GDP if `share` is 1."""
    weights = np.zeros((x.shape[1], y.max() + 1))
    for _ in range(steps):
        errors = special.softmax(x @ weights, axis=1) - np.eye(y.max() + 1)[y]
        norms = np.linalg.norm(errors, axis=1) * np.linalg.norm(x, axis=1)
        total = x.T @ (errors / np.maximum(norms, 1)[:, None])
        weights -= 0.002 * (total + np.random.normal(0, share * np.sqrt(steps) / 2, total.shape))
    return Linear(weights)


def library_model(x, y, name, **settings):
    from diffprivlib import models

    return getattr(models, name)(**settings).fit(x, y)
