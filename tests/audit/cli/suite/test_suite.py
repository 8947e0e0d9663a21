import json
import shlex
import shutil
from pathlib import Path

import pytest

from dpaudit import InputError, SuiteReport, load_report, run_suite
from dpaudit.audit.cli.suite.plan import read_plan

EXAMPLES = Path(__file__).parents[4] / "examples"
RELEASES = """
import numpy as np
def count(values, rng, size, scale=1.0):
    open("was run", "w").close()
    return len(values) + rng.laplace(scale=scale, size=size)
def crashes(values):
    raise KeyError("salary")
"""
SUITE = """
confidence = 0.99
seed = 5
workers = 1

[defaults]
data = "patients.csv"
column = "age"
epsilon = 1
runs = 6000

[[audit]]
name = "count"
kind = "mechanism"
target = "releases.py:count"
share = 3

[[audit]]
name = "scores"
kind = "scores"
file = "scores.csv"
design = "independent"
epsilon = 4
"""


@pytest.fixture
def suite(tmp_path):
    for name in ("patients.csv", "scores.csv"):
        shutil.copy(EXAMPLES / "data" / name, tmp_path)
    (tmp_path / "releases.py").write_text(RELEASES)

    def write(old="", new="", encoding="utf-8"):
        assert old in SUITE
        (tmp_path / "suite.toml").write_text(SUITE.replace(old, new, 1), encoding)
        return tmp_path / "suite.toml"

    return write


def test_the_audits_share_one_budget(suite):
    result = run_suite(suite())
    chances = [1 - entry.report.confidence for entry in result.audits]
    assert chances == pytest.approx([0.0075, 0.0025])
    assert (result.verdict, result.exit_code) == ("not_refuted", 0)


@pytest.mark.parametrize(
    ("old", "new", "code", "verdict"),
    [
        ("share = 3", "arg = {scale = 0.2}", 1, "violated"),
        ("epsilon = 4", "epsilon = 9", 3, "inconclusive"),
        (":count", ":crashes", 2, "inconclusive"),
    ],
)
def test_one_exit_code_for_all(cli, suite, old, new, code, verdict):
    outcome = cli("run", suite(old, new), "--json")
    assert (outcome.code, outcome.json["verdict"]) == (code, verdict)
    assert bool(outcome.json["findings"]) == (code == 1)
    assert outcome.json["audits"][1]["report"]["runs"] == 2000
    assert SuiteReport.from_dict(outcome.json).to_dict() == outcome.json


def test_a_target_that_ends_its_process_costs_one_audit(suite, capfd):
    file = suite("share = 3", "arg = {scale = 0.2}")
    sources = {
        "on_import": "import os; os._exit(0)",
        "in_a_call": "import ctypes\ndef count(values): ctypes.string_at(0)",
        "raises": "def count(values): raise KeyError('Ada Lovelace')",
    }
    for name, source in sources.items():
        (file.parent / f"{name}.py").write_text(source)
    entry = '[[audit]]\nkind = "mechanism"\ntarget = "{}.py:count"\n'
    added = "".join(map(entry.format, sources))
    file.write_text(file.read_text().replace("[[audit]]", f"{added}[[audit]]", 1))
    result = run_suite(file)
    verdicts = [entry.report and entry.report.verdict for entry in result.audits]
    assert (verdicts, result.exit_code) == ([None] * 3 + ["violated", "not_refuted"], 1)
    said = capfd.readouterr().err
    assert all(cause in said for cause in ("os._exit", "SIGSEGV", "Ada Lovelace"))
    for published in (result.to_json(), result.to_html(), str(result)):
        assert "Lovelace" not in published
        assert file.parent.name not in published


def test_secret_seed_is_a_key_like_any_other(suite):
    for old, expected in (("runs = 6000", [True, True]), ("share = 3", [True, False])):
        plan = read_plan(suite(old, "secret-seed = true"))
        assert [audit.job.secret_seed for audit in plan.audits] == expected


