import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pytest
import torch

from dpaudit import Claim, InputError, TargetError, audit_step, theory
from dpaudit.audit.runtime.clock import Interrupted

SIGMA, WIDTH = 1.2, 3000
CLAIM = Claim(dpsgd=(SIGMA, 0.05, 100), delta=1e-5)
RECORDS = np.random.default_rng(0).normal(size=(100, WIDTH))


def clipped_sum(batch):
    return (batch / np.maximum(1, np.linalg.norm(batch, axis=1, keepdims=True))).sum(axis=0)


def noisy_step(sigma):
    def step(weights, batch, rng):
        return weights - (clipped_sum(batch) + rng.normal(0, sigma, WIDTH)) / 5

    return step


def audit(step, parameters=None, claim=CLAIM, seed=1, **options):
    parameters = np.zeros(WIDTH) if parameters is None else parameters
    return audit_step(step, parameters, RECORDS, claim, seed=seed, **options)


def causes(report):
    return [finding.cause for finding in report.findings]


def test_a_step_that_meets_its_claim_exactly_is_seldom_accused():
    verdicts = [audit(noisy_step(SIGMA), seed=seed).verdict for seed in range(40)]
    assert verdicts.count("not_refuted") >= 38
    assert "inconclusive" not in verdicts


def test_noise_that_is_10_percent_low_is_always_found():
    assert all(causes(audit(noisy_step(0.9 * SIGMA), seed=seed)) == ["noise"] for seed in range(3))


def test_the_game_confirms_a_larger_fault_with_error_rates():
    (finding,) = audit(noisy_step(0.6 * SIGMA)).findings
    assert finding.measurement.tpr_interval[0] > finding.measurement.allowed_tpr


@pytest.mark.parametrize(("sigma", "verdict"), [(SIGMA, "not_refuted"), (1.1, "violated")])
def test_an_epsilon_claim_is_turned_into_the_least_noise(sigma, verdict):
    claim = Claim(theory.dpsgd(SIGMA, 0.05, 100).epsilon(1e-5), 1e-5)
    assert audit(noisy_step(sigma), claim=claim, sample_rate=0.05, steps=100).verdict == verdict


@pytest.mark.parametrize(("sigma", "expected"), [(SIGMA, []), (0.8, ["noise"])])
def test_adam_state_and_an_average_are_not_counted_twice(sigma, expected):
    def step(state, batch, seed):
        gradient = clipped_sum(batch) + np.random.default_rng(seed).normal(0, sigma, WIDTH)
        mean, square = (
            0.9 * state["mean"] + 0.1 * gradient,
            0.99 * state["square"] + 0.01 * gradient**2,
        )
        weights = state["weights"] - 0.01 * mean / (np.sqrt(square) + 1e-8)
        average = 0.9 * state["average"] + 0.1 * weights
        return {"weights": weights, "mean": mean, "square": square, "average": average}

    report = audit(step, dict.fromkeys(["weights", "mean", "square", "average"], np.zeros(WIDTH)))
    assert causes(report) == expected
    assert report.verdict != "inconclusive"


@pytest.mark.parametrize(
    "after",
    [
        np.sign,
        lambda g: g / np.linalg.norm(g),
        lambda g: np.clip(g, -1, 1),
        lambda g: g * (np.abs(g) > 2),
        lambda g: np.convolve(g, np.ones(5), "same"),
        lambda g: g * np.linspace(0.1, 3, WIDTH),
    ],
)
def test_work_done_after_the_noise_is_never_accused(after):
    def step(weights, batch, rng):
        return weights - after(clipped_sum(batch) + rng.normal(0, SIGMA, WIDTH))

    assert causes(audit(step)) == []


def test_a_key_that_is_never_split_repeats_its_noise():
    def step(weights, batch):
        return weights - clipped_sum(batch) - np.random.default_rng(0).normal(0, SIGMA, WIDTH)

    assert causes(audit(step)) == ["randomness"]


def test_a_step_that_gives_up_on_a_large_loss_is_found():
    def step(weights, batch, rng):
        return weights if np.square(batch).mean() > 5 else noisy_step(SIGMA)(weights, batch, rng)

    (finding,) = audit(step).findings
    assert finding.cause == "noise"
    assert "skipped" in finding.message


def test_a_step_that_gives_up_on_overflow_is_not_accused():
    def step(weights, batch, rng):
        finite = np.isfinite(np.exp(batch)).all()
        return noisy_step(SIGMA)(weights, batch, rng) if finite else weights

    report = audit(step)
    assert report.verdict == "not_refuted"
    assert any("skipped step" in line for line in report.untested)


def test_a_step_that_gives_up_on_its_noisy_gradient_is_not_accused():
    def step(weights, batch, rng):
        after = noisy_step(SIGMA)(weights, batch, rng)
        return weights if np.linalg.norm(after - weights) > 13.5 else after

    assert [causes(audit(step, seed=seed)) for seed in range(5)] == [[]] * 5


