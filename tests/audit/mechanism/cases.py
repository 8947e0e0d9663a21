"""Every mechanism that the tests and the examples have, for `make zoo`."""

from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit import Claim
from dpaudit.audit.runtime.targets import load_target
from experiments.zoo import Case
from tests.audit.mechanism import everyday, zoo
from tests.audit.mechanism.zoo import Animal

EXAMPLES = Path(__file__).parents[3] / "examples"
_rng = np.random.default_rng(1)
AGES = _rng.integers(17, 91, 200).astype(float)
GAPPED = np.where(np.arange(200) % 40 == 7, np.nan, AGES)
JOBS = pd.DataFrame({"person": np.arange(120) // 2, "occupation": zoo.JOBS})
TWO_NUMBERS = zoo.PEOPLE[["age", "spend"]]
ONE, REPLACE = Claim(epsilon=1), Claim(epsilon=1, neighbours="replace")
PERSON, WITH_DELTA = Claim(epsilon=1, unit="person"), Claim(epsilon=1, delta=1e-6)


def of_animal(name, animal, *, broken):
    return Case(name, broken, lambda seed: animal.audit(seed=seed))


def case(release, data, claim=ONE, *, broken=False, runs=zoo.RUNS, **arguments):
    name = ", ".join([release.__name__, *(f"{key}={value}" for key, value in arguments.items())])
    animal = Animal(release, data, claim, options={"runs": runs, "arguments": arguments})
    return of_animal(name, animal, broken=broken)


def example(name):
    return load_target(f"{EXAMPLES}/mechanisms/releases.py:{name}")


CASES = [
    *(of_animal(name, animal, broken=False) for name, animal in zoo.CORRECT.items()),
    *(of_animal(name, animal, broken=True) for name, animal in zoo.BROKEN.items()),
    case(everyday.clipped_mean, AGES, REPLACE),
    case(everyday.upper_bound_from_data, AGES, REPLACE, broken=True),
    case(everyday.sensitivity_one_over_n, AGES, REPLACE, broken=True),
    case(everyday.two_statistics_one_budget, AGES, broken=True),
    case(everyday.histogram_of_seen_values, AGES, broken=True, runs=4000),
    case(everyday.gaussian_sum, AGES, WITH_DELTA),
    *(
        case(everyday.gaussian_sum, AGES, WITH_DELTA, broken=True, share=share)
        for share in (0.8, 0.95)
    ),
    case(zoo.over_threshold, zoo.JOBS, WITH_DELTA, broken=True, runs=None, threshold=7),
    *(
        case(zoo.over_threshold, zoo.JOBS, WITH_DELTA, broken=True, threshold=threshold)
        for threshold in (10, 13)
    ),
    case(everyday.distinct_occupations, JOBS, PERSON, runs=600),
    case(everyday.distinct_occupations, JOBS, PERSON, broken=True, runs=600, capped=False),
    case(everyday.thirty_counts, AGES[:20], Claim(epsilon=8), runs=200_000),
    case(everyday.thirty_counts, AGES[:20], Claim(epsilon=8), broken=True, runs=200_000, exact=17),
    case(everyday.sum_with_gaps, GAPPED),
    case(everyday.sum_with_gaps, GAPPED, broken=True, fill=False),
    of_animal(
        "row_count, with bounds",
        Animal(everyday.row_count, TWO_NUMBERS, ONE, options={"runs": 3000, "bounds": (0, 100)}),
        broken=False,
    ),
    case(example("total"), AGES),
    case(example("count_and_total"), AGES, broken=True),
    case(example("count_and_total_fixed"), AGES),
    case(example("mean"), AGES, REPLACE, runs=200_000),
    case(example("mean_with_bound_from_data"), AGES, REPLACE, broken=True),
    case(example("patients_by_region"), zoo.VISITS, runs=2000),
    of_animal(
        "patients_by_region, for each person",
        Animal(example("patients_by_region"), zoo.VISITS, PERSON, options={"runs": 2000}),
        broken=True,
    ),
]
