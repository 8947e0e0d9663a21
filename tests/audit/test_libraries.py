"""Real libraries and other languages. Their noise takes no seed, so the confidence is strict."""

import importlib.util
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
NEIGHBOURS = {"opendp": "add-remove", "pydp": "add-remove", "diffprivlib": "replace"}


@pytest.fixture
def audit(cli, tmp_path):
    (tmp_path / "ages.csv").write_text("age\n34\n71\n28\n66\n45\n")
    flags = ["--data", tmp_path / "ages.csv", "--epsilon", 1, "--runs", 1500, "--workers", 1]
    return lambda *more: cli("mechanism", *more, *flags, "--confidence", 0.99999, "--seed", 0).code


def example(library, name):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    return f"{EXAMPLES}/libraries/with_{library}.py:{name}", "--neighbours", NEIGHBOURS[library]


@pytest.mark.parametrize("name", ["count", "total", "mean"])
@pytest.mark.parametrize("library", NEIGHBOURS)
def test_a_librarys_correct_statistics_are_not_refuted(audit, library, name):
    assert audit(*example(library, name)) == 0


def test_diffprivlibs_bounds_from_the_data_are_caught(audit):
    assert audit(*example("diffprivlib", "mean_without_bounds")) == 1


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
@pytest.mark.parametrize(("argument", "code"), [("", 0), ("unclipped", 1)])
def test_a_mean_in_r(audit, argument, code):
    command = f"Rscript '{EXAMPLES}/languages/mean.R' {argument}"
    assert audit("--command", command, "--neighbours", "replace") == code
