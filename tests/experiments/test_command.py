import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.catalogue import STUDIES
from experiments.command import main

ROOT = Path(__file__).parents[2]
PATIENTS = str(ROOT / "examples/data/patients.csv")


def test_a_seed_gives_the_same_bytes_in_another_process(study, tmp_path):
    command = [sys.executable, "-m", "experiments", "averaging", "--quick", "--seed", "3"]
    environment = {**os.environ, "PYTHONHASHSEED": "123", "PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    first = tmp_path / "build/experiments/averaging"
    results = (first / "results.csv").read_bytes()
    assert (study("averaging", "--seed", 3) / "results.csv").read_bytes() == results
    assert (study("averaging", "--seed", 4) / "results.csv").read_bytes() != results

    manifest = json.loads((first / "manifest.json").read_text())
    assert (manifest["study"], manifest["quick"], manifest["seed"]) == ("averaging", True, 3)
    assert manifest["parameters"]["query_epsilon"] == 0.1
    assert manifest["versions"]["numpy"] == np.__version__
    (figure,) = manifest["figures"]
    assert (first / figure).read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(first / "timings.csv").cpu_seconds.min() > 0


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_has_its_code_and_its_section_in_the_docs(name):
    assert callable(import_module(f"experiments.studies.{STUDIES[name].module}").measure)
    assert callable(import_module(f"experiments.figures.{STUDIES[name].module}").draw)
    assert f"(figures/{name}.png)" in (ROOT / "docs/experiments.md").read_text(encoding="utf-8")
    assert (ROOT / f"docs/figures/{name}.png").is_file()


def test_missing_libraries_are_skipped_with_a_reason(study, core_install):
    folder = study("library-comparison")
    skipped = json.loads((folder / "manifest.json").read_text())["skipped"]
    reasons = {one["rows"]: one["reason"] for one in skipped}
    assert list(reasons) == ["diffprivlib", "python-dp", "OpenDP", "R diffpriv"]
    assert "libraries" in reasons["OpenDP"] and "Rscript" in reasons["R diffpriv"]
    assert set(pd.read_csv(folder / "results.csv").library) == {"textbook Laplace"}


def test_the_users_column_is_read_as_the_product_reads_it(study, core_install, tmp_path):
    file = tmp_path / "heights.csv"
    file.write_text("Name;Height\n" + "".join(f"p{n};1,{50 + n % 40}\n" for n in range(200)))
    folder = study("library-comparison", "--data", file, "--column", "height", "--bounds", 1, 3)
    fixed = pd.read_csv(folder / "results.csv").query("upper_bound == 'fixed'")
    assert set(fixed.n) == {10, 30, 100, 200}
    # Laplace noise has a mean absolute value of its scale: the range over n·ε.
    assert np.mean(fixed.absolute_error * fixed.n * fixed.epsilon) == pytest.approx(2, rel=0.2)
    assert json.loads((folder / "manifest.json").read_text())["data"]["rows"] == 200


def test_a_users_columns_may_have_any_name(study, tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "table.csv"
    count = rng.integers(4, size=200)
    table = {"count": count, "secret": rng.normal(size=200), "ill": np.where(count, "no", "yes")}
    pd.DataFrame(table).to_csv(file, index=False)
    results = pd.read_csv(
        study("reconstruction", "--data", file, "--secret", "ill") / "results.csv"
    )
    # The first column gives the secret away, so the attacker needs no release.
    assert results.baseline.min() == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["averaging", "--data", PATIENTS], "takes no table"),
        (["defences", "--column", "age"], "takes no table"),
        (["averaging", "--seed", "-1"], "at least 0"),
        (["averaging", "--out", PATIENTS], "cannot be written"),
        (["synthetic", "--column", "age"], "--data FILE"),
        (["synthetic", "--data", "absent.csv"], "no file"),
        (["synthetic", "--data", PATIENTS, "--label", "age"], "takes no --label"),
        (["synthetic", "--data", PATIENTS, "--column", "age"], "2 to 20 columns"),
        (["tail-groups", "--data", PATIENTS], "needs --label and --group"),
        (["audit-vs-theory", "--data", PATIENTS, "--label", "weight"], "distinct values"),
        (["reconstruction", "--data", PATIENTS, "--secret", "smoke"], "Did you mean 'smoker'"),
        (["library-comparison", "--data", PATIENTS, "--column", "sex"], "column 'sex'"),
        (["library-comparison", "--data", PATIENTS, "--column=age", "--column=weight"], "one col"),
        (["library-comparison", "--data", PATIENTS, "--column=age", "--bounds", "9", "1"], "lower"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(
    arguments, words, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments, "--quick"]) == 2
    assert words in capsys.readouterr().err.partition("error: ")[2]
    assert not list(tmp_path.rglob("results.csv"))


def test_an_unknown_study_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tails"])
    assert "tail-groups" in capsys.readouterr().err
