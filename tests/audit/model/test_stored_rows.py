from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KDTree, KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from dpaudit import Claim, audit_finished_model, audit_model
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.model.finished.torch_files import ExportedModel
from dpaudit.audit.model.games.game import Examples
from dpaudit.audit.model.games.kept_rows import STORED, KeptRows
from tests.audit.model import zoo

X, Y = zoo.blobs(rows=240)
INSIDE, OUTSIDE = (X[:120], Y[:120]), (X[120:], Y[120:])
voters = partial(KNeighborsClassifier, 40)


@pytest.fixture(autouse=True)
def seeded_models():
    np.random.seed(0)
    torch.manual_seed(0)


def stored(report):
    return next((a for a in report.details["attacks"] if a["attack"] == "stored rows"), None)


class Standardising:
    """Keeps its rows scaled by hand, in place."""

    def __init__(self, x, y):
        self.mean, self.sd = x.mean(axis=0), x.std(axis=0)
        self.rows = (x - self.mean) / self.sd

    def predict_proba(self, x):
        x -= self.mean
        x /= self.sd
        return np.full((len(x), 3), 1 / 3)


class Embedding(torch.nn.Module):
    def __init__(self, x, y):
        super().__init__()
        self.body, self.head = torch.nn.Linear(6, 12), torch.nn.Linear(12, 3)
        self.register_buffer("bank", self.body(torch.tensor(x).float()).tanh().detach())

    def forward(self, x):
        return self.head(self.body(x).tanh())


HOLDERS = {
    "kNN": voters().fit,
    "scaled and projected": make_pipeline(StandardScaler(), PCA(4), voters()).fit,
    "sparse": make_pipeline(FunctionTransformer(sparse.csr_matrix), voters()).fit,
    "bagged on some features": BaggingClassifier(voters(), 8, max_features=4, n_jobs=1).fit,
    "beside a forest": VotingClassifier(
        [("trees", RandomForestClassifier(3, max_depth=2)), ("near", voters())], voting="soft"
    ).fit,
    "calibrated": CalibratedClassifierCV(make_pipeline(StandardScaler(), voters()), cv=2).fit,
    "kernel ridge": KernelRidge(alpha=100).fit,
    "Gaussian process": GaussianProcessClassifier(optimizer=None).fit,
    "scaled by hand": Standardising,
    "embedded in a buffer": Embedding,
    **{
        name: partial(zoo.keeping, form=form)
        for name, form in {
            "KD-tree": lambda x, y: KDTree(x),
            "float32": lambda x, y: x.astype(np.float32),
            "bfloat16": lambda x, y: torch.tensor(x).bfloat16(),
            "rounded": lambda x, y: x.round(3),
            "transposed": lambda x, y: x.T,
            "flat": lambda x, y: x.ravel(),
            "table with labels": lambda x, y: pd.DataFrame(x).assign(y=y, name="a"),
            "pairs": lambda x, y: list(zip(x.tolist(), y, strict=True)),
            "keys": lambda x, y: dict(zip(map(tuple, x), y, strict=True)),
        }.items()
    },
}


@pytest.mark.parametrize("name", HOLDERS)
def test_rows_are_found_in_whatever_holds_them(name):
    report = audit_finished_model(HOLDERS[name](*INSIDE), INSIDE, OUTSIDE, seed=0)
    assert stored(report)["auc"] >= 0.99 and report.auc >= 0.99
    assert report.verdict is None and "holds members' rows" in report.warnings[0]


def test_rows_are_found_in_an_exported_program(tmp_path):
    free = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Embedding(*INSIDE), (torch.zeros(4, 6),), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "m.pt2")
    report = audit_finished_model(ExportedModel(tmp_path / "m.pt2"), INSIDE, OUTSIDE, seed=0)
    assert stored(report)["auc"] == 1


def test_a_saved_svc_shows_its_support_vectors_and_is_not_cleared(cli, tmp_path):
    table = pd.DataFrame(X + 3 * np.eye(3, 6)[Y]).add_prefix("x").assign(y=Y, town=["a", "b"] * 120)
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    model = make_pipeline(encoder, SVC(kernel="linear")).fit(table[:220].drop(columns="y"), Y[:220])
    joblib.dump(model, tmp_path / "m.joblib")
    table[:220].to_csv(tmp_path / "in.csv")
    table[220:].to_csv(tmp_path / "out.csv")
    sides = ["--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv"]
    more = ["--label", "y", "--allow-pickle", "--epsilon", 8, "--json"]
    outcome = cli("model", tmp_path / "m.joblib", *sides, *more)
    details = outcome.json["details"]
    assert outcome.code == 3 and "SVC.support_vectors_" in details["inconclusive"][0]
    assert details["attacks"][-1]["advantage"] == pytest.approx(len(model[-1].support_) / 220)


