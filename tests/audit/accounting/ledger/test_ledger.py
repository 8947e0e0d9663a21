import math
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from dpaudit import AuditError, BudgetExceededError, Claim, InputError, Ledger, theory

TENTH = Claim(epsilon=0.1)


@pytest.fixture(params=["file", "memory"])
def path(request, tmp_path):
    return tmp_path / "odd ?#% name.db" if request.param == "file" else None


def accepts(ledger, *spend):
    try:
        return ledger.spend(*spend).accepted
    except BudgetExceededError:
        return False


def test_a_refusal_spends_nothing_and_is_recorded(path):
    ledger = Ledger.create(path, Claim(epsilon=1))
    first = ledger.spend(Claim(epsilon=0.7), note="ages")
    with pytest.raises(BudgetExceededError, match=r"ε = 0\.3") as refusal:
        ledger.spend(Claim(epsilon=0.4))
    last = ledger.spend(Claim(epsilon=0.3))
    assert ledger.history() == [first, refusal.value.entry, last]
    assert [entry.accepted for entry in ledger.history()] == [True, False, True]
    assert ledger.balance().spent == {"epsilon": 1, "delta": 0}
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("parts", [3, 10, 11, 49, 300])
def test_equal_parts_fill_the_budget_and_then_nothing_fits(parts):
    ledger = Ledger.create(None, Claim(epsilon=1))
    assert all(accepts(ledger, Claim(epsilon=1 / parts)) for _ in range(parts))
    assert not accepts(ledger, Claim(epsilon=1e-15))


def test_a_spent_budget_absorbs_no_tiny_spend():
    ledger = Ledger.create(None, Claim(epsilon=1))
    ledger.spend(Claim(epsilon=1))
    assert not accepts(ledger, Claim(epsilon=1e-300))


def test_delta_has_its_own_limit():
    ledger = Ledger.create(None, Claim(epsilon=10, delta=1e-6))
    assert [accepts(ledger, Claim(epsilon=1, delta=4e-7)) for _ in range(3)] == [True, True, False]
    assert accepts(ledger, Claim(epsilon=1))


def test_budgets_and_the_reserve_are_kept_apart(path):
    ledger = Ledger.create(path, Claim(epsilon=2), budgets={"counts": 0.5}, reserve=0.2)
    accepted = {
        name: sum(accepts(ledger, TENTH, name) for _ in range(12))
        for name in ("general", "counts", "reserve")
    }
    assert accepted == {"general": 6, "counts": 10, "reserve": 4}
    assert ledger.balance().remaining["epsilon"] == 0
    with pytest.raises(InputError, match="general, counts, reserve"):
        ledger.spend(TENTH, "sums")


@pytest.mark.parametrize(
    ("total", "spend", "cost"),
    [
        (Claim(epsilon=9, delta=0.1), Claim(laplace=0.5), {"epsilon": 0.5, "delta": 0}),
        (Claim(epsilon=9, delta=0.1), Claim(gdp=1, delta=1e-5), {"epsilon": 4.3772, "delta": 1e-5}),
        (
            Claim(epsilon=9, delta=0.1),
            Claim(dpsgd=(0.5, 0.002, 10_000), delta=1e-5),
            {"epsilon": 8.866, "delta": 1e-5},
        ),
        (
            Claim(epsilon=20, delta=0.1),
            Claim(rdp=(2, 1), delta=1e-5),
            {"epsilon": 10.668, "delta": 1e-5},
        ),
        (
            Claim(epsilon=9, delta=0.1),
            theory.approximate_dp(1, 0.01),
            {"epsilon": 1, "delta": 0.01},
        ),
        (Claim(zcdp=1), Claim(zcdp=0.25), {"rho": 0.25}),
        (Claim(zcdp=1), Claim(gdp=1), {"rho": 0.5}),
        (Claim(zcdp=1), Claim(epsilon=1), {"rho": math.tanh(0.5)}),
        (Claim(zcdp=1), Claim(dpsgd=(10, 0.1, 50)), {"rho": 0.25}),
        (Claim(zcdp=1), theory.discrete_gaussian(2), {"rho": 0.125}),
        (Claim(gdp=2), Claim(gdp=0.5), {"mu_squared": 0.25}),
        (
            Claim(gdp=2, neighbours="replace"),
            theory.randomized_response(0.5),
            {"mu_squared": 1.34898**2},
        ),
        (Claim(rdp=(8, 5)), Claim(zcdp=0.5), {"renyi_epsilon": 4}),
        (Claim(rdp=(8, 5)), Claim(rdp=[(4, 1), (16, 2)]), {"renyi_epsilon": 2}),
        (Claim(rdp=(2, 5)), Claim(dpsgd=(1, 0.01, 1000)), {"renyi_epsilon": 0.1 * (math.e - 1)}),
    ],
)
def test_each_guarantee_is_charged_in_the_ledgers_units(total, spend, cost):
    ledger = Ledger.create(None, total)
    assert ledger.cost(spend) == ledger.spend(spend).cost == pytest.approx(cost, rel=5e-4)
    assert ledger.balance().spent == ledger.cost(spend)


