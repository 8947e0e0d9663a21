"""The real run while it lasts: watched, stopped if too long, and forked at steps worth probing."""

import gc
import pickle
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

from dpaudit.audit.training.imports import after_import
from dpaudit.audit.training.observe.loaders import Pass
from dpaudit.audit.training.observe.processes import Processes
from dpaudit.audit.training.observe.watcher import Watcher
from dpaudit.audit.training.probe.memory import shed
from dpaudit.audit.training.probe.orders import Failure, Order, Outcome
from dpaudit.audit.training.probe.points import Points
from dpaudit.audit.training.probe.rehearsal import rehearse
from dpaudit.audit.training.probe.stage import Stage
from dpaudit.audit.training.probe.standby import Standby, can_fork
from dpaudit.audit.training.request import Request

_KEPT_OUTPUT, _SECONDS_BETWEEN_NEWS = 20_000, 0.1
_LARGE_LIBRARIES = ("torch", "torch._dynamo", "opacus", "sklearn", "lightning", "transformers")


class _Enough(BaseException):
    """Stops the script at `max_steps`."""


class Session:
    """Made as soon as the script has imported torch."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.watcher = Watcher(self._opening, self._carry_on)
        self.points = Points(self.watcher.log, self.watcher.workload)
        self.standbys: dict[int, Standby] = {}
        self._told, self._started = 0.0, time.monotonic()
        self.seconds = 0.0
        """How long the script ran."""
        self._processes = Processes(request.scratch)
        self._processes.attach()
        self.watcher.attach()
        after_import("opacus", self.watcher.accountants.attach)
        for library in _LARGE_LIBRARIES:
            after_import(library, self._freeze_imports)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError):
                setattr(stream, "write", partial(self._overhear, stream.write))  # noqa: B010

    @property
    def forks(self) -> bool:
        return self._request.fork and can_fork()

    @property
    def secret_seed(self) -> bool:
        return self._request.secret_seed

    def finish(self) -> None:
        """The script has ended. Whatever touches its accountants from here on is the audit."""
        self.watcher.finish()
        self.watcher.log.processes = self._processes.count()
        self.seconds = time.monotonic() - self._started
        shed(self.watcher.trained)

    def probe(self, order: Order) -> Outcome | Failure:
        standby = self.standbys.pop(order.step, None)
        return rehearse(self._request, order) if standby is None else standby.probe(order)

    def tell(self, stage: str, done: float, total: float | None) -> None:
        with suppress(OSError):
            self._request.progress_file.write_bytes(pickle.dumps((stage, done, total)))

    def dismiss(self) -> None:
        while self.standbys:
            self.standbys.popitem()[1].dismiss()

    def _freeze_imports(self) -> None:
        """Spares each copy these objects when it looks through the heap for loop counters."""
        if not self.watcher.log.batches:
            gc.freeze()

    def _carry_on(self) -> None:
        """Before an optimizer steps, or a batch is handed out for a step."""
        log, most = self.watcher.log, self._request.max_steps
        if most is not None and len(log.steps) >= most:
            log.stopped_early = True
            raise _Enough
        if time.monotonic() - self._told > _SECONDS_BETWEEN_NEWS:
            self._told = time.monotonic()
            self.tell("Watching the script's steps", len(log.steps), most)

    def _opening(self, current: Pass, batch: Any) -> Any:
        self._carry_on()
        index = len(self.watcher.log.steps)
        self.points.consider(index, current.population, opens_pass=current.handed == 1)
        if index in self.standbys and len(current.pending) > 1:
            return batch  # Only empty batches have come since that copy was made.
        kept = self.points.kept
        # A copy that already has this index stands before batches that led to no update.
        for stale in [step for step in self.standbys if step not in kept or step == index]:
            self.standbys.pop(stale).dismiss()
        if index not in kept or not self.forks or self._processes.count() > 1:
            return batch
        try:
            standby = Standby(self._request.scratch)
        except OSError:
            return batch
        if standby.process == 0:
            shed(self.watcher.trained)
            return standby.serve(partial(Stage, self.watcher, current, batch))
        self.standbys[index] = standby
        return batch

    def _overhear(self, write: Any, text: str) -> Any:
        log = self.watcher.log
        log.closing_output = (log.closing_output + str(text))[-_KEPT_OUTPUT:]
        return write(text)
