import numpy as np
import pandas as pd
import pytest

from dpaudit import InputError
from experiments.user_table import UserTable, categories


def test_numbers_are_cut_at_quantiles_and_gaps_kept_apart():
    column = pd.Series([*range(100), np.nan, np.inf])
    assert sorted(categories(column, 4).value_counts()) == [2, 25, 25, 25, 25]


def test_the_rarest_texts_are_merged():
    found = categories(pd.Series(["a"] * 3 + ["b"] * 2 + ["c", "d", None]), 3)
    assert found.value_counts().to_dict() == {"a": 3, "b": 2, "(other values)": 2, "(missing)": 1}


def test_features_are_finite_and_leave_out_the_label(tmp_path):
    file = tmp_path / "table.csv"
    table = {"age": [20, 40, None, 60], "same": 1, "sex": list("fmfm"), "ill": [0, 0, 1, 1]}
    pd.concat([pd.DataFrame(table)] * 25).to_csv(file, index=False)
    features = UserTable.read(file, label="ILL").features()
    expected = [[-1.22, 0, 1, 0], [0, 0, 0, 1], [0, 0, 1, 0], [1.22, 0, 0, 1]]
    assert features[:4] == pytest.approx(np.array(expected), abs=0.01)

    with pytest.raises(InputError, match="'age': the value is missing"):
        UserTable.read(file, label="age").classes("age")


def test_a_short_table_is_refused(tmp_path):
    (file := tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="at least 100"):
        UserTable.read(file)
