"""Hugging Face's Trainer with Opacus. It seeds torch with 42 unless it is told otherwise."""

import tempfile
import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

warnings.simplefilter("ignore")


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(200, 10)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.layer(x), labels)}


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return loader


records = [{"x": x, "labels": x[:10].argmax()} for x in torch.randn(200, 200)]
model, engine = Classifier(), PrivacyEngine(accountant="rdp")
_, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(records, batch_size=20),
    noise_multiplier=1.2,
    max_grad_norm=1.0,
)
with tempfile.TemporaryDirectory() as folder:
    options = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "save_strategy": "no"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    trainer = PrivateTrainer(model, arguments, optimizers=(optimizer, None))
    model.zero_grad = optimizer.zero_grad  # Opacus clears its own gradients there.
    trainer.train()
