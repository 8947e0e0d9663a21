from itertools import accumulate

import pytest
import torch

from dpaudit.attacks.gradients.plan import QUICK_STEP, SLOW_STEP, VERY_SLOW_STEP, effort_for
from dpaudit.audit.training.watch.points import Workload

DIGITS = torch.zeros(64, 64), torch.zeros(64, dtype=torch.int64)


def effort(monkeypatch, batch, seconds, trained=2_000, weights=2_000):
    clock = accumulate(tick for step in seconds for tick in (0, step))
    monkeypatch.setattr("time.process_time", clock.__next__)
    workload = Workload()
    workload.trained, workload.weights = trained, weights
    for _ in seconds:
        workload.batch_handed(batch, 64)
        workload.step_ended()
    return effort_for(trained, workload.seconds)


@pytest.mark.parametrize("seconds", [[0.003] * 5, [0.2] * 5, [3.0] * 5, [9], [9, 9, 0.003, 9, 9]])
def test_a_slow_machine_or_a_slow_start_does_not_change_the_effort(monkeypatch, seconds):
    assert effort(monkeypatch, DIGITS, seconds) is QUICK_STEP


def test_large_inputs_and_frozen_layers_count_whatever_the_clock_says(monkeypatch):
    assert effort(monkeypatch, torch.zeros(64, 3, 32, 32), [0.001]) is SLOW_STEP
    tokens = {"input_ids": torch.zeros(64, 128, dtype=torch.int64)}
    assert effort(monkeypatch, tokens, [0.001], weights=66_000_000) is VERY_SLOW_STEP
