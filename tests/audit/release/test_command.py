"""`dpaudit release` from the command line to the verdict."""

import json
from pathlib import Path

import pytest

import dpaudit
from tests.audit.release import scripts

FLAGS = "--data", "people.csv", "--epsilon", 1, "--seed", 1, "--confidence", 0.999, "--json"


@pytest.fixture
def release(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts.PEOPLE.to_csv("people.csv", index=False)

    def audit(code, *more):
        Path("release.py").write_text(code)
        return cli("release", "release.py", *FLAGS, "--runs", 250, "--workers", 1, *more)

    return audit


@pytest.mark.parametrize("name", ["COUNT", "STAMPED", "BY_SHAPE", "SEEDED_BY_THE_CLOCK"])
def test_a_correct_script_is_not_refuted(release, name):
    outcome = release(getattr(scripts, name))
    assert (outcome.code, outcome.json["audit"]) == (0, "release"), outcome.err


def test_a_log_is_an_output_unless_only_others_are_named(release):
    assert release(scripts.LOGS_THE_SIZE).code == 1
    assert release(scripts.LOGS_THE_SIZE, "--output", "-").code == 0
    assert not Path("log.txt").exists()


def test_a_fixed_seed_is_a_violation_unless_it_is_secret(release):
    assert [one["cause"] for one in release(scripts.SEEDED).json["findings"]] == ["randomness"]
    assert release(scripts.SEEDED, "--secret-seed").code == 0


def test_a_seed_repeats_the_audit_on_any_number_of_workers(release):
    one, two = (release(scripts.COUNT, "--black-box", "--workers", n).json for n in (1, 2))
    assert one["measurements"] == two["measurements"] != []
    assert one["notes"] == two["notes"]


def test_a_replay_finds_the_fault_until_it_is_fixed(release, cli):
    Path("report.json").write_text(release(scripts.COUNT, "--", 0.05).out)
    again = "replay", "report.json", "--workers", 1, "--seed", 2
    assert cli(*again).code == 1
    assert cli(*again, "--arg", 1).code == 0
    Path("release.py").write_text(scripts.BY_SHAPE)
    assert "The target has changed" in cli(*again).out


def test_a_report_from_elsewhere_starts_no_module(release, cli):
    Path("release.py").write_text(scripts.COUNT)
    outcome = cli("release", "-m", "release", *FLAGS, "--runs", 150, "--workers", 1, "--", 0.01)
    assert outcome.code == 1
    Path("report.json").write_text(json.dumps(outcome.json | {"seed": 5}))
    assert "--target release" in cli("replay", "report.json").err


def test_a_suite_runs_a_script(release, tmp_path):
    Path("release.py").write_text(scripts.COUNT)
    Path("suite.toml").write_text(
        'workers = 1\n[[audit]]\nkind = "release"\nscript = "release.py"\ndata = "people.csv"\n'
        'arguments = [0.01]\noutput = "-"\nepsilon = 1\nruns = 150\n'
    )
    assert dpaudit.run_suite("suite.toml", seed=1).exit_code == 1


def test_the_time_limit_stops_a_script_that_hangs(release):
    outcome = release(f"{scripts.COUNT}while True: pass", "--time-limit", 0.5)
    assert (outcome.code, outcome.json["audit"]) == (3, "release")


def test_a_users_attack_gets_the_outputs_by_name(release):
    Path("attack.py").write_text("def score(output): return float(output['printed'][0][7:])")
    assert release(scripts.COUNT, "--attack", "attack.py:score", "--", 0.05).code == 1


def test_a_script_that_reads_another_file_is_bad_input(release):
    scripts.PEOPLE.to_csv("copy.csv", index=False)
    outcome = release(scripts.COUNT.replace("people.csv", "copy.csv"))
    assert outcome.code == 2
    assert "never reads" in outcome.err


def test_the_example_is_refuted_at_its_wrong_line(cli, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    files = "examples/publish.py", "--data", "examples/data/patients.csv"
    (finding,) = cli("release", *files, "--epsilon", 6, "--seed", 1, "--json").json["findings"]
    assert finding["location"] == {"file": "examples/publish.py", "line": 15}
    assert finding["code"].startswith("kilos")
