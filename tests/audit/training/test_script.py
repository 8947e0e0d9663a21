"""The command around the audit: bad input, limits, and leaving no trace."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from dpaudit import Claim, InputError, TargetError, audit_training
from dpaudit.audit.runtime.clock import Interrupted
from tests.audit.training.variants import DELTA, ZOO, audit_variant

pytestmark = pytest.mark.usefixtures("quick_start")
EXAMPLES = Path(__file__).parents[3] / "examples" / "training"


def script(folder, text):
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def run_alone(file, *arguments):
    def main():
        sys.argv, sys.path[0] = [str(file), *map(str, arguments)], str(file.parent)
        runpy.run_path(str(file), run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("fork", [True, False])
def test_the_script_writes_what_it_writes_alone(tmp_path, fork):
    alone, audited = tmp_path / "alone", tmp_path / "audited"
    alone.mkdir()
    audited.mkdir()
    run_alone(ZOO / "housekeeping.py", alone)
    report = audit_training(
        ZOO / "housekeeping.py",
        arguments=[str(audited)],
        delta=DELTA,
        seed=1,
        fork=fork,
        secret_seed=True,
    )
    assert report.verdict == "not_refuted", str(report)
    assert not any("The probe of" in line for line in report.untested)
    assert sorted(files_in(alone)) == ["latest.pt", "losses.txt", "tally-20"]
    assert files_in(audited) == files_in(alone)


def test_json_holds_the_accountants_claim_and_nothing_that_the_script_prints(cli):
    result = cli("training", EXAMPLES / "opacus_digits.py", "--json", "--", "--shuffle")
    assert result.code == 1
    assert result.json["claim"]["delta"] == DELTA
    assert f"epsilon = {result.json['claim']['epsilon']:.2f}" in result.err
    assert [finding["cause"] for finding in result.json["findings"]] == ["sampling"]


def test_max_steps_stops_the_script_and_says_so(cli):
    arguments = "--json", "--delta", DELTA, "--max-steps", 3, "--scheduler", "unused"
    arguments += "--seed", 1, "--confidence", 0.999, "--secret-seed"
    result = cli("training", ZOO / "with_opacus.py", *arguments, "--", "hooks")
    assert result.code == 0
    assert result.json["details"]["steps"] == 3
    assert "--max-steps" in result.json["notes"][0]
    assert "on this machine" in result.json["notes"][-1]


def test_a_crash_shows_the_scripts_own_traceback(cli, tmp_path):
    result = cli("training", script(tmp_path, "def load():\n    raise KeyError('x')\nload()\n"))
    assert result.code == 2
    assert "line 2, in load" in result.err
    assert "KeyError: 'x'" in result.err
    assert "child.py" not in result.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("raise SystemExit(1)", "status 1"),
        ("import os; os._exit(0)", "os._exit"),
        ("import os; os._exit(1)", "status 1"),
        ("import os; os.kill(os.getpid(), 15)", "SIGTERM"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("(", "Syntax"),
    ],
)
def test_other_bad_endings_exit_2(cli, tmp_path, monkeypatch, text, words):
    monkeypatch.undo()  # A real interpreter, which is quick as long as it does not import torch.
    result = cli("training", script(tmp_path, text))
    assert result.code == 2
    assert words in result.err


@pytest.mark.parametrize("ending", ["raise ValueError('Ada ' + 'Byron')", "exit('Ada ' + 'Byron')"])
def test_an_error_quotes_neither_the_script_nor_its_folder(tmp_path, ending):
    with pytest.raises(TargetError) as failure:
        audit_training(script(tmp_path, ending))
    assert "Byron" not in str(failure.value)
    assert str(tmp_path) not in str(failure.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over orphans")
def test_a_script_without_torch_is_inconclusive_and_its_daemons_are_ended(tmp_path, monkeypatch):
    monkeypatch.undo()
    text = """
import pathlib, subprocess, sys
daemon = subprocess.Popen(["sleep", "60"], start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(daemon.pid))
"""
    report = audit_training(script(tmp_path, text), arguments=[str(tmp_path / "pid")])
    assert report.verdict == "inconclusive"
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()
    assert str(tmp_path) not in str(report.to_dict())


PLAIN = """
import torch
model, x = torch.nn.Linear(8, 1), torch.randn(64, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in {batches}:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("print('hello')", []),
        (PLAIN.format(batches="x.split(8)"), ["--epsilon", 1, "--delta", DELTA]),
        (PLAIN.format(batches="torch.utils.data.DataLoader(x, 32)"), []),
    ],
)
def test_no_private_step_is_inconclusive(cli, tmp_path, text, flags):
    result = cli("training", script(tmp_path, text), "--json", *flags)
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "audit_step" in result.json["notes"][0]


def test_a_missing_claim_or_delta_is_asked_for():
    with pytest.raises(InputError, match="--delta"):
        audit_training(ZOO / "with_opacus.py", arguments=["hooks"], max_steps=1)
    with pytest.raises(InputError, match="--epsilon"):
        audit_training(ZOO / "by_hand.py", arguments=["adam"], max_steps=1, delta=DELTA)


