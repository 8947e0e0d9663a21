"""The real run while it lasts: watched, stopped if too long, and forked at steps worth probing."""

import gc
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dpaudit.audit.training.probe.copies import WaitingFork, can_fork, shed
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.hooks import after_import, note_lines
from dpaudit.audit.training.watch.loaders import Pass
from dpaudit.audit.training.watch.loops import LoopLengths
from dpaudit.audit.training.watch.points import ProbePoints
from dpaudit.audit.training.watch.watcher import TrainingProcesses, Watcher

_KEPT_OUTPUT, _SECONDS_BETWEEN_NEWS = 20_000, 0.1
_LARGE_LIBRARIES = ("torch", "torch._dynamo", "opacus", "sklearn", "lightning", "transformers")
# Under a time limit, probes are left the time of so many steps and seconds, but at most half.
_STEPS_FOR_PROBES, _SECONDS_FOR_PROBES = 2000, 20


class _ScriptStopped(BaseException):
    """Stops the script at `max_steps`, or in time to probe it."""


class RealRun:
    """Made as soon as the script has imported torch."""

    def __init__(self, request: ScriptRun) -> None:
        self.request = request
        self.watcher = Watcher(self._opening, self._carry_on)
        self.points = ProbePoints(self.watcher.log, self.watcher.workload)
        self.forks: dict[int, WaitingFork] = {}
        self._told, self._started, self._first_batch = 0.0, time.monotonic(), math.inf
        self.seconds = 0.0
        """How long the script ran."""
        self._loops = LoopLengths()
        self._stop_noting: Callable[[], None] | None = None
        self._processes = TrainingProcesses(self.watcher, request.scratch, self._spawned)
        self._processes.attach()
        self.watcher.attach()
        after_import("opacus", self.watcher.accountants.attach)
        for library in _LARGE_LIBRARIES:
            after_import(library, self._freeze_imports)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError):
                setattr(stream, "write", partial(self._overhear, stream.write))  # noqa: B010

    @property
    def can_fork(self) -> bool:
        return self.request.fork and can_fork()

    def _spawned(self, processes: Any) -> None:
        """The steps of those processes cannot be counted here, so only replays stop in time."""
        if self.request.max_steps is not None:
            for process in processes:  # The interpreter would wait for them at its end.
                process.kill()
            self.watcher.log.stopped_early = True
            raise _ScriptStopped

    def finish(self, error: BaseException | None) -> None:
        """The script has ended. Whatever touches its accountants from here on is the audit."""
        self._note_no_lines()
        log = self.watcher.log
        interrupted = self.request.stop_file.exists() and not isinstance(error, _ScriptStopped)
        if interrupted:
            log.stopped_early = log.stopped_by_clock = True
        self.watcher.finish(interrupted=interrupted)
        log.processes = self._processes.count()
        self.seconds = time.monotonic() - self._started
        shed(self.watcher.trained)

    def dismiss(self) -> None:
        while self.forks:
            self.forks.popitem()[1].dismiss()

    def _freeze_imports(self) -> None:
        """The collector would touch these objects, and so copy pages that the forks share."""
        if not self.watcher.log.batches:
            gc.freeze()

    def _carry_on(self) -> None:
        """Before an optimizer steps, or a batch is handed out for a step."""
        log, most = self.watcher.log, self.request.max_steps
        if most is not None and len(log.steps) >= most - 1:
            self._loops.look()
        if most is not None and len(log.steps) >= most:
            log.stopped_early, log.loop_turns = True, self._loops.turns()
            raise _ScriptStopped
        if self._time_is_up():
            log.stopped_early = log.stopped_by_clock = True
            raise _ScriptStopped
        if time.monotonic() - self._told > _SECONDS_BETWEEN_NEWS:
            self._told = time.monotonic()
            self.request.tell("Watching the script's steps", len(log.steps), most)

    def _time_is_up(self) -> bool:
        now, deadline = time.monotonic(), self.request.deadline
        self._first_batch = min(self._first_batch, now)
        wanted = _SECONDS_FOR_PROBES + _STEPS_FOR_PROBES * self.watcher.workload.typical
        late = now > deadline - min(wanted, (deadline - self._first_batch) / 2)
        return late or self.request.stop_file.exists()

    def _opening(self, current: Pass, batch: Any) -> Any:
        """The second step's lines are noted, since the first one imports much."""
        self._note_no_lines()
        self._carry_on()
        batch = self._fork_if_worth_it(current, batch)
        if len(self.watcher.log.steps) == 1 and self.watcher.takeover is None:
            self._stop_noting = note_lines(self.watcher.log.step_lines)
        return batch

    def _note_no_lines(self) -> None:
        if self._stop_noting is not None:
            self._stop_noting()
            self._stop_noting = None

    def _fork_if_worth_it(self, current: Pass, batch: Any) -> Any:
        index = len(self.watcher.log.steps)
        self.points.consider(index, current.population, opens_pass=current.handed == 1)
        if index in self.forks and len(current.pending) > 1:
            return batch  # Only empty batches have come since that copy was made.
        kept = self.points.kept
        # A copy that already has this index stands before batches that led to no update.
        for stale in [step for step in self.forks if step not in kept or step == index]:
            self.forks.pop(stale).dismiss()
        if index not in kept or not self.can_fork or self._processes.count() > 1:
            return batch
        try:
            fork = WaitingFork(self.request.scratch)
        except OSError:
            return batch
        if fork.process == 0:
            shed(self.watcher.trained)
            return fork.serve(self.watcher, current, batch)
        self.forks[index] = fork
        return batch

    def _overhear(self, write: Any, text: str) -> Any:
        log = self.watcher.log
        log.closing_output = (log.closing_output + str(text))[-_KEPT_OUTPUT:]
        if self.watcher.accountants.listening and not self.watcher.takeover:
            self.watcher.accountants.note_printing()
        return write(text)
