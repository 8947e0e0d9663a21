import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from dpaudit import Ledger
from dpaudit.audit.accounting.ledger import filters
from dpaudit.audit.accounting.ledger.store import FileStore
from dpaudit.audit.cli import output


@pytest.fixture
def file(cli, tmp_path):
    path = tmp_path / "budget.db"
    plan = "--epsilon 2 --delta 1e-5 --budget models=0.5 --reserve 0.25 --neighbours replace"
    assert cli("ledger", "create", path, *plan.split()).code == 0
    return path


def test_spending_shows_in_the_status_and_the_history(cli, file):
    spend = cli(
        "ledger", "spend", file, "--gdp", 0.1, "--delta", 1e-6, "--budget", "models", "--json"
    )
    assert spend.code == 0 and spend.json["accepted"]
    status = cli("ledger", "status", file, "--json").json
    assert status["spent"] == status["budgets"]["models"]["spent"] == spend.json["cost"]
    assert status["budgets"]["models"]["remaining"] == spend.json["remaining"]
    (entry,) = cli("ledger", "history", file, "--json").json["entries"]
    assert entry["claim"]["gdp"] == 0.1
    assert "replacing one record" in cli("ledger", "status", file).out


def test_a_refusal_exits_2_and_says_what_is_left(cli, file):
    refused = cli("ledger", "spend", file, "--epsilon", 0.6, "--json")
    assert refused.code == 2 and "Nothing was spent" in refused.err
    assert refused.json["accepted"] is False and refused.json["remaining"]["epsilon"] == 0.5
    assert "refused" in cli("ledger", "history", file).out


def test_notes_stay_text(cli, file):
    assert cli("ledger", "spend", file, "--laplace", 0.1, "--note", "[/b]\x1b[2J\udcff").code == 0
    assert r"[/b]\x1b[2J\udcff" in cli("ledger", "history", file).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "lifetime total"),
        ("--epsilon 1 --budget counts", "NAME=SHARE"),
        ("--epsilon 1 --budget a=0.1 --budget a=0.2", "twice"),
        ("--epsilon 1 --budget a=2", "from 0 to 1"),
    ],
)
def test_a_bad_plan_exits_2(cli, tmp_path, flags, message):
    outcome = cli("ledger", "create", tmp_path / "new.db", *flags.split())
    assert outcome.code == 2 and message in outcome.err


def test_what_is_shown_as_left_can_be_spent(cli, file):
    shown = cli("ledger", "spend", file, "--epsilon", 1 / 3).out
    left = shown.split("has ε = ")[1].split(",")[0]
    assert cli("ledger", "spend", file, "--epsilon", left).code == 0


def test_a_refusal_for_delta_does_not_advise_noise(cli, file):
    refused = cli("ledger", "spend", file, "--gdp", 0.001, "--delta", 1e-5)
    assert "Spend a smaller δ" in " ".join(refused.err.split())


def test_a_total_of_another_kind_is_shown_as_epsilon(cli, tmp_path):
    assert "ε = 4.378 at δ = 1e-05" in cli("ledger", "create", tmp_path / "a", "--gdp", 1).out


@pytest.mark.parametrize(("unit", "people"), [("record", False), ("patient", True)])
def test_a_ledger_of_people_says_what_a_spend_must_cover(cli, tmp_path, unit, people):
    cli("ledger", "create", tmp_path / "a", "--epsilon", 1, "--unit", unit)
    spent = cli("ledger", "spend", tmp_path / "a", "--epsilon", 0.1)
    assert spent.code == 0 and ("protects people" in spent.out) == people


def test_a_total_out_of_range_leaves_no_file(cli, tmp_path):
    assert cli("ledger", "create", tmp_path / "a", "--zcdp", 1e13).code == 2
    assert not (tmp_path / "a").exists()


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a full device")
@pytest.mark.parametrize("redirection", [">/dev/full", "--json >&- 2>/dev/full"])
def test_a_charge_exits_0_though_nothing_can_be_printed(file, redirection):
    command = [sys.executable, "-m", "dpaudit", "ledger", "spend", file, "--epsilon", "0.1"]
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True)
    assert done.returncode == 0 and len(Ledger(file).history()) == 1
    assert (b"do not spend it again" in done.stderr) == ("2>" not in redirection)


@pytest.mark.parametrize("moment", ["before", "committed", "printing"])
def test_the_exit_code_says_whether_an_interrupted_spend_was_charged(
    cli, file, monkeypatch, moment
):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    @contextmanager
    def interrupted(store, *, write, transaction=FileStore.transaction):
        with transaction(store, write=write) as database:
            yield database
        if write:
            interrupt()

    patches = {
        "before": (filters, "fits", interrupt),
        "committed": (FileStore, "transaction", interrupted),
        "printing": (output, "show", interrupt),
    }
    monkeypatch.setattr(*patches[moment])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code = cli("ledger", "spend", file, "--epsilon", 0.1).code
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (code, len(Ledger(file).history())) == ((130, 0) if moment == "before" else (0, 1))


def test_a_full_output_changes_neither_a_new_ledger_nor_a_refusal(cli, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(output, "print_json", full)
    made = cli("ledger", "create", tmp_path / "a", "--epsilon", 1, "--json")
    assert made.code == 0 and "was made" in made.err
    refused = cli("ledger", "spend", tmp_path / "a", "--epsilon", 2, "--json")
    assert refused.code == 2 and "Nothing was spent" in refused.err
