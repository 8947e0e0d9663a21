import datetime
import decimal
import enum
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.attacks.outputs.features import Feature, Kind, Unread, low_bits
from dpaudit.attacks.outputs.flatten import flatten


def read(output):
    sample = flatten([output])
    return {f.describe(): c[0] for f, c in sample.columns.items() if c[0] == c[0]}


@dataclass(slots=True)
class Box:
    inside: object


class Point(NamedTuple):
    x: float


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@pytest.mark.parametrize(
    ("output", "name", "value"),
    [
        (np.float32(2.5), "output", 2.5),
        (decimal.Decimal("2.5"), "output", 2.5),
        (np.array(2.5), "output", 2.5),
        (10**400, "output", 1e308),
        (np.arange(6).reshape(2, 3), "output[1][2]", 5),
        (np.arange(5000), "the greatest of output", 4999),
        ([1, [2, (3, None)]], "output[1][1][0]", 3),
        ({"a": Box({7: Point(4)})}, "output['a'].inside[7].x", 4),
        ({0.1 + 0.2: 1}, "output[0.3]", 1),
        ({"b", "a"}, "output['a']", 1),
        (["x", "y", "x"], "the count of output[:]['x']", 2),
        ("mean: -3.5e2 of 10", "output.numbers[0]", -350),
        ("Total: £-1,234,567.50, or so", "output.numbers[0]", -1234567.5),
        ("[120,340,560]", "output.numbers[1]", 340),
        ("[-120,340,560,7]", "output.numbers[1]", 340),
        ("about 41.5k", "output.numbers[0]", 41.5),
        (pd.Series({"a": 1.5}), "output['a']", 1.5),
        (pd.DataFrame({"n": [4, 5]}), "output['n'][1]", 5),
        (datetime.date(1970, 1, 2), "output", 86400),
        (pd.Timestamp("1970-01-02", tz="UTC"), "output", 86400),
        (pd.Timedelta(minutes=1), "output", 60),
        (np.ma.masked_array([1, 2], [True, False]), "output[1]", 2),
    ],
)
def test_a_value_is_found_at_its_place(output, name, value):
    assert read(output)[name] == value


def test_outputs_that_differ_are_told_apart():
    outputs = [None, np.nan, np.inf, -np.inf, 0, False, "", "a", [], [None], {"a": None}, pd.NaT]
    outputs += [Colour.RED, Colour.BLUE, Box(None)]
    sample = flatten(outputs)
    rows = {repr(row) for row in sample.matrix(list(sample.columns)).T.tolist()}
    assert len(rows) == len(outputs) - 1  # NaT is NaN.


def test_the_type_of_a_number_tells_nothing():
    assert read({"a": 1, "b": 2}) == read({"a": np.int8(1), "b": 2.0})


@pytest.mark.parametrize("keys", ["abc", "abcdefgh", [3, "a", None]])
def test_the_order_of_keys_is_one_label_that_names_no_key(keys):
    orders = list(itertools.islice(itertools.permutations(keys), 200))
    sample = flatten([dict.fromkeys(order, 1) for order in orders])
    varying = [f for f, column in sample.columns.items() if np.ptp(column)]
    assert [feature.describe() for feature in varying] == ["output.keys()"]
    assert len(set(sample.column(varying[0]))) == len(orders)
    assert not any("'" in label.words for label in sample.labels.values())


def test_sorted_keys_have_one_order_whichever_they_are():
    assert read({9: 1, 10: 1})["output.keys()"] == read({"a": 1})["output.keys()"]


def test_the_order_of_keys_can_be_passed_over():
    sample = flatten([{"a": 1, "b": 2}, {"b": 2, "a": 1}], reads_key_order=False)
    assert sample.is_constant
    assert sample.unread == {Unread.ORDER}


@pytest.mark.parametrize(
    ("output", "parts"),
    [
        (np.zeros(2000), {Unread.LATE_ITEMS}),
        (SimpleNamespace(noisy=1, _exact=2), {Unread.PRIVATE}),
        ([{"a", "b"}, {"a": 1}, Box(1), np.zeros(9)], set()),
    ],
)
def test_what_is_passed_over_is_noted(output, parts):
    assert flatten([output]).unread == parts


def test_an_object_that_holds_itself_is_read_once():
    box = Box(None)
    box.inside = [box, box, 3]
    assert read(box)["output.inside[2]"] == 3


def test_a_tree_is_read_down_to_its_thresholds():
    from sklearn.tree import DecisionTreeRegressor

    model = DecisionTreeRegressor(random_state=np.random.RandomState(0)).fit([[0], [9]], [0, 1])
    found = read(model)
    assert 4.5 in found.values()
    assert not any("random_state" in name for name in found)


leaves = st.none() | st.booleans() | st.floats(-1e9, 1e9) | st.sampled_from(["a", "b 1", np.nan])
outputs = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("pqr"), inner),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(outputs, min_size=2, max_size=5))
def test_what_is_read_from_an_output_does_not_depend_on_the_others(batch):
    together = flatten(batch)
    for row, output in enumerate(batch):
        alone = flatten([output])
        for feature in {*together.columns, *alone.columns}:
            np.testing.assert_allclose(
                together.column(feature)[row], alone.column(feature)[0], atol=1e-6
            )


def test_the_lowest_set_bit_matches_exact_arithmetic():
    values = np.random.default_rng(0).laplace(size=200)
    exact = [-np.log2(float(value.as_integer_ratio()[1])) for value in values.tolist()]
    assert low_bits(flatten(values)).column(Feature((), Kind.LOWEST_BIT)).tolist() == exact
