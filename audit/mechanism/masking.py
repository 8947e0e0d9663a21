"""Names the parts of an output in a report, without what they repeat of the data.

Keys, texts and positions can all come from records, in any disguise. So a name is left out unless
it is known to come from the code.
"""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.outputs.events import Event
from dpaudit.attacks.outputs.features import (
    KEY_ORDER,
    Feature,
    Key,
    Kind,
    Sides,
    features_of,
    listing,
    step_words,
)
from dpaudit.attacks.outputs.views import View, described
from dpaudit.audit.core.sources import imported_files
from dpaudit.audit.mechanism.domain import Domain, Sort
from dpaudit.audit.mechanism.records import NEW_CATEGORY
from dpaudit.audit.mechanism.symptoms import MeasuredNoise

_WORD = re.compile(r"[^\W_]+")
_HIDDEN = "…"
_OWN_STEPS = (KEY_ORDER, "[:]", ".numbers")
_LISTED = 3
# Scales differ by chance by up to this factor, or on few runs by this many standard errors.
_ALIKE, _CHANCE = 1.5, 5.0
# The source of a program is far shorter. A longer file that its command names is a binary or data.
_LONGEST_SOURCE = 1 << 20


@dataclass(frozen=True)
class Vocabulary:
    """Tells the texts that the target's author wrote from all others."""

    target: Any
    domains: tuple[Domain, ...]

    def is_column(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.domains[0].columns

    def is_public(self, value: Any) -> bool:
        """Whether the code spells out this key or text, and the data has no word of it."""
        if isinstance(value, tuple):
            return all(map(self.is_public, value))
        if isinstance(value, bool) or value == NEW_CATEGORY or self.is_column(value):
            return True
        if not isinstance(value, str) or self.column_with(value):
            return False
        text = value.casefold()
        quoted = f'"{text}"' in self._source or f"'{text}'" in self._source
        return quoted or all(w.isalpha() and w in self._words for w in _WORD.findall(text))

    def column_with(self, value: Any) -> str | None:
        """A column that has this text, or a word of it."""
        if isinstance(value, tuple):
            return next(filter(None, map(self.column_with, value)), None)
        if not isinstance(value, str):
            return None
        words = "|".join(map(re.escape, _WORD.findall(value.casefold()) or [value]))
        pattern = re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])")
        return next((name for name, texts in self._texts if pattern.search(texts)), None)

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        return [
            (name, "\n".join(map(str, pd.Series(column.values).astype(str).unique())).casefold())
            for domain in self.domains
            for name, column in domain.columns.items()
            if column.sort in (Sort.TEXT, Sort.CLOSED)
        ]

    @cached_property
    def _source(self) -> str:
        return "\n".join(_sources(self.target)).casefold()

    @cached_property
    def _words(self) -> set[str]:
        return set(_WORD.findall(" ".join([self._source, *self.domains[0].columns]).casefold()))


def _sources(target: Any) -> Iterator[str]:
    if isinstance(target, partial):
        for part in filter(callable, (target.func, *target.args, *target.keywords.values())):
            yield from _sources(part)
        return
    code = inspect.unwrap(target) if inspect.isroutine(target) else type(target)
    # A notebook's function has no file, and one that was typed in has only its constants.
    yield repr(getattr(getattr(code, "__code__", None), "co_consts", ""))
    with suppress(TypeError, OSError):
        yield inspect.getsource(code)
    if isinstance(command := getattr(target, "command", None), list):
        files = list(map(Path, command))
    else:
        files = []
        with suppress(TypeError, OSError):
            own = Path(inspect.getfile(code))
            files = [own, *imported_files(own)]
    for file in files:
        with suppress(OSError, ValueError):
            if file.is_file() and file.stat().st_size < _LONGEST_SOURCE:
                yield file.read_text(errors="replace")


