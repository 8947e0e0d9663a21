"""A private loop whose weights no module owns, and a baseline on the very same batches."""

import argparse

import torch
from common import CLASSES, FEATURES, data, on
from opacus.data_loader import DPDataLoader
from torch.nn.functional import cross_entropy, one_hot

SIGMA, RATE, EXPECTED = 2.0, 0.2, 80

baseline = torch.nn.Linear(FEATURES, CLASSES, bias=False)
optimizer = torch.optim.SGD(baseline.parameters(), lr=0.1)
weights = {"private": torch.zeros(CLASSES, FEATURES)}
if on("in_one_dict"):
    weights["baseline"] = torch.zeros(CLASSES, FEATURES)
    del baseline, optimizer


def gradients(weight, x, y):
    logits = x @ weight.T + (baseline(x).detach() if on("taught_by_the_baseline") else 0)
    return (logits.softmax(1) - one_hot(y, CLASSES))[:, :, None] * x[:, None]


def noisy_gradient(weight, x, y):
    each = gradients(weight, x, y)
    total = torch.tensordot(1 / each.flatten(1).norm(dim=1).clamp(min=1), each, dims=1)
    return (total + SIGMA * torch.randn_like(total)) / EXPECTED


def private_learner():
    weight = torch.zeros(CLASSES, FEATURES)

    def learn(x, y):
        nonlocal weight
        weight = weight - 0.1 * noisy_gradient(weight, x, y)

    return learn


learn, held = private_learner(), argparse.Namespace(weight=torch.zeros(CLASSES, FEATURES))
for x, y in DPDataLoader(data, sample_rate=RATE):
    if on("in_a_closure"):
        learn(x, y)
    elif on("in_a_librarys_object"):
        held.weight = held.weight - 0.1 * noisy_gradient(held.weight, x, y)
    elif on("noise_thrown_away"):
        unused = noisy_gradient(weights["private"], x, y)
    else:
        weights["private"] -= 0.1 * noisy_gradient(weights["private"], x, y)
    if on("in_one_dict"):
        weights["baseline"] -= 0.1 * gradients(weights["baseline"], x, y).mean(0)
    else:
        optimizer.zero_grad()
        cross_entropy(baseline(x), y).backward()
        optimizer.step()
