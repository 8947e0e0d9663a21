"""Trains the shadow models, in pairs that split the records between them."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models.membership import ShadowPairs, by_membership, complementary_halves
from dpaudit.attacks.models.signals import Mask, make_finite
from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.section import Section
from dpaudit.audit.core.storage import write_atomically
from dpaudit.audit.model import stored
from dpaudit.audit.model.task import LearningTask
from dpaudit.audit.model.trainer import Stream, Trainer, Trial, trial
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.runner import Runner
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import failure, unwrapped

Outputs = NDArray[np.float32]
"""Of shape (pairs, 2, 4, records): each model's `Fit`, and which records its arrays hold."""

# One pair is attacked, and the others must show a spread.
_LEAST_PAIRS = 2
_BATCHED_PAIRS = 16
# Attacking more models than this many scores need would add time and no precision.
_MOST_SCORES = 10**6
_MOST_CACHED_BYTES = 2 * 2**30
# The cache's folder may hold the user's own files too.
_CACHED = re.compile(r"shadow-[0-9a-f]{32}-\d+-\d+\.npz")


@dataclass(frozen=True, eq=False)
class Shadows:
    """What the shadow models gave.

    Attributes:
        confidences: Those of the first pairs, which are attacked in turn with the rest.
        held: For the same pairs, a score above 0 where a model's arrays hold the record.
        utility: Per record, the mean over the models that trained on it and over the others.
        trained: How many models there were, with any that had to be left out.
    """

    pairs: ShadowPairs
    confidences: NDArray[np.float32]
    held: NDArray[np.float32]
    utility: NDArray[np.float64]
    trained: int
    section: Section

    @property
    def held_by_membership(self) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """`held` in the model of each pair that trained on the record, and in the other."""
        return by_membership(self.held[:, 0], self.held[:, 1], self.pairs.halves[: len(self.held)])


def checked_pairs(shadows: int) -> int:
    """The number of pairs that gives at least this many shadows."""
    if not isinstance(shadows, Integral) or shadows < 2 * _LEAST_PAIRS:
        raise InputError(
            f"shadows must be a whole number of at least {2 * _LEAST_PAIRS}, but is {shadows!r}. "
            "Attacks gain up to about 100."
        )
    return (int(shadows) + 1) // 2


