import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, audit_synthetic_table
from dpaudit.audit.synthetic.table.risks import VERBATIM


def population(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "born": pd.Timestamp("1935") + pd.to_timedelta(rng.integers(27_000, size=rows), "D"),
            "weight": rng.normal(75, 12, rows).round(1),
            "job": rng.choice(["Self-employed", "Nurse", "None"], rows),
            "smokes": rng.random(rows) < 0.3,
        }
    )


REAL, HOLDOUT, FRESH = population(200, 1), population(150, 2), population(200, 3)


def days(dates, since="1899-12-30"):
    return (dates - pd.Timestamp(since)) / pd.Timedelta(days=1)


def written(form):
    return lambda dates: dates.dt.strftime(form)


DATES = {
    "typed": lambda dates: dates,
    "objects": lambda dates: dates.dt.date,
    "local midnight": lambda dates: dates.dt.tz_localize("Etc/GMT-9"),
    "excel": lambda dates: days(dates).astype(int),
    "excel 1904": lambda dates: days(dates, "1904-01-01"),
    "excel in part": lambda d: written("%d/%m/%Y")(d).where(d.dt.day > 12, days(d).astype(str)),
    "unix milliseconds": lambda dates: days(dates, "1970-01-01") * 86_400_000,
    "compact": lambda dates: written("%Y%m%d")(dates).astype(int),
    **{
        form: written(form)
        for form in (
            *("%Y-%m-%d", "%Y-%m-%dT00:00:00+02:00", "%Y/%m/%d 09:30", "%d.%m.%Y", "%m/%d/%Y"),
            *("%d/%m/%y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%m/%d/%Y 12:00:00 AM"),
        )
    },
}


@pytest.fixture(autouse=True)
def no_models(monkeypatch):
    monkeypatch.setattr("dpaudit.audit.synthetic.table.utility.prediction", lambda *_: None)


def audit(synthetic, real=REAL, holdout=HOLDOUT):
    return audit_synthetic_table(synthetic, real, Claim(epsilon=1), holdout=holdout)


def verbatim(report):
    found = next(one for one in report.details["membership"] if one["attack"] == VERBATIM)
    return found["success"], found["control"]


def dated(table, spelling):
    return table.assign(born=DATES[spelling](table["born"]))


def assert_read_alike(report):
    assert (verbatim(report), report.exit_code) == ((1, 0), 3)
    assert [warning for warning in report.warnings if "born" in warning] == []


@pytest.mark.parametrize("spelling", DATES)
def test_dates_are_compared_as_dates_in_each_table(spelling):
    iso = "%Y-%m-%d"
    assert_read_alike(audit(dated(REAL, spelling), dated(REAL, iso), dated(HOLDOUT, iso)))
    assert_read_alike(audit(dated(REAL, iso), dated(REAL, spelling), dated(HOLDOUT, "excel")))
    fresh = audit(dated(FRESH, spelling), REAL, dated(HOLDOUT, spelling))
    assert (fresh.exit_code, fresh.warnings[1:]) == (0, ())


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y"])
def test_dates_that_read_either_way_are_read_so_that_copies_show(form):
    real, holdout = (
        one.assign(born=one["born"].map(lambda day: day.replace(2020, day=day.day % 12 + 1)))
        for one in (REAL, HOLDOUT)
    )
    assert_read_alike(audit(real.assign(born=written(form)(real["born"])), real, holdout))


def test_a_copy_without_its_time_of_day_is_a_copy():
    real, holdout = (
        one.assign(born=one["born"] + pd.Timedelta("13:14:15")) for one in (REAL, HOLDOUT)
    )
    assert_read_alike(audit(REAL, real, holdout))
    assert_read_alike(audit(dated(real, "excel 1904"), real, holdout))


def test_other_spellings_hide_no_copy():
    copy = REAL.assign(
        weight=REAL["weight"].astype(np.float32),
        job=REAL["job"].map({"Self-employed": " self employed", "Nurse": "NURSE"}),
        smokes=REAL["smokes"].map({True: "1.0", False: "false"}),
    )
    assert verbatim(audit(copy)) == (1, 0)


def test_a_holdout_in_another_spelling_shows_no_false_risk():
    holdout = HOLDOUT.assign(job=HOLDOUT["job"].str.upper(), smokes=HOLDOUT["smokes"].astype(str))
    report = audit(FRESH, holdout=holdout)
    assert (report.exit_code, report.warnings[1:]) == (0, ())


@pytest.mark.parametrize("write", [int, "P{:04}".format])
def test_row_numbers_neither_hide_a_copy_nor_make_one(write):
    def numbered(table, first):
        return table.assign(id=[write(first + n) for n in range(len(table))])

    real, holdout = numbered(REAL, 1), numbered(HOLDOUT, 201)
    assert verbatim(audit(numbered(REAL[::-1], 1), real, holdout)) == (1, 0)
    assert audit(numbered(FRESH, 1), real, holdout).exit_code == 0


def test_a_column_in_a_code_of_its_own_hides_no_copy():
    assert verbatim(audit(REAL.assign(job=pd.factorize(REAL["job"])[0]))) == (1, 0)


@pytest.mark.parametrize("renumbered", [False, True])
def test_a_few_copies_of_rare_rows_never_pass_beside_a_claim(renumbered):
    rng = np.random.default_rng(0)
    real, holdout, fresh = (
        one.assign(
            pay=rng.lognormal(10, 1, len(one)).round(2),
            height=rng.normal(170, 9, len(one)).round(1),
            key=rng.integers(10**9, size=len(one)),
        )
        for one in (REAL, HOLDOUT, FRESH)
    )
    copies = real.iloc[[3, 77]]
    synthetic = pd.concat([fresh, copies.assign(key=[1, 5]) if renumbered else copies])
    report = audit(synthetic, real, holdout)
    assert (report.exit_code, report.details["copied_rows"]) == (3, [{"row": 3}, {"row": 77}])
    assert "row 3 and 77" in report.details["inconclusive"][0]
    assert audit(fresh, real, holdout).exit_code == 0
    unclaimed = audit_synthetic_table(synthetic, real, holdout=holdout)
    assert (unclaimed.exit_code, "row 3 and 77" in unclaimed.warnings[0]) == (0, True)


def test_rows_that_are_equal_by_chance_are_no_copies_unless_the_controls_have_far_fewer():
    def coarse(seed):
        digits = np.random.default_rng(seed).integers(10, size=(1000, 6))
        # A column that follows from the others makes rows seem rarer than they are.
        return pd.DataFrame(digits).assign(total=digits.sum(axis=1), twice=2 * digits[:, 0])

    assert [audit(*map(coarse, range(seed, seed + 3))).exit_code for seed in (0, 3, 6)] == [0] * 3
    fresh, real, holdout = map(coarse, range(3))
    assert audit(pd.concat([fresh, real[:35]]), real, holdout).exit_code == 3


def test_members_among_the_controls_leave_a_claim_open():
    report = audit(FRESH, holdout=pd.concat([HOLDOUT, REAL[:60]]))
    assert "never saw" in report.details["inconclusive"][0]
