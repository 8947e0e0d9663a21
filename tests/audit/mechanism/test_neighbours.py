import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dpaudit import Claim, InputError
from dpaudit.audit.engine.game import Channel
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Edit, Move, Record, Row
from tests.audit.mechanism.zoo import AGES, PEOPLE

MIXED = pd.DataFrame(
    {
        "person": list("aabbcdee"),
        "small": np.arange(8, dtype=np.uint8),
        "single": np.linspace(0, 1, 8, dtype=np.float32),
        "nullable": pd.array([1, 2, None, 4, 5, 6, 7, 8], dtype="Int64"),
        "grade": pd.Categorical(list("xyxyxyxy"), categories=list("xyz")),
        "flag": [True, False] * 4,
        "thing": pd.Series(list("pqpqpqpq"), dtype=object),
        "day": pd.date_range("2020-01-01", periods=8),
        "moment": pd.date_range("2020-01-01", periods=8, tz="UTC"),
    }
).set_axis(range(100, 108))


def pairs_of(setting, channel="values", every=1):
    found = setting.games(Channel(channel))
    links = [chain.link(k) for chain in found.chains for k in (0, chain.links - 1)]
    pairs = [*found.core, *found.others[::every], *found.reserve, *links]
    return [*pairs, *(smaller for pair in found.core[:2] for smaller in found.simpler(pair))]


def rows(table):
    return Counter(map(repr, table.to_numpy(dtype=object).tolist()))


@pytest.mark.parametrize("relation", ["add-remove", "replace"])
@pytest.mark.parametrize("unit", [None, "person"])
def test_every_pair_is_one_that_the_claim_covers(relation, unit):
    setting = Setting.checked(MIXED, Claim(epsilon=1, neighbours=relation, unit=unit))
    for pair in pairs_of(setting, every=5):
        first, second = pair.tables(setting.domain)
        for table in (first, second):
            assert table.dtypes.equals(MIXED.dtypes)
            assert table.index.equals(pd.RangeIndex(len(table)))
            assert not table.drop(columns="nullable").isna().to_numpy().any()
        if unit is None:
            assert len(second) - len(first) == (relation == "add-remove")
            assert (rows(first) - rows(second)).total() <= (relation == "replace")
        else:
            person = second[unit].iloc[0 if pair.in_front else -1]
            assert rows(first[first[unit] != person]) == rows(second[second[unit] != person])
            assert (first[unit] == person).any() == (relation == "replace")


def test_tables_with_missing_values_differ_in_one_record_and_have_the_same_types():
    setting = Setting.checked(MIXED, Claim(epsilon=1, neighbours="replace"))
    for pair in pairs_of(setting, "missing-values"):
        first, second = pair.tables(setting.domain)
        assert first.dtypes.equals(second.dtypes)
        assert first[:-1].equals(second[:-1])
        assert not first[-1:].equals(second[-1:])


@pytest.mark.parametrize("relation", ["add-remove", "replace", "all-answers"])
def test_every_value_stays_within_the_bounds(relation):
    setting = Setting.checked(AGES, Claim(epsilon=1, neighbours=relation), bounds=(17.5, 89))
    values = np.concatenate([t for pair in pairs_of(setting) for t in pair.tables(setting.domain)])
    assert 17.5 <= values.min() <= AGES.min()
    assert values.max() == 89


@pytest.mark.parametrize("relation", ["one-answer", "all-answers"])
@pytest.mark.parametrize("answers", [[1], [3, 0, 7, 7, 2], [0.5] * 200])
def test_answers_move_by_at_most_one(relation, answers):
    setting = Setting.checked(answers, Claim(epsilon=1, neighbours=relation))
    for pair in pairs_of(setting) + pairs_of(setting, "floating-point"):
        moves = np.abs(np.subtract(*pair.tables(setting.domain)))
        assert 0 < moves.max() <= 1
        assert relation == "all-answers" or np.count_nonzero(moves) == 1


def test_a_recipe_survives_json():
    setting = Setting.checked(MIXED, Claim(epsilon=1, neighbours="replace"))
    for pair in pairs_of(setting, every=20) + pairs_of(setting, "missing-values", every=4):
        again = Edit.from_dict(json.loads(json.dumps(pair.to_dict(), allow_nan=False)))
        assert again.tables(setting.domain)[1].equals(pair.tables(setting.domain)[1])


def test_a_witness_numbers_rows_and_answers_as_iloc_does():
    setting = Setting.checked(PEOPLE, Claim(epsilon=1))
    pair = Edit(0, (), (Record(7, {"region": Row(0)}),))
    assert pair.describe(setting.domain).endswith("like row 7 with region as in row 0")
    (saved,) = pair.to_dict()["second"]
    assert (saved["like_row"], saved["values"]) == (7, {"region": {"row": 0}})
    built = pair.tables(setting.domain)[1].iloc[0]
    assert (built["spend"], built["region"]) == (PEOPLE["spend"].iloc[7], PEOPLE["region"].iloc[0])
    assert Move(0, 1, 1, 1.0).describe() == "answer 0 up by 1"
    assert Move(1, 6, 2, -1.0).describe() == "answers 1 to 5 in steps of 2 down by 1"


ONE_PERSON = PEOPLE["person"] == PEOPLE["person"].mode()[0]


@pytest.mark.parametrize(
    ("data", "neighbour", "claim", "complaint"),
    [
        ([1, 2, 3], [3, 1], {}, None),
        ([1], [], {}, None),
        ([1, 2, 3], [1, 2, 3, 3], {}, None),
        ([1, 2, 3], [1, 2, 4], {}, "not add-remove"),
        ([1, 2, 3], [1], {}, "not add-remove"),
        ([1, 2, 3], [3, 2, 1], {}, "the same"),
        ([1, 2, 3], [1, 2.5, 3], {"neighbours": "replace"}, None),
        ([1, 2, 3], [1, 2], {"neighbours": "replace"}, "not replace"),
        ([1, 2, 3], [0, 3, 3], {"neighbours": "all-answers"}, None),
        ([1, 2, 3], [0, 3, 3], {"neighbours": "one-answer"}, "2 answers move"),
        ([1, 2, 3], [1, 2, 5], {"neighbours": "all-answers"}, "answer 2 moves by more than 1"),
        (PEOPLE, PEOPLE[~ONE_PERSON], {"unit": "person"}, None),
        (PEOPLE, PEOPLE[~ONE_PERSON], {}, "not add-remove"),
        (PEOPLE, PEOPLE.drop(ONE_PERSON.idxmax()), {"unit": "person"}, "not add-remove"),
        (
            PEOPLE,
            PEOPLE.drop(ONE_PERSON.idxmax()),
            {"unit": "person", "neighbours": "replace"},
            None,
        ),
        (PEOPLE, PEOPLE[1:].drop(columns="age"), {}, "same columns"),
    ],
)
def test_a_given_pair_is_checked(data, neighbour, claim, complaint):
    claim = Claim(epsilon=1, **claim)
    if complaint is None:
        given = Setting.checked(data, claim, neighbour=neighbour).given
        assert (len(given.first), len(given.second)) == (len(data), len(neighbour))
    else:
        with pytest.raises(InputError, match=complaint):
            Setting.checked(data, claim, neighbour=neighbour)


def test_a_given_pair_outside_the_bounds_is_refused():
    with pytest.raises(InputError, match="outside the bounds"):
        Setting.checked([1, 2], Claim(epsilon=1), bounds=(0, 5), neighbour=[1, 2, 6])
