"""Conditions on columns, as published tables and knowledge files write them."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.averaging import Flags
from dpaudit.audit.core.errors import InputError

_ANY = frozenset({"", "*", "all", "any", "total"})
_FLAGS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"
_RANGE = re.compile(rf"{_NUMBER}(?:-|–|\.\.|to){_NUMBER}")
_LIMIT = re.compile(rf"(<=|>=|<|>){_NUMBER}")
_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


def plain(value: Any) -> str:
    """One spelling for a value, whatever its type, letter case and form of accents."""
    if pd.isna(value):
        return ""
    text = unicodedata.normalize("NFC", str(value)).strip().casefold()
    with suppress(ValueError):
        return f"{_FLAGS[text] if text in _FLAGS else float(text):.15g}"
    return text


class Matcher:
    """Finds the rows of a table that meet conditions."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self._names = {str(name).strip().casefold(): name for name in frame.columns}
        self._texts: dict[Any, np.ndarray] = {}
        self._found: dict[tuple[Any, str], Flags] = {}

    def name(self, wanted: object) -> Any:
        """The table's own spelling of a column, or None."""
        return self._names.get(str(wanted).strip().casefold())

    def rows(self, conditions: Mapping[str, Any], place: str) -> Flags:
        """The rows that meet every condition. `place` says where those were written."""
        found = np.ones(len(self.frame), dtype=bool)
        for wanted, condition in conditions.items():
            if (name := self.name(wanted)) is None:
                raise InputError(
                    f"{place}: there is no public column {wanted!r}. "
                    f"The public columns are: {', '.join(map(str, self.frame.columns)) or 'none'}."
                )
            key = name, repr(condition)
            if key not in self._found:
                self._found[key] = self._meets(name, condition, place)
            found &= self._found[key]
        return found

    def _meets(self, name: Any, condition: Any, place: str) -> Flags:
        if isinstance(condition, list):
            parts = [self._meets(name, one, place) for one in condition]
            return np.asarray(np.any([np.zeros(len(self.frame), dtype=bool), *parts], axis=0))
        column, text = self.frame[name], plain(condition)
        if name not in self._texts:
            self._texts[name] = np.array([plain(value) for value in column], dtype=object)
        # A value of the column itself comes first: "<=50K" and "Total" may be categories.
        if text and (equal := np.asarray(self._texts[name] == text)).any():
            return equal
        if text in _ANY:
            return np.ones(len(column), dtype=bool)
        if "|" in text:
            return self._meets(name, text.split("|"), place)
        if column.dtype.kind not in "biuf":
            return np.zeros(len(column), dtype=bool)
        if (within := _within(column.to_numpy(float), text)) is None:
            raise InputError(
                f"{place}: {condition!r} is no condition on the numbers in {name!r}. "
                "Write, say, 40, 30-39, 65+, <18 or *."
            )
        return within


def _within(numbers: np.ndarray, text: str) -> Flags | None:
    if span := _RANGE.fullmatch(text):
        return np.asarray((numbers >= float(span[1])) & (numbers <= float(span[2])))
    if limit := _LIMIT.fullmatch(f">={text[:-1]}" if text.endswith("+") else text):
        return np.asarray(_COMPARISONS[limit[1]](numbers, float(limit[2])))
    return np.zeros(len(numbers), dtype=bool) if re.fullmatch(_NUMBER, text) else None


class SecretValues:
    """Finds the secret's values by the same conditions."""

    def __init__(self, labels: list[Any]) -> None:
        self.count = len(labels)
        self._matcher = Matcher(pd.DataFrame({"secret": labels}))

    def matching(self, condition: Any, place: str) -> Flags:
        return self._matcher.rows({"secret": condition}, place)

    def one(self, label: Any, place: str) -> int:
        """The number of the value that `label` names."""
        if len(found := np.flatnonzero(self.matching(label, place))) != 1:
            known = ", ".join(map(str, self._matcher.frame["secret"]))
            raise InputError(f"{place}: {label!r} is not one value of the secret. It has: {known}.")
        return int(found[0])
