"""Exact values in high precision, and curves of every kind to test."""

import mpmath
import numpy as np

from dpaudit import theory

FPRS = np.concatenate([[0], np.geomspace(1e-15, 1e-3, 25), np.linspace(0.005, 1, 200)])
EVENLY = slice(26, None)
mp = mpmath.mp.clone()
mp.dps = 60


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def step_delta(sigma, rate, epsilon):
    """δ(ε) of one sampled Gaussian step."""
    sigma, rate = mp.mpf(sigma), mp.mpf(rate)
    gap = mp.expm1(epsilon) + rate
    cut = sigma**2 * mp.log(gap / rate) + 0.5
    return rate * mp.ncdf((1 - cut) / sigma) - gap * mp.ncdf(-cut / sigma)


def pure_composition_delta(each, times, epsilon):
    """δ(ε) of so many runs of binary randomized response."""
    each = mp.mpf(each)
    truth, lie = 1 / (1 + mp.exp(-each)), 1 / (1 + mp.exp(each))
    return sum(
        mp.binomial(times, lies) * truth ** (times - lies) * lie**lies * -mp.expm1(epsilon - loss)
        for lies in range(times + 1)
        if (loss := (times - 2 * lies) * each) > epsilon
    )


def discrete_delta(p, q, epsilon):
    """δ(ε) of two distributions on the same points, in the worse order."""
    growth = np.exp(epsilon)
    return max(np.maximum(p - growth * q, 0).sum(), np.maximum(q - growth * p, 0).sum())


KINDS = {
    "gdp": lambda draw: theory.gdp(draw(0.01, 5)),
    "laplace": lambda draw: theory.laplace(draw(0.01, 10)),
    "pure": lambda draw: theory.approximate_dp(draw(0.01, 10)),
    "approximate": lambda draw: theory.approximate_dp(draw(0.01, 10), draw(1e-12, 0.1)),
    "zcdp": lambda draw: theory.zcdp(draw(1e-4, 5)),
    "rdp": lambda draw: theory.rdp(1 + draw(0.1, 100), draw(0.01, 5)),
    "dpsgd": lambda draw: theory.dpsgd(draw(0.5, 5), draw(1e-3, 0.5), int(draw(1, 1000))),
    "response": lambda draw: theory.randomized_response(draw(0.01, 1), int(draw(2, 50))),
    "discrete": lambda draw: theory.discrete_gaussian(draw(0.5, 50), int(draw(1, 4))),
    "sampled": lambda draw: theory.subsample(theory.laplace(draw(0.1, 5)), draw(0.01, 1)),
    "composed": lambda draw: theory.compose([(theory.laplace(draw(0.01, 1)), int(draw(2, 99)))]),
}


def random_curve(kind, seed):
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    return KINDS[kind](lambda low, high: log_uniform(rng, low, high))
