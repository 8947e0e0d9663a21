"""DP-SGD by hand in torch: 20 steps, at noise multiplier 2 and rate 0.1."""

import sys

import pandas as pd
import torch
from torch import nn

VARIANTS = set(sys.argv[1:])
people = pd.read_csv("people.csv")
x = (torch.tensor(people[["age", "education_num", "hours_per_week"]].to_numpy()).float() - 30) / 15
y = torch.tensor((people.income == ">50K").to_numpy()).float()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, affine=False) if "batch_norm" in VARIANTS else nn.Identity()
        self.linear = nn.Linear(3, 1, bias=False)

    def forward(self, inputs):
        inputs = self.norm(inputs)
        return inputs, self.linear(inputs).squeeze(1)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(20):
    chosen = torch.rand(len(x)) < 0.1
    seen, scores = model(x[chosen])
    gradients = seen * (scores.sigmoid().detach() - y[chosen])[:, None]
    gradients /= (gradients.norm(dim=1, keepdim=True) / 0.5).clamp(min=1)
    noisy = gradients.sum(0, keepdim=True) + torch.randn(1, 3)
    model.linear.weight.grad = noisy / (len(seen) if "actual_batch_size" in VARIANTS else 60)
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
