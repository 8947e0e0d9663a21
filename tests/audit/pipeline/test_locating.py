import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, Report, audit_training, theory
from dpaudit.audit.core.location import Location
from dpaudit.audit.training.pipeline.recording.value_hashes import MODULUS, of_array
from dpaudit.audit.training.watch.hooks import note_lines
from dpaudit.audit.training.watch.loops import LoopLengths
from dpaudit.audit.training.watch.statements import clipping_line
from tests.audit.pipeline import located_cases as cases
from tests.audit.pipeline.cases import DELTA, USUAL, Pipeline, people
from tests.audit.training.cases import CONFIDENCE, quick_start

LOADING = """\
import numpy as np, pandas as pd
people, rng = pd.read_csv("people.csv"), np.random.default_rng()
x = people[["age", "hours_per_week"]].to_numpy(float) / 40"""
TRAINING = """\
weights = np.zeros(2)
for epoch in range(4):
    for step in range(10):
        gradients = weights - x[rng.random(len(x)) < 0.1]
        gradients /= np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))
        weights = weights - (gradients.sum(0) + rng.normal(0, 2, 2)) / 600
np.save("weights.npy", weights)"""
OPACUS = """\
import pandas as pd, torch, opacus
people = pd.read_csv("people.csv")
x = torch.tensor(people[["age", "hours_per_week"]].to_numpy()).float() / 40
y = torch.tensor((people.income == ">50K").to_numpy()).float()[:, None]
model, engine = torch.nn.Linear(2, 1), opacus.PrivacyEngine(accountant="rdp")
model, optimizer, criterion, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=60),
    noise_multiplier=2,
    max_grad_norm=0.5,
    criterion=torch.nn.BCEWithLogitsLoss(),
    grad_sample_mode="ghost",
)"""
GHOST_STEPS = """\
for epoch in range(4):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), labels)
        loss.backward()
        optimizer.step()"""


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people(1).to_csv("people.csv", index=False)

    def run(script, **options):
        with quick_start(1):
            claim = Claim(USUAL.epsilon(DELTA), DELTA)
            return audit_training(script, claim, seed=1, confidence=CONFIDENCE, **options)

    return run


def notebook(*sources, indent=1):
    cells = [{"cell_type": "markdown", "source": ["# Title"]}]
    cells += [{"cell_type": "code", "source": one.splitlines(keepends=True)} for one in sources]
    Path("train.ipynb").write_text(json.dumps({"cells": cells}, indent=indent))
    return "train.ipynb"


@pytest.mark.parametrize(
    ("compute", "mixes"),
    [
        (lambda table: table.age / 15, False),
        (lambda table: table[table.age > 40].sort_values("age"), False),
        (lambda table: pd.concat([table, table[table.income == ">50K"]]), False),
        (lambda table: table.age - table.age.mean(), True),
        (lambda table: table.occupation.value_counts(), True),
        (lambda table: np.unique(table.age * table.hours_per_week), True),
    ],
)
def test_hashes_add_up_unless_a_cell_follows_from_several_records(compute, mixes):
    base, other = people(1), people(2)
    halves = [pd.concat([a[:300], b[300:]]) for a, b in ((base, other), (other, base))]
    sums = [of_array(compute(table)).numbers for table in (base, other, *halves)]
    assert bool((sums[0] + sums[1] - sums[2] - sums[3]) % MODULUS) == mixes


@pytest.mark.parametrize(
    "command",
    [
        "with_sklearn.py keeps_the_best",
        "with_numpy.py capped_at_a_quantile",
        "with_numpy.py one_draw_for_all",
        "two_layers.py per_layer",
    ],
)
def test_a_finding_names_the_line_and_the_kind_of_fault(command):
    cases.check_location(command)


def test_plain_steps_after_the_noisy_ones_are_not_passed_where_nothing_is_saved():
    correct, tuned = (
        Pipeline(f"two_layers.py unsaved{variant}", cases.SHORT).audit()
        for variant in ("", " then_plain_steps")
    )
    assert (correct.verdict, tuned.verdict) == ("not_refuted", "inconclusive")
    assert "layers" in str(tuned)


@pytest.mark.parametrize("pipeline", cases.SPREADS)
def test_noise_that_is_drawn_within_bounds_counts(pipeline):
    pytest.importorskip("diffprivlib")
    pipeline.check()


def test_no_name_that_is_made_from_a_record_is_published():
    report = Pipeline("with_sklearn.py named_by_a_record", USUAL, "unprotected-state").check()
    text = json.dumps(report.to_dict())
    assert people(1).occupation[1] not in text and "first.npy" in text
    assert "a file's name" in report.findings[0].message


@pytest.mark.parametrize("names", ["zq{}clinic", "{}", "Mercy people {}", "people"])
def test_no_part_of_a_persons_name_is_shown_though_the_script_spells_it(names, tmp_path):
    def write(path, seed):
        table = people(seed)
        named = [names.format(one) if one == 25 else f"Wyx{one}" for one in table.client]
        table.assign(client=named).to_csv(path, index=False)

    (tmp_path / "train.py").write_text(
        "import numpy as np, pandas as pd\n"
        "table = pd.read_csv('people.csv')\n"
        "np.save('mean.npy', table.age.clip(0, 25).sum() + np.random.normal(0, 1e4))\n"
        "table.groupby('client').age.max().to_json('oldest.json')\n"
    )
    options = {"unit": "client"}
    report = Pipeline("train.py", 1.0, "unprotected-state", options, tmp_path, write).check()
    assert "saves * in oldest.json, which" in report.findings[0].message


