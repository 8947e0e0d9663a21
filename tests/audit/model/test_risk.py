import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from dpaudit import (
    BatchedDpsgd,
    Claim,
    InputError,
    TargetError,
    audit_finished_model,
    audit_model,
    audit_predictions,
)
from dpaudit.audit.runtime import runner as pool
from dpaudit.audit.runtime.journal import Journal
from tests.audit.model import zoo

X, Y = zoo.blobs()
audit = partial(audit_model, shadows=8, seed=0, workers=1)


def aucs(report):
    return {one["attack"]: one["auc"] for one in report.details["attacks"]}


def test_the_attacks_reach_their_aucs_in_theory():
    report = audit(zoo.Memoriser, zoo.Memoriser.data(4000), shadows=16)
    found, theory = aucs(report), zoo.Memoriser.aucs(reference_pairs=7)
    assert report.verdict is None and report.auc == max(found.values())
    for attack, expected in theory.items():
        assert found[attack] == pytest.approx(expected, abs=3 * zoo.auc_error(expected, 4000))
    # These have no closed form, but beat the loss by more than chance could.
    chance = theory["loss"] + 3 * zoo.auc_error(theory["loss"], 4000)
    assert min(found["LiRA online"], found["RMIA"]) > chance
    assert any("too few for an FPR of 0.1%" in warning for warning in report.warnings)


def test_regression():
    report = audit(lambda x, y: KNeighborsRegressor(1).fit(x, y), (X[:, 1:], X[:, 0]))
    assert report.auc > 0.99 and report.details["overall"]["rmse_members"] == 0


def test_a_small_group_shows_what_the_average_hides(tmp_path, capsys):
    rare = np.arange(300) < 30
    labels = np.where(rare, np.array(list("abcde"))[np.arange(300) % 5], np.where(Y, "a", "b"))
    table = pd.DataFrame({"dose": np.where(rare, 9 + X[:, 0], Y > 0), "outcome": labels})
    table["site"] = np.where(rare, "island", "city")
    table["name"] = [f"secret{row}" for row in range(300)]
    table.loc[200, "dose"], table.loc[0, "outcome"] = np.nan, None
    report = audit(zoo.tree, table, label="outcome", group="site", risk_table=tmp_path / "risk.csv")
    city, island = report.details["by_group"]
    assert island["auc"] > 0.85 > 0.6 > city["auc"]
    assert island["accuracy_non_members"] < 0.5 < 0.95 < city["accuracy_non_members"]
    assert [one["name"] for one in report.details["by_class"]] == ["#1", "#2", "#3", "#4", "#5"]
    assert "by site: #1 is city, #2 is island" in capsys.readouterr().err
    risks = pd.read_csv(tmp_path / "risk.csv").set_index("row")["auc"]
    assert list(risks.index) == list(range(1, 300)) and risks.loc[:29].mean() > 0.9
    assert "secret" not in report.to_json()


@pytest.mark.parametrize("way", ["function", "saved", "losses"])
def test_a_report_holds_no_value_of_a_record_and_no_count_of_one(way):
    table = pd.DataFrame({"loss": 7654321 + X[:, 0], "y": np.where(Y, "MARKED a", "MARKED b")})
    table["site"] = np.where(np.arange(300) < 137, "MARKED c", "MARKED d")
    sides, names = (table[::2], table[1::2]), {"label": "y", "group": "site"}
    if way == "function":
        report = audit(zoo.refusing, table, Claim(1), arguments={"limit": 7654400}, **names)
    elif way == "saved":
        report = audit_finished_model(zoo.Linear(np.ones((3, 2))), *sides, seed=0, **names)
    else:
        report = audit_predictions(*sides, **names)
    assert not re.search(r"MARKED|(?<![\d.])(76543|7\.654)", report.to_json() + str(report))
    parts = report.details["by_class"] + report.details["by_group"]
    assert len(parts) == 4 and {part["members"] for part in parts} == {None}
    assert any("real records without noise" in note for note in report.notes)


class Head(torch.nn.Module):
    def __init__(self, x, y, form):
        super().__init__()
        self.register_buffer("weights", torch.tensor(x.T @ (2.0 * y - 1)).float() / len(y))
        self.form, self.dropout = form, torch.nn.Dropout(0.9)

    def forward(self, x):
        return self.form(self.dropout(x) @ self.weights)


def two_columns(z):
    return torch.stack([-z / 2, z / 2], dim=1)


def test_every_form_of_torch_output_gives_the_same_figures():
    forms = [
        lambda z: z,
        lambda z: z.sigmoid()[:, None],
        two_columns,
        lambda z: two_columns(z).softmax(1),
        lambda z: (two_columns(z).log_softmax(1), z),
    ]
    first, *others = (aucs(audit(partial(Head, form=form), (X, Y % 2))) for form in forms)
    assert all(other == pytest.approx(first, abs=2e-3) for other in others)


@pytest.mark.parametrize("train", [zoo.tree, zoo.class_sums])
def test_a_class_that_half_of_the_shadows_lack_exposes_its_one_record(train):
    report = audit(train, (X, np.r_[Y[:-1], 3]))
    assert {"row": 299, "auc": 1.0} in report.details["most_exposed"] or (
        train is zoo.tree and report.details["by_class"][-1]["auc"] == 1
    )


