import math

import pytest
import torch
from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant
from opacus.schedulers import ExponentialNoise
from torch.utils.data import DataLoader, TensorDataset

from dpaudit import CurveAccountant, theory

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def setup():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    return {
        "module": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "data_loader": DataLoader(TensorDataset(torch.randn(200, 2)), batch_size=20),
        "max_grad_norm": 1.0,
    }


def train_epoch(model, optimizer, loader):
    for (batch,) in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def test_make_private_with_epsilon_reaches_its_target():
    engine = PrivacyEngine(accountant="dpaudit")
    assert engine.get_epsilon(1e-5) == 0
    private = engine.make_private_with_epsilon(
        **setup(), target_epsilon=2, target_delta=1e-5, epochs=2
    )
    train_epoch(*private)
    halfway = engine.accountant.curve
    train_epoch(*private)
    assert len(engine.accountant) == 20
    assert 1.99 <= engine.get_epsilon(1e-5) <= 2
    assert halfway.tpr(0.01) < engine.accountant.curve.tpr(0.01)


@pytest.mark.parametrize("writer", ["dpaudit", "prv"])
def test_a_checkpoint_carries_a_schedule_into_a_new_engine(tmp_path, writer):
    engine = PrivacyEngine(accountant=writer)
    model, optimizer, loader = engine.make_private(**setup(), noise_multiplier=2.0)
    schedule = ExponentialNoise(optimizer, gamma=0.5)
    for _ in range(2):
        train_epoch(model, optimizer, loader)
        schedule.step()
    engine.save_checkpoint(path=tmp_path / "run.pt", module=model)

    resumed = PrivacyEngine(accountant="dpaudit")
    private = resumed.make_private(**setup(), noise_multiplier=1.0)
    resumed.load_checkpoint(path=tmp_path / "run.pt", module=private[0])
    train_epoch(*private)
    assert resumed.accountant.history == [(2, 0.1, 10), (1, 0.1, 20)]


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_agrees_with_opacus():
    ours, theirs = CurveAccountant(), PRVAccountant()
    ours.history = theirs.history = [(1.5, 0.02, 200), (1.0, 0.02, 100)]
    assert ours.get_epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5) - 0.01, abs=0.01)


def test_loading_a_state_does_not_tie_the_accountant_to_it():
    accountant, state = CurveAccountant(), {"history": [[1.0, 0.1, 5]], "mechanism": "dpaudit"}
    accountant.load_state_dict(state)
    accountant.step(noise_multiplier=1.0, sample_rate=0.1)
    assert len(accountant) == 6 and state["history"] == [[1.0, 0.1, 5]]
    with pytest.raises(ValueError, match="mechanism"):
        accountant.load_state_dict({"history": [], "mechanism": "other"})


def test_steps_that_have_no_guarantee():
    accountant = CurveAccountant()
    accountant.step(noise_multiplier=0, sample_rate=0.1)
    assert accountant.get_epsilon(1e-5) == math.inf
    accountant.step(noise_multiplier=1, sample_rate=1.5)
    with pytest.raises(theory.ParameterError, match="above 1"):
        accountant.get_epsilon(1e-5)
