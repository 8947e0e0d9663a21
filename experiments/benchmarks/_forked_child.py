"""Starts a training audit's child process by forking this one, which has already imported torch.

It stands in for `process.start` where many audits are run, and saves each of them several seconds.
"""

import multiprocessing
import os
import signal
import subprocess
from contextvars import Context
from importlib import import_module
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np
import torch

from dpaudit.audit.core import provenance
from dpaudit.audit.training import child, process
from dpaudit.audit.training.process import ScriptRun

# What every audit would otherwise import or look up for itself.
for _name in ("opacus", "torch._dynamo"):
    import_module(_name)
for _name in ("real_run", "examine", "pipeline.examine"):
    import_module(f"dpaudit.audit.training.{_name}")
for _name in ("torch_draws", "collectives"):
    import_module(f"dpaudit.audit.training.pipeline.recording.{_name}")
provenance.record()


class _Spare:
    """A fork from before the script began, which is forked for each further run of the script."""

    def __init__(self) -> None:
        self._pipe, other = multiprocessing.Pipe()
        if os.fork():
            return
        self._pipe.close()
        try:
            while True:
                request, role = other.recv()
                streams = recv_handle(other), recv_handle(other), os.open(os.devnull, os.O_WRONLY)
                if (run := os.fork()) == 0:
                    _seed_as_a_new_process()
                    for number, stream in enumerate(streams):
                        os.dup2(stream, number)
                        os.close(stream)
                    child.main(str(request.scratch), role, "-1")
                for stream in streams:
                    os.close(stream)
                other.send(run)
                other.recv()
                other.send(os.waitpid(run, 0))
        finally:
            os._exit(0)

    def start(self, request: ScriptRun, role: str, **options: object) -> "_Spare":
        self._pipe.send((request, role))
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        for stream in (theirs_in, theirs_out):
            send_handle(self._pipe, stream, 0)
            os.close(stream)
        self.stdin, self.stdout = os.fdopen(ours_out, "wb"), os.fdopen(ours_in, "rb")
        self._run = self._pipe.recv()
        return self

    def kill(self) -> None:
        os.kill(self._run, signal.SIGKILL)

    def wait(self) -> None:
        self._pipe.send(None)
        self._pipe.recv()


def _seed_as_a_new_process() -> None:
    torch.seed()
    np.random.seed()


class ForkedChild:
    """As much of `subprocess.Popen` as the audit uses."""

    def __init__(self, request: ScriptRun, role: str, lifeline: int, **options: object) -> None:
        # An empty context leaves this process's clock behind.
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=Context().run, args=(self._main, request, role))
        self._process.start()
        self.pid = self._process.pid or 0

    @staticmethod
    def _main(request: ScriptRun, role: str) -> None:
        os.setsid()
        _seed_as_a_new_process()
        os.dup2(2, 1)
        setattr(process, "start", _Spare().start)  # noqa: B010
        child.main(str(request.scratch), role, "-1")

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("child", timeout or 0)

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)
