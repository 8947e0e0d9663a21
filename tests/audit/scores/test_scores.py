import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from dpaudit import Claim, Report, audit_scores


def gaussian_scores(mu, each_side, seed=0):
    member = np.repeat([1, 0], each_side)
    return np.random.default_rng(seed).normal(mu * member), member


@pytest.fixture
def saved(tmp_path):
    def save(scores, member):
        pd.DataFrame({"score": scores, "member": member}).to_csv(tmp_path / "s.csv", index=False)
        return tmp_path / "s.csv"

    return save


@pytest.mark.parametrize(
    ("mu", "each_side", "peer", "truth"),
    [(1, 10**3, 1.09, 4.38), (1, 10**4, 1.97, 4.38), (2, 10**3, 2.95, 10), (2, 10**4, 4.10, 10)],
)
def test_the_bound_reaches_that_of_jax_privacy(mu, each_side, peer, truth):
    bounds = [
        audit_scores(
            *gaussian_scores(mu, each_side, seed), design="independent", delta=1e-5
        ).epsilon_lower
        for seed in range(21)
    ]
    assert peer <= np.median(bounds) <= max(bounds) < truth


def test_auc_agrees_with_scikit_learn_despite_ties():
    scores, member = gaussian_scores(1, 300)
    report = audit_scores(scores.round(), member, design="observational")
    assert report.auc == pytest.approx(roc_auc_score(member, scores.round()))


@pytest.mark.parametrize(
    ("flags", "code", "verdict"),
    [
        ("--design independent --epsilon 0.5", 1, "violated"),
        ("--design independent --epsilon 4 --delta 1e-5", 0, "not_refuted"),
        ("--design independent --epsilon 9", 3, "inconclusive"),
        ("--design one-run --gdp 0.2", 1, "violated"),
        ("--design independent", 0, None),
        ("--design observational --epsilon 0.1", 3, "inconclusive"),
        ("--design observational --epsilon 4", 0, None),
    ],
)
def test_exit_code_and_json(cli, saved, flags, code, verdict):
    outcome = cli("scores", saved(*gaussian_scores(1, 1000)), *flags.split(), "--json")
    assert (outcome.code, outcome.json["verdict"]) == (code, verdict)
    assert outcome.json.keys() >= {
        *("format", "claim", "confidence", "seed", "epsilon_lower", "epsilon_ceiling"),
        *("runs", "findings", "untested", "auc"),
    }
    assert (outcome.json["epsilon_lower"] is None) == ("observational" in flags)
    assert Report.from_dict(outcome.json).to_dict() == outcome.json


def test_the_terminal_tells_the_story_in_order(cli, saved):
    file = saved(*gaussian_scores(1, 1000))
    text = cli("scores", file, "--design", "independent", "--epsilon", "0.5").out
    order = ["VIOLATED", "Claim", "TPR", "FPR", "Allowed", "Cause", "Fix", "Not tested"]
    labels = [label for line in text.splitlines() for label in order if line.startswith(label)]
    assert labels == order


def test_reversed_scores_are_pointed_out(cli, saved):
    scores, member = gaussian_scores(1, 1000)
    command = ["scores", saved(-scores, member), "--design", "independent", "--epsilon", "0.5"]
    outcome = cli(*command)
    assert outcome.code == 2
    assert "wrong way round" in outcome.err
    assert cli(*command, "--lower-is-member").code == 1


def test_the_order_of_tied_rows_gives_nothing_away():
    member = np.sort(np.random.default_rng(0).integers(0, 2, 2000))
    report = audit_scores(np.zeros(2000), member, Claim(epsilon=0.1), design="one-run")
    assert report.verdict == "inconclusive"
    assert report.epsilon_lower < 0.1


@pytest.mark.parametrize("design", ["independent", "one-run"])
@pytest.mark.parametrize("claim", [Claim(epsilon=1), Claim(gdp=0.5)], ids=["ε", "μ"])
def test_scores_that_could_not_have_shown_a_violation_clear_nothing(design, claim):
    rng = np.random.default_rng(0)
    member = rng.integers(0, 2, 4000)

    def verdict(scores):
        return audit_scores(scores, member, claim, design=design).verdict

    assert verdict(np.full(4000, 0.7)) == "inconclusive"
    assert verdict(np.arange(4000) < 4) == "inconclusive"
    assert verdict(member ^ (rng.random(4000) < 0.45)) == "not_refuted"


@pytest.mark.parametrize("design", ["independent", "one-run"])
def test_a_leak_at_the_wrong_end_of_the_scores_does_not_pass(design):
    rng = np.random.default_rng(0)
    member, scores = rng.integers(0, 2, 8000), rng.normal(size=8000)
    scores[(member == 1) & (rng.random(8000) < 0.02)] = -50
    report = audit_scores(scores, member, Claim(epsilon=1), design=design)
    assert report.verdict == "inconclusive"
    assert "add --lower-is-member" in report.details["inconclusive"][0]
    again = audit_scores(scores, member, Claim(epsilon=1), design=design, lower_is_member=True)
    assert again.verdict == "violated"


@pytest.mark.parametrize("design", ["independent", "one-run", "observational"])
def test_a_report_depends_on_the_order_of_the_scores_alone(design):
    scores, member = gaussian_scores(1, 500)
    first, second = (
        audit_scores(private + scale * scores, member, Claim(epsilon=1), design=design)
        for private, scale in ((73519.25, 1), (48267.5, 30))
    )
    assert first.to_json() == second.to_json()


def test_an_index_column_changes_nothing(cli, saved, tmp_path):
    scores, member = gaussian_scores(1, 300)
    pd.DataFrame({"score": scores, "member": member}).to_csv(tmp_path / "indexed.csv")
    plain, indexed = (
        cli("scores", file, "--design", "independent", "--json").json
        for file in (saved(scores, member), tmp_path / "indexed.csv")
    )
    assert plain["measurements"] == indexed["measurements"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "no file"),
        ("loss,member\n1,1\n", "", "no column 'score'"),
        ("score,member\n1,1\nnan,0\n", "", "row 3, column 'score'"),
        ("score,member\n1,1\n2,1\n", "", "All scores belong to members"),
        ("score,member\n1,1\n2,2\n", "", "row 3, column 'member'"),
        ("score,member\n1,1\n0,0\n", "--epsilon -1", "epsilon must be"),
        ("score,member\n1,1\n0,0\n", "--epsilon nan", "epsilon must be"),
        ("score,member\n1,1\n0,0\n", "--epsilon 1 --delta 1", "delta must be"),
        ("score,member\n1,1\n0,0\n", "--confidence 95", "give 0.95"),
        ("score,member\n1,1\n0,0\n", "--design paired", "Unknown design"),
        ("score,member\n1,1\n0,0\n", "--report nowhere/page.html", "folder that exists"),
        ("score,member\n" + "1,1\n" * 90 + "0,0\n" * 10, "--design one-run", "fair coins"),
    ],
    ids=range(12),
)
def test_bad_input_gets_one_message(cli, tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "s.csv").write_text(content)
    outcome = cli("scores", tmp_path / "s.csv", "--design", "independent", "--json", *flags.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert "Traceback" not in outcome.err


def test_a_traceback_is_shown_when_asked_for(cli):
    assert "Traceback" in cli("scores", "absent.csv", "--design", "one-run", "--traceback").err
