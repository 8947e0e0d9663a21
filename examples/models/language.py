"""Fine-tunes distilgpt2 on half of some invented clinical notes, for `dpaudit model`.

Run it as: python examples/models/language.py FOLDER
"""

import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
NAMES = ["Ada", "Boris", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun"]
COMPLAINTS = ["a cough", "back pain", "dizziness", "a rash", "poor sleep", "a fever"]

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
rng = random.Random(0)
notes = [
    f"{rng.choice(NAMES)}, {rng.randint(18, 90)}, case {rng.randint(10_000, 99_999)}, "
    f"has had {rng.choice(COMPLAINTS)} for {rng.randint(2, 30)} days."
    for _ in range(96)
]
members = notes[:48]
(folder / "members.txt").write_text("\n".join(members))
(folder / "others.txt").write_text("\n".join(notes[48:]))

tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(BASE)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for _ in range(3):
    for first in range(0, len(members), 16):
        texts = [tokenizer.bos_token + note for note in members[first : first + 16]]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
model.save_pretrained(folder / "tuned")
tokenizer.save_pretrained(folder / "tuned")
