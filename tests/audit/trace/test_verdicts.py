"""Each program's true ε is known from its construction, so every figure has a truth to meet."""

import itertools
import random

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, Report, Verdict, audit_mechanism, replay
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.trace import runs as traced_runs
from tests.audit.trace import cases, programs
from tests.audit.trace.cases import AGES, EXCESS, audit

EPSILONS = (0.1, 1, 8, 20)
# The zoo has every program at every ε.
RELEASES = [
    *((cases.pure, programs.laplace_sum, epsilon) for epsilon in EPSILONS),
    *((cases.gaussian, programs.gaussian_counts, epsilon) for epsilon in EPSILONS),
    *zip(itertools.repeat(cases.pure), cases.PURE[1:], itertools.cycle(EPSILONS)),
    (cases.pure, programs.two_coins, 20),
    (cases.pure, programs.signed_exponential, 20),
    (cases.gaussian, programs.gaussian_sum, 20),
    (cases.gaussian, programs.gaussian_shares, 8),
]


@pytest.fixture
def unsampled(monkeypatch):
    """For a pass that the trace alone must give."""
    monkeypatch.setattr("dpaudit.audit.mechanism.audit.attack_games", lambda *_: [])


@pytest.mark.parametrize(
    ("run", "release", "epsilon"), RELEASES, ids=lambda value: getattr(value, "__name__", value)
)
def test_three_percent_too_much_is_refuted_and_the_exact_twin_cleared(
    run, release, epsilon, unsampled
):
    broken, correct = run(release, epsilon, EXCESS), run(release, epsilon, 1.0)
    (finding,) = broken.findings
    assert finding.basis == "claim" and finding.measurement.computed
    assert finding.measurement.tpr > finding.measurement.allowed_tpr
    assert epsilon * 1.01 < broken.epsilon_lower <= epsilon * EXCESS
    assert finding.location.file == "tests/audit/trace/programs.py"
    assert "rng." in finding.location.code or "random" in finding.location.code
    assert correct.verdict is Verdict.NOT_REFUTED
    assert correct.details["bill"]["epsilon"] == pytest.approx(epsilon, rel=0.01)


@pytest.mark.parametrize("delta", [1e-5, 1e-10])
def test_twice_the_delta_is_refuted_and_the_exact_twin_cleared(delta):
    (finding,) = cases.lone_keys(delta, 2).findings
    assert finding.cause == "domain" and "threshold" in finding.remedy
    assert 1.9 * delta < finding.measurement.tpr <= 2 * delta
    correct = cases.lone_keys(delta, 1)
    assert correct.verdict is Verdict.NOT_REFUTED
    assert correct.details["bill"]["delta_of_new_keys"] == pytest.approx(delta, rel=0.05)


def test_a_law_must_hold_in_the_rare_branch_of_a_coin_that_it_ignores(unsampled):
    assert cases.pure(programs.two_coins, 20, EXCESS, seed=2).verdict is Verdict.VIOLATED
    assert cases.pure(programs.two_coins, 20, 1.0, seed=2).verdict is Verdict.NOT_REFUTED


@pytest.mark.parametrize("release", cases.DERIVED, ids=lambda release: release.__name__)
def test_figures_that_are_derived_from_noise_in_two_halves_are_billed(release, unsampled):
    epsilon = cases.DERIVED[release]
    correct, broken = (cases.derived(release, excess) for excess in (1.0, EXCESS))
    assert (correct.verdict, broken.verdict) == (Verdict.NOT_REFUTED, Verdict.VIOLATED)
    assert correct.details["bill"]["epsilon"] == epsilon
    assert all("Laplace" in row["distribution"] for row in correct.details["bill"]["places"])


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_ratio_is_billed_where_the_noise_passes_through_a_column(library, unsampled):
    tables = pytest.importorskip(library)

    def release(ages, rng, share):
        first, second = (tables.Series(rng.laplace(0, 2 * share, 1)) for _ in "ab")
        table = tables.DataFrame({"n": [len(ages)], "old": [(ages > 60).sum()]})
        if library == "pandas":
            count, old = table.n + first, table.old + second
        else:
            count, old = table.select(tables.col("n") + first)["n"], table["old"] + second
        return count[0], old[0] / count[0]

    correct, broken = (audit(release, cases.ONE, share=share) for share in (1.0, 1 / EXCESS))
    assert (correct.verdict, correct.details["bill"]["epsilon"]) == (Verdict.NOT_REFUTED, 1)
    assert (broken.verdict, broken.details["bill"]["epsilon"]) == (Verdict.VIOLATED, EXCESS)


