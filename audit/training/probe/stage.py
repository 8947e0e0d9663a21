"""One trial in a copy of the script: hand the loop a chosen batch, and read what it changes."""

import gc
import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from dpaudit.attacks.gradients.carry import Leftovers
from dpaudit.attacks.gradients.dependence import Series
from dpaudit.attacks.gradients.step import Array, Batch, Channel, Kind, StepFailedError, Update
from dpaudit.audit.training.observe.inventory import Inventory, script_frames
from dpaudit.audit.training.observe.loaders import Pass
from dpaudit.audit.training.observe.watcher import Watcher, gradient_sketch, trained_by
from dpaudit.audit.training.probe.batches import maker_for, takes_tokens
from dpaudit.audit.training.probe.chance import Chance, no_dropout
from dpaudit.audit.training.probe.distributed import forgo_reduction
from dpaudit.audit.training.probe.orders import Order
from dpaudit.audit.training.probe.overflow import Overflows
from dpaudit.audit.training.probe.precision import noting_autocast, rounding_of
from dpaudit.audit.training.probe.snapshot import Snapshot
from dpaudit.audit.training.probe.unusual import unusual_rows
from dpaudit.audit.training.tensors import sketch, to_floats
from dpaudit.audit.training.verdict.seeds import first_batches

# Enough to tell a fixed sampler even where each batch holds one record.
_BATCHES_KEPT = 64


@dataclass(frozen=True)
class Trial:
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
    inherits: Leftovers = field(default_factory=dict)
    disturbs: frozenset[str] = frozenset()
    """The names of weights that are changed before the step."""
    as_fresh_run: bool = False
    """Without a seed: whether what the system has seeded gets another seed."""
    series: Series | None = None
    """Steps to take in a row, of which `batch` and `seed` are the first."""


@dataclass
class Result:
    """What a trial changed."""

    update: Update = field(default_factory=Update)
    sketch: Array | None = None
    """The update as the watcher would have sampled it, if the trial asks for that."""
    batches: int = 1
    skipped: bool = False
    overflows: set[tuple[int, str]] = field(default_factory=set)
    rounding: float = 0.0
    """What the coarsest type that the step computes in may do to a clip norm."""
    leftovers: Leftovers = field(default_factory=dict)
    series: list[Array] = field(default_factory=list)
    """After each step of a series, how far its coordinates lie from where the trial began."""


