"""Reads a suite file, and refuses it with the name of the key at fault."""

import difflib
import math
import tomllib
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union, get_args, get_origin

from dpaudit.audit.cli.jobs import JOBS
from dpaudit.audit.cli.jobs.flags import GUARANTEE
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.keys import SuiteKey, keys_of
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import FORMAT
from dpaudit.audit.data.text import read_text

_SETTINGS = {
    "confidence": float,
    "seed": int,
    "workers": int,
    "scheduler": str,
    "time-limit": float,
}
_ENTRY_KEYS = ("name", "kind", "share")
# An audit that skips one of these tests another claim than the file seems to make.
_OF_CLAIM = {"neighbours", "unit", "bounds", *(name.replace("_", "-") for name in GUARANTEE)}
_NOUNS = {float: "a number", int: "a whole number", bool: "true or false", str: "text in quotes"}
_MOST_AUDITS = 10_000


@dataclass(frozen=True)
class PlannedAudit:
    """One `[[audit]]` table."""

    name: str
    kind: str
    share: float
    job: Job
    own_keys: Mapping[str, str]
    """The name of each key in its own table, by field."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """A whole suite file."""

    settings: Mapping[str, Any]
    audits: tuple[PlannedAudit, ...]
    unused_defaults: list[str]


def read_plan(path: Path) -> Plan:
    """The suite, with every key known and of the right type."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, and a Windows path "
            "single ones."
        ) from None
    try:
        return _plan(_by_name(document, ["format", "audit", "defaults", *_SETTINGS]))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _plan(document: dict[str, Any]) -> Plan:
    if (version := _converted("format", document.get("format", FORMAT), int)) != FORMAT:
        raise InputError(f"'format' is {version}, and this dpaudit reads format {FORMAT}.")
    tables = document.get("audit")
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not tables or not all(isinstance(t, dict) for t in tables):
        raise InputError("it has no audit. Start each one with the line [[audit]].")
    if len(tables) > _MOST_AUDITS:
        raise InputError(f"it has more than {_MOST_AUDITS:,} audits, which is the limit.")
    if not isinstance(defaults := document.get("defaults", {}), dict):
        raise InputError("'defaults' must be a table. Start it with the line [defaults].")
    everywhere = {key.name for job in JOBS.values() for key in keys_of(job)} - {"confidence"}
    defaults = _by_name(defaults, [*everywhere, "kind"])

    audits: dict[str, PlannedAudit] = {}
    for number, table in enumerate(tables, start=1):
        try:
            audit = _audit(number, table, defaults)
            if audits.setdefault(audit.name, audit) is not audit:
                raise InputError("'name' is taken by an earlier audit. Choose another.")
        except InputError as error:
            named = f" ({table['name']!r})" if "name" in table else ""
            raise InputError(f"audit {number}{named}: {error}") from None
    settings = {
        name.replace("-", "_"): _converted(name, document[name], kind)
        for name, kind in _SETTINGS.items()
        if name in document
    }
    taken = {key.name for audit in audits.values() for key in keys_of(type(audit.job))}
    return Plan(settings, tuple(audits.values()), sorted(defaults.keys() - taken - {"kind"}))


def _audit(number: int, table: Mapping[str, Any], defaults: Mapping[str, Any]) -> PlannedAudit:
    kind = {**defaults, **{_spelling(key): value for key, value in table.items()}}.get("kind")
    if not isinstance(kind, str) or kind not in JOBS:
        problem = "is missing" if kind is None else f"is {kind!r}"
        raise InputError(f"'kind' {problem}. Choose from: {', '.join(JOBS)}.")
    keys = {key.name: key for key in keys_of(JOBS[kind])}
    given = _by_name(table, [*keys, *_ENTRY_KEYS])
    if "confidence" in given:
        raise InputError(
            "'confidence' belongs at the top of the file, since the audits share it. "
            "To give this one more of it, raise its 'share'."
        )
    own_keys = {key.field: name for name, key in keys.items() if name in given}
    warnings = tuple(
        f"The suite's default {name!r} does not apply to a {kind} audit, so this claim lacks it."
        for name in sorted(defaults.keys() & _OF_CLAIM - keys.keys())
    )
    given = {**defaults, **given}
    if missing := [name for name, key in keys.items() if key.required and name not in given]:
        raise InputError(f"{missing[0]!r} is missing, and a {kind} audit needs it.")
    if not 0 < (share := _converted("share", given.get("share", 1), float)) < math.inf:
        raise InputError(f"'share' must be above 0, but is {share!r}.")
    values = {key.field: _value(key, given[name]) for name, key in keys.items() if name in given}
    name = _converted("name", given.get("name", f"{kind} {number}"), str)
    return PlannedAudit(name, kind, share, JOBS[kind](**values), own_keys, warnings)


def _by_name(table: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    names = sorted(known)
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := _spelling(key)) not in names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(names)}."
            raise InputError(f"{key!r} is not a key here. {hint}")
        if name in values:
            raise InputError(f"{key!r} is given twice. Keep one.")
        values[name] = value
    return values


def _spelling(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def _value(key: SuiteKey, value: Any) -> Any:
    if key.name == "arg" and isinstance(value, dict):
        value = [f"{name}={argument!r}" for name, argument in value.items()]
    if key.flag is None and isinstance(value, list):  # A script's own arguments.
        value = [str(word) if type(word) in (int, float) else word for word in value]
    return _converted(key.name, value, key.type)


def _converted(name: str, value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _converted(name, value, parts[0])
    if origin is list:
        return [
            _converted(name, one, parts[0])
            for one in (value if isinstance(value, list) else [value])
        ]
    if origin is tuple:
        if not isinstance(value, list) or len(value) != len(parts):
            raise InputError(f"{name!r} must be a list of {len(parts)} values, but is {value!r}.")
        return tuple(_converted(name, one, part) for one, part in zip(value, parts, strict=True))
    written = str if kind is Path else kind
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if type(value) is written or (written in (int, float) and is_whole):
        return kind(value)
    raise InputError(f"{name!r} must be {_NOUNS[written]}, but is {value!r}.")
