"""Gives each process of a run a recording of its own.

A spawned process is a fork of a spare, which was set aside before the script's first line. It is
as clean as a fresh interpreter, but has the recorder, the diverted files and the imports already.
"""

import fcntl
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import context, spawn, util
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from dpaudit.audit.runtime.script.program import interrupts
from dpaudit.audit.runtime.script.redirection import close_files, unredirected
from dpaudit.audit.runtime.script.script import Stage
from dpaudit.audit.training.pipeline.recording.log import folder_of
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, digest
from dpaudit.audit.training.process import adopt_orphans

# The most that one message of a Unix socket carries.
_LONGEST_MESSAGE, _MOST_DESCRIPTORS = 2**18, 253
_exit, _start_interpreter = os._exit, util.spawnv_passfds


class ScriptProcesses:
    """`seed` seeds a process as the system would, and `finish` writes its ending."""

    def __init__(
        self,
        recorder: Recorder,
        folder: Path,
        seed: Callable[[int, bool], object],
        finish: Callable[[Path], object],
    ) -> None:
        self._recorder, self._top, self._seed, self._finish = recorder, folder, seed, finish
        self._children = 0
        self._is_own_fork = self._is_fresh = False
        self._spare: tuple[socket.socket, socket.socket] | None = None

    def run(self, stage: Stage) -> None:
        """The script, with all its processes. Only the first of them returns."""
        self._stage, ranks = stage, self._recorder.plan.processes
        # Otherwise, asking whether there is a GPU would spoil it for every fork.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        os.register_at_fork(before=self._count, after_in_child=self._forked)
        setattr(util, "spawnv_passfds", self._spawn)  # noqa: B010
        setattr(context.ForkServerProcess, "_Popen", vars(context.SpawnProcess)["_Popen"])  # noqa: B010
        if ranks:
            self._run_ranks(ranks)
        else:
            self._keep_spare()
            self._run(stage.run)

    def _run(self, code: Callable[[], object]) -> None:
        status, ending = 0, self._recorder.ending
        try:
            code()
            if self._children and not ending.stopped:  # As the interpreter does at its end.
                threading._shutdown()  # type: ignore[attr-defined]
                util._exit_function()  # type: ignore[attr-defined]
        except BaseException as error:
            if not self._recorder.process:
                raise
            if status := int(not isinstance(error, SystemExit) or bool(error.code)):
                ending.failure = traceback.format_exc()
        if self._recorder.process:
            self._leave(status)

    def _leave(self, status: int) -> NoReturn:
        try:
            if self._is_fresh:  # A fork would write its parent's buffers again.
                close_files()
            with unredirected(), self._recorder.paused():
                self._recorder.ending.opened_data = self._stage.folder.data_was_opened
                self._finish(folder_of(self._top, self._recorder.process))
        finally:
            _exit(status)

    def _count(self) -> None:
        self._children += not self._is_own_fork

    def _next_name(self) -> str:
        return f"{self._recorder.process}-{self._children}"

    def _fork(self) -> int:
        self._is_own_fork = True
        try:
            return os.fork()
        finally:
            self._is_own_fork = False

    def _forked(self) -> None:
        if not self._is_own_fork:
            self._become(self._next_name(), fresh=False)
            _use_one_thread()  # OpenMP's threads do not survive a fork.

    def _become(self, name: str, *, fresh: bool) -> None:
        self._stage.incidental.enter_process(name, self._children)
        self._children, self._spare, self._is_fresh = 0, None, fresh
        with unredirected():
            (folder := folder_of(self._top, name)).mkdir(parents=True, exist_ok=True)
            self._recorder.enter_process(name, folder)
        with self._recorder.paused():
            self._seed(digest(self._recorder.plan.entropy, name), fresh)
        setattr(os, "_exit", self._leave)  # noqa: B010
        signal.signal(signal.SIGTERM, lambda *_: self._leave(1))

    def _run_ranks(self, count: int) -> None:
        """As torchrun does on one machine."""
        ranks = set()
        for rank in range(count):
            self._children += 1
            if (process := self._fork()) == 0:
                os.environ.update(_variables(rank, count))
                _use_one_thread()
                self._become(self._next_name(), fresh=True)
                self._keep_spare()
                self._run(self._stage.run)
            ranks.add(process)
        while ranks:
            process, status = os.wait()
            ranks.discard(process)
            if status:
                _end(ranks)
                raise RuntimeError("One of the script's processes failed.")

    def _spawn(self, path: bytes, command: Sequence[Any], descriptors: Sequence[int]) -> int:
        if command[-1] != "--multiprocessing-fork":
            return _start_interpreter(path, command, descriptors)
        if not self._recorder.plan.spawns:
            self._recorder.ending.ranks.spawns = True
            self._recorder.stop()
        if self._spare is None:
            return _start_interpreter(path, command, descriptors)
        self._children += 1
        sys.modules["__mp_main__"] = sys.modules["__main__"]
        orders = self._children, command[-2], list(descriptors), dict(os.environ)
        socket.send_fds(self._spare[0], [pickle.dumps(orders)], descriptors)
        return int(self._spare[0].recv(_LONGEST_MESSAGE))

    def _keep_spare(self, inherited: Sequence[int] = ()) -> None:
        """Its forks are orphaned, and so become this process's children."""
        if not self._recorder.plan.spawns or sys.platform != "linux":
            return
        adopt_orphans()
        # Both ends stay open, so that no file of the script has a number that the spare uses.
        self._spare = _, line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if self._fork():
            return
        try:
            _close(inherited)
            while True:
                orders, received, *_ = socket.recv_fds(line, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
                if (between := self._fork()) == 0:
                    between = os.getpid()
                    if self._fork():
                        _exit(0)
                    while os.getppid() == between:
                        time.sleep(0.001)
                    line.send(str(os.getpid()).encode())
                    self._run_spawned(received, *pickle.loads(orders))
                os.waitpid(between, 0)
                _close(received)
        finally:
            _exit(1)

    def _run_spawned(
        self, received: list[int], child: int, code: str, numbers: list[int], variables: Any
    ) -> None:
        aside = [fcntl.fcntl(one, fcntl.F_DUPFD, max(numbers) + 1) for one in received]
        _close(received)
        for one, number in zip(aside, numbers, strict=True):
            os.dup2(one, number)
        _close(aside)
        os.environ.clear()
        os.environ.update(variables)
        self._children = child
        self._become(self._next_name(), fresh=True)
        self._keep_spare(numbers)
        sys.argv, sys.dont_write_bytecode = ["-c", "--multiprocessing-fork"], True
        setattr(spawn, "_fixup_main_from_path", self._import_main)  # noqa: B010
        with interrupts(held=False):
            self._run(lambda: exec(code, {}))

    def _import_main(self, path: str) -> None:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main = ModuleType("__mp_main__")
        self._stage.load(main)


def _variables(rank: int, count: int) -> dict[str, str]:
    """Nothing listens on the port, since the ranks meet in a file."""
    own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    own |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count))
    own |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    return own | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def _use_one_thread() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _end(processes: set[int]) -> None:
    """One that waits for another rank in compiled code cannot obey, and is killed with the run."""
    for process in processes:
        os.kill(process, signal.SIGTERM)
    deadline = time.monotonic() + 5
    while processes and time.monotonic() < deadline:
        with suppress(ChildProcessError):
            processes.discard(os.waitpid(-1, os.WNOHANG)[0])
        time.sleep(0.01)