def test_an_exact_column_is_traced_to_the_line_that_computes_it():
    def release(ages, rng):
        noisy = programs.histogram(ages) + rng.laplace(size=4)
        table = pd.DataFrame({"old": (ages > 60).astype(int), "any": 1})
        totals = table.sum()
        decoy = np.array([len(ages), 0, 7])
        return {"noisy": noisy, "totals": totals.to_dict(), "parts": len(decoy)}

    assert audit(release, cases.ONE).findings[0].location.code == "totals = table.sum()"


def test_a_replaced_record_is_moved_from_one_bin_of_a_closed_range_to_another(unsampled):
    def release(table, rng, share):
        sums = table[["a", "b", "c"]].clip(0, 100).sum() + rng.laplace(0, 100, 3)
        return sums, np.histogram(table.d, 8, (20, 90))[0] + rng.laplace(0, 2 * share, 8)

    table = pd.DataFrame(AGES.reshape(-1, 4), columns=list("abcd"))
    claim = Claim(4, neighbours="replace")
    correct, broken = (audit(release, claim, data=table, share=share) for share in (1.0, 0.8))
    assert (correct.verdict, correct.details["bill"]["epsilon"]) == (Verdict.NOT_REFUTED, 4)
    assert broken.verdict is Verdict.VIOLATED
    assert broken.details["bill"]["epsilon"] == pytest.approx(4.25, rel=0.005)


def test_a_cap_that_follows_a_shuffle_is_tried_on_a_person_who_fills_it(unsampled):
    correct, broken = cases.capped(("person",)), cases.capped(("person", "shop"))
    assert (correct.verdict, correct.details["bill"]["epsilon"]) == (Verdict.NOT_REFUTED, 4)
    assert (broken.verdict, broken.details["bill"]["epsilon"]) == (Verdict.VIOLATED, 12)


def test_a_cell_that_is_hidden_by_its_true_count_is_told_from_a_low_threshold():
    def release(ages, rng):
        counts = dict(enumerate(programs.histogram(ages)))
        noisy = {cell: count + rng.laplace(0, 0.1) for cell, count in counts.items()}
        return {cell: noisy[cell] for cell in counts if counts[cell] >= 5}

    (finding,) = audit(release, Claim(epsilon=10)).findings
    assert finding.cause == "domain" and "with no noise" in finding.message


def test_discrete_gaussian_noise_by_choice():
    claim, noise = Claim(1, 1e-6), programs.sigma(1, 1e-6)
    assert audit(programs.discrete_gaussian, claim, noise=noise / 1.05).verdict == "violated"
    assert audit(programs.discrete_gaussian, claim, runs=3000, noise=noise * 1.01).exit_code == 0


@pytest.fixture
def seeded_secrets(monkeypatch):
    """No audit's seed reaches the salts that some programs take from the system."""
    monkeypatch.setattr(random, "_urandom", random.Random(0).randbytes)


@pytest.mark.usefixtures("seeded_secrets")
@pytest.mark.parametrize("release", cases.OVERSTATED, ids=lambda release: release.__name__)
def test_what_a_naive_sum_overstates_is_never_accused(release, unsampled):
    claim = cases.OVERSTATED[release][0]
    assert not audit(release, claim, runs=2500).findings


@pytest.mark.usefixtures("seeded_secrets")
@pytest.mark.parametrize("release", cases.OVERSTATED, ids=lambda release: release.__name__)
def test_its_broken_twin_is_caught(release):
    assert cases.overstated(release, broken=True).verdict is Verdict.VIOLATED


@pytest.mark.parametrize("source", programs.SOURCES)
def test_each_source_of_noise_is_owned(source):
    def release(ages):
        return len(ages) + programs.SOURCES[source](1 / 8.3)

    report = audit(release, Claim(epsilon=8))
    assert 8.2 < report.epsilon_lower <= 8.3


@pytest.mark.parametrize("kind", ["normal", "randn_like", "Laplace"])
def test_torch_s_noise_is_owned(kind):
    import torch

    def release(ages):
        count = torch.tensor([float(len(ages))])
        if kind == "Laplace":
            return torch.distributions.Laplace(count, 1 / 8.3).sample()
        sigma = programs.sigma(8.3, 1e-6)
        return (
            torch.normal(count, sigma)
            if kind == "normal"
            else count + sigma * torch.randn_like(count)
        )

    report = audit(release, Claim(8, 1e-6))
    assert 8.2 < report.epsilon_lower <= 8.3
    assert report.findings[0].location.file == "tests/audit/trace/test_verdicts.py"


