import datetime
import decimal
import json
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, TargetError, audit_synthetic
from dpaudit.audit.runtime.clock import current_clock
from tests.audit.synthetic import notes, zoo

TWO, THREE = ("colour", "kind"), ("colour", "kind", "side")
REPLACE = Claim(epsilon=1, neighbours="replace")


def audit(generate, table, runs, claim=None, **options):
    table = zoo.people(*table, rows=16) if isinstance(table, tuple) else table
    options = {"seed": 1, "workers": 1} | options
    return audit_synthetic(generate, table, claim or Claim(epsilon=1), runs=runs, **options)


def leaks(report):
    return [finding.witness["leak"] for finding in report.findings]


@pytest.mark.parametrize(
    ("name", "columns", "runs", "leak", "cause"),
    [
        ("categories_from_data", TWO, 200, "categories-from-data", "domain"),
        ("range_from_data", ("age", "kind"), 200, "range-from-data", "domain"),
        ("bins_from_data", ("age",), 400, "range-from-data", "domain"),
        ("noise_on_filled_cells", TWO, 400, "cells-from-data", "domain"),
        ("threshold_without_noise", TWO, 600, "cells-from-data", "domain"),
        ("one_hot_from_data", TWO, 100, "columns-from-data", "domain"),
        ("resamples", TWO, 100, "copied-rows", "unprotected-state"),
        ("copies_a_few", TWO, 600, "copied-rows", "unprotected-state"),
        ("fixed_seed", TWO, 100, "fixed-seed", "randomness"),
        ("fixed_seed_for_noise", TWO, 400, "stale-noise", "randomness"),
        ("whole_budget_per_column", THREE, 600, "budget-per-column", "composition"),
        ("one_column_without_noise", TWO, 400, "unnoised-column", "noise"),
        ("correlation_without_noise", ("age", "weight"), 600, "correlation", "noise"),
        ("structure_without_noise", THREE, 600, "structure", "noise"),
        ("weights_up_rare_values", ("kind",), 200, "votes", "sensitivity"),
        ("unclipped_mean", ("age",), 400, "unbounded", "sensitivity"),
    ],
)
def test_each_fault_is_caught_and_named(name, columns, runs, leak, cause):
    report = audit(getattr(zoo, name), columns, runs)
    assert report.verdict == "violated"
    assert (leaks(report), report.findings[0].cause) == ([leak], cause)
    assert report.runs <= runs


@pytest.mark.parametrize("seed", [0, 3])
def test_a_range_that_numpy_widens_on_a_constant_table_is_still_from_the_data(seed):
    assert leaks(audit(zoo.range_from_data, ("age", "kind"), 200, seed=seed)) == ["range-from-data"]


def test_noisy_counts_of_the_categories_present_are_not_taken_for_no_noise():
    def generate(table, rng):
        counts = table["colour"].value_counts()
        noisy = (counts + rng.laplace(size=len(counts))).clip(lower=0).round().astype(int)
        return pd.DataFrame({"colour": noisy.index.repeat(noisy)})

    assert audit(generate, ("colour",), 300).findings[0].cause == "domain"


def test_copies_are_seen_in_another_spelling():
    def generate(table, rng):
        return zoo.resamples(table.map(str.upper), rng)

    assert leaks(audit(generate, TWO, 100)) == ["copied-rows"]


def test_a_row_that_slips_through_only_now_and_then_is_caught():
    assert leaks(audit(zoo.copies_rarely, TWO, 2000)) == ["copied-rows"]


@pytest.mark.parametrize(
    ("name", "columns", "claim"),
    [
        ("marginals", ("colour", "age"), None),
        ("buckets_and_mutates", ("colour",), None),
        ("same_size", TWO, REPLACE),
        ("noisy_size", TWO, None),
        ("stable_histogram", TWO, Claim(epsilon=1, delta=1e-6)),
        ("fixed_seed_for_sampling", TWO, None),
        ("ignores_the_data", TWO, None),
    ],
)
def test_correct_generators_are_not_accused(name, columns, claim):
    table = zoo.people(*columns, rows=16)
    report = audit(getattr(zoo, name), table, 360, claim)
    assert report.verdict == "not_refuted"
    assert table.equals(zoo.people(*columns, rows=16))


