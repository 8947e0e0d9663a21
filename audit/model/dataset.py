"""The user's table or arrays, as the features, labels and groups that a model audit needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpaudit.audit.core.errors import InputError

_MOST_CATEGORIES = 50
_MOST_NUMERIC_GROUPS = 12
# The figures of a smaller part would be those of single people.
_LEAST_NAMED = 5
_QUARTERS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")


@dataclass(frozen=True, eq=False)
class Partition:
    """Records sorted into parts, such as classes.

    Attributes:
        names: What the report calls the parts. They hold no value of a record.
        key: The values that the names stand for, which stay out of the report.
    """

    title: str
    names: tuple[str, ...]
    codes: NDArray[np.intp]
    is_label: bool = False
    key: str = ""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled records.

    Attributes:
        y: Numbers. Text labels are their places in `label_names`, which is sorted.
        positions: Each record's place in the user's data, from 0.
    """

    x: NDArray[Any]
    y: NDArray[Any]
    positions: NDArray[np.intp]
    label_names: tuple[str, ...] | None = None
    groups: Partition | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    encoded_with: tuple[str, ...] = ()
    """What the encoding of a table took from its records."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, kept: NDArray[np.bool_]) -> "Dataset":
        groups = self.groups and replace(self.groups, codes=self.groups.codes[kept])
        return replace(
            self, x=self.x[kept], y=self.y[kept], positions=self.positions[kept], groups=groups
        )

    def public(self, classification: bool) -> list[str]:
        """What a training function is given alike in every run, so that no test protects it."""
        return ["the set of classes"] * classification + [*self.encoded_with]

    def partitions(self, classification: bool) -> list[Partition]:
        """The records by class and by group, where they have those."""
        found = [self.groups] if self.groups else []
        return [class_partition(self.y, self.label_names), *found] if classification else found


def as_records(data: Any, label: str | None, group: Any = None) -> Dataset:
    """A table and the name of its label, or a pair `(x, y)`, whose arrays stay as they are."""
    features, labels = features_and_labels(data, label)
    values = group_values(group, data if label else features, len(labels))
    groups = None if values is None else partition(values)
    notes: list[str] = []
    warnings: list[str] = []
    taken: list[str] = []
    is_table = isinstance(features, pd.DataFrame)
    x = _encoded(features, notes, warnings, taken) if is_table else features
    known = labels.notna().to_numpy()
    if not known.any():
        raise InputError("No row has a label. Check the name of the label column.")
    if not known.all():
        warnings.append("Rows without a label were left out.")
    y, names = label_numbers(labels.fillna(labels[known].iloc[0]))
    everything = Dataset(x, y, np.arange(len(y)), names, groups, (*notes,), (*warnings,), (*taken,))
    return everything if known.all() else everything.take(known)


def features_and_labels(data: Any, label: str | None) -> tuple[Any, pd.Series]:
    """The features, as a table or an array, and the labels."""
    if isinstance(data, pd.DataFrame):
        if label is None:
            raise InputError("Name the column that the model predicts, with --label.")
        labels, features = column_of(data, label), data.drop(columns=label)
    elif isinstance(data, tuple | list) and len(data) == 2:
        features = data[0] if isinstance(data[0], pd.DataFrame) else _numeric_array(data[0])
        labels = one_per_row(data[1], len(features))
    else:
        raise InputError(
            f"The data is a {type(data).__name__}. Give a DataFrame and its label, or (x, y)."
        )
    if 0 in features.shape:
        raise InputError(f"The features have shape {features.shape}. Give rows and features.")
    return features, labels.reset_index(drop=True)


def column_of(table: Any, name: str) -> pd.Series:
    """One column of a table."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Arrays have no column {name!r}. Give a table, or one value per row.")
    if list(table.columns).count(name) != 1:
        raise InputError(
            f"The table needs one column {name!r}, but has: {', '.join(map(str, table.columns))}."
        )
    return table[name]


def one_per_row(values: Any, rows: int) -> pd.Series:
    """Labels or groups that were given apart from their rows."""
    array = np.asarray(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"There are {rows:,} rows, but their labels or groups have shape {array.shape}. "
            "Give one value per row; for one-hot labels, take argmax(axis=1)."
        )
    return pd.Series(array.ravel()).infer_objects()


def group_values(group: Any, table: Any, rows: int) -> pd.Series | None:
    """Each row's group under its title, from the name of a column or from one value per row."""
    if group is None or isinstance(group, str):
        return None if group is None else column_of(table, group)
    return one_per_row(group, rows).rename(getattr(group, "name", None) or "group")


