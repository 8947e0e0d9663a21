"""The reconstructing attacker: the table as they see it, what they know, and their inference."""

import math
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.reconstruction import (
    STAGES,
    ImpossibleAnswerError,
    Release,
    propagate,
    reconstruct,
)
from dpaudit.attacks.queries.reconstruction.knowledge import (
    KnownRows,
    Ratio,
    Rule,
    Share,
    Statement,
    Total,
    allowed_values,
    consistent,
    fit_prior,
    learn_prior,
    smallest_conflict,
    with_totals,
)
from dpaudit.attacks.queries.reconstruction.system import Floats, membership
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.data.text import read_text
from dpaudit.audit.queries.column import SecretColumn, read_column
from dpaudit.audit.queries.reconstruction.conditions import Matcher, SecretValues
from dpaudit.audit.queries.reconstruction.published import published_labels
from dpaudit.audit.runtime.clock import stoppable

_MOST_VALUES = 50
Source = Mapping[str, Any] | str | PathLike[str]
_KEYS = {
    "distribution": ("shares",),
    "correlation": ("value", "times"),
    "rule": ("never",),
    "total": ("value", "count"),
    "known": ("rows", "value"),
}


@dataclass(frozen=True, eq=False)
class Attacker:
    """`column` is the truth, where the table has it. Only scoring and a live service use it."""

    public: Matcher
    labels: list[Any]
    column: SecretColumn | None
    statements: list[Statement]
    prior: Floats
    stages: tuple[str, ...]
    notes: list[str]
    warnings: list[str]

    def without_release(self) -> Floats:
        """The baseline's belief."""
        none = np.empty((0, len(self.labels)), dtype=bool)
        return self.infer(Release.of_counts(membership([], len(self.prior)), none, [], 0.0))

    def infer(self, release: Release, stages: Collection[str] | None = None) -> Floats:
        """Raises `ImpossibleAnswerError` where the release fails even without any knowledge."""
        try:
            known = with_totals(release, self.statements)
            with stoppable():
                return reconstruct(known, self.prior, self.stages if stages is None else stages)
        except ImpossibleAnswerError:
            propagate(release, np.ones(self.prior.shape, dtype=bool))
            conflict = smallest_conflict(self.statements, lambda some: self._fits(release, some))
            raise InputError(
                f"The background knowledge contradicts the release. No table gives these answers "
                f"and satisfies {_listed(conflict)}. Correct or remove that."
            ) from None

    def _fits(self, release: Release, statements: Sequence[Statement]) -> bool:
        try:
            propagate(
                with_totals(release, statements), allowed_values(statements, self.prior.shape)
            )
        except ImpossibleAnswerError:
            return False
        return True


def prepare_attacker(
    data: pd.DataFrame,
    secret: str,
    *,
    counts: pd.DataFrame | None,
    knowledge: Source | None,
    auxiliary: pd.DataFrame | None,
    stages: Collection[str],
) -> Attacker:
    """Checks all that the user gave. With published `counts`, the data may lack the secret."""
    if not isinstance(data, pd.DataFrame) or not isinstance(auxiliary, pd.DataFrame | None):
        raise InputError("The data and any auxiliary table must be pandas DataFrames.")
    stages = (stages,) if isinstance(stages, str) else tuple(stages)
    if not stages or not set(stages) <= set(STAGES):
        raise InputError(f"The stages are {', '.join(STAGES)}, but {list(stages)} was given.")
    name = Matcher(data).name(secret)
    public = Matcher(data if name is None else data.drop(columns=name))
    if name is not None:
        column = read_column(data[name], f"The column {name!r}")
        labels = column.labels
    elif counts is not None:
        column, labels = None, published_labels(counts, secret, public)
    else:
        raise InputError(
            f"The data has no column {secret!r}. Its columns are: {', '.join(map(str, data))}."
        )
    if len(labels) > _MOST_VALUES:
        raise InputError(
            f"{secret!r} has {len(labels):,} distinct values, and reconstruction takes at most "
            f"{_MOST_VALUES}. Group them, or use `dpaudit averaging` for a number."
        )
    values = SecretValues(labels)
    statements, warnings = _read_knowledge(knowledge, public, values)
    notes, counted = [], np.ones(len(labels))
    if auxiliary is not None:
        base, more = _auxiliary_prior(auxiliary, secret, public, values)
        warnings += more
    else:
        if column is not None:
            # Otherwise learning how common each value is would pass for recovering secrets.
            counted += np.bincount(column.codes, minlength=len(labels))
            notes = [
                "With or without the release, the attacker starts from how common each value is."
            ]
        base = np.tile(counted / counted.sum(), (len(data), 1))
    prior = fit_prior(statements, base)
    if (
        column is not None
        and (wrong := np.flatnonzero(prior[np.arange(len(data)), column.codes] == 0)).size
    ):
        # In a report, this would confirm a guess at the secrets.
        print_private(f"The knowledge is wrong about {wrong.size:,} rows of the data.")
    return Attacker(public, labels, column, statements, prior, stages, notes, warnings)


def _read_knowledge(
    source: Source | None, public: Matcher, values: SecretValues
) -> tuple[list[Statement], list[str]]:
    """The statements of a TOML file or of a mapping like it, and any warnings."""
    found: list[Statement] = []
    warnings = []
    for kind, entries in _load(source).items():
        if kind not in _KEYS:
            raise InputError(f"Unknown kind of knowledge {kind!r}. Use: {', '.join(_KEYS)}.")
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            label = f"{kind} {number}"
            _check_keys(entry, kind, label)
            if statements := list(_statements(kind, entry, label, public, values)):
                found.extend(statements)
            else:
                warnings.append(f"The knowledge in {label} matches no row, and was left out.")
    if not (source is None or isinstance(source, Mapping) or found or warnings):
        raise InputError(f"{source} states no knowledge. Add some: {', '.join(_KEYS)}.")
    shape = len(public.frame), values.count
    if not consistent(found, shape):
        conflict = smallest_conflict(found, lambda some: consistent(some, shape))
        raise InputError(
            f"The background knowledge contradicts itself. No table satisfies {_listed(conflict)}. "
            "Correct or remove one of these."
        )
    return found, warnings


def _listed(statements: Sequence[Statement]) -> str:
    return " together with ".join(dict.fromkeys(statement.label for statement in statements))


def _auxiliary_prior(
    auxiliary: pd.DataFrame, secret: str, public: Matcher, values: SecretValues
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
    kind: str, entry: Mapping[str, Any], label: str, public: Matcher, values: SecretValues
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
