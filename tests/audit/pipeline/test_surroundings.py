"""What a script finds around it, in a replay and afterwards."""

import subprocess
import sys

import pytest

from dpaudit import Claim, InputError, audit_training
from tests.audit.pipeline.cases import DELTA, SCRIPTS, USUAL, people
from tests.audit.training.cases import quick_start

CLAIM = Claim(USUAL.epsilon(DELTA), DELTA)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people(1).to_csv("people.csv", index=False)
    with quick_start(1):
        yield tmp_path


def audit(script, *arguments, **options):
    options = {"data": "people.csv", "seed": 1, "confidence": 0.999, **options}
    return audit_training(script, CLAIM, arguments=arguments, **options)


def test_a_seeded_script_leaves_its_own_files_and_may_overwrite_old_ones(folder):
    subprocess.run([sys.executable, SCRIPTS / "with_numpy.py", "fixed_seed"], check=True)
    alone, table = (folder / "model.npz").read_bytes(), (folder / "people.csv").read_bytes()
    (folder / "model.npz").write_bytes(alone[::-1])
    report = audit(SCRIPTS / "with_numpy.py", "fixed_seed", secret_seed=True)
    assert report.verdict == "not_refuted", str(report)
    assert (folder / "model.npz").read_bytes() == alone
    assert (folder / "people.csv").read_bytes() == table
    assert {file.name for file in folder.iterdir()} == {"people.csv", "model.npz", "log.json"}


def test_a_default_device_still_places_tensors(folder):
    check = "import torch\nwith torch.device('meta'):\n    assert torch.tensor([]).is_meta\n"
    (folder / "train.py").write_text(check + (SCRIPTS / "with_numpy.py").read_text())
    assert audit("train.py", "no_noise").verdict == "violated"


def test_rows_that_a_word_marks_as_missing_may_be_dropped(folder):
    table = people(1)
    table.loc[::9, "occupation"] = "?"
    table.to_csv("people.csv", index=False)
    source = (SCRIPTS / "with_numpy.py").read_text()
    dropping = "[row for row in csv.DictReader(stream) if row['occupation'] != '?']"
    (folder / "train.py").write_text(source.replace("list(csv.DictReader(stream))", dropping))
    report = audit("train.py")
    assert report.verdict == "not_refuted" and report.details["public"] == ["the number of records"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": "absent.csv"}, "no file"),
        ({"data": "."}, "working folder"),
        ({"data": None, "unit": "client"}, "needs --data"),
        ({"unit": "nobody"}, "no column"),
        ({"outputs": "model.npz"}, "list"),
        ({"outputs": ["absent.pt"]}, "does not write"),
        ({"data": "other.csv"}, "never reads"),
    ],
)
def test_bad_input_names_its_cause(folder, options, words):
    people(2).to_csv("other.csv", index=False)
    with pytest.raises(InputError, match=words):
        audit(SCRIPTS / "with_numpy.py", **options)
