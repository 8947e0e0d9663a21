"""A query of smartnoise-sql, which needs an environment of its own. See docs/libraries.md."""

import pandas as pd
import snsql

_AGE = {"type": "int", "lower": 0, "upper": 100}
_TABLE = {"row_privacy": True, "rows": 1000, "censor_dims": False, "age": _AGE}


def sum_and_count(ages, epsilon=1.0):
    """It spends `epsilon` on each of the two columns."""
    table = pd.DataFrame({"age": ages.clip(0, 100).astype(int)})
    privacy = snsql.Privacy(epsilon=epsilon, delta=0)
    reader = snsql.from_df(table, privacy=privacy, metadata={"db": {"s": {"t": _TABLE}}})
    return reader.execute("SELECT SUM(age) AS total, COUNT(*) AS n FROM s.t")
