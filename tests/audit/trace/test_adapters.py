"""Each adapter against its real library: the same distribution, and no draw left unowned."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy import stats

from dpaudit.audit.trace.alignment import Alignment
from dpaudit.audit.trace.owning import draws_owned
from dpaudit.audit.trace.runs import TracedTarget
from dpaudit.audit.trace.tape import CallSites, Levels, Tape

pytestmark = pytest.mark.filterwarnings("ignore")
# The libraries take no seed, so a test fails by chance this rarely.
RUNS, CHANCE = 1200, 1e-6


def traced(call, seed=0):
    tape = Tape(CallSites(), Levels(seed))
    with draws_owned():
        return tape.play(call), tape


def assert_alike(call, runs=RUNS):
    real = [call() for _ in range(runs)]
    ours, tape = traced(lambda: [call() for _ in range(runs)])
    assert not tape.unseen
    assert all(draw.by_library for draw in tape.draws)
    assert (
        traced(lambda: [call() for _ in range(8)])[0]
        == traced(lambda: [call() for _ in range(8)])[0]
    )
    assert {isinstance(one, float) for one in ours} == {isinstance(one, float) for one in real}
    if all(type(one) is not bool and isinstance(one, float | int) for one in real + ours):
        edges = np.unique(np.quantile(real + ours, [0.03, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97]))
        real, ours = (np.digitize(side, edges, right=True) for side in (real, ours))
    counts = [Counter(map(repr, side)) for side in (real, ours)]
    table = [[side[one] for one in counts[0] | counts[1]] for side in counts]
    assert len(table[0]) > 1
    assert stats.chi2_contingency(table).pvalue > CHANCE


ONE, RANGE = {"epsilon": 1, "sensitivity": 2}, {"lower": 0, "upper": 7}
SCORES = {"epsilon": 2, "sensitivity": 1, "utility": [0, 1, 2, 1.5]}
DIFFPRIVLIB = {
    "Laplace": ({**ONE, "delta": 0.6}, 3),
    "LaplaceTruncated": (ONE | RANGE, 3),
    "LaplaceFolded": (ONE | RANGE, 1),
    "LaplaceBoundedDomain": (ONE | RANGE, -1),
    "Snapping": (ONE | RANGE, 3),
    "Gaussian": ({**ONE, "delta": 0.01}, 3),
    "GaussianAnalytic": ({**ONE, "delta": 0.01}, 3),
    "GaussianDiscrete": ({**ONE, "delta": 0.1}, 3),
    "Geometric": ({"epsilon": 1}, 3),
    "GeometricTruncated": (ONE | RANGE, 1),
    "GeometricFolded": (ONE | RANGE, 1),
    "Binary": ({"epsilon": 1, "value0": "a", "value1": "b"}, "b"),
    "Exponential": (SCORES | {"candidates": list("abcd")}, None),
    "PermuteAndFlip": (SCORES | {"monotonic": True}, None),
    "ExponentialHierarchical": ({"epsilon": 2, "hierarchy": [["a", "b"], ["c", "d"]]}, "b"),
}


@pytest.mark.parametrize("name", DIFFPRIVLIB)
def test_diffprivlib(name):
    settings, value = DIFFPRIVLIB[name]
    mechanism = getattr(pytest.importorskip("diffprivlib.mechanisms"), name)(**settings)
    assert_alike(lambda: mechanism.randomise(value))


def test_every_other_mechanism_of_diffprivlib_is_said_to_be_unseen():
    mechanisms = pytest.importorskip("diffprivlib.mechanisms")
    others = {
        "LaplaceBoundedNoise": ({**ONE, "delta": 0.3}, 3),
        "Staircase": (ONE, 1),
        "Uniform": ({"delta": 0.1, "sensitivity": 1}, 1),
        "Vector": ({"epsilon": 1, "function_sensitivity": 1, "dimension": 2}, abs),
        "Exponential": (SCORES | {"measure": [1, 1, 1, 2]}, None),
    }
    for name, (settings, value) in others.items():
        mechanism = getattr(mechanisms, name)(**settings)
        _, tape = traced(lambda: mechanism.randomise(value))  # noqa: B023
        assert [what for what, _ in tape.unseen] == [f"diffprivlib's {name}"]
    offered = {name for name, kind in vars(mechanisms).items() if hasattr(kind, "_check_all")}
    bases = {"DPMechanism", "ExponentialCategorical", "Bingham"}
    assert offered - bases <= {*DIFFPRIVLIB, *others, "TruncationAndFoldingMixin"}


def test_a_bounded_domain_spends_its_epsilon_at_its_edge_however_many_draws_it_rejects():
    """The library chooses the scale at which a move from the edge costs just that."""
    mechanism = pytest.importorskip("diffprivlib.mechanisms").LaplaceBoundedDomain(**ONE, **RANGE)
    sites, tapes = CallSites(), []
    for value in (0, 2):
        tapes.append(Tape(sites, Levels(0), tapes[0].by_site if tapes else None))
        with draws_owned():
            tapes[-1].play(lambda: [mechanism.randomise(value) for _ in range(10)])  # noqa: B023
    assert len(tapes[1].draws) > 10
    assert sum(draw.move[0] / draw.scale for draw in tapes[1].draws) == pytest.approx(10)


def replayed_charges(call, first, second):
    target = TracedTarget(call, None, seed=0, runs=2)
    alignment = Alignment.replayed(target, (first, second), Levels(0))
    assert alignment.holds and not target.unseen
    return [charge.move for charge in alignment.charges]


def quantile(values):
    tools = pytest.importorskip("diffprivlib.tools")
    from diffprivlib import BudgetAccountant

    return tools.median(np.array(values), 2.0, bounds=(0, 10), accountant=BudgetAccountant())


def test_diffprivlibs_quantile():
    assert_alike(lambda: float(quantile([1, 1, 2, 7, 30])), 400)
    # With one record, both gaps weigh the same. With two, the middle one weighs e times more.
    densities = np.exp([-1, 0, -1]) / (np.exp([-1, 0, -1]) @ [2, 1, 7])
    truth = np.abs(np.log(densities * 10)).max()
    assert replayed_charges(quantile, [2], [2, 3]) == [pytest.approx(truth)]


def test_the_loss_of_a_private_axis_is_that_of_the_library_s_own_samples():
    bingham = pytest.importorskip("diffprivlib.mechanisms").Bingham(epsilon=2, random_state=0)
    tables = np.zeros((2, 2)), np.diag([1.0, 0.0])
    # The first table gives a uniform angle, and the second is rarest along its other axis.
    rare = np.mean([abs(bingham.randomise(tables[1])[0]) < np.sin(0.2) for _ in range(2000)])
    counted = np.log(0.4 / np.pi / rare)
    assert replayed_charges(lambda table: bingham.randomise(table), *tables) == [
        pytest.approx(counted, abs=0.25)
    ]


@pytest.mark.parametrize("epsilon", [1, 3])
def test_logistic_regression_gets_a_bill_for_most_of_its_epsilon(epsilon):
    models = pytest.importorskip("diffprivlib.models")

    def fit(last):
        x = np.array([[0.5, 0], [0, 0.5], last])
        return models.LogisticRegression(epsilon=epsilon, data_norm=1).fit(x, [0, 1, 1]).coef_

    (spent,) = replayed_charges(fit, [1, 0], [-1, 0])
    assert 0.7 * epsilon < spent <= epsilon


def test_mechanisms_that_share_a_seed_leave_equal_marks():
    mechanisms = pytest.importorskip("diffprivlib.mechanisms")
    _, tape = traced(
        lambda: [mechanisms.Laplace(**ONE, random_state=7).randomise(v) for v in (1, 2)]
    )
    assert len(tape.marks) == 2 * len({mark for _, mark in tape.marks})


@cache
def opendp_cases():
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib", "honest-but-curious")
    number = dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float)
    whole = dp.atom_domain(T="u32"), dp.absolute_distance(T="u32")
    records = dp.vector_domain(dp.atom_domain(T=int)), dp.symmetric_distance()
    scores = records[0], dp.linf_distance(T=int)
    pure, concentrated = dp.max_divergence(), dp.zero_concentrated_divergence()
    count = records >> dp.t.then_count() >> dp.m.then_laplace(1.0)
    by_key = records >> dp.t.then_count_by()
    compositor = dp.c.make_adaptive_composition(*records, pure, 1, [1.0])
    return {
        "laplace": (dp.m.make_laplace(*number, 2.0), 1.0),
        "coarse laplace": (dp.m.make_laplace(*number, 2.0, k=1), 1.3),
        "gaussian": (dp.m.make_gaussian(*number, 2.0), 1.0),
        "unsigned": (dp.m.make_gaussian(*whole, 2.0), 1),
        "geometric": (dp.m.make_geometric(*whole, 2.0, bounds=(2, 5)), 0),
        "noise": (dp.m.make_noise(*number, concentrated, 2.0), 1.0),
        "postprocessed": (dp.c.make_composition([count, count]) >> sum, [1, 2]),
        "converted": (dp.c.make_approximate(count), [1, 2]),
        "compositor": (lambda data: compositor(data)(count), [1, 2]),
        "threshold": (
            lambda d: sorted((by_key >> dp.m.then_laplace_threshold(1.0, 2))(d)),
            [1, 2, 2],
        ),
        "noisy max": (dp.m.make_noisy_max(*scores, pure, 1.0, negate=True), [0, 1]),
        "gumbel": (dp.m.make_noisy_max(*scores, concentrated, 1.0), [0, 1]),
        "top two": (dp.m.make_noisy_top_k(*scores, pure, 2, 1.0), [0, 1, 2]),
        "quantile": (dp.m.make_private_quantile(*records, pure, [0, 3, 9], 0.3, 1.0), [1, 2, 4, 5]),
        "response": (dp.m.make_randomized_response(["a", "b", "c"], 0.6), "b"),
        "yes or no": (dp.m.make_randomized_response_bool(0.7), False),
    }


OPENDP = (
    "laplace,coarse laplace,gaussian,unsigned,geometric,noise,postprocessed,converted,compositor"
)


@pytest.mark.parametrize(
    "name",
    [
        *OPENDP.split(","),
        "threshold",
        "noisy max",
        "gumbel",
        "top two",
        "quantile",
        "response",
        "yes or no",
    ],
)
def test_opendp(name):
    measurement, data = opendp_cases()[name]
    assert_alike(lambda: measurement(data), 400)


def test_opendp_still_refuses_a_query_over_budget_and_shows_a_random_resize():
    opendp_cases()
    import opendp.prelude as dp

    def ask(times, size):
        context = dp.Context.compositor(
            [1, 2, 3], dp.unit_of(contributions=1), dp.loss_of(epsilon=1.0), 1
        )
        query = context.query().clamp((0, 5)).resize(size, 0).sum().laplace(20.0)
        return [query.release() for _ in range(times)]

    assert [len(traced(lambda: ask(1, size))[1].unseen) for size in (3, 2)] == [0, 1]  # noqa: B023
    with pytest.raises(dp.OpenDPException, match="out of queries"):
        traced(lambda: ask(2, 3))


@pytest.mark.parametrize("kind", ["threshold", "filter", "keys"])
def test_opendps_polars_api(kind):
    opendp_cases()
    pl = pytest.importorskip("polars")
    import opendp.prelude as dp

    data = pl.LazyFrame({"g": ["a"] * 3 + ["b"], "x": [1, 9, 30, 4]})
    domain = dp.lazyframe_domain(
        [dp.series_domain(n, dp.atom_domain(T=t)) for n, t in (("g", str), ("x", "i64"))]
    )
    domain = dp.with_margin(domain, dp.polars.Margin(by=["g"], max_length=100))
    query = data.clear().group_by("g").agg(dp.len(signed=False), pl.col("x").dp.mean((0, 10)))
    if kind == "keys":
        query = pl.LazyFrame({"g": ["a", "z"]}).join(query, on="g", how="left")
    elif kind == "filter":
        query = query.filter(pl.col("len") > 2)
    measure = dp.approximate(dp.max_divergence())
    measurement = dp.m.make_private_lazyframe(
        domain, dp.symmetric_distance(), measure, query, 1.0, 2
    )

    def release():
        rows = measurement(data).collect().sort("g").rows()
        return [(g, min(count, 4), np.digitize(mean, [3, 9]).item()) for g, count, mean in rows][
            -1:
        ]

    assert_alike(release, 100)


@cache
def pydp_cases():
    pytest.importorskip("pydp")
    from pydp.algorithms import laplacian
    from pydp.algorithms.numerical_mechanisms import GaussianMechanism, LaplaceMechanism
    from pydp.algorithms.partition_selection import create_partition_strategy

    def kept(kind, method, count, **more):
        strategy = create_partition_strategy(kind, 1, 0.05, 2, **more)
        return lambda: float(getattr(strategy, method)(count) or 0)

    def algorithm(name, *settings, **more):
        return lambda: getattr(laplacian, name)(*settings, **more).quick_result([-9, -3, 1, 20] * 5)

    return {
        "laplace": lambda: LaplaceMechanism(1, 2).add_noise(0.5),
        "whole": lambda: LaplaceMechanism(1, 1).add_noise(3),
        "gaussian": lambda: GaussianMechanism(1, 0.01, 2).add_noise(0.5),
        "above": lambda: LaplaceMechanism(1, 2).noised_value_above_threshold(1, 3),
        "keep": kept("truncated_geometric", "should_keep", 4),
        "pre-threshold": kept("laplace", "should_keep", 7, pre_threshold=3),
        "laplace value": kept("laplace", "noised_value_if_should_keep", 8),
        "gaussian value": kept("gaussian", "noised_value_if_should_keep", 8),
        "count": algorithm("Count", 3, 2, 3),
        "sum": algorithm("BoundedSum", 2, 0, -5, 2, 2),
        "float sum": algorithm("BoundedSum", 2, 0, -5, 2, dtype="float"),
        "mean": algorithm("BoundedMean", 2, 0, -5, 10),
        "float mean": algorithm("BoundedMean", 2, 0, -5, 10, dtype="float"),
    }


PYDP = "laplace,whole,gaussian,above,keep,pre-threshold,laplace value,gaussian value,count,sum"


@pytest.mark.parametrize("name", [*PYDP.split(","), "float sum", "mean", "float mean"])
def test_pydp(name):
    assert_alike(pydp_cases()[name])


def test_pydps_other_algorithms_are_said_to_be_unseen():
    laplacian = pytest.importorskip("pydp.algorithms.laplacian")
    _, tape = traced(lambda: laplacian.Median(1, 0, 0, 10).quick_result([1, 2]))
    assert [what for what, _ in tape.unseen] == ["python-dp's Median"]
