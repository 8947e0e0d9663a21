"""Runs an audit's tasks here, on this machine's cores or on a cluster, with the same results."""

import hashlib
import io
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

import cloudpickle

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.settings import checked_workers
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.journal import StaleWork, current_journal, game_of, same_result
from dpaudit.audit.runtime.packing import pack
from dpaudit.audit.runtime.seeding import preserved_random_state
from dpaudit.audit.runtime.targets import failure
from dpaudit.audit.runtime.workers.cluster import ClusterWorkers
from dpaudit.audit.runtime.workers.local import LocalWorkers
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
# One saved task in so many is run again, so going on costs about a tenth of the saved work.
_REPEAT_ONE_IN = 10


@dataclass
class _PendingTask:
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
        self._seconds_alone = _SECONDS_BEFORE_WORKERS if workers is None else 0.0
        self._eager = workers is not None
        self._others: LocalWorkers | ClusterWorkers | None = None
        self._starting: Any = None
        self._journal = current_journal.get()

    def map(
        self, function: Callable[[Shared, Task], Result], tasks: Iterable[Task], saved: bool = True
    ) -> Iterator[Result]:
        """`function(shared, task)` for each task, in order. It reads only a few tasks ahead.

        It raises `Stopped` once the audit's time is up.
        Results that are not `saved` never reach the disk, and an interruption loses them.
        """
        prefix = _hash(self._journal.next_batch(), function) if self._journal and saved else None
        games: Counter[str | None] = Counter()
        entries = (self._entry(prefix, number, task, games) for number, task in enumerate(tasks))
        waiting: deque[_PendingTask] = deque()
        try:
            while True:
                others = self._ready_workers()
                room = (others.size * _TASKS_PER_WORKER if others else 1) - len(waiting)
                waiting.extend(islice(entries, max(room, 0)))
                if not waiting:
                    return
                for entry in waiting:
                    if others and entry.saved is None and entry.ticket is None:
                        entry.ticket = others.submit(cloudpickle.dumps((function, entry.task)))
                yield self._finish(function, waiting.popleft())
        finally:
            for entry in waiting:
                if self._others and entry.ticket is not None:
                    self._others.cancel(entry.ticket)

    def join_cluster(self, address: str) -> None:
        """Run every task on the workers of this Dask scheduler."""
        try:
            packed = pack((self._shared, self._check), remote=True)
        except Exception as error:
            raise InputError(
                f"The target cannot be sent to a cluster: {failure(error)}\n"
                "Define it at the top level of a file, or leave out --scheduler."
            ) from error
        self._others = ClusterWorkers(packed, address)
        self.workers = self._others.size

    def close(self) -> None:
        """End the workers."""
        if self._others is not None:
            self._others.close()
            self._others = None

    def _entry(
        self, prefix: str | None, number: int, task: Any, games: Counter[str | None]
    ) -> _PendingTask:
        key = _hash(prefix, number, task) if prefix else None
        journal = self._journal
        saved = journal.get(key) if key and journal and journal.resumed else None
        if saved is not None:
            # Each game's first task is repeated, since a change may show on one pair alone.
            games[game := _hash(game_of(task))] += 1
            if game is None or games[game] % _REPEAT_ONE_IN == 1:
                return _PendingTask(task, key, expected=saved)
        return _PendingTask(task, key, saved)

    def _finish(self, function: Callable[[Shared, Any], Any], entry: _PendingTask) -> Any:
        if entry.saved is not None:
            return entry.saved[0]
        problem = None
        if self._others is not None and entry.ticket is not None:
            with stoppable():
                reply = self._others.collect(entry.ticket)
            if reply.result is not None:
                return self._save(entry, pickle.loads(reply.result), reply.seconds)
            assert reply.error is not None
            if isinstance(self._others, ClusterWorkers):
                raise reply.error
            problem = reply.error
        started = time.perf_counter()
        with stoppable():
            result = function(self._shared, entry.task)
        seconds = time.perf_counter() - started
        self._seconds_alone -= seconds
        if problem is not None:
            self._work_alone(str(problem))
        return self._save(entry, result, seconds)

    def _save(self, entry: _PendingTask, result: Any, seconds: float) -> Any:
        if entry.expected is not None:
            if not same_result(entry.expected[0], pickle.loads(cloudpickle.dumps(result))):
                raise StaleWork
        elif self._journal and entry.key and seconds >= _LEAST_SAVED_SECONDS:
            with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError):
                pickled = pickle.dumps((result,))
                if len(pickled) <= seconds * _SAVED_BYTES_PER_SECOND:
                    self._journal.put(entry.key, pickled)
        return result

    def _ready_workers(self) -> LocalWorkers | ClusterWorkers | None:
        """The workers, once they are up. Until then this process does the work."""
        if self._others is None and self.workers > 1 and self._seconds_alone <= 0:
            try:
                packed = pack((self._shared, self._check), remote=False)
            except Exception as error:
                self._work_alone(failure(error))
                return None
            self._others = LocalWorkers(packed, self.workers)
            self._starting = self._others.submit(None)
        if isinstance(self._others, LocalWorkers) and self._starting is not None:
            if not self._eager and not self._others.is_done(self._starting):
                return None
            with stoppable():
                problem, self._starting = self._others.collect(self._starting).error, None
            if problem is not None:
                self._work_alone(str(problem))
        return self._others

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
