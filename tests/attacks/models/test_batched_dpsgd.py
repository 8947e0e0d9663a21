import copy

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from dpaudit.attacks.models.batched_dpsgd import BatchedDpsgd, Clipper, Stack, poisson_batches

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.last = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.shared(self.shared(x).tanh()))


def frozen():
    return nn.Sequential(nn.Linear(8, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 3))


BUILDS = {
    "linear": lambda: nn.Linear(8, 3, bias=False),
    "mlp": lambda: nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)),
    "normalised": lambda: nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 3)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(6, 3)
    ),
    "layer used twice": Twice,
    "frozen layer": frozen,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_matches_opacus_step_for_step(build, device, monkeypatch):
    torch.manual_seed(0)
    x = 2 * torch.randn(40, 8, dtype=torch.float64, device=device)
    y = torch.randint(3, (40,), device=device)
    members = torch.rand(3, 40, device=device) < 0.7
    recipe = BatchedDpsgd(build, 0.8, 2.5, 0.25, 6, 0.3, momentum=0.9)
    modules = [build().double().to(device) for _ in members]
    clipper = Clipper(modules[0], recipe.loss, 2.5, x[:2])
    stack = Stack(recipe, modules, clipper, 0.25 * members.sum(1))

    twins = [GradSampleModule(copy.deepcopy(module)) for module in modules]
    optimizers = [
        DPOptimizer(
            torch.optim.SGD(twin.parameters(), lr=0.3, momentum=0.9),
            noise_multiplier=0.8,
            max_grad_norm=2.5,
            expected_batch_size=int(0.25 * rows.sum()),
        )
        for twin, rows in zip(twins, members, strict=True)
    ]
    queue = []
    monkeypatch.setattr(
        "opacus.optimizers.optimizer._generate_noise", lambda std, **_: std * queue.pop(0)
    )
    for rows, drawn in poisson_batches(members, 0.25, 6):
        noise = {name: torch.randn_like(value) for name, value in stack.parameters.items()}
        stack.step(x[rows], y[rows], drawn, noise)
        for model, (twin, optimizer) in enumerate(zip(twins, optimizers, strict=True)):
            batch = rows[model][drawn[model]]
            queue.extend(values[model] for values in noise.values())
            optimizer.zero_grad()
            nn.functional.cross_entropy(twin(x[batch]), y[batch]).backward()
            optimizer.step()
            for name, ours in stack.parameters.items():
                torch.testing.assert_close(ours[model], twin._module.get_parameter(name).detach())


@pytest.mark.parametrize("rate", [0.02, 0.3, 1.0])
def test_sampling_is_poisson_over_each_models_own_rows(rate):
    torch.manual_seed(0)
    members = torch.stack([torch.arange(60) % 2 == 0, torch.arange(60) < 50])
    taken = np.zeros((800, 2, 60), dtype=int)
    for step, (rows, drawn) in enumerate(poisson_batches(members, rate, 800)):
        for model in (0, 1):
            taken[step, model] = np.bincount(rows[model][drawn[model]], minlength=60)
    assert taken.max() == 1 and not taken[:, ~members.numpy()].any()
    counts = taken[:, members.numpy()].sum(axis=0)
    low, high = stats.binom.interval(1 - 1e-5, 800, rate)
    assert low <= counts.min() and counts.max() <= high
    assert taken[:, 1].sum(axis=1).var() == pytest.approx(50 * rate * (1 - rate), rel=0.2)


def test_each_model_gets_its_own_noise_of_the_right_size():
    def build():
        layer = nn.Linear(2000, 2, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    torch.manual_seed(0)
    recipe = BatchedDpsgd(build, 2.0, 3.0, 0.5, 4, 1.0)
    models = recipe.train_many(np.zeros((20, 2000)), np.zeros(20, int), np.ones((2, 20), bool))
    weights = np.array([model.weight.detach().flatten().numpy() for model in models])
    assert weights.std(axis=1) == pytest.approx(2.0 * 3.0 * 4**0.5 / 10, rel=0.04)
    assert abs(np.corrcoef(weights)[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: BatchedDpsgd(frozen, 1, 1, 64, 1, 1), "sample_rate must be"),
        (lambda: BatchedDpsgd(frozen, 1, 1, 1, 2.5, 1), "steps must be"),
        (lambda: BatchedDpsgd(frozen(), 1, 1, 1, 1, 1), "makes a new one"),
        (lambda: BatchedDpsgd(frozen, 1, 1, 1, 1, 1).train_many([[0]], [0], [True]), "members has"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_refuses_batch_normalisation():
    recipe = BatchedDpsgd(lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), 1, 1, 1, 1, 1)
    with pytest.raises(ValueError, match="GroupNorm"):
        recipe(np.zeros((4, 2)), np.zeros(4, int))
