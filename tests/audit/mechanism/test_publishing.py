"""A report is safe to publish, and still of use."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dpaudit import Claim, Verdict, audit_mechanism, replay
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Edit, Record
from dpaudit.audit.mechanism.witness import Witnesses
from tests.audit.mechanism.zoo import AGES, total

ROOT = Path(__file__).parents[3]
PURE = Claim(epsilon=1)
NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")


def audit(release, data=AGES, claim=PURE, **options):
    options = {"runs": 2000, "seed": 0, "workers": 1} | options
    return audit_mechanism(release, data, claim, **options)


def releases(table):
    """Correct and broken. Some hold figures of the private table in themselves."""
    largest, whole = table["pay"].max(), table["pay"].sum()

    def pay(t):
        return np.clip(t["pay"].to_numpy(), 0, 1e6)

    def complains(t, rng):
        if len(t) != len(table):
            raise ValueError(f"{table['name'][0]} earns {largest}")
        return rng.laplace()

    return {
        "sum": lambda t, rng: pay(t).sum() + rng.laplace(scale=1e6),
        "thin sum": lambda t, rng: pay(t).sum() + rng.laplace(),
        "exact mean": lambda t: {"mean": pay(t).sum() / max(len(t), 1)},
        "scale from the data": lambda t, rng: rng.laplace(scale=pay(t).max(initial=1)),
        "bound in a closure": lambda t, rng: (
            np.minimum(pay(t), largest).sum() + rng.laplace(scale=largest / 3)
        ),
        "total in a closure": lambda t, rng: whole + len(t) + rng.laplace(scale=0.2),
        "keys": lambda t: dict(zip(t["name"].tolist(), pay(t).tolist(), strict=True)),
        "disguised keys": lambda t: {f"to {name[::-1].upper()}": 1 for name in t["name"].tolist()},
        "numbers as keys": lambda t: set(pay(t).tolist()),
        "text": lambda t: f"{t['name'].tolist()[-1:]} has {pay(t)[-1:]}",
        "exception": complains,
    }


marks = st.text("bcdfghjklmnpqrstvwxz", min_size=9, max_size=9).map(lambda text: f"zq{text}")


@pytest.mark.parametrize("kind", releases(pd.DataFrame({"pay": [1.0]})))
@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate], database=None)
@given(
    seed=st.integers(0, 2**16),
    names=st.lists(marks, min_size=3, max_size=3, unique=True),
    neighbours=st.sampled_from(["add-remove", "replace"]),
    given_pair=st.booleans(),
)
def test_no_planted_value_reaches_a_report(kind, seed, names, neighbours, given_pair):
    pays = np.random.default_rng(seed).uniform(2.1e5, 9e5, 6).round(2)
    table = pd.DataFrame({"name": names * 2, "pay": pays})
    other = table[:5] if neighbours == "add-remove" else table.assign(pay=[*pays[:5], 123456.0])
    claim = Claim(epsilon=1, neighbours=neighbours)
    options = {"neighbour": other if given_pair else None, "runs": 200, "seed": seed % 100}
    report = audit(releases(table)[kind], table, claim, **options)
    # The page and the terminal show nothing but what the JSON holds.
    text = report.to_json().casefold()
    assert not [name for name in names if name in text or name[::-1] in text]
    secrets = np.array([*pays, 123456, pays.sum(), pays.mean(), pays[:5].sum(), np.median(pays)])
    numbers = np.array([float(found.replace(",", "")) for found in NUMBER.findall(text)])
    assert not numbers[np.isclose(numbers[:, None], secrets, rtol=0.005).any(axis=1)].tolist()


@pytest.mark.parametrize("scale", [100, 30])
def test_the_seed_and_the_counts_confirm_no_guess_at_a_record(scale):
    def release(values, size, rng):
        return total(values) + rng.laplace(scale=scale, size=size)

    guess = np.append(AGES[:-1], AGES[-1] + 3)
    true, guessed = (audit(release, data, neighbour=[*data, 100]) for data in (AGES, guess))
    assert true.to_json() == guessed.to_json()


def test_the_number_of_rows_stays_out_under_add_remove():
    ages = np.resize(AGES, 137)

    def release(values, rng):
        return values + rng.laplace(size=len(values))

    for options in ({}, {"neighbour": [*ages, 50]}, {"neighbour": ages[:-1]}):
        report = audit(release, ages, runs=200, **options)
        assert report.verdict is Verdict.VIOLATED
        assert not re.search(r"(?<![\d.])\b13[4-9]\b(?!\.\d)", report.to_json())


def test_the_cell_that_a_real_record_moves_is_named_on_standard_error_alone(capsys):
    def histogram(values, size, rng):
        counts = np.bincount(np.clip(values, 0, 99).astype(int), minlength=100)
        return counts + rng.laplace(scale=0.2, size=(size, 100))

    report = audit(histogram, neighbour=[*AGES, 73], runs=1000)
    assert "too little noise in output[<a cell>]" in report.findings[0].message
    assert "[73]" not in report.to_json()
    assert "output[73]" in capsys.readouterr().err


def test_a_report_names_the_output_and_how_much_noise_it_needs(capsys):
    def release(values, rng):
        return {"rows": len(values) + rng.laplace(scale=20), "total": total(values) + noise(rng)}

    def noise(rng):
        return rng.laplace(scale=25)

    (finding,) = audit(release, runs=6000).findings
    assert "too little noise in output['total']" in finding.message
    assert float(re.search(r"about (\S+) times", finding.message)[1]) == pytest.approx(4, rel=0.1)
    assert "It moves output['total'] by 100" in capsys.readouterr().err


def test_a_shift_that_is_a_real_number_is_withheld():
    def release(values, rng):
        return total(values) + rng.laplace(scale=10)

    (finding,) = audit(release, [45.0], neighbour=[45.0, 37.0]).findings
    assert finding.witness["sensitivity"] is None
    assert "3.7" not in finding.message


@pytest.mark.parametrize("neighbours", ["add-remove", "replace", "one-answer"])
def test_every_pair_is_published_without_the_datas_figures_and_built_again(neighbours):
    values = np.random.default_rng(0).uniform(6100, 7900, 137)
    setting = Setting.checked(values, claim := Claim(epsilon=1, neighbours=neighbours))
    witnesses, candidates = Witnesses(setting.domain, claim), setting.games()
    last = Edit(136, (), (Record(136),))
    for pair in (*candidates.core, *candidates.others, *candidates.reserve, last):
        saved = json.dumps(witnesses.to_dict(pair))
        assert witnesses.from_dict(json.loads(saved)) == pair
        text = saved + witnesses.describe(pair)
        numbers = [float(found.replace(",", "")) for found in NUMBER.findall(text)]
        assert not [n for n in numbers if 6000 <= n <= 10_000], text
        assert neighbours == "one-answer" or not {136, 137} & set(numbers), text


def test_a_report_of_the_first_release_replays(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = ("replay", "tests/fixtures/report-format-1.json", "--runs", 2000, "--workers", 1)
    assert cli(*command, "--seed", 2).code == 1
    assert cli(*command, "--seed", 2, "--target", "examples/quickstart.py:mean_age").code == 0


def test_a_witness_is_built_again_from_data_of_another_size():
    def release(values, rng):
        return values.sum() + rng.laplace(scale=100)

    assert replay(audit(release), release, AGES[:30] * 1e3, seed=1, workers=1).findings


def test_a_report_names_no_folder_and_still_replays_here(cli, tmp_path, monkeypatch):
    (folder := tmp_path / "clinic").mkdir()
    (folder / "ages.csv").write_text("age\n20\n30\n")
    (folder / "release.py").write_text("def count(ages, log):\n    return len(ages)\n")
    flags = ("--epsilon", 1, "--runs", 400, "--workers", 1, "--seed", 0, "--json")
    files = (f"{folder}/release.py:count", "--data", folder / "ages.csv")
    outcome = cli("mechanism", *files, "--arg", f"log={folder}/log", *flags)
    assert "clinic" not in outcome.out
    (report := tmp_path / "report.json").write_text(outcome.out)
    assert cli("replay", report, "--workers", 1).code == 1

    monkeypatch.setenv("DPAUDIT_CACHE", str(tmp_path / "another machine"))
    assert "with --data" in cli("replay", report).err
    monkeypatch.chdir(folder)
    assert cli("replay", report, "--workers", 1).code == 1
