"""What DP-SGD costs in processor time: one training loop on digits, with and without Opacus."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.run import Run

BATCH_SIZE = 128
_MODES = {"plain SGD": None, "Opacus": "hooks", "Opacus with ghost clipping": "ghost"}
_MODELS: dict[str, Callable[[], nn.Module]] = {
    "perceptron": lambda: nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    ),
    "convolutional": lambda: nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 64, 10),
    ),
}


def time_epochs(run: Run) -> None:
    """Add a row to the timings for each epoch. The ways take turns, and so meet the same load."""
    epochs = 1 if run.quick else 15
    run.parameters |= {"timed_epochs": epochs, "timed_batch_size": BATCH_SIZE}
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    records = TensorDataset(images, torch.tensor(digits.target))
    # Opacus warns of its insecure generator and of its hooks, which do not bear on the time.
    with warnings.catch_warnings(action="ignore"):
        for name, build in _MODELS.items():
            loops = {way: _loop(build(), records, mode) for way, mode in _MODES.items()}
            for epoch in loops.values():
                epoch()  # The first one also pays for lazy imports.
            for way, epoch in list(loops.items()) * epochs:
                with run.timed(f"epoch: {name}, {way}"):
                    epoch()


def _loop(model: Any, records: TensorDataset, mode: str | None) -> Callable[[], None]:
    optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.1)
    loader: Any = DataLoader(records, batch_size=BATCH_SIZE, shuffle=True)
    criterion: Any = nn.CrossEntropyLoss()
    if mode is not None:
        model, optimizer, *own_criterion, loader = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=criterion,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        (criterion,) = own_criterion or [criterion]

    def epoch() -> None:
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()

    return epoch
