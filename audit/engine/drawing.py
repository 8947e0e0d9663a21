"""Runs the target. Everything here may happen in a worker."""

import copy
import io
import re
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from operator import length_hint
from typing import Any, Protocol, Self

import numpy as np

from dpaudit.attacks.outputs.events import Binning, Tally
from dpaudit.attacks.outputs.features import Feature, Kind, Sample, Sides, Special, Unread, low_bits
from dpaudit.attacks.outputs.flatten import flatten
from dpaudit.audit.core.errors import AuditError
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.runtime.external import CommandTarget
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import open_parameters

RAISES = "an exception"
_OVERFLOW = Special(f"{RAISES} (OverflowError)")
# Python raises OverflowError also for a cast to an integer type, which is within the claim.
_OF_FLOATS = re.compile("float|range|Result too large")
RUNNING_TIME = Feature((), Kind.MICROSECONDS)
_AFTER_FAILED_BATCH = 64


class Pair(Protocol):
    """Two data sets to compare. It travels to workers, so it should be a small recipe."""

    def tables(self, data: Any, /) -> tuple[Any, Any]:
        """Both data sets, made from the audit's data."""


class Lens(Enum):
    """What the attacker gets to see."""

    VALUES = "values"
    BITS = "bits"
    TIME = "time"


@dataclass(frozen=True)
class Subject:
    """The target, its data, and how it has to be called."""

    target: Callable[..., Any]
    data: Any
    """What each pair's `tables` receives."""
    takes_rng: bool = False
    takes_size: bool = False
    reads_key_order: bool = False
    keep: Callable[[Any], Any] | None = None
    """Preserves an output that is lazy, or that the next call would overwrite."""

    @classmethod
    def of(cls, target: Callable[..., Any], data: Any, *, reads_key_order: bool = True) -> Self:
        """With `rng` and `size` noted, unless the user has given them values."""
        names = open_parameters(target)
        return cls(target, data, "rng" in names, "size" in names, reads_key_order)

    @property
    def is_program(self) -> bool:
        return isinstance(getattr(self.target, "func", self.target), CommandTarget)

    def sample(
        self, outputs: Any, wanted: Collection[Feature] | None = None, *, batched: bool = False
    ) -> Sample:
        """The outputs of one batch may share an order of keys, so theirs is no evidence."""
        return flatten(outputs, wanted, reads_key_order=self.reads_key_order and not batched)

    def caller(self, table: Any, rng: np.random.Generator) -> Callable[..., Any]:
        """Runs the target on a fresh copy of `table`, since it may change its input."""
        target = partial(self.target, rng=rng) if self.takes_rng else self.target
        fresh = _copier(table)
        if self.takes_size:
            return lambda size=1: _batch(target(fresh(), size=size), size)
        return lambda: target(fresh())


@dataclass(frozen=True)
class Task:
    """Some runs on each side of a pair."""

    pair: Pair
    runs: int
    lens: Lens = Lens.VALUES
    paired: bool = False
    """Both sides start from one random state. Such runs guide the search and are never evidence."""
    singly: bool = False
    """Ask for one output at a time, even if the target takes `size`."""
    binnings: tuple[Binning, ...] = ()
    """With binnings, only their tallies come back."""
    seed: tuple[int, ...] = ()
    """The session completes it. The paired tasks of a stage share a random state, but for this."""


@dataclass(frozen=True)
class Drawn:
    """What a task saw."""

    sides: Sides | None
    tallies: list[Tally]
    runs: int
    seconds: float
    processor_seconds: float
    singly: bool
    overflowed: bool
    rows: int


@dataclass(frozen=True)
class Stopwatch:
    """Times each call of the target alone, without the copying and seeding around it."""

    target: Callable[..., Any]
    seconds: list[float] = field(default_factory=list)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter_ns()
        try:
            return self.target(*arguments, **keywords)
        finally:
            self.seconds.append((time.perf_counter_ns() - started) / 1e9)


class BatchError(Exception):
    """A target with a `size` parameter returned something other than that many outputs."""

    def __init__(self, returned: Any) -> None:
        super().__init__(f"it returned a {type(returned).__name__} of another length")
        self.returned = returned


def draw(subject: Subject, task: Task) -> Drawn:
    """Run one task."""
    tables = task.pair.tables(subject.data)
    started = time.perf_counter(), time.process_time()
    batched = subject.takes_size and not task.singly and task.lens is not Lens.TIME
    singly, runs, wasted, times = task.singly, task.runs, 0, None
    overflows: set[str] = set()
    with (
        Watchdog(partial(_outline, task.pair, subject.data)) as watchdog,
        hushed(),
        np.errstate(over="call", call=lambda kind, _: overflows.add(kind)),
    ):
        outputs = _batches(subject, task, tables, watchdog) if batched else None
        if outputs is None:
            if batched:
                # One failed output spoils a whole batch, whose outputs then are not independent.
                singly, wasted, runs = True, 2, max(1, min(runs - 1, _AFTER_FAILED_BATCH))
            outputs, times = _one_by_one(subject, task, tables, runs, watchdog)
    with hushed():
        wanted, batched = _wanted(task), batched and not singly
        first, second = (subject.sample(side, wanted, batched=batched) for side in outputs)
        if task.paired and batched and Unread.ORDER in first.unread:
            ordered = subject.sample(outputs[0], wanted), subject.sample(outputs[1], wanted)
            if _orders_differ(ordered):
                (first, second), singly = ordered, True
        if task.lens is Lens.BITS:
            first, second = low_bits(first), low_bits(second)
        if times is not None:
            first.columns[RUNNING_TIME], second.columns[RUNNING_TIME] = times
        tallies = [
            np.array([binning.tally(first), binning.tally(second)]) for binning in task.binnings
        ]
    total = min(2 * runs + wasted, 2 * task.runs)
    sides = None if task.binnings else (first, second)
    overflowed = bool(overflows) or _OVERFLOW in (*first.labels.values(), *second.labels.values())
    seconds = time.perf_counter() - started[0], time.process_time() - started[1]
    return Drawn(sides, tallies, total, *seconds, singly, overflowed, max(map(length_hint, tables)))


