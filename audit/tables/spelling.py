"""Finds values of a column that differ only in how they were typed."""

from collections.abc import Iterator

import pandas as pd

from dpaudit.attacks.synthetic.columns import folded
from dpaudit.audit.tables.table import Table

# With more distinct values, a column holds names or prose, and not categories.
_MOST_CATEGORIES = 1000


def near_duplicates(table: Table) -> Iterator[str]:
    """A warning for each such column. It names rows, since a report holds no values."""
    for name, column in table.frame.items():
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) == "string":
            distinct = column.dropna().drop_duplicates()
            first: dict[str, int] = {}
            for index, value in distinct.items() if len(distinct) <= _MOST_CATEGORIES else ():
                if (earlier := first.setdefault(folded(value), index)) != index:
                    yield (
                        f"{table.place(name, index)}: the value is that of row "
                        f"{table.row_number(earlier)} in another spelling, and counts as different."
                    )
                    break
