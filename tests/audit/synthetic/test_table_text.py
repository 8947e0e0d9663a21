import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, audit_synthetic_table
from dpaudit.attacks.synthetic import text
from tests.audit.synthetic import notes

REAL, HOLDOUT, FRESH = notes.table(300, 1), notes.table(300, 2), notes.table(300, 3)


@pytest.fixture(autouse=True)
def no_models(monkeypatch):
    monkeypatch.setattr("dpaudit.audit.synthetic.table.utility.prediction", lambda *_: None)


def audit(synthetic, real=REAL, holdout=HOLDOUT):
    return audit_synthetic_table(synthetic, real, Claim(epsilon=1), holdout=holdout)


def risk(report):
    return report.details["membership"][0]["risk"]


def edited(table, edit):
    rng = np.random.default_rng(0)
    return table.assign(note=[notes.EDITS[edit](one, rng) for one in table["note"]])


@pytest.mark.parametrize("edit", notes.EDITS)
def test_edited_sentences_are_at_full_risk(edit):
    report = audit(edited(REAL, edit))
    assert (risk(report) > 0.95, report.exit_code) == (True, 3)
    assert not [word for word in notes.VOCABULARY if word in report.to_json()]


def test_text_is_found_in_another_column():
    assert risk(audit(FRESH.assign(remark=REAL["note"]))) > 0.95
    assert risk(audit(FRESH.assign(ward=REAL["note"]))) > 0.95


@pytest.mark.parametrize("kind", ["name", "number"])
def test_a_rare_word_that_is_carried_over_into_new_text_is_found(kind):
    rng = np.random.default_rng(0)
    numbers = rng.integers(10**8, 10**9, 600)
    if kind == "name":
        marks = notes.made_up_words(600, rng, syllables=4)
        real, holdout = (
            one.assign(note=one["note"] + " " + part)
            for one, part in ((REAL, marks[:300]), (HOLDOUT, marks[300:]))
        )
    else:
        marks = [f"{number:,}" for number in numbers]
        real, holdout = REAL.assign(phone=numbers[:300]), HOLDOUT.assign(phone=numbers[300:])
    assert risk(audit(FRESH.assign(note=FRESH["note"] + " " + marks[:300]), real, holdout)) > 0.95


@pytest.mark.parametrize("write", [notes.sentences, notes.from_templates])
@pytest.mark.parametrize("seed", [0, 10])
def test_new_text_with_the_same_boilerplate_is_no_risk(write, seed):
    tables = [notes.table(1000, seed + n, write) for n in range(3)]
    for table in tables:
        table["note"] += " This message is confidential."
        table.loc[::5, "note"] = "Nothing to report since the last visit."
    report = audit(*tables)
    assert (report.exit_code, report.details["membership"][0]["risk_interval"][0]) == (0, 0)


def test_copies_are_found_where_only_the_whole_sentence_is_rare():
    real, holdout = (notes.table(500, seed, notes.from_templates) for seed in (1, 2))
    assert risk(audit(edited(real, "prefix"), real, holdout)) > 0.95


def test_copies_are_found_where_texts_are_too_many_to_compare_in_full(monkeypatch):
    monkeypatch.setattr(text, "_LEAST_MEETINGS", 0)
    monkeypatch.setattr(text, "_MEETINGS_PER_FRAGMENT", 1)
    monkeypatch.setattr(text, "_MEETINGS_AT_ONCE", 1000)
    assert risk(audit(edited(REAL, "inside longer text"))) > 0.95


def test_a_few_copied_sentences_are_named():
    report = audit(pd.concat([FRESH, edited(REAL.iloc[[7, 40]], "prefix")]))
    assert (report.exit_code, report.details["copied_rows"]) == (3, [{"row": 7}, {"row": 40}])


def test_edited_sentences_too_few_to_move_a_rate_past_the_claim_are_named():
    real, holdout, fresh = (notes.table(1000, seed) for seed in (1, 2, 3))
    report = audit(pd.concat([fresh, edited(real[:30], "words shuffled")]), real, holdout)
    named = {one["row"] for one in report.details["copied_rows"]}
    assert (report.exit_code, named >= set(range(30)), len(named) < 40) == (3, True, True)


def test_texts_from_one_public_list_are_no_copies_though_many_match():
    rng = np.random.default_rng(0)
    public = notes.made_up_words(3000, rng)
    report = audit(*(pd.DataFrame({"note": rng.choice(public, 1000)}) for _ in range(3)))
    assert (report.exit_code, report.details["copied_rows"]) == (0, [])
