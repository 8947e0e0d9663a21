import numpy as np
import pytest
import torch

from dpaudit.attacks.models.language import token_log_probabilities

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
WORDS = ["<s>", *(f"w{number}" for number in range(40))]


@pytest.fixture
def tiny():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<s>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=41,
        n_positions=12,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    return transformers.GPT2LMHeadModel(config).eval(), tokenizer


def test_scores_equal_the_models_own_loss_and_cover_long_texts(tiny):
    model, tokenizer = tiny
    texts = ["w1 w2 w3", "w4", " ".join(WORDS[1:31])]
    short, single, long = token_log_probabilities(model, tokenizer, texts)
    tokens = torch.tensor([[0, 2, 3, 4]])
    assert -short.mean() == pytest.approx(model(tokens, labels=tokens).loss.item(), abs=1e-5)
    assert (len(single), len(long)) == (1, 30)


def test_a_fine_tuned_model_leaks_and_its_reference_does_not(tiny, cli, tmp_path):
    model, tokenizer = tiny
    tokens = np.random.default_rng(0).integers(1, 41, (80, 8))
    for name, rows in {"in": tokens[:40], "out": tokens[40:]}.items():
        lines = (" ".join(WORDS[token] for token in row) for row in rows)
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    batch = torch.tensor(np.c_[np.zeros(40, int), tokens[:40]])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for name, steps in {"base": 0, "tuned": 25}.items():
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)

    sides = ["--members", tmp_path / "in.txt", "--non-members", tmp_path / "out.txt", "--json"]
    tuned = cli("model", tmp_path / "tuned", "--reference", tmp_path / "base", *sides).json
    assert tuned["verdict"] is None and tuned["details"]["attacks"][-1]["auc"] > 0.95
    base = cli("model", tmp_path / "base", *sides).json
    assert base["auc"] < 0.7 and any("--reference" in warning for warning in base["warnings"])
