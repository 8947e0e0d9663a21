"""No output replaces an input or another output, and the refusal comes before any work."""

import shutil
from pathlib import Path
from typing import get_args

import pytest

from dpaudit.audit.cli.jobs import JOBS
from dpaudit.audit.cli.jobs.files import OUTPUTS
from dpaudit.audit.cli.jobs.keys import keys_of

PREDICTIONS = "model --members m.csv --non-members n.csv"
FUNCTION = "model train.py:train --data m.csv --label y"
SERVICE = "reconstruct train.py:train --data m.csv --secret y"
AUDIT = '[[audit]]\nkind = "model"\nmembers = "{}"\nnon-members = "n.csv"\nrisk-table = "{}"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("m.csv", "n.csv", "read.csv", "m.html", "m.xml", "known.toml", "helper.py"):
        Path(name).write_text("loss\n" + "".join(f"0.{row}\n" for row in range(1, 60)))
    Path("train.py").write_text("open('started', 'w')\nimport helper\nopen('read.csv')\n")
    Path("soft.csv").symlink_to("m.csv")
    Path("soft.html").symlink_to("train.py")
    Path("hard.csv").hardlink_to("m.csv")
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    shutil.copy(Path(__file__).parents[2] / "fixtures/report-format-1.json", "saved.html")
    shutil.copy("saved.html", "saved.json")


def refused(cli, command):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before, outcome = contents(), cli(*command.split())
    assert contents() == before
    return outcome.code == 2 and "would replace" in outcome.err


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"{PREDICTIONS} --risk-table {spelling}"
            for spelling in ("m.csv", "model/../n.csv", "~/m.csv", "soft.csv", "hard.csv")
        ),
        *(f"{FUNCTION} --risk-table {name}" for name in ("train.py", "helper.py", "read.csv")),
        f"{FUNCTION} --arg weights=n.csv --risk-table n.csv",
        f"{FUNCTION} --risk-table new.html --report model/../new.html",
        "model model --members m.csv --non-members n.csv --risk-table model/config.json",
        f"{SERVICE} --knowledge known.toml --posteriors known.toml",
        "scores m.html --design independent --report m.html",
        "training train.py --report soft.html",
        "training train.py --report m.html -- --corpus=m.html",
        "show saved.html --report saved.html",
        "show saved.json --sarif saved.json",
        "scores m.xml --design independent --junit m.xml",
        "scores m.csv --design independent --junit new --sarif new",
        "replay saved.html --target train.py:train --data m.csv --report saved.html",
    ],
)
def test_a_command(cli, command):
    assert refused(cli, command)


@pytest.mark.parametrize(
    ("first", "second"),
    [("read.csv", "b.csv"), ("a.csv", "./a.csv"), ("suite.toml", "b.csv"), ("a.csv", "page.html")],
)
def test_a_suite(cli, monkeypatch, first, second):
    Path("suite.toml").write_text(AUDIT.format("m.csv", first) + AUDIT.format("read.csv", second))
    monkeypatch.chdir("model")
    assert refused(cli, "run ../suite.toml --report ../page.html")


def test_an_earlier_output_may_be_replaced(cli):
    Path("n.csv").write_text(Path("m.csv").read_text().replace("0.", "1."))
    command = f"{PREDICTIONS} --risk-table risk.csv --report page.html"
    assert [cli(*command.split()).code for _ in range(2)] == [0, 0]


def test_the_guard_knows_every_flag_that_writes():
    keys = [key for job in JOBS.values() for key in keys_of(job)]
    writing = {k.name for k in keys if (get_args(k.annotation)[1].help or "").startswith("Write")}
    assert writing == set(OUTPUTS)
