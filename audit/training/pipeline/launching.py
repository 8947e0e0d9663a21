"""Starts each recorded run in a process of its own: a fork if that is safe, which saves imports."""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.script.program import Program
from dpaudit.audit.runtime.script.redirection import find_file_calls
from dpaudit.audit.runtime.script.script import Script
from dpaudit.audit.training.pipeline.preloading import import_libraries, import_parts
from dpaudit.audit.training.pipeline.recording.log import Recording
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.recording.running import record_run
from dpaudit.audit.training.process import ScriptRun

_ENTRY = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from dpaudit.audit.training.pipeline.recording.running import main; main(sys.argv[2])"
)


@dataclass(frozen=True)
class _Swapped:
    path: Path

    def content(self, table: Any, /) -> Any:
        return table


class Launcher:
    """Runs go one at a time, to bound their memory, and in one folder, so that paths agree."""

    def __init__(self, request: ScriptRun, processes: int = 0) -> None:
        self._processes, self._spawns = processes, False
        self.runs, self.nowhere = 0, request.scratch / "no run"
        self._request, self._root = request, request.scratch / "copy"
        program = Program.of(None if request.module else request.script, request.module)
        data = request.folder / request.data if request.data else request.scratch / "no data"
        self._script = Script(
            program,
            _Swapped(data),
            request.arguments,
            request.outputs,
            request.folder,
            request.folder,
            request.scratch,
            root=self._root,
            clock_start=int(time.time()),
        )
        if self._can_fork:
            with stoppable():
                import_libraries(program)

    def record(self, content: Any, plan: RunPlan) -> Recording:
        self.runs += 1
        self._request.tell("Replaying the script", self.runs - 1, None)
        (folder := self._request.scratch / f"run-{self.runs}").mkdir()
        self._root.mkdir()
        plan = replace(plan, processes=self._processes, spawns=self._spawns)
        process, wait = self._start(content, plan, folder)
        try:
            with stoppable():
                wait()
        finally:
            with suppress(OSError):
                os.killpg(process, signal.SIGKILL)
                wait()
            shutil.rmtree(self._root, ignore_errors=True)
        recording = Recording(folder)
        if self.runs <= 1 + self._spawns and self._can_fork:
            with stoppable():
                import_parts(recording.ending.modules)
        if recording.ending.ranks.spawns and not self._spawns:
            self._spawns = True  # The run has stopped, since it kept no spare to spawn from.
            return self.record(content, plan)
        return recording

    def _start(self, content: Any, plan: RunPlan, folder: Path) -> tuple[int, Any]:
        if not self._can_fork:
            (folder / "orders").write_bytes(pickle.dumps((self._script, content, plan)))
            home, null = Path(sys.modules["dpaudit"].__path__[0]).parent, subprocess.DEVNULL
            # Runs that are compared must go through their sets in one order.
            environment = {"PYTHONHASHSEED": "0"} | self._request.environment
            command = [sys.executable, "-P", "-c", _ENTRY, str(home), str(folder)]
            run = subprocess.Popen(
                command, env=environment, stdin=null, stdout=null, stderr=null, process_group=0
            )
            return run.pid, run.wait
        find_file_calls()
        if (process := os.fork()) == 0:
            try:
                gc.freeze()  # The collector would touch, and so copy, every page.
                os.setpgid(0, 0)
                for stream in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
                record_run(self._script, content, plan, folder)
            finally:
                os._exit(0)
        with suppress(OSError):
            os.setpgid(process, process)
        return process, partial(os.waitpid, process, 0)

    @property
    def _can_fork(self) -> bool:
        """Neither CUDA nor XLA survives a fork once it has started."""
        torch, xla = sys.modules.get("torch"), sys.modules.get("jax._src.xla_bridge")
        started = (torch and torch.cuda.is_initialized()) or (
            xla and xla.backends_are_initialized()
        )
        return self._request.fork and sys.platform == "linux" and not started
