"""Follows a run batch by batch and writes its log."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.multiprocessing.spawn import ProcessContext
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.step import Array, norm
from dpaudit.audit.training.arrays import sketch, tensors_in
from dpaudit.audit.training.watch.accountants import Accountants, setting_of
from dpaudit.audit.training.watch.hooks import script_frames, users_line
from dpaudit.audit.training.watch.inputs import ModelInputs
from dpaudit.audit.training.watch.inventory import Inventory
from dpaudit.audit.training.watch.loaders import (
    DefaultGenerator,
    Fetch,
    LaterDraws,
    Pass,
    wrap_loaders,
)
from dpaudit.audit.training.watch.log import LoggedStep, Mark, OptimizerSetting, Population, RunLog
from dpaudit.audit.training.watch.movement import Movement
from dpaudit.audit.training.watch.points import Workload
from dpaudit.audit.training.watch.tables import Allowance, Populations
from dpaudit.audit.training.watch.tensors import sample

_MARK, _MOST_SKETCHES = 64, 3000


class Takeover(Protocol):
    """In a disposable copy, whoever now decides what the loop is fed."""

    def request(self, current: Pass, fetch: Fetch) -> Any: ...
    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...
    def script_ended(self, error: BaseException | None) -> None: ...


class Watcher:
    """`opening` is called with the first batch of each step, and returns the batch to hand out.

    `stepping` is called before an optimizer updates weights again without a new batch.
    """

    def __init__(self, opening: Callable[[Pass, Any], Any], stepping: Callable[[], None]) -> None:
        self._stepping = stepping
        self.log = RunLog()
        allowance = Allowance()
        self.movement, self._inputs = Movement(), ModelInputs(self._before_backward, allowance)
        self.populations, self._draws = Populations(allowance), LaterDraws()
        self._backward_since = False
        self._numbers: dict[Population | None, int] = {}
        self.stepped: Callable[[LoggedStep, list[torch.Tensor]], object] = lambda step, tensors: (
            None
        )
        """Called after each update, with the tensors that it changed."""
        self.workload, self.seeds = Workload(), DefaultGenerator(self.log)
        self.accountants = Accountants(self.log, self._notice_movement)
        self.sketches: dict[int, Array] = {}
        self.takeover: Takeover | None = None
        self._opening, self._process = opening, os.getpid()
        self._serials, self._next_serial = WeakIdKeyDictionary(), count()
        self._parameter_sets: dict[frozenset[object], frozenset[object]] = {}
        self._passes: list[Pass] = []
        self._unsettled: list[LoggedStep] = []
        self._entered: Array | None = None
        self._stored: list[Callable[[], object]] = []
        self._doubt: str | None = None
        self.openings = 0

    def attach(self) -> None:
        wrap_loaders(self._request, self.populations, self._draws)
        self._inputs.attach()
        self._draws.attach()
        self.seeds.attach()
        optimizers.register_optimizer_step_pre_hook(self._before_optimizer)
        optimizers.register_optimizer_step_post_hook(self._after_optimizer)

    @property
    def trained(self) -> list[torch.Tensor]:
        """The tensors that it has seen trained, and that are still alive."""
        return list(self._serials)

    def serials(self, tensors: Iterable[torch.Tensor]) -> frozenset[object]:
        """The numbers by which the log knows those of these tensors that it has seen trained."""
        return frozenset(self._serials[tensor] for tensor in tensors if tensor in self._serials)

    def finish(self, *, interrupted: bool = False) -> None:
        """The script has ended. A step that was interrupted may lack its entry in the accounts."""
        self.log.drew_afterwards = self._draws.seen
        if interrupted:
            self.log.steps[:] = [step for step in self.log.steps if step not in self._unsettled]
        else:
            self.settle()
        self.log.computed = [list(calls) for calls in self._inputs.features.computed.values()]
        self.accountants.listening = self._inputs.listening = False

    def settle(self) -> None:
        """Close the books on the batches that have been used."""
        self._notice_descent()
        self._notice_movement()
        entries = self.accountants.entries
        if not self._unsettled:
            return
        private = [step for step in self._unsettled if step.setting] or self._unsettled
        for step, entry in zip(private, entries, strict=False):
            step.entry = entry
        if len(private) == 1 < len(entries):
            private[0].entries = tuple(entries)
        entries.clear()
        self.workload.step_ended()
        for current in self._passes:
            current.pending = []
        self._passes, self._unsettled = self._passes[-1:], []

    def _request(self, current: Pass, fetch: Fetch) -> Any:
        if self.takeover is not None:
            self._inputs.listening = False
            return self.takeover.request(current, fetch)
        if os.getpid() != self._process:
            return fetch()[0]
        if threading.current_thread() is not threading.main_thread():
            self._doubt = "a background thread fetches its batches"
            return fetch()[0]
        self.settle()
        self._follow(current)
        self._passes = [*(one for one in self._passes[-3:] if one is not current), current]
        try:
            batch, positions = fetch()
        except StopIteration:
            current.exhausted = True
            raise
        self._note_batch(current, batch, positions)
        if len(current.pending) == 1 or not any(map(len, current.pending[:-1])):
            current.opening, self.openings = self.openings, self.openings + 1
            batch = self._opening(current, batch)
        self.workload.batch_handed(batch, len(positions))
        return batch

    def _note_batch(self, current: Pass, batch: Any, positions: Rows) -> None:
        if current.handed == 0:
            self._stored = []
        if current.handed < 8:
            self._stored += map(weakref.ref, tensors_in(batch)[:1])
        self._inputs.batch_handed(batch)
        self.populations.batch_handed(current.population, batch, positions)
        current.handed += 1
        current.pending.append(positions)
        self.log.batches += 1

    def _follow(self, current: Pass) -> None:
        """Find the weights anew with each pass, unless an optimizer will report its own steps."""
        last = self.log.steps[-1] if self.log.steps else None
        previous = self._passes[-1] if self._passes else None
        by_batch = previous is not None and previous.handed == 1 and not previous.pending
        if (current.handed or by_batch) and last is not None and last.by_optimizer:
            self.movement.rest()
        elif current.handed == 0 and not (by_batch and len(self.log.steps) % 64 > 1):
            inventory = Inventory(script_frames())
            if by_batch:
                self.movement.note_temporaries(inventory)
            self.movement.follow(inventory)
            self._draws.follow(inventory.generators)
            self.workload.weights = sum(p.numel() for p in inventory.parameters.values())
        elif current.handed == 1:
            self.movement.note_temporaries(Inventory(script_frames()))

    def _notice_movement(self) -> None:
        if self.takeover is not None or not self._passes:
            return
        moves, current = self.movement.moves(), self._passes[-1]
        if not moves or self._unsettled or current.exhausted or not current.pending:
            return
        # Where parameters are what is trained, variables that change are sums and metrics.
        if len(self._serials) and any(isinstance(move.owner, str) for move in moves):
            return
        owners = [m.owner if isinstance(m.owner, str) else self._serial(m.owner) for m in moves]
        sizes = [len(m.after) if isinstance(m.owner, str) else m.owner.numel() for m in moves]
        self.workload.trained = max(self.workload.trained, sum(sizes))
        mark = Mark(owners[0], moves[0].before[:_MARK].copy(), moves[0].after[:_MARK].copy())
        update = sketch(move.after - move.before for move in moves)
        self._add_step(frozenset(owners), mark, None, update, [move.tensor for move in moves])

    def _before_backward(self) -> bool | None:
        """Whether a fresh batch is in use. None where the pass need not be looked at."""
        if self.takeover is not None or os.getpid() != self._process:
            return None
        self._notice_descent()
        self._backward_since = True
        fed = self._has_batch() and not self._unsettled
        private = self.log.steps and self.log.steps[-1].setting
        return None if fed and private and self._passes[-1].handed > 1 else fed

    def _has_batch(self) -> bool:
        return bool(self._passes and self._passes[-1].pending and not self._passes[-1].exhausted)

    def _notice_descent(self) -> None:
        """With neither an optimizer nor a batch, an update shows as a move along the gradient."""
        if self.takeover is None and not self._has_batch() and (moves := self._inputs.descents()):
            owners = [self._serial(move.owner) for move in moves]
            mark = Mark(owners[0], moves[0].before, moves[0].after)
            update = sketch(move.after - move.before for move in moves)
            tensors = [move.tensor for move in moves]
            self._add_step(frozenset(owners), mark, None, update, tensors, ordinary=True)

    def _before_optimizer(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        if self.takeover is None and len(self._unsettled) > 1:
            self._stepping()
        self._entered = np.zeros(0) if self.takeover else sample(_marked(optimizer), _MARK)

    def _after_optimizer(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        # A subclass that calls its parent's step sets off the hooks twice.
        before, self._entered = self._entered, None
        if before is None:
            return
        if not (parameters := trained_by(optimizer)):
            return
        # A copy numbers them too, as the real run did after it.
        serials = frozenset[object](map(self._serial, parameters))
        owner = self._serial(marked := _marked(optimizer))
        if self.takeover is not None:
            self.takeover.optimizer_stepped(optimizer)
            return
        self.workload.trained = max(self.workload.trained, sum(p.numel() for p in parameters))
        serials = self._parameter_sets.setdefault(serials, serials)
        mark = Mark(owner, before, sample(marked, _MARK))
        setting, update = setting_of(optimizer), gradient_sketch(optimizer)
        standard = setting is None and type(optimizer).__module__.startswith("torch.optim")
        ordinary = standard and self._inputs.are_untouched(parameters)
        self._add_step(serials, mark, setting, update, parameters, ordinary=ordinary)
        self.log.steps[-1].by_optimizer = True

    def _add_step(
        self,
        parameters: frozenset[object],
        mark: Mark,
        setting: OptimizerSetting | None,
        update: Array,
        tensors: list[torch.Tensor],
        *,
        ordinary: bool = False,
    ) -> None:
        current = self._passes[-1] if self._passes else None
        again = any(step.parameters & parameters for step in self._unsettled)
        # Without a batch, a loss of its own shows that other weights are now being trained.
        apart = self._backward_since and not self._has_batch()
        self._backward_since = False
        joins = self._unsettled and not (
            again or apart or (setting and self._unsettled[-1].setting)
        )
        fresh = current is not None and not (self._unsettled and current.exhausted)
        step = LoggedStep(
            index=len(self.log.steps) - bool(joins),
            population=current.population if current else None,
            batches=list(current.pending) if current and fresh else [],
            parameters=parameters,
            mark=mark,
            setting=setting,
            opening=current.opening if current else 0,
            reused=again,
            after_pass=current is not None and current.exhausted,
            doubt=self._doubt or self._other_loader(),
            from_store=len(self._stored) > 2 and all(ref() is not None for ref in self._stored),
            loudness=norm(update) / math.sqrt(max(len(update), 1)),
            reach=self._inputs.since_last_update(None if setting else (parameters, again)),
            ordinary=ordinary,
            line=users_line(),
            loader_line=current.line if current else None,
        )
        own = step.population if self._has_batch() else None
        number = self._numbers.setdefault(own, len(self._numbers))
        step.kind = mark.owner, setting and setting.noise_multiplier > 0, ordinary, number
        if joins:
            # Another optimizer's share of the same update.
            whole = self._unsettled[-1]
            if not whole.setting and (setting or whole.ordinary > ordinary):
                # Any noise is in this share.
                self.sketches[whole.index], whole.sketched = update, parameters
                whole.line = step.line
            whole.parts = (*(whole.parts or [replace(whole)]), step)
            whole.parameters, whole.setting = (
                whole.parameters | parameters,
                whole.setting or setting,
            )
            whole.ordinary &= ordinary
            self.stepped(step, tensors)
            return
        self.log.steps.append(step)
        self._unsettled.append(step)
        self.log.closing_output = ""
        self.accountants.note_step()
        self.sketches[step.index] = update
        if step.index >= _MOST_SKETCHES:
            del self.sketches[step.index - _MOST_SKETCHES // 2]
        self.stepped(step, tensors)
        self._draws.restart(needed=setting is None)

    def _other_loader(self) -> str | None:
        for other in self._passes[:-1]:
            open_still = other.pending and not other.exhausted and other.iterator() is not None
            if open_still and other.population is not self._passes[-1].population:
                return "it draws from two loaders at once"
        return None

    def _serial(self, parameter: torch.Tensor) -> int:
        if parameter not in self._serials:
            self._serials[parameter] = next(self._next_serial)
        return int(self._serials[parameter])


def trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    return [p for p in parameters if p.grad is not None] or parameters


def gradient_sketch(optimizer: Optimizer) -> Array:
    return sketch(sample(p.grad) for p in trained_by(optimizer) if p.grad is not None)


def _marked(optimizer: Optimizer) -> torch.Tensor:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    trainable = (p for p in parameters if p.requires_grad)
    return next(trainable, parameters[0] if parameters else torch.zeros(0))


class TrainingProcesses:
    """Those of `torch.distributed`, and forks of the script that take steps of their own."""

    def __init__(self, watcher: Watcher, scratch: Path, stop: Callable[[Any], object]) -> None:
        self._watcher, self._stop = watcher, stop
        self._mark, self._own = scratch / "trains-in-a-fork", os.getpid()
        self._most = 1

    def attach(self) -> None:
        optimizers.register_optimizer_step_pre_hook(self._stepping)
        real: Any = ProcessContext.__init__

        @wraps(real)
        def started(context: Any, processes: Any, *arguments: Any, **keywords: Any) -> None:
            self._most = max(self._most, 1 + len(processes))
            real(context, processes, *arguments, **keywords)
            self._stop(processes)

        setattr(ProcessContext, "__init__", started)  # noqa: B010

    def count(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._most = max(self._most, torch.distributed.get_world_size())
        return max(self._most, 1 + self._mark.exists())

    def _stepping(self, *arguments: Any) -> None:
        if os.getpid() == self._own:
            self.count()
        elif not self._watcher.takeover:
            self._mark.touch()