def test_a_record_is_found_that_is_in_every_count_at_once():
    def release(table, rng):
        tests = table.age < 25, table.hours > 50, table.job == "cook"
        return [test.sum() + rng.laplace(0, 3 / 8.3) for test in tests]

    table = pd.DataFrame({"age": AGES[:40], "hours": AGES[40:80], "job": cases.JOBS[:40]})
    assert audit(release, Claim(epsilon=8), data=table).epsilon_lower > 8.2


@pytest.mark.parametrize("edges", [lambda: (18, 37, 66, 91), lambda: np.arange(7) * 13 + 13])
def test_a_record_is_found_on_the_edge_of_two_bins(edges):
    def release(ages, rng):
        bins = itertools.pairwise(edges())
        return [
            ((low <= ages) & (ages <= high)).sum() + rng.laplace(0, 1 / 8) for low, high in bins
        ]

    assert audit(release, Claim(epsilon=8)).epsilon_lower > 15.9


def test_the_line_with_too_little_noise_is_named():
    def release(ages, rng):
        count = len(ages) + rng.laplace(0, 1 / 4)
        return count, programs.total(ages) + rng.laplace(0, 100 / 4.5)

    (finding,) = audit(release, Claim(epsilon=8)).findings
    assert finding.cause == "composition"
    assert finding.location.code.startswith("return count, programs.total")


def test_an_output_without_noise_is_refuted_at_any_epsilon():
    def release(ages, rng):
        return {"total": programs.laplace_sum(ages, rng, 20), "rows": len(ages)}

    (finding,) = audit(release, Claim(epsilon=20)).findings
    assert "output['rows'], which gets no noise" in finding.message
    assert finding.location.code.startswith('return {"total"')


def test_the_line_that_computes_an_output_without_noise_is_named():
    def release(ages, rng):
        count = len(ages) + rng.laplace(0, 2)
        old = int((ages > 60).sum())
        return {"count": count, "old": old, "sum": programs.laplace_sum(ages, rng, 0.5)}

    assert audit(release, cases.ONE).findings[0].location.code.startswith("old = ")


def test_noise_that_empty_cells_go_without_is_told_from_too_little():
    def release(ages, rng):
        return [count and count + rng.laplace() for count in programs.histogram(ages)]

    (finding,) = audit(release, cases.ONE).findings
    assert finding.cause == "sensitivity" and "on every path" in finding.remedy


@pytest.mark.parametrize("release", cases.DISGUISED, ids=lambda release: release.__name__)
def test_a_leak_behind_a_plain_mechanism_is_caught_and_billed_no_lower(release):
    report = audit(release, claim := cases.DISGUISED[release])
    total = report.details["bill"]["epsilon"]
    assert report.verdict is Verdict.VIOLATED
    assert not isinstance(total, float) or total > claim.epsilon


@pytest.mark.parametrize("release", cases.DISGUISED, ids=lambda release: release.__name__)
def test_the_trace_alone_clears_none_of_those_leaks(release, unsampled):
    assert audit(release, cases.DISGUISED[release]).exit_code != 0


def test_a_rare_thin_noise_is_measured_where_its_ratio_peaks():
    peak = (0.0025 / 0.01 + 0.9975) / (0.9975 / np.e)
    assert audit(programs.rarely_thin, cases.ONE).epsilon_lower == pytest.approx(np.log(peak), 0.01)


@pytest.mark.parametrize("release", cases.FAR_BRANCHES, ids=lambda release: release.__name__)
def test_a_path_that_only_a_long_table_takes_is_billed(release, unsampled):
    broken = cases.far_branch(release, EXCESS)
    assert broken.verdict is Verdict.VIOLATED
    assert broken.details["bill"]["epsilon"] == pytest.approx(EXCESS, rel=0.005)
    assert cases.far_branch(release, 1.0).verdict is Verdict.NOT_REFUTED


def test_a_costly_path_that_no_table_reaches_is_not_cleared(unsampled):
    report = audit(programs.second_count, cases.ONE, share=0.5, beyond=400_000)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "takes another path (tests/audit/trace/programs.py" in report.details["inconclusive"][0]


def test_a_target_whose_work_grows_with_a_noisy_count_is_not_pushed_far(unsampled):
    sizes = []

    def release(ages, rng):
        sizes.append(max(int(len(ages) + rng.laplace(0, 10)), 0))
        return np.ones(sizes[-1]).cumsum()

    audit(release, cases.ONE, runs=1000)
    assert 5000 < max(sizes) < 10_000


@pytest.mark.parametrize(
    ("release", "calls", "reason"),
    [(programs.second_count, 150, "traced all its pairs"), (programs.noisy_max, 2500, "sampling")],
)
def test_an_audit_that_is_stopped_before_it_knows_is_inconclusive(release, calls, reason):
    made = itertools.count()

    def stopping(ages, rng):
        if next(made) == calls:
            current_clock().deadline = 0
        return release(ages, rng)

    report = audit(stopping, cases.ONE)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert any(reason in doubt for doubt in report.details["inconclusive"])