@dataclass(frozen=True)
class Names:
    """The names of the outputs on one pair."""

    vocabulary: Vocabulary
    sides: Sides
    noises: list[MeasuredNoise]
    public_difference: bool
    """Whether the bin or category of what differs says nothing of the data."""
    public_tables: bool
    """Whether that holds for every record, or the pair holds no records but query answers."""
    made_up: bool
    withheld: dict[str, str] = field(default_factory=dict)
    """The true name behind each that was given with a part left out."""

    def place(self, feature: Feature) -> str:
        """Such as `output['total']`, or `output[<a value of region>]`."""
        name = "output" + "".join(self._step(feature, at) for at in range(len(feature.path)))
        if name != feature.place:
            self.withheld[feature.place] = name
        return name

    def feature(self, feature: Feature) -> str:
        """The place, and what is read there."""
        return feature.describe(None if feature.kind is Kind.SCORE else self.place(feature))

    def listed(self, features: Sequence[Feature]) -> str:
        """A few by name. How many more there are could be the number of records."""
        names = list(dict.fromkeys(map(self.feature, features[:_LISTED])))
        if len(features) > min(len(names), _LISTED):
            names[_LISTED - 1 :] = ["others" if len(features) > 2 else "another"]
        return listing(names, _LISTED)

    def view(self, view: View) -> str:
        """What an attack reads."""
        return described(view, self.listed(view.features))

    def event(self, event: Event) -> str:
        """What an attack asks. A text or flag that real rows lead to is a statistic of them."""
        return event.condition_on(
            self.view(event.binning.view),
            lambda value: not (self.made_up and self.vocabulary.is_public(value)),
        )

    def _step(self, feature: Feature, at: int) -> str:
        step, words = feature.path[at], self.vocabulary
        if isinstance(step, str):
            name = step.removeprefix(".")
            own = step in _OWN_STEPS or words.is_column(name)
            return step if own or (name.isidentifier() and not self._is_value(name)) else ".…"
        if isinstance(step, Key):
            if words.is_column(step.value):
                return f"[{step.value!r}]"
            if column := words.column_with(step.value):
                return f"[<a value of {column}>]"
        if self._is_one_of_many(feature, at):
            return "[<a cell>]"
        if isinstance(step, Key) and words.is_public(step.value):
            return step_words(step)
        steps = self._fixed_steps(feature.path[:at])
        if isinstance(step, Key):
            return f"[<key {steps.index(step)}>]" if step in steps else f"[{_HIDDEN}]"
        return f"[{step}]" if self.public_tables or step in steps else f"[{_HIDDEN}]"

    def _is_value(self, name: str) -> bool:
        return "_" not in name and self.vocabulary.column_with(name) is not None

    def _fixed_steps(self, path: tuple[Any, ...]) -> list[Any]:
        """The steps from this place, or none if they vary, since the last may then be a count."""
        length = np.concatenate([side.present(Feature(path, Kind.LENGTH)) for side in self.sides])
        first, second = (_steps_from(path, side.columns) for side in self.sides)
        return first if set(first) == set(second) and len(np.unique(length)) <= 1 else []

    def _is_one_of_many(self, feature: Feature, at: int) -> bool:
        """Whether the data singles out this place, as in a histogram, and not the code."""
        own = next((noise for noise in self.noises if noise.feature == feature), None)
        # Without noise, a place can also mark a statistic of the shared rows, such as their median.
        noisy = own is not None and not own.is_exact
        if self.public_difference and (self.public_tables or noisy):
            return False
        before, after = feature.path[:at], feature.path[at + 1 :]
        beside = {
            other
            for other in features_of(self.sides)
            if (other.kind, len(other.path)) == (feature.kind, len(feature.path))
            and (other.path[:at], other.path[at + 1 :]) == (before, after)
            and other != feature
        }
        if own is None:
            return bool(beside) and isinstance(feature.path[at], int) and feature.kind is Kind.FLAG
        alike = max(_ALIKE, math.exp(_CHANCE / math.sqrt(self.sides[0].runs)))
        return any(
            noise.feature in beside
            and not (noise.moved and own.moved)
            and math.isclose(noise.scale, own.scale, rel_tol=1 - 1 / alike)
            for noise in self.noises
        )


def _steps_from(path: tuple[Any, ...], features: Iterable[Feature]) -> list[Any]:
    steps = (f.path[len(path)] for f in features if f.path[: len(path)] == path != f.path)
    return [step for step in dict.fromkeys(steps) if not isinstance(step, str)]
