"""Every reference case: never on the unsafe side, and within 1% on the safe side."""

import json
from functools import cache
from pathlib import Path

import pytest

from dpaudit import theory

CASES = json.loads(Path(__file__).with_name("reference_values.json").read_text())["cases"]
SOURCES = {
    "gdp": theory.gdp,
    "laplace": theory.laplace,
    "approximate": theory.approximate_dp,
    "zcdp": theory.zcdp,
    "rdp": lambda order, epsilon: theory.rdp(order, epsilon),
    "dpsgd": theory.dpsgd,
}


@cache
def curve(kind, **parameters):
    return SOURCES[kind](**parameters)


def answer(case):
    source, query, at = case["source"], case["query"], case["at"]
    if query == "noise_multiplier":
        return theory.calibrate_dpsgd(source["sample_rate"], source["steps"], **at).noise_multiplier
    return getattr(curve(**source), query)(**at)


def label(case):
    return "-".join(map(str, [*case["source"].values(), case["query"], *case["at"].values()]))


@pytest.mark.parametrize("case", CASES, ids=label)
def test_reference_value(case):
    low, high = case["low"], case["high"]
    rounding = 1e-9 if low == high else 0
    if case["query"] == "bayes_risk":
        assert 0.99 * low <= answer(case) <= high * (1 + rounding)
    else:
        assert low * (1 - rounding) <= answer(case) <= 1.01 * high
