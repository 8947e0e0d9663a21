"""A seeded script that counts its steps, follows OneCycleLR, and writes files inside its loop."""

import os
import pickle
import sys
from pathlib import Path

import torch
from common import BATCH, data, network
from opacus import PrivacyEngine
from torch.utils.data import DataLoader


class Tally:
    steps = 0


os.chdir(sys.argv[1])
model = network(torch.nn.Dropout(0.1))
model, optimizer, loader = PrivacyEngine(accountant="rdp").make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    data_loader=DataLoader(data, batch_size=BATCH),
    noise_multiplier=1.2,
    max_grad_norm=1.0,
)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.5, total_steps=2 * len(loader))
tally = Tally()
with Path("losses.txt").open("w") as losses:
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            schedule.step()
            tally.steps += 1
            print(tally.steps, loss.item(), file=losses, flush=tally.steps % 3 == 0)
            torch.save(model.state_dict(), "latest.tmp")
            Path("latest.tmp").replace("latest.pt")
            Path(f"tally-{tally.steps}").write_bytes(pickle.dumps(tally))
            Path(f"tally-{tally.steps - 1}").unlink(missing_ok=True)
sys.exit(0)
