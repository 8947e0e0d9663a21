import json
import os
import subprocess
import sys

import pytest

import dpaudit
from dpaudit.audit.cli.jobs import JOBS

HEAVY = {"torch", "pandas", "sklearn", "matplotlib", "distributed", "scipy.stats"}


def test_the_demo_clears_the_correct_programs_and_names_the_bugs(cli):
    outcome = cli("demo")
    lines = [line.split("  ") for line in outcome.out.splitlines()]
    verdicts = [parts[0] for parts in lines if parts[0].isupper() and len(parts[0]) > 3]
    assert (outcome.code, verdicts) == (0, ["NOT REFUTED", "VIOLATED"] * 2)
    assert "sampling:" in outcome.out


def test_help_loads_nothing_heavy():
    program = (
        "import sys; from dpaudit.audit.cli.main import run; run(['--help']); print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert set(JOBS) <= set(printed.split())
    assert not HEAVY & set(printed.split())


def test_a_usage_error_exits_2(cli):
    assert [
        cli(*words).code for words in (["scores"], ["nonsense"], ["scores", "--epsilon", "x"])
    ] == [2] * 3


def test_a_whole_number_may_have_an_exponent(cli):
    words = ["risk", "--noise-multiplier", 1, "--sample-rate", 0.01, "--json", "--steps"]
    assert cli(*words, "1.5e3").json == cli(*words, 1500).json
    assert cli(*words, "1.25e1").code == 2


def test_what_the_reader_left_out_is_in_the_report(cli, tmp_path):
    file = tmp_path / "scores.csv"
    file.write_text("score,member\n0.9,1\n0.8,1\n0.2,0\n\nSource: our attack,\n")
    warnings = cli("scores", file, "--design", "independent", "--json").json["warnings"]
    assert "scores.csv: The notes below the table were left out." in warnings


def test_json_is_alone_on_standard_output_whatever_the_target_prints(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import atexit, ctypes, os\n"
        "print('on import'); atexit.register(print, 'at exit')\n"
        "def count(values, rng, size):\n"
        "    print('python'); os.write(1, b'descriptor'); ctypes.CDLL(None).puts(b'C')\n"
        "    return len(values) + rng.laplace(size=size)\n"
    )
    (tmp_path / "ages.csv").write_text("age\n30\n40\n")
    command = "-m dpaudit mechanism noisy.py:count --data ages.csv --epsilon 1 --runs 2000 --json"
    command += " --seed 0 --confidence 0.9999"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True)
    assert dpaudit.Report.from_dict(json.loads(done.stdout)).exit_code == done.returncode == 0


@pytest.mark.parametrize("words", [["--help"], ["mechanism", "--help"]])
def test_help_whose_reader_has_left_is_no_error(words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        command = [sys.executable, "-m", "dpaudit", *words]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
