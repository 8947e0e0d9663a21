import pytest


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
