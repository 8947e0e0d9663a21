import json
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from sklearn.compose import make_column_transformer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from dpaudit import Claim, InputError, audit_finished_model, audit_predictions
from dpaudit.audit.model.finished.torch_files import ExportedModel
from dpaudit.audit.runtime.clock import current_clock
from tests.audit.model import zoo

X, Y = zoo.blobs(rows=400)
MEMBER = np.arange(400) < 200
INSIDE, OUTSIDE = (X[:200], Y[:200]), (X[200:], Y[200:])
LOGITS = X[:, :3] + np.eye(3)[Y] * MEMBER[:, None]


@pytest.fixture(autouse=True)
def seeded_models():
    np.random.seed(0)
    torch.manual_seed(0)


def auc(report, attack="loss"):
    details = report["details"] if isinstance(report, dict) else report.details
    return next(one["auc"] for one in details["attacks"] if one["attack"] == attack)


def true_auc(logits):
    return roc_auc_score(MEMBER, special.log_softmax(logits, axis=1)[np.arange(400), Y])


def warned(report, words):
    return any(words in warning for warning in report.warnings)


def test_plots_hold_unequal_sides_long_tails_and_the_claim_under_every_attack():
    members, others = (X[:100], Y[:100]), (X[100:], Y[100:])
    model = zoo.tree(*members)
    report = audit_finished_model(
        model, members, others, Claim(1), train=zoo.tree, shadows=8, seed=0, workers=1
    )
    roc, scores = report.plots[-2:]
    (limit,) = (series for series in roc.series if series.label == "the most allowed")
    assert min(limit.x) <= min(fpr for series in roc.series for fpr in series.x if fpr > 0)
    assert all(-0.1 < x < 1.1 for series in scores.series for x in series.x)


def test_a_claim_that_attacks_beat_is_inconclusive_and_shadows_add_strength():
    x, y = zoo.Memoriser.data(2000)
    sides = (x[:1000], y[:1000]), (x[1000:], y[1000:])
    report = audit_finished_model(
        zoo.Memoriser(*sides[0]), *sides, Claim(1), train=zoo.Memoriser, seed=0, workers=1
    )
    assert report.verdict == "inconclusive" and report.epsilon_lower is None
    assert audit_finished_model(zoo.Memoriser(*sides[0]), *sides, Claim(5), seed=0).verdict is None
    for attack, expected in zoo.Memoriser.aucs(reference_pairs=16).items():
        assert auc(report, attack) == pytest.approx(expected, abs=3 * zoo.auc_error(expected, 1000))
    assert any(series.style == "limit" for series in report.plots[0].series)
    assert not warned(report, "without the model")


def test_a_seed_repeats_the_audit_of_a_model_that_answers_at_random():
    x, y = zoo.Memoriser.data(100)
    sides = (x[:50], y[:50]), (x[50:], y[50:])
    one, other = (audit_finished_model(zoo.Memoriser(*sides[0]), *sides, seed=1) for _ in range(2))
    assert one.to_json() == other.to_json()


def test_warns_where_the_two_sides_differ_anyway():
    report = audit_finished_model(zoo.tree(*INSIDE), INSIDE, (X[200:] + 1, Y[200:]), seed=0)
    assert warned(report, "without the model")


def test_overlap_is_removed_and_equal_sides_are_refused():
    model = zoo.tree(*INSIDE)
    clean = audit_finished_model(model, INSIDE, OUTSIDE, seed=0)
    overlapping = audit_finished_model(model, INSIDE, (X[150:], Y[150:]), seed=0)
    assert overlapping.auc == clean.auc and warned(overlapping, "50 of 250")
    with pytest.raises(InputError, match="Every non-member"):
        audit_finished_model(model, INSIDE, INSIDE)


