"""DP-SGD with Opacus on scikit-learn's digits. `--shuffle` makes the ε that it prints untrue."""

import argparse
import warnings

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

warnings.filterwarnings("ignore", message="Secure RNG turned off|Full backward hook")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shuffle", action="store_true", help="shuffled batches, not Poisson samples")
options = parser.parse_args()

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

engine = PrivacyEngine()
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
    data_loader=DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True),
    noise_multiplier=1.2,
    max_grad_norm=1.0,
    poisson_sampling=not options.shuffle,
)

for _ in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")
