import numpy as np
import pytest

from dpaudit.audit.accounting.rounding import percent_down, percent_up, rounded_down, rounded_up


def test_printed_bounds_stay_bounds_and_stay_close():
    small = 10 ** np.random.default_rng(0).uniform(-10, -0.3, 500)
    for rate in [*small, *(1 - small)]:
        low, high = (float(text(rate)[:-1]) / 100 for text in (percent_down, percent_up))
        assert low <= rate * (1 + 1e-13) and rate * (1 - 1e-13) <= high < 1
        assert high - low <= 0.11 * min(rate, 1 - rate)
        assert float(rounded_down(rate)) <= rate * (1 + 1e-13)
        assert float(rounded_up(rate)) >= rate * (1 - 1e-13)


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (0, "0%"),
        (1, "100%"),
        (0.1 + 0.2, "30.0%"),
        (0.5004, "50.1%"),
        (1 - 1e-15, "almost 100%"),
        (1.21e-200, "1.3e-198%"),
    ],
)
def test_edges(rate, text):
    assert percent_up(rate) == text
