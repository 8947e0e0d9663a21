"""Finds values of a column that differ only in how they were typed."""

from collections.abc import Iterator

import pandas as pd

from dpaudit.attacks.synthetic.columns import folded
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.tables.table import Table

# With more distinct values, a column holds names or prose, and not categories.
_MOST_CATEGORIES = 1000


def near_duplicates(table: Table) -> Iterator[str]:
    """A warning for each such column. Which rows agree would confirm a guess, so it omits them."""
    for name, column in table.frame.items():
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) == "string":
            distinct = column.dropna().drop_duplicates()
            first: dict[str, int] = {}
            for index, value in distinct.items() if len(distinct) <= _MOST_CATEGORIES else ():
                if (earlier := first.setdefault(folded(value), index)) != index:
                    print_private(
                        f"{table.place(name, index)}: {value!r} is {column[earlier]!r} of row "
                        f"{table.row_number(earlier)} in another spelling."
                    )
                    yield (
                        f"{table.path.name}, column {name!r}: a value has two spellings, which "
                        "count as different."
                    )
                    break
