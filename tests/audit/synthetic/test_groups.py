"""Too little noise, from the synthetic tables alone."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, audit_synthetic
from dpaudit.audit.synthetic.domain import values_of
from dpaudit.audit.synthetic.groups import GroupGame
from experiments.marginals import Mst
from tests.audit.synthetic import zoo

HALF, REPLACE = Claim(gdp=0.5), Claim(gdp=0.5, neighbours="replace")
BITS = pd.DataFrame(np.random.default_rng(0).integers(2, size=(16, 3)), columns=["a", "b", "c"])
AGE = zoo.people("age", rows=16)


def audit(generate, table, claim, runs, seed=1):
    return audit_synthetic(generate, table, claim, runs=runs, seed=seed, workers=1, black_box=True)


def test_the_bound_on_mu_comes_near_the_truth_and_stays_below_it():
    report = audit(Mst((2, 2, 2), 0.5, pairs=False), BITS, HALF, 1500)
    assert report.verdict == "not_refuted"
    assert 0.7 * 0.5 < report.tightness.mu_lower <= 0.5
    assert "×" not in report.measurements[0].attack


def test_mst_with_half_its_noise_is_refuted_by_its_pairs_too():
    (finding,) = audit(Mst((2, 2), 0.5, noise=0.5), BITS[["a", "b"]], HALF, 600).findings
    assert (finding.basis, finding.witness["columns"]) == ("claim", ["a", "b"])
    assert "'a' × 'b'" in finding.measurement.attack
    larger, smaller = finding.witness["table_sizes"]
    assert larger - smaller == finding.witness["pair"]["copies"] > 1
    assert f"a group of {larger - smaller} records" in finding.measurement.allowed_by


@pytest.mark.parametrize("seed", [3, 5])
def test_a_group_that_shrinks_stays_astride_a_threshold(seed):
    generate, table = partial(zoo.drops_rare_values, share=0.5), zoo.people("colour", "kind")
    assert audit(generate, table.head(16), HALF, 1200, seed).verdict == "violated"


def test_a_mean_is_loaded_from_one_end_of_its_range_to_the_other():
    """The real ages span too little of that range to show this excess."""
    narrow = AGE // 10 + 10
    (finding,) = audit(partial(zoo.gaussian_mean, share=0.5), narrow, REPLACE, 800).findings
    assert finding.witness["leak"] == "too-little-noise"
    assert finding.witness["pair"]["target"] == {"age": "above every real value"}
    assert audit(zoo.gaussian_mean, narrow, REPLACE, 500).verdict == "not_refuted"


@pytest.mark.parametrize("replaces", [False, True])
def test_the_tables_are_exactly_as_many_steps_apart_as_the_judge_is_told(replaces):
    values = values_of(pd.DataFrame({"x": ["usual", "target"]}), None, False)
    game = GroupGame((1,), (0,), 5, 2, 30, replaces, None)
    first, second = (one.table["x"].tolist() for one in game.tables(values))
    if replaces:
        assert sum(a != b for a, b in zip(first, second, strict=True)) == 5
    else:
        assert first == second + ["target"] * 5
