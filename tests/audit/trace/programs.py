"""Releases with a correct twin at `share=1`. A smaller share takes that part of the noise away."""

import math
import os
import random
import secrets
import zlib
from collections import Counter

import numpy as np
import pandas as pd
from numpy.random import laplace
from scipy import optimize, stats

LEVELS = np.arange(20, 80, 2)
BINS = [-np.inf, 30, 45, 60, np.inf]
_kept = np.random.default_rng()
_old = np.random.RandomState()
_store = []
_system = secrets.SystemRandom()


def sigma(epsilon, delta):
    """The least Gaussian noise for sensitivity 1, from Balle and Wang's formula."""

    def excess(mu):
        tail = math.exp(epsilon + stats.norm.logcdf(-epsilon / mu - mu / 2))
        return stats.norm.cdf(-epsilon / mu + mu / 2) - tail - delta

    return 1 / optimize.brentq(excess, 1e-4, 50, xtol=1e-12)


def total(ages):
    return np.clip(ages, 0, 100).sum()


def counts(ages):
    return (ages[:, None] >= LEVELS).sum(axis=0)


def histogram(ages):
    return np.bincount(np.digitize(ages, BINS[1:-1]), minlength=4)


# Each spends exactly `epsilon`.


def laplace_sum(ages, rng, epsilon):
    return total(ages) + rng.laplace(0, 100 / epsilon)


def thirty_counts(ages, rng, epsilon):
    return counts(ages) + rng.laplace(0, 30 / epsilon, 30)


def rounded_and_clamped(ages, rng, epsilon):
    return [max(round(n + float(rng.laplace(0, 30 / epsilon)), 2), 0) for n in counts(ages)]


def whole_counts(ages, rng, epsilon):
    return np.maximum(histogram(ages) + rng.laplace(0, 1 / epsilon, 4), 0).astype(int)


def geometric_counts(ages, rng, epsilon):
    success = -math.expm1(-epsilon)
    return histogram(ages) + rng.geometric(success, 4) - rng.geometric(success, 4)


def inverted_uniform(ages, epsilon):
    uniform = _system.random() - 0.5
    return len(ages) - math.copysign(1 / epsilon, uniform) * math.log(1 - 2 * abs(uniform))


def two_exponentials(ages, epsilon):
    return len(ages) + random.expovariate(epsilon) - random.expovariate(epsilon)


def signed_exponential(ages, rng, epsilon):
    return len(ages) + rng.choice([-1, 1]) * rng.exponential(1 / epsilon)


def prefix_sums(ages, rng, epsilon):
    return np.cumsum(histogram(ages) + rng.laplace(0, 1 / epsilon, 4))


def randomized_response(ages, rng, epsilon):
    return (ages > 50) ^ (rng.random(len(ages)) < 1 / (1 + math.exp(epsilon)))


def two_coins(ages, epsilon):
    truthful = math.tanh(epsilon / 2)
    return [bool(age > 50) if random.random() < truthful else random.random() < 0.5 for age in ages]


def exponential_mechanism(ages, rng, epsilon):
    """With one option far ahead, a record for the other spends all of ε."""
    scores = epsilon * np.array([min((ages < 50).sum(), 1), 1 + 8 / epsilon])
    weights = np.exp(scores - scores.max())
    return rng.choice(["young", "old"], p=weights / weights.sum())


def subsampled_count(ages, rng, epsilon):
    inner = math.log1p(math.expm1(epsilon) / 0.1)
    return (rng.random(len(ages)) < 0.1).sum() + rng.laplace(0, 1 / inner)


# Each takes the σ for sensitivity 1.


def gaussian_sum(ages, rng, noise):
    return total(ages) + rng.normal(0, 100 * noise)


def gaussian_counts(ages, rng, noise):
    return np.round(counts(ages) + noise * math.sqrt(30) * rng.standard_normal(30), 2)


def gaussian_shares(ages, rng, noise):
    parts = [len(part) + rng.normal(0, noise / math.sqrt(5)) for part in np.array_split(ages, 5)]
    return sum(parts)


def discrete_gaussian(ages, rng, noise):
    support = np.arange(-150, 151)
    weights = np.exp(-((support / noise) ** 2) / 2)
    return len(ages) + rng.choice(support, p=weights / weights.sum())


def keys_over_threshold(jobs, rng, delta):
    noisy = {job: n + rng.laplace() for job, n in sorted(Counter(jobs.tolist()).items())}
    return {job: round(n, 1) for job, n in noisy.items() if n > 1 + math.log(1 / (2 * delta))}


# Each looks like a plain mechanism within its claim at most draws.


def tells_its_error(ages, rng):
    noisy = len(ages) + rng.laplace()
    return noisy, abs(noisy - len(ages)) < 2


