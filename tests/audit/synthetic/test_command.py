from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples" / "synthetic"
PATIENTS = ROOT / "examples" / "data" / "patients.csv"
COMMON = ("--data", PATIENTS, "--column", "sex", "--column", "region", "--epsilon", 1)
QUICK = ("--seed", 1, "--workers", 1, "--json")


def test_the_broken_example_is_violated_and_the_correct_one_is_not(cli, tmp_path):
    page = tmp_path / "report.html"
    target = f"{EXAMPLES}/generators.py:categories_from_data"
    broken = cli("synthetic", target, *COMMON, *QUICK, "--runs", 200, "--report", page)
    assert (broken.code, broken.json["findings"][0]["cause"]) == (1, "domain")
    assert "rare categories" in page.read_text()
    target = f"{EXAMPLES}/generators.py:public_categories"
    domain = EXAMPLES / "domain.json"
    correct = cli("synthetic", target, *COMMON, *QUICK, "--runs", 150, "--domain", domain)
    assert (correct.code, correct.json["verdict"]) == (0, "not_refuted")


def test_tables_alone_get_figures_and_no_verdict(cli, tmp_path):
    table = pd.read_csv(PATIENTS).drop(columns="patient")
    real, holdout, synthetic = (tmp_path / name for name in ("r.csv", "h.csv", "s.parquet"))
    table[::2].to_csv(real, index=False)
    table[1::2].to_csv(holdout, index=False)
    table[::2].rename(columns=str.upper).to_parquet(synthetic, index=False)
    tables = ("--data", real, "--synthetic", synthetic, "--holdout", holdout)
    outcome = cli("synthetic", *tables, "--secret", "Diabetes", "--json")
    assert (outcome.code, outcome.json["verdict"]) == (0, None)
    (guess,) = outcome.json["details"]["attribute_inference"]
    assert (guess["attack"], guess["allowed"]) == ("diabetes", None)
    assert guess["risk"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "exactly one thing"),
        (("--synthetic", PATIENTS), "--holdout"),
        (("--synthetic", PATIENTS, "--holdout", PATIENTS, "--runs", 50), "needs a generator"),
        (("x.py:f",), "no claim"),
        (("x.py:f", "--epsilon", 1, "--domain", PATIENTS), "not JSON"),
    ],
)
def test_bad_flags_exit_2(cli, arguments, words):
    outcome = cli("synthetic", "--data", PATIENTS, *arguments)
    assert outcome.code == 2
    assert words in " ".join(outcome.err.split())


def test_datasynthesizer_has_a_fixed_seed_by_default(cli):
    pytest.importorskip("DataSynthesizer", reason="needs the libraries extra")
    target = f"{EXAMPLES}/datasynthesizer.py:with_defaults"
    outcome = cli("synthetic", target, *COMMON, *QUICK, "--neighbours", "replace", "--runs", 50)
    assert (outcome.code, outcome.json["findings"][0]["cause"]) == (1, "randomness")


def test_pac_synth_can_be_audited(cli):
    pytest.importorskip("pacsynth", reason="needs the libraries extra")
    target = f"{EXAMPLES}/pac_synth.py:generate"
    outcome = cli("synthetic", target, *COMMON, *QUICK, "--delta", 1e-5, "--runs", 30)
    assert (outcome.code, outcome.json["verdict"]) == (3, "inconclusive")


@pytest.mark.parametrize("depth", [3, 600, 100_000])
def test_a_nested_domain_is_bad_input(cli, tmp_path, depth):
    domain = tmp_path / "domain.json"
    domain.write_text('{"sex": ' + "[" * depth + "]" * depth + "}")
    outcome = cli("synthetic", "x.py:f", *COMMON, "--domain", domain)
    assert (outcome.code, "nested" in outcome.err) == (2, True)
