"""One trial in a copy of the script: hand the loop a chosen batch, and read what it changes."""

import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from dpaudit.attacks.gradient_step import Array, Batch, Channel, Kind, StepFailedError, Update
from dpaudit.audit.training.observe.inventory import Inventory, script_frames
from dpaudit.audit.training.observe.loaders import Pass
from dpaudit.audit.training.observe.movement import sketch, to_array
from dpaudit.audit.training.observe.watcher import Watcher, gradient_sketch, trained_by
from dpaudit.audit.training.probe.batches import maker_for
from dpaudit.audit.training.probe.chance import Chance, no_dropout
from dpaudit.audit.training.probe.orders import Order
from dpaudit.audit.training.probe.snapshot import Snapshot
from dpaudit.audit.training.probe.unusual import unusual_rows


@dataclass(frozen=True)
class Trial:
    """`seed` None leaves the script its own noise. `lag` updates pass before the one to read."""

    batch: Batch
    seed: int | None
    lag: int = 0


@dataclass
class Result:
    """What a trial changed."""

    update: Update = field(default_factory=Update)
    sketch: Array | None = None
    """The update as the watcher would have sampled it."""
    batches: int = 1


class Stage:
    """Made where the loop asks for a batch. It keeps the state to which trials return."""

    def __init__(self, watcher: Watcher, current: Pass, real_batch: Any, order: Order) -> None:
        self.watcher, self.order, self._population = watcher, order, current.population
        _die_after(3 * order.patience)
        self.inventory = Inventory(script_frames())
        self._chance = Chance(self.inventory.generators)
        self._patches = ExitStack()
        self._patches.enter_context(self._chance.in_control())
        self._patches.enter_context(no_dropout(self.inventory.models))
        self._snapshot = Snapshot(self.inventory, watcher.movement.temporaries)
        watcher.movement.follow(self.inventory)
        self._trial = Trial(Batch(()), None)
        self._result, self._gradients = Result(), dict[str, Array]()
        self._lag = self._optimizer_steps = 0
        self._stepped_twice: set[str] = set()
        with self._chance.set_aside():
            self.maker = maker_for(current.loader, real_batch)
            self.unusual = unusual_rows(self.maker) if order.plan.effort.climbs else ()

    def serves(self, current: Pass) -> bool:
        return current.population is self._population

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
        self._trial, self._lag = trial, trial.lag
        self._start(0 if trial.lag else trial.seed)
        _die_after(self.order.patience)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._optimizer_steps += 1
        if self._result.sketch is None:
            self._result.sketch = gradient_sketch(optimizer)
        for parameter in trained_by(optimizer):
            name, gradient = self._snapshot.names.get(id(parameter)), parameter.grad
            if name in self._gradients:
                self._stepped_twice.add(name)
            elif name is not None and gradient is not None:
                self._gradients[name] = to_array(gradient.to_dense())

    def finished(self) -> Result | None:
        """Called whenever the loop asks for a batch, or ends."""
        if not self._optimizer_steps:
            if self.order.by_optimizer or not (moves := self.watcher.movement.moves()):
                return None
            self._result.sketch = sketch(move.after - move.before for move in moves)
        if self._lag:
            self._lag -= 1
            self._start(0 if self._lag else self._trial.seed)
            self._result.batches = 0
            return None
        _die_after(3 * self.order.patience)
        update = self._snapshot.changes(self._gradients)
        # Weights that were stepped twice would show two releases as one larger one.
        for name in self._stepped_twice:
            update.pop(Channel(Kind.WEIGHT, name), None)
        self._result.update, self._gradients = update, {}
        return self._result

    def filler(self) -> Any:
        """A further batch, the same in every trial, for a loop that accumulates or reads ahead."""
        if self.order.after_pass and self._result.batches >= min(self.order.batches, 2):
            raise StopIteration
        if self._result.batches > self.order.batches + 16:
            raise StepFailedError("the loop took batches and made no update")
        self._result.batches += 1
        size = self.order.plan.batch_size + 1 if self.order.plan.fixed_size else 2
        with self._chance.set_aside():
            return self.maker.make(Batch(tuple(row % self.maker.records for row in range(size))))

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