def _outline(pair: Pair, data: Any, side: int) -> str:
    outline = getattr(pair, "outline", None)
    return str(outline(data, side)) if outline else "a table that the audit made up"


def _orders_differ(sides: Sides) -> bool:
    """Whether each batch has one order of keys, and not the other's. Single calls must test it."""
    for feature in sides[0].columns:
        if feature.is_key_order:
            first, second = (np.unique(side.present(feature)) for side in sides)
            if len(first) == len(second) == 1 and first != second:
                return True
    return False


def _wanted(task: Task) -> Collection[Feature] | None:
    if not task.binnings:
        return None
    features = {feature for binning in task.binnings for feature in binning.view.features}
    return {Feature(f.path, Kind.NUMBER) for f in features} if task.lens is Lens.BITS else features


def _seeded(subject: Subject, task: Task, attempt: int = 0) -> np.random.Generator:
    return reseed(subject.target, np.random.SeedSequence((*task.seed, attempt)))


def _order(task: Task, runs: int) -> Any:
    """The sides in random order, so that drift over time cannot pass for a leak."""
    return np.random.default_rng((*task.seed, 2)).permutation(np.arange(2 * runs) % 2)


def _batches(
    subject: Subject, task: Task, tables: tuple[Any, Any], watchdog: Watchdog
) -> list[Any] | None:
    outputs = [None, None]
    rng = None
    for side in _order(task, 1):
        rng = _seeded(subject, task) if rng is None or task.paired else rng
        watchdog.calling(side)
        try:
            batch = subject.caller(tables[side], rng)(task.runs)
        except AuditError:
            raise
        except (Exception, SystemExit):
            return None
        outputs[side] = subject.keep(batch) if subject.keep else batch
    return outputs


def _one_by_one(
    subject: Subject, task: Task, tables: tuple[Any, Any], runs: int, watchdog: Watchdog
) -> tuple[list[Any], list[Any] | None]:
    if task.paired:
        calls = (_single(subject, table, _seeded(subject, task, 1)) for table in tables)
        return [_outcomes({s: call}, [s] * runs, watchdog) for s, call in enumerate(calls)], None
    rng = _seeded(subject, task, 1)
    stopwatch = Stopwatch(subject.target)
    if task.lens is Lens.TIME:
        subject = replace(subject, target=stopwatch)
    sides = {side: _single(subject, table, rng) for side, table in enumerate(tables)}
    order = _order(task, runs)
    outputs = _outcomes(sides, order.tolist(), watchdog)
    places = [np.flatnonzero(order == side) for side in (0, 1)]
    split = [[outputs[place] for place in side.tolist()] for side in places]
    microseconds = np.array(stopwatch.seconds) * 1e6
    return split, [microseconds[side] for side in places] if stopwatch.seconds else None


def _single(subject: Subject, table: Any, rng: np.random.Generator) -> Callable[[], Any]:
    call, keep = subject.caller(table, rng), subject.keep
    one = partial(_only_output, call) if subject.takes_size else call
    return one if keep is None else lambda: keep(one())


def _only_output(call: Callable[[], Any]) -> Any:
    try:
        return call()[0]
    except BatchError as error:
        return error.returned


def _outcomes(
    calls: Mapping[int, Callable[[], Any]], order: list[int], watchdog: Watchdog
) -> list[Any]:
    """What the call of each side in `order` returns. An exception is an output like any other."""
    outputs: list[Any] = []
    for side in order:
        watchdog.calling(side)
        try:
            outputs.append(calls[side]())
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            cast = isinstance(error, OverflowError) and not _OF_FLOATS.search(str(error))
            outputs.append(Special(f"{RAISES} ({type(error).__name__}{' in a cast' * cast})"))
    return outputs


def _batch(returned: Any, size: int) -> Any:
    """The `size` outputs in what the target returned, along its first axis."""
    if isinstance(returned, Mapping) and returned:
        try:
            columns = [_batch(column, size) for column in returned.values()]
        except BatchError:
            raise BatchError(returned) from None
        return [dict(zip(returned, row, strict=True)) for row in zip(*columns, strict=True)]
    if hasattr(returned, "iloc"):
        returned = returned.to_dict("records") if returned.ndim == 2 else returned.to_numpy()
    elif isinstance(returned, Iterator):
        returned = list(returned)
    elif hasattr(returned, "detach"):
        returned = returned.detach().cpu().numpy()
    sized = isinstance(returned, list | tuple) or getattr(returned, "ndim", 0) > 0
    if not sized or len(returned) != size:
        raise BatchError(returned)
    return returned


def _copier(table: Any) -> Callable[[], Any]:
    """Makes copies of a table that share nothing with it."""
    if isinstance(table, np.ndarray) or hasattr(table, "iloc"):
        return table.copy  # type: ignore[no-any-return]
    return partial(copy.deepcopy, table)


class _Sink(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def hushed() -> Iterator[None]:
    """A target that prints or warns would do so a million times."""
    with warnings.catch_warnings(), redirect_stdout(_Sink()), redirect_stderr(_Sink()):
        warnings.simplefilter("ignore")
        yield