def test_each_report_records_a_command_that_reproduces_it(cli, suite, monkeypatch):
    file = suite("share = 3", 'arg = ["scale=0.2"]\nbounds = [-1, 200]')
    saved = run_suite(file).audits[0].report.to_dict()
    assert saved["provenance"]["versions"].keys() >= {"python", "numpy", "dpaudit"}
    assert len(saved["provenance"]["target_sha256"]) == 64
    monkeypatch.chdir(file.parent)
    again = cli(*shlex.split(saved["provenance"]["command"])[1:], "--workers", "1", "--json")
    # The versions list the libraries that each process has loaded.
    repeated = again.json
    del repeated["provenance"]["versions"], saved["provenance"]["versions"]
    assert repeated == saved


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_suite_in_any_encoding(suite, encoding):
    file = suite('"scores"', '"Größe"', encoding)
    assert [audit.name for audit in read_plan(file).audits] == ["count", "Größe"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "epsilon = 4",
            "epsilom = 4",
            r"audit 2 \('scores'\): 'epsilom' .* Did you mean 'epsilon'",
        ),
        ("epsilon = 4", 'epsilon = "4"', r"audit 2 .* 'epsilon' must be a number"),
        ("epsilon = 4", "epsilon = true", r"'epsilon' must be a number"),
        ("epsilon = 4", "epsilon = -4", r"audit 2 .* epsilon must be"),
        ("epsilon = 4", "confidence = 0.9", r"'confidence' belongs at the top"),
        ("epsilon = 4", "share = 0", r"'share' must be above 0"),
        ("epsilon = 4", "seed = -1", r"audit 2 .* seed"),
        ("epsilon = 4", "epsilon = = 4", r"not valid TOML.*line 23"),
        ('design = "independent"', "", r"'design' is missing"),
        ('design = "independent"', 'design = "paired"', r"audit 2 .* Unknown design"),
        ('kind = "scores"', 'kind = "score"', r"'kind' is 'score'"),
        ('name = "scores"', 'name = "count"', r"'name' is taken"),
        ("scores.csv", "absent.csv", r"audit 2 .* no file absent.csv"),
        ("share = 3", "bounds = [1]", r"'bounds' must be a list of 2"),
        ("seed = 5", "sead = 5", r"'sead' .* Did you mean 'seed'"),
        ("seed = 5", "format = 2", r"reads format 1"),
        ("runs = 6000", "rums = 6000", r"'rums'"),
    ],
)
def test_the_whole_file_is_checked_before_any_audit_starts(suite, old, new, message):
    file = suite(old, new)
    with pytest.raises(InputError, match=message):
        run_suite(file)
    assert not (file.parent / "was run").exists()


def without_new_keys(now, saved):
    if isinstance(saved, dict):
        return {key: without_new_keys(now[key], value) for key, value in saved.items()}
    if isinstance(saved, list):
        return [without_new_keys(*pair) for pair in zip(now, saved, strict=True)]
    return now


@pytest.mark.parametrize("name", ["report", "suite"])
def test_format_1_opens_whole(name):
    file = Path(__file__).parents[3] / "fixtures" / f"{name}-format-1.json"
    saved, opened = json.loads(file.read_text()), load_report(file)
    assert without_new_keys(opened.to_dict(), saved) == saved
    assert "VIOLATED" in str(opened)
    assert "VIOLATED" in opened.to_html()


@pytest.mark.parametrize(
    ("content", "message"),
    [("[1]", "not a dpaudit report"), ("{", "not JSON"), ('{"format": 99}', "Upgrade")],
)
def test_what_is_no_report_is_refused(cli, tmp_path, content, message):
    (tmp_path / "saved.json").write_text(content)
    outcome = cli("show", tmp_path / "saved.json")
    assert outcome.code == 2
    assert message in outcome.err


def test_a_services_wrong_argument_is_found_before_any_audit_runs(tmp_path):
    (tmp_path / "service.py").write_text("def open_service(values):\n    return sum\n")
    (tmp_path / "people.csv").write_text("age,ill\n30,0\n40,1\n")
    (tmp_path / "suite.toml").write_text(
        '[[audit]]\nkind = "reconstruct"\ntarget = "service.py:open_service"\n'
        'data = "people.csv"\nsecret = "ill"\narg = {scale = 1}\n'
    )
    with pytest.raises(InputError, match=r"audit 1.*scale"):
        run_suite(tmp_path / "suite.toml")


def test_a_default_that_an_audit_skips_is_told_if_it_changes_the_claim(suite, capfd):
    file = suite("runs = 6000", 'runs = 600\nneighbours = "replace"\nlabel = "ill"')
    file.write_text(file.read_text() + "workers = 2\n")
    count, scores = (entry.report for entry in run_suite(file).audits)
    said = capfd.readouterr().err
    assert count.claim.neighbours == "replace"
    assert "'neighbours' does not apply" in scores.warnings[0]
    assert scores.warnings[0] in said
    assert "no audit takes the default 'label'" in said
    assert "audit 2 ('scores'): 'workers' has no effect" in said
    assert said.count("warning:") == 3
