import json
import subprocess
import sys

import pytest


@pytest.fixture
def risk(cli):
    return lambda flags: cli("risk", *flags.split())


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--gdp 1", "advantage", 0.382925),
        ("--gdp 1 --prior 0.1", "bayes_risk", 0.098664),
        ("--gdp 1 --baseline 1e-4", "attack_success", 0.003274),
        ("--gdp 1 --group 2 --fpr 0.01", "tpr", 0.372081),
        ("--gdp 0.5 --releases 4 --at-delta 1e-5", "epsilon", 4.377178),
        ("--laplace 1 --fpr 0.3", "tpr", 0.693434),
        ("--epsilon 1 --delta 1e-5 --fpr 0.01", "tpr", 0.027193),
        ("--epsilon 1 --delta 1e-5 --fpr 0", "tpr", 1e-5),
        ("--epsilon 1000 --at-delta 1e-12", "epsilon", 1000),
        ("--epsilon 0 --prior 0", "bayes_risk", 0),
        ("--zcdp 0.5 --fpr 0.1", "tpr", 0.48373),
        ("--rdp 2 1 --fpr 0.01", "tpr", 0.140426),
        ("--noise-multiplier 0.5 --sample-rate 0.002 --steps 10000 --fpr 1e-4", "tpr", 0.01347),
    ],
)
def test_every_source_answers(risk, flags, field, value):
    assert risk(f"{flags} --json").json[field] == pytest.approx(value, rel=1e-3)
    assert risk(flags).code == 0


def test_json_holds_only_the_answers_asked_for_and_stays_strict(risk):
    assert not {"tpr", "epsilon", "bayes_risk"} & risk("--gdp 1 --json").json.keys()
    assert risk("--gdp 1 --at-delta 0 --json").json["epsilon"] == "inf"


def test_the_posterior_is_said_to_need_delta_0(risk):
    pure, approximate = (
        " ".join(risk(f"--epsilon 3 {d}").out.split()) for d in ("", "--delta 1e-6")
    )
    assert "at most 16.9%" in pure and "only where δ = 0" in pure
    assert "a rare output may be conclusive" in approximate


def test_releases_show_three_methods(risk):
    bounds = risk("--epsilon 0.1 --releases 100 --at-delta 1e-5 --json").json["composition"]
    assert bounds["exact"] < bounds["advanced"] < bounds["basic"] == 10
    assert "advanced" in risk("--epsilon 0.1 --releases 100").out


@pytest.mark.parametrize(
    ("flags", "kinds", "words"),
    [
        ("--epsilon 1 --delta 1e-8 --records 1000000", [], ""),
        ("--epsilon 1 --records 1000000 --records-per-person 1", [], ""),
        ("--epsilon 1 --unit person --records-per-person 20", [], ""),
        ("--epsilon 1 --delta 1e-5 --records 1000000", ["delta"], "10 of the 1,000,000"),
        ("--gdp 0.5 --at-delta 1e-3 --records 5000", ["delta"], "5 of the 5,000"),
        ("--epsilon 0.5 --records-per-person 20", ["unit"], "ε is 10"),
        ("--epsilon 8", ["certainty"], "near certainty"),
        ("--noise-multiplier 0.3 --sample-rate 0.01 --steps 100", ["certainty"], "seldom fires"),
    ],
)
def test_warnings(risk, flags, kinds, words):
    warnings = risk(f"{flags} --json").json["warnings"]
    assert [warning["kind"] for warning in warnings] == kinds
    assert all(words in warning["message"] for warning in warnings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give a guarantee"),
        ("--gdp 1 --zcdp 1", "exactly one"),
        ("--gdp nan", "gdp"),
        ("--gdp 1 --fpr 2", "fpr"),
        ("--gdp 1 --prior -1", "prior"),
        ("--gdp 1 --records 0", "records"),
        ("--gdp 1 --unit house", "record or person"),
        ("--noise-multiplier 1", "--sample-rate"),
    ],
)
def test_bad_input_exits_2(risk, flags, message):
    outcome = risk(flags)
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_risk_loads_no_heavy_library():
    program = """
import json, sys
from dpaudit.audit.cli.main import run
for flags in ("--zcdp 0.1 --releases 3", "--noise-multiplier 1 --sample-rate 0.1 --steps 9"):
    assert run(["risk", *flags.split()]) == 0
print(json.dumps(list(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    loaded = set(json.loads(done.stdout.splitlines()[-1]))
    assert not loaded & {"torch", "pandas", "scipy.stats", "sklearn", "matplotlib"}


def test_dpsgd_is_said_to_need_poisson_sampling(risk):
    assert "shuffled" in risk("--noise-multiplier 1 --sample-rate 0.01 --steps 10").out
    assert "shuffled" not in risk("--epsilon 1").out


def test_a_small_advantage_does_not_read_as_a_coin_toss(risk):
    assert "right at most 50.1%" in " ".join(risk("--epsilon 0.001").out.split())


def test_the_bound_on_precision_names_its_limit(risk):
    text = " ".join(risk("--epsilon 1000 --delta 1e-5").out.split())
    assert "One that flags fewer may be surer" in text
