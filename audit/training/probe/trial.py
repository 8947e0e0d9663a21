"""Runs trials in a copy of the script: hands the loop a chosen batch, and reads what it changes.

A trial is the script's own loop body, so it starts by returning a batch to the script and ends
when the script next asks for one.
"""

import gc
import os
import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from dpaudit.attacks.gradients.carry import KeptValues
from dpaudit.attacks.gradients.dependence import StepSeries
from dpaudit.attacks.gradients.noise import Echo, find_echo
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    StepChannel,
    StepFailedError,
    Update,
)
from dpaudit.audit.training.arrays import sketch
from dpaudit.audit.training.probe.batches import Collated, maker_for, takes_tokens, unusual_rows
from dpaudit.audit.training.probe.control import TrialControl, noting_overflows
from dpaudit.audit.training.probe.outcome import StepDraws
from dpaudit.audit.training.probe.sandbox import forgo_reduction
from dpaudit.audit.training.probe.snapshot import Snapshot
from dpaudit.audit.training.process import Link
from dpaudit.audit.training.watch.hooks import script_frames
from dpaudit.audit.training.watch.inventory import Inventory
from dpaudit.audit.training.watch.loaders import Fetch, Pass
from dpaudit.audit.training.watch.tensors import to_floats
from dpaudit.audit.training.watch.watcher import Watcher, gradient_sketch, trained_by

# Enough to tell a fixed sampler even where each batch holds one record.
_BATCHES_KEPT = 64
# How a trial's own process ends once it has answered. A script's exit is unlikely to look so.
_ANSWERED = 77


@dataclass(frozen=True)
class CopyOrder:
    """What a copy must know of the step that starts with its next batch."""

    step: int
    first_step: int
    """Where the training of this model began."""
    batches: int
    """How many the real step took."""
    filler: int
    """The size of any batch that the loop asks for beyond a trial's own."""
    patience: int
    """Seconds after which a trial is given up."""
    opening: int
    after_pass: bool
    by_optimizer: bool
    baseline: frozenset[object]
    sketched: frozenset[object]
    one_model: bool
    ordinary: bool
    """These seven are as in the log."""
    forks: bool = False
    """Whether each trial gets a process of its own. Otherwise the state is restored in place."""
    seeds_only: bool = False
    """Whether it is for a second run, which only has to show what the script draws."""


@dataclass(frozen=True)
class CopyFacts:
    """What a copy says first."""

    records: int
    tokens: bool
    row_numbers: bool
    wrapped: set[str]
    """The names of the parameters in modules that Opacus wraps."""
    buffers: set[str]
    draws: StepDraws
    """Without updates, and as if the noise came from torch's default generator."""


@dataclass(frozen=True)
class LoopTrial:
    """`seed` None leaves the script its own noise. `lag` updates pass before the one to read."""

    batch: Batch
    seed: int | None
    lag: int = 0
    sketched: bool = False
    batches: int | None = None
    """After this many batches without an update, the step counts as skipped."""
    notes_overflows: bool = False
    collects: bool = False
    """Whether to note what the step leaves to the next."""
    inherits: KeptValues = field(default_factory=dict)
    disturbs: frozenset[str] = frozenset()
    """The names of weights that are changed before the step."""
    torch_seed: int | None = None
    """Without a `seed`: one for torch's default generator alone."""
    series: StepSeries | None = None
    """Steps to take in a row, of which `batch` and `seed` are the first."""


@dataclass
class TrialResult:
    """What a trial changed."""

    update: Update = field(default_factory=Update)
    sketch: Array | None = None
    """The update as the watcher would have sampled it, if the trial asks for that."""
    batches: int = 1
    skipped: bool = False
    overflows: set[tuple[int, str]] = field(default_factory=set)
    rounding: float = 0.0
    """What the coarsest type that the step computes in may do to a clip norm."""
    kept: KeptValues = field(default_factory=dict)
    series: list[Array] = field(default_factory=list)
    """After each step of a series, how far its coordinates lie from where the trial began."""


class CopyEndedError(Exception):
    """The copy can run no more trials. Its arguments are why, and any canary that crashed it."""