@pytest.mark.parametrize(
    "train",
    [
        LogisticRegression().fit,
        RandomForestClassifier(20, max_depth=2).fit,
        lambda x, y: voters().fit(*zoo.blobs(seed=1)),
        lambda x, y: voters().fit(X, Y),
        lambda x, y: voters().fit(x + np.random.normal(size=x.shape), y),
    ],
    ids=["linear", "forest", "public rows", "both sides", "noisy rows"],
)
def test_a_model_without_its_members_rows_is_left_alone(train):
    report = audit_finished_model(train(*INSIDE), INSIDE, OUTSIDE, Claim(1), seed=0)
    assert stored(report) is None and report.exit_code == 0


def test_the_labels_of_neighbours_are_not_taken_for_rows():
    x, y = zoo.blobs(rows=2400, features=3, classes=2)
    model = KNeighborsClassifier(6).fit(x[:1200], y[:1200])
    report = audit_finished_model(model, (x[:1200], y[:1200]), (x[1200:], y[1200:]), seed=0)
    assert stored(report)["auc"] == 1


def test_non_members_are_the_control_where_rows_coincide():
    rng = np.random.default_rng(0)
    ours, theirs, made_up = ((rng.integers(2, size=(300, 9)), Y[:100].repeat(3)) for _ in range(3))
    holder, twin = (
        audit_finished_model(voters().fit(*rows), ours, theirs, Claim(1), seed=0)
        for rows in (ours, made_up)
    )
    coinciding = np.mean([(row == ours[0]).all(axis=1).any() for row in theirs[0]])
    assert stored(holder)["auc"] == pytest.approx(1 - coinciding / 2)
    assert (holder.exit_code, twin.exit_code) == (3, 0) and stored(twin) is None


def audit(train, claim, **settings):
    return audit_model(train, (X, Y), claim, shadows=4, seed=0, workers=1, **settings)


@pytest.mark.parametrize(
    ("rows", "claim"),
    [(None, Claim(5, 1e-5)), (None, Claim(1, 1e-5, "replace")), (16, Claim(1, 1e-5))],
)
def test_a_private_model_that_keeps_rows_is_violated(rows, claim):
    train = partial(zoo.keeping, form=lambda x, y: x[:rows])
    report = audit(train, claim, confidence=0.999)
    (finding,) = report.findings
    assert finding.cause == "unprotected-state" and "Linear.kept" in finding.message
    assert stored(report)["advantage"] == pytest.approx((rows or 120) / 120)


def test_support_vectors_refute_the_claim_of_a_training_function():
    def train(x, y):
        return make_pipeline(StandardScaler(), SVC()).fit(x, y % 2)

    (finding,) = audit(train, Claim(1, 1e-5), confidence=0.999).findings
    assert "SVC.support_vectors_" in finding.message


def test_kept_rows_do_not_pass_under_a_claim_too_large_to_refute():
    report = audit(partial(zoo.keeping, form=lambda x, y: x[:4]), Claim(4), runs=64)
    assert report.verdict == "inconclusive"
    assert any("Linear.kept" in reason for reason in report.details["inconclusive"])


@pytest.mark.parametrize("form", [lambda x, y: X, lambda x, y: zoo.blobs(seed=1)[0]])
def test_rows_that_do_not_come_from_the_arguments_are_no_finding(form):
    assert audit(partial(zoo.keeping, form=form), Claim(1, 1e-5)).verdict == "not_refuted"


def test_a_private_guess_at_which_row_was_used_is_not_accused():
    """It names the planted candidate e times as often as any other, which ε = 1 allows."""
    rng, candidates = np.random.default_rng(0), Examples(X[:20], Y[:20])
    game = KeptRows(STORED, None, None, candidates, None, stored_in="", most_runs=256)
    coins = game.coins(rng, 256)
    named = rng.multinomial(1, np.where(coins, np.e, 1) / (np.e + 19))
    judge = Judge(Claim(1), confidence=0.9)
    ruling = judge.weigh(game.evidence(named, coins), share=1, attack="")
    assert not ruling.refuted and ruling.epsilon_ceiling > 2


def test_what_opacus_notes_on_a_module_is_no_part_of_the_model():
    def train(x, y):
        model = zoo.opacus(x, y, 3.0, epochs=0)
        model(torch.tensor(x).float())
        return model

    assert stored(audit(train, None)) is None