def test_the_size_of_the_table_is_a_leak_only_where_records_may_be_added():
    (finding,) = audit(zoo.same_size, TWO, 200).findings
    assert finding.witness["leak"] == "size"
    assert "--neighbours replace" in finding.remedy


def test_a_size_leak_hides_no_graver_one():
    report = audit(zoo.jitters, ("age", "kind", "weight"), 400)
    assert leaks(report) == ["copied-rows", "size"]


def test_refusing_a_value_is_a_leak_unless_the_domain_rules_it_out():
    (finding,) = audit(zoo.refuses_unknown_values, TWO, 300).findings
    assert (finding.cause, finding.witness["leak"]) == ("domain", "refusal")
    assert "--domain" in finding.remedy
    for domain in ({name: zoo.CATEGORIES[name] for name in TWO}, "observed"):
        report = audit(zoo.refuses_unknown_values, TWO, 200, domain=domain)
        assert report.verdict == "not_refuted"
        assert any("declared domain" in item for item in report.untested)


def test_too_few_fits_are_inconclusive_and_the_leak_that_was_seen_is_told():
    report = audit(zoo.resamples, TWO, 100, Claim(epsilon=8))
    assert (report.verdict, report.exit_code) == ("inconclusive", 3)
    assert report.epsilon_ceiling < 8
    assert "--runs" in report.notes[0]
    assert "copied" in report.details["inconclusive"][0]


def test_the_least_cap_is_kept():
    calls = []
    report = audit(lambda table, rng: calls.append(1) or zoo.marginals(table, rng), TWO, 20)
    assert report.verdict == "inconclusive"
    assert len(calls) == report.runs <= 20


