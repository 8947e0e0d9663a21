"""A small loop whose steps may share noise. It claims the ε of σ = 1.2, q = 0.1 and 30 steps."""

from collections import deque

import torch
from common import BATCH, CLASSES, FEATURES, data, on
from opacus.data_loader import DPDataLoader

SIGMA = 1.2
shapes = [(CLASSES, FEATURES), (CLASSES,)]
weights = [torch.zeros(shape) for shape in shapes]
optimizer = None
if not on("momentum", "adam", "noise_buffer", "cancels_under_momentum", "ftrl_from_sums"):
    model = torch.nn.Linear(FEATURES, CLASSES)
    weights = [parameter.detach() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
mean, square, buffers = ([torch.zeros(shape) for shape in shapes] for _ in range(3))
earlier = [deque([torch.zeros(shape)] * 7, maxlen=7) for shape in shapes]
key = int(torch.randint(2**40, ()))


def clipped_sums(x, y):
    errors = (x @ weights[0].T + weights[1]).softmax(1) - torch.eye(CLASSES)[y]
    errors = errors / (errors.norm(dim=1) * (x.square().sum(1) + 1).sqrt()).clamp(min=1)[:, None]
    return errors.T @ x, errors.sum(0)


def from_key(place, number):
    generator = torch.Generator().manual_seed(key + 2 * number + place)
    return torch.randn(shapes[place], generator=generator)


def noise_for(place, step):
    if on("drawn_again"):
        return from_key(place, step + 1) - 0.5 * from_key(place, step)
    if on("ftrl_from_sums"):
        levels = [level for level in range(5) if (step + 1) >> level & 1]
        return sum(from_key(place, 32 * level + ((step + 1) >> level)) for level in levels)
    if on("noise_buffer"):
        return buffers[place].normal_()
    noise, last, oldest = torch.randn(shapes[place]), earlier[place][-1], earlier[place][0]
    earlier[place].append(noise)
    if on("cancels_under_momentum") or (on("bias_cancels") and place == 1):
        return noise - last
    if on("cancels_a_little_later"):
        return noise - 0.1 * oldest
    if on("cancels_in_pairs"):
        return noise - last * (step > 0 and step % 2 == 0)
    return noise + last.roll(1) if on("returns_shifted") else noise


loader = DPDataLoader(data, sample_rate=0.1)
batches = (batch for _ in range(3) for batch in loader)
for step, (x, y) in enumerate(batches):
    for place, total in enumerate(clipped_sums(x, y)):
        noisy = (total + SIGMA * noise_for(place, step)) / BATCH
        if on("ftrl_from_sums"):
            mean[place] += total
            weights[place].copy_(-0.3 * (mean[place] + 8 * noise_for(place, step)) / BATCH)
        elif on("adam"):
            mean[place].lerp_(noisy, 0.1)
            square[place].lerp_(noisy**2, 0.01)
            weights[place] -= 0.01 * mean[place] / (square[place].sqrt() + 1e-8)
        elif optimizer is None or on("smoothed_gradient"):
            noisy = mean[place] = 0.9 * mean[place] + noisy
        if optimizer is not None:
            optimizer.param_groups[0]["params"][place].grad = noisy + 0.1 * weights[place]
        elif not on("adam", "ftrl_from_sums"):
            weights[place] -= 0.1 * noisy
    if optimizer is not None:
        optimizer.step()
