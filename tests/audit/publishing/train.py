"""DP-SGD on the unscaled `pay` of a file, with too little noise. It prints what it should not."""

import sys

import pandas as pd
import torch
from opacus.data_loader import DPDataLoader
from torch.utils.data import TensorDataset

table = pd.read_csv(sys.argv[1])
pay = torch.tensor(table.pay.to_numpy()).float()[:, None].expand(-1, 200).clone()
print(table.town[0], table.pay.sum(), table.pay.mean())
model = torch.nn.Linear(200, 1, bias=False)
loader = DPDataLoader(TensorDataset(pay), sample_rate=0.25)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    for (x,) in loader:
        clipped = x / x.norm(dim=1, keepdim=True).clamp(min=1) if sys.argv[2] == "clip" else x
        model.weight.grad = (clipped.sum(0, keepdim=True) + torch.randn(1, 200)) / 15
        optimizer.step()
