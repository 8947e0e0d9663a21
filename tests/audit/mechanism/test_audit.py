import itertools
import time

import numpy as np
import pytest

from dpaudit import AuditError, Claim, InputError, TargetError, Verdict, audit_mechanism, replay
from dpaudit.theory import laplace
from tests.audit.mechanism import zoo
from tests.audit.mechanism.zoo import AGES, total

PURE = Claim(epsilon=1)


def audit(release, data=AGES, claim=PURE, **options):
    return audit_mechanism(
        release, data, claim, **{"runs": 4000, "seed": 0, "workers": 1} | options
    )


def count(values, size, rng):
    return len(values) + rng.laplace(size=size)


def test_an_exact_claim_is_refuted_no_more_often_than_the_confidence_allows():
    def answer(answers, size, rng):
        return answers[0] + rng.laplace(size=size)

    claim = Claim(epsilon=1, neighbours="one-answer")
    reports = [audit(answer, [1], claim, confidence=0.8, seed=seed) for seed in range(80)]
    assert sum(report.verdict is Verdict.VIOLATED for report in reports) <= 16
    assert np.median([report.epsilon_lower for report in reports]) > 0.8


def test_a_tight_mean_gets_a_bound_near_its_claim_and_true_estimates():
    report = zoo.CORRECT["mean_of_public_size"].audit(runs=60_000, confidence=0.95)
    assert 0.9 < report.epsilon_lower <= 1
    figures = report.details["strongest"]
    assert figures["sensitivity"] / figures["noise_scale"] == pytest.approx(1, rel=0.05)


def test_one_seed_gives_one_report_on_any_number_of_workers():
    animal = zoo.BROKEN["reuses_its_output_buffer"]
    alone, together = (animal.audit(runs=4000, workers=workers) for workers in (1, 2))
    assert alone.to_dict() == together.to_dict()
    assert animal.audit(runs=4000, seed=2).findings != alone.findings


@pytest.mark.parametrize("runs", [20, 33, 100, 450])
@pytest.mark.parametrize("batched", [False, True])
def test_runs_caps_the_outputs_really_drawn(runs, batched):
    drawn = []

    def many(values, size, rng):
        drawn.append(size)
        return values.sum() + rng.laplace(size=size)

    release = many if batched else lambda values, rng: many(values, 1, rng)[0]
    report = audit(release, runs=runs, missing_values=runs > 30)
    assert sum(drawn) == report.runs <= runs


def test_a_claim_beyond_the_ceiling_is_inconclusive():
    report = audit(lambda values: values.sum(), claim=Claim(epsilon=12))
    assert report.verdict is Verdict.INCONCLUSIVE
    assert report.epsilon_ceiling < 12


def test_without_a_cap_a_plain_violation_ends_the_audit_early():
    stages = []
    report = audit(
        lambda values, rng: values.sum() + rng.laplace(),
        runs=None,
        black_box=True,
        progress=lambda stage, done, total: stages.append(stage),
    )
    assert report.verdict is Verdict.VIOLATED
    assert [stage for stage, _ in itertools.groupby(stages)].count("confirming") == 1
    assert report.runs < 1_000_000


def test_the_witness_is_shrunk_to_a_small_pair_in_one_column():
    def release(table, rng):
        return table.to_numpy()[:, 2].sum() + rng.laplace(scale=5)

    (finding,) = audit(release, zoo.WIDE.iloc[:, :4], runs=30_000).findings
    assert finding.witness["table_sizes"] == [0, 1]
    assert list(finding.witness["pair"]["second"][0]["values"]) == ["x2"]
    assert "'x2'" in finding.message


def clamped_count(values, rng):
    return np.clip(round((values >= 65).sum() + rng.laplace()), 0, len(values))


def clamped_total(values, rng):
    return np.clip(total(values) + rng.laplace(scale=100), 0, 100 * len(values))


def thin_total(values, rng):
    return total(values) + rng.laplace(scale=30)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("release", "hinted"),
    [(clamped_count, True), (clamped_total, True), (thin_total, False), (zoo.unclipped_sum, False)],
)
def test_replace_is_suggested_where_the_size_alone_shows(release, hinted, seed):
    remedy = audit(release, runs=3000, seed=seed).findings[0].remedy
    assert ("--neighbours replace" in remedy) is hinted


def test_a_failure_on_an_empty_table_does_not_hide_a_deeper_fault():
    def release(values, rng):
        return values.sum() + 0 * min(values) + rng.laplace(scale=100)

    assert [finding.cause for finding in audit(release).findings] == ["sensitivity", "domain"]


def test_the_users_data_and_random_state_are_left_alone():
    data = AGES.copy()
    np.random.seed(5)
    audit(zoo.sum_that_edits_its_input, data, runs=300)
    assert np.random.random() == np.random.RandomState(5).random()
    assert (data == AGES).all()


