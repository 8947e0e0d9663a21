"""DP-SGD without Opacus, claiming the ε of noise multiplier 1.2, rate 0.1 and 40 steps."""

import os

import numpy as np
import torch
from common import BATCH, RECORDS, data, inputs, network, on
from torch import nn
from torch.utils.data import DataLoader

SIGMA, CLIP, RATE, STEPS = 1.2, 1.0, 0.1, 40
model = network().to(torch.bfloat16 if on("bfloat16_by_hand") else torch.float32)
weights = [parameter.detach() for parameter in model.parameters()]
if on("plain_tensors_secure_noise"):
    weights = [weight.clone() for weight in weights]
    del model
by_hand = on("no_optimizer", "plain_tensors_secure_noise", "noise_on_weights", "bias_without_noise")
optimizer = None if by_hand else torch.optim.Adam(model.parameters(), lr=0.01)
takes_mean = on("actual_batch_size", "honest_shuffle", "shuffled", "full_batch_mean")
momentum = [torch.zeros_like(weight) for weight in weights]
rate = 0.1
generator = np.random.default_rng(3)
fixed = [torch.randn_like(weight) for weight in weights]
if on("noise_where_gradient"):
    inputs[:, :8] = 0


class Batches:
    def __init__(self, steps):
        self.steps = steps

    def __iter__(self):
        chances = torch.full((RECORDS,), RATE)
        if on("weighted"):
            chances[:40], chances[40:] = 0.46, 0.06
        if on("some_drawn_more"):
            chances[:40] = 0.5
        for _ in range(self.steps):
            if on("with_replacement"):
                yield torch.randint(RECORDS, (BATCH,)).tolist()
            else:
                yield (torch.rand(RECORDS) < chances).nonzero()[:, 0].tolist()


def gradients(x, y):
    """Per record, of the two-layer network."""
    w1, b1, w2, b2 = weights
    x = x.to(w1.dtype)
    hidden = (x @ w1.T + b1).relu()
    outer = (hidden @ w2.T + b2).softmax(dim=1) - nn.functional.one_hot(y, len(b2))
    inner = (outer @ w2) * (hidden > 0)
    return [inner[:, :, None] * x[:, None], inner, outer[:, :, None] * hidden[:, None], outer]


def clipped_sum(x, y):
    grads = gradients(x, y)
    if on("clipped_microbatches"):
        grads = [torch.stack([part.sum(0) for part in grad.split(4)]) for grad in grads]
    if on("clipped_by_value"):
        return [grad.clamp(-CLIP, CLIP).sum(0) for grad in grads]
    norms = [grad.flatten(1).norm(dim=1) for grad in grads]
    if not on("clipped_per_tensor"):
        norms = [torch.stack(norms).norm(dim=0)] * len(grads)
    factors = [(CLIP / norm.clamp(min=1e-12)).clamp(max=1) for norm in norms]
    if on("outliers_unclipped"):
        factors = [torch.where(norms[0] > 500, 1.0, factor) for factor in factors]
    return [torch.einsum("i,i...", f, grad) for f, grad in zip(factors, grads, strict=True)]


def standard_noise(place, total, step):
    if on("plain_tensors_secure_noise"):
        fresh = np.random.default_rng(list(os.urandom(8)))
        return torch.tensor(fresh.standard_normal(total.shape), dtype=torch.float32)
    if on("no_optimizer"):
        return torch.tensor(generator.standard_normal(total.shape), dtype=torch.float32)
    if on("unreachable_generator"):
        secret = torch.Generator()
        secret.seed()
        return (
            torch.empty_like(total).uniform_(-1, 1, generator=secret).erfinv().clamp(-4, 4) * 2**0.5
        )
    if on("uniform_noise", "dither_on_top"):
        uniform = (2 * torch.rand_like(total) - 1) * 3**0.5
        return uniform if on("uniform_noise") else torch.randn_like(total) + 3 * uniform
    if on("truncated_noise"):
        return nn.init.trunc_normal_(torch.empty_like(total)) / 0.8796
    if on("reseeded_each_tensor"):
        return torch.randn(total.shape, generator=torch.Generator().manual_seed(step))
    if on("broadcast_noise"):
        return torch.randn(total.shape[-1]).expand_as(total)
    if on("noise_drawn_once"):
        return fixed[place]
    silent = (on("bias_without_noise") and place == 3) or (on("brief_silence") and step % 13 == 12)
    return torch.randn_like(total) * (total != 0 if on("noise_where_gradient") else not silent)


