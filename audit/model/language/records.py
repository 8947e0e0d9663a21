"""Reads the texts on which a language model trains."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import read_table
from dpaudit.audit.data.text import read_text
from dpaudit.audit.runtime.targets import Target, open_parameters

_LINES = (".txt", ".text", ".md", ".raw", "")
# With fewer words on average, a column holds names or categories.
_WORDS_OF_TEXT = 3
# Half of them must still make a table to train on.
_LEAST_TEXTS = 8


def takes_texts(target: Target, data: Any, label: str | None) -> bool:
    """Whether the function is `train(texts)`, by its data or else by its parameters.

    Args:
        data: As the user gave it, or the path of its file.
    """
    if isinstance(data, list | tuple) and data:
        return isinstance(data[0], str) or _needs_one_argument(target, optional=True)
    if isinstance(data, Path) and data.suffix.lower() == ".npz":
        return False
    return _needs_one_argument(target, optional=label is not None)


def _needs_one_argument(target: Target, *, optional: bool) -> bool:
    """If `optional` ones count, `train(x, y=None)` needs two."""
    with suppress(TypeError, ValueError):
        names = open_parameters(target) - {"rng"}
        parameters = (p for p in inspect.signature(target).parameters.values() if p.name in names)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return sum(optional or p.default is p.empty for p in named) == 1
    return False


def read_texts(path: Path, column: str | None, group: str | None = None) -> tuple[list[Any], Any]:
    """The lines of a text file, or a table's column of texts; and their groups."""
    if path.suffix.lower() in _LINES and column is None and group is None:
        return [line for line in read_text(path.expanduser()).split("\n") if line.strip()], None
    table = read_table(path)
    texts = table.frame[table.column(column)] if column else _column_of_texts(table.frame)
    return texts.tolist(), None if group is None else table.frame[table.column(group)]


def as_texts(data: Any) -> list[str]:
    """From a sequence of texts, or a table with a column of them. Blanks are dropped."""
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        data = _column_of_texts(data)
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        raise InputError(f"The data is a {type(data).__name__}. Give a list of texts.")
    given = pd.Series(list(data), dtype=object).dropna()
    for row, text in given.items():
        if not isinstance(text, str):
            raise InputError(
                f"Row {row} holds a {type(text).__name__}, and no text. A function with one "
                "parameter is taken for train(texts); one for a table is train(x, y)."
            )
    texts = [str(text) for text in given if text.strip()]
    if len(texts) < _LEAST_TEXTS:
        raise InputError(f"{len(texts)} texts are too few. Give at least {_LEAST_TEXTS}.")
    return texts


def _column_of_texts(table: pd.DataFrame) -> pd.Series:
    """The only one, the one called text, or the only one that holds sentences."""
    named = [name for name in table if str(name).strip().casefold() == "text"]
    wordy = (name for name in table if _mean_words(table[name]) >= _WORDS_OF_TEXT)
    found = list(table) if table.shape[1] == 1 else named or list(wordy)
    if len(found) != 1:
        raise InputError(
            f"The table has {len(found) or 'no'} columns of text, and none called text. Choose "
            "one with --column, or in Python give that column alone."
        )
    return table[found[0]]


def _mean_words(column: pd.Series) -> float:
    return float(column.dropna().map(lambda v: len(v.split()) if isinstance(v, str) else 0).mean())