class Stage:
    """Made where the loop asks for a batch. It keeps the state to which trials return."""

    def __init__(self, watcher: Watcher, current: Pass, real_batch: Any, order: Order) -> None:
        self.watcher, self.order, self._population = watcher, order, current.population
        _die_after(3 * order.patience)
        self.torch_seed = torch.initial_seed()
        self.coins_from_system = watcher.seeds.coins_from_system(current)
        self.batches = first_batches(watcher.log.steps[-_BATCHES_KEPT:], current.pending)
        self._inventory = Inventory(script_frames())
        forgo_reduction(self._inventory.models)
        self._chance = Chance(self._inventory.generators)
        self._patches = ExitStack()
        self._patches.enter_context(self._chance.in_control())
        self._patches.enter_context(no_dropout(self._inventory.models))
        self._types = {parameter.dtype for parameter in self._inventory.parameters.values()}
        self._patches.enter_context(noting_autocast(self._types))
        self._noting = ExitStack()
        self._snapshot = Snapshot(self._inventory, watcher.movement.temporaries)
        # The collector would touch, and so copy, every page that is shared with the real run.
        gc.freeze()
        gc.enable()
        watcher.movement.follow(self._inventory)
        self._trial = Trial(Batch(()), None)
        self._result, self._gradients = Result(), dict[str, Array]()
        self._lag = self._optimizer_steps = 0
        self._stepped_twice: set[str] = set()
        self._baseline: set[str] = set()
        self._series: list[Array] = []
        with self._chance.set_aside():
            self.maker = maker_for(current.loader, real_batch)
            effort = order.plan.effort
            self.unusual = unusual_rows(self.maker) if effort.climbs or effort.crowds else ()
            self.tokens = self.maker.records > 0 and takes_tokens(self.maker)

    def serves(self, current: Pass) -> bool:
        return current.population is self._population

    def models(self) -> list[tuple[set[str], frozenset[object]]]:
        """The names of each model's parameters, and the log's numbers for those it saw trained."""
        names = self._snapshot.names
        models = ([p for p in one.parameters() if id(p) in names] for one in self._inventory.models)
        return [({names[id(p)] for p in own}, self.watcher.serials(own)) for own in models]

    def with_buffers(self, names: set[str]) -> set[str]:
        """These parameters, and the buffers beside them."""
        layers = {name.rpartition(".")[0] for name in names}
        return names | {one for one in self._inventory.buffers if one.rpartition(".")[0] in layers}

    def restore(self) -> None:
        self._snapshot.restore()

    def make(self, trial: Trial) -> Any:
        """The trial's seed also covers a random `collate_fn`, which then shows as unsteadiness."""
        _die_after(3 * self.order.patience)
        try:
            if trial.seed is None:
                with self._chance.set_aside():
                    return self.maker.make(trial.batch)
            self._chance.reseed(trial.seed + 2**40)
            return self.maker.make(trial.batch)
        except Exception as error:
            raise StepFailedError(
                f"the batch could not be built: {type(error).__name__}"
            ) from error

    def begin(self, trial: Trial) -> None:
        self._trial, self._lag, self._series = trial, trial.lag, []
        self._snapshot.plant(trial.inherits)
        self._snapshot.disturb(trial.disturbs)
        if trial.seed is None:
            self._chance.return_to_own()
            if trial.as_fresh_run and self.watcher.seeds.untouched:
                torch.default_generator.manual_seed(self.order.plan.seed)
        self._start(0 if trial.lag else trial.seed)
        if trial.notes_overflows:
            overflows = Overflows()
            self._result.overflows = overflows.places
            self._noting.enter_context(overflows.noting())
        _die_after(self.order.patience)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        parameters = trained_by(optimizer)
        serials = self.watcher.serials(parameters)
        if serials <= self.order.baseline:
            names = {self._snapshot.names.get(id(one), "") for one in parameters}
            self._baseline |= self.with_buffers(names)
            return
        self._optimizer_steps += 1
        stands_for_step = not self.order.sketched or serials & self.order.sketched
        if self._trial.sketched and self._result.sketch is None and stands_for_step:
            self._result.sketch = gradient_sketch(optimizer)
        for parameter in parameters:
            name, gradient = self._snapshot.names.get(id(parameter)), parameter.grad
            if name in self._gradients:
                self._stepped_twice.add(name)
            elif name is not None and gradient is not None:
                self._gradients[name] = to_floats(gradient.to_dense())

    def finished(self, current: Pass | None) -> Result | None:
        """Called whenever the loop asks `current` for a batch, or ends."""
        self._noting.close()
        if not self._optimizer_steps:
            if self.order.by_optimizer or not (moves := self.watcher.movement.moves()):
                overdue = self._result.batches == self._trial.batches and not self.order.after_pass
                self._result.skipped = overdue and current is not None and self.serves(current)
                return self._result if self._result.skipped else None
            self._result.sketch = sketch(move.after - move.before for move in moves)
        if self._lag:
            self._lag -= 1
            self._start(0 if self._lag else self._trial.seed)
            self._result.batches = 0
            return None
        _die_after(3 * self.order.patience)
        # Beside an optimizer that adds no noise, a torch.func loop may train the private model.
        views = self.watcher.movement.views if self.order.ordinary else ()
        update = self._snapshot.changes(self._gradients, views)
        # Weights that were stepped twice would show two releases as one larger one.
        for name in self._stepped_twice:
            update.pop(Channel(Kind.WEIGHT, name), None)
        for channel in [one for one in update if one.name.rpartition(" ")[2] in self._baseline]:
            del update[channel]
        if (series := self._trial.series) is not None:
            return self._go_on(series, update)
        self._result.update, self._gradients = update, {}
        self._result.rounding = rounding_of(self._types)
        # Before the loop is back at its own loader, it may still clear what it left.
        if self._trial.collects and current is not None and self.serves(current):
            self._result.leftovers = self._snapshot.leftovers()
        return self._result

    def _go_on(self, series: Series, update: Update) -> Result | None:
        self._series.append(series.read(update))
        if len(self._series) == len(series.steps):
            return Result(series=self._series)
        self._snapshot.rewind(series.rewound)
        self._start(series.steps[len(self._series)][1])
        self._result.batches = 0
        return None

    def filler(self) -> Any:
        """A further batch, the same in every trial, for a loop that accumulates or reads ahead."""
        if self.order.after_pass and self._result.batches >= min(self.order.batches, 2):
            raise StopIteration
        if self._result.batches > self.order.batches + 16:
            raise StepFailedError("the loop took batches and made no update")
        self._result.batches += 1
        size = self.order.plan.batch_size + 1 if self.order.plan.fixed_size else 2
        batch = Batch(tuple(row % self.maker.records for row in range(size)))
        if self._trial.series is not None and self._result.batches == 1:
            batch = self._trial.series.steps[len(self._series)][0]
        with self._chance.set_aside():
            return self.maker.make(batch)

    def _start(self, seed: int | None) -> None:
        self._result, self._gradients, self._optimizer_steps = Result(), {}, 0
        self.watcher.accountants.entries.clear()
        if not self.order.by_optimizer:
            self.watcher.movement.reset()
        if seed is not None:
            self._chance.reseed(seed)


def _die_after(seconds: int) -> None:
    """A lock that another thread held at the fork would hang the copy for ever."""
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
