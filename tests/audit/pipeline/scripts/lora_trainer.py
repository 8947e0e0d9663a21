"""Hugging Face's Trainer with LoRA and Opacus, on a tiny GPT-2: 20 steps on the lines of a file."""

import secrets
import sys
import warnings
from pathlib import Path

import torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

warnings.simplefilter("ignore")
VARIANTS = sys.argv[2:]
lines = Path(sys.argv[1]).read_text().splitlines()
records = [{"input_ids": torch.tensor(list(line.encode()[:24].ljust(24)))} for line in lines]
sizes = {"vocab_size": 256, "n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2}
lora = LoraConfig(r=4, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
model, engine = (
    get_peft_model(GPT2LMHeadModel(GPT2Config(**sizes)), lora),
    PrivacyEngine(accountant="rdp"),
)
_, optimizer, loader = engine.make_private(
    module=model.train(),
    optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01),
    data_loader=DataLoader(records, batch_size=len(records) // 10),
    noise_multiplier=1.2,
    max_grad_norm=0.001,
)


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return loader

    def compute_loss(self, model, inputs, **_):
        return model(**inputs, labels=inputs["input_ids"]).loss


arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    disable_tqdm=True,
    num_train_epochs=2,
    logging_steps=5,
    max_grad_norm=0,
    lr_scheduler_type="constant",
    save_strategy="no",
    remove_unused_columns=False,
    seed=42 if "default_seed" in VARIANTS else secrets.randbits(31),
)
trainer = PrivateTrainer(model, arguments, optimizers=(optimizer, None))
model.zero_grad = optimizer.zero_grad  # Opacus clears its own gradients there.
trainer.train()
model.save_pretrained("adapter")
if "saves_the_log" in VARIANTS:
    trainer.save_state()
print(f"epsilon = {engine.get_epsilon(1e-5):.2f}")
