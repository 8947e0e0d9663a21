"""Trains the shadow models, in pairs that split the records between them."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import signals
from dpaudit.attacks.models.membership import Mask, ShadowPairs, by_membership, complementary_halves
from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.model import stored
from dpaudit.audit.model.cache import ShadowCache
from dpaudit.audit.model.querying import Fit, Task
from dpaudit.audit.model.trainer import Stream, Trainer, Trial, trial
from dpaudit.audit.runtime.runner import Runner
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import failure

Outputs = NDArray[np.float32]
"""Of shape (2, 4, records): for each of a pair, its `Fit` and which records its arrays hold."""

# One pair is attacked, and the others must show a spread.
_LEAST_PAIRS = 2
_BATCHED_PAIRS = 16
# Attacking more models than this many scores need would add time and no precision.
_MOST_SCORES = 10**6


@dataclass(frozen=True, eq=False)
class Shadows:
    """What the shadow models gave.

    Attributes:
        confidences: Those of the first pairs, which are attacked in turn with the rest.
        held: For the same pairs, a score above 0 where a model's arrays hold the record.
        utility: Per record, the mean over the models that trained on it and over the others.
        cached: How many models came from the cache.
    """

    pairs: ShadowPairs
    confidences: NDArray[np.float32]
    held: NDArray[np.float32]
    utility: NDArray[np.float64]
    cached: int = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def held_by_membership(self) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """`held` in the model of each pair that trained on the record, and in the other."""
        return by_membership(self.held[:, 0], self.held[:, 1], self.pairs.halves[: len(self.held)])

    def details(self) -> dict[str, int]:
        return {"models": 2 * len(self.pairs), "cached": self.cached}


def checked_pairs(shadows: int) -> int:
    """The number of pairs that gives at least this many shadows."""
    if not isinstance(shadows, Integral) or shadows < 2 * _LEAST_PAIRS:
        raise InputError(
            f"shadows must be a whole number of at least {2 * _LEAST_PAIRS}, but is {shadows!r}. "
            "Attacks gain up to about 100."
        )
    return (int(shadows) + 1) // 2


def open_cache(folder: str | Path | None, trainer: Trainer, first: Trial) -> ShadowCache | None:
    """The cache for this code, data and seed.

    A function may also depend on a file, a global or the environment. Where it is repeatable, what
    it did on the whole table goes into the key, which covers those too.
    """
    if folder is None:
        return None
    repeatable = first.behaviour == trial(trainer, 0).behaviour
    records = trainer.records
    key = [
        provenance.record(target=trainer.train, seed=trainer.seed),
        records.x,
        records.y,
        first.stored_in,
        _bound(trainer.train),
        first.behaviour if repeatable else _captured(trainer.train),
    ]
    return ShadowCache(Path(folder).expanduser(), provenance.data_hash(key))


def train_shadows(
    pool: Runner[Trainer],
    trainer: Trainer,
    task: Task,
    pairs: int,
    cache: ShadowCache | None,
    progress: Progress,
    *,
    stored_in: str | None = None,
) -> Shadows:
    """Take each pair from the cache, or train it and search its `stored_in` for rows."""
    size = len(trainer.records)
    margins = np.empty((pairs, 2, size), dtype=np.float32)
    confidences = np.empty((min(pairs, max(1, _MOST_SCORES // size)), 2, size), dtype=np.float32)
    halves, utility = np.empty((pairs, size), dtype=bool), np.zeros((2, size))
    held = np.empty_like(confidences)
    kept = cached = 0
    each = _outputs(pool, trainer, task, stored_in, pairs, cache)
    for pair, (outputs, is_new) in enumerate(each):
        progress("Training shadow models", 2 * pair + 2, 2 * pairs)
        cached += 2 * (not is_new)
        if np.isnan(outputs[:, 0]).any():
            continue
        margins[kept], halves[kept] = outputs[:, 0], _half(trainer, task, pair)
        confidences[kept : kept + 1], held[kept : kept + 1] = outputs[:, 1], outputs[:, 3]
        utility += by_membership(outputs[0, 2], outputs[1, 2], halves[kept])
        kept += 1
    if kept < max(_LEAST_PAIRS, pairs / 2):
        raise TargetError(
            f"In {pairs - kept} of {pairs} pairs of shadow models, each on half of the rows, "
            "a loss was NaN. Make training stable: scale the features or lower the learning rate."
        )
    signals.make_finite(margins[:kept])
    cautions = [
        f"{pairs - kept} of {pairs} pairs of shadow models gave a NaN loss and were left out, so "
        "the risk figures miss whatever such a failure reveals."
    ] * (kept < pairs)
    notes = []
    if cache is not None:
        cache.prune()
        if cache.problem:
            cautions.append(f"Shadow outputs could not be saved in the cache: {cache.problem}.")
        else:
            notes.append(
                f"{cached} of {2 * pairs} shadows came from the cache. It reveals much about the "
                "records, so guard it as you do them."
            )
    found = ShadowPairs(margins[:kept], halves[:kept])
    return Shadows(
        found, confidences[:kept], held[:kept], utility / kept, cached, (*notes,), (*cautions,)
    )


def _outputs(
    pool: Runner[Trainer],
    trainer: Trainer,
    task: Task,
    stored_in: str | None,
    pairs: int,
    cache: ShadowCache | None,
) -> Iterator[tuple[Outputs, bool]]:
    """Each pair's outputs in order, and whether it had to be trained."""
    shape = (2, len(Fit._fields) + 1, len(trainer.records))
    step = _BATCHED_PAIRS if _is_batched(trainer.train) else 1
    batches = [range(first, min(first + step, pairs)) for first in range(0, pairs, step)]
    # Models of one batch share a generator, so a batch is reused whole or not at all.
    saved = {
        batch: outputs
        for batch in batches
        if cache and (outputs := cache.get(batch, (len(batch), *shape))) is not None
    }
    jobs = [(task, stored_in, batch) for batch in batches if batch not in saved]
    fresh = pool.map(_train_pairs, jobs, saved=False)
    for batch in batches:
        is_new = batch not in saved
        outputs = next(fresh) if is_new else saved.pop(batch)
        if cache and is_new:
            cache.put(batch, outputs)
        yield from ((one, is_new) for one in outputs)


