"""Reads what the attacker knows: statements from a file, and an auxiliary table."""

import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.reconstruction import knowledge
from dpaudit.attacks.queries.reconstruction.auxiliary import learn_prior
from dpaudit.attacks.queries.reconstruction.knowledge import (
    KnownRows,
    Ratio,
    Rule,
    Share,
    Statement,
    Total,
)
from dpaudit.attacks.queries.reconstruction.release import Floats
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.text import read_text
from dpaudit.audit.queries.conditions import Matcher, Values

Source = Mapping[str, Any] | str | PathLike[str]
_KEYS = {
    "distribution": ("shares",),
    "correlation": ("value", "times"),
    "rule": ("never",),
    "total": ("value", "count"),
    "known": ("rows", "value"),
}


@dataclass(frozen=True)
class Knowledge:
    statements: list[Statement]
    warnings: list[str]


def read_knowledge(source: Source | None, public: Matcher, values: Values) -> Knowledge:
    """The statements of a TOML file or of a mapping like it, checked for contradictions."""
    found = Knowledge([], [])
    for kind, entries in _load(source).items():
        if kind not in _KEYS:
            raise InputError(f"Unknown kind of knowledge {kind!r}. Use: {', '.join(_KEYS)}.")
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            label = f"{kind} {number}"
            _check_keys(entry, kind, label)
            if statements := list(_statements(kind, entry, label, public, values)):
                found.statements.extend(statements)
            else:
                found.warnings.append(f"The knowledge in {label} matches no row, and was left out.")
    if not (source is None or isinstance(source, Mapping) or found.statements or found.warnings):
        raise InputError(f"{source} states no knowledge. Add some: {', '.join(_KEYS)}.")
    shape = len(public.frame), values.count
    if not knowledge.consistent(found.statements, shape):
        conflict = knowledge.smallest_conflict(
            found.statements, lambda some: knowledge.consistent(some, shape)
        )
        raise InputError(
            f"The background knowledge contradicts itself. No table satisfies {listed(conflict)}. "
            "Correct or remove one of these."
        )
    return found


def listed(statements: Sequence[Statement]) -> str:
    return " together with ".join(dict.fromkeys(statement.label for statement in statements))


def auxiliary_prior(
    auxiliary: pd.DataFrame, secret: str, public: Matcher, values: Values
) -> tuple[Floats, list[str]]:
    """The prior that a table of other people teaches, and any warning about that table."""
    if (name := Matcher(auxiliary).name(secret)) is None:
        raise InputError(f"The auxiliary table has no column {secret!r} to learn from. Add it.")
    place = "The auxiliary table"
    marks = {one: values.matching(one, place) for one in auxiliary[name].dropna().unique()}
    codes = auxiliary[name].map({one: m.argmax() for one, m in marks.items() if m.sum() == 1})
    if not (usable := codes.notna().to_numpy()).any():
        raise InputError(
            f"{place} holds none of the values of {secret!r}. Spell them as the data does."
        )
    shared = {c: public.name(c) for c in auxiliary.columns if public.name(c) is not None}
    others = auxiliary.loc[usable, list(shared)].rename(columns=shared)
    targets = public.frame[list(shared.values())]
    prior = learn_prior(others, codes[usable].to_numpy(np.intp), values.count, targets)
    same = bool(shared) and others.reset_index(drop=True).equals(targets.reset_index(drop=True))
    warning = f"{place} holds the very rows under attack, which inflates the baseline."
    return prior, [warning] * same


def _load(source: Source | None) -> Mapping[str, Any]:
    if source is None or isinstance(source, Mapping):
        return source or {}
    try:
        return tomllib.loads(read_text(Path(source)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}. Correct that line.") from None


def _check_keys(entry: Any, kind: str, label: str) -> None:
    needed, optional = set(_KEYS[kind]), set() if kind == "known" else {"where"}
    if not isinstance(entry, Mapping) or not needed <= set(entry) <= needed | optional:
        also = ", and may have `where`" if optional else ""
        raise InputError(f"The knowledge in {label} needs `{'` and `'.join(_KEYS[kind])}`{also}.")
    for key in ("where", "shares"):
        if not isinstance(entry.get(key, {}), Mapping):
            raise InputError(f"In {label}, write `{key}` as a table: {key} = {{ name = ... }}.")


def _statements(
    kind: str, entry: Mapping[str, Any], label: str, public: Matcher, values: Values
) -> Iterator[Statement]:
    label += f" ({', '.join(f'{key} = {_shown(value)}' for key, value in entry.items())})"
    place, everyone = f"The knowledge in {label}", len(public.frame)
    rows = np.flatnonzero(public.rows(entry.get("where", {}), place))
    if kind == "known":
        rows = np.atleast_1d(entry["rows"])
        if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= everyone:
            raise InputError(f"{place}: rows must be whole numbers from 0 to {everyone - 1}.")
        yield KnownRows(label, rows, np.arange(values.count) == values.one(entry["value"], place))
    elif not rows.size:
        return
    elif kind == "rule":
        never = [values.one(one, place) for one in np.atleast_1d(entry["never"]).tolist()]
        yield Rule(label, rows, ~np.isin(np.arange(values.count), never))
    elif kind == "distribution":
        for one, share in entry["shares"].items():
            yield Share(label, rows, values.one(one, place), _amount(share, 1, "a share", place))
    elif kind == "total":
        count = _amount(entry["count"], len(rows), "the count", place)
        yield Total(label, rows, values.one(entry["value"], place), count / len(rows))
    elif len(rows) == everyone:
        raise InputError(f"{place}: `where` must leave out some rows to compare with.")
    else:
        times = _amount(entry["times"], math.inf, "times", place)
        yield Ratio(label, rows, values.one(entry["value"], place), times)


def _amount(value: Any, most: float, name: str, place: str) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) <= min(most, 1e12)
    ):
        limit = f"from 0 to {most:g}" if most < math.inf else "of at least 0"
        raise InputError(f"{place}: {name} must be a number {limit}, but is {value!r}.")
    return float(value)


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return " and ".join(f"{key}: {one}" for key, one in value.items())
    text = str(value)
    return text if len(text) < 60 else f"{text[:57]}..."
