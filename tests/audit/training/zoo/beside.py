"""A private loop, and other weights that train without noise on the very same batches."""

import io

import torch
from common import CLASSES, FEATURES, data, on
from opacus import GradSampleModule
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

SIGMA, RATE, EXPECTED = 2.0, 0.2, 80

model, other = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, CLASSES)
if on("head", "head_by_hand"):
    other = nn.Linear(CLASSES, CLASSES)
if on("in_one_module", "in_one_module_by_hand", "saved_in_one_module"):
    both = nn.ModuleDict({"private": model, "baseline": other})
weights = {name: weight.detach() for name, weight in model.named_parameters()}
bare = list(other.parameters())
if on("bias"):
    bare = [model.bias]
    del weights["bias"]
optimizer = torch.optim.SGD([model.get_parameter(name) for name in weights], lr=0.1)
second = torch.optim.Adam(bare)
if on("opacus_with_seeded_noise"):
    model = GradSampleModule(model)
    optimizer = DPOptimizer(
        optimizer,
        noise_multiplier=SIGMA,
        max_grad_norm=1.0,
        expected_batch_size=EXPECTED,
        generator=torch.Generator().manual_seed(5),
    )
    torch.seed()


def loss(own, x, y):
    output = functional_call(model, own, (x,))
    return cross_entropy(other(output) if on("head", "head_by_hand") else output, y)


def plain_step(x, y):
    second.zero_grad()
    joined = on("head", "head_by_hand", "bias")
    (loss(weights, x, y) if joined else cross_entropy(other(x), y)).backward()
    if not on("baseline_by_hand", "head_by_hand", "in_one_module_by_hand"):
        second.step()
        return
    for weight in bare:
        weight.data -= 0.1 * weight.grad


def private_step(x, y):
    if on("opacus_with_seeded_noise"):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        return
    with torch.no_grad():
        each = vmap(grad(loss), (None, 0, 0))(weights, x, y)
    norms = torch.cat([one.flatten(1) for one in each.values()], dim=1).norm(dim=1)
    for name, one in each.items():
        total = torch.tensordot(1 / norms.clamp(min=1), one, dims=1)
        sigma = 0.6 * SIGMA if on("baseline_and_low_noise") else SIGMA
        noisy = (total + sigma * torch.randn_like(total)) / EXPECTED
        if on("private_by_hand"):
            weights[name] = weights[name] - 0.1 * noisy
        else:
            model.get_parameter(name).grad = noisy
    if not on("private_by_hand"):
        optimizer.step()


for x, y in DPDataLoader(data, sample_rate=RATE):
    for step in (plain_step, private_step)[:: -1 if on("baseline_second") else 1]:
        step(x, y)
if on("baseline_averaged_in"):
    model.weight.data.lerp_(other.weight.data, 0.5)
if on("saved_in_one_module"):
    torch.save(both.state_dict(), io.BytesIO())
