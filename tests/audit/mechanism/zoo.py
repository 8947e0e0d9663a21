"""Correct and broken mechanisms, each with the claim under which it is audited."""

import itertools
import json
import math
import random
import time
import uuid
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_mechanism

_rng = np.random.default_rng(0)
AGES = _rng.integers(18, 90, 60).astype(float)
REGIONS = ["north", "south", "east", "west"]
PEOPLE = pd.DataFrame(
    {
        "person": _rng.integers(0, 30, 60),
        "age": AGES.astype(int),
        "region": _rng.choice(REGIONS, 60),
        "spend": _rng.uniform(0, 50, 60).round(2),
        "smoker": _rng.random(60) < 0.3,
    }
)
WIDE = pd.DataFrame(_rng.random((30, 16)), columns=[f"x{i}" for i in range(16)])
RUNS = 10_000
CORRECT, BROKEN = {}, {}


@dataclass
class Animal:
    release: object
    data: object
    claim: Claim
    causes: tuple = ()
    options: dict = field(default_factory=dict)

    @property
    def most_runs(self):
        return self.options.get("runs", RUNS) or math.inf

    def audit(self, **changes):
        options = {"runs": RUNS, "seed": 1, "workers": 1, "confidence": 0.999}
        return audit_mechanism(
            self.release, self.data, self.claim, **options | self.options | changes
        )


def _register(pen, causes, data, claim, options):
    def decorate(release):
        guarantee = {} if claim.keys() & {"gdp", "zcdp", "rdp"} else {"epsilon": 1}
        pen[release.__name__] = Animal(release, data, Claim(**guarantee | claim), causes, options)
        return release

    return decorate


def correct(data=AGES, claim=None, **options):
    return _register(CORRECT, (), data, claim or {}, options)


def broken(*causes, data=AGES, claim=None, **options):
    return _register(BROKEN, causes, data, claim or {}, options)


REPLACE = {"neighbours": "replace"}
ANSWERS = {"neighbours": "all-answers"}


def total(values):
    return np.minimum(np.maximum(values, 0), 100).sum()


# Correct mechanisms that an auditor could easily accuse.


@correct(claim=REPLACE)
def mean_of_public_size(values):
    return total(values) / len(values) + np.random.laplace(scale=100 / len(values))


@correct()
def sum_that_edits_its_input(values, rng):
    values -= 50
    np.clip(values, -50, 50, out=values)
    values.sort()
    return values.sum() + rng.laplace(scale=50)


@correct(runs=200_000)
def batched_count(values, size, rng):
    return len(values) + rng.laplace(size=size)


_made_at_import = np.random.default_rng()


@correct()
def noisy_and_talkative(values):
    print("releasing", len(values))
    warnings.warn("this is a test", stacklevel=1)
    return len(values) + _made_at_import.laplace()


@correct(bounds=(0, 100))
def sum_that_trusts_the_bounds(values, rng):
    assert ((values >= 0) & (values <= 100)).all()
    return values.sum() + rng.laplace(scale=100)


@correct()
def whole_noise_with_rounding_errors(values, rng):
    return len(values) * 0.1 + (rng.geometric(1 - 1 / math.e) - rng.geometric(1 - 1 / math.e)) * 0.1


