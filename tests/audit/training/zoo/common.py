"""What the zoo's scripts share. Each takes the name of a variant as its argument."""

import os
import sys
import warnings

import torch
from torch import nn
from torch.utils.data import TensorDataset

warnings.simplefilter("ignore")
torch.manual_seed(int(os.environ.get("ZOO_SEED", "0")))
VARIANT = sys.argv[1]
DEVICE = os.environ.get("ZOO_DEVICE", "cpu")
RECORDS, FEATURES, CLASSES, BATCH = 400, 48, 4, 40

inputs = torch.randn(RECORDS, FEATURES)
labels = inputs[:, :CLASSES].argmax(dim=1)
data = TensorDataset(inputs, labels)


def on(*variants):
    return VARIANT in variants


def network(*middle):
    layers = nn.Linear(FEATURES, 64), *middle, nn.ReLU(), nn.Linear(64, CLASSES)
    return nn.Sequential(*layers).to(DEVICE)