class TrialServer:
    """Made where the loop asks for a batch. It keeps the state to which trials return."""

    def __init__(
        self, watcher: Watcher, current: Pass, real_batch: Any, order: CopyOrder, link: Link
    ) -> None:
        self._watcher, self._order, self._link = watcher, order, link
        self._population = current.population
        _die_after(3 * order.patience)
        inventory = Inventory(script_frames())
        self._buffers = set(inventory.buffers)
        forgo_reduction(inventory.models)
        self._control = TrialControl(inventory.generators)
        self._patches = self._control.take(inventory.parameters.values(), inventory.models)
        self._noting = ExitStack()
        self._snapshot = Snapshot(inventory, watcher.movement.temporaries)
        # The collector would touch, and so copy, every page that is shared with the real run.
        gc.freeze()
        gc.enable()
        watcher.movement.follow(inventory)
        self._trial: LoopTrial | None = None
        self._result, self._gradients = TrialResult(), dict[str, Array]()
        self._lag = self._optimizer_steps = 0
        self._stepped_twice: set[str] = set()
        self._baseline: set[str] = set()
        self._series: list[Array] = []
        with self._control.set_aside():
            self._maker = maker = maker_for(current.loader, real_batch)
            tokens = maker.records > 0 and takes_tokens(maker)
        steps = [*(step.batches for step in watcher.log.steps[-_BATCHES_KEPT:]), current.pending]
        batches = tuple(batch for own in steps for batch in list(filter(len, own))[:1])
        seeds = torch.initial_seed(), current.coin_seed, watcher.seeds.from_system
        names = self._snapshot.names
        wrapped = {names.get(id(p), "") for one in inventory.wrapped for p in one.parameters()}
        draws, numbered = StepDraws(None, (), *seeds, batches), isinstance(maker, Collated)
        link.send(CopyFacts(maker.records, tokens, numbered, wrapped, self._buffers, draws))

    def start(self) -> Any:
        """The first trial's batch."""
        self._watcher.takeover = self
        return self._next_batch()

    def unusual_rows(self) -> tuple[int, ...]:
        with self._control.set_aside():
            return unusual_rows(self._maker)

    def echo(self, draw: Array) -> Echo | None:
        sketches = self._watcher.sketches.items()
        return find_echo(draw, {n: one for n, one in sketches if n >= self._order.first_step})

    def request(self, current: Pass, fetch: Fetch) -> Any:
        if self._trial and (result := self._finished(self._trial, current)):
            self._answer(result)
            del result
        if current.population is not self._population:
            return fetch()[0]
        if self._trial:
            try:
                return self._filler(self._trial)
            except StepFailedError as error:
                self._answer(error)
        self._snapshot.restore()
        return self._next_batch()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        parameters, order = trained_by(optimizer), self._order
        serials = self._watcher.serials(parameters)
        if serials <= order.baseline:
            names = {self._snapshot.names.get(id(one), "") for one in parameters}
            self._baseline |= with_buffers(names, self._buffers)
            self._snapshot.ignored.add(optimizer)
            return
        self._optimizer_steps += 1
        wanted = self._trial and self._trial.sketched and self._result.sketch is None
        if wanted and (not order.sketched or serials & order.sketched):
            self._result.sketch = gradient_sketch(optimizer)
        for parameter in parameters:
            name, gradient = self._snapshot.names.get(id(parameter)), parameter.grad
            if name in self._gradients:
                self._stepped_twice.add(name)
            elif name is not None and gradient is not None:
                self._gradients[name] = to_floats(gradient.to_dense())

    def script_ended(self, error: BaseException | None) -> None:
        trial, reason = self._trial, "the loop ended during the trials"
        if error is not None:
            reason = f"the loop raised {type(error).__name__} on a probing batch"
        if self._order.forks and trial:
            self._answer((not error and self._finished(trial, None)) or StepFailedError(reason))
        self._link.send(CopyEndedError(reason, trial.batch.canary if trial and error else None))
        os._exit(0)

    def _answer(self, result: TrialResult | StepFailedError) -> None:
        _die_after(0)
        self._link.send(result)
        if self._order.forks:
            os._exit(_ANSWERED)
        self._trial = None
        self._start(None)
        _die_after(3 * self._order.patience)

    def _next_batch(self) -> Any:
        """A message is a trial, or a question to this object."""
        while True:
            _die_after(0)
            if (message := self._link.receive()) is None:
                os._exit(0)
            _die_after(3 * self._order.patience)
            try:
                if not isinstance(message, LoopTrial):
                    self._link.send([message(self)])
                    continue
                batch = self._make(message)
            except StepFailedError as error:
                self._link.send(error)
                continue
            if not self._order.forks or (process := os.fork()) == 0:
                self._begin(message)
                return batch
            _die_after(0)
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            if status == -signal.SIGKILL:  # It may have left half an answer.
                os._exit(0)
            if status != _ANSWERED:
                self._link.send(StepFailedError("the loop hung or died on a probing batch"))

    def _make(self, trial: LoopTrial) -> Any:
        """The trial's seed also covers a random `collate_fn`, which then shows as unsteadiness."""
        self._control.reseed(2**40 + (trial.seed or 0))
        try:
            return self._maker.make(trial.batch)
        except Exception as error:
            reason = f"the batch could not be built: {type(error).__name__}"
            raise StepFailedError(reason) from error

    def _begin(self, trial: LoopTrial) -> None:
        self._trial, self._lag, self._series = trial, trial.lag, []
        self._snapshot.plant(trial.inherits)
        self._snapshot.disturb(trial.disturbs)
        if trial.seed is None:
            self._control.return_to_own()
            if trial.torch_seed is not None:
                torch.default_generator.manual_seed(trial.torch_seed)
        self._start(0 if trial.lag else trial.seed)
        if trial.notes_overflows:
            self._noting.enter_context(noting_overflows(self._result.overflows))
        _die_after(self._order.patience)

    def _start(self, seed: int | None, batches: int = 1) -> None:
        self._result, self._gradients, self._optimizer_steps = TrialResult(batches=batches), {}, 0
        self._watcher.accountants.entries.clear()
        if self._trial and not self._order.by_optimizer:
            self._watcher.movement.reset()
        if seed is not None:
            self._control.reseed(seed)

    def _finished(self, trial: LoopTrial, current: Pass | None) -> TrialResult | None:
        """Called whenever the loop asks `current` for a batch, or ends."""
        self._noting.close()
        order, result = self._order, self._result
        own_loader = current is not None and current.population is self._population
        if not self._optimizer_steps:
            if order.by_optimizer or not (moves := self._watcher.movement.moves()):
                result.skipped = own_loader and result.batches == trial.batches
                return result if result.skipped and not order.after_pass else None
            result.sketch = sketch(move.after - move.before for move in moves)
        result.skipped = False
        if self._lag:
            self._lag -= 1
            self._start(0 if self._lag else trial.seed, batches=0)
            return None
        _die_after(3 * order.patience)
        # Beside an optimizer that adds no noise, any tensors may be the private model.
        update = self._snapshot.changes(self._gradients, variables=order.ordinary)
        # Weights that were stepped twice would show two releases as one larger one.
        for name in self._stepped_twice:
            update.pop(StepChannel(ChannelKind.WEIGHT, name), None)
        for channel in [one for one in update if one.name in self._baseline]:
            del update[channel]
        if (series := trial.series) is not None:
            self._series.append(series.read(update))
            if len(self._series) == len(series.steps):
                return TrialResult(series=self._series)
            self._snapshot.rewind(series.rewound)
            self._start(series.steps[len(self._series)][1], batches=0)
            return None
        result.update, result.rounding = update, self._control.rounding
        # Before the loop is back at its own loader, it may still clear what it left.
        if trial.collects and own_loader:
            result.kept = self._snapshot.kept()
        return result

    def _filler(self, trial: LoopTrial) -> Any:
        """A further batch, the same in every trial, for a loop that accumulates or reads ahead."""
        order, result = self._order, self._result
        if order.after_pass and result.batches >= min(order.batches, 2):
            raise StopIteration
        if result.batches > order.batches + 16:
            raise StepFailedError("the loop took batches and made no update")
        result.batches += 1
        batch = Batch(tuple(row % self._maker.records for row in range(order.filler)))
        if trial.series is not None and result.batches == 1:
            batch = trial.series.steps[len(self._series)][0]
        with self._control.set_aside():
            return self._maker.make(batch)


def with_buffers(names: set[str], buffers: set[str]) -> set[str]:
    """These parameters, and the buffers beside them."""
    layers = {name.rpartition(".")[0] for name in names}
    return names | {one for one in buffers if one.rpartition(".")[0] in layers}


def _die_after(seconds: int) -> None:
    """A lock that another thread held at the fork would hang the copy for ever."""
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