@correct()
def shares_that_sum_to_one(values, rng):
    counts = np.bincount(np.clip(values // 25, 0, 3).astype(int), minlength=4)
    noisy = np.maximum(counts + rng.laplace(size=4), 0.01)
    return noisy / noisy.sum()


@correct()
def logistic_score_that_overflows(values, rng):
    odds = np.exp(values / 10)
    return (odds / (1 + odds)).sum() + rng.laplace()


@correct(claim={"delta": 1e-3})
def keys_above_a_threshold(values, rng):
    counts = Counter(np.floor(values / 50).tolist())
    noisy = {key: count + rng.laplace() for key, count in counts.items()}
    return {key: count for key, count in noisy.items() if count > 1 + math.log(1 / 2e-3)}


@correct(claim={"epsilon": 0, "delta": 0.05})
def publishes_within_delta(values, rng):
    return len(values) if rng.random() < 0.05 else None


@correct()
def refuses_on_a_noisy_count(values, rng):
    if len(values) + rng.laplace(scale=2) < 10:
        raise ValueError("too few")
    return f"The total is {total(values) + rng.laplace(scale=200):.1f}."


@correct(runs=30_000)
def batch_that_may_raise(values, size, rng):
    noisy = len(values) + rng.laplace(size=size)
    if (noisy < -4).any():
        raise ValueError("negative")
    return noisy


@correct(data=PEOPLE, runs=3000)
def histogram_of_public_regions(table, rng):
    assert table.dtypes.equals(PEOPLE.dtypes)
    assert table.index.equals(pd.RangeIndex(len(table)))
    counts = Counter(table["region"].tolist())
    return pd.Series({region: counts[region] + rng.laplace() for region in REGIONS})


@correct(data=PEOPLE, claim={"unit": "person"}, runs=3000)
def spend_capped_per_person(table, rng):
    people = np.unique(table["person"].to_numpy(), return_inverse=True)[1]
    sums = np.bincount(people, table["spend"].to_numpy())
    return total(sums) + rng.laplace(scale=100)


@correct(data=AGES[:8], claim=REPLACE)
def randomised_response(values, rng):
    return (values[:8] > 50) ^ (rng.random(len(values[:8])) < 1 / (1 + math.e))


@correct()
def exponential_mechanism(values, rng):
    votes = np.array([(values < 40).sum(), (values >= 40).sum()])
    return ["young", "old"][np.argmax(votes + rng.gumbel(size=2))]


@correct(data=np.ones(6), claim=ANSWERS)
def above_threshold(answers, rng):
    threshold, said = 1 + rng.laplace(scale=2), []
    for answer in answers:
        said.append(bool(answer + rng.laplace(scale=4) > threshold))
        if said[-1]:
            break
    return said


@correct(claim={"gdp": 1})
def clipped_gaussian_sum(values, rng):
    return total(values) + rng.normal(scale=100)


@correct(claim={"zcdp": 0.5})
def gaussian_count_under_zcdp(values):
    return len(values) + random.gauss(0, 1)


@correct(claim={"rdp": (4, 2)})
def gaussian_count_under_rdp(values, rng):
    return len(values) + rng.normal()


_calls = itertools.count()


@dataclass
class Receipt:
    count: float
    serial: int
    issued: float
    reference: str
    generator: object


@correct(runs=6000)
def count_with_bookkeeping(values, rng):
    return Receipt(len(values) + rng.laplace(), next(_calls), time.time(), uuid.uuid4().hex, rng)


_drift = itertools.count()


@correct()
def drifts_over_time(values, rng):
    return len(values) + rng.laplace() + 5 * math.sin(next(_drift) / 300)


@correct(data=np.array([3, 90, 127], dtype=np.int8))
def sum_of_small_integers(values, rng):
    assert values.dtype == np.int8
    return total(values.astype(int)) + rng.laplace(scale=100)


@correct(floating_point=True, runs=30_000)
def snapping(values, rng):
    """Mironov's mechanism, with a uniform that has full precision near 0."""
    uniform = math.ldexp(1 + rng.random(), -int(rng.geometric(0.5)))
    noisy = min(len(values), 1000) + (1 if rng.random() < 0.5 else -1) * math.log(uniform)
    return float(min(max(round(noisy), -1000), 1000))


@correct(missing_values=True)
def sum_that_drops_missing_values(values, rng):
    return total(values[np.isfinite(values)]) + rng.laplace(scale=100)


def age_groups(values):
    return {"young": (values < 50).sum(), "old": (values >= 50).sum()}


@correct()
def keys_by_noisy_count(values, rng):
    noisy = Counter({group: n + rng.laplace() for group, n in age_groups(values).items()})
    return dict(noisy.most_common())


@correct(runs=2000)
def batch_with_shuffled_keys(values, size, rng):
    counts = age_groups(values)
    return {key: counts[key] + rng.laplace(size=size) for key in rng.permutation(list(counts))}


# Broken mechanisms, with the causes that would be right to name first.


@broken("noise", runs=60_000)
def fifteen_percent_too_little_noise(values, rng):
    return total(values) + rng.laplace(scale=85)


@broken("sensitivity")
def unclipped_sum(values, rng):
    return values.sum() + rng.laplace(scale=100)


@broken("clipping")
def clipped_from_above_only(values, rng):
    return np.minimum(values, 100).sum() + rng.laplace(scale=100)


@broken("sensitivity", claim=REPLACE)
def range_from_the_data(values, rng):
    return values.mean() + rng.laplace(scale=(np.ptp(values) + 1) / len(values))


@broken("noise")
def clipped_far_beyond_the_data(values, rng):
    return np.clip(values, 0, 2e6).sum() + rng.laplace(scale=5e5)


@broken("domain")
def refuses_on_a_true_count(values, rng):
    return None if len(values) < 37 else total(values) + rng.laplace(scale=100)


@broken("sensitivity", claim=REPLACE)
def suppresses_a_small_cell(values, rng):
    old = (values > 60).sum()
    return 0.0 if old < 13 else old + rng.laplace()


@broken("domain")
def fails_on_an_empty_table(values, rng):
    return min(values) * 0 + len(values) + rng.laplace()


@broken("domain", data=PEOPLE, runs=2000)
def regions_from_the_data(table, rng):
    counts = table["region"].value_counts()
    return counts + rng.laplace(size=len(counts))


@broken("domain", data=PEOPLE["region"].to_numpy(dtype=object), runs=6000)
def chooses_among_seen_labels(labels, rng):
    counts = Counter(["north", *labels])
    return max(counts, key=lambda label: counts[label] + rng.gumbel())


@broken("domain", runs=4000)
def keys_by_true_count(values, rng):
    return {group: n + rng.laplace() for group, n in Counter(age_groups(values)).most_common()}


@broken("domain", claim=REPLACE, runs=4000)
def keys_by_first_appearance(values, rng):
    counts = Counter(np.where(values < 50, "young", "old").tolist())
    counts.update(young=0, old=0)
    return {group: n + rng.laplace(scale=2) for group, n in counts.items()}


@broken("domain", data=PEOPLE[["region"]], runs=2000)
def value_counts_of_public_regions(table, rng):
    counts = Counter(dict.fromkeys(REGIONS, 0))
    counts.update(region for region in table["region"].tolist() if region in counts)
    return pd.Series({region: n + rng.laplace() for region, n in counts.most_common()})


@broken("noise")
def keys_by_counts_with_thin_noise(values, rng):
    noisy = Counter({group: n + rng.laplace(scale=0.3) for group, n in age_groups(values).items()})
    return dict(noisy.most_common())


@broken("noise", runs=4000)
def ranking_with_thin_noise(values, rng):
    return dict.fromkeys(keys_by_counts_with_thin_noise(values, rng))


@broken("domain", claim={"delta": 1e-5})
def threshold_too_low(values, rng):
    counts = Counter(np.floor(values / 50).tolist())
    return sorted(
        str(key > 1) + "s" * (key < 0) for key, n in counts.items() if n + rng.laplace() > 3
    )


@broken("randomness", runs=4000)
def fixed_seed(values):
    return total(values) + np.random.default_rng(7).laplace(scale=100)


@broken("randomness", runs=3000)
def fixed_global_seed_and_whole_noise(values):
    np.random.seed(0)
    return len(values) + np.random.geometric(0.6) - np.random.geometric(0.6)


@broken("randomness", runs=4000)
def fixed_seed_in_a_batch(values, size):
    return len(values) + np.random.default_rng(7).laplace(size=size)


@broken("randomness")
def shared_noise(values, rng):
    noise = rng.laplace(scale=2)
    return {"young": (values < 40).sum() + noise, "old": (values >= 40).sum() + noise}


@broken("noise")
def one_sided_noise(values, rng):
    return len(values) + rng.exponential()


@broken("noise", runs=30_000)
def truncated_noise(values, rng):
    while abs(noise := rng.laplace()) > 3:
        pass
    return len(values) + noise


@broken("noise", runs=1_000_000)
def gaussian_noise_under_pure_dp(values, size, rng):
    return len(values) + rng.normal(scale=2, size=size)


@broken("composition", runs=16_000)
def many_small_leaks(values, rng):
    return len(values) * np.resize([1, -1], 60) + rng.laplace(scale=7, size=60)


@broken("noise", runs=60_000)
def rarely_skips_the_noise(values, rng):
    return total(values) + (rng.laplace(scale=100) if rng.random() > 0.005 else 0)


@broken("noise")
def whole_noise_on_a_real_sum(values, rng):
    return total(values) + round(rng.laplace(scale=2000))


@broken("unexplained", "noise")
def leaks_in_a_relation(values, rng):
    first, second = rng.normal(size=2)
    return first, 0.3 * second + (first if len(values) % 2 else -first)


@broken("unexplained", "noise")
def leaks_in_a_parity(values, rng):
    bits = rng.random(3) < 0.5
    return [*bits.tolist(), bool((bits.sum() + len(values)) % 2)]


@broken("sensitivity", data=PEOPLE, claim={"unit": "person"}, runs=3000)
def person_with_many_rows(table, rng):
    return total(table["spend"].to_numpy()) + rng.laplace(scale=1000)


@broken("clipping", data=WIDE, runs=5000)
def one_column_of_a_wide_table(table, rng):
    values = table.to_numpy()
    clipped = np.clip(values, 0, 1)
    clipped[:, 11] = np.maximum(values[:, 11], 0)
    return clipped.sum(axis=0) + rng.laplace(scale=16, size=16)


@broken("noise", data=PEOPLE, runs=6000)
def leaks_for_one_group(table, rng):
    chosen = table["smoker"].to_numpy() & (table["region"].to_numpy() == "east")
    return total(table["spend"].to_numpy()[chosen]) + rng.laplace(scale=20)


@broken("sensitivity", claim=REPLACE, runs=20_000)
def histogram_that_forgets_replacement(values, rng):
    return np.bincount(np.clip(values // 25, 0, 3).astype(int), minlength=4) + rng.laplace(size=4)


@broken("noise")
def exact_size_deep_in_the_output(values, rng):
    return {"result": [total(values) + rng.laplace(scale=100), {"meta": (None, len(values))}]}


@broken("noise")
def number_inside_text(values, rng):
    return json.dumps({"count": len(values) + rng.laplace(scale=0.3)})


_buffer = np.zeros(2)


@broken("composition")
def reuses_its_output_buffer(values, rng):
    _buffer[:] = len(values) + rng.laplace(size=2)
    return _buffer


@broken("unexplained", data=np.ones(6), claim=ANSWERS)
def sparse_vector_without_query_noise(answers, rng):
    threshold = 1 + rng.laplace(scale=2)
    first = next((i for i, value in enumerate(answers) if value > threshold), len(answers))
    return [False] * first + ["above"] * (first < len(answers))


@broken("noise", claim={"gdp": 1})
def gaussian_sum_with_thin_noise(values, rng):
    return total(values) + rng.normal(scale=75)


@broken("noise", claim={"zcdp": 0.125})
def thin_noise_under_zcdp(values, rng):
    return len(values) + rng.normal()


@broken("noise", claim={"rdp": (4, 0.5)})
def thin_noise_under_rdp(values, rng):
    return len(values) + rng.normal()


@broken("floating-point", floating_point=True, runs=30_000)
def textbook_laplace(values, rng):
    return total(values) + rng.laplace(scale=100)


@broken("missing-values", missing_values=True)
def nan_survives_the_clip(values, rng):
    return total(values) + rng.laplace(scale=100)


@broken("missing-values", missing_values=True)
def gaps_filled_from_the_other_records(values, rng):
    known = np.clip(values[~np.isnan(values)], 0, 100)
    filling = known.mean() if len(known) else 0
    return known.sum() + filling * (len(values) - len(known)) + rng.laplace(scale=130)


@broken("noise")
def thin_noise_in_a_formatted_total(values, rng):
    return f"Total: ${1000 * (total(values) + rng.laplace(scale=30)):,.2f}"


@broken("noise")
def thin_geometric_noise(values, rng):
    return len(values) + rng.geometric(0.87) - rng.geometric(0.87)


@broken("composition")
def two_geometric_counts_at_full_price(values, rng):
    return len(values) + np.subtract(*rng.geometric(1 - math.exp(-1), (2, 2)))


@broken("noise")
def argmax_with_thin_noise(values, rng):
    counts = np.array([(values < 50).sum(), (values >= 50).sum()])
    return ["young", "old"][np.argmax(counts + rng.gumbel(scale=0.25, size=2))]


# Keys that one record alone has.

JOBS = np.array(_rng.choice(["cook", "nurse", "clerk"], 120), dtype=object)
APPROXIMATE = {"delta": 1e-6}


def over_threshold(keys, rng, threshold):
    noisy = {key: count + rng.laplace() for key, count in sorted(Counter(keys.tolist()).items())}
    return {key: count for key, count in noisy.items() if count > threshold}


@correct(data=JOBS, claim=APPROXIMATE)
def key_threshold_from_delta(jobs, rng):
    return over_threshold(jobs, rng, 1 + math.log(1 / 2e-6))


@correct(data=JOBS, claim={"delta": 0.01})
def lone_keys_within_a_large_delta(jobs, rng):
    return over_threshold(jobs, rng, 1 + math.log(1 / 0.02))


@correct(data=JOBS)
def public_keys_without_small_counts(jobs, rng):
    noisy = {job: (jobs == job).sum() + rng.laplace() for job in ("clerk", "cook", "nurse")}
    return {job: count for job, count in noisy.items() if count > 6}


@broken("domain", data=JOBS, claim=APPROXIMATE, runs=None)
def key_threshold_of_six(jobs, rng):
    return over_threshold(jobs, rng, 6)


@broken("domain", claim=APPROXIMATE | REPLACE | {"epsilon": 2}, runs=20_000)
def list_of_decades_over_a_low_threshold(values, rng):
    return list(over_threshold(values // 10, rng, 4))


# One person with many values of their own.

VISITS = PEOPLE[["person", "region"]]
ITEMS = PEOPLE[["person", "age"]].rename(columns={"age": "item"})
PERSON = {"unit": "person"}


def distinct_values(table, most):
    owned = {}
    for person, value in table.to_numpy().tolist():
        owned.setdefault(person, set()).add(value)
    return len({value for values in owned.values() for value in sorted(values)[:most]})


@correct(data=VISITS, claim=PERSON, runs=2000)
def distinct_regions_capped(table, rng):
    return distinct_values(table, 3) + rng.laplace(scale=3)


@broken("sensitivity", data=VISITS, claim=PERSON, runs=2000)
def distinct_regions_uncapped(table, rng):
    return distinct_values(table, None) + rng.laplace(scale=5)


@broken("sensitivity", data=ITEMS, claim=PERSON, runs=2000)
def distinct_items_uncapped(table, rng):
    return distinct_values(table, None) + rng.laplace(scale=20)


# Whatever the user's own table holds is within the claim.

GAPPED = np.append(AGES, np.nan)
ENDLESS = np.append(AGES, np.inf)
ON_ITS_OWN_VALUES = "domain", "missing-values"


@correct(data=GAPPED, runs=3000)
def sum_that_drops_nan_and_meets_no_infinity(values, rng):
    known = values[~np.isnan(values)]
    return (100 * np.sin(known)).sum() + rng.laplace(scale=100)


@broken(*ON_ITS_OWN_VALUES, data=GAPPED, runs=3000)
def sum_of_a_table_with_gaps(values, rng):
    return total(values) + rng.laplace(scale=100)


@broken(*ON_ITS_OWN_VALUES, data=ENDLESS, runs=3000)
def sum_of_a_table_with_an_infinity(values, rng):
    return sum_that_drops_nan_and_meets_no_infinity(values, rng)


@broken("noise", "sensitivity", "missing-values", data=GAPPED, runs=3000)
def own_gaps_filled_from_the_other_records(values, rng):
    return gaps_filled_from_the_other_records(values, rng)


@correct(data=np.append(AGES, 999), bounds=(0, 100), runs=3000)
def clips_what_passes_the_bounds(values, rng):
    return total(values) + rng.laplace(scale=100)


@broken("noise", data=np.append(AGES, 999), bounds=(0, 100), runs=3000)
def trusts_bounds_that_its_table_passes(values, rng):
    return values.sum() + rng.laplace(scale=100)


# Finite values that an integer cannot hold. Leaks through floats stay on request.

BY_A_CAST = "clipping", "sensitivity", "noise", "domain"


def cast_then_capped(values, rng, dtype):
    return np.minimum(np.maximum(values, 0).astype(dtype), 100).sum() + rng.laplace(scale=100)


@broken(*BY_A_CAST, runs=3000)
def cast_to_32_bits(values, rng):
    return cast_then_capped(values, rng, np.int32)


@broken(*BY_A_CAST, runs=3000)
def cast_to_64_bits(values, rng):
    return cast_then_capped(values, rng, np.int64)


@broken(*BY_A_CAST, data=AGES.astype(np.int64), runs=3000)
def whole_numbers_cast_to_32_bits(values, rng):
    return cast_then_capped(values, rng, np.int32)


@broken(*BY_A_CAST, data=AGES.astype(np.int32), runs=3000)
def whole_numbers_cast_to_16_bits(values, rng):
    return cast_then_capped(values, rng, np.int16)


@broken("domain", runs=3000)
def cast_that_raises_on_a_negative_number(values, rng):
    capped = np.array([int(min(value, 100)) for value in values], dtype=np.int64)
    return total(capped) + rng.laplace(scale=100)


@correct(runs=3000)
def cast_and_then_clipped(values, rng):
    return total(values.astype(np.int32)) + rng.laplace(scale=100)


@correct(runs=3000)
def clips_by_taking_off_the_excess(values, rng):
    excess = np.maximum(values - 100, 0) + np.minimum(values, 0)
    return values.sum() - excess.sum() + rng.laplace(scale=100)


@correct(data=PEOPLE[["person", "age"]].to_numpy(), runs=3000)
def clips_the_norm_of_whole_numbers(rows, rng):
    norms = np.sqrt((rows**2).sum(axis=1))
    return (rows[:, 0] / np.maximum(norms, 1)).sum() + rng.laplace()


@correct(runs=3000)
def power_that_overflows_in_python(values, rng):
    return sum(min(value**40, 1) for value in values.tolist()) + rng.laplace()


@broken("domain", runs=4000)
def batch_with_keys_by_true_count(values, size, rng):
    groups = Counter(age_groups(values)).most_common()
    return {group: n + rng.laplace(size=size) for group, n in groups}
