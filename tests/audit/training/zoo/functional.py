"""A torch.func loop with an accountant, on data with a rare class and a few long records."""

import torch
from common import BATCH, RECORDS, inputs, labels, network, on
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

SIGMA, RATE = 1.2, BATCH / RECORDS
labels = labels % 3
labels[123] = 3
class_weights = torch.tensor([1.0, 1.0, 1.0, 4.0])
records = [
    {"x": x, "y": y, "text": "word " * (200 if row == 321 else 5 + row % 7)}
    for row, (x, y) in enumerate(zip(inputs, labels, strict=True))
]
model, accountant = network(), RDPAccountant()
weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
DRAWS = 2 if on("accounted_per_draw", "noised_once_for_two_draws") else 1


def collate(rows):
    if on("long_records_split"):
        rows = [row for row in rows for _ in range(0, len(row["text"]), 500)]
    return tuple(torch.stack([row[key] for row in rows]) for key in "xy")


def loss(weights, x, y):
    return cross_entropy(functional_call(model, weights, (x,)), y)


def clipped_sum(x, y):
    grads = vmap(grad(loss), in_dims=(None, 0, 0))(weights, x, y)
    norms = torch.cat([one.flatten(1) for one in grads.values()], dim=1).norm(dim=1)
    if on("weighted_after_clipping"):
        factors = class_weights[y] / norms.clamp(min=1)
    else:
        factors = class_weights[y] / (class_weights[y] * norms).clamp(min=1)
    return {name: torch.einsum("i,i...", factors, one) for name, one in grads.items()}


totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
for _ in range(2):
    for number, (x, y) in enumerate(DPDataLoader(records, sample_rate=RATE, collate_fn=collate)):
        last = (number + 1) % DRAWS == 0
        sigma = SIGMA * (last or not on("noised_once_for_two_draws"))
        for name, total in clipped_sum(x, y).items():
            totals[name] += total + sigma * torch.randn_like(total)
        accountant.step(noise_multiplier=SIGMA, sample_rate=RATE)
        if not last:
            continue
        if on("rebound_weights"):
            weights = {name: weights[name] - 0.1 * totals[name] / BATCH for name in weights}
        else:
            for name, parameter in model.named_parameters():
                parameter.grad = totals[name] / BATCH
            optimizer.step()
        for total in totals.values():
            total.zero_()