@pytest.mark.parametrize("unit", [5e-324, 1e-305, 1e306])
def test_outputs_at_the_ends_of_the_doubles_are_judged(unit):
    def release(values, rng, scale):
        return (min(len(values), 3) + round(rng.laplace(scale=scale))) * unit

    correct = audit(release, arguments={"scale": 2}, runs=1500)
    assert correct.verdict is Verdict.NOT_REFUTED
    # Numbers closer than rounding errors are left to --floating-point.
    thin = audit(release, arguments={"scale": 0.2}, runs=1500)
    assert (thin.verdict is Verdict.VIOLATED) == (unit > 1)


@pytest.mark.parametrize("data", [[0, 5e-324], [-1.7e308, 1.7e308]])
def test_data_at_the_ends_of_the_doubles_is_a_starting_point(data):
    assert audit(count, data, runs=1500).verdict is Verdict.NOT_REFUTED


def test_work_that_depends_on_a_record_fails_the_timing_attack_only():
    def release(values, rng):
        if (values > 95).any():
            time.sleep(0.002)
        return len(values) + rng.laplace(scale=2)

    options = {"neighbour": np.append(AGES, 99), "runs": 1200, "confidence": 0.999}
    assert [finding.cause for finding in audit(release, timing=True, **options).findings] == [
        "timing"
    ]
    assert audit(release, **options).verdict is Verdict.NOT_REFUTED


def test_equal_work_passes_the_timing_attack():
    claim = Claim(epsilon=1, neighbours="replace")
    report = audit(count, claim=claim, timing=True, neighbour=[99, *AGES[1:]], confidence=0.999)
    assert report.verdict is Verdict.NOT_REFUTED


def test_a_fitted_scikit_learn_model_is_an_output():
    from sklearn.preprocessing import MinMaxScaler

    report = audit(
        lambda values: MinMaxScaler().fit(values[:, None]),
        claim=Claim(1, neighbours="replace"),
        runs=400,
    )
    assert report.verdict is Verdict.VIOLATED
    assert report.findings[0].measurement.attack.startswith("output.")


def test_a_private_model_is_not_accused_for_its_bookkeeping():
    diffprivlib = pytest.importorskip("diffprivlib")

    def release(values):
        scaler = diffprivlib.models.StandardScaler(
            epsilon=1, bounds=(0, 100), with_std=False, accountant=diffprivlib.BudgetAccountant()
        )
        return scaler.fit(values[:, None])

    report = audit(release, claim=Claim(1, neighbours="replace"), runs=800, confidence=0.999)
    assert report.verdict is Verdict.NOT_REFUTED


def test_opendp_passes_the_floating_point_attack():
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.l1_distance(T=float)
    noise = dp.m.make_laplace(*space, scale=1.0)

    def textbook(answers, size, rng):
        return answers[0] + rng.laplace(size=size)

    options = {"floating_point": True, "runs": 8000, "confidence": 0.9999}
    claim = Claim(epsilon=1, neighbours="one-answer")
    safe = audit(lambda answers, size: noise([answers[0]] * size), [1], claim, **options)
    assert safe.verdict is Verdict.NOT_REFUTED
    assert audit(textbook, [1], claim, **options).findings[0].cause == "floating-point"


