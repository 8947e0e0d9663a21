"""Ordinary tables of every type, and what the search does where a table holds the unusual."""

import json
import threading

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError, Verdict, audit_mechanism, replay
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.mechanism.plan import Setting
from tests.audit.mechanism import zoo
from tests.audit.mechanism.test_neighbours import pairs_of

ROWS = 24
_numbers = np.arange(ROWS)
_gap = _numbers % 5 == 1
COLUMNS = {
    "int": _numbers * 7 % 50,
    "float": _numbers / 7,
    "serial": _numbers.astype(np.int32),
    "late serial": (_numbers + 2_000_000_000).astype(np.int32),
    "hash": _numbers // 2 + 2**62,
    "unsigned": _numbers.astype(np.uint64) % 5,
    "tiny": (_numbers % 3).astype(np.int8),
    "half": (_numbers / 4).astype(np.float16),
    "single": np.where(_gap, np.inf, _numbers).astype(np.float32),
    "flag": _numbers % 2 == 0,
    "nullable int": pd.Series(_numbers % 9, dtype="Int8").mask(_gap),
    "nullable float": pd.Series(_numbers / 3, dtype="Float64").mask(_gap),
    "nullable flag": pd.Series(_numbers % 2 == 0, dtype="boolean").mask(_gap),
    "text": pd.Series([f"t{n % 4}" for n in _numbers], dtype="string").mask(_gap),
    "object": pd.Series([f"t{n % 4}" for n in _numbers], dtype=object).mask(_gap),
    "name": [f"name {n}" for n in _numbers],
    "digits": [str(n % 6) for n in _numbers],
    "written date": [f"2020-01-{n % 9 + 1:02}" for n in _numbers],
    "category": pd.Series(pd.Categorical(list("xyz") * 8)).mask(_gap),
    "numeric category": pd.Categorical(_numbers % 3),
    "date": pd.Series(pd.date_range("2020-01-01", periods=ROWS)).mask(_gap),
    "moment": pd.date_range("2020-01-01", periods=ROWS, tz="UTC", unit="ns"),
    "duration": pd.to_timedelta(_numbers, unit="D"),
    "empty": np.full(ROWS, np.nan),
}
TABLE = pd.DataFrame(COLUMNS)


def row_count(table, rng):
    return len(table) + rng.laplace()


def build_pairs(table, bounds=None, every=23, **claim):
    setting = Setting.checked(table, Claim(epsilon=1, **claim), bounds)
    for pair in pairs_of(setting, every=every):
        first, second = pair.tables(setting.domain)
        assert first.dtypes.equals(second.dtypes)
        assert all(pair.outline(setting.domain, side) for side in (0, 1))


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("bounds", [None, (0, 100)])
def test_pairs_can_be_built_from_columns_of_every_type(rows, bounds):
    build_pairs(TABLE[:rows], bounds, unit="name", neighbours="replace")


@pytest.mark.parametrize("unit", [name for name in COLUMNS if name != "empty"])
def test_a_column_of_any_type_can_name_the_people(unit):
    table = TABLE[[unit]].assign(value=1.0)
    setting = Setting.checked(table, Claim(epsilon=1, unit=unit))
    first, second = setting.games().core[0].tables(setting.domain)
    assert second[unit].nunique() == first[unit].nunique() + 1


def test_bounds_apply_to_two_numeric_columns():
    table = TABLE[["int", "float"]]
    report = audit_mechanism(row_count, table, Claim(epsilon=1), bounds=(0, 100), runs=1000, seed=0)
    assert report.verdict is Verdict.NOT_REFUTED


@pytest.mark.parametrize(
    ("data", "bounds", "words"),
    [(TABLE[["int"]], (0.2, 0.8), "No number from 0.2"), ([np.nan], None, "is missing")],
)
def test_a_column_with_no_possible_value_is_bad_input(data, bounds, words):
    with pytest.raises(InputError, match=words):
        Setting.checked(data, Claim(epsilon=1), bounds)


def test_only_the_tables_own_mark_for_a_gap_is_tried():
    table = pd.DataFrame({"job": pd.Series(["cook", np.nan, "clerk"], dtype=object)})
    setting = Setting.checked(table, Claim(epsilon=1))
    tried = {repr(job) for p in pairs_of(setting) for job in p.tables(setting.domain)[1]["job"]}
    assert "nan" in tried
    assert "None" not in tried


@pytest.mark.parametrize(
    "name",
    ["trusts_bounds_that_its_table_passes", "sum_of_a_table_with_gaps", "distinct_items_uncapped"],
)
def test_a_witness_with_unusual_values_replays_and_quotes_none(name):
    animal = zoo.BROKEN[name]
    report = animal.audit(runs=2000)
    assert not report.warnings
    again = replay(json.loads(report.to_json()), animal.release, animal.data, runs=600, workers=1)
    assert again.verdict is Verdict.VIOLATED


def test_a_lone_key_that_showed_too_seldom_to_refute_is_not_cleared():
    def release(jobs, rng):
        return zoo.over_threshold(jobs, rng, 5)

    claim = Claim(epsilon=1, delta=1e-6)
    report = audit_mechanism(
        release, zoo.JOBS, claim, runs=7000, confidence=0.99999, seed=0, black_box=True
    )
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "never without it" in report.details["inconclusive"][0]


@pytest.mark.parametrize(
    ("hangs", "words", "workers"),
    [
        (lambda values: not len(values), "on an empty table", 1),
        (lambda values: (values < 0).any(), "a made-up record with a negative value", 2),
    ],
)
def test_the_table_on_which_a_call_hangs_is_named(hangs, words, workers, tmp_path, capfd):
    def release(values, rng):
        # The first call in each process shortens the wait.
        Watchdog.patience = min(Watchdog.patience, 0.2)
        if hangs(values) and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            threading.Event().wait(1.0)
        return len(values) + rng.laplace()

    patience = Watchdog.patience
    try:
        audit_mechanism(release, zoo.AGES, Claim(epsilon=1), runs=400, seed=0, workers=workers)
    finally:
        Watchdog.patience = patience
    assert words in capfd.readouterr().err
