"""Files as people save them: with an index, an id or no header."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from dpaudit import InputError, audit_finished_model, audit_predictions
from tests.audit.model import zoo

RNG = np.random.default_rng(0)
MEMBER = np.arange(600) < 300
# Few values, as a small forest gives, and alike on both sides.
P = RNG.choice([0.5, 0.7, 0.9, 1.0], 600, p=[0.1, 0.1, 0.1, 0.7])
AUC = roc_auc_score(MEMBER, P)


def in_r(table, path):
    rows = (f'"{n + 1}",{a},{b}' for n, (a, b) in enumerate(table.to_numpy()))
    path.write_text("\n".join(['"","0","1"', *rows]))


SAVES = {
    "pandas": lambda table, path: table.reset_index(drop=True).to_csv(path),
    "shuffled": lambda table, path: table.sample(frac=1, random_state=0).to_csv(path),
    "id": lambda table, path: table.assign(id=range(300)).to_csv(path, index=False),
    "id of text": lambda t, path: t.assign(id=[f"p{n}" for n in range(300)]).to_csv(path),
    "id that repeats": lambda t, path: t.assign(id=np.arange(300) // 3).to_csv(path, index=False),
    "R": in_r,
    "NumPy": lambda table, path: np.savetxt(path, np.c_[range(300), table]),
}


@pytest.mark.parametrize("way", SAVES)
def test_predictions_keep_every_row_however_they_were_saved(way, cli, tmp_path):
    table = pd.DataFrame(np.c_[1 - P, P])
    SAVES[way](table[:300], tmp_path / "in.csv")
    SAVES[way](table[300:], tmp_path / "out.csv")
    sides = ["--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv"]
    report = cli("model", *sides, "--json").json
    overall = report["details"]["overall"]
    assert (overall["members"], overall["non_members"]) == (300, 300)
    assert report["auc"] == pytest.approx(AUC)


def test_whole_numbers_beside_the_predictions_are_not_read_as_classes():
    y, ids = RNG.integers(2, size=600), np.arange(600) % 300
    hard = pd.DataFrame({"id": ids, "p_0": 1.0 * (P < 1), "p_1": 1.0 * (P == 1), "y": y})
    report = audit_predictions(hard[:300], hard[300:], label="y")
    assert report.details["attacks"][0]["auc"] == pytest.approx(
        roc_auc_score(MEMBER, y == (P == 1))
    )
    unnamed_label = pd.DataFrame({"p": P, "y": y})
    assert audit_predictions(unnamed_label[:300], unnamed_label[300:]).auc == pytest.approx(AUC)


def test_headings_may_differ_in_case_and_a_faulty_row_is_an_error():
    table = pd.DataFrame({"p_0": 1 - P, "p_1": P})
    assert audit_predictions(table[:300], table[300:].rename(columns=str.upper)).auc == (
        pytest.approx(AUC)
    )
    table.iloc[0, 0] = np.inf
    with pytest.raises(InputError, match="outside"):
        audit_predictions(table[:300], table[300:])


def test_ids_that_name_people_show_an_overlap_of_coarse_predictions():
    table = pd.DataFrame({"p": P, "id": RNG.permutation(600)})
    report = audit_predictions(table[:300], table[250:])
    assert report.details["overall"]["non_members"] == 300 and report.auc == pytest.approx(AUC)


@pytest.mark.parametrize("takes_id", [False, True])
@pytest.mark.parametrize("ids", [np.arange(600) % 300, np.arange(600)], ids=["twice", "once"])
def test_an_id_beside_the_features_changes_no_figure(ids, takes_id, cli, tmp_path):
    x, y = zoo.blobs(rows=600, features=3)
    table = pd.DataFrame(x > 1).add_prefix("x").astype(int).assign(y=y)
    table.insert(0, "id", ids)
    features = table.iloc[:, 1 - takes_id : -1].to_numpy()
    model = DecisionTreeClassifier(max_depth=2, random_state=0).fit(features[:300], y[:300])
    joblib.dump(model, tmp_path / "m.joblib")
    table[:300].to_csv(tmp_path / "in.csv", index=False)
    table[300:].to_csv(tmp_path / "out.csv", index=False)
    sides = ["--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv"]
    report = cli("model", tmp_path / "m.joblib", *sides, "--label", "y", "--allow-pickle", "--json")
    details = report.json["details"]
    expected = roc_auc_score(MEMBER, model.predict_proba(features)[np.arange(600), y])
    assert details["overall"]["non_members"] == 300
    assert details["attacks"][0]["auc"] == pytest.approx(expected)
    assert takes_id or details["blind_auc"] < 0.6


def test_an_overlap_is_found_though_each_side_counts_its_rows_from_0():
    x, y = zoo.blobs(rows=400)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    model = DecisionTreeClassifier().fit(table[:200].drop(columns="y"), y[:200])
    sides = (side.reset_index(drop=True).reset_index() for side in (table[:200], table[150:]))
    report = audit_finished_model(model, *sides, label="y", seed=0)
    assert report.details["overall"]["non_members"] == 200
