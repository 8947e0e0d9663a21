"""Runs the user's training function, with random state of its own each time."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries
from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.model import stored
from dpaudit.audit.model.calibration import remembered_calibration
from dpaudit.audit.model.contents import Arrays, arrays_in
from dpaudit.audit.model.querying import Fit, Task
from dpaudit.audit.model.records import Records
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import failure, open_parameters

Result = TypeVar("Result")
_LEAST_RECORDS = 8
_PROBES = 200
_MOST_LOOKED_UP = 2000
_CROSSINGS, _HALVINGS = 8, 20


class Stream(IntEnum):
    """The uses of randomness, which must not share any."""

    TRIAL = 0
    HALVES = 1
    SHADOW = 2
    CANARIES = 3
    COINS = 4
    GAME = 5
    WEIGHTS = 6


@dataclass(frozen=True, eq=False)
class Trainer:
    """A training function with its data. It travels to each worker once."""

    train: Callable[..., Any]
    records: Records
    seed: int

    def __post_init__(self) -> None:
        if len(self.records) < _LEAST_RECORDS:
            raise InputError(
                f"{len(self.records)} labelled rows are too few to train shadow models on halves. "
                f"Give at least {_LEAST_RECORDS}."
            )

    def sequence(self, stream: Stream, *identity: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(int(stream), *identity))

    def rng(self, stream: Stream, *identity: int) -> np.random.Generator:
        """The audit's own randomness, which the target can neither see nor reset."""
        return np.random.default_rng(self.sequence(stream, *identity))

    def run(
        self,
        x: NDArray[Any],
        y: NDArray[Any],
        sequence: np.random.SeedSequence,
        read: Callable[[Any], Result],
    ) -> Result:
        """Train a model and `read` it."""
        had_torch = "torch" in sys.modules
        rng = reseed(self.train, sequence)
        offered = {"rng": rng} if "rng" in open_parameters(self.train) else {}
        with remembered_calibration():
            model = self.train(x.copy(), y.copy(), **offered)
            result = read(model)
        if not had_torch and "torch" in sys.modules:  # It was imported too late to be seeded.
            return self.run(x, y, sequence, read)
        return result


class Trial(NamedTuple):
    """A run on the user's own table."""

    task: Task
    fit: Fit
    behaviour: str
    """A hash that tells one model from another."""
    stored_in: str | None
    """The class and attribute in which the model seems to keep rows, if that was looked for."""


def trial(trainer: Trainer, number: int, *, looks_inside: bool = False) -> Trial:
    """Train on all of the user's data, where any failure is the user's to fix."""
    records = trainer.records

    def read(model: Any) -> tuple[Task, Fit, str, str | None]:
        arrays = arrays_in(model) if looks_inside else []
        task = Task.of(model, records.x, records.y, records.label_names)
        answers = [task.predict(model, records.x, records.y)]
        # Two trees agree on all their training rows, and differ only elsewhere.
        with suppress(Exception):
            elsewhere = canaries.scattered(records.x, _PROBES, trainer.rng(Stream.TRIAL))
            answers.append(task.predict(model, elsewhere, records.y))
            if task.classes is not None and records.x.dtype.kind == "f":
                asked = np.concatenate([records.x, elsewhere])
                answers += _boundary(task, model, records, asked, np.concatenate(answers))
        place = _stored_in(trainer, model, arrays)
        return task, task.fit(answers[0], records.y), provenance.data_hash(answers), place

    try:
        task, fit, behaviour, place = trainer.run(
            records.x, records.y, trainer.sequence(Stream.TRIAL, number), read
        )
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise TargetError(
            f"Training on your data, or asking the model, failed with {failure(error)}\n"
            f"The function is called as train(x, y), with x of shape {records.x.shape} and type "
            f"{records.x.dtype} and y of type {records.y.dtype}. The model then gets x as it was."
        ) from error
    refuse_nan(fit.margin, records.positions)
    return Trial(task, fit, behaviour, place)


def _stored_in(trainer: Trainer, model: Any, arrays: Arrays) -> str | None:
    if not arrays:
        return None
    rng = trainer.rng(Stream.TRIAL)
    x = trainer.records.x[rng.permutation(len(trainer.records))[:_MOST_LOOKED_UP]]
    return stored.likely_place(model, arrays, x, canaries.unique(x, _PROBES, rng))


def _boundary(
    task: Task, model: Any, records: Records, x: NDArray[Any], answers: NDArray[Any]
) -> list[NDArray[Any]]:
    """Points where bare labels change. Noise moves them, even if it changes no label of `x`."""
    if not np.isin(answers, (0, -np.inf)).all():
        return []
    labels = answers.argmax(axis=1)
    inside, outside = x[labels == labels[0]], x[labels != labels[0]]
    count = min(len(inside), len(outside), _CROSSINGS)
    inside, outside = inside[:count], outside[:count]
    for _ in range(_HALVINGS if count else 0):
        middle = (inside + outside) / 2
        same = task.predict(model, middle, records.y).argmax(axis=1) == labels[0]
        inside[same], outside[~same] = middle[same], middle[~same]
    return [inside]


def rehearse(trainer: Trainer) -> None:
    """Shows that a worker can run the target."""
    with warnings.catch_warnings(action="ignore"):
        trial(trainer, 0)


def refuse_nan(margins: NDArray[np.floating], positions: NDArray[np.intp]) -> None:
    """Leaving out records with no loss could hide a leak, so they end the audit."""
    if (missing := np.flatnonzero(np.isnan(margins))).size:
        raise TargetError(
            f"The model's loss is NaN for {missing.size:,} of {len(margins):,} records, first in "
            f"row {positions[missing[0]]:,}, counting from 0. Training may have diverged, or the "
            "features may hold NaN. Scale the features, fill the gaps or lower the learning rate."
        )
