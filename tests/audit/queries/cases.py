"""Every query service of the tests and examples, for `make zoo`."""

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_averaging, audit_reconstruction
from dpaudit.audit.runtime.targets import load_target
from experiments.zoo import Case
from tests.audit.queries import zoo

_RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": _RNG.integers(17, 90, 120), "ill": _RNG.random(120) < 0.3})
ONE = Claim(epsilon=1)


def budget_per_query(values):
    values = np.clip(values, 0, 1)
    return lambda rows: values[rows].sum() + np.random.laplace()


def budget_enforced(values):
    values = np.clip(values, 0, 1)
    allowance = iter(range(20))

    def ask(rows):
        if next(allowance, None) is None:
            return None
        return values[rows].sum() + np.random.laplace(scale=20)

    return ask


def averaging(name, broken, service, column="ill", claim=ONE, is_open=False, **options):
    def audit(seed):
        settings = {"confidence": 0.999, "seed": seed, "workers": 1, "runs": 20_000, **options}
        return audit_averaging(service, TABLE[column], claim, **settings)

    return Case(f"averaging: {name}", broken, audit, is_open)


def reconstruct(name, broken, service):
    def audit(seed):
        settings = {"confidence": 0.999, "seed": seed, "workers": 1, "runs": 5000}
        return audit_reconstruction(service, TABLE, ONE, secret="ill", **settings)

    return Case(f"reconstruct: {name}", broken, audit)


def runs_for(service):
    """A gross fault gets few, since the audit would spend them all on long games."""
    return 20_000 if service in (*zoo.SUBTLE, zoo.seeded_by_query) else 3000


def example(name):
    return load_target(f"examples/services/counts.py:{name}")


CASES = [
    *(averaging(service.__name__, False, service) for service in zoo.CORRECT),
    *(averaging(one.__name__, True, one, runs=runs_for(one)) for one in zoo.BROKEN),
    averaging("gaussian", False, zoo.gaussian, claim=Claim(1, 1e-5), query_epsilon=0.3),
    averaging("clipped_ages", False, zoo.clipped_ages, "age"),
    averaging("drops_odd_ages", False, zoo.drops_odd_ages, "age"),
    averaging("unclipped_ages", True, zoo.unclipped_ages, "age"),
    averaging("adults_only", True, zoo.adults_only, "age"),
    averaging("forty_small_answers", True, zoo.forty_small_answers, is_open=True),
    *(
        audit(name, broken, service)
        for audit in (averaging, reconstruct)
        for name, broken, service in (
            ("budget_enforced", False, budget_enforced),
            ("budget_per_query", True, budget_per_query),
            ("ten_answers", False, example("ten_answers")),
            ("no_budget", True, example("no_budget")),
        )
    ),
    reconstruct("randomized_response", False, zoo.randomized_response),
    reconstruct("noisy_copy", False, zoo.noisy_copy),
    reconstruct("least_size_only", True, zoo.least_size_only),
    reconstruct("refuses_lookalikes", True, zoo.refuses_lookalikes),
]