def test_a_target_that_fails_on_the_users_data_is_bad_input():
    with pytest.raises(TargetError, match="ZeroDivisionError"):
        audit(lambda values: 1 // 0)


def test_a_target_that_runs_out_of_budget_is_not_cleared():
    calls = itertools.count()

    def release(values, rng):
        if next(calls) > 30:
            raise RuntimeError("budget spent")
        return values.sum()

    with pytest.raises(TargetError, match="keeps state"):
        audit(release)


def test_an_audit_error_inside_the_target_is_never_an_output():
    def release(values):
        if len(values) != len(AGES):
            raise AuditError("the process died")
        return 0.0

    with pytest.raises(AuditError, match="the process died"):
        audit(release)


def test_a_batch_of_the_wrong_length_is_explained():
    with pytest.raises(TargetError, match="parameter `size`"):
        audit(lambda values, size=5: 1.0)


def test_outputs_that_share_noise_within_a_batch_are_no_evidence():
    def release(values, size, rng):
        return len(values) + rng.laplace() + rng.laplace(scale=0.01, size=size)

    with pytest.raises(TargetError, match="not independent"):
        audit(release, runs=100_000)


def test_a_size_that_the_user_binds_is_an_ordinary_argument():
    report = audit(
        lambda values, size, rng: len(values) + rng.laplace(scale=size), arguments={"size": 0.2}
    )
    assert report.verdict is Verdict.VIOLATED


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": []}, "no rows"),
        ({"data": {"a": 1}}, "one record to a row"),
        ({"bounds": (5, 1)}, "must be below"),
        ({"bounds": (0, float("nan"))}, "two finite numbers"),
        ({"runs": 3}, "at least 20"),
        ({"claim": Claim(epsilon=1, unit="person")}, "not a column"),
        ({"claim": Claim(epsilon=1, neighbours="one-answer"), "data": zoo.PEOPLE}, "one numeric"),
        ({"claim": None}, "Give a Claim"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(InputError, match=words):
        audit(count, **options)


def test_a_gap_of_the_users_table_is_named_as_the_cause_and_replays():
    def release(values, rng):
        return total(values) + rng.laplace(scale=100)

    report = audit(release, data := np.append(AGES, np.nan))
    assert [finding.cause for finding in report.findings] == ["missing-values"]
    assert replay(report, release, data, seed=1, workers=1).findings[0].cause == "missing-values"


def thirty_counts(ages, size, rng, exact=None):
    noise = rng.laplace(0, 30 / 8, (size, 30))
    if exact is not None:
        noise[:, exact] = 0
    return (ages[:, None] >= np.arange(20, 80, 2)).sum(axis=0) + noise


def test_an_exact_output_is_named_with_the_runs_that_settle_it():
    claim, broken = Claim(epsilon=8), {"exact": 17}
    report = audit(thirty_counts, claim=claim, arguments=broken, black_box=True)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "output[17] told the tables apart, with no noise" in report.details["inconclusive"][0]
    runs = report.details["runs_needed"]
    assert f"{runs:,} runs" in " ".join(str(report).split())
    (finding,) = audit(
        thirty_counts, claim=claim, arguments=broken, runs=runs, black_box=True
    ).findings
    assert "no noise at all in output[17]" in finding.message
    assert (
        audit(thirty_counts, claim=claim, runs=runs, black_box=True).verdict is Verdict.NOT_REFUTED
    )


def test_correct_noise_that_is_nearly_always_zero_is_not_accused():
    def release(values, size, rng):
        return len(values) + np.subtract(*rng.geometric(1 - np.exp(-8), (2, size)))

    options = {"claim": Claim(epsilon=8), "confidence": 0.999, "black_box": True}
    early = audit(release, runs=600, **options)
    assert early.verdict is Verdict.INCONCLUSIVE
    later = audit(release, runs=early.details["runs_needed"], **options)
    assert later.verdict is Verdict.NOT_REFUTED


@pytest.mark.parametrize(
    ("reading", "verdict"),
    [
        (lambda values, state: state.append(len(values)) or sum(state), "inconclusive"),
        (lambda values, state: state.append(1) or len(state) + total(values), "inconclusive"),
        (lambda values, state: time.time() + len(values), "inconclusive"),
        (lambda values, state: state.append(0.1) or sum(state), "not_refuted"),
        (lambda values, state: time.perf_counter_ns(), "not_refuted"),
    ],
    ids=["running total", "counter and sum", "clock and count", "budget spent", "clock"],
)
def test_what_rises_at_each_call_is_dropped_only_if_the_data_does_not_move_it(reading, verdict):
    state = []

    def release(values, rng):
        return {"count": len(values) + rng.laplace(scale=2), "serial": reading(values, state)}

    report = audit(release, runs=1000)
    assert report.verdict == verdict
    assert ("output['serial']" in str(report.details.get("inconclusive"))) == bool(report.exit_code)


def test_the_parts_of_the_output_that_are_not_read_are_listed_as_untested():
    calls = itertools.count()

    def untested(release):
        return " ".join(audit(release, runs=400).untested)

    assert "order of keys" in untested(zoo.batch_with_shuffled_keys)
    numbered = untested(lambda values, rng: {"n": len(values) + rng.laplace(), "i": next(calls)})
    assert "counter: output['i']." in numbered
    assert "order of keys" not in numbered


@pytest.mark.parametrize("name", ["keys_by_true_count", "keys_by_first_appearance"])
def test_an_order_of_keys_that_leaks_is_named_and_replays(name):
    animal = zoo.BROKEN[name]
    report = animal.audit(runs=4000)
    assert "The order of output.keys()" in report.findings[0].message
    assert "replace" not in report.findings[0].remedy
    assert replay(report, animal.release, animal.data, seed=2, workers=1).findings

    def fixed(values, rng):
        return dict(sorted(animal.release(values, rng).items()))

    assert replay(report, fixed, animal.data, seed=2, workers=1).verdict is Verdict.NOT_REFUTED


def test_the_plotted_roc_is_that_of_the_laplace_mechanism():
    def count(values, rng, size):
        return len(values) + rng.laplace(size=size)

    claim = Claim(epsilon=1)
    report = audit_mechanism(count, [1.0], claim, neighbour=[1.0, 2.0], runs=10**5, seed=0)
    measured = next(series for series in report.plots[0].series if series.label == "measured")
    assert len(measured.x) > 20
    assert measured.y == pytest.approx(laplace(1).tpr(measured.x), abs=0.03)


def test_a_regression_that_diverges_on_a_small_table_is_caught_though_it_overflows():
    diffprivlib = pytest.importorskip("diffprivlib")

    def release(ages):
        x = np.clip(ages, 0, 100)
        model = diffprivlib.models.LinearRegression(
            bounds_X=(0, 100),
            bounds_y=(0, 100),
            fit_intercept=False,
            accountant=diffprivlib.BudgetAccountant(),
        )
        return model.fit(x[:, None], x).coef_

    claim = Claim(epsilon=1, neighbours="replace")
    assert audit(release, claim=claim, runs=None, black_box=True).findings
