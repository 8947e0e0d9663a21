from dataclasses import replace

import numpy as np
import pytest

from dpaudit.attacks.gradients.plan import QUICK_STEP, ProbePlan
from dpaudit.attacks.gradients.probe import probe_step
from dpaudit.attacks.gradients.step import ChannelKind, StepChannel, Update

RECORDS = np.random.default_rng(0).normal(size=(200, 204)) * np.repeat([1, 5], [200, 4])
TENSORS = {"weight": slice(200)} | {f"bias {n}": slice(200 + n, 201 + n) for n in range(4)}


@pytest.mark.parametrize("rule", [lambda g: np.round(g / 2), np.sign], ids=["rounding", "sign"])
def test_weights_that_move_on_a_coarse_grid_do_not_inflate_mu(rule):
    """As at the end of OneCycleLR, and in Adam's first step. The true μ is 1."""

    def step(batch, seed):
        rows = [*RECORDS[list(batch.rows)]]
        if batch.canary is not None:
            rows += batch.canary.alter([RECORDS[batch.canary.row]], []) * batch.copies
        gradient = sum(row / max(1, np.linalg.norm(row)) for row in rows)
        gradient += np.random.default_rng(seed).normal(size=204)
        update = Update()
        for name, part in TENSORS.items():
            update[StepChannel(ChannelKind.GRADIENT, name)] = gradient[part]
            update[StepChannel(ChannelKind.WEIGHT, name)] = rule(gradient[part])
        return update

    effort = replace(QUICK_STEP, most_draws=40, most_games=0, climbs=0, canaries=4)
    plans = [ProbePlan(len(RECORDS), 4, effort, level=0.01, seed=seed) for seed in range(40)]
    assert all(0.9 < probe_step(step, plan, bool).effect.mu_lower < 1.01 for plan in plans)
