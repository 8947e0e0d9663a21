"""Networks that draw their own initial weights."""

from functools import partial

import numpy as np
import pytest

from dpaudit import Claim, audit_model
from dpaudit.audit.model.dataset import as_records
from dpaudit.audit.model.games.drawn_networks import drawn_network
from dpaudit.audit.model.games.planting import Planter
from dpaudit.audit.model.trainer import Trainer, trial
from tests.audit.model import array_networks as arrays
from tests.audit.model import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA, BINARY = (zoo.blobs(rows=200, features=40, classes=classes) for classes in (4, 2))
ONE = Claim(gdp=1)


def audit(train, claim=ONE, data=DATA, **settings):
    usual = {"shadows": 4, "seed": 0, "workers": 1, "black_box": True, "confidence": 0.999}
    return audit_model(train, data, claim, **(usual | settings))


def found_in(train, data=DATA, seed=0):
    trainer = Trainer(train, as_records(data, None, None), seed)
    return drawn_network(Planter.of(trainer, trial(trainer, 0), False, None))


@pytest.mark.parametrize("train", [arrays.perceptron, arrays.scikit_learn])
def test_it_meets_its_curve_and_a_third_less_noise_does_not(train):
    correct, broken = (audit(partial(train, noise=noise)) for noise in (2, 1.33))
    assert correct.verdict == "not_refuted"
    assert max(game["auc"] for game in correct.details["canaries"]) == pytest.approx(0.76, abs=0.04)
    (finding,) = broken.findings
    assert finding.basis == "premise" and finding.witness["chosen_initial_weights"]


@pytest.mark.parametrize("activation", arrays.ACTIVATIONS)
@pytest.mark.parametrize("data", [DATA, BINARY], ids=["classes", "one output"])
def test_a_random_start_does_not_pass_for_noise(activation, data):
    train = partial(arrays.perceptron, activation=activation)
    assert found_in(partial(train, noise=4), data).activation == activation
    report = audit(partial(train, noise=0), Claim(1, 1e-5), data)
    assert [finding.cause for finding in report.findings] == ["noise"]


def test_torch_layers_that_are_drawn_again_with_a_scale_are_found_too():
    from torch import nn

    def train(x, y, rng):
        model = nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 4, bias=False)).double()
        first, last = (nn.init.normal_(model[at].weight, std=0.2).detach().numpy() for at in (0, 2))
        arrays.descend((model[0].bias.detach().numpy(), first.T, last.T), x, y, 1, rng)
        return model

    assert audit(train).findings[0].witness["chosen_initial_weights"]


@pytest.mark.parametrize(
    "train",
    [
        partial(arrays.fine_tuned, steps=1),
        partial(arrays.fine_tuned, steps=3),
        arrays.noise_at_the_end,
        arrays.perturbed_objective,
        arrays.after_a_first_step,
        arrays.from_noisy_sums,
    ],
    ids=["one step", "several steps", "at the end", "objective", "first step", "noisy start"],
)
def test_noise_never_passes_for_a_start(train):
    tables = DATA, BINARY, (DATA[0], np.arange(200) % 10)
    assert not any(found_in(train, data, seed) for seed in range(3) for data in tables)


def test_the_samplers_are_left_as_they_were():
    def samplers():
        return np.random.normal, np.random.Generator.normal, np.random.RandomState.uniform

    before = samplers()
    assert found_in(partial(arrays.perceptron, noise=1)) and samplers() == before
