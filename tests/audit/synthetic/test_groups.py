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


def test_a_threshold_far_above_the_noise_is_found():
    def suppresses_small_cells(table, rng):
        counts = table["a"].value_counts().reindex([0, 1], fill_value=0) + rng.normal(0, 1, 2)
        return pd.DataFrame(
            {"a": np.repeat([0, 1], counts.round().where(counts >= 15, 0).astype(int))}
        )

    assert audit(suppresses_small_cells, BITS[["a"]], HALF, 5000).verdict == "violated"


def test_counts_that_are_kept_as_conditionals_are_all_read():
    """The first of its two tables alone holds 0.71 of the claimed μ."""
    report = audit(zoo.conditionals, zoo.people("colour", "kind", "side", rows=16), HALF, 1500)
    assert report.verdict == "not_refuted" and report.tightness.share > 0.75


def test_one_joint_table_is_not_told_to_split_its_budget():
    table = zoo.people("colour", "age", rows=16)
    (finding,) = audit(partial(zoo.gaussian_joint, share=0.6), table, HALF, 2000).findings
    assert finding.witness["leak"] == "too-little-noise"


def test_gaussian_counts_with_half_their_noise_get_a_claim_to_test():
    generate, table = partial(zoo.gaussian_marginals, share=0.5), zoo.people("kind", rows=16)
    report = audit(generate, table, Claim(1, 1e-5), 2500)
    assert report.tightness.gdp_to_test == pytest.approx(0.268, abs=0.002)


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