def label_numbers(labels: pd.Series) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    """Numeric labels as they are, and others as places among their sorted names."""
    labels = labels.infer_objects()
    if not pd.api.types.is_numeric_dtype(labels):
        names, codes = np.unique(labels.astype(str).to_numpy(dtype=str), return_inverse=True)
        return codes.astype(np.int64), tuple(names.tolist())
    values = labels.to_numpy(dtype=np.float64)
    if not np.isfinite(values).all():
        raise InputError("Some labels are infinite. Give each row a finite label.")
    if not pd.api.types.is_float_dtype(labels):
        return labels.to_numpy(dtype=np.int64), None
    # A gap in a column of classes turns it into floats.
    are_classes = (values == np.rint(values)).all() and len(np.unique(values)) <= _MOST_CATEGORIES
    return values.astype(np.int64 if are_classes else np.float64), None


def partition(values: pd.Series) -> Partition:
    """Records by their value, or by its quarter where it is a number with many values."""
    title = str(values.name)
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > _MOST_NUMERIC_GROUPS:
        numbers = values.to_numpy(dtype=np.float64, na_value=np.nan)
        quarter = np.searchsorted(np.nanquantile(numbers, [0.25, 0.5, 0.75]), numbers)
        return Partition(title, (*_QUARTERS, "(missing)"), np.where(np.isnan(numbers), 4, quarter))
    return _by_value(title, values)


def class_partition(y: NDArray[Any], names: Sequence[str] | None, known: Any = None) -> Partition:
    """Records by their class, where that is `known`."""
    labels = pd.Series(y if names is None else np.array(names)[y])
    if known is not None:
        labels = labels.convert_dtypes().where(known)
    return replace(_by_value("class", labels), is_label=True)


def _by_value(title: str, values: pd.Series) -> Partition:
    codes, names = pd.factorize(values, sort=pd.api.types.is_numeric_dtype(values))
    codes = np.where(codes < 0, len(names), codes)
    names = np.array([*map(str, names), "(missing)"])
    counts = np.bincount(codes, minlength=len(names))
    named = np.flatnonzero(counts >= _LEAST_NAMED)
    if not pd.api.types.is_numeric_dtype(values):
        named = named[np.argsort(names[named], kind="stable")]
    place = np.full(len(names), len(named))
    place[named] = np.arange(len(named))
    numbers = [f"#{number + 1}" for number in range(len(named))]
    key = [f"{number} is {name}" for number, name in zip(numbers, names[named], strict=True)]
    return Partition(title, (*numbers, "(rare values)"), place[codes], key=", ".join(key))


def _numeric_array(values: Any) -> NDArray[Any]:
    array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(
            f"The features are an array of {array.dtype}. Give numbers, or a DataFrame."
        )
    return array[:, None] if array.ndim == 1 else array


def _encoded(
    table: pd.DataFrame, notes: list[str], warnings: list[str], taken: list[str]
) -> NDArray[np.float64]:
    """Numbers stay, in their order; a text column becomes a 0/1 column per category."""
    blocks: list[NDArray[Any]] = []
    filled, expanded, dropped = [], [], []
    for name, column in table.items():
        if (numbers := _numbers(column)) is not None:
            gaps = ~np.isfinite(numbers)
            if gaps.any():
                numbers[gaps] = 0 if gaps.all() else np.median(numbers[~gaps])
                filled.append(name)
            blocks.append(numbers)
        elif column.nunique() > max(_MOST_CATEGORIES, len(column) / 2):
            dropped.append(name)
        else:
            blocks.extend(_indicators(column))
            expanded.append(name)
    if not blocks:
        raise InputError("No column can serve as a feature. Give numbers or categories.")
    if expanded:
        notes.append(f"Text became one 0/1 feature per category, sorted: {listed(expanded)}.")
        taken.append(f"the categories of {listed(expanded)}")
    if dropped:
        warnings.append(f"Left out, as names or free text: {listed(dropped)}.")
    if filled:
        warnings.append(f"Missing numbers were filled with the median: {listed(filled)}.")
        taken.append(f"the median of {listed(filled)}")
    return np.column_stack(blocks).astype(np.float64, copy=False)


def _numbers(column: pd.Series) -> NDArray[np.float64] | None:
    if pd.api.types.is_datetime64_any_dtype(column):
        column = (column - column.min()) / pd.Timedelta(days=1)
    elif not pd.api.types.is_numeric_dtype(column):
        # Numbers with a mark such as "?" for the gaps are still numbers.
        parsed = pd.to_numeric(column.astype(object), errors="coerce")
        if parsed.nunique() <= _MOST_NUMERIC_GROUPS or column[parsed.isna()].nunique() > 2:
            return None
        column = parsed
    return np.array(column.to_numpy(dtype=np.float64, na_value=np.nan))


def _indicators(column: pd.Series) -> Iterator[NDArray[np.bool_]]:
    text = column.astype(object).where(column.notna(), "").astype(str)
    for category in sorted(text.value_counts().index[:_MOST_CATEGORIES]):
        yield (text == category).to_numpy(dtype=bool)


def listed(names: Sequence[Any]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(map(str, names[:8]))
    return shown + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
