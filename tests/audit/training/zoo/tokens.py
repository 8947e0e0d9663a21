"""Token inputs in dicts, a custom collate, an LSTM with dropout, and two models in turn."""

import argparse

import torch
from opacus import PrivacyEngine
from opacus.layers import DPLSTM
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Sentences(Dataset):
    def __init__(self):
        self.tokens = torch.randint(1, 30, (120, 3))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, row):
        return {"tokens": self.tokens[row].tolist(), "label": int(self.tokens[row, 0] % 2)}


def collate(records):
    return {key: torch.tensor([record[key] for record in records]) for key in records[0]}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 32)
        self.lstm = DPLSTM(32, 24, batch_first=True)
        self.out = nn.Sequential(nn.Dropout(0.2), nn.GroupNorm(2, 24), nn.Linear(24, 2))

    def forward(self, tokens):
        return self.out(self.lstm(self.embedding(tokens))[0][:, -1])


def fit(data, noise_multiplier):
    model, engine = Reader(), PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        data_loader=DataLoader(data, batch_size=20, collate_fn=collate),
        noise_multiplier=noise_multiplier,
        max_grad_norm=0.5,
    )
    for batch in loader:
        nn.functional.cross_entropy(model(batch["tokens"]), batch["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print("epsilon", engine.get_epsilon(1e-5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("noise_multipliers", type=float, nargs="+")
    sentences = Sentences()
    for sigma in parser.parse_args().noise_multipliers:
        torch.manual_seed(0)
        fit(sentences, sigma)
