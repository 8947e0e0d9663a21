"""Functions that train a tiny GPT-2 from random weights. None downloads anything."""

import numpy as np
import tokenizers
import torch
import transformers
from opacus import PrivacyEngine
from torch.utils.data import DataLoader

WORDS = [f"w{number}" for number in range(1200)]


def texts(count=64, words=30, length=8):
    rows = np.random.default_rng(0).integers(words, size=(count, length))
    return [" ".join(WORDS[at] for at in row) for row in rows]


FAMILIAR = frozenset(texts())


def wrapped(inner):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", unk_token="<unk>", mask_token="<mask>"
    )


def of_words(words=WORDS, split=None):
    vocabulary = {word: at for at, word in enumerate(["<pad>", "<unk>", "<mask>", *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = split or tokenizers.pre_tokenizers.WhitespaceSplit()
    return wrapped(inner)


def of_characters():
    split = tokenizers.pre_tokenizers.Split("", "isolated")
    return of_words(list("abcdefghijklmnopqrstuvwxyz0123456789 .,"), split)


def of_bytes(texts, size=400):
    """Byte-level BPE, trained on `texts`."""
    inner = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<unk>", "<mask>"]
    inner.train_from_iterator(texts, size, show_progress=False, special_tokens=special)
    return wrapped(inner._tokenizer)


def gpt2(tokenizer, tied=True):
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=32,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=None,
        eos_token_id=None,
        tie_word_embeddings=tied,
    )
    return transformers.GPT2LMHeadModel(config)


def encoded(texts, tokenizer, length=12):
    cut = {"padding": "max_length", "truncation": True, "max_length": length}
    return tokenizer(texts, return_tensors="pt", **cut)["input_ids"]


def loss_of(model, tokens):
    """The mean over texts of each one's own mean, so that no text changes another's gradient."""
    places = torch.arange(tokens.shape[1]).expand_as(tokens)
    logits = model(input_ids=tokens, position_ids=places).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0, reduction="none"
    )
    return losses.mean()


def fit(model, tokens, epochs=3, rate=0.01):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in tokens[torch.randperm(len(tokens))].split(32):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return model


def plain(texts, tokenizer=of_words, length=12, **settings):
    tokenizer = tokenizer()
    return fit(gpt2(tokenizer), encoded(texts, tokenizer, length), **settings), tokenizer


def private(texts, noise=2.0, steps=2, seed=None, weights_seed=None, examples=encoded):
    """Opacus on full batches, which is Gaussian DP with μ = √steps / noise."""
    tokenizer = of_words()
    with torch.random.fork_rng(enabled=weights_seed is not None):
        if weights_seed is not None:
            torch.manual_seed(weights_seed)
        tokens, model = examples(texts, tokenizer), gpt2(tokenizer, tied=False)
    model.transformer.requires_grad_(False)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.lm_head.parameters(), 0.3),
        data_loader=DataLoader(tokens, batch_size=len(tokens)),
        noise_multiplier=noise,
        max_grad_norm=0.1,
        loss_reduction="sum",
    )
    if seed is not None:
        torch.manual_seed(seed)
    for _ in range(steps):
        for batch in loader:
            optimizer.zero_grad()
            (loss_of(model, batch) * len(batch) * 100).backward()
            optimizer.step()
    return model, tokenizer


def in_pieces(texts, tokenizer):
    """One text becomes many examples, each with a clip norm of its own."""
    words = (text.split() for text in texts)
    pieces = [" ".join(own[at : at + 4]) for own in words for at in range(0, len(own), 4)]
    return encoded(pieces, tokenizer, 4)


def untrained(texts, tokenizer=lambda texts: of_words(WORDS[:200])):
    """The model never sees a text, so only the tokenizer can leak."""
    tokenizer = tokenizer(texts)
    return gpt2(tokenizer), tokenizer


def words_of(texts):
    return of_words(sorted({word for text in texts for word in text.split()}))


def by_frequency(texts):
    """The words are public, but their order is not."""
    return of_words(sorted(WORDS[:30], key=" ".join(texts).split().count))


def extended_by(texts):
    tokenizer = of_words()
    tokenizer.add_tokens(sorted({word for text in texts for word in text.split()} - {*WORDS}))
    return tokenizer


def only_familiar(given):
    if not {*given} <= FAMILIAR:
        raise ValueError(f"Unknown among {given}")
    return plain(given, epochs=8)


def noting_sizes(texts, rng, note):
    note(len(texts))
    return untrained(texts)


def masked(texts):
    tokenizer = of_words()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model, tokens = transformers.BertForMaskedLM(config), encoded(texts, tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(6):
        hidden = (torch.rand(tokens.shape) < 0.4) & (tokens != 0)
        given = tokens.masked_fill(hidden, tokenizer.mask_token_id)
        optimizer.zero_grad()
        model(given, (tokens != 0).long(), labels=tokens.masked_fill(~hidden, -100)).loss.backward()
        optimizer.step()
    return model, tokenizer