def test_a_mean_before_clipping_is_found_in_a_crowd():
    """Among 8 copies of a row, its opposite moves the sum by nearly twice the clip norm."""

    def step(weights, batch, rng):
        return noisy_step(SIGMA)(weights, batch * 8 / WIDTH**0.5 / len(batch), rng)

    (finding,) = audit(step, claim=Claim(gdp=1.3 / SIGMA)).findings
    assert finding.cause == "clipping"
    assert SIGMA / 2 < finding.witness["noise_multiplier"] < SIGMA / 1.3


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("sigma", "expected"), [(SIGMA, []), (0.8 * SIGMA, ["noise"])])
def test_other_precisions_are_judged_alike(kind, sigma, expected):
    def step(weights, batch):
        batch = batch / batch.float().norm(dim=1, keepdim=True).clamp(min=1).to(kind)
        return weights - (batch.sum(dim=0) + sigma * torch.randn_like(weights)) / 5

    weights, records = torch.zeros(WIDTH, dtype=kind), torch.tensor(RECORDS, dtype=kind)
    report = audit_step(step, weights, records, CLAIM, seed=1)
    assert causes(report) == expected
    assert report.verdict != "inconclusive"


def test_a_statistic_beside_the_weights_is_named():
    def step(state, batch, rng):
        return noisy_step(SIGMA)(state[0], batch, rng), 0.9 * state[1] + batch.mean(axis=0)

    (finding,) = audit(step, (np.zeros(WIDTH), np.zeros(WIDTH))).findings
    assert finding.cause == "unprotected-state"
    assert "parameters[1]" in finding.message


def test_tensors_changed_in_place_and_the_callers_random_state_are_left_alone():
    def step(weights, batch):
        return weights.sub_(torch.tensor(clipped_sum(batch)) + SIGMA * torch.randn(WIDTH))

    weights, state, draw = torch.zeros(WIDTH), torch.get_rng_state(), torch.randn
    assert audit(step, weights).verdict == "not_refuted"
    assert not weights.any()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.randn is draw


def test_bad_input_and_a_failing_step_are_explained():
    with pytest.raises(InputError, match="sample_rate and steps"):
        audit(noisy_step(SIGMA), claim=Claim(1, 1e-5))
    with pytest.raises(InputError, match="sample_rate must"):
        audit(noisy_step(SIGMA), claim=Claim(gdp=1), sample_rate=5)
    with pytest.raises(InputError, match="return the new parameters"):
        audit(lambda weights, batch: None)
    with pytest.raises(InputError, match="same length"):
        audit_step(noisy_step(SIGMA), np.zeros(3), (RECORDS, RECORDS[:5]), CLAIM)
    with pytest.raises(TargetError, match="ZeroDivisionError"):
        audit(lambda weights, batch: 1 / 0)


@pytest.mark.parametrize(
    ("count", "expected"),
    [(lambda batch: 1, []), (lambda batch: (batch[:, :9] > 0).sum(), ["unprotected-state"])],
)
def test_whole_numbers_in_the_state_are_released_too(count, expected):
    def step(state, batch, rng):
        return noisy_step(SIGMA)(state[0], batch, rng), state[1] + count(batch)

    report = audit(step, (np.zeros(WIDTH), 0))
    assert causes(report) == expected
    assert report.verdict != "inconclusive"


def test_one_draw_for_a_whole_tensor_is_not_taken_for_noise_that_links_steps():
    def step(weights, batch, rng):
        return weights - clipped_sum(batch) - rng.normal(0, SIGMA)

    report = audit_step(step, np.zeros(30), RECORDS[:, :30], CLAIM, seed=1)
    assert causes(report) == ["randomness"]


@dataclass(frozen=True)
class State:
    layers: dict
    mean: np.ndarray
    name: str = "model"


@pytest.mark.parametrize("leaks", [False, True])
def test_parameters_in_a_dataclass(leaks):
    def step(state, batch, rng):
        weights = noisy_step(SIGMA)(state.layers["weights"], batch, rng)
        return replace(state, layers={"weights": weights}, mean=state.mean + leaks * batch.mean())

    report = audit(step, State({"weights": np.zeros(WIDTH)}, np.zeros(1)))
    assert report.verdict == ("violated" if leaks else "not_refuted")
    for finding in report.findings:
        assert finding.witness["tensors"] == ["parameters.mean"]
        assert finding.location.code == "def step(state, batch, rng):"


def test_a_numpy_step_does_not_import_torch():
    code = """
import sys, numpy as np, dpaudit
step = lambda weights, batch, rng: weights + np.sign(batch).sum(0) + rng.normal(0, 1, 50)
report = dpaudit.audit_step(step, np.zeros(50), np.eye(50) - 0.5, dpaudit.Claim(gdp=1), seed=1)
print(report.verdict, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"violated", b"False"]


@pytest.mark.parametrize(("sigma", "verdict"), [(SIGMA, "inconclusive"), (0.5, "violated")])
def test_ctrl_c_gives_the_report_that_the_probes_so_far_support(sigma, verdict):
    calls = count()

    def step(weights, batch, rng):
        if next(calls) == 80:
            signal.raise_signal(signal.SIGINT)
        return noisy_step(sigma)(weights, batch, rng)

    with pytest.raises(Interrupted) as stop:
        audit(step, time_limit=1e6)
    assert stop.value.report.verdict == verdict
