"""Private fine-tuning of distilgpt2 with LoRA and Opacus, and a broken twin.

It needs the `frameworks` extra, and downloads the model (350 MB) on its first run.
"""

import torch
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
BATCH, LENGTH = 16, 10


def private(texts, epsilon=2.0, epochs=2):
    """(epsilon, 1e-5)-DP."""
    return fine_tune(texts, noise_for(texts, epsilon, epochs), epochs)


def broken(texts, epsilon=2.0, epochs=2):
    """It scales the noise for the mean of a batch, which Opacus then does again."""
    return fine_tune(texts, noise_for(texts, epsilon, epochs) / BATCH, epochs)


def noise_for(texts, epsilon, epochs):
    steps = len(DataLoader(texts, batch_size=BATCH))
    return get_noise_multiplier(
        target_epsilon=epsilon, target_delta=1e-5, sample_rate=1 / steps, steps=epochs * steps
    )


def fine_tune(texts, noise, epochs):
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    cut = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    tokens = tokenizer(texts, return_tensors="pt", **cut)["input_ids"]
    # Adapters on the last block and the output layer alone keep a run short on a CPU.
    adapters = LoraConfig(r=8, target_modules=["h.5.attn.c_attn", "h.5.mlp.c_fc", "lm_head"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model.train(),
        optimizer=torch.optim.Adam(trained, lr=3e-3),
        data_loader=DataLoader(tokens, batch_size=BATCH),
        noise_multiplier=noise,
        max_grad_norm=0.1,
    )
    loss = torch.nn.CrossEntropyLoss(ignore_index=tokenizer.pad_token_id, reduction="none")
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            logits = model(input_ids=batch[:, :-1]).logits.flatten(0, 1)
            # A mean over the batch's real tokens would let one text scale another's gradient.
            loss(logits, batch[:, 1:].flatten()).mean().backward()
            optimizer.step()
    return model, tokenizer
