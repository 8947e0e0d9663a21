"""Runs the attacks through whatever carries out single trials, and checks those trials."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from dpaudit.attacks.gradient_canaries import Canary
from dpaudit.attacks.gradient_noise import find_echo
from dpaudit.attacks.gradient_probe import probe_step
from dpaudit.attacks.gradient_step import Array, Batch, Kind, StepFailedError, Update, norm
from dpaudit.audit.training.probe.batches import Collated
from dpaudit.audit.training.probe.orders import Failure, Outcome
from dpaudit.audit.training.probe.stage import Result, Stage, Trial

_SHARED_SEED, _MOST_LAG, _CHECK_EVERY = 1, 3, 64


class DriftError(Exception):
    """A trial that was repeated gave another result, so restoring missed some state."""


class Experiment:
    """With `restoring`, trials share one process, and a control trial is repeated among them."""

    def __init__(self, stage: Stage, run: Callable[[Trial], Result], *, restoring: bool) -> None:
        self._stage, self._run, self._restoring = stage, run, restoring
        plan, records = stage.order.plan, stage.maker.records
        size = min(plan.batch_size, records)
        self._plan = replace(plan, records=records, batch_size=size, unusual=stage.unusual)
        if records != plan.records:
            self._plan = replace(self._plan, favourites=())
        self._base = Batch(tuple(range(self._plan.batch_size)))
        self._trials = self._lag = self._batches = 0
        self._control: Array | None = None

    def conclude(self) -> Outcome | Failure:
        step = self._stage.order.step
        if self._plan.records < 2:
            return Failure(step, "its batches cannot be taken apart into records")
        try:
            return self._outcome(step)
        except StepFailedError as error:
            return Failure(step, str(error))
        except DriftError:
            return Failure(step, "a repeated trial gave another result")

    def _outcome(self, step: int) -> Outcome:
        own = self._trial(self._base, None).sketch
        fresh = self._trial(self._base, _SHARED_SEED)
        draw = None
        if own is not None and fresh.sketch is not None and own.shape == fresh.sketch.shape:
            draw = own - fresh.sketch
        changed = {channel.name for channel in fresh.update if channel.kind is Kind.WEIGHT}
        self._batches, self._control = fresh.batches, _digest(fresh.update)
        del fresh
        probe = probe_step(self._step, self._plan)
        while probe.deaf and self._lag < _MOST_LAG:
            # A loop that reads ahead trains on our batch only after some that it already holds.
            self._lag += 1
            fresh = self._trial(self._base, _SHARED_SEED)
            self._batches, self._control = fresh.batches, _digest(fresh.update)
            probe = probe_step(self._step, self._plan)
        self._check_control()
        sketches, first = self._stage.watcher.sketches, self._stage.order.first_step
        earlier = {index: one for index, one in sketches.items() if index >= first}
        return Outcome(
            step,
            probe,
            self._trials,
            self._plan.batch_size,
            self._rounding(),
            None if draw is None else find_echo(draw, earlier),
            draw,
            self._model(changed),
            not self._restoring,
            isinstance(self._stage.maker, Collated),
        )

    def _trial(self, batch: Batch, seed: int | None) -> Result:
        self._trials += 1
        return self._run(Trial(batch, seed, self._lag))

    def _step(self, batch: Batch, seed: int) -> Update:
        if batch.canary is not None and kind_of(batch.canary) in self._stage.order.avoid:
            raise StepFailedError("this kind of canary crashes the loop")
        if self._trials % _CHECK_EVERY == 0:
            self._check_control()
        result = self._trial(batch, seed)
        if result.batches != self._batches:
            raise StepFailedError("the loop skipped the batch")
        if not all(np.isfinite(values).all() for values in result.update.values()):
            raise StepFailedError("the update is not finite")
        return result.update

    def _check_control(self) -> None:
        if self._restoring and self._control is not None:
            again = _digest(self._trial(self._base, _SHARED_SEED).update)
            # Kernels on a GPU may add up in another order each time.
            same = again.shape == self._control.shape
            if not same or norm(again - self._control) > 1e-4 * norm(self._control):
                raise DriftError

    def _rounding(self) -> float:
        kinds = {
            p.dtype for p in self._stage.inventory.parameters.values() if p.is_floating_point()
        }
        return 2 * max((torch.finfo(kind).eps for kind in kinds), default=0.0)

    def _model(self, changed: set[str]) -> frozenset[object]:
        inventory = self._stage.inventory
        moved = {id(p) for name, p in inventory.parameters.items() if name in changed}
        models = [m for m in inventory.models if any(id(p) in moved for p in m.parameters())]
        return self._stage.watcher.serials(p for model in models for p in model.parameters())


def kind_of(canary: Canary) -> str:
    return f"{canary.change} {canary.amount:g}"


def _digest(update: Update) -> Array:
    parts = [values.ravel()[:256] for values in update.values()]
    return np.concatenate([np.zeros(0), *parts])