@pytest.mark.parametrize(
    "total", [Claim(epsilon=2), Claim(zcdp=0.5), Claim(gdp=1), Claim(rdp=(4, 2))], ids=str
)
def test_all_that_is_accepted_composes_to_within_the_total(total):
    ledger = Ledger.create(None, total)
    offers = [theory.laplace(0.3), theory.approximate_dp(0.2), theory.laplace(0.05)] * 40
    released = theory.compose(curve for curve in offers if accepts(ledger, curve))
    for fpr in (1e-6, 0.01, 0.3):
        assert fpr < released.tpr(fpr) <= total.curve.tpr(fpr) * 1.001


@pytest.mark.parametrize(
    ("total", "spend", "message"),
    [
        (Claim(epsilon=1, delta=1e-5), Claim(gdp=0.1), "Give the δ"),
        (Claim(zcdp=1), Claim(epsilon=0.1, delta=1e-9), "no finite amount"),
        (Claim(gdp=1), Claim(zcdp=0.01), "no finite amount"),
        (Claim(rdp=(8, 1)), Claim(rdp=(2, 0.1)), "no finite amount"),
        (Claim(epsilon=1, neighbours="replace"), TENTH, "different neighbours"),
        (Claim(epsilon=1, unit="patient"), TENTH, "different neighbours"),
        (Claim(epsilon=9), theory.randomized_response(0.5), "holds for replace neighbours"),
        (Claim(epsilon=1, neighbours="replace"), TENTH.curve, "holds for add-remove neighbours"),
        (Claim(epsilon=1), 0.1, "Spend a Claim"),
    ],
)
def test_a_guarantee_that_does_not_add_up_is_bad_input(total, spend, message):
    ledger = Ledger.create(None, total)
    with pytest.raises(InputError, match=message):
        ledger.spend(spend)
    assert ledger.history() == []


@pytest.mark.parametrize(
    ("total", "options", "message"),
    [
        (Claim(laplace=1), {}, "cannot keep"),
        (Claim(rdp=[(2, 1), (4, 2)]), {}, "one order"),
        (1.0, {}, "must be a Claim"),
        (TENTH, {"budgets": {"a": 0.8}, "reserve": 0.3}, "at most 1"),
        (TENTH, {"budgets": {"a": math.nan}}, "from 0 to 1"),
        (TENTH, {"reserve": -0.1}, "from 0 to 1"),
        (TENTH, {"budgets": {"reserve": 0.1}}, "taken"),
        (TENTH, {"budgets": {"": 0.1}}, "needs a name"),
    ],
)
def test_a_bad_plan_makes_no_file(tmp_path, total, options, message):
    with pytest.raises(InputError, match=message):
        Ledger.create(tmp_path / "budget.db", total, **options)
    assert not list(tmp_path.iterdir())


def test_threads_never_overspend(path):
    ledger = Ledger.create(path, Claim(epsilon=2))
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: accepts(ledger, TENTH), range(30))) == 20