def train_shadows(
    runner: Runner[Trainer],
    trainer: Trainer,
    task: LearningTask,
    pairs: int,
    cache: str | Path | None,
    progress: Progress,
    first: Trial | None = None,
) -> Shadows | None:
    """Take each pair from the `cache`, or train it. None if the clock left too few.

    Args:
        first: Trial 0, if it has been made. Where it seems to keep rows, the shadows are searched.
    """
    size = len(trainer.records)
    margins = np.empty((pairs, 2, size), dtype=np.float32)
    confidences = np.empty((min(pairs, max(1, _MOST_SCORES // size)), 2, size), dtype=np.float32)
    halves, utility = np.empty((pairs, size), dtype=bool), np.zeros((2, size))
    held, cautions = np.empty_like(confidences), set[str]()
    done = kept = cached = 0
    with suppress(Stopped):
        first = first or trial(trainer, 0)
        stem = cache and Path(cache).expanduser() / f"shadow-{_cache_key(trainer, first)[:32]}"
        job = task, first.stored_in
        for outputs, is_new in _each_pair(runner, trainer, job, pairs, stem or None, cautions):
            if not np.isnan(outputs[:, 0]).any():
                margins[kept], halves[kept] = outputs[:, 0], _half(trainer, task, done)
                confidences[kept : kept + 1], held[kept : kept + 1] = outputs[:, 1], outputs[:, 3]
                utility += by_membership(outputs[0, 2], outputs[1, 2], halves[kept])
                kept += 1
            done, cached = done + 1, cached + 2 * (not is_new)
            progress("Training shadow models", 2 * done, 2 * pairs)
    if kept < _LEAST_PAIRS and done < pairs:
        return None
    if kept < max(_LEAST_PAIRS, done / 2):
        raise TargetError(
            f"In {done - kept} of {done} pairs of shadow models, each on half of the rows, "
            "a loss was NaN. Make training stable: scale the features or lower the learning rate."
        )
    notes = [
        f"{cached} of {2 * done} shadows came from the cache. It reveals much about the "
        "records, so guard it as you do them."
    ] * bool(cache and not cautions)
    if kept < done:
        cautions.add(
            f"{done - kept} of {done} pairs of shadow models gave a NaN loss and were left out, so "
            "the risk figures miss whatever such a failure reveals."
        )
    make_finite(margins[:kept])
    details = {"shadows": {"models": 2 * kept, "cached": cached}}
    section = Section(details, notes=(*notes,), warnings=(*sorted(cautions),))
    found = ShadowPairs(margins[:kept], halves[:kept])
    return Shadows(found, confidences[:kept], held[:kept], utility / kept, 2 * done, section)


def _each_pair(
    runner: Runner[Trainer],
    trainer: Trainer,
    job: tuple[LearningTask, str | None],
    pairs: int,
    stem: Path | None,
    cautions: set[str],
) -> Iterator[tuple[Outputs, bool]]:
    """Each pair's outputs in order, and whether it had to be trained."""
    step = _BATCHED_PAIRS if _is_batched(trainer.train) else 1
    # Models of one batch share a generator, so a batch is reused whole or not at all.
    batches = [range(first, min(first + step, pairs)) for first in range(0, pairs, step)]
    files = {one: Path(f"{stem}-{one.start}-{one.stop}.npz") for one in batches if stem}
    saved = {}
    for batch, file in files.items():
        # A damaged file fails its checksum, and only costs time.
        with suppress(Exception), np.load(file, allow_pickle=False) as archive:
            saved[batch] = archive[file.stem].reshape(len(batch), 2, 4, len(trainer.records))
            file.touch()
    jobs = [(*job, batch) for batch in batches if batch not in saved]
    fresh = runner.map(_train_pairs, jobs, saved=False)
    for batch in batches:
        is_new = batch not in saved
        outputs = next(fresh) if is_new else saved.pop(batch)
        try:
            if is_new and stem:
                _keep(files[batch], outputs)
        except OSError as error:
            cautions.add(f"Shadow outputs could not be saved in the cache: {error.strerror}.")
        yield from ((one, is_new) for one in outputs)


def _keep(file: Path, outputs: Outputs) -> None:
    """Save for this user alone, and delete what was used longest ago down to the size limit."""
    np.savez(content := io.BytesIO(), **{file.stem: outputs})  # type: ignore[arg-type]
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(mode=0o600)  # The new content takes the mode of the old.
    write_atomically(file, content.getvalue())
    entries, total = [one for one in file.parent.iterdir() if _CACHED.fullmatch(one.name)], 0
    for entry in sorted(entries, key=lambda one: -one.stat().st_mtime):
        if (total := total + entry.stat().st_size) > _MOST_CACHED_BYTES:
            entry.unlink()


def _train_pairs(trainer: Trainer, job: tuple[LearningTask, str | None, range]) -> Outputs:
    task, stored_in, batch = job
    x, y = trainer.records.x, trainer.records.y
    halves = [_half(trainer, task, pair) for pair in batch]
    members = list(chain.from_iterable((half, ~half) for half in halves))

    def read(rows: Mask, model: Any) -> list[NDArray[Any]]:
        held = stored.scores_in(model, stored_in, x)
        return [*task.fit(task.predict(model, x, y[rows]), y), held]

    def train(side: int, rows: Mask) -> list[NDArray[Any]]:
        sequence = trainer.sequence(Stream.SHADOW, batch.start, side)
        return read(rows, trainer.train_on(x[rows], y[rows], sequence))

    try:
        # The trial run has shown the target's warnings once.
        with warnings.catch_warnings(action="ignore"):
            if _is_batched(trainer.train):
                reseed(trainer.train, trainer.sequence(Stream.SHADOW, batch.start))
                models = trainer.train.train_many(x, y, np.array(members))  # type: ignore[attr-defined]
                fits = list(map(read, members, models))
            else:
                fits = [train(side, rows) for side, rows in enumerate(members)]
    except (Exception, SystemExit) as error:
        raise TargetError(
            f"A shadow model, which trains on a random half of the rows, failed with "
            f"{failure(error)}\nThe function must cope with fewer rows, and with a half that "
            "lacks a class of which the table has one row."
        ) from error
    with np.errstate(over="ignore"):
        return np.array(fits, dtype=np.float32).reshape(len(batch), 2, -1, len(y))


def _half(trainer: Trainer, task: LearningTask, pair: int) -> Mask:
    y = trainer.records.y
    strata = np.zeros(len(y), np.intp) if task.classes is None else np.searchsorted(task.classes, y)
    return complementary_halves(strata, trainer.rng(Stream.HALVES, pair))


def _is_batched(train: Any) -> bool:
    module = sys.modules.get("dpaudit.attacks.models.batched_dpsgd")
    return module is not None and isinstance(train, module.BatchedDpsgd)


def _cache_key(trainer: Trainer, first: Trial) -> str:
    """Changes with the code, the data and the seed.

    A function may also depend on a file, a global or the environment. Where it is repeatable, what
    it did on the whole table goes into the key, which covers those too.
    """
    train, records = trainer.train, trainer.records
    repeatable = first.behaviour == trial(trainer, 0).behaviour
    code = provenance.record(target=train, seed=trainer.seed)
    rest = first.behaviour if repeatable else _captured(unwrapped(train))
    return provenance.data_hash([code, records.x, records.y, first.stored_in, _bound(train), rest])


def _bound(train: Any) -> list[Any]:
    return [train.args, train.keywords, *_bound(train.func)] if isinstance(train, partial) else []


def _captured(train: Any) -> list[Any]:
    """The values that a function holds beside its source: closure, defaults and globals."""
    if not hasattr(train, "__code__"):
        return [getattr(train, "__dict__", None)]
    used = [train.__globals__.get(name) for name in train.__code__.co_names]
    held = [cell.cell_contents for cell in train.__closure__ or ()]
    owner = getattr(getattr(train, "__self__", None), "__dict__", None)
    plain = [value for value in used if not callable(value)]
    return [train.__code__.co_firstlineno, train.__defaults__, owner, held, plain]
