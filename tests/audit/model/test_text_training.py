import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from dpaudit import Cause, Claim, InputError, TargetError, Verdict, audit_model
from dpaudit.attacks.models.language import LanguageModel
from dpaudit.attacks.texts import scores_in_turn
from dpaudit.audit.model.language.records import as_texts, read_texts
from dpaudit.audit.runtime.clock import current_clock

zoo = pytest.importorskip("tests.audit.model.text_zoo")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS, USUAL, GAUSSIAN = zoo.texts(), Claim(2, 1e-5), Claim(gdp=0.71)


def audit(train, claim=USUAL, texts=TEXTS, **settings):
    return audit_model(train, texts, claim, **{"seed": 1, "workers": 1, **settings})


def causes(report):
    return [finding.cause for finding in report.findings]


def with_adapters(kind):
    peft, tokenizer = pytest.importorskip("peft"), zoo.of_words()
    config = {
        "lora": peft.LoraConfig(target_modules=["lm_head"], lora_alpha=64),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    return peft.get_peft_model(zoo.gpt2(tokenizer, tied=False), config), tokenizer


def test_one_run_refutes_training_without_privacy_and_extracts_its_secrets():
    report = audit(partial(zoo.plain, epochs=15), design="one-run")
    assert (report.verdict, report.runs) == (Verdict.VIOLATED, 1)
    planted, unplanted = report.details["extraction"].values()
    assert planted["completed"] > planted["secrets"] / 2 and unplanted["completed"] == 0
    rate = report.details["canaries"][0]["tpr_at_fpr"]["0.01"]
    assert rate["tpr"] > 0.9 and rate["allowed_tpr"] == pytest.approx(np.exp(2) / 100 + 1e-5)


@pytest.mark.parametrize(
    ("train", "claim"),
    [
        (partial(zoo.plain, length=3, epochs=1), USUAL),
        (zoo.plain, Claim(2, 1e-5, "replace")),
        (zoo.masked, USUAL),
        (partial(zoo.plain, tokenizer=zoo.of_characters, length=24), Claim(0.5)),
    ],
    ids=["short max_length", "replace", "masked", "characters"],
)
def test_other_training_without_privacy_is_refuted(train, claim):
    assert causes(audit(train, claim)) == [Cause.UNEXPLAINED]


def test_opacus_is_cleared_and_its_twin_with_less_noise_is_not():
    correct = audit(zoo.private, GAUSSIAN, runs=6)
    assert correct.verdict is Verdict.NOT_REFUTED
    assert 0.6 < correct.auc < 0.74  # μ = 0.71 allows 0.692.
    assert audit(partial(zoo.private, noise=0.5), GAUSSIAN).verdict is Verdict.VIOLATED


def test_a_text_that_becomes_many_examples_is_caught():
    train = partial(zoo.private, examples=zoo.in_pieces)
    assert audit(train, GAUSSIAN, zoo.texts(16, length=48)).verdict is Verdict.VIOLATED


@pytest.mark.parametrize("tokenizer", [zoo.words_of, zoo.extended_by, zoo.of_bytes])
def test_a_vocabulary_from_the_texts_is_named_and_not_quoted(tokenizer):
    texts = [f"{text} Quuxine{row}" for row, text in enumerate(TEXTS)]
    report = audit(partial(zoo.untrained, tokenizer=tokenizer), texts=texts)
    assert causes(report) == [Cause.UNPROTECTED_STATE]
    assert "Quux" not in report.to_json() + str(report)


def test_a_vocabulary_that_no_canary_shows_is_never_cleared():
    report = audit(partial(zoo.untrained, tokenizer=zoo.by_frequency), runs=12)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "vocabulary changes" in report.details["inconclusive"][0]


def test_seeded_noise_is_a_violation_unless_the_seed_is_secret():
    train = partial(zoo.private, seed=0)  # Its initial weights stay fresh, and so does its output.
    report = audit(train, GAUSSIAN, runs=2)
    assert causes(report) == [Cause.RANDOMNESS]
    assert "manual_seed" in report.findings[0].location.code
    assert audit(train, GAUSSIAN, runs=2, secret_seed=True).verdict is Verdict.NOT_REFUTED


def test_a_seed_for_the_initial_weights_alone_is_harmless():
    train = partial(zoo.private, weights_seed=0)
    assert audit(train, GAUSSIAN, runs=2).verdict is Verdict.NOT_REFUTED


def test_real_texts_stand_in_where_training_refuses_made_up_ones(capfd):
    report = audit(zoo.only_familiar, Claim(0.3), runs=10)
    assert report.verdict is Verdict.VIOLATED
    assert report.findings[0].witness["kind"] == "real-texts"
    assert "Unknown among" in capfd.readouterr().err and "Unknown among" not in report.to_json()


def test_too_few_runs_are_inconclusive_and_those_asked_for_are_enough():
    claim = Claim(3.5, 1e-5)
    few = audit(zoo.untrained, claim, runs=1)
    assert few.verdict is Verdict.INCONCLUSIVE
    enough = audit(zoo.untrained, claim, runs=few.details["runs_needed"])
    assert enough.verdict is Verdict.NOT_REFUTED


def test_a_stopped_audit_does_not_pass_a_leak_that_it_saw():
    def stop_after_two(stage, done, total):
        if done == 2:
            current_clock().deadline = 0

    report = audit(zoo.plain, confidence=0.99999, progress=stop_after_two)
    assert (report.verdict, report.runs) == (Verdict.INCONCLUSIVE, 2)


def test_the_table_keeps_its_size_and_a_seed_repeats_the_audit():
    sizes = []
    train, claim = partial(zoo.noting_sizes, note=sizes.append), Claim(1, neighbours="replace")
    first = audit(train, claim, runs=3)
    assert sizes[-3:] == [len(TEXTS)] * 3
    assert audit(train, claim, runs=3).to_dict() == first.to_dict()


def test_no_score_knows_its_own_runs_coins_or_any_later_run():
    rng = np.random.default_rng(0)
    values, coins = rng.normal(size=(6, 2, 50)), rng.random((6, 50)) < 0.5
    reference = rng.normal(size=(2, 50))
    values[:, 1] += 3 * coins
    scores = scores_in_turn(values, coins, reference)
    assert np.mean((scores[-1] > 0) == coins[-1]) > 0.8
    coins[3:], values[4:] = ~coins[3:], np.nan
    assert np.array_equal(scores_in_turn(values, coins, reference)[:4], scores[:4])


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_a_model_with_adapters_is_read_as_its_own_loss_and_decoding_read_it(kind):
    model, tokenizer = with_adapters(kind)
    start = torch.tensor([[5, 6]])
    tokens = model.eval().generate(input_ids=start, max_new_tokens=3, do_sample=False)
    _, answer = LanguageModel(model, tokenizer).answers([list(range(3, 12)), tokens[0].tolist()])
    labels = tokens.clone()
    labels[0, 0] = -100
    loss = model(input_ids=tokens, labels=labels).loss.item()
    assert -answer.log_probabilities[1:].mean() == pytest.approx(loss, abs=1e-5)
    assert answer.is_likeliest.tolist() == [False, False, True, True, True]


def test_texts_are_read_from_each_kind_of_file(tmp_path):
    table = pd.DataFrame({"id": range(len(TEXTS)), "ward": "A", "note": TEXTS})
    (tmp_path / "a.txt").write_text("\n\n".join(TEXTS))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    (tmp_path / "b.json").write_text(json.dumps(TEXTS))
    table.to_csv(tmp_path / "a.csv", index=False)
    for file in tmp_path.iterdir():
        assert as_texts(read_texts(file, None)[0]) == TEXTS, file.name
    assert as_texts(table) == as_texts(np.array(TEXTS)) == as_texts([*TEXTS, None, " "]) == TEXTS
    with pytest.raises(InputError, match="2 columns of text"):
        as_texts(table.assign(other=TEXTS))


def test_the_command_takes_a_file_of_texts(cli, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    command = "model", f"{zoo.__file__}:plain", "--data", tmp_path / "texts.txt"
    done = cli(*command, "--epsilon", 2, "--seed", 1, "--workers", 1, "--secret-seed")
    assert done.code == 1 and "TPR at 1% FPR" in done.out and "Not planted" in done.out
    assert "--bounds does not apply" in cli(*command, "--bounds", 0, 1).err


@pytest.mark.parametrize(
    ("train", "settings", "error", "message"),
    [
        (lambda texts: zoo.untrained(texts)[0], {}, TargetError, "pair"),
        (lambda texts: 1 / 0, {}, TargetError, "ZeroDivisionError"),
        (zoo.untrained, {"texts": TEXTS[:3]}, InputError, "too few"),
        (zoo.untrained, {"texts": [*TEXTS, 1]}, InputError, "Row 64"),
        (zoo.untrained, {"design": "independent"}, InputError, "many canaries"),
        (zoo.untrained, {"attacks": [len]}, InputError, "does not apply"),
    ],
)
def test_bad_input_is_named(train, settings, error, message):
    with pytest.raises(error, match=message):
        audit(train, **settings)
