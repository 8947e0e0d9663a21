"""Scripts and real libraries, each broken one beside its correct twin, for `make zoo`."""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_mechanism, audit_release
from dpaudit.audit.runtime.targets import load_target
from experiments.zoo import Case
from tests.audit.release import scripts

EXAMPLES = Path(__file__).parents[3] / "examples"
PATIENTS = pd.read_csv(EXAMPLES / "data/patients.csv")[:100]
AGES = PATIENTS["age"].to_numpy(float)
ONE, REPLACE = Claim(epsilon=1), Claim(epsilon=1, neighbours="replace")
SETTINGS = {"confidence": 0.999, "workers": 1}


def script(name, *arguments, broken=False):
    def audit(seed):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            scripts.PEOPLE.to_csv("people.csv", index=False)
            Path("release.py").write_text(getattr(scripts, name))
            return audit_release(
                "release.py", "people.csv", ONE, arguments=arguments, seed=seed, **SETTINGS
            )

    return Case(" ".join([name.lower(), *arguments]), broken, audit)


def example(epsilon, *, broken=False):
    files = EXAMPLES / "publish.py", EXAMPLES / "data/patients.csv"
    return Case(
        f"publish.py at ε = {epsilon}",
        broken,
        lambda seed: audit_release(*files, Claim(epsilon=epsilon), seed=seed, **SETTINGS),
    )


def library(name, function, data, claim=ONE, *, broken=False):
    def audit(seed):
        target = load_target(f"{EXAMPLES}/libraries/with_{name}.py:{function}")
        return audit_mechanism(target, data, claim, seed=seed, **SETTINGS)

    return Case(f"{name} {function}, {claim.neighbours} at ε = {claim.epsilon:g}", broken, audit)


def counts_by_key(table, threshold):
    import opendp.prelude as dp

    dp.enable_features("contrib")
    count = dp.t.make_count_by(dp.vector_domain(dp.atom_domain(T=str)), dp.symmetric_distance())
    release = count >> dp.m.then_laplace_threshold(scale=1.0, threshold=threshold)
    return dict(sorted(release(table["region"].tolist()).items()))


def keys(threshold, *, broken=False):
    """A lone key shows with a chance of e^(1 − threshold) / (1 + 1/e)."""
    claim, arguments = Claim(epsilon=1, delta=0.005), {"threshold": threshold}
    assert broken == (np.exp(1 - threshold) / (1 + np.exp(-1)) > claim.delta)
    return Case(
        f"opendp keys over {threshold}",
        broken,
        lambda seed: audit_mechanism(
            counts_by_key, PATIENTS[["region"]], claim, arguments=arguments, seed=seed, **SETTINGS
        ),
    )


CASES = [
    *map(script, ("COUNT", "STAMPED", "BY_SHAPE")),
    script("COUNT", "0.97", broken=True),
    script("LOGS_THE_SIZE", broken=True),
    script("SEEDED", broken=True),
    example(6, broken=True),
    example(7),
    keys(5, broken=True),
    keys(6),
    *(library(name, "mean", AGES) for name in ("opendp", "pydp")),
    *(library(name, "mean", AGES, Claim(epsilon=0.97), broken=True) for name in ("opendp", "pydp")),
    library("opendp", "by_region", PATIENTS[["region", "age"]]),
    library("diffprivlib", "mean", AGES, REPLACE),
    library("diffprivlib", "histogram", AGES),
    library("diffprivlib", "histogram", AGES, REPLACE, broken=True),
]