def test_a_copy_shares_a_file_but_not_memory(path):
    ledger = Ledger.create(path, Claim(epsilon=1))
    ledger.spend(TENTH)
    copy = pickle.loads(pickle.dumps(ledger))
    copy.spend(TENTH)
    assert (len(copy.history()), len(ledger.history())) == (2, 2 if path else 1)


def test_no_file_is_overwritten_or_mistaken_for_a_ledger(tmp_path):
    text, database, ours = (tmp_path / name for name in ("notes.txt", "other.db", "budget.db"))
    text.write_text("not a database\n" * 50)
    with closing(sqlite3.connect(database)) as other:
        other.execute("CREATE TABLE people (name)")
    Ledger.create(ours, TENTH).spend(TENTH)
    for file in (text, database, ours):
        before = file.read_bytes()
        with pytest.raises(InputError, match="already exists"):
            Ledger.create(file, Claim(epsilon=5))
        assert file.read_bytes() == before
    for file in (text, database):
        with pytest.raises(InputError, match="not a dpaudit ledger"):
            Ledger(file)


def test_a_missing_or_damaged_file_is_never_a_fresh_budget(tmp_path):
    file = tmp_path / "budget.db"
    ledger = Ledger.create(file, TENTH)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(AuditError, match="Release nothing"):
        ledger.spend(TENTH)
    file.unlink()
    with pytest.raises(InputError, match="no ledger"):
        ledger.spend(TENTH)
    assert not file.exists()


@pytest.fixture
def format_1(tmp_path):
    """A file that format 1 wrote. Never regenerate it: every later version must open it."""
    return shutil.copy(Path(__file__).with_name("format-1.ledger"), tmp_path)


def test_format_1_opens_and_continues(format_1):
    ledger = Ledger(format_1)
    assert ledger.total == Claim(epsilon=2, delta=1e-5)
    assert [(e.budget, e.cost["epsilon"], e.accepted, e.note) for e in ledger.history()] == [
        ("counts", 0.3, True, "Zählung"),
        ("reserve", 0.125, True, ""),
        ("general", 0.75, False, "too much"),
    ]
    assert ledger.balance("counts").remaining == {"epsilon": 0.7, "delta": 4e-6}
    assert ledger.spend(Claim(epsilon=0.7), "counts").number == 4
    assert not accepts(ledger, TENTH, "counts")


def test_a_later_format_is_refused(format_1):
    with closing(sqlite3.connect(format_1)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Ledger(format_1)


def test_a_sampled_curve_is_not_charged_as_if_it_covered_replacement():
    ledger = Ledger.create(None, Claim(epsilon=10, delta=1e-5, neighbours="replace"))
    training, survey = theory.dpsgd(2, 0.01, 100), theory.randomized_response(0.5)
    sampled = theory.subsample(theory.laplace(1), 0.1)
    for curve in (training, sampled, theory.compose([training, survey])):
        with pytest.raises(InputError, match=r"group\(2\)"):
            ledger.spend(curve, delta=1e-6)
        assert ledger.cost(curve.group(2), delta=1e-6)["epsilon"] > curve.epsilon(1e-6)
    assert ledger.history() == []
    assert ledger.spend(theory.compose([survey, theory.discrete_gaussian(4)]), delta=1e-6).accepted


def test_full_batches_cost_twice_the_sensitivity_where_a_record_is_replaced():
    import dp_accounting

    ledger = Ledger.create(None, Claim(epsilon=20, delta=1e-4, neighbours="replace"))
    training = theory.dpsgd(1, 1, 1)
    with pytest.raises(InputError, match="add-remove"):
        ledger.spend(training, delta=1e-5)
    peer = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_ONE, 1e-3)
    truth = peer.compose(dp_accounting.GaussianDpEvent(1)).get_epsilon(1e-5)
    charged = ledger.spend(training.group(2), delta=1e-5).cost["epsilon"]
    assert charged == pytest.approx(truth, abs=0.005) == pytest.approx(9.997, abs=0.005)
    assert ledger.cost(theory.gdp(1), delta=1e-5)["epsilon"] == pytest.approx(4.377, abs=0.001)