def test_a_fit_that_reaches_no_released_file_does_not_count():
    assert any("40 of the 80 steps" in note for note in cases.UNRELEASED.check().notes)


def test_the_noise_of_a_library_counts():
    pytest.importorskip("pydp")
    report = cases.LIBRARIES["pydp", "composition"].check()
    assert report.details["bill"]["epsilon"] == pytest.approx(
        cases.WITH_A_MEAN.epsilon(DELTA), 0.02
    )


def test_a_checkpoint_without_its_accountant_is_not_passed():
    report = cases.resumed("afresh", cases.SHORT, max_steps=4)
    assert report.verdict == "inconclusive" and "checkpoint.pt" in str(report)


def test_a_replayed_notebook_has_the_cell_of_its_finding(audit):
    file = notebook(f"%matplotlib inline\n{LOADING}", "%%time\nx = x - x.mean(0)", TRAINING)
    report = audit(file, data="people.csv")
    stored = json.loads(json.dumps(report.to_dict()))
    place = stored["findings"][0]["location"]
    assert (place["file"], place["cell"], place["cell_line"]) == (file, 3, 2)
    assert "x.mean(0)" in Path(file).read_text().splitlines()[place["line"] - 1]
    assert Report.from_dict(stored).findings[0].location == report.findings[0].location
    assert "(cell 3, line 2)" in str(report) and report.details["bill"]["places"][0]["cell"] == 4


def test_a_probed_notebook_names_a_column_loss_and_the_files_read(audit):
    report = audit(notebook(f"%pip install opacus\n{OPACUS}", GHOST_STEPS), max_steps=2)
    (finding,) = report.findings
    assert finding.cause == "clipping" and "[B, 1]" in finding.message
    assert (finding.location.cell, finding.location.cell_line) == (3, 4)
    assert report.details["files_read"] == ["people.csv"] and "--data" in str(report)


def test_a_stopped_module_says_what_the_whole_run_would_spend(audit):
    Path("project").mkdir()
    Path("project/loading.py").write_text(LOADING)
    Path("project/train.py").write_text(f"from .loading import np, rng, x\n{TRAINING}")
    report = audit(None, module="project.train", data="people.csv", max_steps=12)
    whole = {"steps": 40, "epsilon": theory.dpsgd(2, 0.1, 40).epsilon(DELTA)}
    assert report.verdict == "not_refuted" and report.details["whole_run"] == pytest.approx(
        whole, 0.02
    )


@pytest.mark.parametrize("indent", [1, None])
def test_a_cell_is_found_however_the_notebook_is_laid_out(tmp_path, monkeypatch, indent):
    from dpaudit.audit.runtime.script.notebook import notebook_source

    monkeypatch.chdir(tmp_path)
    file = notebook("%%capture\na = 1", "%%bash\nls\nls", "b = 2\nc = 3", indent=indent)
    place = Location.of(file, notebook_source(Path(file))[0].split("\n").index("c = 3") + 1)
    assert (place.cell, place.cell_line, place.code) == (4, 2, "c = 3")


def run_file(tmp_path, source, **names):
    def _execute_script():
        exec(compile(source, str(file), "exec"), names)

    (file := tmp_path / "script.py").write_text(source)
    _execute_script()
    return names


@pytest.mark.parametrize(
    ("loops", "turns"),
    [
        ("for e in range(1, n + 1):\n for i, b in enumerate(data):\n  look()", 15),
        ("for e in range(n):\n for b in data:\n  for p in data[:1]:\n   look()", 15),
        ("def fit():\n for b in data:\n  look()\n[fit() for rate in (1, 2)]", 10),
        ("step = 0\nwhile step < 2 * n:\n step += 1\n look()", 6),
        ("for e in range(n):\n for b in map(str, data):\n  look()", None),
        ("for e in range(n):\n look(), look()", None),
    ],
)
def test_the_length_of_a_run_follows_from_its_loops(tmp_path, loops, turns):
    lengths, seen = LoopLengths(), []

    def look():
        lengths.look()
        seen.append(lengths.turns())

    run_file(tmp_path, loops, n=3, data=list("abcde"), look=look)
    assert seen[1] == turns


def test_the_clipping_is_found_among_the_lines_that_ran(tmp_path):
    source = """\
stop = note_lines(lines)
g = np.clip(np.ones(3), 0, 9)
size = np.sqrt((g**2).sum())
if False:
    g = g * min(1, 2 / size)
g = g / max(1, size)
stop()"""
    before, lines = sys.gettrace(), []
    run_file(tmp_path, source, np=np, note_lines=note_lines, lines=lines)
    assert clipping_line(lines) == (str(tmp_path / "script.py"), 6) and sys.gettrace() is before
