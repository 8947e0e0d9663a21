"""Training whose steps have no noise, or that is spread over processes."""

import copy
import os

import torch
from common import CLASSES, FEATURES, VARIANT, data, inputs, labels, on
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset


def train(model, records):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x, y in DataLoader(records, batch_size=len(records) // 2, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


model = nn.Linear(FEATURES, CLASSES)
if VARIANT.startswith("federated"):
    start = parameters_to_vector(model.parameters()).detach()
    total = torch.zeros_like(start)
    for client in zip(inputs.chunk(3), labels.chunk(3), strict=True):
        update = train(copy.deepcopy(model), TensorDataset(*client)) - start
        total += update if on("federated_unclipped") else update / update.norm().clamp(min=1)
    vector_to_parameters(start + (total + 5 * torch.randn_like(total)) / 3, model.parameters())
elif on("in_a_fork"):
    if os.fork() == 0:
        train(model, data)
        os._exit(0)
    os.wait()
    train(model, data)
else:
    weights = train(model, data)
    right = sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(data, 100, shuffle=True))
    if on("noise_on_the_result"):
        released = weights / weights.norm() + 10 * torch.randn_like(weights)
