"""Chooses the steps to probe, and how deeply, while the length of the run is still unknown."""

import statistics
import time
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dpaudit.attacks.gradients.plan import (
    QUICK_STEP,
    SLOW_STEP,
    VERY_SLOW_STEP,
    ProbeEffort,
    effort_for,
)
from dpaudit.audit.training.arrays import tensors_in
from dpaudit.audit.training.watch.log import LoggedStep, RunLog

_MOST_MEASURED = 25
# Rough seconds on one core.
_PER_OPERATION, _PER_INPUT, _PER_GRADIENT, _PER_TOKEN_AND_WEIGHT = 1e-4, 5e-7, 2e-9, 1e-11
# How many evenly spread steps, and how many at which something changed.
_ALLOWANCE = {QUICK_STEP: (12, 8), SLOW_STEP: (4, 3), VERY_SLOW_STEP: (1, 1)}
_RECENT = 12


class Workload:
    """Measures the first steps of a run."""

    def __init__(self) -> None:
        self.weights = 0
        """How many numbers the script's models hold, frozen ones included."""
        self.trained = 0
        """How many the largest update changes."""
        self._counted: list[float] = []
        self._timed: list[float] = []
        self._records = self._inputs = self._tokens = self._operations = 0
        self._started = 0.0

    @property
    def seconds(self) -> float:
        """About how long one step takes."""
        return statistics.median_low(self._counted or [0.0])

    @property
    def longest(self) -> float:
        """The processor time of the slowest step that was measured."""
        return max(self._timed, default=0.0)

    @property
    def typical(self) -> float:
        """The processor time of most."""
        return statistics.median_low(self._timed or [0.0])

    def batch_handed(self, batch: Any, records: int) -> None:
        if len(self._timed) < _MOST_MEASURED:
            tensors = tensors_in(batch)
            self._records, self._inputs = records, sum(one.numel() for one in tensors)
            self._tokens = sum(one.numel() for one in tensors if one.dtype is torch.int64)
            self._operations, self._started = operations_so_far(), time.process_time()

    def step_ended(self) -> None:
        if len(self._timed) < _MOST_MEASURED and (self._inputs or self._records):
            self._timed.append(time.process_time() - self._started)
            self._counted.append(
                _PER_OPERATION * (operations_so_far() - self._operations)
                + _PER_INPUT * self._inputs
                + _PER_GRADIENT * self._records * self.trained
                + _PER_TOKEN_AND_WEIGHT * self._tokens * self.weights
            )


def operations_so_far() -> int:
    """Autograd numbers the operations that it records."""
    return int(torch._C._autograd._get_sequence_nr())


class ProbePoints:
    """Steps spread evenly so far, the latest, and those just after the run changed its ways."""

    def __init__(self, log: RunLog, workload: Workload) -> None:
        self._log, self._workload = log, workload
        self._spread: list[int] = []
        self.changes: list[int] = []
        self._latest = self._examined = self._changes_seen = 0
        self._stride = 8
        self._habits: set[Hashable] = set()
        self._populations: set[int] = set()
        self._odd: list[int] = []
        self._second_pass: int | None = None

    @property
    def effort(self) -> ProbeEffort:
        return effort_for(self._workload.trained, self._workload.seconds)

    @property
    def kept(self) -> set[int]:
        second = [] if self._second_pass is None else [self._second_pass]
        return {*self._spread, *self.changes, self._latest, *second}

    def consider(self, index: int, population: object, *, opens_pass: bool) -> None:
        """Called before step `index`. Afterwards `kept` says whether it is worth a copy."""
        most_spread, most_changes = _ALLOWANCE[self.effort]
        changed = self._changed() | (opens_pass and id(population) not in self._populations)
        # Each copy costs a fork, and a script may train hundreds of models.
        often = self._changes_seen > 2 * most_changes and index < self.changes[-1] * 9 / 8
        if changed and index and index not in self.changes and not often:
            self._changes_seen += 1
            self.changes.append(index)
            if len(self.changes) > most_changes:
                del self.changes[len(self.changes) // 2]
        # A script that seeds each epoch repeats the first step's noise here.
        if opens_pass and index and self._second_pass is None and most_spread > 1:
            self._second_pass = index
        if not self._spread or index >= self._spread[-1] + self._stride:
            self._spread.append(index)
        if len(self._spread) > most_spread:
            self._spread, self._stride = self._spread[::2], 2 * self._stride
        if index >= self._latest + max(2, min(self._latest, 8), index // 16):
            self._latest = index

    def _changed(self) -> bool:
        steps, changed = self._log.steps, False
        for step in steps[self._examined :]:
            self._populations.add(id(step.population))
            if (habit := _habit(step)) not in self._habits:
                changed |= bool(self._habits)
                self._habits.add(habit)
            if is_odd(step, steps[max(0, step.index - _RECENT) : step.index]):
                changed |= not self._odd or step.index > self._odd[-1] + 1
                self._odd.append(step.index)
        self._examined = len(steps)
        return changed


def _habit(step: LoggedStep) -> Hashable:
    """Settings that decay smoothly count as new only once they have moved by half."""
    setting = step.setting and tuple(
        f"{value:.0e}" for value in (step.setting.noise_multiplier, step.setting.clip_norm)
    )
    return id(step.population), step.parameters, setting, step.reused


def is_odd(step: LoggedStep, around: Sequence[LoggedStep]) -> bool:
    """Whether the update's size stands out from that of like steps around it."""
    sizes = [one.loudness for one in around if one.parameters == step.parameters]
    if len(sizes) < 4:
        return False
    usual = statistics.median(sizes)
    scatter = statistics.median(abs(size - usual) for size in sizes)
    return abs(step.loudness - usual) > max(0.08 * usual, 8 * scatter)


def strangest_unprobed(steps: Sequence[LoggedStep], probed: set[int]) -> LoggedStep | None:
    """A lone update that is far smaller or larger than its neighbours on both sides."""
    worst, found = 1.5, None
    for place, step in enumerate(steps):
        before, after = steps[max(0, place - 6) : place], steps[place + 1 : place + 7]
        if step.index in probed or not any(map(len, step.batches)) or step.reused:
            continue
        sides = [side for side in (before, after) if len(side) >= 4]
        if sides and all(is_odd(step, side) for side in sides):
            usual = statistics.median(one.loudness for one in (*before, *after))
            ratio = max(usual, step.loudness) / max(min(usual, step.loudness), 1e-30)
            if ratio > worst:
                worst, found = ratio, step
    return found