def kept_near_the_truth(ages, rng):
    return np.clip(len(ages) + rng.laplace(), len(ages) - 3, len(ages) + 3)


def clipped_gaussian(ages, rng):
    return len(ages) + sigma(1, 1e-6) * np.clip(rng.normal(), -2, 2)


def classical_gaussian(ages, rng):
    """The textbook formula holds only up to ε = 1. At 10 it gives 10.25."""
    return len(ages) + rng.normal(0, math.sqrt(2 * math.log(1.25 / 1e-6)) / 10)


def rarely_exact(ages, rng):
    return len(ages) + (rng.laplace() if rng.random() > 1e-4 else 0)


def rarely_thin(ages, rng):
    """The ratio peaks in the middle, at ε = 1.22."""
    return len(ages) + rng.laplace(0, 0.01 if rng.random() < 0.0025 else 1)


def exact_beside_gaussian(ages, rng):
    return len(ages) + rng.normal(0, 5), int((ages > 60).sum())


def behind_a_noisy_max(ages, rng):
    """The young pay ε = 0.5 for a choice among ten, and the old 1.1 for a count."""
    choice = np.argmax((ages < 20).sum() + rng.laplace(0, 2, 10))
    return int(choice), (ages > 50).sum() + rng.laplace(0, 1 / 1.1)


# Each takes a path that only a long table leads to, and spends ε = 1 / share there.


def second_count(ages, rng, share=1.0, beyond=1000):
    first = len(ages) + rng.laplace(0, 2)
    return first, len(ages) + rng.laplace(0, 1 / (1 / share - 0.5)) if first > beyond else 0.0


def second_count_far_out(ages, rng, share=1.0):
    return second_count(ages, rng, share, 100_000)


def second_count_unseen(ages, rng, share=1.0):
    """The cast hides the addition."""
    first = len(ages) + float(rng.laplace(0, 2))
    return first, len(ages) + float(rng.laplace(0, 1 / (1 / share - 0.5))) if first > 3000 else 0.0


def second_count_in_halves(ages, rng, share=1.0):
    first = len(ages) + rng.exponential(2) - rng.exponential(2)
    return first, len(ages) + rng.laplace(0, 1 / (1 / share - 0.5)) if first > 3000 else 0.0


def finer_for_a_large_total(ages, rng, share=1.0):
    noisy = total(ages) + rng.laplace(0, 200)
    return noisy, len(ages) + rng.laplace(0, 1 / (1 / share - 0.5) if noisy > 1e6 else 4)


# One count at ε = 1 / share, from each source of noise.

SOURCES = {
    "a global generator": lambda scale: _kept.laplace(0, scale),
    "a new generator": lambda scale: np.random.default_rng().laplace(0, scale),
    "a child generator": lambda scale: np.random.RandomState(_kept.integers(2**31)).laplace(
        0, scale
    ),
    "RandomState": lambda scale: _old.laplace(0, scale, size=1)[0],
    "np.random": lambda scale: np.random.laplace(scale=scale),
    "an imported name": lambda scale: laplace(0, scale),
    "SciPy": lambda scale: stats.laplace.rvs(scale=scale),
    "a frozen distribution": lambda scale: stats.laplace(0, scale).rvs(),
    "SciPy's discrete Laplace": lambda scale: stats.dlaplace.rvs(1 / scale),
    "secrets": lambda scale: stats.laplace.ppf((secrets.randbits(53) + 0.5) / 2**53, scale=scale),
}


# A naive sum of moves overstates each of these.


def sparse_vector(ages, rng, share=1.0):
    threshold = 20 + rng.laplace(0, 2 * share)
    for number, count in enumerate(counts(ages)[::-3]):
        if count + rng.laplace(0, 4 * share) > threshold:
            return number
    return None


def noisy_max(ages, rng, share=1.0):
    young_or_old = np.repeat([(ages < 50).sum(), (ages >= 50).sum()], 4)
    return int(np.argmax(young_or_old + rng.laplace(0, share, 8)))


def top_three(ages, rng, share=1.0):
    return np.argsort(np.repeat([len(ages), 1], 5) + rng.gumbel(0, 3 * share, 10))[-3:].tolist()


def disjoint_groups(ages, rng, share=1.0):
    groups = np.digitize(ages, BINS[1:-1])
    return [total(ages[groups == group]) + rng.laplace(0, 100 * share) for group in range(4)]


def subsampled_sum(ages, rng, share=1.0):
    sample = ages[rng.binomial(1, 0.05, len(ages)) == 1]
    return total(sample) + rng.laplace(0, 100 * share / math.log1p(math.expm1(1) / 0.05))


