"""Audits of functions that fine-tune distilgpt2. It downloads the model (350 MB)."""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from dpaudit import Claim, audit_model
from dpaudit.audit.runtime.targets import load_target

_EXAMPLES = Path(__file__).parents[2] / "examples"
_BASE, _BATCH = "distilbert/distilgpt2", 16


def plain(texts: list[str]) -> tuple[Any, Any]:
    """One epoch on all weights at the usual learning rate, which memorises little."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_BASE, pad_token="<|endoftext|>")
    model: Any = AutoModelForCausalLM.from_pretrained(_BASE)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    for first in range(0, len(texts), _BATCH):
        batch = tokenizer(texts[first : first + _BATCH], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    return model, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["plain", "broken", "private"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="SEED")
    parser.add_argument("--confidence", type=float, default=0.95)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--quick", action="store_true", help="One seed, without privacy.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    texts = (_EXAMPLES / "data" / "notes.txt").read_text().splitlines()
    settings = {"confidence": options.confidence, "runs": options.runs, "workers": 1}
    for name in ["plain"] if options.quick else options.names:
        example = f"{_EXAMPLES}/models/fine_tuning.py:{name}"
        train = plain if name == "plain" else load_target(example)
        for seed in options.seeds[: 1 if options.quick else None]:
            started = time.process_time()
            report = audit_model(train, texts, Claim(2, 1e-5), seed=seed, **settings)
            seconds, canaries = time.process_time() - started, report.details["canaries"][0]
            print(
                f"{name}, seed {seed}: {report.verdict} after {report.runs} runs and {seconds:.0f} "
                f"s, ε ≥ {report.epsilon_lower:.2f}, AUC {canaries['auc']:.3f}, "
                f"{canaries['tpr_at_fpr']}, {report.details['extraction']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
