"""Audits a DP-SGD step written in NumPy. A JAX or TensorFlow step is audited the same way."""

import numpy as np
from sklearn.datasets import load_digits

import dpaudit

NOISE_MULTIPLIER, CLIP_NORM, SAMPLE_RATE, STEPS = 1.2, 1.0, 0.04, 300
digits = load_digits()
records = digits.data / 16, np.eye(10)[digits.target]


def step(weights, batch, rng):
    x, y = batch
    logits = x @ weights
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    errors = chances / chances.sum(axis=1, keepdims=True) - y
    norms = np.linalg.norm(x, axis=1) * np.linalg.norm(errors, axis=1)
    total = x.T @ (errors / np.maximum(1, norms / CLIP_NORM)[:, None])
    noise = rng.normal(0, NOISE_MULTIPLIER * CLIP_NORM, weights.shape)
    return weights - 0.5 * (total + noise) / (SAMPLE_RATE * len(records[0]))


claim = dpaudit.Claim(dpsgd=(NOISE_MULTIPLIER, SAMPLE_RATE, STEPS), delta=1e-5)
print(dpaudit.audit_step(step, np.zeros((64, 10)), records, claim))
