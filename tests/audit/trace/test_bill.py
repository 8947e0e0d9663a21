import os
import sys
import types

import numpy as np
import pytest

from dpaudit import Claim, Verdict
from dpaudit.audit.trace import adapter
from tests.audit.trace.cases import AGES, audit
from tests.audit.trace.programs import repeats_its_noise, total


def count_and_total(ages, rng):
    count = len(ages) + rng.laplace(0, 0.5)
    return count, (total(ages) + rng.laplace(0, 25)) / max(count, 1)


def test_the_bill_has_each_line_with_its_scale_its_move_and_its_share():
    report = audit(count_and_total, Claim(epsilon=6.1))
    bill, first = report.details["bill"], count_and_total.__code__.co_firstlineno
    shown = [
        (p["line"] - first, p["scale"], p["largest_move"], p["epsilon"]) for p in bill["places"]
    ]
    assert shown == [(2, 25, 4, 4), (1, 0.5, 2, 2)]
    assert report.verdict is Verdict.NOT_REFUTED
    assert "spends ε = 6 of 6.1" in report.grids[0].caption
    assert report.plots[-1].series[0].y == (4, 2, 6, 6.1)
    assert "Where ε goes" in report.to_html()


def test_a_scale_that_comes_from_the_data_stays_out(capsys):
    largest = float(AGES.max()) + 0.375

    def held(ages, rng):
        return np.clip(ages, 0, largest).sum() + rng.laplace(0, 2 * largest)

    def read(ages, rng):
        return rng.laplace(0, ages.max(initial=1))

    reports = [audit(release, Claim(epsilon=1)) for release in (held, read)]
    assert [one.details["bill"]["places"][0]["scale"] for one in reports] == ["withheld", "varies"]
    assert f"{2 * largest:.4g}" in capsys.readouterr().err
    assert f"{2 * largest:.4g}" not in str(reports[0])


def test_noise_that_was_not_seen_is_listed_and_left_to_sampling():
    def release(ages, rng):
        hidden = int.from_bytes(os.urandom(4)) / 2**32
        return {"seen": len(ages) + rng.laplace(0, 1 / 8), "unseen": hidden}

    report = audit(release, Claim(epsilon=8), runs=500)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "output['unseen']" in report.details["bill"]["unseen"][0]


def test_draws_from_one_state_get_a_bill_and_no_verdict():
    report = audit(repeats_its_noise, Claim(epsilon=8), runs=500)
    bill = report.details["bill"]
    assert (report.verdict, bill["epsilon"]) == ("inconclusive", 2)
    assert "state that was used before" in bill["unseen"][0]


def test_an_output_that_no_draw_explains_is_listed():
    def release(ages, rng):
        return {"odd": (len(ages) + rng.gamma(2)) * (5 + rng.gamma(2))}

    assert audit(release, Claim(epsilon=8), runs=500).details["bill"]["unexplained"]


def test_a_target_without_known_draws_says_so():
    report = audit(lambda ages: os.urandom(1)[0], Claim(epsilon=1), runs=300)
    assert "bill" not in report.details
    assert any("was not traced" in note for note in report.notes)


@pytest.fixture
def library(monkeypatch):
    """Its noise comes from the system, so that no trace sees it without an adapter."""
    module = types.ModuleType("a_library")

    def noisy(value, scale):
        up, down = (np.log((int.from_bytes(os.urandom(6)) + 1) / 2**48) for _ in "ud")
        return value + scale * (up - down)

    module.noisy = noisy
    monkeypatch.setitem(sys.modules, "a_library", module)
    yield module
    adapter.REPLACEMENTS.pop(("a_library", "noisy"), None)


def test_a_user_s_adapter_makes_a_library_traceable(library):
    def release(ages):
        return library.noisy(len(ages), 1 / 8.3)

    original = library.noisy
    assert audit(release, Claim(epsilon=8), runs=300).verdict is Verdict.INCONCLUSIVE

    @adapter.replaces("a_library", "noisy")
    def noisy(original, value, scale):
        return adapter.add_noise(value, "laplace", scale)

    (finding,) = audit(release, Claim(epsilon=8), runs=300).findings
    assert finding.location.code == "return library.noisy(len(ages), 1 / 8.3)"
    assert library.noisy is original