def test_a_pipeline_gets_its_own_table_and_equal_rows_of_few_values_stay():
    table = pd.DataFrame({"town": np.where(X[:, 0] > 1, "a", "b"), "y": np.array(list("zyx"))[Y]})
    encoder = make_column_transformer((OneHotEncoder(), ["town"]))
    model = make_pipeline(encoder, DecisionTreeClassifier()).fit(table[["town"]], table["y"])
    report = audit_finished_model(model, table[:200], table[200:], label="y", group="town", seed=0)
    overall = report.details["overall"]
    assert overall["non_members"] == 200
    assert overall["accuracy_members"] == model.score(table[:200], table["y"][:200])


@pytest.fixture
def saved(tmp_path, cli):
    table = pd.DataFrame(X).add_prefix("x").assign(y=Y)
    table[:200].to_csv(tmp_path / "in.csv", index=False)
    table[200:].to_csv(tmp_path / "out.csv", index=False)
    flags = ["--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv", "--json"]
    return lambda name, *more: cli("model", tmp_path / name, *flags, "--label", "y", *more)


def test_every_saved_form_gives_the_models_own_figures(saved, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    torch.manual_seed(0)
    model = zoo.network().eval()
    expected = true_auc(model(torch.tensor(X).float()).detach().numpy())
    wrapped = {f"_module.{name}": value for name, value in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "m.pt")
    safetensors.save_file(model.state_dict(), tmp_path / "m.safetensors")
    torch.export.save(torch.export.export(model, (torch.zeros(7, 6),)), tmp_path / "m.pt2")
    torch.save(model, tmp_path / "whole.pt")
    build = ["--architecture", "tests.audit.model.zoo:network"]
    ways = [("m.pt", *build), ("m.safetensors", *build), ("m.pt2",), ("whole.pt", "--allow-pickle")]
    assert [auc(saved(*way).json) for way in ways] == pytest.approx([expected] * 4, abs=1e-4)
    assert "--architecture" in saved("m.pt").err


def test_arrays(cli, tmp_path):
    joblib.dump(model := zoo.tree(*INSIDE), tmp_path / "m.joblib")
    for name, (x, y) in {"in": INSIDE, "out": OUTSIDE}.items():
        np.savez(tmp_path / name, x=x, y=y)
    sides = ["--members", tmp_path / "in.npz", "--non-members", tmp_path / "out.npz"]
    report = cli("model", tmp_path / "m.joblib", *sides, "--allow-pickle", "--json").json
    assert report["details"]["overall"]["accuracy_non_members"] == model.score(*OUTSIDE)


class Marker:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(("name", "save"), [("m.pkl", joblib.dump), ("m.pt", torch.save)])
def test_a_pickle_is_not_loaded_without_the_flag(saved, tmp_path, name, save):
    save(Marker(tmp_path / "ran"), tmp_path / name)
    outcome = saved(name)
    assert outcome.code == 2 and "--allow-pickle" in outcome.err
    assert not (tmp_path / "ran").exists()


class Varied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(6)
        self.scale = torch.arange(6.0)

    def forward(self, x):
        hidden = self.norm(self.conv(x.view(x.shape[0], 2, 3)).flatten(1)) * self.scale
        left, right = hidden.split([2, 4], dim=1)
        return torch.cat([left, right.max(1, keepdim=True).values], 1).log_softmax(1)


def test_an_exported_program_runs_as_torch_runs_it_and_only_as_data(saved, tmp_path):
    model, free = Varied().eval(), ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(model, (torch.zeros(4, 6),), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "m.pt2")
    expected = model(torch.tensor(X).float()).detach().double()
    torch.testing.assert_close(ExportedModel(tmp_path / "m.pt2")(X), expected)

    with (
        zipfile.ZipFile(tmp_path / "m.pt2") as old,
        zipfile.ZipFile(tmp_path / "e.pt2", "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("model.json"):
                edited = json.loads(content)
                edited["graph_module"]["graph"]["nodes"][0]["target"] = "torch.load"
                content = json.dumps(edited)
            new.writestr(name, content)
    outcome = saved("e.pt2")
    assert outcome.code == 2 and "more than data" in outcome.err


@pytest.mark.parametrize("release", ["2.6", "2.8"])
def test_a_program_from_an_older_torch_runs_as_it_did_there_and_only_as_data(
    saved, tmp_path, release
):
    path = Path(__file__).with_name("fixtures") / f"torch-{release}.pt2"
    there = [-1.43993974, -1.39844513, -1.28330612, -1.11639273, -0.99756819]
    here = ExportedModel(path)(np.sin(np.arange(30.0)).reshape(5, 6))
    assert here[:, 0].tolist() == pytest.approx(there, abs=1e-5)
    assert saved(path).code == 0

    torch.save({"w": Marker(tmp_path / "ran")}, tmp_path / "bad")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "e.pt2", "w") as new:
        for name in old.namelist():
            bad = name.endswith(".pt")
            new.writestr(name, (tmp_path / "bad").read_bytes() if bad else old.read(name))
    assert "--allow-pickle" in saved("e.pt2").err and not (tmp_path / "ran").exists()


def test_weights_are_not_loaded_by_a_torch_in_which_they_can_run_code(saved, tmp_path, monkeypatch):
    torch.save(zoo.network().state_dict(), tmp_path / "m.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    monkeypatch.setattr(torch, "load", None)
    outcome = saved("m.pt", "--architecture", "tests.audit.model.zoo:network")
    assert outcome.code == 2 and "torch>=2.10" in outcome.err


def test_the_risk_table_replaces_only_an_earlier_one(tmp_path):
    pd.DataFrame(LOGITS[:200]).to_csv(source := tmp_path / "m.csv", index=False)
    before = source.read_bytes()
    with pytest.raises(InputError, match="not replaced"):
        audit_predictions(pd.read_csv(source).to_numpy(), LOGITS[200:], risk_table=source)
    assert source.read_bytes() == before
    for rows in (200, 100):
        audit_predictions(LOGITS[:rows], LOGITS[200:], risk_table=tmp_path / "risk.csv")
        assert len(pd.read_csv(tmp_path / "risk.csv")) == rows


@pytest.mark.parametrize("form", [lambda z, axis: z, special.softmax, special.log_softmax])
def test_predictions_in_any_form(form):
    values = form(LOGITS, axis=1)
    report = audit_predictions((values[:200], Y[:200]), (values[200:], Y[200:]))
    assert report.verdict is None and auc(report) == pytest.approx(true_auc(LOGITS))
    unlabelled = audit_predictions(values[:200], values[200:])
    top = special.softmax(LOGITS, axis=1).max(axis=1)
    assert auc(unlabelled, "confidence") == pytest.approx(roc_auc_score(MEMBER, top))


def test_prediction_columns_are_matched_to_classes_by_their_headings(cli, tmp_path):
    names = np.array(["owl", "cat", "wildcat"])
    table = pd.DataFrame(special.softmax(LOGITS, axis=1), columns=[f"p_{n}" for n in names])
    table = table.assign(animal=names[Y], row=range(400), site=X[:, 5] > 0)
    table[:200].to_csv(tmp_path / "in.csv", index=False)
    table[200:].to_csv(tmp_path / "out.csv", index=False)
    sides = ["--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv"]
    more = ["--label", "animal", "--group", "site", "--report", tmp_path / "page.html", "--json"]
    report = cli("model", *sides, *more).json
    assert auc(report) == pytest.approx(true_auc(LOGITS))
    assert len(report["details"]["by_group"]) == 2


def test_tpr_at_low_fpr_of_losses_matches_the_closed_form():
    rng = np.random.default_rng(0)
    sides = rng.normal(-1, 1, 20_000), rng.normal(0, 1, 20_000)
    (attack,) = audit_predictions(*sides, outputs="losses").details["attacks"]
    assert attack["advantage"] == pytest.approx(0.3829, abs=0.015)
    assert attack["tpr_at_fpr"]["0.01"]["tpr"] == pytest.approx(0.0924, abs=0.012)
    assert not attack["tpr_at_fpr"]["0.001"]["too_small"]


def test_predictions_of_a_regression():
    y, values = X[:, 0], X[:, 0] + X[:, 4] * np.where(MEMBER, 0.5, 1)
    report = audit_predictions((values[:200], y[:200]), (values[200:], y[200:]))
    assert report.auc == pytest.approx(roc_auc_score(MEMBER, -abs(values - y)))


def test_bad_predictions_get_a_clear_error():
    with pytest.raises(InputError, match="--outputs logits"):
        audit_predictions(LOGITS[:200], LOGITS[200:], outputs="probabilities")
    with pytest.raises(InputError, match=r"NaN in 1 of the rows, first row 1 .* non-members"):
        audit_predictions([0.1, 0.2], [0.3, np.nan], outputs="losses")


def test_rows_without_a_label_are_attacked_by_what_needs_none(tmp_path):
    known = np.arange(400) % 4 == 0
    table = pd.DataFrame(LOGITS).assign(y=np.where(known, Y, np.nan))
    report = audit_predictions(table[:200], table[200:], label="y", risk_table=tmp_path / "r.csv")
    losses = special.log_softmax(LOGITS, axis=1)[np.arange(400), Y]
    top = special.softmax(LOGITS, axis=1).max(axis=1)
    assert auc(report) == pytest.approx(roc_auc_score(MEMBER[known], losses[known]))
    assert auc(report, "confidence") == pytest.approx(roc_auc_score(MEMBER, top))
    right = (LOGITS.argmax(axis=1) == Y)[known & MEMBER]
    assert report.details["overall"]["accuracy_members"] == pytest.approx(right.mean())
    assert warned(report, "no label") and len(pd.read_csv(tmp_path / "r.csv")) == 200

    table.loc[200:, "y"] = np.nan
    one_sided = audit_predictions(table[:200], table[200:], label="y")
    assert [one["attack"] for one in one_sided.details["attacks"]] == ["confidence", "entropy"]


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)])
def test_the_label_minus_one_is_no_label_where_it_has_no_prediction(columns):
    known, y = np.arange(400) % 4 == 0, Y % 2
    table = pd.DataFrame(special.softmax(LOGITS[:, :2], axis=1)[:, columns])
    marked, blank = (
        audit_predictions(one[:200], one[200:], label="y")
        for one in (table.assign(y=np.where(known, y, other)) for other in (-1, np.nan))
    )
    assert marked.details["attacks"] == blank.details["attacks"] and warned(marked, "label -1")