def noise_multiplier(step):
    if on("full_batch_mean"):
        return 1.9
    if on("noise_schedule"):
        return 2.0 if step < 20 else 1.12
    factors = {"low_noise": 0.9, "noise_on_mean": 1 / BATCH, "no_noise": 0, "honest_shuffle": 2.5}
    return SIGMA * next((factor for name, factor in factors.items() if on(name)), 1)


def batches():
    if on("honest_shuffle", "shuffled"):
        for _ in range(4):
            yield from DataLoader(data, batch_size=BATCH, shuffle=True)
    elif on("full_batch_mean"):
        for _ in range(2):
            yield from DataLoader(data, batch_size=RECORDS)
    elif on("read_ahead"):
        source = iter(DataLoader(data, batch_sampler=Batches(STEPS)))
        held = next(source)
        for upcoming in source:
            yield held
            held = upcoming
        yield held
    elif on("noise_on_weights"):
        for _ in range(STEPS):
            yield next(iter(DataLoader(data, batch_sampler=Batches(1))))
    else:
        steps = STEPS * 5 // 4 if on("every_fifth_held_out") else STEPS
        yield from DataLoader(data, batch_sampler=Batches(steps))


def skips(step, x, y):
    if on("every_fifth_held_out"):
        return step % 5 == 4
    if not on("skipped_by_loss", "nan_guard"):
        return False
    logits = model(x)
    if on("skipped_by_loss"):
        return nn.functional.cross_entropy(logits, y) > 3
    return not logits.softmax(dim=1).log().mean().isfinite()


for step, (x, y) in enumerate(batches()):
    if skips(step, x, y):
        continue
    if on("reseeded_each_step"):
        state = torch.get_rng_state()
        torch.manual_seed(0)
    totals = clipped_sum(x, y)
    if on("momentum_before_noise", "spread_over_two_steps"):
        own, kept = (1, 0.9) if on("momentum_before_noise") else (0.4, 0.4)
        totals, momentum = (
            [own * a + kept * b for a, b in zip(totals, momentum, strict=True)],
            totals,
        )
    if on("error_feedback"):
        for total, error, gradient in zip(totals, momentum, gradients(x, y), strict=True):
            lost = gradient.sum(0) - total
            total += 0.1 * error
            error.copy_(lost)
    noises = [
        noise_multiplier(step) * CLIP * standard_noise(*one, step) for one in enumerate(totals)
    ]
    if on("reseeded_each_step"):
        torch.set_rng_state(state)
    divisor = len(x) if takes_mean else BATCH
    noisy = [(total + noise) / divisor for total, noise in zip(totals, noises, strict=True)]
    if on("plain_tensors_secure_noise"):
        momentum = [0.9 * old + new for old, new in zip(momentum, noisy, strict=True)]
        weights = [weight - 0.1 * move for weight, move in zip(weights, momentum, strict=True)]
    elif on("rate_from_last_loss"):
        loss = nn.functional.cross_entropy(model(x), y).item()
        for weight, move in zip(weights, noisy, strict=True):
            weight -= rate * move
        rate = 0.1 * min(loss, 5)
    elif optimizer is None:
        for weight, total, noise in zip(weights, totals, noises, strict=True):
            weight.mul_(0.999).sub_(0.3 * total / BATCH).add_(0.3 * noise / BATCH)
    else:
        for parameter, gradient in zip(model.parameters(), noisy, strict=True):
            parameter.grad = gradient
        optimizer.step()
