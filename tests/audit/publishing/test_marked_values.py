"""No report holds a value of the user's table, nor its sum or mean."""

import base64
import re
import shlex
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

HERE = Path(__file__).parent
ROWS = 60
# A figure this near would give a value away to three digits.
NEAR = 2e-3
NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[+-]?\d+)?(?![\w])")
IMAGE = re.compile(r"data:image/svg\+xml;base64,([\w+/=]+)")
TABLE = "--data people.csv --epsilon 1"
COMMANDS = {
    "correct sum": f"mechanism targets.py:noisy_sum {TABLE} --column pay --runs 2000",
    "thin noise": f"mechanism targets.py:noisy_sum {TABLE} --column pay --runs 600 --arg scale=.01",
    "own neighbour": "mechanism targets.py:noisy_sum --data people.csv --neighbour fewer.csv "
    "--column pay --epsilon 1 --runs 1000 --arg scale=.01",
    "exact": f"mechanism targets.py:exact_statistics {TABLE} --runs 400",
    "stray cell": "mechanism targets.py:exact_statistics --data stray.csv --epsilon 1 --runs 200",
    "exception": f"mechanism targets.py:complains {TABLE} --runs 600",
    "script": f"release script.py {TABLE} --runs 300 -- people.csv",
    "replay": "replay earlier.json --runs 400",
    "leaking generator": f"synthetic targets.py:resamples {TABLE} --label ill --runs 150",
    "correct generator": f"synthetic targets.py:ignores_its_data {TABLE} --runs 150",
    "synthetic table": f"synthetic {TABLE} --synthetic fewer.csv --holdout others.csv --label ill",
    "training function": f"model targets.py:nearest {TABLE} --column pay --label ill --group town "
    "--shadows 4 --runs 20",
    "towns as classes": f"model targets.py:nearest {TABLE} --column pay --label town --shadows 4 "
    "--runs 8",
    "saved model": "model nearest.joblib --allow-pickle --members people.csv --non-members "
    "others.csv --column pay --label ill --group town",
    "predictions": "model --members predicted.csv --non-members others-predicted.csv --label pay "
    "--outputs values",
    "averaging": f"averaging targets.py:endless_service {TABLE} --column pay --runs 300",
    "refusals": f"averaging targets.py:short_service {TABLE} --column pay --runs 300",
    "reconstruction": f"reconstruct targets.py:endless_service {TABLE} --secret town --runs 300",
    "published counts": "reconstruct counts.csv --data people.csv --secret ill --noise-scale 0",
    "scores": "scores scores.csv --design independent --epsilon 1",
    "clipped training": "training train.py --epsilon 1 --delta 1e-5 -- people.csv clip",
    "unclipped training": "training train.py --epsilon 1 --delta 1e-5 -- people.csv raw",
    "pipeline training": f"training pipeline.py {TABLE} --delta 1e-5 -- people.csv",
    "suite": "run suite.toml",
}
SUITE = """
[defaults]
data = "people.csv"
epsilon = 1
kind = "mechanism"
runs = 300
[[audit]]
name = "leaks"
target = "targets.py:exact_statistics"
[[audit]]
name = "fails"
target = "targets.py:fails"
"""


@st.composite
def tables(draw):
    """Pay has eight digits, so that no count, rate or round number of the audit's comes near."""
    rng = np.random.default_rng(draw(st.integers(1, 2**32)))
    least = draw(st.integers(31_000_000, 41_000_000))
    names = ["zq" + "".join(rng.choice(list("bcdfgklmnp"), 6)) for _ in range(4)]
    columns = {
        "pay": rng.integers(least, 49_000_000, 2 * ROWS),
        "town": rng.choice(names, 2 * ROWS),
    }
    return pd.DataFrame(columns).assign(ill=rng.integers(2, size=2 * ROWS))


def write_inputs(table):
    people, others = table[:ROWS], table[ROWS:]
    stray = people.astype({"pay": object})
    stray.loc[7, "pay"] = f"{people.town[0]}?"
    counts = pd.crosstab(people.town, people.ill).reset_index()
    files = {
        "people": people,
        "others": others,
        "fewer": people[:-1],
        "stray": stray,
        "counts": counts,
        "predicted": people[["pay"]].assign(predicted=people.pay + 1),
        "others-predicted": others[["pay"]].assign(predicted=others.pay.mean()),
        "scores": pd.DataFrame({"score": table.pay, "member": table.pay > table.pay.median()}),
    }
    for name, frame in files.items():
        frame.to_csv(f"{name}.csv", index=False)
    joblib.dump(KNeighborsClassifier(1).fit(people[["pay"]].values, people.ill), "nearest.joblib")
    Path("suite.toml").write_text(SUITE)
    for name in ("targets.py", "train.py", "pipeline.py", "script.py"):
        Path(name).write_bytes((HERE / name).read_bytes())


def marks_in(text, table):
    """The table's words, values, sum and mean that `text` holds, its pictures included."""
    text = IMAGE.sub(lambda match: base64.b64decode(match[1]).decode(), text)
    pay = table.pay[:ROWS]
    marked = np.array([*table.pay, pay.sum(), pay.mean(), pay[:-1].sum()], dtype=float)
    numbers = {float(match.replace(",", "")) for match in NUMBER.findall(text)}
    near = [number for number in numbers if (abs(marked / max(number, 1) - 1) < NEAR).any()]
    return [*(name for name in set(table.town) if name in text), *near]


@pytest.mark.parametrize("name", COMMANDS)
@settings(
    max_examples=2,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(table=tables())
def test_no_report_holds_a_marked_value(cli, tmp_path, monkeypatch, name, table):
    monkeypatch.chdir(tmp_path)
    if "training" in name:
        from experiments.benchmarks._forked_child import ForkedChild

        monkeypatch.setattr("dpaudit.audit.training.process.start", ForkedChild)
    write_inputs(table)
    flags = "--seed", 1, "--workers", 1, "--json"
    if name == "replay":
        Path("earlier.json").write_text(cli(*shlex.split(COMMANDS["exact"]), *flags).out)
    command, *words = shlex.split(COMMANDS[name])
    outcome = cli(command, *flags, "--report", "page.html", *words)
    assert outcome.out, outcome.err
    Path("report.json").write_text(outcome.out)
    shown = {"JSON": outcome.out, "terminal": cli("show", "report.json").out}
    for form, text in {**shown, "page": Path("page.html").read_text()}.items():
        assert "seed" in text.lower() or name == "suite"
        assert marks_in(text, table) == [], form
        assert str(tmp_path) not in text
    assert outcome.json["provenance"]["data_sha256"] is None


@settings(max_examples=5, derandomize=True, database=None)
@given(table=tables())
def test_the_search_finds_what_is_there(table):
    pay = table.pay[:ROWS]
    picture = base64.b64encode(f"<text>{table.town[3]}</text>".encode()).decode()
    for text in (
        f"output below {pay.sum():.4e}.",
        f"[{pay.mean():.3e},",
        f"a record of {pay[5]:,}",
        f'src="data:image/svg+xml;base64,{picture}"',
    ):
        assert marks_in(text, table)