def test_a_target_that_uses_the_size_is_held_to_a_removal_and_an_addition():
    def again(share):
        arguments = {"share": share}
        return replay(report, release, AGES, arguments=arguments, runs=3000, seed=2, workers=1)

    report = audit(release := programs.touched_by_the_size, cases.ONE, share=0.7)
    assert report.findings[0].basis == "premise"
    assert f"ε = {2 / 0.77:.4g} of 2" in report.findings[0].message
    assert again(0.7).findings and not again(1.0).findings


def test_two_whole_numbers_of_a_slow_target_are_added_up(monkeypatch):
    def release(ages, rng):
        count = max(int(len(ages) + rng.laplace(0, 1)), 0)
        return count, int(programs.total(ages) + rng.laplace(0, 100))

    monkeypatch.setattr(traced_runs, "_SLOW_SECONDS", -1)
    report = audit(release, Claim(epsilon=1))
    assert report.verdict is Verdict.VIOLATED and report.runs <= 50


def test_noise_that_is_cut_off_is_refuted():
    def release(ages, rng):
        return len(ages) + np.clip(rng.laplace(0, 1 / 8), -2, 2)

    (finding,) = audit(release, Claim(epsilon=8)).findings
    assert "cut off" in finding.message
    # The attack cuts halfway between the two tables' ends, at a noise of 1.5.
    assert finding.measurement.tpr == pytest.approx(np.exp(-12) / 2, rel=0.02)


def test_an_order_of_keys_from_the_data_is_to_be_sorted():
    def release(ages, rng):
        counts = {"young": (ages < 50).sum(), "old": (ages >= 50).sum()}
        return {key: counts[key] + rng.laplace(0, 0.1) for key in sorted(counts, key=counts.get)}

    (finding,) = audit(release, Claim(epsilon=10)).findings
    assert finding.cause == "domain" and finding.remedy.startswith("Sort the keys")


def test_pure_epsilon_is_refuted_where_its_event_is_too_rare_for_a_float():
    def release(ages, rng):
        return len(ages) + rng.laplace(0, 5000 / 1.03, 5000)

    assert audit(release, Claim(epsilon=1)).verdict is Verdict.VIOLATED


def test_many_gaussian_values_with_unlike_moves_are_added_up():
    weights = np.linspace(1, 2, 2000) / np.linalg.norm(np.linspace(1, 2, 2000))

    def release(ages, rng):
        return len(ages) * weights + rng.normal(0, programs.sigma(1.03, 1e-6), 2000)

    assert 1.02 < audit(release, Claim(1, 1e-6)).epsilon_lower <= 1.03


@pytest.mark.parametrize("excess", [1.0, EXCESS])
@pytest.mark.parametrize("release", [programs.thirty_counts, programs.rounded_and_clamped])
def test_a_slow_target_gets_its_verdict_within_50_calls(release, excess, monkeypatch):
    monkeypatch.setattr(traced_runs, "_SLOW_SECONDS", -1)
    report = cases.pure(release, 8, excess)
    assert report.verdict == ("violated" if excess > 1 else "not_refuted")
    assert report.runs <= 50


def test_the_runs_grow_with_neither_epsilon_nor_the_inverse_of_delta():
    runs = {cases.pure(programs.laplace_sum, epsilon, EXCESS).runs for epsilon in (0.1, 20)}
    assert len(runs) == len({cases.lone_keys(delta, 2).runs for delta in (1e-5, 1e-10)}) == 1


def test_a_traced_finding_replays_and_its_fix_passes():
    report = cases.pure(programs.thirty_counts, 8, EXCESS)
    saved = Report.from_dict(report.to_dict())
    assert saved.findings == report.findings

    def again(epsilon):
        arguments = {"epsilon": epsilon}
        return replay(saved, programs.thirty_counts, AGES, arguments=arguments, seed=2, workers=1)

    assert again(8 * EXCESS).findings[0].location == report.findings[0].location
    assert again(8).verdict is Verdict.NOT_REFUTED


def test_black_box_traces_nothing():
    options = {"arguments": {"epsilon": 8}, "runs": 300, "seed": 1, "workers": 1}
    report = audit_mechanism(programs.laplace_sum, AGES, Claim(8), black_box=True, **options)
    assert report.verdict is Verdict.INCONCLUSIVE and "bill" not in report.details


def test_gaussian_noise_never_clears_a_claim_without_delta():
    report = audit(programs.gaussian_sum, Claim(epsilon=1), runs=1000, noise=30)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "Claim a δ" in report.details["inconclusive"][0]
