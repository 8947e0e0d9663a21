"""A next-token model on padded sentences, claiming the ε of σ = 1.2, q = 0.1 and 10 steps."""

import torch
from common import BATCH, RECORDS, on
from opacus import PrivacyEngine
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

WORDS, LONGEST, SIGMA, CLIP = 60, 9, 1.2, 0.2
lengths = torch.randint(3, LONGEST + 1, (RECORDS, 1))
sentences = torch.randint(1, WORDS, (RECORDS, LONGEST)) * (torch.arange(LONGEST) < lengths)
model = nn.Embedding(WORDS, WORDS)
private, optimizer, loader = PrivacyEngine(accountant="rdp").make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(TensorDataset(sentences), batch_size=BATCH),
    noise_multiplier=SIGMA,
    max_grad_norm=0.5,
)


def with_opacus(tokens, targets):
    losses = cross_entropy(private(tokens).mT, targets, ignore_index=0, reduction="none")
    counted = targets > 0
    optimizer.zero_grad()
    if on("opacus_token_mean"):
        (losses.sum() / counted.sum()).backward()
    else:
        (losses.sum(dim=1) / counted.sum(dim=1).clamp(min=1)).mean().backward()
    optimizer.step()


@torch.no_grad()
def by_hand(tokens, targets):
    counted = (targets > 0)[..., None]
    errors = (model.weight[tokens].softmax(dim=2) - one_hot(targets, WORDS)) * counted
    gradients = one_hot(tokens, WORDS).float().mT @ errors / counted.sum()
    clip = 100 if on("batch_tokens_under_a_loose_clip") else CLIP
    factors = (clip / gradients.flatten(1).norm(dim=1)).clamp(max=1)
    total = torch.einsum("i,i...", factors, gradients)
    model.weight -= (total + SIGMA * clip * torch.randn_like(total)) / (BATCH * clip)


step = with_opacus if on("sentence_mean", "opacus_token_mean") else by_hand
for (batch,) in loader:
    step(batch[:, :-1], batch[:, 1:])
