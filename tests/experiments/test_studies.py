"""What the studies must show, against closed forms and independent code."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from dpaudit.teaching import LaplaceMarginals
from experiments import estimates
from experiments.run import Run
from experiments.studies import (
    audit_vs_theory,
    averaging,
    defences,
    library_comparison,
    means,
    reconstruction,
    synthetic,
    tail_groups,
)
from experiments.studies.softmax_dpsgd import SoftmaxDpsgd


def quick_results(study, *index):
    return pd.DataFrame(study.measure(Run(quick=True, seed=0))).set_index(list(index))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_intervals_match_published_values():
    assert estimates.rate("a", [False] * 10)["a_high"] == pytest.approx(1 - 0.025**0.1)
    # Student's t with 3 degrees of freedom is 3.182.
    assert estimates.mean("a", [1, 2, 3, 4])["a_high"] == pytest.approx(4.554, abs=1e-3)


def test_averaging_wins_without_a_ledger_and_stalls_with_one():
    results = quick_results(averaging, "ledger", "queries")
    free, capped = results.loc[False], results.loc[True]
    assert capped.answers.max() == 10
    assert list(results.error_of_mean * np.sqrt(results.answers / 2)) == pytest.approx(
        [10] * len(results), rel=0.25
    )
    assert free.composed_bound[1] == pytest.approx(1 - math.exp(-0.05) / 2, abs=1e-3)
    assert free.claimed_bound[1] == pytest.approx(math.e / (1 + math.e))
    assert free.accuracy[1000] == pytest.approx(free.composed_bound[1000], abs=0.05)
    assert (free.verdict[1000], capped.verdict[1000]) == ("violated", "not_refuted")


def test_a_budget_stops_reconstruction_and_a_trail_does_not(monkeypatch):
    kept = {name: defences.DEFENCES[name] for name in ("none", "budget", "query trail")}
    monkeypatch.setattr(defences, "DEFENCES", kept)
    results = quick_results(defences, "defence")
    assert results.reconstruction["budget"] < math.e / (1 + math.e)
    assert results.reconstruction[["none", "query trail"]].min() > 0.9
    # Noise of scale 4 on three answers of range 40, and of scale 8 on the histogram.
    assert results.error["none"] == pytest.approx((3 * 4 + 8) / 4 / 40, rel=0.3)


def test_reconstruction_gains_from_exact_counts_and_not_from_a_total_budget():
    results = quick_results(reconstruction, "budget", "knows")
    per_query = results.loc["per query"]
    assert list(per_query.queries) == [7, 7, 15, 32, 58]
    # A borrower is in one cell of each two-way table that has been published.
    assert list(per_query.epsilon_per_person) == [0.5, 0.5, 0.5, 1.5, 2.0]
    assert per_query.baseline["that diabetes triples it"] > per_query.baseline["the overall rate"]
    assert results.gain["no noise", "and credit records"] > 0.05
    assert results.gain["in total"].abs().max() < 0.02


def test_diabetes_triples_the_simulated_hypertension(rng):
    patients = pd.concat(next(reconstruction.hospital(rng)).table for _ in range(60))
    rates = patients.groupby("diabetes").secret.mean()
    assert rates[1] / rates[0] == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize("clips", [True, False])
def test_the_softmax_step_is_autograds_clipped_gradient(clips, rng):
    x, y, weights = rng.normal(size=(12, 5)), rng.integers(3, size=12), rng.normal(size=(5, 3))
    total = np.zeros_like(weights)
    for features, label in zip(x, y, strict=True):
        leaf = torch.tensor(weights, requires_grad=True)
        (-(torch.tensor(features) @ leaf).log_softmax(0)[label]).backward()
        total += leaf.grad.numpy() / (max(1, float(leaf.grad.norm())) if clips else 1)
    trainer = SoftmaxDpsgd(3, 0.0, 0.1, 1, batch_size=10, learning_rate=2, clips=clips)
    assert trainer.step(weights, (x, y), rng) == pytest.approx(weights - 2 * total / 10)


def test_each_attack_on_dpsgd_clears_the_correct_twin_and_catches_a_broken_one(rng):
    records = audit_vs_theory.digits()
    trainer, claim = audit_vs_theory.calibrated(records, 2.0)
    attacks = [
        ("noise 10% low", audit_vs_theory.step_level, ()),
        ("noise over batch size", audit_vs_theory.one_run, (500,)),
        ("no clipping", audit_vs_theory.final_model, (48, 4)),
    ]
    for bug, attack, effort in attacks:
        correct, broken = (
            attack(one, records, claim, *effort, rng) for one in (trainer, trainer.with_bug(bug))
        )
        assert (correct.report.verdict, broken.report.verdict) == ("not_refuted", "violated")
        assert np.nanmax(correct.tprs - claim.curve.tpr(audit_vs_theory.FPRS)) < 0.1
        if attack is audit_vs_theory.step_level:
            assert correct.figures["epsilon_composed"] == pytest.approx(2, rel=0.05)


def test_both_calibrations_keep_the_promise_and_risk_needs_less_noise():
    records = audit_vs_theory.digits()
    trainer, _ = audit_vs_theory.calibrated(records, 1.0)
    by_epsilon, by_risk = audit_vs_theory.calibration(trainer, records, 1.0, repeats=2, seed=0)
    promised = 1e-5 + math.e * 0.01
    assert by_epsilon["allowed_tpr"] < by_risk["allowed_tpr"] <= promised
    assert by_risk["allowed_tpr"] == pytest.approx(promised, rel=0.01)
    assert by_risk["noise_multiplier"] < by_epsilon["noise_multiplier"]
    assert min(by_risk["accuracy"], by_epsilon["accuracy"]) > 0.8


@pytest.mark.parametrize(
    ("module", "mean", "seeded"),
    [
        ("numpy", means.textbook, True),
        ("diffprivlib", means.diffprivlib, True),
        ("opendp", means.opendp, False),
        # Half of ε on a sum around the middle of the range comes to the same scale.
        ("pydp", means.python_dp, False),
    ],
)
def test_each_library_gets_the_epsilon_and_bounds_that_were_meant(module, mean, seeded, rng):
    pytest.importorskip(module)
    data, seeding = np.tile([0.0, 100.0], 100), {"rng": rng} if seeded else {}
    for upper, width in ((160.0, 160), (None, 100)):
        released = mean(data, size=1500, epsilon=2.0, lower=0.0, upper=upper, **seeding)
        # Over five standard errors, since two of the libraries take no seed.
        assert np.abs(released - 50).mean() == pytest.approx(width / (200 * 2), rel=0.25)


def test_only_the_fixed_bound_passes_the_audit(rng):
    library, weights = means.Library("", means.textbook), library_comparison.weights(100, rng)
    fixed, from_data = (
        library_comparison.audit(library, weights, (0.0, 200.0), upper, 20_000, rng)["verdict"]
        for upper in (200.0, None)
    )
    assert (fixed, from_data) == ("not_refuted", "violated")


@pytest.mark.skipif(shutil.which("Rscript") is None, reason="R is not installed")
def test_the_r_mean_has_sensitivity_one_over_n_and_is_violated(rng):
    run, data = Run(quick=True, seed=0), np.array([-5.0, 10.0, 20.0, 1e3])
    for library in means.in_r(run):
        assert ("formula" in library.name) == bool(run.skipped) == ("diffpriv" not in run.versions)
        for upper, centre in ((50.0, 20.0), (None, 257.5)):
            released = library.mean(data, size=1000, rng=rng, epsilon=0.5, lower=0.0, upper=upper)
            assert np.abs(released - centre).mean() == pytest.approx(1 / (4 * 0.5), rel=0.1)
        weights = library_comparison.weights(100, rng)
        judged = library_comparison.audit(library, weights, (0.0, 200.0), 200.0, 1000, rng)
        assert judged["verdict"] == "violated"
    assert "R" in run.versions


def test_a_noisy_histogram_costs_each_group_the_scale_over_its_count(rng):
    people = tail_groups.simulate(20_000, rng)
    everyone, *groups = tail_groups.histogram_errors(people, 4000, 0.5, 2000, rng)
    assert [group["share"] for group in groups] == pytest.approx(tail_groups.SHARES, rel=0.2)
    for group in groups:
        assert group["relative_error"] == pytest.approx(2 / 0.5 / (4000 * group["share"]), rel=0.1)
    assert everyone["relative_error"] == pytest.approx(4 * 2 / 0.5 / 4000, rel=0.1)


def test_dpsgd_costs_a_small_group_more_than_the_average(rng):
    people = tail_groups.simulate(20_000, rng)
    pool, tested = people.take(slice(10_000)), people.take(slice(10_000, None))
    effort = replace(tail_groups.QUICK, epsilons=(1.0,), learning_rates=(0.06,), steps=300)
    rows = pd.DataFrame(tail_groups.training_costs(pool, tested, 4000, effort, rng))
    lost = rows.set_index("group").accuracy_lost
    assert rows.accuracy_without_privacy[0] > 0.9
    assert lost["C"] > lost[tail_groups.EVERYONE] + 0.05


def test_synthetic_utility_is_the_total_variation_distance(rng):
    real = pd.DataFrame({"a": ["x", "y"] * 100, "b": ["x"] * 150 + ["y"] * 50})
    holdout = pd.DataFrame({"a": ["x"] * 110 + ["y"] * 90, "b": ["y"] * 50 + ["x"] * 150})
    found = synthetic.tables_alone(lambda table, _: table.assign(a="x"), real, holdout, 2, rng)
    assert found["marginal_distance"] == pytest.approx((0.5 + 0) / 2)
    assert found["holdout_marginal_distance"] == pytest.approx((0.05 + 0) / 2)


def test_the_targeted_attack_tells_a_generator_from_its_broken_twin(rng):
    real = pd.DataFrame(rng.choice(["x", "y"], (100, 6)), columns=list("abcdef"))
    generator = LaplaceMarginals({name: ["x", "y"] for name in real}, 1.0, rows=100)
    verdicts = [
        synthetic.targeted_attack(one, real, 1800, rng)["verdict"]
        for one in (generator, generator.broken_twin())
    ]
    assert verdicts == ["not_refuted", "violated"]
