"""Everyday Opacus scripts, one per variant named on the command line."""

import sys

import torch
from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant
from opacus.data_loader import DPDataLoader
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

variant = sys.argv[1]
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
loss = nn.CrossEntropyLoss()


def train(model, optimizer, batches):
    for inputs, labels in batches:
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()


def plain(model, inputs, labels):
    batches = DataLoader(TensorDataset(inputs, labels), batch_size=50)
    train(model, torch.optim.SGD(model.parameters(), lr=0.5), batches)


encoder, head = nn.Sequential(nn.Linear(64, 24), nn.Tanh()), nn.Linear(24, 10)
model = nn.Sequential(encoder, head)
if variant == "warm_up_on_a_slice":
    plain(model, x[:300], y[:300])
if variant == "encoder_without_noise":
    pretrained = nn.Sequential(nn.Linear(64, 24), nn.Tanh())
    plain(nn.Sequential(pretrained, nn.Linear(24, 10)), x, y)
    encoder.load_state_dict(pretrained.state_dict())
    encoder.requires_grad_(False)
if variant == "blank_rows_last":
    x[-200:], y[-200:] = 0, 0
if variant == "public_table_of_equal_shape":
    # One-hot survey answers: any two such tables agree in shape, sum, least and greatest value.
    x, public = (
        nn.functional.one_hot(torch.randint(8, (1800, 8))).flatten(1).float() for _ in range(2)
    )
    y = torch.arange(1800) % 10
    plain(model, public, torch.randperm(1800) % 10)
model.zero_grad()

engine = PrivacyEngine()
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5),
    data_loader=DataLoader(TensorDataset(x, y), batch_size=90),
    noise_multiplier=1.4,
    max_grad_norm=1.0,
)
for _ in range(20 if variant == "new_dataset_each_epoch" else 6):
    if variant == "new_dataset_each_epoch":
        jittered = TensorDataset(x + 0.05 * torch.randn_like(x), y)
        loader = DPDataLoader(jittered, sample_rate=0.05)
    train(model, optimizer, loader)
if variant == "epsilon_of_a_shorter_run":
    plan = PRVAccountant()
    plan.history = [(1.4, 0.05, 20)]
    print(f"epsilon = {plan.get_epsilon(1e-5):.2f}")
elif variant != "new_dataset_each_epoch":
    print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")