def _train_pairs(trainer: Trainer, job: tuple[Task, str | None, range]) -> NDArray[np.float32]:
    task, stored_in, batch = job
    x, y = trainer.records.x, trainer.records.y
    halves = [_half(trainer, task, pair) for pair in batch]
    members = list(chain.from_iterable((half, ~half) for half in halves))

    def read(rows: Mask, model: Any) -> list[NDArray[Any]]:
        held = stored.scores_in(model, stored_in, x)
        return [*task.fit(task.predict(model, x, y[rows]), y), held]

    def train(side: int, rows: Mask) -> list[NDArray[Any]]:
        sequence = trainer.sequence(Stream.SHADOW, batch.start, side)
        return trainer.run(x[rows], y[rows], sequence, partial(read, rows))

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


def _half(trainer: Trainer, task: Task, pair: int) -> Mask:
    y = trainer.records.y
    strata = np.zeros(len(y), np.intp) if task.classes is None else np.searchsorted(task.classes, y)
    return complementary_halves(strata, trainer.rng(Stream.HALVES, pair))


def _is_batched(train: Any) -> bool:
    module = sys.modules.get("dpaudit.attacks.models.batched_dpsgd")
    return module is not None and isinstance(train, module.BatchedDpsgd)


def _bound(train: Any) -> list[Any]:
    return [train.args, train.keywords, *_bound(train.func)] if isinstance(train, partial) else []


def _captured(train: Any) -> list[Any]:
    """The values that a function holds beside its source: closure, defaults and globals."""
    while isinstance(train, partial):
        train = train.func
    if not hasattr(train, "__code__"):
        return [getattr(train, "__dict__", None)]
    used = [train.__globals__.get(name) for name in train.__code__.co_names]
    held = [cell.cell_contents for cell in train.__closure__ or ()]
    owner = getattr(getattr(train, "__self__", None), "__dict__", None)
    plain = [value for value in used if not callable(value)]
    return [train.__code__.co_firstlineno, train.__defaults__, owner, held, plain]