def test_labels_of_one_class_alone_leave_the_attacks_that_need_none():
    score = special.expit(LOGITS[:, 0])
    table = pd.DataFrame({"score": score, "y": pd.Series("ill", range(400)).where(Y == 0)})
    report = audit_predictions(table[:200], table[200:], label="y")
    assert auc(report, "confidence") == pytest.approx(roc_auc_score(MEMBER, abs(score - 0.5)))
    named = table.rename(columns={"score": "p_ill"})
    assert not warned(audit_predictions(named[:200], named[200:], label="y"), "constant answer")


def test_a_regression_with_few_labels_is_attacked_on_those():
    known, values = np.arange(400) % 3 == 0, X[:, 0] + X[:, 4] * np.where(MEMBER, 0.5, 1)
    y = np.where(known, X[:, 0], np.nan)
    report = audit_predictions((values[:200], y[:200]), (values[200:], y[200:]), Claim(1))
    assert report.auc == pytest.approx(roc_auc_score(MEMBER[known], -abs(values - y)[known]))


def test_a_finished_model_keeps_its_own_figures_where_time_is_up_before_the_shadows():
    def train(x, y):
        current_clock().deadline = 0
        return zoo.tree(x, y)

    model = zoo.tree(*INSIDE, depth=2)
    report = audit_finished_model(model, INSIDE, OUTSIDE, Claim(9), train=train, time_limit=600)
    assert report.verdict == "inconclusive" and report.details["shadows"] is None
    assert report.auc == audit_finished_model(model, INSIDE, OUTSIDE).auc
