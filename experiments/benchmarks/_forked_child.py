"""Starts a training audit's child process by forking this one, which has already imported torch.

It stands in for `launch.start` where many audits are run, and saves each of them several seconds.
"""

import multiprocessing
import os
import subprocess
from importlib import import_module

import torch

from dpaudit.audit.core import provenance
from dpaudit.audit.training import child, launch
from dpaudit.audit.training.request import Request

# What every audit would otherwise import or look up for itself.
for _name in ("opacus", "torch._dynamo", "dpaudit.audit.training.session"):
    import_module(_name)
import_module("dpaudit.audit.training.examination")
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
                if (run := os.fork()) == 0:
                    for stream in (1, 2):
                        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                    child.main(str(request.scratch), role, "-1")
                other.send(os.waitpid(run, 0))
        finally:
            os._exit(0)

    def start(self, request: Request, role: str, lifeline: int, **options: object) -> "_Spare":
        self._pipe.send((request, role))
        return self

    def wait(self, timeout: float | None = None) -> None:
        self._pipe.recv()


class ForkedChild:
    """As much of `subprocess.Popen` as the audit uses."""

    def __init__(self, request: Request, role: str, lifeline: int, **options: object) -> None:
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._main, args=(request, role))
        self._process.start()
        self.pid = self._process.pid or 0

    @staticmethod
    def _main(request: Request, role: str) -> None:
        os.setsid()
        torch.seed()  # As in a new process, whatever this one has seeded.
        os.dup2(2, 1)
        setattr(launch, "start", _Spare().start)  # noqa: B010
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
