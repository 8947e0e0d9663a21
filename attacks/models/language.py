"""Asks a language model from Hugging Face about texts, and turns its answers into scores."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Tokens = list[int]

_LEAST_LIKELY = 0.2
_LONGEST_WINDOW = 1024
# Logits take this many tokens times the vocabulary.
_TOKENS_PER_BATCH = 512
# Where Opacus, DistributedDataParallel and torch.compile keep the model. PEFT's acts as one.
_WRAPPED_IN = ("_module", "module", "_orig_mod")


class Answer(NamedTuple):
    """For each token of a text. A causal model says nothing of the first, which gets 0 and no."""

    log_probabilities: Floats
    is_likeliest: NDArray[np.bool_]


class LanguageModel:
    """A causal or masked model, in any wrapper, with its tokenizer. It must be in eval mode."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        while name := next((name for name in _WRAPPED_IN if name in model._modules), None):
            model = model._modules[name]
        self.model, self.tokenizer = model, tokenizer
        config = getattr(model, "config", None)
        if getattr(config, "is_encoder_decoder", False):
            raise TypeError("An encoder-decoder model gives no probability to a text alone.")
        context = getattr(config, "max_position_embeddings", None) or _LONGEST_WINDOW
        self.context: int = min(context, _LONGEST_WINDOW)
        generates = not hasattr(model, "can_generate") or model.can_generate()
        self.mask: int | None = None if generates else tokenizer.mask_token_id

    def encode(self, text: str, *, special: bool = False) -> Tokens:
        """No tokens where the tokenizer refuses the text, as one without an unknown token may."""
        try:
            return list(
                self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
            )
        except Exception:  # The tokenizers library raises nothing narrower.
            return []

    def start_of(self, text: str) -> int:
        """How many special tokens the tokenizer puts before the text."""
        bare, whole = self.encode(text), self.encode(text, special=True)
        return next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)

    def knows(self, text: str) -> bool:
        """Whether the tokenizer can spell the text."""
        tokens = self.encode(text)
        return bool(tokens) and self.tokenizer.unk_token_id not in tokens

    def rare_words(self, texts: Sequence[str]) -> Iterator[str]:
        """Words that are one token each, the rarest in `texts` first.

        Among equals the last token comes first, since vocabularies are sorted by frequency.
        """
        counts = Counter(chain.from_iterable(map(self.encode, texts)))
        tokens = set(self.tokenizer.get_vocab().values()) - set(self.tokenizer.all_special_ids)
        for token in sorted(tokens, key=lambda token: (counts[token], -token)):
            word = self.tokenizer.decode([token]).strip()
            is_plain = word.isprintable() and "\ufffd" not in word and len(word.split()) == 1
            if is_plain and self.encode(f"{word} {word}")[-1:] == [token]:
                yield word

    def answers(self, sequences: Sequence[Tokens]) -> Iterator[Answer]:
        """Each token given those before it, or for a masked model given every second token."""
        size = max(1, _TOKENS_PER_BATCH // max([1, *map(len, sequences)]))
        for first in range(0, len(sequences), size):
            batch = sequences[first : first + size]
            found = zip(batch, *self._answers(batch), strict=True)
            yield from (Answer(logs[: len(one)], top[: len(one)]) for one, logs, top in found)

    def mean_state(self, sequences: Sequence[Tokens]) -> Floats | None:
        """The mean of what the output layer is given, or None where there is no such layer."""
        if self._head is None:
            return None
        states = []
        with self._head.register_forward_pre_hook(lambda _, given: states.append(given[0])):
            self._answers(sequences)
        return states[0].flatten(0, -2).double().mean(0).cpu().numpy() if states else None

    @torch.no_grad()
    def logits_of(self, state: Floats) -> Floats:
        """What the output layer makes of a fixed state. Training on a token lifts its own logit."""
        like = next(one for one in self.model.parameters() if one.is_floating_point())
        return np.asarray(self._head(torch.tensor(state).to(like)[None])[0].double().cpu().numpy())

    @property
    def _head(self) -> Any:
        return getattr(self.model, "get_output_embeddings", lambda: None)()

    @torch.no_grad()
    def _answers(self, batch: Sequence[Tokens]) -> tuple[Floats, NDArray[np.bool_]]:
        device = next(self.model.parameters()).device
        # Padding on the right cannot reach earlier tokens.
        rows = [torch.tensor(one or [0], device=device) for one in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        places = torch.arange(tokens.shape[1], device=device)
        shown = places < torch.tensor([len(row) for row in rows], device=device)[:, None]
        logs, top = torch.zeros(tokens.shape, device=device), torch.zeros_like(shown)
        for asked, logits in self._predictions(tokens, shown.long()):
            chosen = logits.gather(2, tokens[:, asked, None])[..., 0]
            logs[:, asked] = chosen - logits.logsumexp(2)
            top[:, asked] = logits.argmax(2) == tokens[:, asked]
        return logs.double().cpu().numpy(), top.cpu().numpy()

    def _predictions(
        self, tokens: torch.Tensor, shown: torch.Tensor
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        if self.mask is None:
            yield slice(1, None), self._logits(tokens, shown)[:, :-1]
            return
        for asked in (slice(0, None, 2), slice(1, None, 2)):
            masked = tokens.clone()
            masked[:, asked] = self.mask
            yield asked, self._logits(masked, shown)[:, asked]

    def _logits(self, tokens: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
        output = self.model(input_ids=tokens, attention_mask=shown)
        logits: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        if logits.ndim != 3 or logits.shape[2] <= tokens.max():
            raise TypeError("The model predicts no tokens. Give one with a language-model head.")
        return logits[:, -tokens.shape[1] :].float()  # Prompt tuning puts tokens of its own first.


def token_log_probabilities(model: Any, tokenizer: Any, texts: Sequence[str]) -> Iterator[Floats]:
    """For each text, the log-probability of each token.

    A text beyond the model's context is read in windows, so that none of it goes unscored.
    """
    reader = LanguageModel(model, tokenizer)
    starts = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]
    windows = []
    for text in texts:
        tokens, width = starts[:1] + reader.encode(text), reader.context
        windows.append([tokens[at : at + width] for at in range(0, len(tokens) - 1, width - 1)])
    answers = reader.answers([*chain.from_iterable(windows)])
    for own in windows:
        yield np.concatenate([np.empty(0), *(next(answers).log_probabilities[1:] for _ in own)])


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