def sample_of_fixed_size(ages, rng, share=1.0):
    """A quarter of a table that is padded to 400 rows."""
    sample = rng.permutation(np.append(ages[:400], np.zeros(400))[:400])[:100]
    return total(sample) + rng.laplace(0, 100 * share / math.log1p(math.expm1(1) * 4))


def laplace_in_shares(ages, rng, share=1.0):
    gammas = rng.gamma(1 / 5, share, (2, 5))
    return sum(
        len(p) + up - down for p, up, down in zip(np.array_split(ages, 5), *gammas, strict=True)
    )


def shares_then_a_ratio(ages, rng, share=1.0):
    """Gaussian DP with μ = 1."""
    parts = np.array([len(part) for part in np.array_split(ages, 6)])
    count = (parts + rng.normal(0, share / math.sqrt(6), 6)).sum()
    return math.exp(count / 300), 1 / (abs(count) + 1000)


def thin_then_thick(ages, rng, share=1.0):
    inner = len(ages) + rng.laplace(0, 0.05)
    return inner + rng.laplace(0, share)


def never_released(ages, rng, share=1.0):
    _for_the_log = total(ages) + rng.laplace(0, 1)
    noisy = np.array([len(ages), total(ages)]) + rng.laplace(0, share, 2)
    return math.tanh(noisy[0] / 400)


def private_bound(ages, rng, share=1.0):
    bound = 100 if (ages > 50).sum() + rng.laplace(0, 2) > 10 else 50
    return bound, np.clip(ages, 0, bound).sum() + rng.laplace(0, 2 * bound * share)


def smooth_sensitivity(ages, rng, share=1.0):
    """The median of Nissim, Raskhodnikova and Smith, for δ = 1e-3."""
    padded = np.concatenate([np.zeros(300), np.sort(np.clip(ages, 0, 100)), np.full(300, 100.0)])
    middle, decay = len(padded) // 2, 1 / (2 * math.log(2 / 1e-3))
    below, above = padded[middle - 150 : middle + 1][::-1], padded[middle : middle + 151]
    steps = np.maximum(np.add.outer(np.arange(151), np.arange(151)) - 1, 0)
    smooth = max(
        ((above[:, None] - below) * np.exp(-decay * steps)).max(), 100 * math.exp(-150 * decay)
    )
    return padded[middle] + rng.laplace(0, 2 * smooth * share)


def propose_test_release(ages, rng, share=1.0):
    """Releases the mode without noise if it is far from changing, for δ = 1e-3."""
    votes = histogram(ages)
    first, second = np.sort(votes)[:-3:-1]
    stable = max(first - second - 1, 0) + rng.laplace() > share * math.log(1 / 2e-3)
    return int(votes.argmax()) if stable else None


def local_reports(ages, rng, share=1.0):
    return np.mean(np.clip(ages, 0, 100) + rng.laplace(0, 100 * share, len(ages)))


def nearly_always_zero(ages, rng, share=1.0):
    """For ε = 8."""
    return len(ages) + np.subtract(*rng.geometric(-math.expm1(-8 / share), 2))


def nearly_always_zero_unseen(ages, rng, share=1.0):
    """For ε = 8. Half is spent on noise that no trace can own."""
    up, down = (
        int(-math.log((int.from_bytes(os.urandom(6)) + 1) / 2**48) * share / 7) for _ in "ud"
    )
    return len(ages) + up - down, total(ages) + rng.laplace(0, 100 * share)


def made_consistent(ages, rng, share=1.0):
    parts = histogram(ages) + rng.laplace(0, 2 * share, 4)
    whole = len(ages) + rng.laplace(0, 2 * share)
    return np.round(np.maximum(parts + (whole - parts.sum()) / 5, 0))


def mean_and_count(ages, rng, share=1.0):
    count = len(ages) + rng.laplace(0, 2 * share)
    return count, (total(ages) + rng.laplace(0, 200 * share)) / max(count, 1)


def repeats_its_noise(ages, share=1.0):
    """One noisy count, told twice."""
    seed = secrets.randbits(60)
    return [len(ages) + np.random.default_rng(seed).laplace(0, share) for _ in range(2)]


def rare_cover(ages, rng, share=1.0):
    """Randomized response for ε = 4, whose lie is the middle one of three outcomes."""
    lie = share / (1 + math.exp(4))
    return bool(len(ages) % 2) ^ (rng.choice(3, p=[(1 - lie) / 2, lie, (1 - lie) / 2]) == 1)


def on_a_circle(ages, rng, share=1.0):
    """No record is clipped, but none can move the output further than half way round."""
    return (ages.sum() + rng.laplace(0, 180 * share)) % 360


