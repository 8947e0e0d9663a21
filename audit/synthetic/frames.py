"""Checks the tables that users give, and reads whatever a generator returns as a table."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.outputs import features
from dpaudit.audit.core.errors import InputError

_NAMES_SHOWN = 6


def checked_table(table: Any, role: str) -> pd.DataFrame:
    """The table with a plain index, since a real index may name people."""
    if isinstance(table, pd.Series):
        table = table.to_frame()
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"The {role} table is a {type(table).__name__}. Give a pandas DataFrame.")
    if table.empty:
        lacking = "columns" if len(table) else "rows"
        raise InputError(f"The {role} table has no {lacking}, so there is nothing to measure.")
    if not table.columns.is_unique:
        twice = table.columns[table.columns.duplicated()][0]
        raise InputError(f"The {role} table has two columns named {twice!r}. Rename one.")
    return table.reset_index(drop=True)


def checked_holdout(holdout: Any, names: Iterable[Hashable]) -> pd.DataFrame:
    """The held-out table, if it has these columns."""
    holdout = checked_table(holdout, "held-out")
    if absent := [name for name in names if name not in holdout.columns]:
        raise InputError(f"The held-out table lacks {listing(absent)}. Give it the real columns.")
    return holdout


def checked_column(name: Hashable, table: pd.DataFrame, role: str) -> Hashable:
    """The name, if the table has such a column."""
    if name not in table.columns:
        raise InputError(f"The {role} {name!r} is no audited column. Choose from {listing(table)}.")
    return name


def as_table(output: Any, names: tuple[Hashable, ...]) -> pd.DataFrame | None:
    """A generator's output as a table, or None. Unnamed columns take `names` if they fit."""
    if not isinstance(output, pd.DataFrame):
        try:
            if hasattr(output, "to_pandas"):
                output = output.to_pandas()
            elif isinstance(output, Mapping | list | np.ndarray | pd.Series):
                output = pd.DataFrame(output)
            else:
                return None
        except (TypeError, ValueError):
            return None
    if isinstance(output.columns, pd.RangeIndex) and output.shape[1] == len(names):
        return output.set_axis(list(names), axis=1)
    unique = len(set(output.columns.tolist())) == output.shape[1]  # Far quicker than `is_unique`.
    return output if unique else output.loc[:, ~output.columns.duplicated()]


def listing(names: Iterable[Hashable]) -> str:
    """A few column names, and how many more there are."""
    return features.listing(map(repr, names), _NAMES_SHOWN)
