"""Decides what a column of text holds: numbers as any country writes them, flags, or text."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

Texts = Any
"""An Arrow array of strings."""

TRUE = ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero", "ja", "oui")
FALSE = ("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso", "nein", "non")
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?", "-", ".", "\\n")
_DECORATION = r"^'|^\+|^[$€£¥]\s?|[\s\x{a0}]?[$€£¥]$"
_GROUP_GAP = r"(\d)[ '’\x{a0}\x{202f}](\d{3})"
_MOSTLY = 0.9


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"([1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}}|\d+)"
    return rf"(?i)^-?(({whole}(\{decimal}\d*)?|\{decimal}\d+)(e[-+]?\d+)?|inf|infinity)$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


@dataclass(frozen=True)
class CellError(Exception):
    """The cell at `index` keeps its column from being numbers."""

    index: int
    problem: str
    looks_numeric: bool = True


def decimal_mark(columns: Iterable[Texts], delimiter: str | None) -> str | None:
    """What the file's unambiguous numbers, or else its separator, say of "1.234" and "1,234"."""
    marks: set[str] = set()
    for column in columns:
        fits = _fits(_undecorated(_present(column.slice(0, 1000))))
        fitting = [mark for mark, fit in fits.items() if pc.all(fit).as_py()]
        marks.update(fitting if len(fitting) == 1 else ())
    if marks:
        return marks.pop() if len(marks) == 1 else None
    return ";" if delimiter == ";" else None


def as_numbers(column: Texts, mark: str | None) -> pd.Series:
    """Whole numbers if none is missing, and else floats with NaN for the missing ones."""
    if mark in (None, "."):
        with suppress(pa.ArrowInvalid):
            return _cast(column)
    cells = _undecorated(_present(column))
    fits = _fits(cells)
    fitting = [one for one, fit in fits.items() if pc.all(fit, min_count=0).as_py()]
    if not fitting:
        fit = max(fits.values(), key=lambda fit: pc.sum(fit).as_py())
        good, present = pc.sum(fit).as_py(), pc.count(fit).as_py()
        mostly = good > present / 2 and (good + 1 == present or good >= _MOSTLY * present)
        raise CellError(
            pc.index(fit, False).as_py(),
            "is not a number like the others" if mostly else "is not a number",
            mostly,
        )
    decimal = fitting[0] if len(fitting) == 1 else _settled(cells, mark)
    cells = pc.replace_substring(cells, "," if decimal == "." else ".", "")
    return _cast(pc.replace_substring(cells, decimal, "."))


def as_flags(column: Texts) -> pd.Series:
    """1, 0, or NaN where a cell is missing."""
    cells = pc.utf8_lower(_present(column))
    true, false = (pc.is_in(cells, pa.array(words, cells.type)) for words in (TRUE, FALSE))
    other = pc.and_(pc.is_valid(cells), pc.invert(pc.or_(true, false)))
    if pc.any(other).as_py():
        raise CellError(pc.index(other, True).as_py(), "is neither true nor false", False)
    return pc.if_else(pc.is_valid(cells), pc.cast(true, pa.float64()), None).to_pandas()


def as_text(column: Texts) -> pd.Series:
    """Without stray spaces. Only an empty cell is missing, since "NA" may be Namibia."""
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(cells, ""), None, cells).to_pandas()


def typed(column: Texts, mark: str | None) -> pd.Series:
    """Numbers, booleans or text. Raises `CellError` for numbers with something wrong among them."""
    try:
        numbers = as_numbers(column, mark)
    except CellError as error:
        if _spells_booleans(column):
            with suppress(CellError):
                flags = as_flags(column)
                return flags if flags.hasnans else flags.astype(bool)
        if error.looks_numeric:
            raise
        return as_text(column)
    return as_text(column) if _would_merge(column, numbers) else numbers


def _spells_booleans(column: Texts) -> bool:
    """Plain "yes" and "no" stay text, as code that was written for the file expects."""
    words = set(pc.unique(pc.utf8_lower(pc.utf8_trim_whitespace(pc.unique(column)))).to_pylist())
    is_mixed = len(words.intersection(TRUE)) > 1 or len(words.intersection(FALSE)) > 1
    return is_mixed or bool(words & {"true", "false"})


def _would_merge(column: Texts, numbers: pd.Series) -> bool:
    """Whether the cells are identifiers, such as 007 beside 7, that numbers cannot keep apart."""
    if numbers.dtype.kind == "f" and not (numbers.abs() > 2**53).any():
        return False
    distinct = pc.unique(pc.utf8_trim_whitespace(pc.unique(column)))
    if not pc.all(pc.utf8_is_digit(distinct)).as_py():
        return False
    return bool(numbers.nunique() < len(distinct))


def _settled(cells: Texts, mark: str | None) -> str:
    """The decimal mark of a column that reads either way."""
    if mark in (".", ","):
        return mark
    doubtful = pc.match_substring(cells, "." if mark == ";" else ",")
    if pc.any(doubtful).as_py():
        raise CellError(
            pc.index(doubtful, True).as_py(),
            "may have a decimal mark or a thousands separator. Save the file without the latter",
        )
    return "," if mark == ";" else "."


def _present(column: Texts) -> Texts:
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(_MISSING, cells.type)), None, cells)


def _undecorated(cells: Texts) -> Texts:
    if not pc.any(pc.match_substring_regex(cells, r"[^-\d.,eE]|-$")).as_py():
        return cells
    cells = pc.replace_substring(_narrow(cells), "−", "-")
    cells = pc.replace_substring_regex(cells, r"^([\d.,]+)-$", r"-\1")
    cells = pc.replace_substring_regex(cells, r"^\(([^-].*)\)$", r"-\1")
    cells = pc.replace_substring_regex(cells, r"^-[$€£¥]", "-")
    cells = pc.replace_substring_regex(cells, _DECORATION, "")
    for _ in range(2):  # Neighbouring matches overlap.
        cells = pc.replace_substring_regex(cells, _GROUP_GAP, r"\1\2")
    return cells


def _narrow(cells: Texts) -> Texts:
    """East Asian keyboards type digits at full width."""
    if pc.any(pc.match_substring_regex(cells, "[０-９]")).as_py():
        for narrow in "0123456789.,-+":
            cells = pc.replace_substring(cells, chr(ord(narrow) + 0xFEE0), narrow)
    return cells


def _fits(cells: Texts) -> dict[str, Any]:
    return {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in _PATTERNS.items()}


def _cast(cells: Texts) -> pd.Series:
    numbers = pc.cast(cells, pa.float64())  # First, since the cast to integers reads 0x10 too.
    with suppress(pa.ArrowInvalid):
        pc.cast(cells.slice(0, 100), pa.int64())
        numbers = pc.cast(cells, pa.int64())
    return numbers.to_pandas()
