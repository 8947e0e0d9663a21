"""Two ways to run many trials from one state: restore it in place, or fork it each time.

A trial is the script's own loop body, so it starts by returning a batch to the script and ends
when the script next asks for one.
"""

import os
import pickle
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from torch.optim import Optimizer

from dpaudit.attacks.gradients.step import StepFailedError
from dpaudit.audit.training.observe.loaders import Fetch, Pass
from dpaudit.audit.training.probe.experiment import Experiment, kind_of
from dpaudit.audit.training.probe.orders import Failure, Outcome
from dpaudit.audit.training.probe.stage import Result, Stage, Trial


def answer(file: Path, outcome: Outcome | Failure) -> NoReturn:
    """Leave the result and vanish, without running the script's exit handlers."""
    file.write_bytes(pickle.dumps(outcome))
    os._exit(0)


def conclude(experiment: Experiment, step: int, file: Path) -> NoReturn:
    try:
        outcome = experiment.conclude()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        outcome = Failure(step, f"the probe failed with {type(error).__name__} at {where}")
    answer(file, outcome)


class Restoring:
    """The fast way. The attacks run in a thread that takes turns with the script."""

    def __init__(self, stage: Stage, file: Path) -> None:
        self._stage, self._file = stage, file
        self._trials: SimpleQueue[Trial] = SimpleQueue()
        self._results: SimpleQueue[Result | StepFailedError] = SimpleQueue()
        self._running: Trial | None = None

    def start(self) -> Any:
        """The first trial's batch."""
        self._stage.watcher.takeover = self
        experiment = Experiment(self._stage, self._run, restoring=True)
        arguments = experiment, self._stage.order.step, self._file
        threading.Thread(target=conclude, args=arguments, daemon=True).start()
        return self._next_batch()

    def request(self, current: Pass, fetch: Fetch) -> Any:
        if self._running is not None and (result := self._stage.finished(current)) is not None:
            self._running = None
            self._results.put(result)
            del result
        if not self._stage.serves(current):
            return fetch()[0]
        if self._running is not None:
            try:
                return self._stage.filler()
            except StepFailedError as error:
                self._results.put(error)
        self._stage.restore()
        return self._next_batch()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stage.optimizer_stepped(optimizer)

    def script_ended(self, error: BaseException | None) -> None:
        step = self._stage.order.step
        if error is None:
            answer(self._file, Failure(step, "the loop ended during the trials"))
        canary = self._running.batch.canary if self._running else None
        reason = f"the loop raised {type(error).__name__} on a probing batch"
        answer(self._file, Failure(step, reason, kind_of(canary) if canary else None))

    def _run(self, trial: Trial) -> Result:
        self._trials.put(trial)
        if isinstance(result := self._results.get(), StepFailedError):
            raise result
        return result

    def _next_batch(self) -> Any:
        while True:
            self._running = self._trials.get()
            try:
                batch = self._stage.make(self._running)
            except StepFailedError as error:
                self._results.put(error)
            else:
                self._stage.begin(self._running)
                return batch


class _Resume(BaseException):
    """Carries a batch from the attacks' frames back to the script's, in a trial's own process."""


class Forking:
    """The sure way. Nothing needs restoring, and a crash loses one trial."""

    def __init__(self, stage: Stage, file: Path) -> None:
        self._stage, self._file, self._pipe = stage, file, -1
        self._dying: list[int] = []

    def start(self) -> Any:
        """Returns only in the process of a trial, with its batch."""
        self._stage.watcher.takeover = self
        experiment = Experiment(self._stage, self._run, restoring=False)
        try:
            conclude(experiment, self._stage.order.step, self._file)
        except _Resume as resume:
            return resume.args[0]

    def request(self, current: Pass, fetch: Fetch) -> Any:
        if (result := self._stage.finished(current)) is not None:
            self._deliver(result)
        try:
            return self._stage.filler() if self._stage.serves(current) else fetch()[0]
        except StepFailedError as error:
            self._deliver(error)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stage.optimizer_stepped(optimizer)

    def script_ended(self, error: BaseException | None) -> None:
        if error is not None:
            reason = f"the loop raised {type(error).__name__} on a probing batch"
            self._deliver(StepFailedError(reason))
        self._deliver(self._stage.finished(None) or StepFailedError("the loop made no update"))

    def _run(self, trial: Trial) -> Result:
        batch = self._stage.make(trial)
        reading, self._pipe = os.pipe()
        if (process := os.fork()) == 0:
            os.close(reading)
            self._stage.begin(trial)
            raise _Resume(batch)
        os.close(self._pipe)
        with os.fdopen(reading, "rb") as stream:
            try:
                result: Result | StepFailedError = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):
                result = StepFailedError("the loop hung or died on a probing batch")
        # Tearing a process down takes as long as its trial, and need not be waited for.
        self._dying.append(process)
        if len(self._dying) > 1:
            os.waitpid(self._dying.pop(0), 0)
        if isinstance(result, StepFailedError):
            raise result
        return result

    def _deliver(self, result: Result | StepFailedError) -> NoReturn:
        with os.fdopen(self._pipe, "wb") as stream:
            pickle.dump(result, stream, pickle.HIGHEST_PROTOCOL)
        os._exit(0)