@pytest.mark.parametrize(
    ("file", "options", "words"),
    [
        ("absent.py", {}, "no file"),
        ("by_hand.py", {"delta": 0.0}, "δ = 0"),
        ("by_hand.py", {"max_steps": 0}, "max_steps"),
        ("by_hand.py", {"claim": Claim(gdp=1)}, "Claim"),
        ("by_hand.py", {"claim": 3.0}, "Claim"),
        ("by_hand.py", {"confidence": 95}, "confidence"),
        ("by_hand.py", {"arguments": "adam"}, "list"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(file, options, words):
    with pytest.raises(InputError, match=words):
        audit_training(ZOO / file, **options)


def test_one_seed_gives_one_report():
    first, second = (audit_variant("by_hand", "noise_on_mean") for _ in range(2))
    assert first.findings
    assert first.to_dict() == second.to_dict()


def test_a_file_that_is_left_open_is_still_written(tmp_path, monkeypatch):
    monkeypatch.undo()  # Only a real interpreter finalises its objects.
    text = "import sys\nfile = open(sys.argv[1], 'w')\nimport torch\n"
    text += "def log(): file.write('done')\nlog()"
    audit_training(script(tmp_path, text), arguments=[str(tmp_path / "log")])
    assert (tmp_path / "log").read_text() == "done"


def group_is_alive(group):
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = status.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(its_group) == group and state != "Z":
            return True
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_audit(tmp_path, number):
    text = "import os, time\nif os.fork(): print(os.getpgrp(), flush=True)\ntime.sleep(600)\n"
    command = [sys.executable, "-m", "dpaudit", "training", script(tmp_path, text)]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as audit:
        group = next(int(line) for line in audit.stderr if line.strip().isdigit())
        assert group != os.getpgrp()
        assert group_is_alive(group)
        audit.send_signal(number)
        assert audit.wait() not in (0, 1)
    deadline = time.monotonic() + 60
    while group_is_alive(group) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not group_is_alive(group)


ENDLESS = """
import os, signal, sys, time, torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader
model = torch.nn.Linear(2000, 1)
model, optimizer, loader = PrivacyEngine(accountant="rdp").make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(torch.randn(200, 2000), 20),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
    poisson_sampling="shuffled" not in sys.argv,
)
if "low_noise" in sys.argv:
    module = sys.modules["opacus.optimizers.optimizer"]
    module._generate_noise = lambda std, reference, **_: torch.randn_like(reference) * std / 2
real_run, now = os.getpid(), time.monotonic
for epoch in range(10**9):
    if epoch == 2 and os.getpid() == real_run:
        if "ctrl_c" in sys.argv:
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)
        time.monotonic = lambda: now() + 1e6  # The time limit has nearly come.
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("variant", "causes"), [("correct", []), ("low_noise", ["noise"])])
def test_the_time_limit_stops_the_script_in_time_to_probe_it(tmp_path, variant, causes):
    options = {"time_limit": 1e6, "seed": 1, "confidence": 0.999}
    report = audit_training(script(tmp_path, ENDLESS), arguments=[variant], **options)
    assert [finding.cause for finding in report.findings] == causes
    assert report.verdict == ("violated" if causes else "inconclusive")
    assert (report.details["steps"], report.details["stopped_early"]) == (20, True)
    assert report.details["probes"]
    assert "time limit" in report.notes[0]


@pytest.mark.parametrize(("variant", "causes"), [("correct", []), ("shuffled", ["sampling"])])
def test_ctrl_c_gives_the_report_that_the_steps_so_far_support(tmp_path, variant, causes):
    with pytest.raises(Interrupted) as stop:
        audit_training(script(tmp_path, ENDLESS), arguments=[variant, "ctrl_c"], confidence=0.999)
    assert [finding.cause for finding in stop.value.report.findings] == causes
    assert stop.value.report.verdict == ("violated" if causes else "inconclusive")


def test_a_script_that_hangs_is_stopped_at_the_time_limit(tmp_path):
    report = audit_training(script(tmp_path, "import time; time.sleep(600)"), time_limit=0.5)
    assert report.verdict == "inconclusive"


def test_a_lightning_loop():
    pytest.importorskip("lightning")
    report = audit_training(EXAMPLES / "lightning_digits.py", delta=DELTA, max_steps=4, seed=1)
    assert report.verdict == "not_refuted", str(report)
    assert report.details["probes"][0]["noise_multiplier"] == pytest.approx(1.2, rel=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("variant", "verdict"), [("hooks", "not_refuted"), ("low_noise", "violated")]
)
def test_a_model_on_cuda(monkeypatch, variant, verdict):
    monkeypatch.undo()
    monkeypatch.setenv("ZOO_DEVICE", "cuda")
    assert audit_variant("with_opacus", variant).verdict == verdict
