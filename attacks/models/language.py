"""Membership attacks on a causal language model, from its probability of each token of a text."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.models.signals import Floats

_LEAST_LIKELY = 0.2
_LONGEST_WINDOW = 1024
# Logits take this many tokens times the vocabulary.
_TOKENS_PER_BATCH = 1024


def token_log_probabilities(model: Any, tokenizer: Any, texts: Sequence[str]) -> Iterator[Floats]:
    """For each text, the log-probability of each token given those before it.

    A text beyond the model's context is read in windows, so that none of it goes unscored.
    """
    context = getattr(model.config, "max_position_embeddings", None) or _LONGEST_WINDOW
    width = min(context, _LONGEST_WINDOW)
    start = next(
        (t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None), None
    )
    waiting: list[list[list[int]]] = []
    for number, text in enumerate(texts):
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = tokens if start is None else [start, *tokens]
        waiting.append([tokens[at : at + width] for at in range(0, len(tokens) - 1, width - 1)])
        windows = [window for one in waiting for window in one]
        if sum(map(len, windows)) >= _TOKENS_PER_BATCH or number == len(texts) - 1:
            scored = _score(model, windows)
            for one in waiting:
                yield np.concatenate([np.empty(0), *(next(scored) for _ in one)])
            waiting = []


def scores(
    texts: Sequence[str], target: Sequence[Floats], reference: Sequence[Floats] | None
) -> dict[str, Floats]:
    """Every attack's scores, higher for a member.

    The reference attack counts per byte, so that the two models may split a text differently.
    """
    encoded = [text.encode(errors="replace") for text in texts]
    totals = np.array([tokens.sum() for tokens in target])
    found = {
        "loss": np.array([tokens.mean() for tokens in target]),
        "loss over zlib size": totals / [len(zlib.compress(text)) for text in encoded],
        "least likely 20% of tokens": np.array(
            [
                np.sort(tokens)[: max(1, int(_LEAST_LIKELY * len(tokens)))].mean()
                for tokens in target
            ]
        ),
    }
    if reference is not None:
        gain = totals - np.array([tokens.sum() for tokens in reference])
        found["loss against the reference"] = gain / [len(text) for text in encoded]
    return found


def _score(model: Any, windows: list[list[int]]) -> Iterator[Floats]:
    size = max(1, _TOKENS_PER_BATCH // max(map(len, windows), default=1))
    for first in range(0, len(windows), size):
        batch = [torch.tensor(window) for window in windows[first : first + size]]
        # Padding on the right cannot reach earlier tokens.
        tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(model.device)
        lengths = torch.tensor([len(window) for window in batch], device=model.device)
        mask = torch.arange(tokens.shape[1], device=model.device) < lengths[:, None]
        with torch.no_grad():
            logits = model(input_ids=tokens, attention_mask=mask.long()).logits[:, :-1].float()
            chosen = logits.gather(2, tokens[:, 1:, None])[..., 0] - logits.logsumexp(2)
        for row, window in zip(chosen.double().cpu().numpy(), batch, strict=True):
            yield row[: len(window) - 1]
