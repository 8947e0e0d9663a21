"""Chooses the steps to probe while the run's length is still unknown."""

import statistics
from collections.abc import Hashable, Sequence

from dpaudit.attacks.gradients.plan import QUICK_STEP, SLOW_STEP, VERY_SLOW_STEP, Effort, effort_for
from dpaudit.audit.training.observe.log import Log, Step
from dpaudit.audit.training.observe.workload import Workload

# How many evenly spread steps, and how many at which something changed.
_ALLOWANCE = {QUICK_STEP: (12, 8), SLOW_STEP: (4, 3), VERY_SLOW_STEP: (1, 1)}
_RECENT = 12


class Points:
    """Steps spread evenly so far, the latest, and those just after the run changed its ways."""

    def __init__(self, log: Log, workload: Workload) -> None:
        self._log, self._workload = log, workload
        self._spread: list[int] = []
        self.changes: list[int] = []
        self._latest = self._examined = 0
        self._stride = 8
        self._habits: set[Hashable] = set()
        self._populations: set[int] = set()
        self._odd: list[int] = []
        self._second_pass: int | None = None

    @property
    def effort(self) -> Effort:
        return effort_for(self._workload.trained, self._workload.seconds)

    @property
    def kept(self) -> set[int]:
        second = [] if self._second_pass is None else [self._second_pass]
        return {*self._spread, *self.changes, self._latest, *second}

    def consider(self, index: int, population: object, *, opens_pass: bool) -> None:
        """Called before step `index`. Afterwards `kept` says whether it is worth a copy."""
        most_spread, most_changes = _ALLOWANCE[self.effort]
        changed = self._changed() | (opens_pass and self._is_new(population))
        if changed and index and index not in self.changes:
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
        if index >= self._latest + max(2, min(index // 2, 6), index // 16):
            self._latest = index

    def _is_new(self, population: object) -> bool:
        return id(population) not in self._populations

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


def _habit(step: Step) -> Hashable:
    """Settings that decay smoothly count as new only once they have moved by half."""
    setting = step.setting and tuple(
        f"{value:.0e}" for value in (step.setting.noise_multiplier, step.setting.clip_norm)
    )
    return id(step.population), step.parameters, setting, step.reused


def is_odd(step: Step, around: Sequence[Step]) -> bool:
    """Whether the update's size stands out from that of like steps around it."""
    sizes = [one.loudness for one in around if one.parameters == step.parameters]
    if len(sizes) < 4:
        return False
    usual = statistics.median(sizes)
    scatter = statistics.median(abs(size - usual) for size in sizes)
    return abs(step.loudness - usual) > max(0.08 * usual, 8 * scatter)


def strangest_unprobed(steps: Sequence[Step], probed: set[int]) -> Step | None:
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
