"""Hands tasks to whoever can run them, and gives their results back in order."""

import hashlib
import io
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.settings import checked_workers
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.journal import current_journal
from dpaudit.audit.runtime.packing import pack
from dpaudit.audit.runtime.seeding import preserved_random_state
from dpaudit.audit.runtime.targets import failure
from dpaudit.audit.runtime.workers.crews import ClusterCrew, Crew, LocalCrew
from dpaudit.audit.runtime.workers.rechecking import Recheck, StaleWork, game_of, same_result
from dpaudit.audit.runtime.workers.worker import one_thread

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Result = TypeVar("Result")

# Workers take a second or more to start, which a short audit never earns back.
_SECONDS_BEFORE_WORKERS = 0.75
_TASKS_PER_WORKER = 2
# A result is saved where working it out again would cost more than keeping it.
_LEAST_SAVED_SECONDS = 0.01
_SAVED_BYTES_PER_SECOND = 2e6


@dataclass
class _Entry:
    """A task on its way: saved earlier, with a worker, or still to be run here."""

    task: Any
    key: str | None
    saved: tuple[Any] | None = None
    expected: tuple[Any] | None = None
    """A saved result that the task must give again."""
    ticket: Any = None


class Runner(Generic[Shared]):
    """Runs tasks. Which process runs one never changes its result, given `reseed`."""

    def __init__(
        self, shared: Shared, workers: int | None, check: Callable[[Shared], object] | None
    ) -> None:
        self.workers = workers or _cores()
        """How many tasks may run at once. It is for estimates of time, and not for their size."""
        self.notes: list[str] = []
        self._shared = shared
        self._check = check
        self._patience = _SECONDS_BEFORE_WORKERS if workers is None else 0.0
        self._eager = workers is not None
        self._crew: Crew | None = None
        self._starting: Any = None
        self._remote = False
        self._journal = current_journal.get()

    def map(
        self, function: Callable[[Shared, Task], Result], tasks: Iterable[Task], saved: bool = True
    ) -> Iterator[Result]:
        """`function(shared, task)` for each task, in order. It reads only a few tasks ahead.

        It raises `Stopped` once the audit's time is up.
        Results that are not `saved` never reach the disk, and an interruption loses them.
        """
        prefix = _hash(self._journal.next_batch(), function) if self._journal and saved else None
        recheck = Recheck()
        entries = (self._entry(prefix, number, task, recheck) for number, task in enumerate(tasks))
        waiting: deque[_Entry] = deque()
        try:
            while True:
                crew = self._ready_crew()
                room = (crew.size * _TASKS_PER_WORKER if crew else 1) - len(waiting)
                waiting.extend(entry for _, entry in zip(range(room), entries, strict=False))
                if not waiting:
                    return
                for entry in waiting:
                    if crew and entry.saved is None and entry.ticket is None:
                        entry.ticket = crew.submit(cloudpickle.dumps((function, entry.task)))
                yield self._finish(function, waiting.popleft())
        finally:
            for entry in waiting:
                if self._crew and entry.ticket is not None:
                    self._crew.cancel(entry.ticket)

    def join_cluster(self, address: str) -> None:
        """Run every task on the workers of this Dask scheduler."""
        try:
            parcel = pack((self._shared, self._check), remote=True)
        except Exception as error:
            raise InputError(
                f"The target cannot be sent to a cluster: {failure(error)}\n"
                "Define it at the top level of a file, or leave out --scheduler."
            ) from error
        self._crew, self._remote = ClusterCrew(parcel, address), True
        self.workers = self._crew.size

    def close(self) -> None:
        """End the workers."""
        if self._crew is not None:
            self._crew.close()
            self._crew = None

    def _entry(self, prefix: str | None, number: int, task: Any, recheck: Recheck) -> _Entry:
        key = _hash(prefix, number, task) if prefix else None
        journal = self._journal
        saved = journal.get(key) if key and journal and journal.resumed else None
        if saved is not None and recheck.is_due(_hash(game_of(task))):
            return _Entry(task, key, expected=saved)
        return _Entry(task, key, saved)

    def _finish(self, function: Callable[[Shared, Any], Any], entry: _Entry) -> Any:
        if entry.saved is not None:
            return entry.saved[0]
        problem = None
        if self._crew is not None and entry.ticket is not None:
            with stoppable():
                reply = self._crew.collect(entry.ticket)
            if reply.result is not None:
                return self._save(entry, pickle.loads(reply.result), reply.seconds)
            assert reply.error is not None
            if self._remote:
                raise reply.error
            problem = reply.error
        started = time.perf_counter()
        with stoppable():
            result = function(self._shared, entry.task)
        seconds = time.perf_counter() - started
        self._patience -= seconds
        if problem is not None:
            self._work_alone(str(problem))
        return self._save(entry, result, seconds)

    def _save(self, entry: _Entry, result: Any, seconds: float) -> Any:
        if entry.expected is not None:
            if not same_result(entry.expected[0], pickle.loads(cloudpickle.dumps(result))):
                raise StaleWork
        elif self._journal and entry.key and seconds >= _LEAST_SAVED_SECONDS:
            with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError):
                pickled = pickle.dumps((result,))
                if len(pickled) <= seconds * _SAVED_BYTES_PER_SECOND:
                    self._journal.put(entry.key, pickled)
        return result

    def _ready_crew(self) -> Crew | None:
        """The workers, once they are up. Until then this process does the work."""
        if self._crew is None and self.workers > 1 and self._patience <= 0:
            try:
                parcel = pack((self._shared, self._check), remote=False)
            except Exception as error:
                self._work_alone(failure(error))
                return None
            self._crew = LocalCrew(parcel, self.workers)
            self._starting = self._crew.submit(None)
        if self._crew is not None and self._starting is not None:
            if not self._eager and not self._starting.future.done():
                return None
            with stoppable():
                problem, self._starting = self._crew.collect(self._starting).error, None
            if problem is not None:
                self._work_alone(str(problem))
        return self._crew

    def _work_alone(self, reason: str) -> None:
        self.close()
        self.workers = 1
        print_private(f"Workers could not run the target: {reason}")
        self.notes.append("The target ran in one process, as workers could not run it.")


@contextmanager
def open_runner(
    shared: Shared,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    check: Callable[[Shared], object] | None = None,
) -> Iterator[Runner[Shared]]:
    """A runner whose tasks all receive `shared`, which travels to each worker once.

    Args:
        workers: Processes on this machine. By default there is one for each core, once the work
            has proved long enough.
        scheduler: The address of a Dask scheduler, to use in their place.
        check: Called once in each worker. It should run the target on the user's data and raise
            if that fails, so that a worker's trouble is never taken for the target's output.
    """
    runner = Runner(shared, checked_workers(workers), check)
    try:
        if scheduler is not None:
            runner.join_cluster(scheduler)
        with preserved_random_state(), one_thread():
            yield runner
    finally:
        runner.close()


def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def _hash(*values: Any) -> str | None:
    """A key for saved work, or None for what cannot be pickled. A miss costs only time."""
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal parts are one object.
    try:
        pickler.dump(values)
    except Exception:
        return None
    return hashlib.sha256(stream.getbuffer()).hexdigest()