def test_nan_losses_are_an_error_or_a_warning():
    def unstable(x, y, chance):
        diverged = chance == 1 or (len(y) < 300 and np.random.rand() < chance)
        return zoo.Linear(np.full((6, 3), np.nan if diverged else 1.0))

    with pytest.raises(TargetError, match="NaN for 300 of 300"):
        audit(unstable, (X, Y), arguments={"chance": 1})
    report = audit(unstable, (X, Y), arguments={"chance": 0.15}, shadows=32)
    assert report.auc == 0.5 and any("NaN loss" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("train", "data", "error", "words"),
    [
        (lambda x, y: None, (X, Y), TargetError, "must return"),
        (lambda x, y: 1 / 0, (X, Y), TargetError, "ZeroDivisionError"),
        (lambda x, y: zoo.Linear(np.ones((6, 2))), (X, Y), TargetError, "2 columns for 3 classes"),
        (zoo.tree, (X, Y[1:]), InputError, "one value per row"),
        (zoo.tree, (X[:3], Y[:3]), InputError, "too few"),
        (zoo.tree, pd.DataFrame(X), InputError, "--label"),
    ],
)
def test_clear_errors(train, data, error, words):
    with pytest.raises(error, match=words):
        audit(train, data)


def test_a_recipe_trains_its_shadows_in_one_batch(monkeypatch):
    sizes, original = [], BatchedDpsgd.train_many
    monkeypatch.setattr(
        BatchedDpsgd, "train_many", lambda *a: (sizes.append(len(a[3])), original(*a))[1]
    )
    report = audit(BatchedDpsgd(zoo.network, 0.5, 1, 0.3, 30, 2), (X, Y))
    assert (
        sizes[-1] == 8
        and set(sizes[:-1]) == {1}
        and report.details["overall"]["accuracy_non_members"] > 0.6
    )


@pytest.fixture
def project(tmp_path, cli):
    (tmp_path / "depths.py").write_text("DEPTH = 9\n")
    (tmp_path / "extra").write_text("0")
    (tmp_path / "fit.py").write_text(
        "from pathlib import Path\nimport depths\nfrom tests.audit.model import zoo\n"
        "def train(x, y, less=0):\n"
        "    extra = int(Path(__file__).with_name('extra').read_text())\n"
        "    return zoo.tree(x, y, depths.DEPTH - less - extra)\n"
    )
    pd.DataFrame(X).add_prefix("x").assign(y=Y).to_csv(tmp_path / "data.csv", index=False)
    flags = ["--data", tmp_path / "data.csv", "--label", "Y", "--shadows", 6, "--workers", 1]

    def run(*more, cache=("--cache", tmp_path / "kept")):
        target = f"{tmp_path}/fit.py:train"
        return cli("model", target, *flags, "--seed", 1, "--json", *cache, *more).json

    return run


def cached(report):
    return report["details"]["shadows"]["cached"]


def test_cache_is_reused_and_a_damaged_entry_is_trained_again(project, tmp_path):
    first, again = project(), project()
    assert (cached(first), cached(again), cached(project("--no-cache"))) == (0, 6, 0)
    assert str(tmp_path) not in str(first["notes"])
    flipped, cut, _ = sorted((tmp_path / "kept").iterdir())
    assert cut.stat().st_mode & 0o077 == 0
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    cut.write_bytes(cut.read_bytes()[:100])
    mended = project()
    assert cached(mended) == 2
    assert (
        first["details"]["attacks"] == again["details"]["attacks"] == mended["details"]["attacks"]
    )


def test_shadows_reach_the_disk_only_where_a_cache_is_named(project, monkeypatch):
    journalled = []
    monkeypatch.setattr(pool, "_LEAST_SAVED_SECONDS", 0)
    monkeypatch.setattr(pool, "_SAVED_BYTES_PER_SECOND", np.inf)
    monkeypatch.setattr(Journal, "put", lambda self, key, content: journalled.append(content))
    assert cached(project(cache=())) == cached(project(cache=())) == 0
    assert not list(Path(os.environ["DPAUDIT_CACHE"]).rglob("*.npz"))
    assert not any(b"numpy._core" in content for content in journalled)


def test_the_cache_tells_bound_arrays_apart(tmp_path):
    def train(x, y, weights):
        return zoo.Linear(weights + np.random.default_rng().normal(size=weights.shape))

    for weights in np.zeros((6, 3)), np.ones((6, 3)):
        report = audit(train, (X, Y), arguments={"weights": weights}, cache=tmp_path)
        assert report.details["shadows"]["cached"] == 0


def test_cache_notices_every_change(project, tmp_path):
    project()
    assert cached(project("--seed", 2)) == cached(project("--arg", "less=1")) == 0
    data = (tmp_path / "data.csv").read_text()
    changes = {
        "depths.py": "DEPTH = 9  # edited\n",
        "extra": "6",
        "data.csv": data + "0,0,0,0,0,0,1",
    }
    for name, text in changes.items():
        (tmp_path / name).write_text(text)
        assert cached(project()) == 0, name
