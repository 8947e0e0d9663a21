import json
import shlex
import sys
from pathlib import Path

import pytest

from dpaudit import Claim, InputError, Verdict, audit_mechanism, replay
from tests.audit.mechanism import zoo

ROOT = Path(__file__).parents[3]
RELEASES = ROOT / "examples/mechanisms/releases.py"
PATIENTS = ROOT / "examples/data/patients.csv"
QUICK = ("--epsilon", 1, "--runs", 4000, "--workers", 1, "--confidence", 0.999, "--seed", 0)
RELEASE = "import numpy as np\ndef release(v, scale=1):\n    print('hi')\n    return {}\n"
PROGRAM = """
import json, random, sys
for line in sys.stdin:
    request = json.loads(line)
    rng, scale = random.Random(request["seed"]), request["arguments"]["scale"]
    noise = [rng.expovariate(1) - rng.expovariate(1) for _ in range(request["size"])]
    print(json.dumps({"outputs": [len(request["data"]) + scale * z for z in noise]}), flush=True)
"""


@pytest.fixture
def ages(tmp_path):
    (tmp_path / "ages.csv").write_text("age\n" + "\n".join(map(str, range(20, 50))))
    return tmp_path / "ages.csv"


def saved(outcome, folder):
    assert outcome.code == 1, outcome.err
    (folder / "report.json").write_text(outcome.out)
    return folder / "report.json"


@pytest.mark.parametrize(
    ("name", "flags", "code"),
    [
        ("total", ["--column", "age"], 0),
        ("mean", ["--column", "age", "--neighbours", "replace"], 0),
        ("mean_with_bound_from_data", ["--column", "age", "--neighbours", "replace"], 1),
        ("patients_by_region", ["--column", "region", "--unit", "patient"], 1),
    ],
)
def test_the_examples_get_their_verdicts(cli, name, flags, code):
    outcome = cli("mechanism", f"{RELEASES}:{name}", "--data", PATIENTS, *flags, *QUICK)
    assert outcome.code == code, outcome.out + outcome.err


def test_replay_confirms_a_fault_and_then_its_fix(cli, tmp_path, ages):
    file = tmp_path / "release.py"
    file.write_text(RELEASE.format("len(v) + np.random.laplace(scale=0.2 * scale)"))
    report = saved(cli("mechanism", f"{file}:release", "--data", ages, *QUICK, "--json"), tmp_path)
    again = cli("replay", report, "--workers", 1, "--seed", 0, "--json")
    assert again.code == 1
    assert again.json["findings"][0]["tpr"] != json.loads(report.read_text())["findings"][0]["tpr"]
    assert cli("replay", report, "--workers", 1, "--seed", 1, "--arg", "scale=5").code == 0

    file.write_text(RELEASE.format("{'n': 1000 - len(v) + np.random.laplace(scale=0.2)}"))
    assert cli("replay", report, "--workers", 1, "--seed", 1).code == 1
    file.write_text(RELEASE.format("len(v) + np.random.laplace()"))
    fixed = cli("replay", report, "--workers", 1, "--seed", 1)
    assert fixed.code == 0
    assert "has changed" in fixed.out

    ages.write_text("age\n1\n2\n")
    changed = cli("replay", report)
    assert changed.code == 2
    assert "data has changed" in changed.err


def test_a_given_neighbour_is_audited_and_replayed(cli, tmp_path, ages):
    other = tmp_path / "other.csv"
    other.write_text(ages.read_text() + "\n100\n")
    target = f"{RELEASES}:count_and_total"
    outcome = cli("mechanism", target, "--data", ages, "--neighbour", other, *QUICK, "--json")
    assert "the given neighbour" in outcome.json["findings"][0]["witness"]["summary"]
    assert cli("replay", saved(outcome, tmp_path), "--workers", 1, "--seed", 1).code == 1


def test_a_program_is_audited_and_replayed_only_on_request(cli, tmp_path, ages):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = ("--command", shlex.join([sys.executable, str(tmp_path / "program.py")]))
    audit = ("mechanism", *command, "--data", ages, *QUICK, "--json")
    assert cli(*audit, "--arg", "scale=1").code == 0
    report = saved(cli(*audit, "--arg", "scale=0.3"), tmp_path)
    refused = cli("replay", report)
    assert refused.code == 2
    assert "--command" in refused.err
    assert cli("replay", report, *command, "--workers", 1, "--seed", 1).code == 1


def test_a_program_that_hangs_is_a_failure(cli, ages):
    command = shlex.join([sys.executable, "-c", "import time; time.sleep(60)"])
    outcome = cli(
        "mechanism", "--command", command, "--command-timeout", 0.2, "--data", ages, *QUICK
    )
    assert outcome.code == 2
    assert "0.2" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--epsilon", 1], "exactly one thing"),
        ([f"{RELEASES}:total"], "no claim"),
        ([f"{RELEASES}:total", "--epsilon", 1, "--column", "height"], "height"),
        ([f"{RELEASES}:total", "--epsilon", 1, "--neighbours", "swap"], "Choose from"),
        ([f"{RELEASES}:patients_by_region", "--epsilon", 1], "IndexError"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, ages, arguments, words):
    outcome = cli("mechanism", *arguments, "--data", ages)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize(
    "name", ["nan_survives_the_clip", "textbook_laplace", "sparse_vector_without_query_noise"]
)
def test_each_kind_of_witness_replays_from_json(name):
    animal = zoo.BROKEN[name]
    report = animal.audit(runs=10_000)
    again = replay(json.loads(report.to_json()), animal.release, animal.data, seed=5, workers=1)
    assert [f.cause for f in again.findings] == [f.cause for f in report.findings] != []


def test_an_edited_witness_cannot_accuse_correct_code():
    report = zoo.BROKEN["unclipped_sum"].audit(runs=2000).to_dict()
    report["findings"][0]["witness"]["pair"]["second"][0]["copies"] = 5
    with pytest.raises(InputError, match="not add-remove neighbours"):
        replay(report, zoo.batched_count, zoo.AGES)
    del report["findings"][0]["witness"]["pair"]["second"]
    with pytest.raises(InputError, match="damaged"):
        replay(report, zoo.batched_count, zoo.AGES)


def test_a_report_without_findings_has_nothing_to_replay():
    report = audit_mechanism(zoo.batched_count, zoo.AGES, Claim(epsilon=2), runs=500, seed=0)
    assert report.verdict is Verdict.NOT_REFUTED
    with pytest.raises(InputError, match="no findings"):
        replay(report, zoo.batched_count, zoo.AGES)