def test_one_seed_gives_one_report_with_sensitivity_and_utility():
    table = zoo.people(*TWO)
    first, second = (audit(zoo.one_column_without_noise, table, 300) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    moved = {shift["statistic"]: shift for shift in first.details["sensitivity"][:3]}
    # One of 17 records is like the target, and 300 rows are sampled.
    unnoised = moved["the share of rows like the target in 'kind'"]
    assert unnoised["ratio"] == pytest.approx(1 / 17 / np.sqrt(16 / 17**2 / 300 / 2), rel=0.5)
    assert first.details["utility"]["prediction"]["label"] == "kind"


def typed_table():
    days = pd.date_range("2020-01-13", periods=12, freq="17D")
    table = {
        "small": np.arange(12, dtype=np.int8) * 9,
        "nullable": pd.array([None, *range(11)], dtype="Int64"),
        "single": np.linspace(1, 2, 12, dtype=np.float32),
        "flag": np.arange(12) % 2 == 0,
        "answer": ["yes", "no"] * 6,
        "category": pd.Categorical(["Quux", "Zork"] * 6, ["Quux", "Zork", "spare"]),
        "moment": days.tz_localize("Europe/Paris"),
        "day": [day.date() for day in days],
        "text_day": days.strftime("%d/%m/%Y"),
        "wait": pd.to_timedelta(np.arange(12), unit="h"),
        "money": [decimal.Decimal(n) / 4 + 7351 for n in range(12)],
        "name": [None, *(f"Xavier {n}" for n in range(11))],
        7: np.nan,
    }
    return pd.DataFrame(table).set_axis([f"Ysolde {n}" for n in range(12)])


@pytest.mark.parametrize("claim", [Claim(epsilon=1), REPLACE])
def test_the_generator_gets_the_users_types_and_a_plain_index(claim):
    table, seen = typed_table(), []
    audit(lambda given: seen.append(given) or pd.DataFrame({"x": [1]}), table, 200, claim)
    assert all(given.dtypes.equals(table.dtypes) for given in seen)
    assert all(given.index.equals(pd.RangeIndex(len(given))) for given in seen)
    tried = pd.concat(seen)
    assert tried["small"].max() == 127
    assert set(tried["answer"]) == {"yes", "no"}
    assert set(tried["category"]) == {"Quux", "Zork", "spare"}
    assert {type(day) for day in tried["day"]} == {datetime.date}
    assert pd.to_datetime(tried["text_day"], format="%d/%m/%Y").max().year > 2024
    assert not tried.drop(columns=["nullable", "name", 7]).isna().any(axis=None)


def test_a_report_holds_no_real_value():
    report = audit(lambda table: table, typed_table(), 150, REPLACE)
    assert leaks(report)[0] == "copied-rows"
    text = json.dumps(report.to_dict() | {"provenance": None})
    assert not [value for value in ("Quux", "Zork", "Xavier", "Ysolde", "7351.") if value in text]


def test_rows_are_numbered_as_iloc_does():
    table = pd.DataFrame({"colour": ["red"] * 5 + ["blue"] + ["red"] * 10}, index=range(50, 66))
    report = audit(zoo.resamples, table, 100)
    assert report.details["most_exposed"][0] == {"row": 5}
    pair = report.findings[0].witness["pair"]
    assert pair["target"] == {"colour": {"row": 5}}
    assert pair["filler"][0]["values"] == {"colour": {"row": 0}}
    with pytest.raises(InputError, match="the first being row 5"):
        audit(zoo.resamples, table, 100, domain={"colour": ["red"]})


def test_a_declared_range_is_reached_and_never_passed():
    ages = []
    generate = lambda table: ages.extend(table["age"]) or pd.DataFrame({"x": [1]})  # noqa: E731
    audit(generate, ("age",), 200, domain={"age": {"min": 0, "max": 110.5}})
    assert (min(ages), max(ages)) == (0, 110)


def test_a_generator_that_needs_many_rows_gets_them():
    def generate(table, rng):
        if len(table) < 30:
            raise ValueError("too few rows")
        return zoo.categories_from_data(table, rng)

    assert leaks(audit(generate, zoo.people(*TWO), 300)) == ["categories-from-data"]


def test_a_rust_panic_is_an_output():
    panic = type("PanicException", (BaseException,), {})

    def generate(table, rng):
        if table["colour"].nunique() == 1:
            raise panic
        return zoo.marginals(table, rng)

    assert leaks(audit(generate, TWO, 100)) == ["failure"]


@pytest.mark.parametrize(
    ("generate", "options", "error", "words"),
    [
        (lambda table: table["nothing"], {}, TargetError, "KeyError"),
        (lambda table: None, {}, TargetError, "NoneType, which is no table"),
        (zoo.marginals, {"domain": {"colour": ["red"]}}, InputError, "outside its declared"),
        (zoo.marginals, {"domain": {"color": ["red"]}}, InputError, "spelling"),
        (zoo.marginals, {"domain": {"kind": {"min": 0, "max": 1}}}, InputError, "categories"),
        (zoo.marginals, {"label": "age"}, InputError, "no audited column"),
        (zoo.marginals, {"claim": Claim(1, neighbours="one-answer")}, InputError, "records"),
        (zoo.marginals, {"claim": Claim(1, unit="kind")}, InputError, "--unit"),
        (zoo.marginals, {"holdout": pd.DataFrame({"x": [1]})}, InputError, "held-out table lacks"),
    ],
)
def test_bad_input_names_its_cause(generate, options, error, words):
    with pytest.raises(error, match=words):
        audit(generate, TWO, 100, **options)


def test_a_leak_that_shows_in_most_fits_is_never_cleared_for_want_of_fits():
    report = audit(zoo.categories_from_data, TWO, 300, Claim(epsilon=2.7))
    assert report.epsilon_ceiling > 2.7
    assert report.verdict != "not_refuted"


@pytest.mark.parametrize(
    "generate",
    [
        *(partial(zoo.edits_text, edit=edit) for edit in notes.EDITS),
        partial(zoo.edits_text, column="remark"),
        zoo.carries_one_word_over,
    ],
)
def test_text_that_is_passed_on_is_caught_and_not_quoted(generate):
    report = audit(generate, notes.table(16, 0), 200)
    assert (leaks(report), report.findings[0].witness["columns"]) == (["copied-text"], ["note"])
    assert not [word for word in notes.VOCABULARY if word in report.to_json()]


def test_text_is_caught_within_the_observed_values_where_every_word_is_common():
    table = notes.table(16, 0, notes.from_templates)
    assert leaks(audit(zoo.edits_text, table, 200, domain="observed")) == ["copied-text"]


def test_values_in_a_code_of_their_own_are_caught():
    assert leaks(audit(zoo.encodes_text, notes.table(16, 0), 200)) == ["categories-from-data"]


@pytest.mark.parametrize(
    "write", [lambda day: f"{day:%d %B %Y}", lambda day: day.toordinal() - 693594]
)
def test_dates_in_another_spelling_are_caught(write):
    table = pd.DataFrame({"day": pd.date_range("2020-01-13", periods=16, freq="170D")})
    report = audit(lambda table, rng: zoo.resamples(table.map(write), rng), table, 200)
    assert report.verdict == "violated"


@pytest.mark.parametrize(
    ("generate", "write"),
    [
        (zoo.text_from_a_vocabulary, notes.sentences),
        (zoo.text_from_templates, notes.from_templates),
    ],
)
def test_text_from_public_words_is_cleared(generate, write):
    assert audit(generate, notes.table(16, 0, write), 500).verdict == "not_refuted"


def test_a_number_that_a_cast_cannot_take_is_tried():
    assert leaks(audit(zoo.casts_to_32_bits, ("age",), 500)) == ["refusal"]


def test_a_lone_value_that_passes_a_low_threshold_now_and_then_is_never_cleared():
    generate = partial(zoo.stable_histogram, threshold=5)
    report = audit(generate, ("colour",), 2500, Claim(epsilon=1, delta=1e-6))
    assert report.exit_code in (1, 3)


def test_a_seed_repeats_a_default_audit_which_can_clear(monkeypatch):
    monkeypatch.setattr("dpaudit.audit.synthetic.audit._USUAL_FITS", 1)
    first, second = (audit(zoo.marginals, TWO, None) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    assert (first.verdict, first.epsilon_ceiling > 1.5) == ("not_refuted", True)


def test_a_report_tells_no_threshold_or_shift_and_not_the_number_of_rows():
    table = zoo.people("age", "weight", rows=237)
    report = audit(zoo.correlation_without_noise, table, 600)
    assert not [one.attack for one in report.measurements if re.search(r"\d\.\d", one.attack)]
    assert {(one["shift"], one["spread"]) for one in report.details["sensitivity"]} == {(None,) * 2}

    def needs_them_all(table, rng):
        return zoo.resamples(table, rng) if len(table) > 230 else None

    (finding,) = audit(needs_them_all, table, 200, holdout=table + 1).findings
    assert not re.search(r"\b2(3[678]|5[34])\b", json.dumps(finding.witness))


@pytest.mark.parametrize("name", ["resamples", "categories_from_data"])
def test_a_default_audit_ends_as_soon_as_a_gross_leak_is_proved(name):
    report = audit(getattr(zoo, name), TWO, None, confidence=0.999, black_box=True)
    assert report.verdict == "violated"
    assert report.runs <= (150 if name == "resamples" else 300)


def test_an_attack_is_worded_by_its_statistic():
    (found,) = audit(zoo.same_size, TWO, 100).findings
    assert found.measurement.attack.startswith("the number of rows")
    cleared = audit(zoo.marginals, TWO, 200)
    assert not [one for one in cleared.measurements if "output" in one.attack]


def stopping_after(fits, generate):
    """The deadline falls in the call of that number."""
    calls = []

    def slow(table, rng):
        calls.append(1)
        if len(calls) == fits:
            current_clock().deadline = 0
        return generate(table, rng)

    return slow


def test_a_stopped_audit_reports_the_leak_that_it_has_proved():
    generate = stopping_after(150, zoo.resamples)
    report = audit(generate, zoo.people(*TWO), 5000, time_limit=600, black_box=True)
    assert (leaks(report), report.runs <= 150) == (["copied-rows"], True)
    assert report.details["utility"] is None


@pytest.mark.parametrize("fits", [1, 4, 40])
def test_an_audit_that_is_stopped_early_clears_nothing(fits):
    report = audit(stopping_after(fits, zoo.marginals), TWO, None, time_limit=600)
    assert (report.verdict, "time limit" in report.notes[0]) == ("inconclusive", True)


def test_a_users_attack_finds_what_the_built_in_ones_do_not_read():
    def generate(table, rng):
        synthetic = zoo.marginals(table, rng)
        return synthetic.set_axis(synthetic.index + len(table))

    def first_index(synthetic):
        return -synthetic.index[0]

    assert audit(generate, TWO, 200, black_box=True).verdict == "not_refuted"
    (finding,) = audit(generate, TWO, 200, black_box=True, attacks=[first_index]).findings
    assert "first_index" in finding.measurement.attack
    assert finding.witness["leak"] == "unexplained"


def test_an_attack_that_fails_is_bad_input():
    with pytest.raises(InputError, match="KeyError"):
        audit(zoo.marginals, TWO, 100, attacks=[lambda synthetic: synthetic["nothing"]])