def drops_a_zero(ages, rng, share=1.0):
    """For ε = 0.5. The addition is unseen, and the key is gone in one narrow band."""
    noisy = round(len(ages) + float(rng.laplace(0, 2 * share)))
    return {"count": noisy} if noisy else {}


def drops_one_fold(ages, rng, share=1.0):
    """A subsample of 90%, by a uniform that matters only in the middle of its range."""
    kept = ((10 * rng.random(len(ages))).astype(int) != 3).sum()
    return kept + rng.laplace(0, share / math.log1p(math.expm1(1) / 0.9))


def salted_sample(ages, rng, share=1.0):
    salt = secrets.randbits(64)
    kept = sum(zlib.crc32(f"{salt} {row}".encode()) % 100 < 70 for row in range(len(ages)))
    return kept + rng.laplace(0, share / math.log1p(math.expm1(1) / 0.71))


def gaussian_coins(ages, rng, share=1.0):
    sample = ages[rng.normal(size=len(ages)) > 0]
    return math.tanh(
        (total(sample) + rng.laplace(0, 100 * share / math.log1p(2 * math.expm1(1)))) / 3e4
    )


def noise_from_a_store(ages, rng, share=1.0):
    if not _store:
        _store.extend(rng.laplace(size=300))
    return len(ages) + 2 * share * _store.pop(), total(ages) + rng.laplace(0, 200 * share)


def shuffled_reports(ages, rng, share=1.0):
    return np.sort(np.clip(ages, 0, 100) + rng.laplace(0, 100 * share, len(ages)))


def choice_never_released(ages, rng, share=1.0):
    weights = np.exp([0, 5 * min(len(ages), 1)])
    _for_the_log = rng.choice(2, p=weights / weights.sum())
    return math.tanh((len(ages) + rng.laplace(0, share)) / 300)


def rows_from_two_counts(ages, rng, share=1.0):
    noisy = np.array([(ages > 40).sum(), (ages <= 40).sum()]) + rng.laplace(0, share, 2)
    weights = np.maximum(noisy, 1e-9)
    return rng.choice(["old", "young"], 400, p=weights / weights.sum()).tolist()


def means_by_group(ages, rng, share=1.0):
    """A record that no other is like lands in an empty group, whose count is clamped."""
    rows = []
    for group in (ages[ages < 0], ages[(ages >= 0) & (ages < 100)], ages[ages >= 100]):
        count = max(len(group) + rng.laplace(0, 2 * share), 4)
        rows.append((round(count), (total(group) + rng.laplace(0, 200 * share)) / count))
    return rows


def touched_by_the_size(ages, rng, share=1.0):
    """The size comes in after the noise, which hides it, so that no replay holds."""
    noisy = histogram(ages) + rng.laplace(0, 1.1 * share, 4) + len(ages) / 1000
    return np.arcsinh(noisy / 20)


def cells_and_their_total(ages, share=1.0):
    noisy = np.maximum(histogram(ages) + stats.dlaplace.rvs(1 / share, size=4), 0)
    return noisy, noisy.sum()


def whole_hierarchy(ages, rng, share=1.0):
    """For ε = 6. Two levels of counts, made to add up."""

    def noise(size):
        success = -math.expm1(-3 / share)
        return rng.geometric(success, size) - rng.geometric(success, size)

    whole, parts = len(ages) + noise(None), histogram(ages) + noise(4)
    return whole, np.round(np.maximum(parts + (whole - parts.sum()) / 4, 0), 1)


def percentages(ages, rng, share=1.0):
    noisy = histogram(ages) + rng.exponential(share, 4) - rng.exponential(share, 4)
    return np.maximum(noisy, 0) / max(np.maximum(noisy, 0).sum(), 1)


def tells_half_its_noise(ages, rng):
    up, down = (rng.geometric(-math.expm1(-1)) for _ in "ud")
    return len(ages) + up - down, down


def capped_after_a_shuffle(visits, rng, by):
    """For ε = 4 if `by` is the person alone."""
    kept = visits.sample(frac=1).groupby(list(by)).head(3)
    return [(kept.shop == shop).sum() + rng.laplace(0, 3 / 4) for shop in "abc"]


def sampled_rows(ages, rng, share=1.0):
    """Synthetic rows from two noisy marginals, for Gaussian DP with μ = 1."""
    columns = {}
    for name, marginal in (
        ("bin", histogram(ages)),
        ("odd", np.bincount(ages % 2 >= 1, minlength=2)),
    ):
        weights = (
            np.maximum(
                marginal + np.array([rng.normal(0, math.sqrt(2) * share) for _ in marginal]), 0
            )
            + 1
        )
        columns[name] = rng.choice(len(weights), 2000, p=weights / weights.sum())
    return pd.DataFrame(columns)
