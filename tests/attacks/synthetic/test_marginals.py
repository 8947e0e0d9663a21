import numpy as np
import pandas as pd
import pytest

from dpaudit.attacks.outputs.features import Special
from dpaudit.attacks.outputs.flatten import flatten
from dpaudit.attacks.synthetic.columns import describe
from dpaudit.attacks.synthetic.marginals import (
    Layout,
    MarginalProbe,
    Marginals,
    TargetCells,
    fit_scoring,
)

RNG = np.random.default_rng(0)
REAL = pd.DataFrame({"age": [5.0, 35.0], "kind": ["a", "b"], "alone": [0, 1], "lost": [0, 1]})
COLUMNS = tuple(describe(name, column) for name, column in REAL.items())


def synthetic(share, rows=2000):
    """Bins of ten years that follow the kind, one column on its own, and one that is constant."""
    old, alone = RNG.random((2, rows)) < share
    age = 30 * old + RNG.uniform(0, 10, rows)
    return pd.DataFrame(
        {"age": age, "kind": np.where(old, "b", "a"), "alone": 1 * alone, "lost": 0}
    )


def test_a_probe_finds_the_bins_and_the_pairs_that_are_kept():
    probe = MarginalProbe(COLUMNS)
    sides = [flatten([probe(synthetic(share)) for _ in range(3)]) for share in (7 / 8, 1 / 8)]
    layout = probe.layout(sides)
    assert (list(layout.cells), layout.pairs, layout.rows) == ([0, 1, 2], ((0, 1),), 2000)
    assert layout.cells[0].target == pytest.approx((30, 40), abs=2)
    marginals = Marginals(COLUMNS, layout)
    assert marginals(synthetic(0.3))[1:5] == pytest.approx([0.3] * 4, abs=0.03)
    assert not marginals(synthetic(0.3).iloc[:0, :1]).any()


def test_failures_and_empty_tables_teach_nothing():
    probe = MarginalProbe(COLUMNS)
    for output in Special("an exception"), probe(synthetic(0.5)[:0]):
        assert not probe.layout([flatten([output] * 3)] * 2).cells


@pytest.mark.parametrize("noise", [[1, 1, 1], [0.6, 3, 3]])
def test_the_score_reaches_the_separation_of_the_best_test(noise):
    cells = dict.fromkeys((1, 2, 3), TargetCells((1, 1), (0, 0), 1))
    marginals, noise = Marginals(COLUMNS, Layout(cells, (), 100)), np.array([0, *noise])

    def sides(fits):
        return [flatten([100, s, s, s] + noise * RNG.normal(size=(fits, 4))) for s in (1, 0)]

    scoring, best = fit_scoring(marginals, sides(200)), np.linalg.norm(1 / noise[1:])
    member, other = map(scoring.gaussian, sides(20_000))
    assert (member.mean() - other.mean()) / other.std() == pytest.approx(best, rel=0.03)
    assert scoring.separation == pytest.approx(best, abs=3 * scoring.error)
