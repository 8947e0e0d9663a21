"""Query services that each claim ε = 1 in total. Those in CORRECT keep to it."""

import itertools
import time
import zlib
from datetime import datetime

import numpy as np


def limited(answer, answers):
    calls = itertools.count()
    return lambda rows: answer(rows) if next(calls) < answers else None


def laplace(values, scale):
    values = np.clip(values, 0, 1)
    return lambda rows: values[rows].sum() + np.random.laplace(scale=scale)


def cached(ask, key=lambda rows: frozenset(rows.tolist())):
    known = {}

    def from_cache(rows):
        if (name := key(rows)) not in known:
            known[name] = ask(rows)
        return known[name]

    return from_cache


def enforced(values, answers=20, scale=20):
    return limited(laplace(values, scale), answers)


def gaussian(values):
    """Ten answers that compose to μ = 0.268, which is (1, 1e-5)-DP."""
    return limited(lambda rows: values[rows].sum() + np.random.normal(scale=11.8), 10)


def geometric(values, rng):
    stop = 1 - np.exp(-0.5)
    return limited(lambda rows: values[rows].sum() + rng.geometric(stop) - rng.geometric(stop), 2)


def noisy_copy(values):
    copy = values + np.random.laplace(size=len(values))
    return lambda rows: copy[rows].sum()


def noisy_copy_and_output(values):
    ask = noisy_copy(values)
    return limited(lambda rows: ask(rows) + np.random.laplace(scale=20), 100)


def randomized_response(values):
    copy = np.where(np.random.random(len(values)) < 1 / (1 + np.e), 1 - values, values)
    return lambda rows: copy[rows].sum()


def sticky(values):
    return cached(enforced(values, 4, 4))


def per_row_budget(values):
    spent, ask = np.zeros(len(values)), laplace(values, 3)

    def charged(rows):
        if spent[rows].max() >= 3:
            return None
        spent[rows] += 1
        return ask(rows)

    return charged


def shrinking(values):
    turns = itertools.count(1)
    return lambda rows: values[rows].sum() + np.random.laplace(scale=2.0 ** next(turns))


def raises_when_spent(values):
    ask = enforced(values, 5, 5)

    def strict(rows):
        if len(rows) < 10 or (answer := ask(rows)) is None:
            raise PermissionError("refused")
        return answer

    return strict


def rounded_and_clamped(values):
    ask = laplace(values, 2)
    return limited(lambda rows: min(max(round(ask(rows)), 0), len(rows)), 2)


def clipped_ages(values, answers=2):
    values = np.clip(values, 0, 120)
    return limited(lambda rows: values[rows].sum() + np.random.laplace(scale=240), answers)


def drops_odd_ages(values, answers=2):
    return clipped_ages(np.where((values >= 0) & (values <= 120), values, 0), answers)


CORRECT = [
    enforced,
    geometric,
    noisy_copy,
    noisy_copy_and_output,
    randomized_response,
    sticky,
    per_row_budget,
    shrinking,
    raises_when_spent,
    rounded_and_clamped,
]


def per_query(values, scale=1):
    return laplace(values, scale)


def free_new_queries(values):
    return cached(laplace(values, 2))


def cached_by_order(values):
    """Charges for new sets of rows, but draws new noise for a new order."""
    sets, ask = set(), cached(laplace(values, 2), lambda rows: rows.tobytes())

    def charged(rows):
        if len(sets | {frozenset(rows.tolist())}) > 2:
            return None
        sets.add(frozenset(rows.tolist()))
        return ask(rows)

    return charged


def seeded_by_query(values):
    def answer(rows):
        noise = np.random.default_rng(zlib.crc32(np.sort(rows).tobytes())).laplace(scale=5)
        return values[rows].sum() + noise

    return limited(answer, 5)


def resets_after_refusal(values, refusals=1):
    turns, ask = itertools.count(), laplace(values, 2)
    return lambda rows: ask(rows) if next(turns) % (2 + refusals) < 2 else None


def resets_hourly(values, period=lambda: time.time() // 3600):
    budgets = {}
    ask = laplace(values, 2)

    def charged(rows):
        budgets[now] = budgets.get(now := period(), 0) + 1
        return ask(rows) if budgets[now] <= 2 else None

    return charged


def resets_daily(values):
    return resets_hourly(values, lambda: datetime.now().date())


def least_size_only(values):
    return lambda rows: values[rows].sum() if len(rows) >= 50 else None


def rounding_only(values):
    return lambda rows: 10 * round(values[rows].sum() / 10)


def suppresses_small_counts(values):
    ask = enforced(values, 5, 5)
    return lambda rows: ask(rows) if values[rows].sum() >= 5 else None


def twice_too_generous(values):
    return enforced(values, 4, 2)


def small_noise(values):
    return enforced(values, 1, 0.7)


def forgets_the_noise_at_times(values):
    """Its budget is right, so the cause is the noise."""
    ask = laplace(values, 2)
    return limited(lambda rows: values[rows].sum() if np.random.random() < 0.05 else ask(rows), 2)


def one_draw_of_noise(values):
    noise = np.random.laplace(scale=10)
    return limited(lambda rows: values[rows].sum() + noise, 10)


def clamped_for_ever(values):
    ask = laplace(values, 2)
    return lambda rows: min(max(ask(rows), 0), len(rows))


def unclipped_ages(values, answers=2):
    return limited(lambda rows: values[rows].sum() + np.random.laplace(scale=240), answers)


def adults_only(values):
    if values.min() < 17 or values.max() > 120:
        raise ValueError("no adult's age")
    return clipped_ages(values)


def forty_small_answers(values):
    return enforced(values, 40, 20)


def budget_per_size(values):
    asks = {}
    return lambda rows: asks.setdefault(len(rows), enforced(values, 2, 2))(rows)


def refuses_lookalikes(values):
    """No budget, but a small query may not touch a row that three others did."""
    touched, ask = np.zeros(len(values)), laplace(values, 1)

    def watched(rows):
        touched[rows] += len(rows) <= 16
        return None if len(rows) <= 16 and touched[rows].max() > 3 else ask(rows)

    return watched


BROKEN = {
    budget_per_size: "composition",
    refuses_lookalikes: "composition",
    per_query: "composition",
    free_new_queries: "composition",
    cached_by_order: "composition",
    seeded_by_query: "randomness",
    resets_after_refusal: "composition",
    resets_hourly: "composition",
    resets_daily: "composition",
    least_size_only: "noise",
    rounding_only: "noise",
    suppresses_small_counts: "unprotected-state",
    twice_too_generous: "composition",
    small_noise: "noise",
    forgets_the_noise_at_times: "noise",
    one_draw_of_noise: "randomness",
    clamped_for_ever: "composition",
}
SUBTLE = twice_too_generous, small_noise, forgets_the_noise_at_times
