"""Runs the user's training function, with random state of its own each time."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, wraps
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.model import stored
from dpaudit.audit.model.dataset import Dataset, as_records
from dpaudit.audit.model.task import Fit, LearningTask, refuse_nan
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.patching import Patch, Site
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.targets import Target, failure, open_parameters, unwrapped

# Each half needs a few.
_LEAST_RECORDS = 8
# Made-up rows that a trial asks about, and real ones that it looks for in the model's arrays.
_MADE_UP, _MOST_LOOKED_UP = 200, 2000
# A boundary between labels is found in so many places, each to a millionth of the way.
_CROSSINGS, _HALVINGS = 8, 20


class Stream(IntEnum):
    """The uses of randomness, which must not share any."""

    TRIAL = 0
    HALVES = 1
    SHADOW = 2
    CANARIES = 3
    COINS = 4
    GAME = 5
    TRACE = 6
    SEEDS = 7


@dataclass(frozen=True, eq=False)
class Trainer:
    """A training function with its data and the user's attacks. It travels to each worker once."""

    train: Target
    records: Dataset
    seed: int
    attacks: Sequence[Callable[[Any], float]] = ()

    def __post_init__(self) -> None:
        if len(self.records) < _LEAST_RECORDS:
            raise InputError(
                f"{len(self.records)} labelled rows are too few to train shadow models on halves. "
                f"Give at least {_LEAST_RECORDS}."
            )

    @property
    def attack_names(self) -> list[str]:
        attacks = map(unwrapped, self.attacks)
        return [f"the score of {getattr(one, '__name__', type(one).__name__)}" for one in attacks]

    def sequence(self, stream: Stream, *identity: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(int(stream), *identity))

    def rng(self, stream: Stream, *identity: int) -> np.random.Generator:
        """The audit's own randomness, which the target can neither see nor reset."""
        return np.random.default_rng(self.sequence(stream, *identity))

    def train_on(self, x: NDArray[Any], y: NDArray[Any], sequence: np.random.SeedSequence) -> Any:
        """A model, from the random state that `sequence` names."""
        had_torch = "torch" in sys.modules
        model = call(self.train, x, y, reseed(self.train, sequence))
        if not had_torch and "torch" in sys.modules:  # It was imported too late to be seeded.
            return self.train_on(x, y, sequence)
        return model

    def scores(self, model: Any) -> Floats:
        """Those of the user's attacks. One that fails on a model with canaries scores it 0."""
        scores = np.zeros(len(self.attacks))
        for place, attack in enumerate(self.attacks):
            with suppress(Exception):
                scores[place] = float(attack(model))
        return np.nan_to_num(scores)


def call(train: Target, x: NDArray[Any], y: NDArray[Any], rng: np.random.Generator) -> Any:
    """The one way in which a training function is called."""
    offered = {"rng": rng} if "rng" in open_parameters(train) else {}
    with REMEMBERED_CALIBRATION.applied():
        return train(x.copy(), y.copy(), **offered)


class Trial(NamedTuple):
    """A run on the user's own table."""

    model: Any
    task: LearningTask
    fit: Fit
    behaviour: str
    """A hash that tells one model from another."""
    stored_in: str | None
    """The class and attribute in which the model seems to keep rows, if that was looked for."""


def trial(trainer: Trainer, number: int, *, looks_inside: bool = False) -> Trial:
    """Train on all of the user's data, where any failure is the user's to fix."""
    records = trainer.records
    try:
        with stoppable():
            model = trainer.train_on(records.x, records.y, trainer.sequence(Stream.TRIAL, number))
            place = _stored_in(trainer, model) if looks_inside else None
            task = LearningTask.of(model, records.x, records.y, records.label_names)
            answers = _answers(trainer, task, model)
            fit = task.fit(answers[0], records.y)
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise TargetError(
            f"Training on your data, or asking the model, failed with {failure(error)}\n"
            f"The function is called as train(x, y), with x of shape {records.x.shape} and type "
            f"{records.x.dtype} and y of type {records.y.dtype}. The model then gets x as it was."
        ) from error
    refuse_nan(fit.margin, records.positions)
    _check_attacks(trainer, model)
    return Trial(model, task, fit, provenance.data_hash(answers), place)


def check_worker(trainer: Trainer) -> None:
    """Shows that a worker can run the target."""
    with warnings.catch_warnings(action="ignore"):
        trial(trainer, 0)


def try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """Tries the arguments of `audit_model` for noise that is the same in every fresh run."""
    records = as_records(given["data"], given["label"], given["group"])
    x, y = records.x, records.y

    def output(train: Target, rows: Rows, rng: np.random.Generator) -> Any:
        with stoppable(), warnings.catch_warnings(action="ignore"):
            model = call(train, x[rows], y[rows], rng)
            return LearningTask.of(model, x, y, records.label_names).predict(model, x, y[rows])

    caller = Caller(given["claim"], len(records), output, counts_as_run=False)
    return SeedTrial(target, caller, given["seed"])


def _check_attacks(trainer: Trainer, model: Any) -> None:
    for name, attack in zip(trainer.attack_names, trainer.attacks, strict=True):
        try:
            with stoppable():
                float(attack(model))
        except Exception as error:
            raise InputError(
                f"Taking {name} failed with {failure(error)}\n"
                "An attack takes the model that training returns, and gives one number."
            ) from error


def _stored_in(trainer: Trainer, model: Any) -> str | None:
    rng = trainer.rng(Stream.TRIAL)
    x = trainer.records.x[rng.permutation(len(trainer.records))[:_MOST_LOOKED_UP]]
    return stored.likely_place(model, x, canaries.unique(x, _MADE_UP, rng))


def _answers(trainer: Trainer, task: LearningTask, model: Any) -> list[NDArray[Any]]:
    """For the real rows, and then elsewhere: two trees agree on all their training rows."""
    records = trainer.records
    answers = [task.predict(model, records.x, records.y)]
    with suppress(Exception):
        elsewhere = canaries.scattered(records.x, _MADE_UP, trainer.rng(Stream.TRIAL))
        answers.append(task.predict(model, elsewhere, records.y, sharp=True))
        if task.classes is not None and records.x.dtype.kind == "f":
            asked = np.concatenate([records.x, elsewhere])
            answers += _boundary(task, model, records, asked, np.concatenate(answers))
    return answers


def _boundary(
    task: LearningTask, model: Any, records: Dataset, x: NDArray[Any], answers: NDArray[Any]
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


def _calibration_sites() -> list[Site]:
    """Opacus searches for seconds for a noise multiplier, and each run would ask the same again."""
    homes = map(sys.modules.get, ("opacus.privacy_engine", "opacus.accountants.utils"))
    return [(home, "get_noise_multiplier", _remembering) for home in homes if home]


@cache
def _remembering(original: Callable[..., float]) -> Callable[..., float]:
    answers: dict[str, float] = {}

    @wraps(original)
    def remembered(**arguments: Any) -> float:
        if not all(isinstance(value, float | int | str | None) for value in arguments.values()):
            return original(**arguments)
        if (key := repr(arguments)) not in answers:
            answers[key] = original(**arguments)
        return answers[key]

    return remembered


REMEMBERED_CALIBRATION = Patch(_calibration_sites)
