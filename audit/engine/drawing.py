"""Runs the target. Everything here may happen in a worker."""

import copy
import io
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from operator import length_hint
from typing import Any, Self

import numpy as np

from dpaudit.attacks.outputs.events import Binning, Tally
from dpaudit.attacks.outputs.features import Feature, Kind, Sample, Sides, Special, Unread, low_bits
from dpaudit.attacks.outputs.flatten import flatten
from dpaudit.audit.core.errors import AuditError
from dpaudit.audit.engine.game import Channel, Game
from dpaudit.audit.engine.hanging import Watchdog
from dpaudit.audit.engine.user_attacks import Score, Summarised, UserAttack, checked_attacks
from dpaudit.audit.runtime.external import CommandTarget
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.targets import open_parameters, overflows_a_float, unwrapped

RAISES = "an exception"
_OVERFLOW = Special(f"{RAISES} (OverflowError)")
RUNNING_TIME = Feature((), Kind.MICROSECONDS)
_AFTER_FAILED_BATCH = 64


@dataclass(frozen=True)
class Subject:
    """The target, its data, and how it has to be called."""

    target: Callable[..., Any]
    data: Any
    """What each game's `tables` receives."""
    takes_rng: bool = False
    takes_size: bool = False
    reads_key_order: bool = False
    keep: Callable[[Any], Any] | None = None
    """Preserves an output that is lazy, or that the next call would overwrite."""
    attacks: tuple[UserAttack, ...] = ()

    @classmethod
    def of(
        cls,
        target: Callable[..., Any],
        data: Any,
        *,
        attacks: Sequence[Score] = (),
        reads_key_order: bool = True,
    ) -> Self:
        """With `rng` and `size` noted, unless the user has given them values."""
        names, own = open_parameters(target), checked_attacks(attacks)
        return cls(target, data, "rng" in names, "size" in names, reads_key_order, attacks=own)

    @property
    def is_program(self) -> bool:
        return isinstance(unwrapped(self.target), CommandTarget)

    def sample(
        self, outputs: Any, wanted: Collection[Feature] | None = None, *, batched: bool = False
    ) -> Sample:
        """The outputs of one batch may share an order of keys, so theirs is no evidence."""
        read = outputs
        if isinstance(outputs, list):
            read = [one.summary if isinstance(one, Summarised) else one for one in outputs]
        sample = flatten(read, wanted, reads_key_order=self.reads_key_order and not batched)
        for attack in self.attacks:
            if wanted is None or attack.feature in wanted:
                sample.columns[attack.feature] = attack.scores(outputs)
        return sample

    def kept(self, output: Any) -> Any:
        return self.keep(output) if self.keep else output

    def caller(self, table: Any, rng: np.random.Generator) -> Callable[..., Any]:
        """Runs the target on a fresh copy of `table`, since it may change its input."""
        target = partial(self.target, rng=rng) if self.takes_rng else self.target
        fresh = _copier(table)
        if self.takes_size:
            return lambda size=1: _batch(target(fresh(), size=size), size)
        return lambda: target(fresh())


@dataclass(frozen=True)
class Task:
    """Some runs on each side of a game."""

    game: Game
    runs: int
    channel: Channel = Channel.VALUES
    paired: bool = False
    """Both sides start from one random state. Such runs guide the search and are never evidence."""
    screens: bool = False
    """Check whether batches hide an order of keys that differs between the sides."""
    singly: bool = False
    """Ask for one output at a time, even if the target takes `size`."""
    binnings: tuple[Binning, ...] = ()
    """With these, their tallies come back in place of the outputs."""
    keeps_outputs: bool = False
    """Return the outputs as well."""
    seed: tuple[int, ...] = ()
    """The sampler completes it. The paired tasks of one draw share a random state, but for this."""


@dataclass(frozen=True)
class Drawn:
    """What a task saw."""

    sides: Sides | None
    tallies: list[Tally]
    runs: int
    singly: bool
    overflowed: bool
    rows: int


@dataclass(frozen=True)
class _Stopwatch:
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
    tables = task.game.tables(subject.data)
    batched = subject.takes_size and not task.singly and task.channel is not Channel.TIMING
    runs, wasted, times = task.runs, 0, None
    overflows: set[str] = set()
    with (
        Watchdog(partial(_outline, task.game, subject.data)) as watchdog,
        hushed(),
        np.errstate(over="call", call=lambda kind, _: overflows.add(kind)),
    ):
        outputs = _batches(subject, task, tables, watchdog) if batched else None
        if outputs is None:
            if batched:
                # One failed output spoils a whole batch, whose outputs then are not independent.
                batched, wasted, runs = False, 2, max(1, min(runs - 1, _AFTER_FAILED_BATCH))
            outputs, times = _one_by_one(subject, task, tables, runs, watchdog)

    def read(wanted: Collection[Feature] | None, batched: bool = batched) -> Sides:
        with hushed():
            first, second = (subject.sample(side, wanted, batched=batched) for side in outputs)
        if task.channel is Channel.FLOATING_POINT:
            first, second = low_bits(first), low_bits(second)
        if times is not None:
            first.columns[RUNNING_TIME], second.columns[RUNNING_TIME] = times
        return first, second

    sides, singly = read(_wanted(task)), task.singly or wasted > 0
    hides_order = task.screens and batched and Unread.ORDER in sides[0].unread
    if hides_order and _orders_differ(ordered := read(None, batched=False)):
        sides, singly = ordered, True
    with hushed():
        tallies = [np.array([binning.tally(side) for side in sides]) for binning in task.binnings]
    return Drawn(
        sides if not task.binnings else read(None) if task.keeps_outputs else None,
        tallies,
        min(2 * runs + wasted, 2 * task.runs),
        singly,
        bool(overflows) or any(_OVERFLOW in side.labels.values() for side in sides),
        max(map(length_hint, tables)),
    )


def _outline(game: Game, data: Any, side: int) -> str:
    outline = getattr(game, "outline", None)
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
    of_bits = task.channel is Channel.FLOATING_POINT
    return {Feature(f.path, Kind.NUMBER) for f in features} if of_bits else features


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
        batch = outcome(partial(subject.caller(tables[side], rng), task.runs))
        if isinstance(batch, Special):
            return None
        outputs[side] = subject.kept(batch)
    return outputs


def _one_by_one(
    subject: Subject, task: Task, tables: tuple[Any, Any], runs: int, watchdog: Watchdog
) -> tuple[list[Any], list[Any] | None]:
    if task.paired:
        calls = (_single(subject, table, _seeded(subject, task, 1)) for table in tables)
        return [_outcomes({s: call}, [s] * runs, watchdog) for s, call in enumerate(calls)], None
    rng = _seeded(subject, task, 1)
    stopwatch = _Stopwatch(subject.target)
    if task.channel is Channel.TIMING:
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
    """What the call of each side in `order` returns."""
    outputs = []
    for side in order:
        watchdog.calling(side)
        outputs.append(outcome(calls[side]))
    return outputs


def outcome(call: Callable[[], Any]) -> Any:
    """What a call returns. An exception is an output like any other."""
    try:
        return call()
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        cast = isinstance(error, OverflowError) and not overflows_a_float(error)
        return Special(f"{RAISES} ({type(error).__name__}{' in a cast' * cast})")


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


@contextmanager
def watched(table: str) -> Iterator[None]:
    """For one hushed call, on a table that these words describe if it hangs."""
    with Watchdog(lambda _: table) as watchdog, hushed():
        watchdog.calling(0)
        yield
